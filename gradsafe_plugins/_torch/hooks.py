"""Torch's per-thread stack of saved-tensor hooks."""

from __future__ import annotations

import ctypes
import functools
from types import FunctionType
from typing import Any, Callable, Tuple

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.compilers import in_dynamo
from gradsafe_plugins._torch.saved_tensors import SAVED_TENSOR
from gradsafe_plugins._torch.tensors import unobserved

Pair = Tuple[Callable[[Any], Any], Callable[[Any], Any]]

NESTS = RELEASE >= (1, 11)  # torch 1.10 holds one pair only
# There, an exception that leaves a hook, Ctrl-C included, comes out as a plain RuntimeError.
ERRORS_LOSE_THEIR_TYPE = RELEASE < (2, 0)
UNKNOWN_PAIR: Pair = (id, id)

_autograd: Any = find("torch._C", "_autograd")
_NAMES = {
    "push": "_push_saved_tensors_default_hooks" if NESTS else "_register_saved_tensors_default_hooks",
    "pop": "_pop_saved_tensors_default_hooks" if NESTS else "_reset_saved_tensors_default_hooks",
    "top": "_top_saved_tensors_default_hooks",
    "disable": "_saved_tensors_hooks_disable",
    "enable": "_saved_tensors_hooks_enable",
}

hooks_are_allowed: Callable[[], bool] = getattr(_autograd, "_saved_tensors_hooks_is_enabled", lambda: True)


class Probe(Tensor):
    """Saved to learn which pair is on top, where torch does not tell. A pack hook of ours must just `answer`."""

    pair: Pair | None = None

    def answer(self, pair: Pair) -> None:
        self.pair = pair


class Stack:
    """Torch's own functions, taken before they are wrapped."""

    def __init__(self) -> None:
        self.push: Callable[..., None] = getattr(_autograd, _NAMES["push"])
        self.pop: Callable[[], None] = getattr(_autograd, _NAMES["pop"])
        self._register = SAVED_TENSOR.register_hooks
        self._top = getattr(_autograd, _NAMES["top"], None)

    def top(self) -> Pair | None:
        """UNKNOWN_PAIR for hooks that are not ours, on a torch that cannot show them."""
        if self._top is not None:
            pair: Pair | None = self._top(True)
            return pair
        with unobserved(), torch.enable_grad():
            probe = torch.ones(1, device="cpu").as_subclass(Probe)
            node: Any = torch.ones(1, device="cpu", requires_grad=True).mul(probe).grad_fn
        if probe.pair is None:
            try:
                self._register(node._raw_saved_other, id, id)
            except RuntimeError:
                return UNKNOWN_PAIR
        return probe.pair


def make_up_for_pop(pair: Pair | None) -> None:
    """Before torch 2.5, the engine puts back a pair that was popped in a backward, but takes no reference to it."""
    for hook in pair if pair and RELEASE < (2, 5) else ():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(hook))


def wrap_stack(replacements: Replacements, **handlers: Callable[..., Any]) -> None:
    """Handlers are named push, pop, top, disable and enable. Each is given torch's function, then its arguments."""

    def wrap(name: str, handler: Callable[..., Any]) -> None:
        original = getattr(_autograd, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if in_dynamo() or not replacements.live:  # a backend uses the real stack, where our pair must stay hidden
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        wrapper.__name__ = wrapper.__qualname__ = name
        wrapper.__module__ = _autograd.__name__
        replacements.replace(_autograd, name, wrapper)

    for role, handler in handlers.items():
        if hasattr(_autograd, _NAMES[role]):
            wrap(_NAMES[role], handler)


def is_checkpoints(code: object) -> bool:
    """Whether a hook or a Function is part of `torch.utils.checkpoint`."""
    return getattr(code, "__module__", None) == "torch.utils.checkpoint"


def function_behind(hook: Any) -> Any:
    """Past `functools.partial`, and past the wrappers of `register_multi_grad_hook`, which only gather gradients."""
    is_torchs = type(hook) is FunctionType and hook.__globals__.get("__name__") == "torch.autograd.graph"
    if is_torchs and "fn" in hook.__code__.co_freevars:
        hook = hook.__closure__[hook.__code__.co_freevars.index("fn")].cell_contents
    return hook.func if type(hook) is functools.partial else hook
