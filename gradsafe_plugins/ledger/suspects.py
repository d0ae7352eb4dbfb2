"""The tripwire's log: recent writes to tensors that an unhooked slot may hold, with the values from before them."""

from __future__ import annotations

import operator
import threading
from collections import deque
from typing import Any, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradsafe_plugins._torch.dates import now
from gradsafe_plugins._torch.holders import counter_of
from gradsafe_plugins._torch.tensors import (
    DATA,
    WeakStorage,
    fills_storage,
    geometry,
    identity_of,
    storage_key,
    unobserved,
    version_of,
    without_overrides,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.copies import Copies, Copy
from gradsafe_plugins.ledger.events import Write, next_serial
from gradsafe_plugins.ledger.places import line_of
from gradsafe_plugins.ledger.trust import Habit

_SHORT_LIFE = 2  # iterations after a write's own
LIFE = 32  # while the log is small: a graph may wait through an inner loop, whose steps pass for iterations
_SMALL_BYTES, _SMALL_ENTRIES = 2**25, 4096
_SWEEP_BYTES, _SWEEP_ENTRIES = 2**24, 1024
_MAX_ENTRIES, _MAX_SKIPS, _MAX_STEPS = 100_000, 32_768, 256


class Piece(NamedTuple):
    """The elements of a storage that a write may change, and their values before it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    item_size: int
    copy: Copy | None  # None for lack of room


class Skip(NamedTuple):
    """The last write to a storage of which there is no copy."""

    date: int
    thread: int
    habit: Habit


class Suspect:
    """One write to one storage, or to which data a tensor stands for."""

    def __init__(self, write: Write, habit: Habit, target: Tensor, inside: frozenset[int], age: int) -> None:
        self.write = write
        self.habit = habit
        self.storage = WeakStorage(target)
        self.key = storage_key(target)
        self.inside = inside  # times of the readers in whose forward it happened
        self.age = age
        self.date, self.thread, self.serial = now(), threading.get_ident(), next_serial()
        self.pieces: list[Piece] = []
        self.is_whole = False  # its one piece is all of the storage
        self.is_rebind = False  # its one piece is all of the tensor, which now stands for other elements
        self.earlier: Skip | None = None  # of a rebind: the last write to the old data, which may now be freed
        self.is_complete = True  # it changed nothing but its pieces
        self.is_recorded = False  # by autograd, so that the tensor has a new place in the graph
        self.versions: dict[int, tuple[int, int]] = {}  # by counter: before it and after
        self.repeats: set[object] = set()  # the writes of its date so far, shared by their entries
        self._targets: list[tuple[Tensor, object]] = []  # until the write is done, each with where its values lie

    def expect(self, target: Tensor, may_move: bool) -> None:
        version = version_of(target)
        self.versions.setdefault(counter_of(target), (version, version))
        self._targets.append((target, None if may_move else (storage_key(target), geometry(target))))

    def finish(self, with_grad: bool = False) -> None:
        """The write is done."""
        while self._targets:
            target, place = self._targets.pop()
            counter = counter_of(target)
            if counter in self.versions:
                self.versions[counter] = self.versions[counter][0], version_of(target)
            self.is_recorded |= with_grad and target.requires_grad
            self.is_complete &= place is None or place == (storage_key(target), geometry(target))


def finish_all(opened: Iterable[Suspect]) -> None:
    with_grad = torch.is_grad_enabled()
    with our_code(), without_overrides():
        for suspect in opened:
            suspect.finish(with_grad and suspect.write.step is None)


class Suspects:
    """Copies last for a few iterations. Of a write without one, only the date is kept."""

    def __init__(self, copies: Copies) -> None:
        self.entries: dict[int, list[Suspect]] = {}  # by key of a storage or identity of a tensor, oldest first
        self._skips: dict[int, Skip] = {}
        self._step_skips: dict[int, tuple[Sequence[int], Skip]] = {}  # not yet entered, by id of their keys
        self.released: dict[int, StorageWeakRef] = {}  # freed and refilled by their owners, as in sharded training
        self.has_forgotten = False  # skips from before the oldest date
        self.saw_threads = False  # whose nodes have low numbers, as old ones have
        self.age = 0  # counts iterations
        self._copies = copies
        self._iteration: int | None = None
        self._dates: deque[tuple[int, int]] = deque(maxlen=LIFE + 2)  # thread and date, at the last changes of age
        self._steps: deque[tuple[int, int]] = deque(maxlen=_MAX_STEPS)  # date and serial
        self._bytes = self._count = 0
        self._sweep_above = _SWEEP_BYTES, _SWEEP_ENTRIES

    @property
    def skips(self) -> dict[int, Skip]:
        """By key."""
        while self._step_skips:
            keys, skip = self._step_skips.pop(next(iter(self._step_skips)))
            self._skips.update({key: skip for key in keys if self._skips.get(key, skip).date <= skip.date})
        return self._skips

    def skip(self, keys: Sequence[int], habit: Habit) -> None:
        """An optimizer gives the same list at each step, and entering it can wait until somebody asks."""
        skip = Skip(now(), threading.get_ident(), habit)
        if habit.write is not None and habit.write.step is not None and len(self._step_skips) < _MAX_STEPS:
            self._step_skips[id(keys)] = keys, skip
        else:
            (self.skips if len(self._step_skips) >= _MAX_STEPS else self._skips).update(dict.fromkeys(keys, skip))

    def release(self, storage: Any) -> None:
        """What is written there from now on may be the refill, which no backward must be spared."""
        key = identity_of(storage)
        self.entries.pop(key, None)
        if key not in self.released:
            self.released[key] = StorageWeakRef(storage)

    def is_suspected(self, key: int) -> bool:
        """Then every write to it needs a copy, since the past is put together from all of them."""
        entries = self.entries.get(key)
        return entries is not None and not entries[0].habit.is_trusted

    def add(self, target: Tensor, region: Tensor | None, write: Write, habit: Habit, inside: frozenset[int]) -> Suspect:
        """`region` of `target` is about to be written; None if only its shape or version is."""
        key = storage_key(target)
        earlier = self.entries.get(key)
        last = earlier[-1] if earlier else None
        suspect = Suspect(write, habit, target, inside, self.age)
        repeat = line_of(write.place), None if region is None else geometry(region)
        if last is not None and (last.date, last.thread, last.inside) == (suspect.date, suspect.thread, inside):
            if last.write is not write:
                last.finish()
            suspect.repeats = last.repeats
            # Nothing has been saved since the same elements were copied, as in a loop under no_grad.
            if last.write is write or repeat in last.repeats:
                suspect = last
        if region is not None and repeat not in suspect.repeats:
            suspect.is_whole = not suspect.pieces and fills_storage(region)
            suspect.pieces.append(self._piece(region))
        suspect.repeats.add(repeat)
        suspect.expect(target, may_move=region is None or write.step is not None)
        if suspect is not last:
            self._append(key, suspect)
        return suspect

    def add_rebind(self, tensor: Tensor, write: Write, habit: Habit, inside: frozenset[int]) -> Suspect:
        suspect = Suspect(write, habit, tensor, inside, self.age)
        suspect.is_rebind = True
        logged = (Skip(item.date, item.thread, item.habit) for item in self.entries.get(suspect.key, ())[-1:])
        earlier = filter(None, (*logged, self.skips.get(suspect.key)))
        suspect.earlier = max(earlier, key=operator.attrgetter("date"), default=None)
        suspect.pieces.append(self._piece(tensor))
        suspect.expect(tensor, may_move=True)
        self._append(identity_of(tensor), suspect)
        return suspect

    def _piece(self, region: Tensor) -> Piece:
        with unobserved():
            values = DATA.__get__(region)
        copy = self._copies.take(values, spare=True)
        self._bytes += copy.size if copy else 0
        return Piece(tuple(values.shape), values.stride(), int(values.storage_offset()), values.element_size(), copy)

    def _append(self, key: int, suspect: Suspect) -> None:
        self.entries.setdefault(key, []).append(suspect)
        self._count += 1
        if self._bytes > self._sweep_above[0] or self._count > self._sweep_above[1]:
            self._sweep(everything=self._count > _MAX_ENTRIES)

    def note_step(self, serial: int) -> None:
        self._steps.append((now(), serial))

    def step_before(self, date: int) -> int:
        """The serial of the last step before a node was made."""
        return next((serial for stepped, serial in reversed(self._steps) if stepped <= date), 0)

    def oldest_date(self) -> int:
        """Of a node of this thread's that the log can answer for."""
        thread = threading.get_ident()
        if any(other != thread for other, _ in self._dates):
            return now()
        reach = _SHORT_LIFE + 2 if self.saw_threads else LIFE + 2
        return self._dates[-min(reach, len(self._dates))][1] if self._dates else 0

    def note_thread(self) -> None:
        self.saw_threads = True

    def follow(self, iteration: int) -> None:
        """A backward begins."""
        if iteration != self._iteration:
            self._iteration = iteration
            self.age += 1
            self._dates.append((threading.get_ident(), now()))
            if self.released:
                self.released = {key: item for key, item in list(self.released.items()) if not item.expired()}
            if len(self._skips) > _MAX_SKIPS:
                oldest = self.oldest_date()
                self._skips = {key: skip for key, skip in list(self.skips.items()) if skip.date >= oldest}
                self.has_forgotten = True
        if self.entries:
            self._sweep()

    def clear(self) -> None:
        self._sweep(everything=True)

    def _sweep(self, everything: bool = False) -> None:
        unread: set[Habit] = set()
        life = LIFE if self._bytes <= _SMALL_BYTES and self._count <= _SMALL_ENTRIES else _SHORT_LIFE
        for key, entries in list(self.entries.items()):
            is_gone = not entries[-1].is_rebind and entries[-1].storage.is_gone()
            old = [entry for entry in entries if everything or is_gone or entry.age + life < self.age]
            if old:
                unread.update(entry.habit for entry in old)
                del entries[: len(old)]
                if not is_gone and old[-1].date >= self.skips.get(key, old[-1]).date:
                    self.skips[key] = Skip(old[-1].date, old[-1].thread, old[-1].habit)
            if not entries:
                self.entries.pop(key, None)
        for habit in unread:
            habit.note_unread()
        kept = [entry for entries in list(self.entries.values()) for entry in entries]
        self._bytes = sum(piece.copy.size for entry in kept for piece in entry.pieces if piece.copy)
        self._count = len(kept)
        self._sweep_above = 2 * self._bytes + _SWEEP_BYTES, 2 * self._count + _SWEEP_ENTRIES
