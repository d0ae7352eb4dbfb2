"""This module walks autograd graphs for session/, saved/ and the rules. No walk goes further than `MAX_NODES`."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.engine import Node, is_accumulator, sequence_number_of
from gradsafe_plugins._torch.saved_tensors import Field, fields_of, saves_tensors

# PyTorch frees a chain of nodes that Python has seen by recursion, which overflows the stack at about 35,000 nodes.
MAX_NODES = 12_000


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


def walk(roots: Iterable[Node]) -> Iterator[Node]:
    """Yield the nodes of `nodes_in`, each after its children."""
    roots = list(roots)
    unseen = set(nodes_in(roots))
    pending = [(root, False) for root in roots]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node in unseen:
            unseen.remove(node)
            pending.append((node, True))
            pending += [(child, False) for child in children(node)]


def nodes_in(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Node]:
    """Return the nodes of a graph, nearest first. Those in `seen` are skipped, and the others added to it."""
    seen = set() if seen is None else seen
    nodes = [root for root in dict.fromkeys(roots) if root not in seen]
    seen.update(nodes)
    for node in nodes:  # grows while it is read
        if len(seen) >= MAX_NODES:
            break
        for child in children(node):
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def fields_among(nodes: list[Node]) -> Iterator[Field]:
    """Yield the nodes' fields for saved tensors."""
    kinds = set(filter(saves_tensors, set(map(type, nodes))))
    return (field for node in nodes if type(node) in kinds for field in fields_of(node))


def leaves_in(roots: Iterable[Node]) -> Iterator[Tensor]:
    """Yield the tensors to which a backward from these nodes gives gradient, in no order."""
    return (leaf for leaf in map(leaf_of, nodes_in(roots)) if leaf is not None)


def leaves_behind(tensor: Tensor, numbers: range, seen: set[Node]) -> list[Tensor]:
    """Return the leaves behind a tensor, through nodes with a sequence number in `numbers`. Skip and fill `seen`."""
    leaves, pending = [], [tensor.grad_fn]
    while pending and len(seen) < MAX_NODES:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf, number = leaf_of(node), sequence_number_of(node)
        if leaf is not None:
            leaves.append(leaf)
        elif number is None or number in numbers:
            pending += children(node)
    return leaves
