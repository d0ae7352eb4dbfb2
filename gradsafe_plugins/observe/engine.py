"""The tap on the autograd engine. Every backward and `autograd.grad` passes it, however it was imported."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.autograd import Variable

from gradsafe_plugins.observe.events import Read
from gradsafe_plugins.observe.graph import Node, leaf_of, walk
from gradsafe_plugins.observe.patches import Patches

current_node: Callable[[], Node] | None = getattr(torch._C, "_current_autograd_node", None)


class EngineCall:
    """After `run` come the engine's own arguments, by its names."""

    def __init__(
        self,
        run: Callable[[], Any],
        tensors: Sequence[Any],
        grad_tensors: object = None,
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
        self.inputs = inputs or ()
        self.retains_graph = keep_graph
        self.creates_graph = create_graph
        self.accumulates = accumulate_grad


def tap_engine(patches: Patches, handler: Callable[[EngineCall], Any]) -> None:
    """`handler` must return `call.run()`."""
    engine = Variable._execution_engine

    class TappedEngine(torch._C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            if not patches.live:
                return engine.run_backward(*args, **kwargs)
            return handler(EngineCall(functools.partial(engine.run_backward, *args, **kwargs), *args, **kwargs))

    patches.replace(Variable, "_execution_engine", TappedEngine())


@contextlib.contextmanager
def after_each_node(roots: list[Node], callback: Callable[[Node, Sequence[Any]], None]) -> Iterator[None]:
    """Call back with each node that runs and the gradients that it produced."""

    def hook(node: Node, produced: Sequence[Any], received: Sequence[Any]) -> None:
        callback(node, produced)

    handles = [node.register_hook(functools.partial(hook, node)) for node in walk(roots) if leaf_of(node) is None]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def attribute(read: Read, node: Node) -> None:
    read.node = node
    if node is not None:
        read.operation = type(node).__name__
        if torch.is_anomaly_enabled():
            read.forward_traceback = forward_traceback(node)


def forward_traceback(node: Node) -> str | None:
    lines = node.metadata.get("traceback_")
    return "".join(lines) if lines else None
