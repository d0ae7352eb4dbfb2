"""Runs each reader on the values that its forward used, or notes why that cannot be vouched for.

Every storage that was written since a reader began to wait is rewound, or is out of the reader's reach, or is a doubt.
"""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any, Callable, Dict, Iterable

from torch import Tensor

from gradsafe_plugins._torch.devices import autocast_keeps_casts, is_capturing
from gradsafe_plugins._torch.engine import Node, sequence_number
from gradsafe_plugins._torch.modules import own_parameters
from gradsafe_plugins._torch.tensors import (
    describe,
    identity_of,
    memory_keys,
    overlap,
    same_values,
    storage_key,
    unobserved,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.copies import clone_with_strides
from gradsafe_plugins.ledger.events import Read, Write, next_serial
from gradsafe_plugins.ledger.graph import leaves_behind
from gradsafe_plugins.ledger.history import Change, History, Kind, Reader, View
from gradsafe_plugins.ledger.places import Place, here, line_of, module_of
from gradsafe_plugins.ledger.reach import Explorer, Reach
from gradsafe_plugins.ledger.records import REWIND, Saved
from gradsafe_plugins.ledger.rewind import Rewinder
from gradsafe_plugins.ledger.running import Running
from gradsafe_plugins.ledger.saved import SavedTensors
from gradsafe_plugins.report.model import MAX_STACK

Keys = Dict[int, None]

_NOT_REWOUND = "{reader} may read a tensor that {writer} overwrote, and cannot be given its old values"
_RECOMPUTED = "{reader} recomputes part of the graph from it, and cannot be given its old values"
_WRITES_AGAIN = "{reader} writes to it again during backward, so no copy holds what forward used"
_REBASED = "{reader} differentiates through a tensor to which {writer} gave a new place in the graph"
_NO_HISTORY = "{reader} may read a tensor that was overwritten, and gradsafe does not know what it held for its forward"
_CASTS_KEPT = "{reader} recomputes inside an autocast block, which may hold casts of the new weights"
_HIDDEN_WRITE = "{reader} recomputes part of the graph, and {writer} overwrites a tensor that it saves"


class Reading:
    """One run of a reader."""

    def __init__(self, reader: Reader, caller: FrameType | None, differentiates: bool) -> None:
        self.reader = reader
        self.began = next_serial()
        self.caller = caller  # the frame that started it
        self.differentiates = differentiates  # the graph that it builds is used
        self.view: View = dict(reader.inherited)
        self.rebound_from: dict[int, list[tuple[int, Tensor]]] = {}  # by storage: who stood for which part of it
        self.missed: View = {}  # changes that it is not spared
        self.own: dict[int, list[Change]] = {}  # made by its own forward
        self.held: set[int] = set()
        self.reach = Reach([])
        self.written: set[int] = set()
        self.reported: set[int] = set()
        self.builds_graph = False
        self.inputs: set[int] = set()  # storages that it took from its slots
        self.nodes_seen: set[Node] = set()
        self.first_node = sequence_number()
        self.outer_view: View | None = None
        self.took_turn = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Reading] = []


class Readings:
    """The readers that are running."""

    def __init__(self, history: History, saves: SavedTensors, running: Running, is_ignored: Callable[[Write], bool]):
        self.rewinder = Rewinder(saves)
        self.active: list[Reading] = []  # on all threads
        self._history = history
        self._saves = saves
        self._running = running
        self._is_ignored = is_ignored
        self._thread = _Thread()
        self._explorer = Explorer()
        self._ran: list[Reader] = []
        self._casts_are_kept = False
        self._overwritten: Keys = {}
        self._undated: Keys = {}  # storages that may have been written at any time, as by NumPy

    @property
    def current(self) -> Reading | None:
        stack = self._thread.stack
        return stack[-1] if stack else None

    def new_reader(
        self, kind: Kind, place: Place, roots: Callable[[], Iterable[Any]], recomputes: bool = False
    ) -> Reader:
        outer = self.active and self.current
        if outer:
            reader = Reader(kind, place, outer.reader.serial, roots, dict(outer.view), recomputes)
        else:
            reader = Reader(kind, place, self._saves.serial, roots, {}, recomputes)
        self._history.add_reader(reader)
        return reader

    def place(self, depth: int = MAX_STACK, frame: FrameType | None = None) -> Place:
        """Here; in a checkpoint's recomputation, as if it had been called from where the checkpoint was."""
        reading = self.active and self.current
        if not reading or reading.reader.kind is not Kind.CHECKPOINT:
            return self._running.here(depth, frame)
        frames, module = here(depth, frame, until=reading.caller)
        return frames + reading.reader.place[0], module or reading.reader.place[1]

    def before_backward(self) -> None:
        self._casts_are_kept = self._history.has_copies and autocast_keeps_casts()
        damaged = [saved for saved in self._saves.damaged if saved.damage and saved.damage.write is not REWIND]
        steps = {saved.damage.write.step for saved in damaged if saved.damage}
        self._overwritten = dict.fromkeys(self._saves.damaged.references)
        self._overwritten.update((key, None) for step in steps if step for key in step.storages)
        self._undated = {saved.key: None for saved in damaged if saved.damage and not saved.damage.write.certain}

    def after_backward(self, retains_graph: bool) -> None:
        self.rewinder.finish()
        if not self._running.backwards and (self._ran or self._overwritten):
            self._overwritten, self._undated, self._explorer = {}, {}, Explorer()
        ran, self._ran = self._ran, []
        for reader in () if retains_graph else ran:
            self._history.retire(reader)

    def run(
        self,
        reader: Reader,
        code: Callable[..., Any],
        *arguments: Any,
        caller: FrameType | None = None,
        reads_anything: bool = True,
        spared: int | None = None,
        kept: Iterable[Tensor] = (),
    ) -> Any:
        """Call the reader's `code`. `kept` are tensors that its forward put aside for it."""
        with our_code():
            reading = self.begin(reader, caller, reads_anything=reads_anything, spared=spared, kept=kept)
        result = None
        try:
            with our_code():
                for tensor in kept:
                    self.note_use(reading, tensor, reader.place)
            result = code(*arguments)
        finally:
            with our_code():
                result = self.end(reading, result)
        return result

    def begin(
        self,
        reader: Reader,
        caller: FrameType | None = None,
        *,
        reads_anything: bool = True,
        differentiates: bool = True,
        spared: int | None = None,
        kept: Iterable[Tensor] = (),
    ) -> Reading:
        """`reads_anything`: rewind every fault, in reach or not. `spared` is a key that a slot answers for."""
        history, reading = self._history, Reading(reader, caller, differentiates)
        if self._running.current() is None:
            reading.view = {}  # someone is looking at the graph
        else:
            self._ran.append(reader)
            if reader.time not in history.waiting or reader.time < history.unlogged_step:
                self._doubt_unknown_past(reading)
            if reader.time in history.waiting and reader.time < history.latest:
                own = kept if reader.kind is Kind.FUNCTION else ()
                self._choose_view(
                    reading,
                    reads_anything,
                    spared,
                    {key for item in own for key in (identity_of(item), storage_key(item))},
                )
            for key, change in reading.view.items():
                if change.binding is not None and change.write.step is None:
                    reading.rebound_from.setdefault(change.storage_key, []).append((key, change.binding[1]))
            reader.check_versions(item for kept in list(reader.kept.values()) for item in kept)
            if reader.missed_a_write:
                self._doubt(_NOT_REWOUND, reading, None)
            if self._undated:
                undated = dict.fromkeys(self._undated.keys() - {spared, *reading.view})
                self.doubt_if_overwritten(reader.kind, reader.place, reader.roots(), undated)
            if history.has_copies or reading.view or self.rewinder.shown:
                reading.outer_view, reading.took_turn = self.rewinder.enter(reading.view), True
        self._thread.stack.append(reading)
        self.active.append(reading)
        self._running.count_reader(1)
        return reading

    def end(self, reading: Reading, result: Any = None) -> Any:
        """Return `result`, made independent of the storages that now return to the present."""
        try:
            if reading.view or reading.missed or reading.own:
                result = self._detached_from_past(reading, result)
                self._doubt_what_was_missed(reading)
            if reading.builds_graph and not reading.written.isdisjoint(reading.inputs):
                self._doubt(_WRITES_AGAIN, reading, None)
            return result
        finally:
            reading.nodes_seen.clear()
            self._running.count_reader(-1)
            self.active.remove(reading)
            self._thread.stack.remove(reading)
            if reading.took_turn:
                self.rewinder.leave(reading.outer_view)

    def doubt_if_overwritten(
        self, kind: Kind, place: Place, roots: Iterable[Any], keys: Keys | None = None, handed: Iterable[int] = ()
    ) -> None:
        """For code of which nothing says which values it should see. `handed` are storages of its arguments."""
        keys = self._overwritten if keys is None else keys
        for key in self._explorer.reach(roots).among(keys) | (keys.keys() & handed) if keys else ():
            self._running.doubt(_NO_HISTORY.format(reader=_describe(kind, place)), key)

    def _doubt_unknown_past(self, reading: Reading) -> None:
        reader = reading.reader
        if reader.time in self._history.waiting:
            self._running.doubt(_NO_HISTORY.format(reader=_describe(reader.kind, reader.place)))
        else:
            self.doubt_if_overwritten(reader.kind, reader.place, reader.roots())

    def _choose_view(self, reading: Reading, reads_anything: bool, spared: int | None, kept: set[int]) -> None:
        history, reader = self._history, reading.reader
        reading.reach = self._explorer.reach(reader.roots())
        held = reading.held = reading.reach.among(history.changes)
        # The data that a tensor stood for may have been written as well.
        held.update([changes[0].storage_key for changes in map(history.changes.get, held) if changes])
        for key in {*held, *(history.faulty_since(reader) if reads_anything else ())} - {spared, *reading.view}:
            own, change = history.since(key, reader)
            if own:
                reading.own[key] = own
            if change is None or self._is_ignored(change.write):
                continue
            if change.copy is not None and change.storage.is_gone():
                history.forget(key)
                continue
            # A hook or a Function may be meant to see a later value, such as a scale, unless that is a known fault.
            by_step = change.write.step is not None and (reader.recomputes or reader.kind is Kind.UNPACK or key in kept)
            wants_past = change.at_fault or by_step or (reader.kind is Kind.CHECKPOINT and not own)
            if change.can_be_undone and (wants_past or key not in held):
                reading.view[key] = change
            else:
                reading.missed[key] = change

    def _doubt_what_was_missed(self, reading: Reading) -> None:
        kind, held = reading.reader.kind, reading.held
        for key, change in reading.missed.items():
            # What a reader updates by itself, such as a running total, is state and no input of its forward.
            is_input = key in held and key not in reading.written and not change.statistics
            if change.at_fault or (is_input and (kind is not Kind.UNPACK or reading.builds_graph)):
                self._doubt(_NOT_REWOUND, reading, change.write)
        for key, changes in reading.own.items():
            if key in held and changes[-1].at_fault:
                self._doubt(_NOT_REWOUND, reading, changes[-1].write)
        backward = self._running.current()
        if reading.differentiates and (reading.builds_graph or (backward is not None and backward.creates_graph)):
            for key in held.intersection(reading.view):
                if self._history.was_rebased(key, reading.reader) and reading.reach.with_history(key):
                    self._doubt(_REBASED, reading, reading.view[key].write)
        if self._casts_are_kept and reading.builds_graph and any(item.of_parameter for item in reading.view.values()):
            self._doubt(_CASTS_KEPT, reading, None)

    def _detached_from_past(self, reading: Reading, result: Any) -> Any:
        if type(result) in (tuple, list):
            return type(result)(self._detached_from_past(reading, item) for item in result)
        if not isinstance(result, Tensor):
            return result
        if reading.reader.kind is Kind.UNPACK:
            self.note_use(reading, result, reading.reader.place)
        if reading.view.keys().isdisjoint([identity_of(result), *memory_keys(result)]):
            return result
        return result.clone() if result.requires_grad else clone_with_strides(result)

    def note_unpacked(self, tensors: Iterable[Tensor | None]) -> None:
        """A Function's slots are filled after its forward, so a recomputation that writes them does so twice."""
        reading = self.current
        if reading is not None:
            reading.inputs.update(storage_key(tensor) for tensor in tensors if tensor is not None)

    def note_copied_inputs(self, reading: Reading, reads: list[Read]) -> None:
        """Each has a copy of its own, so a write to one would no longer show in another that shared its memory."""
        keys = [read.key for read in reads if read.write is not None]
        if any(keys.count(key) > 1 and self._history.since(key, reading.reader)[0] for key in keys):
            self._doubt(_WRITES_AGAIN, reading, None)

    def note_rebind(self, tensor: Tensor) -> None:
        reading = self.current
        if reading is not None:
            reading.written.add(storage_key(tensor))
        self.before_write(identity_of(tensor))

    def note_nested_backward(self) -> None:
        reading = self.current
        if reading is not None:
            reading.builds_graph = True

    def note_save(self, tensor: Tensor, saved: Saved) -> None:
        """A reader that saves a tensor is recomputing from it."""
        reading = self.current
        if reading is None:
            return
        reading.builds_graph = True
        if reading.reader.kind is Kind.CHECKPOINT:
            saved.date_back(saved.place, reading.reader.serial)
        if not reading.view and self._history.latest < reading.reader.time:
            return
        self.note_use(reading, tensor, saved.place, certain=True)
        if reading.view:
            # A bias, and under autocast a weight, is read but not saved. A frozen one is in no graph either.
            module = module_of(saved.place)
            is_torchs = type(module).__module__.startswith("torch.")
            frozen = (
                [item for item in own_parameters(module) if not item.requires_grad]
                if module is not None and is_torchs
                else []
            )
            for used in (*leaves_behind(tensor, reading.first_node, reading.nodes_seen), *frozen):
                self.note_use(reading, used, saved.place)
        for key in memory_keys(saved.tensor):
            if key in reading.view:
                self._saves.shelter(saved, reading.view[key].copy if key == saved.key else None)

    def note_use(self, reading: Reading, tensor: Tensor, place: Place, certain: bool = False) -> None:
        """The reader reads `tensor`. If that has changed since its forward, this is a finding."""
        keys = [identity_of(tensor), *memory_keys(tensor)]
        if keys[0] in reading.view:  # the recomputation may have moved it since
            keys.append(reading.view[keys[0]].storage_key)
        keys += [key for key, old in reading.rebound_from.get(keys[1], ()) if overlap(old, tensor)]
        for key in keys:
            if key in reading.reported:
                continue
            rewound = self.rewinder.shown.get(key) if key in reading.view else None
            if rewound is not None:
                if not self._is_ignored(rewound.change.write) and rewound.differs(tensor):
                    self._report(reading, key, rewound.change, tensor, place)
            elif key not in reading.view and (certain or reading.reader.kind is Kind.UNPACK):
                self._note_use_of_present(reading, key, tensor, place)

    def _note_use_of_present(self, reading: Reading, key: int, tensor: Tensor, place: Place) -> None:
        is_waiting = reading.reader.time in self._history.waiting
        change = self._history.since(key, reading.reader)[1] if is_waiting else None
        if change is None or change.time > reading.began or self._is_ignored(change.write):
            return
        if reading.reader.kind is Kind.UNPACK and not reading.builds_graph and key not in reading.missed:
            return  # a slot answers for it
        is_fault = change.at_fault or change.write.step is not None
        if not is_fault and key in reading.written:
            return  # the recomputation has filled it anew
        old = change.copy and change.copy.part(tensor)
        if old is not None and not is_capturing() and same_values(old.values, tensor):
            return
        backward = self._running.current()
        if backward is not None and (is_fault or (old is not None and not backward.creates_graph)):
            self._report(reading, key, change, tensor, place, self._words(_RECOMPUTED, reading, None))
        else:
            self._doubt(_NOT_REWOUND, reading, change.write)

    def _report(self, reading: Reading, key: int, change: Change, tensor: Tensor, place: Place, loss: str = "") -> None:
        reading.reported.add(key)
        with unobserved():
            read = Read(place, reading.reader.serial, describe(tensor), change.write, storage_key(tensor), loss=loss)
        if change.copy is not None and not loss:
            read.copy, read.copied_bytes = id(change.copy), change.copy.size
        self._running.report(read)

    def before_write(self, key: int) -> None:
        """A write to a rewound storage would be lost when it returns to the present."""
        reading = self.current
        if reading is not None:
            reading.written.add(key)
        change = self.rewinder.shown[key].change if key in self.rewinder.shown else None
        if change is not None and self.rewinder.withdraw(key):
            self._running.doubt(_WRITES_AGAIN.format(reader="Python code in the graph"))
        own = self._history.since(key, reading.reader)[0] if reading is not None else []
        if reading is not None and any(change.at_fault for change in own):
            self._doubt(_WRITES_AGAIN, reading, None)

    def after_protecting(self, key: int, write: Write, victims: list[Saved]) -> None:
        """A reader is overwriting what it has saved itself."""
        reading = self.current
        if reading is None or not victims:
            return
        if self._history.since(key, reading.reader)[0]:  # as its forward did, so it began with other values
            self._doubt(_WRITES_AGAIN, reading, None)
        elif reading.reader.kind is Kind.UNPACK:
            self._doubt(_HIDDEN_WRITE, reading, write)

    def shows_as_saved(self, saved: Saved) -> bool:
        """Whether the user's own tensor holds just now the values that it was saved with."""
        reading, damage = self.current, saved.damage
        changes = [reading.view.get(saved.key), reading.view.get(saved.identity)] if reading else []
        if reading is None or damage is None:
            return False
        if damage.write is REWIND:  # saved under the view that this reader has inherited
            return saved.key in reading.reader.inherited and saved.key in reading.view
        return any(change is not None and change.write is damage.write for change in changes)

    def _doubt(self, template: str, reading: Reading, write: Write | None) -> None:
        self._running.doubt(self._words(template, reading, write))

    def _words(self, template: str, reading: Reading, write: Write | None) -> str:
        line = write and line_of(write.place)
        writer = f"{line[0]}:{line[1]}" if line else "another line"
        return template.format(reader=_describe(reading.reader.kind, reading.reader.place), writer=writer)


def _describe(kind: Kind, place: Place) -> str:
    line = line_of(place)
    return f"{kind.value} ({line[0]}:{line[1]})" if line else kind.value
