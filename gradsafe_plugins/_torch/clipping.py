"""This module wraps torch's gradient clipping and GradScaler, so that session/ learns of each call."""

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
from gradsafe_plugins._torch import require
from gradsafe_plugins._torch.compilers import is_traced

# A handler gets the `parameters` argument as passed, those parameters as a list, the limit, and a function that clips.
ClipHandler = Callable[[Any, List[Any], Any, Callable[[], Any]], Any]

_LIMITS = {"clip_grad_norm_": "max_norm", "clip_grad_value_": "clip_value", "_clip_grads_with_norm_": "max_norm"}


def wrap_clips(replacements: Replacements, handler: ClipHandler) -> None:
    """Hand each clip to `handler`. The wrappers go inside torch's functions, since scripts import those by name."""

    def clip(limit_name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not args and "parameters" not in kwargs:
            return original(**kwargs)
        given = args[0] if args else kwargs.pop("parameters")
        parameters = [given] if isinstance(given, Tensor) else list(given)
        for text in original.__code__.co_consts if not parameters and isinstance(given, types.GeneratorType) else ():
            if isinstance(text, str) and text.startswith("`parameters` is an empty generator"):
                warnings.warn(text, stacklevel=4)  # as torch does from 2.8, when it is given the generator itself
        limit = args[1] if len(args) > 1 else kwargs.get(limit_name)
        return handler(given, parameters, limit, functools.partial(original, parameters, *args[1:], **kwargs))

    for name, limit_name in _LIMITS.items():
        function = getattr(clip_grad, name, None)
        while function is not None and getattr(function, "__globals__", None) is not vars(clip_grad):
            function = getattr(function, "__wrapped__", None)  # the program has wrapped it
        if function is not None:
            _wrap_inside(replacements, function, functools.partial(clip, limit_name))


def _wrap_inside(replacements: Replacements, function: Any, handler: Callable[..., Any]) -> None:
    """Wrap a function inside its decorator's closure. Before torch 2.3 it has no decorator, so replace its code."""
    code = function.__code__
    if "func" in code.co_freevars:
        replacements.wrap(function.__closure__[code.co_freevars.index("func")], "cell_contents", handler, is_traced)
        return
    defaults = {"wrapper": types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)}
    replacements.wrap(defaults, "wrapper", handler, unless=is_traced)
    replacements.replace(function, "__signature__", inspect.signature(function))
    replacements.replace(function, "__kwdefaults__", defaults)
    replacements.replace(function, "__code__", _forward.__code__)


def _forward(*args: Any, wrapper: Callable[..., Any], **kwargs: Any) -> Any:
    return wrapper(*args, **kwargs)


def scaler_class() -> Any:
    """Return the GradScaler class, which torch 2.3 moved out of `torch.cuda`."""
    return (sys.modules.get("torch.amp.grad_scaler") or sys.modules["torch.cuda.amp.grad_scaler"]).GradScaler


def wrap_scaler(replacements: Replacements, name: str, handler: Callable[..., Any]) -> None:
    """Wrap a method of GradScaler. If enabled, `handler` gets the scaler, a function to run it, and any optimizer."""

    def method(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, scaler, *args, **kwargs)
        optimizer = [args[0] if args else kwargs.get("optimizer")] if name in ("unscale_", "step") else []
        return handler(scaler, run, *optimizer) if scaler.is_enabled() else run()

    replacements.wrap(scaler_class(), name, method, unless=is_traced)


def initial_scale(scaler: Any) -> float:
    """Return a scaler's first scale. Reading its present one would wait for the device."""
    return float(scaler._init_scale)


def has_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Return whether the gradients were unscaled since the last update, which a subclass may do unseen."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def probe() -> None:
    """Raise unless clips and GradScaler work as this module expects."""
    limits: list[Any] = []
    with Replacements() as replacements:
        wrap_clips(replacements, lambda given, parameters, limit, clip: limits.append(limit))
        clip_grad.clip_grad_norm_([], 1.0)
        clip_grad.clip_grad_value_([], clip_value=2.0)
    require(limits == [1.0, 2.0], "to intercept clip_grad_norm_ and clip_grad_value_")
    names = {"_init_scale", "_per_optimizer_states"}
    require(names <= set(scaler_class().__init__.__code__.co_names), "GradScaler to keep its state in known attributes")
