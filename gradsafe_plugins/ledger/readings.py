"""Runs each reader on the values that its forward used, and notes what it reads and writes meanwhile."""

from __future__ import annotations

import threading
from types import FrameType
from typing import Any, Callable, Dict, Iterable

from torch import Tensor

from gradsafe_plugins._torch.devices import autocast_keeps_casts, is_capturing
from gradsafe_plugins._torch.modules import own_parameters
from gradsafe_plugins._torch.tensors import (
    describe,
    identity_of,
    memory_keys,
    overlap,
    same_values,
    storage_key,
    unobserved,
    version_of,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.heap import is_exactly
from gradsafe_plugins.ledger.copies import Copies, clone_with_strides
from gradsafe_plugins.ledger.events import Read, Write
from gradsafe_plugins.ledger.graph import leaves_behind
from gradsafe_plugins.ledger.history import Change, History, Kind, Reader
from gradsafe_plugins.ledger.own_inputs import OwnInputs
from gradsafe_plugins.ledger.places import Place, here, module_of
from gradsafe_plugins.ledger.reach import Explorer
from gradsafe_plugins.ledger.reading import (
    CACHED,
    HIDDEN_WRITE,
    NO_HISTORY,
    NOT_REWOUND,
    OTHER_MODE,
    RECOMPUTED,
    WRITES_AGAIN,
    Reading,
    describe_reader,
)
from gradsafe_plugins.ledger.records import REWIND, Saved
from gradsafe_plugins.ledger.rewind import Rewinder
from gradsafe_plugins.ledger.running import Running
from gradsafe_plugins.ledger.saved import NO_OVERWRITES, Overwrites, SavedTensors
from gradsafe_plugins.report.model import MAX_STACK

Keys = Dict[int, None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Reading] = []


class Readings:
    """The readers that are running."""

    def __init__(
        self,
        history: History,
        saves: SavedTensors,
        copies: Copies,
        running: Running,
        is_ignored: Callable[[Write], bool],
    ) -> None:
        self.rewinder = Rewinder(saves, running)
        self.active: list[Reading] = []  # on all threads
        self._history = history
        self._saves = saves
        self._copies = copies
        self._running = running
        self._is_ignored = is_ignored
        self._thread = _Thread()
        self._explorer = Explorer()
        self.ran: list[Reader] = []
        self._casts_are_kept = False
        self._overwrites = NO_OVERWRITES

    @property
    def current(self) -> Reading | None:
        stack = self._thread.stack
        return stack[-1] if stack else None

    def new_reader(
        self, kind: Kind, place: Place, roots: Callable[[], Iterable[Any]], recomputes: bool = False
    ) -> Reader:
        # A recomputation may hand work to a thread, which sees the same past.
        outer = self.active and (self.current or next((item for item in self.active[::-1] if item.view), None))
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

    def before_backward(self, overwrites: Overwrites) -> None:
        self._casts_are_kept = self._history.has_copies and autocast_keeps_casts()
        self._overwrites = overwrites

    def after_backward(self, retains_graph: bool) -> None:
        self.rewinder.finish()
        if not self._running.backwards and (self.ran or self._overwrites.all):
            self._overwrites, self._explorer = NO_OVERWRITES, Explorer()
        ran, self.ran = self.ran, []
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
        history = self._history
        reading = Reading(reader, caller, differentiates, OwnInputs(reader, history, self._copies))
        if self._running.current() is None:
            reading.view = {}  # someone is looking at the graph
        else:
            self.ran.append(reader)
            if reader.time not in history.waiting or reader.time < history.unlogged_step:
                self._doubt_unknown_past(reading)
            if reader.time in history.waiting and reader.time < history.latest:
                own = kept if reader.kind is Kind.FUNCTION else ()
                reading.choose_view(
                    history,
                    self._explorer.reach(reader.roots()),
                    self._is_ignored,
                    reads_anything,
                    spared,
                    {key for item in own for key in (identity_of(item), storage_key(item))},
                )
            for key, change in reading.view.items():
                if change.binding is not None and change.write.step is None:
                    reading.rebound_from.setdefault(change.storage_key, []).append((key, change.binding[1]))
            reader.check_versions(item for kept in list(reader.kept.values()) for item in kept)
            if reader.missed_a_write:
                self._doubt(NOT_REWOUND, reading, None)
            if reader.modules is not None and reader.modules.have_changed_mode():
                self._doubt(OTHER_MODE, reading, None)
            if self._overwrites.undated:
                undated = dict.fromkeys(self._overwrites.undated.keys() - {spared, *reading.view})
                self.doubt_if_overwritten(reader.kind, reader.place, reader.roots(), undated)
            if history.has_copies or reading.view or self.rewinder.shown:
                reading.outer_view, reading.took_turn = self.rewinder.enter(reading.view), True
                reading.take_stock()
        self._thread.stack.append(reading)
        self.active.append(reading)
        self._running.count_reader(1)
        return reading

    def end(self, reading: Reading, result: Any = None) -> Any:
        """Return `result`, made independent of the storages that now return to the present."""
        try:
            if reading.view or reading.missed or reading.own:
                result = self._detached_from_past(reading, result)
                backward = self._running.current()
                creates_graph = backward is not None and backward.creates_graph
                for template, write in reading.doubts(self._history, creates_graph, self._casts_are_kept):
                    self._doubt(template, reading, write)
                if reading.has_filled_a_cache():
                    self.rewinder.refuse(reading.held, reading.reader.place, reading.words(CACHED, None))
            if reading.builds_graph and reading.has_written_its_inputs():
                self._doubt(WRITES_AGAIN, reading, None)
            for repeat in reading.own_inputs.changed:
                self._report_repeat(reading, repeat.tensor, repeat.write)
            return result
        finally:
            reading.nodes_seen.clear()
            reading.nodes_judged.clear()
            reading.input_versions.clear()
            self._running.count_reader(-1)
            self.active.remove(reading)
            self._thread.stack.remove(reading)
            if reading.took_turn:
                self.rewinder.leave(reading.outer_view)

    def doubt_if_overwritten(
        self, kind: Kind, place: Place, roots: Iterable[Any], keys: Keys | None = None, handed: Iterable[int] = ()
    ) -> None:
        """For code of which nothing says which values it should see. `handed` are storages of its arguments."""
        keys = self._overwrites.all if keys is None else keys
        for key in self._explorer.reach(roots).among(keys) | (keys.keys() & handed) if keys else ():
            self._running.doubt(NO_HISTORY.format(reader=describe_reader(kind, place)), key)

    def _doubt_unknown_past(self, reading: Reading) -> None:
        reader = reading.reader
        if reader.time in self._history.waiting:
            self._running.doubt(NO_HISTORY.format(reader=describe_reader(reader.kind, reader.place)))
        else:
            self.doubt_if_overwritten(reader.kind, reader.place, reader.roots())

    def _detached_from_past(self, reading: Reading, result: Any) -> Any:
        if is_exactly(result, tuple, list):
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
        if reading is None:
            return
        for tensor in (item for item in tensors if item is not None):
            reading.inputs.add(storage_key(tensor))
            reading.input_versions.append((tensor, version_of(tensor)))
            if reading.reader.kind is Kind.CHECKPOINT and reading.differentiates and not reading.builds_graph:
                reading.own_inputs.add(tensor)

    def note_copied_inputs(self, reading: Reading, reads: list[Read]) -> None:
        """Each has a copy of its own, so a write to one no longer shows in an alias, or in a nested checkpoint."""
        keys, reader = [read.key for read in reads if read.write is not None], reading.reader
        has_alias = len(set(keys)) < len(keys) or not reading.held.isdisjoint(keys)
        if reader.overwrote_what_it_used and (has_alias or reader.is_nested):
            self._doubt(WRITES_AGAIN, reading, None)

    def note_write(self, target: Tensor, key: int, describe_write: Callable[[], Write]) -> None:
        reading = self.current
        if reading is not None:
            reading.own_inputs.before_write(key, describe_write)
        self.before_write(key)
        self.before_write(identity_of(target))

    def note_rebind(self, tensor: Tensor, describe_write: Callable[[], Write]) -> None:
        reading = self.current
        if reading is not None:
            reading.own_inputs.before_rebind(tensor, describe_write)
            reading.written.add(storage_key(tensor))
        self.before_write(identity_of(tensor))

    def note_nested_backward(self) -> None:
        reading = self.current
        if reading is not None:
            reading.builds_graph = True
            reading.own_inputs.compare(has_readers=self._history.newest_reader > reading.began)

    def note_save(self, tensor: Tensor, saved: Saved) -> None:
        """A reader that saves a tensor is recomputing from it."""
        reading = self.current
        if reading is None:
            return
        reading.builds_graph = True
        reading.own_inputs.note_save(tensor)
        if reading.reader.kind is Kind.CHECKPOINT:
            saved.date_back(saved.place, reading.reader.serial)
        self._saves.shards.note_recomputed(reading, tensor, saved.place)
        if not reading.view and self._history.latest < min(item.reader.time for item in self._thread.stack):
            return
        self.note_use(reading, tensor, saved.place, certain=True)
        for outer in self._thread.stack[:-1]:  # it may be recomputing on behalf of one that was not spared a change
            if reading.reader.time > outer.began and storage_key(tensor) in outer.missed:
                self.note_use(outer, tensor, saved.place, certain=True)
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
        step = change.write.step
        if (
            step is not None
            and key == storage_key(tensor)
            and not any(overlap(tensor, item) for item in step.optimizer.parameters())
        ):
            return  # a neighbour in a flat buffer
        backward = self._running.current()
        has_changed = old is not None or change.had_no_room  # a full store must not turn a finding into silence
        if backward is not None and (is_fault or (has_changed and not backward.creates_graph)):
            self._report(reading, key, change, tensor, place, reading.words(RECOMPUTED, None))
        else:
            self._doubt(NOT_REWOUND, reading, change.write)

    def _report(self, reading: Reading, key: int, change: Change, tensor: Tensor, place: Place, loss: str = "") -> None:
        reading.reported.add(key)
        with unobserved():
            read = Read(place, reading.reader.serial, describe(tensor), change.write, storage_key(tensor), loss=loss)
        if change.copy is not None and not loss:
            read.copy, read.copied_bytes = id(change.copy), change.copy.size
        self._running.report(read)

    def _report_repeat(self, reading: Reading, tensor: Tensor, write: Write) -> None:
        if not self._is_ignored(write):
            reader, loss = reading.reader, reading.words(WRITES_AGAIN, None)
            with unobserved():
                read = Read(reader.place, reader.serial, describe(tensor), write, storage_key(tensor), loss=loss)
            self._running.report(read)

    def before_write(self, key: int) -> None:
        """A write to a rewound storage would be lost when it returns to the present."""
        reading = self.current
        if reading is not None:
            reading.written.add(key)
        change = self.rewinder.shown[key].change if key in self.rewinder.shown else None
        if change is not None and self.rewinder.withdraw(key):
            self._running.doubt(WRITES_AGAIN.format(reader="Python code in the graph"))
        own = self._history.since(key, reading.reader)[0] if reading is not None else []
        if reading is not None and any(change.at_fault for change in own):
            self._doubt(WRITES_AGAIN, reading, None)

    def after_protecting(self, key: int, write: Write, victims: list[Saved]) -> None:
        """A reader is overwriting what it has saved itself."""
        reading = self.current
        if reading is None or not victims or not reading.builds_graph:
            return
        if self._history.since(key, reading.reader)[0]:  # as its forward did, so it began with other values
            self._doubt(WRITES_AGAIN, reading, None)
        elif reading.reader.kind is Kind.UNPACK:
            self._doubt(HIDDEN_WRITE, reading, write)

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
        self._running.doubt(reading.words(template, write), write=write)
