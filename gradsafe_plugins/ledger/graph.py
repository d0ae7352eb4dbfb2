"""Walks over autograd graphs."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Sequence

from torch import Tensor

from gradsafe_plugins._torch.engine import Node, is_accumulator, sequence_number_of
from gradsafe_plugins._torch.slots import Field, fields_of, has_slots

# Nodes that only prepare a weight for use: views, casts and normalisations.
_WEIGHT_PREPARATION = (
    "T Transpose Permute View Reshape ReshapeAlias UnsafeView Expand Squeeze Unsqueeze Slice Select AsStrided Alias "
    "ToCopy Copy Clone Div Mul Mv Dot Norm WeightNormInterface Broadcast Embedding Exp Softplus Sigmoid Softmax"
)
_PREPARES_WEIGHT = frozenset(_WEIGHT_PREPARATION.split())


def roots_of(outputs: Iterable[Any]) -> list[Node]:
    nodes = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    return [node for node in nodes if node is not None]


def children(node: Node) -> list[Node]:
    try:
        return [child for child, _ in node.next_functions if child is not None]
    except RuntimeError:  # a Function's ctx outlives its node
        return []


def leaf_of(node: Node) -> Tensor | None:
    leaf: Tensor | None = node.variable if is_accumulator(node) else None
    return leaf


def walk(roots: Iterable[Node], seen: set[Node] | None = None) -> Iterator[Node]:
    """Every node once, each after its children."""
    seen = set() if seen is None else seen
    pending = [(root, False) for root in roots]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(child, False) for child in children(node)]


def nodes_toward(roots: Iterable[Node], inputs: Sequence[Any]) -> list[Node]:
    """Those that a backward runs if it is asked only for the gradients of `inputs`; without any, all."""
    if not inputs:
        return list(walk(roots))
    ends, leaves = set(roots_of(inputs)), set(map(id, inputs))
    running = []
    for node in walk(roots):
        if not ends.isdisjoint(children(node)):
            running.append(node)
            ends.add(node)
        elif id(leaf_of(node)) in leaves:
            ends.add(node)
    return running


def fields_in(roots: Iterable[Node]) -> Iterator[Field]:
    """The slots of a whole graph, in no order."""
    return fields_among(nodes_in(roots))


def nodes_in(roots: Iterable[Node]) -> list[Node]:
    """In no order. A repair may wait for this, so it is quicker than `walk`."""
    nodes = list(dict.fromkeys(roots))
    seen = {None, *nodes}
    for node in nodes:  # grows while it is read
        try:
            edges = node.next_functions
        except RuntimeError:
            edges = ()
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def fields_among(nodes: list[Node]) -> Iterator[Field]:
    kinds = set(filter(has_slots, set(map(type, nodes))))
    return (field for node in nodes if type(node) in kinds for field in fields_of(node))


def leaves_in(roots: Iterable[Node]) -> Iterator[Tensor]:
    """The tensors to which a backward from these nodes gives gradient, in no order."""
    return (leaf for leaf in map(leaf_of, nodes_in(roots)) if leaf is not None)


def leaves_behind(tensor: Tensor, first_node: int, seen: set[Node]) -> list[Tensor]:
    """Those from which nodes numbered `first_node` or higher computed it. Nodes in `seen` are skipped, and added."""
    leaves, pending = [], [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf, number = leaf_of(node), sequence_number_of(node)
        if leaf is not None:
            leaves.append(leaf)
        elif number is None or number >= first_node:
            pending += children(node)
    return leaves


def _kind(node: Node) -> str:
    return type(node).__name__.partition("Backward")[0]


def passages(roots: list[Node], owners: Callable[[Tensor], int], receivers: int) -> dict[int, int]:
    """Map optimizers whose weights the gradient flows through to those further upstream that it then reaches.

    Sets of optimizers are bit masks: `owners` gives those of a leaf, and `receivers` all that got gradient.
    """
    reach: dict[Node, int] = {}
    weights: set[Node] = set()
    found: dict[int, int] = {}
    checkpoints = 0
    for node in walk(roots):
        leaf = leaf_of(node)
        if leaf is not None:
            reach[node] = owners(leaf)
            weights.add(node)
            continue
        used = upstream = 0
        for child in children(node):
            if child in weights:
                used |= reach[child]
            else:
                upstream |= reach[child]
        reach[node] = used | upstream
        kind = _kind(node)
        if kind in _PREPARES_WEIGHT and all(child in weights for child in children(node)):
            weights.add(node)
        elif kind == "CheckpointFunction":
            checkpoints |= upstream
        elif used and upstream:
            found[used] = found.get(used, 0) | upstream
    hidden = receivers
    for root in roots:
        hidden &= ~reach[root]
    if hidden and checkpoints:  # the weights inside a reentrant checkpoint are not in the graph
        found[hidden] = checkpoints
    return found
