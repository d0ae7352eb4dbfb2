"""Repairs an overwrite inside one graph while AOTAutograd traces it: the traced backward reads the old value.

The trace is functional, so a clone there only names the value from before the write. Unread, it costs nothing.
"""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import RELEASE, find, require
from gradsafe_plugins._torch.engine import current_node
from gradsafe_plugins._torch.graph_ops import operator_named
from gradsafe_plugins._torch.graphs import (
    CHECKPOINT,
    FUNCTION,
    INLINED,
    GraphNode,
    GraphWrite,
    leaves,
    name_of,
    saved_by_function,
    write_of,
)
from gradsafe_plugins._torch.tensors import describe, storage_key
from gradsafe_plugins.errors import IN_PLACE_ERROR

# These are taken on import, before the checker wraps them.
_push = find("torch._C._autograd", "_push_saved_tensors_default_hooks")
_pop = find("torch._C._autograd", "_pop_saved_tensors_default_hooks")
_defer_hooks = find("torch._C._autograd", "_saved_tensors_hooks_set_tracing") or (lambda is_tracing: False)
_hooks_are_allowed = find("torch._C._autograd", "_saved_tensors_hooks_is_enabled")

_OPAQUE_WRITER = "the graph that torch.compile traced does not show what this call modifies"

next_number: Callable[[], int] = itertools.count().__next__


@dataclass(eq=False)
class GraphFault:
    """This says that the backward of one node in a compiled graph needs what another node overwrites."""

    write: GraphWrite
    victim: GraphNode
    tensor: str
    needed_by: str | None  # the name of the autograd node
    size: int = 0  # in bytes, if the shape is fixed
    number: int | None = None  # if the write moves no version, `compare` reports a difference under this number
    loss: str = ""  # why it cannot be repaired
    stock_raises: bool = False


@dataclass(eq=False)
class _Saved:
    """This is a tensor that the traced forward saved, with the first write to it and its value before that."""

    tensor: Tensor
    version: int
    node: GraphNode
    write: GraphWrite | None = None
    old: Tensor | None = None
    is_checked: bool = True  # stock PyTorch would compare its version


def probe() -> None:
    require(_push and _pop and _hooks_are_allowed, "a stack of saved-tensor hooks")
    require(hasattr(torch.fx.Interpreter, "run_node"), "an fx.Interpreter to run each node through run_node")
    _is_functional()


def _is_functional() -> bool:
    if RELEASE < (2, 2):  # these functionalize in C++, with no mode
        return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.Functionalize)
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size() if all(type(size) is int for size in tensor.shape) else 0


class Retrace:
    """This class follows AOTAutograd's traces of one graph, and gives the traced backward the old values."""

    def __init__(self, is_ignored: Callable[[GraphWrite], bool]) -> None:
        self.faults: list[GraphFault] = []
        self._is_ignored = is_ignored
        self._thread = threading.get_ident()
        self._intact: dict[int, list[_Saved]] = {}  # by storage
        self._is_inside_operator = False
        self._last_output: Any = None  # what the latest body of a Function returned
        self._of_functions: dict[tuple[Any, int], tuple[Tensor, _Saved]] = {}  # the keys are a backward body and an id

    def install(self, replacements: Replacements) -> None:
        def is_not_ours() -> bool:
            return threading.get_ident() != self._thread or self._is_inside_operator or not _is_functional()

        def run_node(original: Callable[..., Any], interpreter: Any, node: GraphNode) -> Any:
            # Before torch 2.10 a Function's bodies are called, not interpreted, and would then get past us.
            for body in (interpreter.env[each] for each in node.args[:2] if name_of(node) == FUNCTION):
                replacements.replace(body, "forward", torch.fx.Interpreter(body).run)
            if node.op.startswith("call"):
                return self._run(node, interpreter.env, lambda: original(interpreter, node))
            result = original(interpreter, node)
            if node.op == "output":
                self._last_output = result
            saved = self._of_functions.get((node.graph, id(result))) if node.op == "placeholder" else None
            return result if saved is None else self._unpack(saved[1])

        replacements.wrap(torch.fx.Interpreter, "run_node", run_node, unless=is_not_ours)

    def _run(self, node: GraphNode, values: dict[GraphNode, Any], run: Callable[[], Any]) -> Any:
        def tensors(nodes: list[GraphNode]) -> list[Tensor]:
            return [item for item in leaves([values[each] for each in nodes]) if isinstance(item, Tensor)]

        name, given, write = name_of(node), tensors(node.all_input_nodes), write_of(node)
        targets = {storage_key(target): target for target in tensors(write.targets)} if write else {}
        if write is not None and not self._is_ignored(write):
            for key in targets:
                for saved in self._intact.pop(key, ()):
                    saved.write, saved.old = write, saved.tensor.clone()
        if name == CHECKPOINT or not given or not torch.is_grad_enabled() or not _hooks_are_allowed():
            result = run()
        else:
            result = self._run_hooked(node, write, targets, run)
        for tensor in given:
            for saved in self._intact.get(storage_key(tensor), ()):
                if saved.write is None and saved.tensor._version != saved.version:
                    saved.write = write or GraphWrite(node, name, [])
        if name == FUNCTION:
            self._note_function(node, values[node.args[1]].graph)
        return result

    def _note_function(self, node: GraphNode, backward: Any) -> None:
        """Record what a traced Function saved, since its backward gets that without hooks or version checks."""
        for tensor in saved_by_function(node, self._last_output):
            if isinstance(tensor, Tensor):
                saved = _Saved(tensor.detach(), tensor._version, node, is_checked=False)
                self._intact.setdefault(storage_key(tensor), []).append(saved)
                self._of_functions[backward, id(tensor)] = tensor, saved

    def _run_hooked(
        self, node: GraphNode, write: GraphWrite | None, targets: dict[int, Tensor], run: Callable[[], Any]
    ) -> Any:
        versions = {key: target._version for key, target in targets.items()}

        def pack(tensor: Tensor) -> _Saved:
            key, saved = storage_key(tensor), _Saved(tensor.detach(), tensor._version, node)
            if write is not None and key in targets and write.statistics:
                return saved  # in training, the backward ignores them
            if write is not None and key in targets and targets[key]._version == versions[key]:
                if not self._is_ignored(write):  # an operand of the write itself, as in `x *= x`
                    saved.write, saved.old = write, saved.tensor.clone()
            else:
                self._intact.setdefault(key, []).append(saved)
            return saved

        was_deferred = _defer_hooks(False)
        _push(pack, self._unpack)
        self._is_inside_operator = name_of(node) not in INLINED
        try:
            return run()
        finally:
            self._is_inside_operator = False
            _pop()
            _defer_hooks(was_deferred)

    def _unpack(self, saved: _Saved) -> Tensor:
        """Return the value that the forward saved. Hooks switch PyTorch's version check off, so it is made here."""
        has_moved = saved.tensor._version != saved.version
        if saved.write is None or saved.old is None:
            if not has_moved:
                return saved.tensor
            if saved.write is not None and not self._is_ignored(saved.write):
                self._note(saved, saved.write).loss = _OPAQUE_WRITER
            raise RuntimeError(f"{IN_PLACE_ERROR}: {describe(saved.tensor)}")
        fault = self._note(saved, saved.write)
        if has_moved:
            fault.stock_raises = saved.is_checked
            return saved.old
        fault.number = next_number()
        old: Tensor = operator_named("compare")(saved.old, saved.tensor, fault.number)
        return old

    def _note(self, saved: _Saved, write: GraphWrite) -> GraphFault:
        node = current_node() if current_node else None
        needed_by = None if node is None else type(node).__name__
        self.faults.append(GraphFault(write, saved.node, describe(saved.tensor), needed_by, size_of(saved.tensor)))
        return self.faults[-1]
