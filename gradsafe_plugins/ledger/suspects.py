"""The tripwire's log: recent writes to tensors that an unhooked slot may hold, with the values from before them."""

from __future__ import annotations

import operator
import threading
from collections import deque
from typing import Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch.dates import now, own_clock
from gradsafe_plugins._torch.holders import counter_of, pin_identity
from gradsafe_plugins._torch.tensors import (
    WeakStorage,
    bytes_in_storage,
    fills_storage,
    geometry,
    identity_of,
    storage_key,
    version_of,
    without_overrides,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.copies import Copies
from gradsafe_plugins.ledger.events import Write, next_serial
from gradsafe_plugins.ledger.pieces import Piece, Region, region_of
from gradsafe_plugins.ledger.places import line_of
from gradsafe_plugins.ledger.trust import Habit

_SHORT_LIFE = 1  # iterations after a write's own
LIFE = 32  # while the log is small: a graph may wait through an inner loop, whose steps pass for iterations
_SMALL_BYTES, _SMALL_ENTRIES = 2**25, 4096
_MAX_REPEATS, _GAPS_PER_ROUND, _LARGE_BYTES = 2048, 16, 2**20
_SWEEP_BYTES, _SWEEP_ENTRIES = 2**24, 1024
_MAX_ENTRIES, _MAX_SKIPS, _MAX_STEPS = 100_000, 32_768, 256

WRITTEN_MEANWHILE = "another tensor that this graph may have saved was written during the backward"


class Skip(NamedTuple):
    """The last write to a storage of which there is no copy."""

    date: int
    clock: int
    habit: Habit
    inside: frozenset[int] = frozenset()


class Suspect:
    """One write to one storage, or to which data a tensor stands for."""

    def __init__(self, write: Write, habit: Habit, target: Tensor, inside: frozenset[int], age: int) -> None:
        self.write = write
        self.habit = habit
        self.storage = WeakStorage(target)
        self.key = storage_key(target)
        self.inside = inside  # times of the readers in whose forward it happened
        self.age = age
        self.clock, self.date, self.serial = own_clock(), now(), next_serial()
        self.pieces: list[Piece] = []
        self.is_whole = False  # its one piece is all of the storage
        self.is_rebind = False  # its one piece is all of the tensor, which now stands for other elements
        self.pin: object = None  # of a rebind: or a later tensor at the same address would be given its copy
        self.earlier: Skip | None = None  # of a rebind: the last write to the old data, which may now be freed
        self._gap: set[object] = set()  # the geometries of the writes without a copy that it stands for
        self.is_complete = True  # it changed nothing but its pieces
        self.is_recorded = False  # by autograd, so that the tensor has a new place in the graph
        self.versions: dict[int, tuple[int, int]] = {}  # by counter: before it and after
        self.repeats: set[object] = set()  # the writes of its date so far, shared by their entries
        self._targets: list[tuple[Tensor, object]] = []  # until the write is done, each with where its values lie

    @property
    def is_gap(self) -> bool:
        return bool(self._gap)

    def expect(self, target: Tensor, may_move: bool) -> None:
        version = version_of(target)
        self.versions.setdefault(counter_of(target), (version, version))
        self._targets.append((target, None if may_move else (storage_key(target), geometry(target))))

    def as_skip(self) -> Skip:
        return Skip(self.date, self.clock, self.habit, self.inside)

    def widen_gap(self, target: Tensor) -> None:
        """It stands for one more write of which there is no copy."""
        self.date = now()
        if geometry(target) not in self._gap:
            self._gap.add(geometry(target))
            self.pieces.append(Piece(region_of(target, ()), None))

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
        self.released: dict[int, int] = {}  # when each storage was last freed or restored, as in sharded training
        self.complete_since = 0  # a date; of earlier writes it may know nothing
        self.age = 0  # counts iterations
        self.expects_silent_writes = False  # as of the start of the last backward
        self._silent_until = -1  # an age
        self._copies = copies
        self._lock = threading.RLock()  # any thread may write
        self._iteration: int | None = None
        self._steps: deque[tuple[int, int]] = deque(maxlen=_MAX_STEPS)  # date and serial
        self._spent: dict[tuple[int, Habit], list[int]] = {}  # since the last backward: bytes, copies and gaps
        self._is_held = False
        self._bytes = self._count = 0
        self._sweep_above = _SWEEP_BYTES, _SWEEP_ENTRIES

    @property
    def skips(self) -> dict[int, Skip]:
        """By key."""
        if self._step_skips:
            pending, self._step_skips = self._step_skips, {}
            for keys, skip in list(pending.values()):
                self._skips.update({key: skip for key in keys if _is_newest(skip, self._skips.get(key))})
        return self._skips

    def skip(self, keys: Sequence[int], habit: Habit, inside: frozenset[int]) -> None:
        """An optimizer gives the same list at each step, and entering it can wait until somebody asks."""
        skip = Skip(now(), own_clock(), habit, inside)
        if len(self._step_skips) >= _MAX_STEPS:
            self.skips.update(dict.fromkeys(keys, skip))
        elif habit.write is not None and habit.write.step is not None:
            self._step_skips[id(keys)] = keys, skip
        else:
            self._skips.update(dict.fromkeys(keys, skip))

    def release(self, key: int) -> None:
        """Its owner frees or restores it. What is written there next is the refill, which no backward is spared."""
        with self._lock:
            self.entries.pop(key, None)
        self.released[key] = self.age

    def forget_tensor(self, tensor: Tensor) -> None:
        """It is about to be swapped, which torch allows only if no slot holds it."""
        with self._lock:
            for entry in self.entries.pop(identity_of(tensor), ()):
                entry.pin = None

    def is_suspected(self, key: int) -> bool:
        """Then every write to it needs a copy, since the past is put together from all of them."""
        return any(not entry.habit.is_trusted for entry in self.entries.get(key, [])[:1])

    def add(self, target: Tensor, region: Region | None, write: Write, habit: Habit, inside: frozenset[int]) -> Suspect:
        """`region` of `target` is about to be written; None if only its shape or version is."""
        with self._lock:
            return self._add(target, region, write, habit, inside)

    def _add(
        self, target: Tensor, region: Region | None, write: Write, habit: Habit, inside: frozenset[int]
    ) -> Suspect:
        key = storage_key(target)
        last = self.entries[key][-1] if key in self.entries else None
        suspect = Suspect(write, habit, target, inside, self.age)
        repeat = _repeat_of(region, write)
        is_next = last is not None and (last.clock, last.inside) == (suspect.clock, inside)
        if last is not None and last.write is not write:
            last.finish()
        if last is not None and is_next and last.date == suspect.date:
            suspect.repeats = last.repeats
            # Nothing has been saved since the same elements were copied, as in a loop under no_grad.
            if last.write is write or repeat in last.repeats:
                suspect = last
        if region is not None and repeat not in suspect.repeats:
            if self._has_spent_enough(key, habit, target):
                suspect = last if last is not None and is_next and last.is_gap else suspect
                suspect.widen_gap(target)
            else:
                self._copy(suspect, region, key)
                suspect.repeats.add(repeat)
        suspect.expect(target, may_move=region is None or write.step is not None)
        if suspect is not last:
            self._append(key, suspect)
        return suspect

    def _has_spent_enough(self, key: int, habit: Habit, target: Tensor) -> bool:
        """A loop that gains no holder and runs no backward, such as a simulation, must not pile up copies."""
        if key not in self.entries:  # the key may have been another storage's
            self._spent.pop((key, habit), None)
        spent = self._spent.setdefault((key, habit), [0, 0, 0])
        if spent[0] < 2 * bytes_in_storage(target) and spent[1] < _MAX_REPEATS:
            return False
        spent[2] += 1
        if spent[2] % _GAPS_PER_ROUND == 0:
            habit.note_unread()
        return True

    def _copy(self, suspect: Suspect, region: Region, key: int) -> None:
        piece = self._piece(region)
        suspect.is_whole = not suspect.pieces and region.picks is None and fills_storage(region.view)
        suspect.pieces.append(piece)
        spent = self._spent[key, suspect.habit]
        spent[0] += piece.copy.size if piece.copy else 0
        spent[1] += 1

    def add_rebind(self, tensor: Tensor, write: Write, habit: Habit, inside: frozenset[int]) -> Suspect:
        suspect = Suspect(write, habit, tensor, inside, self.age)
        suspect.is_rebind, suspect.pin = True, pin_identity(tensor)
        logged = (item.as_skip() for item in self.entries.get(suspect.key, ())[-1:])
        earlier = filter(None, (*logged, self.skips.get(suspect.key)))
        suspect.earlier = max(earlier, key=operator.attrgetter("date"), default=None)
        suspect.pieces.append(self._piece(region_of(tensor, ())))
        suspect.expect(tensor, may_move=True)
        with self._lock:
            self._append(identity_of(tensor), suspect)
        return suspect

    def _piece(self, region: Region) -> Piece:
        piece = Piece(region, self._copies)
        self._bytes += piece.copy.size if piece.copy else 0
        return piece

    def _append(self, key: int, suspect: Suspect) -> None:
        self.entries.setdefault(key, []).append(suspect)
        self._count += 1
        if self._bytes > self._sweep_above[0] or self._count > self._sweep_above[1]:
            self._sweep(everything=self._count > _MAX_ENTRIES)

    def note_silent_write(self) -> None:
        """One that PyTorch would not notice may have reached a slot."""
        self._silent_until = self.age + LIFE

    def note_step(self, serial: int) -> None:
        self._steps.append((now(), serial))

    def step_before(self, date: int) -> int:
        """The serial of the last step before a node was made."""
        return next((serial for stepped, serial in reversed(self._steps) if stepped <= date), 0)

    def start(self) -> None:
        """Writes are logged from now on."""
        self.complete_since = now()

    def follow(self, iteration: int) -> None:
        """A backward begins."""
        if iteration != self._iteration:
            self._iteration = iteration
            self.age += not self._is_held
            self._is_held = False
            if self.released:
                self.released = {key: age for key, age in list(self.released.items()) if age + 2 > self.age}
            if len(self._skips) > _MAX_SKIPS:
                self.complete_since = sorted(skip.date for skip in self.skips.values())[-_MAX_SKIPS // 2]
                self._skips = {key: skip for key, skip in list(self.skips.items()) if skip.date > self.complete_since}
        self.expects_silent_writes = self.age <= self._silent_until
        if self.entries:
            with self._lock:
                self._spent = {}
                self._sweep()

    def note_needed(self, suspect: Suspect) -> None:
        """While graphs keep coming for an older write, such as several from one batch of forwards, nothing ages."""
        self._is_held |= suspect.age < self.age  # so a fault that returns in every iteration ages at half speed

    def clear(self) -> None:
        """Takes no lock: a forked child calls it too."""
        self.entries.clear()
        self._bytes = self._count = 0

    def _sweep(self, everything: bool = False) -> None:
        unread: set[Habit] = set()
        life = LIFE if self._bytes <= _SMALL_BYTES and self._count <= _SMALL_ENTRIES else _SHORT_LIFE
        for key, entries in list(self.entries.items()):
            is_gone = not entries[-1].is_rebind and entries[-1].storage.is_gone()
            old = [entry for entry in entries if everything or is_gone or entry.age + life < self.age]
            if old:
                unread.update(entry.habit for entry in old)
                del entries[: len(old)]
                if not is_gone and _is_newest(old[-1].as_skip(), self.skips.get(key)):
                    self.skips[key] = old[-1].as_skip()
            if not entries:
                self.entries.pop(key, None)
        if len(self._spent) > 2 * len(self.entries) + _SWEEP_ENTRIES:
            self._spent = {pair: spent for pair, spent in list(self._spent.items()) if pair[0] in self.entries}
        for habit in unread:
            habit.note_unread()
        kept = [entry for entries in list(self.entries.values()) for entry in entries]
        self._bytes = sum(piece.copy.size for entry in kept for piece in entry.pieces if piece.copy)
        self._count = len(kept)
        self._sweep_above = 2 * self._bytes + _SWEEP_BYTES, 2 * self._count + _SWEEP_ENTRIES


def _repeat_of(region: Region | None, write: Write) -> object:
    """Equal for writes of which one copy is enough. A copy for each line shows which changed it, but only if small."""
    if region is None or region.picks is not None:
        return object()
    is_large = region.view.numel() * region.view.element_size() > _LARGE_BYTES
    return geometry(region.view), None if is_large else line_of(write.place)


def _is_newest(skip: Skip, known: Skip | None) -> bool:
    return known is None or known.clock != skip.clock or known.date <= skip.date
