"""Repairs a compiled backward that would read an input which its own forward overwrites.

In the joint graph an input stands for its old value. The compiler drops clones and recomputes cheap operations from
their inputs, so it may save an input that the forward then overwrites, and no version check sees that.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import operator
import threading
from dataclasses import dataclass
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find, require
from gradsafe_plugins._torch.equality import same_values
from gradsafe_plugins._torch.graph_ops import Kept, operator_named
from gradsafe_plugins._torch.graphs import GraphNode, name_of, write_of
from gradsafe_plugins._torch.retrace import next_number, size_of
from gradsafe_plugins._torch.tensors import describe, unobserved

_PARTITIONERS, _EXTRACT = "torch._functorch.partitioners", "_extract_fwd_bwd_modules"
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_READ_NO_VALUES = ("sym_size", "sym_stride", "sym_numel", "zeros_like", "ones_like", "empty_like", "new_zeros")


@dataclass(eq=False)
class SavedInput:
    """This is an input that the compiled forward overwrites and the backward reads, or a view of such an input."""

    number: int  # `keep` hands its copy over under this number
    tensor: str
    size: int
    users: list[tuple[GraphNode, Sequence[GraphNode]]]  # the backward's nodes that read it, and through which views

    def spoiled_user(self, kept: Kept) -> GraphNode | None:
        """Once the forward has run, return a node that would have read other values than the forward did."""
        with unobserved():
            for user, views in self.users:
                if not same_values(_through(views, kept.live), _through(views, kept.copy)):
                    return user
        return None


def probe() -> None:
    extract = find(_PARTITIONERS, _EXTRACT)
    takes_count = extract and "num_fwd_outputs" in inspect.getfullargspec(extract).kwonlyargs
    require(takes_count, "the partitioner to split a graph in _extract_fwd_bwd_modules")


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
        saved = SavedInput(next_number(), describe(value), size_of(value), list(_users_of(twin, ())))
        if not saved.users:
            continue
        first_call = next(each for each in graph.nodes if each.op != "placeholder")
        with graph.inserting_before(first_call if node.op == "placeholder" else node.next):
            values[position] = kept = graph.call_function(operator_named("keep"), (node, saved.number))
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
    """Tell a view by its operator. Once clones are dropped, the example values no longer show what is shared."""
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_operator and (node.target.is_view or name_of(node) in _UNDECLARED_VIEWS)


def _base(node: GraphNode) -> GraphNode:
    while _is_view(node):
        node = node.args[0]
    return node


def _users_of(node: GraphNode, views: Sequence[GraphNode]) -> Iterator[tuple[GraphNode, Sequence[GraphNode]]]:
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
