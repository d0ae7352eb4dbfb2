"""The undo log: the readers that wait for a backward, and what has been written since each began to."""

from __future__ import annotations

import bisect
import enum
import itertools
import operator
import sys
import threading
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Collection, Dict, Iterable

from torch import Tensor

from gradsafe_plugins._torch.engine import sequence_number
from gradsafe_plugins._torch.tensors import (
    DATA,
    WeakStorage,
    same_values,
    storage_key,
    unobserved,
    version_of,
    without_overrides,
)
from gradsafe_plugins.ledger.copies import Copy
from gradsafe_plugins.ledger.events import Write, next_serial
from gradsafe_plugins.ledger.held_modules import HeldModules
from gradsafe_plugins.ledger.places import Place, line_of
from gradsafe_plugins.ledger.reach import held_closely

_MAX_OPEN_CALLS = 64
_SWEEP_BYTES = 2**24


class Kind(enum.Enum):
    """What a reader is, in the words of a finding."""

    FUNCTION = "an autograd.Function"
    HOOK = "a gradient hook"
    CHECKPOINT = "a checkpoint"
    UNPACK = "a saved-tensor hook"


@dataclass(eq=False)
class Change:
    """One write to a storage, or to which data a tensor stands for."""

    time: int
    write: Write
    storage: WeakStorage
    storage_key: int
    inside: frozenset[int]  # times of the readers in whose forward it happened
    copy: Copy | None = None  # of the whole storage
    binding: tuple[Tensor, Tensor] | None = None  # the tensor, and an alias of the data that it had
    had_no_room: bool = False  # for the copy that it was worth
    hit_saved: bool = False
    of_parameter: bool = False
    statistics: bool = False
    at_fault: bool = False  # a graph that is still waiting saved what it, or the same culprit, overwrote
    is_proven: bool = False  # and that graph has got a backward, so it is not merely kept for a log

    @property
    def can_be_undone(self) -> bool:
        return self.copy is not None or self.binding is not None

    def is_undone(self) -> bool:
        """Whether the values are now known to be those from before it. This waits for the device."""
        with unobserved():
            if self.binding is not None:
                return same_values(self.binding[1], DATA.__get__(self.binding[0]))
            whole = self.storage.whole()
            return self.copy is not None and whole is not None and same_values(self.copy.values, whole)

    def is_moot(self) -> bool:
        """Nothing can read the result any more. After `x.data = y`, `x` outlives the storage that it left."""
        return self.storage.is_gone() and self.write.operation != "data"


# The past that a reader is shown: by key of a storage or identity of a tensor, the first change to undo.
View = Dict[int, Change]


class Reader:
    """Python code that a backward will run. It may read any tensor, past autograd's slots."""

    def __init__(
        self,
        kind: Kind,
        place: Place,
        serial: int,
        roots: Callable[[], Iterable[Any]],
        inherited: View,
        recomputes: bool,
    ) -> None:
        self.kind = kind
        self.place = place
        self.serial = serial  # of the last event before it
        self.roots = roots  # the objects that it starts with
        self.inherited = inherited  # from the reader that was running when it was made
        self.recomputes = recomputes or kind is Kind.CHECKPOINT
        self.time = next_serial()
        self.sequence_number = sequence_number()
        self.kept: dict[int, list[tuple[Tensor, int]]] = {}  # by storage: what it holds closely, with the versions
        self.dirty: set[int] = set()  # storages whose version autograd itself moves after the forward
        self.is_nested = False  # a checkpoint that holds another, or lies in one
        self.overwrote_what_it_used = False
        self.missed_a_write = False  # to one of those, which passed no tap
        self.asked: dict[int, WeakStorage] = {}  # storages that a checkpoint's operations asked to save
        self.modules = HeldModules() if self.recomputes else None

    @property
    def may_want_late_values(self) -> bool:
        """As a hook does that scales by a factor which is filled in after the forward."""
        return not self.recomputes and self.kind is not Kind.UNPACK

    def check_versions(self, kept: Iterable[tuple[Tensor, int]]) -> None:
        self.missed_a_write |= any(version_of(tensor) != version for tensor, version in kept)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.regions: list[int] = []  # times of the checkpoints whose forward is running
        self.calls: dict[object, int] = {}  # times of Functions whose forward may be, by the call that applied them


class History:
    """A change is kept while a reader from before it waits."""

    def __init__(self) -> None:
        self.waiting: dict[int, weakref.ref[Reader]] = {}  # by time
        self.changes: dict[int, list[Change]] = {}
        self.faulty: dict[int, int] = {}  # keys with a change at fault, ordered by the time of their last change
        self.latest = 0  # time of the last change
        self.unlogged_step = 0  # time of the last step that was not logged
        self.has_copies = False
        self.newest_checkpoint: weakref.ref[Reader] | None = None
        self.newest_reader = 0  # its time
        self._rebased: dict[int, int] = {}  # by key: when a write last gave its tensor a new place in the graph
        self._asked: weakref.WeakValueDictionary[int, WeakStorage] = weakref.WeakValueDictionary()
        self._keepers: dict[int, list[weakref.ref[Reader]]] = {}  # by storage
        self._copied = self._sweep_above = 0
        self._thread = _Thread()

    def add_reader(self, reader: Reader) -> None:
        time, waiting = reader.time, self.waiting
        waiting[time] = weakref.ref(reader, lambda _: waiting.pop(time, None))
        self.newest_reader = time
        if reader.kind is Kind.CHECKPOINT:
            self.newest_checkpoint = weakref.ref(reader)

    def retire(self, reader: Reader) -> None:
        """Its graph is used up, although the node may live on."""
        self.waiting.pop(reader.time, None)
        reader.kept.clear()

    def readers(self) -> list[Reader]:
        return self._among(list(self.waiting))

    def open_region(self, reader: Reader) -> None:
        regions = self._thread.regions
        regions.append(reader.time)
        for region in self._among(regions) if len(regions) > 1 else ():
            region.is_nested = True

    def note_write_to_used(self) -> None:
        """A tensor that was saved, or that a checkpoint asked to save, is about to be overwritten."""
        for region in self._among(self._thread.regions) if self.waiting else ():
            region.overwrote_what_it_used = True

    def _among(self, times: Iterable[int]) -> list[Reader]:
        readers = (reference() for reference in map(self.waiting.get, times) if reference is not None)
        return [reader for reader in readers if reader is not None]

    def close_region(self, reader: Reader) -> None:
        if reader.time in self._thread.regions:
            self._thread.regions.remove(reader.time)

    def open_call(self, reader: Reader | None, caller: FrameType) -> None:
        """A Function's forward lasts while its caller stays at the same instruction."""
        calls = self._thread.calls
        if len(calls) > _MAX_OPEN_CALLS:
            self.open_readers()
        calls[_call_at(caller)] = reader.time if reader else 0

    def open_readers(self) -> frozenset[int]:
        """The times of those whose forward is running on this thread."""
        thread = self._thread
        if thread.calls:
            running = {}
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                call = _call_at(frame)
                if thread.calls.get(call):
                    running[call] = thread.calls[call]
                frame = frame.f_back
            thread.calls.clear()
            thread.calls.update(running)
        return frozenset((*thread.regions, *thread.calls.values()))

    def note_kept(self, reader: Reader, objects: Iterable[Any]) -> None:
        """So that a write which passes no tap, but moves a version, is noticed."""
        with without_overrides():
            tensors, modules = held_closely(objects)
            if reader.modules is not None:
                reader.modules.add(modules)
            for tensor in tensors:
                if not tensor.is_inference() and storage_key(tensor) not in reader.dirty:
                    reader.kept.setdefault(storage_key(tensor), []).append((tensor, version_of(tensor)))
                    self._keepers.setdefault(storage_key(tensor), []).append(weakref.ref(reader))

    def note_dirty(self, reader: Reader, tensors: Iterable[Tensor]) -> None:
        for key in map(storage_key, tensors):
            reader.dirty.add(key)
            reader.kept.pop(key, None)

    def check_kept(self, key: int) -> None:
        """A tapped write is about to explain every later move of these versions."""
        for reference in self._keepers.pop(key, ()):
            reader = reference()
            if reader is not None:
                reader.check_versions(reader.kept.pop(key, []))

    def note_asked(self, reader: Reader, key: int, tensor: Tensor) -> None:
        if key not in reader.asked:
            reader.asked[key] = self._asked.setdefault(key, self._asked.get(key) or WeakStorage(tensor))

    def was_asked_for(self, key: int) -> bool:
        return key in self._asked

    def yet_to_use(self, key: int, inside: frozenset[int]) -> frozenset[int]:
        """A checkpoint that overwrites what it has used already is as much at fault as any later line."""
        if key not in self._asked:
            return inside
        return inside - {reader.time for reader in self._among(inside) if key in reader.asked}

    def is_news(self, key: int, inside: frozenset[int], hits_saved: bool, write: Write) -> bool:
        """Whether a write would be the first to this key for some reader."""
        changes = self.changes.get(key)
        if not changes:
            return True
        last = changes[-1]
        if last.time < self.newest_reader or last.inside != inside:
            return True
        return (hits_saved and not last.hit_saved) or (write.step is not None and last.write.step is None)

    def add(self, key: int, change: Change) -> None:
        self.changes.setdefault(key, []).append(change)
        self.latest = change.time
        self.has_copies |= change.can_be_undone
        if self.faulty.pop(key, 0) or change.at_fault:
            self.faulty[key] = change.time
        self._copied += change.copy.size if change.copy else 0
        if self._copied > self._sweep_above + _SWEEP_BYTES:
            self.sweep()

    def note_saved(self, change: Change) -> None:
        """What it overwrote turns out to have been saved."""
        change.hit_saved = True

    def note_rebase(self, key: int) -> None:
        self._rebased[key] = next_serial()

    def was_rebased(self, key: int, reader: Reader) -> bool:
        return self._rebased.get(key, 0) > reader.time

    def since(self, key: int, reader: Reader) -> tuple[list[Change], Change | None]:
        """What the reader's own forward wrote there, and the first change that anyone else made after it began."""
        changes = self.changes.get(key, [])
        own: list[Change] = []
        for position in range(bisect.bisect(_Times(changes), reader.time), len(changes)):
            if reader.time not in changes[position].inside:
                return own, changes[position]
            own.append(changes[position])
        return own, None

    def find_faults(self, is_damaged: Callable[[int], bool], is_ignored: Callable[[Write], bool]) -> None:
        """Before a backward frees the records that show it."""
        for key, change in self._blamed(lambda change: is_damaged(change.storage_key) and not is_ignored(change.write)):
            change.at_fault = True
            self.faulty[key] = self.changes[key][-1].time
        self.faulty = dict(sorted(self.faulty.items(), key=operator.itemgetter(1)))

    def prove_faults(self, known_lines: Collection[object], find_needed: Callable[[], Collection[int]]) -> None:
        """`find_needed` searches the graph of this backward for the storages of damaged records."""
        if not any(reader.may_want_late_values for reader in self.readers()):
            return
        faults = [change for key in list(self.faulty) for change in self.changes.get(key, ()) if change.at_fault]
        for change in faults:
            change.is_proven |= line_of(change.write.place) in known_lines
        if not all(change.is_proven for change in faults):
            needed = find_needed()
            for _, change in self._blamed(lambda change: change.at_fault and change.storage_key in needed):
                change.is_proven = True

    def _blamed(self, is_guilty: Callable[[Change], bool]) -> list[tuple[int, Change]]:
        """One step, or one line in a loop over the weights, also overwrites those that happen not to be saved."""
        everything = [(key, change) for key, changes in list(self.changes.items()) for change in changes]
        guilty = {change for _, change in everything if change.hit_saved and is_guilty(change)}
        culprits = {change.write.step or line_of(change.write.place) for change in guilty if change.of_parameter}
        return [
            (key, change)
            for key, change in everything
            if change in guilty
            or (change.of_parameter and (change.write.step or line_of(change.write.place)) in culprits)
        ]

    def faulty_since(self, reader: Reader) -> Iterable[int]:
        return itertools.takewhile(
            lambda key: self.faulty.get(key, reader.time) >= reader.time, reversed(list(self.faulty))
        )

    def retract(self, key: int, change: Change) -> None:
        """The write that it announced did not happen."""
        changes = self.changes.get(key, [])
        if change in changes:
            changes.remove(change)
        if not changes:
            self.forget(key)

    def forget(self, key: int) -> None:
        self.changes.pop(key, None)
        self.faulty.pop(key, None)

    def sweep(self) -> None:
        """Keep, for each waiting reader, its own changes and the first foreign one."""
        if self._keepers:
            self._keepers = {}
            for reader in self.readers():
                for key in list(reader.kept):
                    self._keepers.setdefault(key, []).append(weakref.ref(reader))
        if not self.changes:
            return
        times = sorted(self.waiting)
        for key, changes in list(self.changes.items()):
            kept: list[Change] = []
            earlier = 0
            for change in changes if times and not changes[-1].is_moot() else ():
                after = bisect.bisect(times, earlier)
                if (after < len(times) and times[after] < change.time) or (change is changes[-1] and kept):
                    kept.append(change)
                earlier = earlier if change.inside else change.time
            if kept:
                self.changes[key] = kept
            else:
                self.forget(key)
        remaining = [change for changes in list(self.changes.values()) for change in changes]
        self._rebased = {key: time for key, time in list(self._rebased.items()) if key in self.changes}
        self.has_copies = any(change.can_be_undone for change in remaining)
        self._copied = sum(change.copy.size for change in remaining if change.copy)
        self._sweep_above = 2 * self._copied

    def clear(self) -> None:
        self.waiting.clear()
        self.sweep()


class _Times:
    """Lets `bisect` search changes by time on Python 3.8."""

    def __init__(self, changes: list[Change]) -> None:
        self._changes = changes

    def __len__(self) -> int:
        return len(self._changes)

    def __getitem__(self, position: int) -> int:
        return self._changes[position].time


def _call_at(frame: FrameType) -> object:
    return id(frame), id(frame.f_code), frame.f_lasti
