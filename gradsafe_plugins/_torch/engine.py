"""This module wraps the autograd engine and the Python code that it calls, which is Functions and hooks.

session/ handles each backward through it, and saved/ each call of a Function or a hook.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable, Sequence

import torch
from torch.autograd import Variable, forward_ad

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find

Node = Any  # an autograd node; torch 1.10 has no common class for them

FUNCTION_NODE: Any = find("torch.autograd.function", "BackwardCFunction")
TO_SAVE = "to_save"
MARKED_DIRTY = "dirty_tensors"
# A ctx also hands tensors to autograd through these attributes.
AUTOGRADS_OWN = frozenset({"saved_for_forward", "non_differentiable"})
current_node: Callable[[], Node] | None = find("torch._C", "_current_autograd_node")  # from torch 2.0
# This counts the autograd nodes that this thread has made. It is always 0 before torch 2.1.
sequence_number: Callable[[], int] = find("torch._C._autograd", "_get_sequence_nr") or (lambda: 0)
in_transform: Callable[[], bool] = find("torch._C", "_are_functorch_transforms_active") or (lambda: False)
_swapping = threading.RLock()


class EngineCall:
    """This is one backward or `autograd.grad`. The arguments after `run` are the engine's own, by its names."""

    def __init__(
        self,
        run: Callable[[], Any],
        tensors: Sequence[Any],
        grad_tensors: Sequence[Any] = (),
        keep_graph: bool = False,
        create_graph: bool = False,
        inputs: Sequence[Any] | None = None,
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        *_: object,
        **__: object,
    ) -> None:
        self.run = run
        self.outputs = tensors
        self.gradients = grad_tensors
        self.inputs = inputs or ()
        self.retains_graph = keep_graph
        self.creates_graph = create_graph
        self.accumulates = accumulate_grad


def wrap_engine(replacements: Replacements, handler: Callable[[EngineCall], Any]) -> None:
    """Hand every backward and `autograd.grad`, however imported, to `handler`, which must return `call.run()`."""
    engine = Variable._execution_engine

    class WrappedEngine(torch._C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            if not replacements.live:
                return engine.run_backward(*args, **kwargs)
            return handler(EngineCall(functools.partial(engine.run_backward, *args, **kwargs), *args, **kwargs))

    replacements.replace(Variable, "_execution_engine", WrappedEngine())


def wrap_functions(
    replacements: Replacements,
    on_forward: Callable[[Node], None],
    run_backward: Callable[[Callable[..., Any], Node, tuple[Any, ...]], Any],
) -> None:
    """Make `on_forward` the constructor of each Function's `ctx`, and have `run_backward` run its backward."""

    def wrap(name: str) -> None:
        original = getattr(FUNCTION_NODE, name)

        def apply(ctx: Node, *gradients: Any) -> Any:  # written by hand, since every Function's backward passes it
            return run_backward(original, ctx, gradients) if replacements.live else original(ctx, *gradients)

        replacements.replace(FUNCTION_NODE, name, apply)

    replacements.replace(FUNCTION_NODE, "__init__", on_forward)
    wrap("apply")
    if hasattr(FUNCTION_NODE, "apply_boxed"):  # torch 2.12 and older lack it
        wrap("apply_boxed")


class _Intercepted:
    """This descriptor takes the place of a Function's method until that is next looked up."""

    def __init__(self, function: type, name: str, handler: Callable[..., Any]) -> None:
        self._function, self._name, self._handler = function, name, handler
        self._own = vars(function).get(name)

    def __get__(self, _: object, kind: type) -> Callable[..., Any]:
        with _swapping:
            if vars(self._function).get(self._name) is self:
                if self._own is None:
                    delattr(self._function, self._name)
                else:
                    setattr(self._function, self._name, self._own)
        method = getattr(kind, self._name)
        return lambda *args, **kwargs: self._handler(method, args, kwargs)


def intercept_once(function: type, name: str, handler: Callable[..., Any]) -> None:
    """Have `handler` run this method of a Function in its current `apply`. It is given the method and the arguments.

    `apply` itself cannot be wrapped, since programs keep it in variables. It looks a method up just before calling it.
    """
    with _swapping:
        if not isinstance(vars(function).get(name), _Intercepted):
            setattr(function, name, _Intercepted(function, name, handler))


def function_of(ctx: Node) -> Any:
    """Return the `autograd.Function` class that a `ctx` belongs to."""
    return ctx._forward_cls


def is_from_torch(function: Any) -> bool:
    """Return whether a Function's backward is torch's own code. That of a custom operator is not."""
    return bool(function.__module__.startswith("torch.") and not function.__module__.startswith("torch._library"))


def wrap_node_hooks(replacements: Replacements, wrap: Callable[[Any], Any]) -> None:
    """Give `wrap` each hook and pre-hook that is registered on a node, and register what it returns."""
    owner = torch.autograd.function._HookMixin  # `Replacements.wrap` would lose the `staticmethod`
    original: Callable[..., Any] = owner._register_hook

    def register(hooks: Any, hook: Any) -> Any:
        return original(hooks, wrap(hook) if replacements.live else hook)

    replacements.replace(owner, "_register_hook", staticmethod(register))


def is_accumulating(hook_arguments: Sequence[Any]) -> bool:
    """Return whether the running node hook belongs to an AccumulateGrad node, which may serve many graphs."""
    if current_node is not None:
        return len(hook_arguments) > 0 and type(hook_arguments[0]) is tuple and is_accumulator(current_node())
    return len(hook_arguments) == 2 and hook_arguments[0] == ()  # torch 1 cannot say which node runs


def is_accumulator(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def sequence_number_of(node: Node) -> int | None:
    """Return a node's sequence number, or None before torch 2.1."""
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def forward_traceback(node: Node) -> str | None:
    """Return anomaly mode's traceback of a node. One made on a device's thread has none, so use its parent's."""
    lines, parent = node.metadata.get("traceback_"), node.metadata.get("parent_")
    if lines:
        return "".join(lines)
    return None if parent is None else forward_traceback(parent)


def in_forward_mode() -> bool:
    """Return whether forward-mode AD is on, in which autograd saves tangents without calling any hook."""
    return bool(forward_ad._current_level >= 0)


def uses_compiled_autograd() -> bool:
    """Return whether the next backward will be traced and compiled, together with every hook that it runs."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def on_engine_thread() -> bool:
    """Return whether Python did not start this thread, as is true of those that run a device's backward."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def switch_on_anomaly_mode(replacements: Replacements) -> None:
    """Switch anomaly mode on until `replacements` are restored, unless the program has it on already."""
    if torch.is_anomaly_enabled():
        return
    # Torch 1.13 added the second argument, `check_nan`.
    checks_nan = [torch.is_anomaly_check_nan_enabled()] if hasattr(torch, "is_anomaly_check_nan_enabled") else []
    replacements.after_restoring(lambda: torch.set_anomaly_enabled(False, *checks_nan))
    # PyTorch's own NaN check would take a GradScaler's overflow for a fault, and misses infinity.
    torch.set_anomaly_enabled(True, *([False] if checks_nan else []))
