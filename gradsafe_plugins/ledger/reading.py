"""One run of a reader: which past it is shown, and what that leaves in doubt.

Every storage that was written since the reader was made is rewound, or is out of its reach, or is a doubt.
"""

from __future__ import annotations

from types import FrameType
from typing import Callable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import Node, sequence_number
from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.ledger.events import Write, next_serial
from gradsafe_plugins.ledger.held_modules import Snapshot
from gradsafe_plugins.ledger.history import Change, History, Kind, Reader, View
from gradsafe_plugins.ledger.own_inputs import OwnInputs
from gradsafe_plugins.ledger.places import Place, line_of
from gradsafe_plugins.ledger.reach import Reach

NOT_REWOUND = "{reader} may read a tensor that {writer} overwrote, and cannot be given its old values"
RECOMPUTED = "{reader} recomputes part of the graph from it, and cannot be given its old values"
WRITES_AGAIN = "{reader} writes to it again during backward, so no copy holds what forward used"
_REBASED = "{reader} differentiates through a tensor to which {writer} gave a new place in the graph"
NO_HISTORY = "{reader} may read a tensor that was overwritten, and gradsafe does not know what it held for its forward"
_CASTS_KEPT = "{reader} recomputes inside an autocast block, which may hold casts of the new weights"
OTHER_MODE = "{reader} recomputes with a module that has changed its mode or its parameters since the forward"
_BY_A_METHOD = "{reader} recomputes with a module whose own method made the write, and may have changed more"
CACHED = "{reader} recomputes with a module that may keep what it made from the old values for a later forward"
HIDDEN_WRITE = "{reader} recomputes part of the graph, and {writer} overwrites a tensor that it saves"


class Reading:
    """One run of a reader."""

    def __init__(self, reader: Reader, caller: FrameType | None, differentiates: bool, own_inputs: OwnInputs) -> None:
        self.reader = reader
        self.began = next_serial()
        self.caller = caller  # the frame that started it
        self.differentiates = differentiates  # the graph that it builds is used
        self.view: View = dict(reader.inherited)
        self.rebound_from: dict[int, list[tuple[int, Tensor]]] = {}  # by storage: who stood for which part of it
        self.missed: View = {}  # changes that it is not spared
        self.own: dict[int, list[Change]] = {}  # made by its own forward
        self.unchanged: set[int] = set()  # of those keys: it begins with the values that its forward began with
        self.modules_before: Snapshot = {}  # if it recomputes from the past
        self.held: set[int] = set()
        self.reach = Reach([])
        self.written: set[int] = set()
        self.reported: set[int] = set()
        self.builds_graph = False
        self.inputs: set[int] = set()  # storages that it took from its slots
        self.input_versions: list[tuple[Tensor, int]] = []  # of those tensors, when it took them
        self.own_inputs = own_inputs  # of a reentrant checkpoint
        self.nodes_seen: set[Node] = set()
        self.nodes_judged: set[Node] = set()  # searched for sharded weights
        self.first_node = sequence_number()
        self.outer_view: View | None = None
        self.took_turn = False

    def choose_view(
        self,
        history: History,
        reach: Reach,
        is_ignored: Callable[[Write], bool],
        reads_anything: bool,
        spared: int | None,
        kept: set[int],
    ) -> None:
        reader = self.reader
        self.reach = reach
        held = self.held = self.reach.among(history.changes)
        # The data that a tensor stood for may have been written as well.
        held.update([changes[0].storage_key for changes in map(history.changes.get, held) if changes])
        for key in {*held, *(history.faulty_since(reader) if reads_anything else ())} - {spared, *self.view}:
            own, change = history.since(key, reader)
            if own:
                self.own[key] = own
            if change is None or is_ignored(change.write):
                continue
            if change.copy is not None and change.storage.is_gone():
                history.forget(key)
                continue
            # A hook or a Function may be meant to see a later value, such as a scale, unless that is a known fault.
            by_step = change.write.step is not None and (reader.recomputes or reader.kind is Kind.UNPACK or key in kept)
            is_fault = change.at_fault and (change.is_proven or not reader.may_want_late_values)
            wants_past = is_fault or by_step or (reader.kind is Kind.CHECKPOINT and not own)
            if change.can_be_undone and (wants_past or key not in held):
                self.view[key] = change
            else:
                self.missed[key] = change

    def take_stock(self) -> None:
        """Its view is in place, and it is about to run."""
        modules = self.reader.modules
        if modules is not None and not is_capturing():
            self.unchanged = {key for key, own in self.own.items() if not own[0].statistics and own[0].is_undone()}
            self.modules_before = modules.snapshot() if self.view else {}

    def has_written_its_inputs(self) -> bool:
        """Through a tap, or past them all but moving a version."""
        has_moved = any(version_of(tensor) != version for tensor, version in self.input_versions)
        return has_moved or not self.written.isdisjoint(self.inputs)

    def has_filled_a_cache(self) -> bool:
        modules, before = self.reader.modules, self.modules_before
        return modules is not None and bool(before) and modules.have_filled_a_cache(before, self.written)

    def doubts(self, history: History, creates_graph: bool, casts_are_kept: bool) -> Iterator[tuple[str, Write | None]]:
        """Once it has run. Each is a template, and the write that it is about."""
        kind, held = self.reader.kind, self.held
        for key, change in self.missed.items():
            # What a reader updates by itself, such as a running total, is state and no input of its forward.
            is_input = key in held and key not in self.written and not change.statistics
            if change.at_fault or (is_input and (kind is not Kind.UNPACK or self.builds_graph)):
                yield NOT_REWOUND, change.write
        for key, changes in self.own.items():
            if key in held and (changes[-1].at_fault or self._began_after(key, changes)):
                yield NOT_REWOUND, changes[-1].write
        if self.differentiates and (self.builds_graph or creates_graph):
            for key in held.intersection(self.view):
                if history.was_rebased(key, self.reader) and self.reach.with_history(key):
                    yield _REBASED, self.view[key].write
        writes = (self.view[key].write for key in held.intersection(self.view))
        places = [write.place for write in writes if write.place and write.step is None and not write.to_activation]
        if places and self.reader.modules is not None and self.reader.modules.wrote_by_a_method(places):
            yield _BY_A_METHOD, None
        if casts_are_kept and self.builds_graph and any(item.of_parameter for item in self.view.values()):
            yield _CASTS_KEPT, None

    def _began_after(self, key: int, own: list[Change]) -> bool:
        """Whether it recomputed from what its forward left in a tensor, which the forward may have read first."""
        may_stop_early = self.reader.kind is Kind.CHECKPOINT and not self.differentiates
        repeats = self.builds_graph and (key in self.written or may_stop_early)
        return repeats and key not in self.unchanged and not all(change.statistics for change in own)

    def words(self, template: str, write: Write | None) -> str:
        line = write and line_of(write.place)
        writer = f"{line[0]}:{line[1]}" if line else "another line"
        return template.format(reader=describe_reader(self.reader.kind, self.reader.place), writer=writer)


def describe_reader(kind: Kind, place: Place) -> str:
    line = line_of(place)
    return f"{kind.value} ({line[0]}:{line[1]})" if line else kind.value
