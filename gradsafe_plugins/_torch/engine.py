"""The autograd engine, and the Python code that it calls: Functions and hooks."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable, Sequence

import torch
from torch.autograd import Variable, forward_ad

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find

Node = Any  # torch 1.10 has no common class

FUNCTION_NODE: Any = find("torch.autograd.function", "BackwardCFunction")
TO_SAVE = "to_save"
MARKED_DIRTY = "dirty_tensors"
# Other attributes through which a ctx hands tensors to autograd.
AUTOGRADS_OWN = frozenset({"saved_for_forward", "non_differentiable"})
current_node: Callable[[], Node] | None = find("torch._C", "_current_autograd_node")
# Counts the autograd nodes that this thread has made; always 0 on torch 1.
sequence_number: Callable[[], int] = find("torch._C._autograd", "_get_sequence_nr") or (lambda: 0)
in_transform: Callable[[], bool] = find("torch._C", "_are_functorch_transforms_active") or (lambda: False)
_swapping = threading.RLock()


class EngineCall:
    """One backward or `autograd.grad`. After `run` come the engine's own arguments, by its names."""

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
    """Every backward passes it, however it was imported. `handler` must return `call.run()`."""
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
    """`on_forward` becomes the constructor of each `ctx`, and `run_backward` stands in for a call of its backward."""

    def wrap(name: str) -> None:
        original = getattr(FUNCTION_NODE, name)

        def apply(ctx: Node, *gradients: Any) -> Any:
            return run_backward(original, ctx, gradients) if replacements.live else original(ctx, *gradients)

        replacements.replace(FUNCTION_NODE, name, apply)

    replacements.replace(FUNCTION_NODE, "__init__", on_forward)
    wrap("apply")
    if hasattr(FUNCTION_NODE, "apply_boxed"):
        wrap("apply_boxed")


class _Intercepted:
    """Stands in a Function's class for one of its methods, until that is next looked up."""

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
    """The `autograd.Function` class."""
    return ctx._forward_cls


def is_torchs(function: Any) -> bool:
    """Whether a Function's backward is torch's own code, which looks nothing up by name. A custom operator's is not."""
    return bool(function.__module__.startswith("torch.") and not function.__module__.startswith("torch._library"))


def wrap_node_hooks(replacements: Replacements, wrap: Callable[[Any], Any]) -> None:
    """`wrap` is given each hook and pre-hook that is registered on a node, and returns the one to register."""
    owner = torch.autograd.function._HookMixin
    original: Callable[..., Any] = owner._register_hook

    def register(hooks: Any, hook: Any) -> Any:
        return original(hooks, wrap(hook) if replacements.live else hook)

    replacements.replace(owner, "_register_hook", staticmethod(register))


def is_accumulating(hook_arguments: Sequence[Any]) -> bool:
    """Whether the running node hook belongs to a leaf's accumulator, which outlives any one graph."""
    if current_node is not None:
        return len(hook_arguments) > 0 and type(hook_arguments[0]) is tuple and is_accumulator(current_node())
    return len(hook_arguments) == 2 and hook_arguments[0] == ()


def is_accumulator(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def sequence_number_of(node: Node) -> int | None:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def forward_traceback(node: Node) -> str | None:
    """A node made on a device's thread has no Python frames, so the node whose backward made it answers for it."""
    lines, parent = node.metadata.get("traceback_"), node.metadata.get("parent_")
    if lines:
        return "".join(lines)
    return None if parent is None else forward_traceback(parent)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, which autograd saves past every hook."""
    return bool(forward_ad._current_level >= 0)


def uses_compiled_autograd() -> bool:
    """Whether the next backward will be traced and compiled, together with every hook that it runs."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def on_engine_thread() -> bool:
    """A device's backward runs on threads that Python did not start."""
    return isinstance(threading.current_thread(), threading._DummyThread)
