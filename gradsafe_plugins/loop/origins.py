"""This module remembers which line made each node, which backward freed it, and which variable kept it afterwards.

The pack hook of saved/ fills its log, and the rules graph-freed and stale-graph read it to explain an old graph.
"""

from __future__ import annotations

import itertools
import operator
import re
import threading
import weakref
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, List, Tuple

from gradsafe_plugins._torch import sequence_numbers
from gradsafe_plugins._torch.engine import Node, is_accumulator
from gradsafe_plugins._torch.saved_tensors import saves_tensors
from gradsafe_plugins.loop.events import Backward, OptimizerInfo, Read
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.graph import MAX_NODES, children, leaves_in, nodes_in, roots_of
from gradsafe_plugins.source.places import Place

FREED_ERROR = "backward through the graph a second time"

# An entry of the log: the node's sequence number plus one, the thread, the place, the serial, and one saved tensor.
Operation = Tuple[int, int, Place, int, "weakref.ref[Any]"]
# The first list names the variables that kept a graph alive. A second may name others that held the same tensors.
VariableNames = List[List[str]]

_MAX_OPERATIONS = 16384  # only the newest are kept, since a backward reaches an old graph through its newest nodes
_MAX_BACKWARDS = 16
_MAX_VARIABLES = 4096
_record_of = operator.itemgetter(4)


@dataclass
class OldGraph:
    """This is the part of a backward's graph that an earlier call has freed."""

    freed_by: Backward | None  # the backward that freed it; the failing one itself, if a nested backward did
    is_stale: bool  # the graph is from an earlier iteration
    entrances: list[Read]  # the freed nodes nearest to the loss, if their forward was logged
    is_remade: bool = False  # the lines that made those nodes have run again since


class Origins:
    """This class logs the operations that save tensors. That costs one append each; only a finding reads the log."""

    def __init__(self, gradients: Gradients, has_numbers: bool) -> None:
        self._gradients = gradients
        self.has_numbers = has_numbers
        self.checkpoint_at: Callable[[Node], Place | None] = lambda _: None  # finds a reentrant checkpoint's call
        self.saving_threads: set[int] = set()  # the threads that have been seen to build a graph
        self.waiting: deque[Operation] = deque(maxlen=_MAX_OPERATIONS)  # the operations that await their backward
        self.recent: deque[tuple[int, Backward]] = deque(maxlen=2 * _MAX_BACKWARDS)  # with the next sequence number
        # Only the first and the latest backward of each call site are kept, since more would slow garbage collection.
        self._freed: dict[tuple[object, bool], tuple[Backward, list[Operation]]] = {}
        self._variables: dict[int, list[str]] = {}  # variables' names, by the sequence number of their `grad_fn`

    @property
    def can_compare(self) -> bool:
        """Return whether sequence numbers tell the order of nodes, since only this thread has built graphs."""
        return self.has_numbers and self.saving_threads <= {threading.get_ident()}

    def after_backward(self, backward: Backward) -> None:
        """Move the operations whose saved tensors this backward has freed from `waiting` to `_freed`."""
        operations = list(self.waiting)
        self.waiting.clear()
        if any(map(weakref.ref.__call__, map(_record_of, operations))):
            self.waiting.extend([operation for operation in operations if operation[4]() is not None])
            operations = [operation for operation in operations if operation[4]() is None]
        if operations and not backward.retains_graph:
            key = backward.identity, (backward.identity, False) in self._freed
            self._freed.pop(key, None)
            self._freed[key] = backward, operations
            if len(self._freed) > _MAX_BACKWARDS:
                del self._freed[next(iter(self._freed))]

    def note_variables(self, variables: Iterable[tuple[str, Node]]) -> None:
        """Remember for each node the first plain variable and the first attribute or item that hold it."""
        for name, node in itertools.islice(variables, _MAX_VARIABLES):
            if self._is_comparable(node):
                known = self._variables.setdefault(sequence_numbers.number_of(node), [name])
                if len(known) == 1 and _are_rivals(known[0], name):
                    known.append(name)

    def operations(self) -> Iterator[tuple[int, Place]]:
        """Yield the serial and the place of each operation in the first and the last iteration, oldest first."""
        return ((operation[3], operation[2]) for operation in self._operations())

    def has_saved_since(self, serial: int) -> bool:
        """Return whether a logged forward has run since that event, and still awaits its backward."""
        try:
            return self.waiting[-1][3] >= serial
        except IndexError:
            return False

    def read_at(self, node: Node) -> Read | None:
        """Return where a node was made, if that is in the log."""
        key = sequence_numbers.number_of(node) + 1, threading.get_ident()
        return next((_as_read(operation, node) for operation in self._operations() if operation[:2] == key), None)

    def old_graph(self, backward: Backward) -> OldGraph:
        """Find the freed part in the graph of a backward that has just failed with `FREED_ERROR`."""
        roots = backward.failed_roots or roots_of(backward.outputs)
        for freed_by, operations in list(self._freed.values()):
            entrances = self._entrances(roots, operations)
            if entrances:
                later = [item[2] for item in self._operations() if item[3] >= freed_by.serial]
                is_remade = any(read.place in later for read in entrances)
                # The same backward line has reached a graph that nothing trains: it is reused from batch to batch.
                nodes = [read.node for read in entrances]
                is_constant = freed_by.identity == backward.identity and not self.trainers(nodes)
                is_stale = is_remade or is_constant or freed_by.iteration != backward.iteration
                return OldGraph(freed_by, is_stale, entrances, is_remade)
        earlier = self._candidates(roots, backward)
        if backward.failed_roots and not (earlier and earlier[0].iteration != backward.iteration):
            shared = [item for item in list(self.waiting) if item[3] < backward.serial and item[4]() is None]
            return OldGraph(backward, False, self._entrances(roots, shared))
        is_stale = not earlier or earlier[0].iteration != backward.iteration
        return OldGraph(earlier[0] if len(earlier) == 1 else None, is_stale, [])

    def trainers(self, roots: list[Node]) -> set[OptimizerInfo]:
        """Return the optimizers of the leaves behind these nodes."""
        gradients = map(self._gradients.of, leaves_in(roots))
        return {owner for gradient in gradients if gradient for owner in gradient.owners}

    def made_since(self, nodes: list[Node], serial: int) -> list[Node]:
        """Return the nodes that may have been made after the last backward before the event `serial`."""
        border = max((number for number, other in list(self.recent) if other.serial < serial), default=0)
        if not self.can_compare:
            return nodes
        return [node for node in nodes if not is_accumulator(node) and sequence_numbers.number_of(node) >= border]

    def variables_keeping(self, backward: Backward, freed_by: Backward | None = None) -> VariableNames:
        """Name the variables through which a backward reaches what is older than `freed_by`, or than its iteration."""
        border = 0
        for number, other in list(self.recent):  # other threads may be adding to these
            if other is freed_by or (freed_by is None and other.iteration != backward.iteration):
                border = number
        old = {number: names for number, names in list(self._variables.items()) if number < border}
        roots = backward.failed_roots or roots_of(backward.outputs)
        named = self._until(roots, lambda node: sequence_numbers.number_of(node) in old) if old else ()
        keeping = [old[sequence_numbers.number_of(node)] for node in named]
        likely = _with_whole_lists(names[0] for names in keeping)
        rivals = _with_whole_lists(name for names in keeping for name in names[1:])
        return [group for group in (likely, [name for name in rivals if name not in likely]) if group]

    def _operations(self) -> Iterator[Operation]:
        return itertools.chain(*(operations for _, operations in list(self._freed.values())), list(self.waiting))

    def _entrances(self, roots: list[Node], operations: list[Operation]) -> list[Read]:
        """Return a `Read` for the first node on each path from the roots that one of these operations made."""
        thread = threading.get_ident()
        by_number = {operation[0] - 1: operation for operation in operations if operation[1] == thread}
        nodes = self._until(roots, lambda node: sequence_numbers.number_of(node) in by_number)
        return [_as_read(by_number[sequence_numbers.number_of(node)], node) for node in nodes]

    def _candidates(self, roots: list[Node], backward: Backward) -> list[Backward]:
        """Return the backwards that may have freed these nodes, for use when the log has no answer."""
        nodes = [node for node in nodes_in(roots) if saves_tensors(type(node)) and self._is_comparable(node)]
        oldest = min(map(sequence_numbers.number_of, nodes), default=-1)
        since = (other for number, other in list(self.recent) if number > oldest)
        return [other for other in since if other is not backward and not other.retains_graph]

    def _until(self, roots: list[Node], is_end: Callable[[Node], bool]) -> Iterator[Node]:
        """Yield the first node on each path for which `is_end` holds, nearest first."""
        nodes, seen = list(roots), set(roots)
        for node in itertools.islice(nodes, MAX_NODES):  # grows while it is read
            if self._is_comparable(node) and is_end(node):
                yield node
                continue
            nodes += [child for child in dict.fromkeys(children(node)) if child not in seen]
            seen.update(children(node))

    def _is_comparable(self, node: Node) -> bool:
        return self.can_compare and not is_accumulator(node)


def _are_rivals(name: str, other: str) -> bool:
    """Return whether one name is a variable and the other an unrelated path (`state` and `self.state` are related)."""
    plain, path = (name, other) if name.isidentifier() else (other, name)
    return plain.isidentifier() and not path.isidentifier() and plain not in re.findall(r"\w+", path)


def _with_whole_lists(names: Iterable[str]) -> list[str]:
    """Return the names, with a list's name in place of its items if there are several."""
    lists = {name: re.sub(r"\[\d+\]$", "", name) for name in names}
    counts = Counter(lists.values())
    return list(dict.fromkeys(whole if counts[whole] > 1 else name for name, whole in lists.items()))


def _as_read(operation: Operation, node: Node) -> Read:
    return Read(operation[2], operation[3], "", node=node, operation=type(node).__name__)
