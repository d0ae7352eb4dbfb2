"""Where gradient is clipped, scaled and unscaled."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
from typing import Any, Callable, List

from torch import Tensor
from torch.nn.utils import clip_grad

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.compilers import is_traced

# Given the parameters as the program passed them, the same as a list, the limit, and a function that runs the clip.
ClipHandler = Callable[[Any, List[Any], Any, Callable[[], Any]], Any]

_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "_clip_grads_with_norm_": "max_norm"}


def wrap_clips(replacements: Replacements, handler: ClipHandler) -> None:
    """The wrappers go inside torch's functions, so they are met however those were imported."""

    def wrapped(limit_name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        texts = (text for text in original.__code__.co_consts if isinstance(text, str))
        if_empty = next((text for text in texts if text.startswith("`parameters` is an empty generator")), "")

        @functools.wraps(original)
        def clip(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not replacements.live or not (args or "parameters" in kwargs):
                return original(*args, **kwargs)
            given = args[0] if args else kwargs.pop("parameters")
            parameters = [given] if isinstance(given, Tensor) else list(given)
            if if_empty and not parameters and isinstance(given, types.GeneratorType):
                warnings.warn(if_empty, stacklevel=3)  # as torch would, had it been given the generator
            limit = args[1] if len(args) > 1 else kwargs.get(limit_name)
            return handler(given, parameters, limit, functools.partial(original, parameters, *args[1:], **kwargs))

        return clip

    for name, limit_name in _LIMITS.items():
        function = getattr(clip_grad, name, None)
        while function is not None and not _is_torchs(function):  # the program has wrapped it
            function = getattr(function, "__wrapped__", None)
        if function is not None:
            _replace_inside(replacements, function, functools.partial(wrapped, limit_name))


def _is_torchs(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(clip_grad)


def _replace_inside(replacements: Replacements, function: Any, wrap: Callable[[Any], Any]) -> None:
    """Newer torch keeps the real function in a decorator's cell. Older torch has only the function's own code."""
    code = function.__code__
    if "func" in code.co_freevars:
        cell = function.__closure__[code.co_freevars.index("func")]
        replacements.replace(cell, "cell_contents", wrap(cell.cell_contents))
        return
    original = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    replacements.replace(function, "__signature__", inspect.signature(function))
    replacements.replace(function, "__kwdefaults__", {"wrapper": wrap(original)})
    replacements.replace(function, "__code__", _forward.__code__)


def _forward(*args: Any, wrapper: Callable[..., Any], **kwargs: Any) -> Any:
    return wrapper(*args, **kwargs)


def scaler_class() -> Any:
    return (sys.modules.get("torch.amp.grad_scaler") or sys.modules["torch.cuda.amp.grad_scaler"]).GradScaler


def wrap_scaler(replacements: Replacements, name: str, handler: Callable[..., Any]) -> None:
    """`handler` is given an enabled GradScaler, a function that runs this method, and the optimizer if it takes one."""
    original, takes_optimizer = getattr(scaler_class(), name), name in ("unscale_", "step")

    @functools.wraps(original)
    def method(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if is_traced() or not replacements.live or not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        optimizer = [args[0] if args else kwargs.get("optimizer")] * takes_optimizer
        return handler(scaler, functools.partial(original, scaler, *args, **kwargs), *optimizer)

    replacements.replace(scaler_class(), name, method)


def initial_scale(scaler: Any) -> float:
    """The present one is on the device."""
    return float(scaler._init_scale)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Since the scaler's last update. A subclass may do it past our wrapper."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def probe() -> None:
    limits: list[Any] = []
    replacements = Replacements()
    try:
        wrap_clips(replacements, lambda given, parameters, limit, clip: limits.append(limit))
        clip_grad.clip_grad_norm_([], 1.0)
        clip_grad.clip_grad_value_([], clip_value=2.0)
    finally:
        replacements.restore()
    if limits != [1.0, 2.0]:
        raise RuntimeError("a clip passed no wrapper")
    if not {"_init_scale", "_per_optimizer_states"} <= set(scaler_class().__init__.__code__.co_names):
        raise RuntimeError("GradScaler keeps its state elsewhere")
