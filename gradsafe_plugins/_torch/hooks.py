"""This module reaches torch's per-thread stack of saved-tensor hooks, on which saved/ keeps its own pair."""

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
# On torch 1, an exception that leaves a hook, Ctrl-C included, comes out as a plain RuntimeError.
ERRORS_LOSE_THEIR_TYPE = RELEASE < (2, 0)
UNKNOWN_PAIR: Pair = (id, id)  # stands for someone else's hooks, which torch before 2.8 cannot show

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
    """Before torch 2.8, `Stack.top` saves such a tensor. Our pack hooks `answer` it with their pair, and do no more."""

    pair: Pair | None = None

    def answer(self, pair: Pair) -> None:
        self.pair = pair


class Stack:
    """This class holds torch's own functions for the stack, taken before they are wrapped."""

    def __init__(self) -> None:
        self.push: Callable[..., None] = getattr(_autograd, _NAMES["push"])
        self.pop: Callable[[], None] = getattr(_autograd, _NAMES["pop"])
        self._register = SAVED_TENSOR.register_hooks
        self._top = getattr(_autograd, _NAMES["top"], None)

    def top(self) -> Pair | None:
        """Return the pair on top. Before torch 2.8, any pair that is not ours comes back as UNKNOWN_PAIR."""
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
    """Add a reference to a pair popped in a backward. Before torch 2.5, the engine puts it back without one."""
    for hook in pair if pair and RELEASE < (2, 5) else ():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(hook))


def wrap_stack(replacements: Replacements, **handlers: Callable[..., Any]) -> None:
    """Wrap the stack with handlers named push, pop, top, disable and enable, where this torch has the function."""
    for role, handler in handlers.items():
        if hasattr(_autograd, _NAMES[role]):
            # A backend, unlike Dynamo, uses the real stack, where our pair must stay hidden.
            replacements.wrap(_autograd, _NAMES[role], handler, unless=in_dynamo)


def is_checkpoint_code(code: object) -> bool:
    """Return whether a hook or a Function is part of `torch.utils.checkpoint`."""
    return getattr(code, "__module__", None) == "torch.utils.checkpoint"


def function_behind(hook: Any) -> Any:
    """Return the program's function inside a `functools.partial`, or inside `register_multi_grad_hook`'s hook."""
    is_torchs = type(hook) is FunctionType and hook.__globals__.get("__name__") == "torch.autograd.graph"
    if is_torchs and "fn" in hook.__code__.co_freevars:
        hook = hook.__closure__[hook.__code__.co_freevars.index("fn")].cell_contents
    return hook.func if type(hook) is functools.partial else hook
