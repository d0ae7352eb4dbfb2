"""This module reads the fx graph that Dynamo hands to a backend: its writes, what they reach, and their lines.

saved/ decides from the summary of a graph whether it needs a repair, or a closer look while it runs.
"""

from __future__ import annotations

import inspect
import operator
import os
import re
from dataclasses import dataclass, field
from typing import Any, Iterator, List, Tuple

import torch
from torch import Tensor

from gradsafe_plugins._torch import RELEASE
from gradsafe_plugins._torch.entry_points import _OPERATORS, OUT, _is_in_place, _written_arguments
from gradsafe_plugins._torch.tensors import storage_key

GraphNode = Any  # torch.fx.Node
Stack = List[Tuple[str, int, str]]  # file, line and function, innermost first

_AUGMENTED = {getattr(operator, f"i{name}", None): f"__i{name}__" for name in _OPERATORS.split()}
_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
# Dynamo renames the rest of a function after a graph break.
_RESUMED = re.compile(r"^(?:(?:torch_dynamo_resume_in_)+(.*?)(?:_at_\d+)+|(?:<(?:resume|graph break) in )+(.*?)>+)$")
_NORMS = ("batch_norm", "native_batch_norm", "instance_norm")
# A norm's argument positions: `running_mean` in the Python function, the same in the built-in, and `training`.
_PYTHON_STATISTICS, _BUILT_IN_STATISTICS, _UPDATES = 1, 3, 5
_REBINDS = ("set_", "shallow_copy_data_")  # what `.data =` becomes
_ALIASES = ("_get_data_attr", "detach")
_METADATA = ("size", "dim", "numel", "stride", "sym_size", "_get_tensor_version", "_tensor_version")
_KERNEL = "triton_kernel_wrapper_mutation"
FUNCTION, CHECKPOINT = "autograd_function_apply", "tag_activation_checkpoint"
DATA_ATTRIBUTE, _HOOK = "_get_data_attr", "register_hook"
# The bodies of these are traced into the graph. A checkpoint only tags its nodes, for the partitioner to recompute.
INLINED = (CHECKPOINT, FUNCTION, "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled")


@dataclass(eq=False)
class GraphWrite:
    """This is a node of an fx graph that writes to the tensors of other nodes."""

    node: GraphNode
    operation: str
    targets: list[GraphNode]
    statistics: bool = False  # it is a norm's update of its running statistics

    @property
    def rebinds(self) -> bool:
        return self.operation in _REBINDS


@dataclass
class GraphSummary:
    """This says what a graph writes, and which further checks that calls for."""

    writes: list[GraphWrite] = field(default_factory=list)
    inputs: dict[int, GraphWrite] = field(default_factory=dict)  # the first write to each input, by its position
    attributes: list[tuple[Tensor, GraphWrite]] = field(default_factory=list)  # the same for the graph's own tensors
    may_hide_a_fault: bool = False  # it overwrites something that it has read, and PyTorch would not notice
    may_save_a_written_input: bool = False  # it reads and overwrites an input, which the partitioner may save
    has_own_kernels: bool = False  # it launches a hand-written Triton kernel
    overwrites_unsaved: bool = False  # it overwrites what a traced hook closes over, or a Function keeps on `ctx`
    writes_in_a_branch: bool = False  # it writes in a `cond`, or in another body that is traced separately


def name_of(node: GraphNode) -> str:
    target = node.target
    return target if isinstance(target, str) else str(getattr(target, "__name__", "")).partition(".")[0]


def leaves(value: Any) -> Iterator[Any]:
    """Yield the items inside nested lists, tuples and dictionaries. These are not autograd's leaves."""
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def write_of(node: GraphNode) -> GraphWrite | None:
    if node.op == "call_module":  # before torch 2.5, Dynamo does not look into torch's own layers
        layer = node.graph.owning_module.get_submodule(node.target)
        is_in_place = getattr(layer, "inplace", False) is True and (layer.training or not hasattr(layer, "p"))
        return GraphWrite(node, f"{type(layer).__name__.lower()}_", node.all_input_nodes[:1]) if is_in_place else None
    if node.op not in ("call_function", "call_method"):
        return None
    name = name_of(node)
    operation, written = _written_by(node, name)
    targets = [item for item in leaves(written) if isinstance(item, type(node))]
    return GraphWrite(node, operation, targets, operation in _NORMS) if targets else None


def _written_by(node: GraphNode, name: str) -> tuple[str, Any]:
    """Return the name of a node's operation, and the arguments that it writes to."""
    target, args, kwargs = node.target, node.args, node.kwargs

    def argument(position: int, keyword: str) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword)

    if name in _NORMS:
        first = _PYTHON_STATISTICS if inspect.isfunction(target) else _BUILT_IN_STATISTICS
        updates = argument(_UPDATES, "use_input_stats" if name == "instance_norm" else "training")
        return name, (argument(first, "running_mean"), argument(first + 1, "running_var")) if updates else ()
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return name, [argument(*written) for written in _written_arguments(target)]
    if kwargs.get("out") is not None:
        return OUT, kwargs["out"]
    if getattr(target, "__module__", None) == "_operator":  # `and_` and `or_` only look in-place
        operation = "__setitem__" if name == "setitem" else _AUGMENTED.get(target)
        return (operation, args[:1]) if operation else (name, ())
    if _is_in_place(name) or name == "__setitem__" or name in _AUGMENTED.values():
        return name, args[:1] or [kwargs.get(keyword) for keyword in ("input", "tensor", "self")]
    parameters = list(inspect.signature(target).parameters) if inspect.isfunction(target) else []
    if "inplace" in parameters and argument(parameters.index("inplace"), "inplace"):
        return f"{name}_", argument(0, parameters[0])
    if "max_norm" in parameters and "weight" in parameters and argument(parameters.index("max_norm"), "max_norm"):
        return "embedding_renorm_", argument(parameters.index("weight"), "weight")
    return name, ()


def saved_by_function(node: GraphNode, output: Any) -> list[Any]:
    """Return the items of a traced Function's forward `output` that it gave to `save_for_backward`.

    Before torch 2.11 the graph does not tell those from what it keeps on `ctx`, so both count.
    """
    return [output[1][position] for position in node.kwargs.get("saved_for_backward_idx", range(len(output[1])))]


def stack_of(node: GraphNode) -> Stack:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    innermost_first = frames if RELEASE == (2, 0) else frames[::-1]  # torch 2.1 reversed the order
    return [(file, int(line), _RESUMED.sub(r"\1\2", function)) for file, line, function in innermost_first]


def lines_of(graph: Any) -> set[tuple[str, int]]:
    """Return the source lines that a GraphModule was traced from."""
    return {(os.path.abspath(file), line) for node in _in_order(graph) for file, line, _ in stack_of(node)}


def module_path_of(node: GraphNode) -> str | None:
    """Return an expression for the module that a node ran in, over the frame's locals `L` and globals `G`."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    has_path = modules and isinstance(modules[-1], tuple)  # torch 2.0 gives only the class
    return re.sub(r"\.(\d+)", r"._modules['\1']", str(modules[-1][0])) if has_path else None


def summarize(graph: Any) -> GraphSummary:
    """Summarize the writes of a GraphModule, with the bodies of its checkpoints and Functions."""
    found = GraphSummary()
    nodes = list(_in_order(graph))
    found.has_own_kernels = any(name_of(node) == _KERNEL for node in nodes)
    for write in map(write_of, nodes):
        # No backward reads BatchNorm's counter.
        if write and not (write.operation == "add_" and "num_batches_tracked" in write.targets[0].name):
            found.writes.append(write)
    writes = {write.node: write for write in found.writes}
    if not writes:
        return found

    first: dict[int, GraphWrite] = {}  # the first write to each storage; the sets below hold storages too
    read: set[int] = set()
    read_before_write: set[int] = set()
    unversioned: set[int] = set()  # PyTorch's version check would miss a write to these
    unsaved: set[int] = set()  # the backward reads these, although autograd has not saved them
    for node in nodes:
        name, write = name_of(node), writes.get(node)
        written = _storages(*write.targets) if write else set()
        if name == DATA_ATTRIBUTE:
            unversioned.update(_storages(node))
        elif name == FUNCTION:
            output = list(getattr(node.graph.owning_module, node.args[0].target).graph.nodes)[-1].args[0]
            saved = _storages(*saved_by_function(node, output))
            unversioned.update(saved, _storages(node))
            read.update(saved)
            unsaved.update(_storages(*(item for item in leaves(output[1]) if isinstance(item, type(node)))) - saved)
        elif name == _HOOK:
            unsaved.update(_storages(*node.all_input_nodes[1:]))
        elif name not in INLINED:
            inside = (each for body in _bodies(node) for each in _in_order(body))
            found.writes_in_a_branch |= not writes.keys().isdisjoint(inside)
        if write is not None:
            found.overwrites_unsaved |= not written.isdisjoint(unsaved)
            read_before_write.update(written & read)
            if write.statistics or write.rebinds:
                unversioned.update(written)
            for key in written:
                first.setdefault(key, write)
        if node.op.startswith("call") and name not in (*_METADATA, CHECKPOINT):
            # A view reads nothing, but an in-place operation may save its own result.
            saves_target = write and not write.statistics and _has_gradient(node)
            passed_on = set() if saves_target else written if write else _storages(node)
            read.update(_storages(*node.all_input_nodes) - passed_on)
            if _has_gradient(node) and name not in _ALIASES:
                read.update(_storages(node))

    inputs = [node for node in graph.graph.nodes if node.op == "placeholder"]
    attributes = [node for node in graph.graph.nodes if node.op == "get_attr"]
    found.inputs = {at: first[key] for at, node in enumerate(inputs) for key in _storages(node) & first.keys()}
    for node in attributes:
        if isinstance(value := operator.attrgetter(node.target)(graph), Tensor):
            found.attributes += [(value, first[key]) for key in _storages(node) & first.keys()]
    if any(map(_has_gradient, nodes)):
        found.may_hide_a_fault = not unversioned.isdisjoint(read_before_write)
        found.may_save_a_written_input = not read.isdisjoint(_storages(*inputs, *attributes) & first.keys())
    return found


def _in_order(graph: Any) -> Iterator[GraphNode]:
    for node in graph.graph.nodes:
        for body in _bodies(node):
            yield from _in_order(body)
        yield node


def _bodies(node: GraphNode) -> list[Any]:
    owner = node.graph.owning_module
    found = (getattr(owner, item.target, None) for item in node.all_input_nodes if item.op == "get_attr")
    return [body for body in found if hasattr(body, "graph")]


def _tensors(node: GraphNode) -> list[Tensor]:
    return [item for item in leaves(node.meta.get("example_value")) if isinstance(item, Tensor)]


def _storages(*nodes: GraphNode) -> set[int]:
    """Return a key for each storage in which these nodes' results lie."""
    if RELEASE != (2, 0):
        return {storage_key(tensor) for node in nodes for tensor in _tensors(node)}
    keys: set[int] = set()
    for node in nodes:  # torch 2.0's graphs have no example values, so only a write is known to return an alias
        write = write_of(node)
        keys |= _storages(write.targets[0]) if write and not write.statistics else {id(node)}
    return keys


def _has_gradient(node: GraphNode) -> bool:
    results = (tensor.requires_grad and not tensor.is_leaf for tensor in _tensors(node))
    return node.op != "placeholder" and (RELEASE == (2, 0) or any(results))
