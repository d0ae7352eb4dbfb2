"""This module repairs an overwrite inside one compiled graph, when saved/regions.py asks for it.

`Retrace` works while AOTAutograd traces the graph, and makes the traced backward read the old value. The trace is
functional, so a clone there only refers to the value from before the write, and costs nothing unless it is read.

The partitioner then drops clones and recomputes cheap operations from their inputs. So it may save an input that the
forward overwrites, which no version check sees. `wrap_partitioner` gives the backward a copy of such an input.

Both put custom operators into the graph, since the compiler would see through a clone and remove it.
"""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import itertools
import operator
import threading
from dataclasses import dataclass
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import RELEASE, find, require
from gradsafe_plugins._torch.dynamo import has_compiler
from gradsafe_plugins._torch.engine import current_node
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
from gradsafe_plugins._torch.tensors import describe, same_values, span_of, storage_key, unobserved
from gradsafe_plugins.errors import IN_PLACE_ERROR

# These are taken on import, before the checker wraps them.
_push = find("torch._C._autograd", "_push_saved_tensors_default_hooks")
_pop = find("torch._C._autograd", "_pop_saved_tensors_default_hooks")
_defer_hooks = find("torch._C._autograd", "_saved_tensors_hooks_set_tracing") or (lambda is_tracing: False)
_hooks_are_allowed = find("torch._C._autograd", "_saved_tensors_hooks_is_enabled")

_OPAQUE_WRITER = "the graph that torch.compile traced does not show what this call modifies"

_next_number: Callable[[], int] = itertools.count().__next__
_PARTITIONERS, _EXTRACT = "torch._functorch.partitioners", "_extract_fwd_bwd_modules"
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_READ_NO_VALUES = ("sym_size", "sym_stride", "sym_numel", "zeros_like", "ones_like", "empty_like", "new_zeros")


class Kept(NamedTuple):
    """This pairs a saved input with the copy that backward gets in its place."""

    number: int
    live: Tensor
    copy: Tensor


class _Thread(threading.local):
    def __init__(self) -> None:
        self.changed: set[int] = set()  # see `take_changed`
        self.kept: list[Kept] | None = None  # see `collect_kept`


_thread = _Thread()


def collect_kept(into: list[Kept] | None) -> list[Kept] | None:
    """Have this thread's calls of `keep` append to a list, and return the list that they filled until now."""
    before, _thread.kept = _thread.kept, into
    return before


def take_changed() -> set[int]:
    """Return the numbers for which `compare` has found a difference on this thread since the last call."""
    changed, _thread.changed = _thread.changed, set()
    return changed


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its exact strides, gaps and repeats included, since the backward is compiled for them."""
    if not tensor.numel():
        return _allocate(tensor)
    span = span_of(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _allocate(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _keep(tensor: Tensor, number: int) -> Tensor:
    with unobserved():
        copy = _copy(tensor)
        if _thread.kept is not None:
            _thread.kept.append(Kept(number, tensor.detach(), copy.detach()))
    return copy


def _compare(old: Tensor, new: Tensor, number: int) -> Tensor:
    if not same_values(old, new):
        _thread.changed.add(number)
    with unobserved():
        return _copy(old)


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    """Define the operators at the first repair, and for good, since a graph may call them much later."""
    api: Any = torch.library
    library = api.Library("gradsafe", "DEF")
    wanted = "needs_exact_strides", "cudagraph_unsafe"  # from torch 2.8
    tags = [getattr(torch.Tag, name) for name in wanted if hasattr(torch.Tag, name)]
    for name, arguments, kernel in (("keep", "Tensor tensor", _keep), ("compare", "Tensor old, Tensor new", _compare)):
        library.define(f"{name}({arguments}, int number) -> Tensor", **{"tags": tags} if tags else {})
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, _allocate, "Meta")
    return library


def _operator(name: str) -> Any:
    """Return `keep(tensor, number)` or `compare(old, new, number)`. Both return a copy of their first argument."""
    _library()
    return getattr(torch.ops.gradsafe, name).default


@dataclass(eq=False)
class GraphFault:
    """This says that the backward of one node in a compiled graph needs what another node overwrites."""

    write: GraphWrite
    victim: GraphNode  # the node that saved the tensor
    tensor: str
    needed_by: str | None  # the name of the autograd node
    size: int = 0  # in bytes, if the shape is fixed
    number: int | None = None  # if the write moves no version, `compare` reports a difference under this number
    stop_reason: str = ""  # why it cannot be repaired
    stock_raises: bool = False  # plain PyTorch would raise an error


@dataclass(eq=False)
class _Saved:
    """This is a tensor that the traced forward saved, with the first write to it and its value before that."""

    tensor: Tensor
    version: int
    node: GraphNode
    write: GraphWrite | None = None
    old: Tensor | None = None
    is_checked: bool = True  # plain PyTorch would compare its version


def probe() -> None:
    """Raise if this torch has a compiler that lacks something which the repairs need."""
    if has_compiler():
        require(_push and _pop and _hooks_are_allowed, "a stack of saved-tensor hooks")
        require(hasattr(torch.fx.Interpreter, "run_node"), "an fx.Interpreter to run each node through run_node")
        _is_functional()
        extract = find(_PARTITIONERS, _EXTRACT)
        takes_count = extract and "num_fwd_outputs" in inspect.getfullargspec(extract).kwonlyargs
        require(takes_count, "the partitioner to split a graph in _extract_fwd_bwd_modules")


def _is_functional() -> bool:
    """Return whether AOTAutograd's functionalization is active on this thread."""
    if RELEASE < (2, 2):  # before torch 2.2, functionalization has no Python mode
        return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.Functionalize)
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def _size_of(tensor: Tensor) -> int:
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
        """Run one node of the trace. If it writes, first clone each saved tensor that it is about to overwrite."""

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
                return saved  # the backward of a training norm ignores its running statistics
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
                self._note(saved, saved.write).stop_reason = _OPAQUE_WRITER
            raise RuntimeError(f"{IN_PLACE_ERROR}: {describe(saved.tensor)}")
        fault = self._note(saved, saved.write)
        if has_moved:
            fault.stock_raises = saved.is_checked
            return saved.old
        fault.number = _next_number()
        old: Tensor = _operator("compare")(saved.old, saved.tensor, fault.number)
        return old

    def _note(self, saved: _Saved, write: GraphWrite) -> GraphFault:
        node = current_node() if current_node else None
        needed_by = None if node is None else type(node).__name__
        self.faults.append(GraphFault(write, saved.node, describe(saved.tensor), needed_by, _size_of(saved.tensor)))
        return self.faults[-1]


@dataclass(eq=False)
class SavedInput:
    """This is an input that the compiled forward overwrites and the backward reads, or a view of such an input."""

    number: int  # `keep` hands its copy over under this number
    tensor: str
    size: int
    users: list[tuple[GraphNode, Sequence[GraphNode]]]  # the backward's nodes that read it, and through which views

    def spoiled_user(self, kept: Kept) -> GraphNode | None:
        """Return a backward node that would have read changed values without the copy. Call this after the forward."""
        with unobserved():
            for user, views in self.users:
                if not same_values(_through(views, kept.live), _through(views, kept.copy)):
                    return user
        return None


def wrap_partitioner(replacements: Replacements, on_saved_input: Callable[[SavedInput], None]) -> None:
    """Copy the saved inputs of this thread's compilation, before inductor makes anything in-place again."""
    thread = threading.get_ident()

    def extract(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        forward, backward = original(*args, **kwargs)
        for saved in _copy_saved_inputs(forward, backward, kwargs["num_fwd_outputs"]):
            on_saved_input(saved)
        return forward, backward

    replacements.wrap(
        importlib.import_module(_PARTITIONERS), _EXTRACT, extract, lambda: threading.get_ident() != thread
    )


def _copy_saved_inputs(forward: Any, backward: Any, results: int) -> list[SavedInput]:
    """Make the forward graph save a copy of each input that it overwrites and the backward reads, and return those."""
    graph, found = forward.graph, []
    _drop_repeated_writes(forward, backward)
    written, written_in_backward = _written_inputs(graph), _written_inputs(backward.graph)
    received = {node.name: node for node in backward.graph.nodes if node.op == "placeholder"}
    output = next(node for node in graph.nodes if node.op == "output")
    values = list(output.args[0])
    for position, node in list(enumerate(values))[results:]:
        value, twin = node.meta.get("val"), received.get(node.name)
        if not isinstance(value, Tensor) or twin is None or twin in written_in_backward or _base(node) not in written:
            continue
        saved = SavedInput(_next_number(), describe(value), _size_of(value), list(_users_of(twin, ())))
        if not saved.users:
            continue
        first_call = next(each for each in graph.nodes if each.op != "placeholder")
        with graph.inserting_before(first_call if node.op == "placeholder" else node.next):
            values[position] = kept = graph.call_function(_operator("keep"), (node, saved.number))
        kept.meta = {key: copy.copy(node.meta[key]) for key in ("stack_trace", "tensor_meta") if key in node.meta}
        with value.fake_mode:  # type: ignore[attr-defined]
            kept.meta["val"] = twin.meta["val"] = value.new_empty_strided(value.shape, value.stride())
        found.append(saved)
    if found:
        output.args = (type(output.args[0])(values),)
        forward.recompile()
    return found


def _drop_repeated_writes(forward: Any, backward: Any) -> None:
    """Take a forward's write to a saved input out of the backward, where torch 2.4 to 2.8 repeat it."""
    in_forward = {node.name for node in forward.graph.nodes if name_of(node) == "copy_"}
    pending = [node for node in backward.graph.nodes if name_of(node) == "copy_" and node.name in in_forward]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not node.users and node in backward.graph.nodes:
            pending += node.all_input_nodes
            backward.graph.erase_node(node)
            backward.recompile()


def _written_inputs(graph: Any) -> set[GraphNode]:
    writes = filter(None, map(write_of, graph.nodes))
    # A norm is functional here, and `set_` is what `.data =` becomes.
    bases = {_base(target) for write in writes if not write.statistics for target in write.targets}
    return {node for node in bases if node.op == "placeholder"}


def _is_view(node: GraphNode) -> bool:
    """Return whether a node is a view, by its operator. With clones dropped, example values no longer show that."""
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and (node.target.is_view or name_of(node) in _UNDECLARED_VIEWS)


def _base(node: GraphNode) -> GraphNode:
    while _is_view(node):
        node = node.args[0]
    return node


def _users_of(node: GraphNode, views: Sequence[GraphNode]) -> Iterator[tuple[GraphNode, Sequence[GraphNode]]]:
    """Yield each node that reads the values of `node`, with the chain of views through which it does so."""
    for user in node.users:
        if _is_view(user) and user.all_input_nodes == [node] and name_of(user) != "as_strided":
            yield from _users_of(user, (*views, user))
        elif name_of(user) not in _READ_NO_VALUES and not _is_passed_over(node, user):
            yield user, views


def _is_passed_over(node: GraphNode, user: GraphNode) -> bool:
    """Return whether `node` is only a running statistic of a training norm, whose backward ignores it."""
    if "batch_norm" not in name_of(user) or not isinstance(user.target, torch._ops.OpOverload):
        return False
    given = dict(zip((argument.name for argument in user.target._schema.arguments), user.args))
    trains = given.get("training", given.get("train", "with_update" in name_of(user)))
    return bool(trains) and all(name.startswith("running_") for name, value in given.items() if value is node)


def _through(views: Sequence[GraphNode], tensor: Any) -> Any:
    for view in views:
        tensor = view.target(tensor, *view.args[1:], **view.kwargs)
    return tensor
