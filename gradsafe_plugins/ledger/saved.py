"""Keeps track of the tensors saved for backward, and copies one just before it is overwritten."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Callable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.slots import DETACHED_ERROR
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    describe,
    geometry,
    identity_of,
    is_resizable,
    may_be_numpy,
    memory_keys,
    parts_of,
    same_values,
    storage_key,
    storage_of,
    version_of,
    without_overrides,
)
from gradsafe_plugins.errors import IN_PLACE_ERROR, raise_as_ours
from gradsafe_plugins.ledger.copies import Copies, Copy
from gradsafe_plugins.ledger.events import UNKNOWN_WRITE, Read, Write, next_serial
from gradsafe_plugins.ledger.places import NOWHERE, Line, Place, line_of
from gradsafe_plugins.ledger.records import LOST_HISTORY, LOST_UNSEEN, REWIND, Damage, Index, Saved
from gradsafe_plugins.ledger.running import Running
from gradsafe_plugins.ledger.shards import Shards

EXPOSED = Write(EXPOSURE, None, certain=False)
OVERWRITTEN_PREFIX = f"{IN_PLACE_ERROR}: [saved "  # tells ours from PyTorch's own, where exceptions lose their class
_LOST_SHARED = "a copy of it would share the memory that was overwritten"
_ALWAYS_RECHECKED = 4  # of a storage's records that earlier writes left unchanged


class Overwritten(RuntimeError):
    """PyTorch's own error, which our hooks switch off."""

    def __init__(self, saved: Saved) -> None:
        super().__init__(
            f"{OVERWRITTEN_PREFIX}{describe(saved.tensor)}] is at version {version_of(saved.tensor)}; "
            f"expected version {saved.version} instead."
        )


class Overwrites(NamedTuple):
    """The storages of the damaged records, and the others that the same steps wrote."""

    all: dict[int, None]
    undated: dict[int, None]  # may have been written at any time, as by NumPy
    silent: set[int]  # may have changed without a move of the version of every tensor in them


NO_OVERWRITES = Overwrites({}, {}, set())


class _Thread(threading.local):
    handed: list[Saved] | None = None  # collects what is unpacked
    probing = False  # unpack for a look of our own, not for a backward


class SavedTensors:
    """Every live record. `is_ignored` says which writes are left to PyTorch."""

    def __init__(self, copies: Copies, running: Running, shards: Shards, is_ignored: Callable[[Write], bool]) -> None:
        self.shards = shards
        self.count = 0
        self.serial = 0  # of the last event
        self.intact = Index()
        self.damaged = Index()
        self.statistics = Index()  # kept apart: BatchNorm's own writes skip them
        self.parameters: dict[tuple[int, int, bool], Tensor] = {}  # by identity, storage and flag at a save
        self._unblamed = Index()  # damaged by a write that may have changed nothing
        self._lines_that_wrote: dict[int, set[Line | None]] = {}
        self._exposed_victims: set[Line | None] = set()  # that NumPy has been seen to overwrite
        self._guilty_steps: set[Line | None] = set()
        self._numpy_copies: weakref.WeakValueDictionary[object, Copy] = weakref.WeakValueDictionary()
        self._copies = copies
        self._running = running
        self._is_ignored = is_ignored
        self._thread = _Thread()
        self._last_step = 0

    def new_event(self) -> int:
        self.serial = next_serial()
        return self.serial

    def note_step(self, serial: int) -> None:
        """From now on, older records are reported when they are read."""
        self._last_step, self.serial = serial, next_serial()

    def note_guilty_step(self, place: Place | None) -> None:
        """No values are compared for it any more, since that waits for the device."""
        self._guilty_steps.add(line_of(place))

    def record(self, tensor: Tensor, place: Place = NOWHERE, serial: int | None = None, plain: bool = False) -> Saved:
        """`plain`: its class, if it has one of its own, is kept from overriding anything just now."""
        if type(tensor) not in PLAIN_TYPES and not plain:
            with without_overrides():
                saved = self.record(tensor, place, serial, plain=True)
                saved.kind = type(tensor)
                self._index_parts(saved)
            return saved
        self.count += 1
        saved = Saved()
        saved.tensor = alias = tensor.detach()
        saved.version = version_of(alias)
        saved.identity = identity_of(tensor)
        saved.original = tensor if tensor.is_leaf else tensor.__dict__
        saved.place = place
        saved.serial = self.serial if serial is None else serial
        try:
            storage = storage_of(alias)
        except RuntimeError:
            saved.key = saved.identity
            self.intact.add(saved.key, saved)
            self._index_parts(saved)
            return saved
        saved.key = key = identity_of(storage)
        self.intact.references.setdefault(key, []).append(weakref.ref(saved))
        owner = tensor if type(tensor) is Parameter else base_of(tensor)
        if type(owner) is Parameter:
            self.parameters[identity_of(owner), key, owner.requires_grad] = owner
        elif not is_resizable(storage) and type(tensor) is Tensor and may_be_numpy(tensor):
            self._copy_exposed(saved)
        return saved

    def _index_parts(self, saved: Saved) -> None:
        for key in memory_keys(saved.tensor)[1:]:
            self.intact.add(key, saved)

    def _copy_exposed(self, saved: Saved) -> None:
        """NumPy can write it unseen. Saves of the same values share one copy."""
        shape = saved.key, geometry(saved.tensor)
        copy = self._numpy_copies.get(shape)
        if copy is None or not same_values(copy.values, saved.tensor):
            copy = self._copies.take(saved.tensor)
        if copy is not None:
            self._numpy_copies[shape] = copy
        self._set_damage(saved, Damage(EXPOSED, copy))

    def unpack(self, saved: Saved) -> Tensor:
        """The unpack hook: the values that forward used."""
        thread = self._thread
        if thread.handed is not None:
            thread.handed.append(saved)
            if thread.probing:
                return saved.tensor
        if saved.is_simple and version_of(saved.tensor) == saved.version and saved.serial >= self._last_step:
            return saved.tensor
        if saved.redirect is not None:
            return saved.redirect()
        if saved.detached and not self._running.in_reader:
            raise RuntimeError(DETACHED_ERROR)
        try:
            values = self._read(saved)
        except Exception as error:
            raise_as_ours(error)
        if values is None:
            raise Overwritten(saved)
        return values

    def _read(self, saved: Saved) -> Tensor | None:
        """Report what happened to it since. None if the backward cannot go on."""
        damage, moved = saved.damage, saved.has_moved
        write = UNKNOWN_WRITE if damage is None or damage.write is REWIND else damage.write
        stock_raises = moved and not saved.by_value
        read = Read(saved.place, saved.serial, describe(saved.tensor), key=saved.key)
        # A repair needs a backward that will answer for it.
        in_backward = self._running.current() is not None
        if in_backward and self.shards.is_stale(saved, read):
            return saved.tensor  # the run stops once the engine is through, so that no rank is left in a collective
        if not in_backward or self._is_ignored(write):
            if in_backward:
                self._running.report(read)
            live = saved.tensor if damage is None or damage.rebound is None else damage.rebound.detach()
            return None if stock_raises else live
        copy = damage.copy if damage else None
        is_known = (
            self._is_guilty_step(write)
            if copy
            else write.operation == EXPOSURE and line_of(saved.place) in self._exposed_victims
        )
        if is_known or saved.has_changed():
            read.write, read.stock_raises, read.versionless = write, stock_raises, not moved
            if write.operation == EXPOSURE:
                self._exposed_victims.add(line_of(saved.place))
            if copy is None:
                read.loss = damage.loss if damage else LOST_UNSEEN
            else:
                read.copy, read.copied_bytes = id(copy), copy.size
            if saved.lost_history and torch.is_grad_enabled():
                read.refuse_repair(LOST_HISTORY)
        self._running.report(read)
        if read.loss:
            return None
        # Also where the values are the same: a rewind may be hiding them just now.
        return saved.tensor if copy is None else copy.for_backward(private=self._running.in_reader)

    def _is_guilty_step(self, write: Write) -> bool:
        """Whatever the values are. A window may see nothing but the steps that a GradScaler skips."""
        step = write.step
        if step is None or step.has_closure:
            return False
        return line_of(write.place) in self._guilty_steps or (step.is_scaled and not step.optimizer.is_home_made)

    @contextlib.contextmanager
    def collecting(self, probing: bool = False) -> Iterator[list[Saved]]:
        """Collect the records that are unpacked. With `probing`, they are not judged."""
        thread = self._thread
        before = thread.handed, thread.probing
        handed: list[Saved] = []
        thread.handed, thread.probing = handed, probing
        try:
            yield handed
        finally:
            thread.handed, thread.probing = before

    @property
    def probing(self) -> bool:
        return self._thread.probing

    def has_changed_flags(self) -> bool:
        """Whether a saved weight's `requires_grad` is no longer what it was."""
        return any(flag != parameter.requires_grad for (_, _, flag), parameter in list(self.parameters.items()))

    def overwritten(self) -> Overwrites:
        found, steps = Overwrites(dict.fromkeys(self.damaged.references), {}, set()), set()
        for saved in self.damaged:
            if saved.damage is None or saved.damage.write is REWIND:
                continue
            write, is_silent = saved.damage.write, not saved.has_moved
            if is_silent:
                found.silent.add(saved.key)
            if not write.certain:
                found.undated[saved.key] = None
            if write.step is not None and (write.step, is_silent) not in steps:
                steps.add((write.step, is_silent))
                found.all.update(dict.fromkeys(write.step.storages))
                found.silent.update(write.step.storages if is_silent else ())
        return found

    def holds(self, key: int) -> bool:
        """Whether a live record, damaged or not, lies in this storage."""
        return self.intact.newest(key, bool) is not None or self.is_damaged(key)

    def count_in(self, key: int) -> int:
        """A quick measure of the records in this storage, which changes with each new one."""
        return len(self.intact.references.get(key, ())) + len(self.damaged.references.get(key, ()))

    def holds_other_than_statistics(self, key: int) -> bool:
        return self.is_damaged(key) or any(not saved.ignored_by_backward for saved in self.intact.get(key))

    def is_damaged(self, key: int) -> bool:
        return self.damaged.newest(key, _is_at_risk) is not None

    def before_write(self, key: int, write: Write, whole: Copy | None = None, statistics: bool = False) -> list[Saved]:
        """Copy what is saved in this storage, out of `whole` if there is a copy of all of it already.

        Each record is copied once and compared a bounded number of times, so a loop of writes stays linear.
        """
        records = self.intact.pop(key)
        if statistics:
            records = [saved for saved in records if not saved.ignored_by_backward]
        elif self.statistics.references:
            records += self.statistics.pop(key)
        if key in self._unblamed.references:
            lines = self._lines_that_wrote.setdefault(key, set())
            is_new = line_of(write.place) not in lines
            lines.add(line_of(write.place))
            records += self._unblamed.pop(key) if is_new else self._unblamed.pop_newest(key, _ALWAYS_RECHECKED)
        return self.protect(records, write, key, whole)

    def protect(self, records: Iterable[Saved], write: Write, key: int, whole: Copy | None = None) -> list[Saved]:
        """Return those for which `write` is now the suspect."""
        copies: dict[object, Copy | None] = {}
        protected = []
        for saved in records:
            damage = saved.damage
            if saved.redirect is not None:
                continue
            if damage is None:
                self._set_damage(saved, self._damage_by(write, saved, key, whole, copies))
            elif write.step is not None and damage.write.step is write.step:
                # Guarded again within one step; comparing values would wait for the device.
                damage.write = write
            elif damage.copy is None or saved.has_changed():
                if write.certain and damage.copy is None and not damage.write.certain:
                    damage.write = write
                continue
            elif write.certain or not damage.write.certain:
                damage.write = write  # the earlier write changed nothing
            self._unblamed.add(key, saved)
            protected.append(saved)
        return protected

    def _damage_by(
        self, write: Write, saved: Saved, key: int, whole: Copy | None, copies: dict[object, Copy | None]
    ) -> Damage:
        if saved.has_moved:
            return Damage(UNKNOWN_WRITE, None, LOST_UNSEEN)
        shape = geometry(saved.tensor)
        if shape not in copies:
            part = whole.part(saved.tensor) if whole is not None and key == saved.key else None
            copies[shape] = part or self._copies.take(saved.tensor)
        copy = copies[shape]
        if copy is not None and key != saved.key and key in memory_keys(copy.values):
            return Damage(write, None, _LOST_SHARED)
        return Damage(write, copy)

    def adopt(self, saved: Saved, version: int, damage: Damage) -> None:
        """It was recorded only after the write, and had `version` when it was saved."""
        saved.version = version
        self._set_damage(saved, damage)

    def _set_damage(self, saved: Saved, damage: Damage) -> None:
        saved.set_damage(damage)
        for key in {saved.key, *map(storage_key, parts_of(saved.tensor))}:
            self.damaged.add(key, saved)

    def before_rebind(self, records: list[Saved], tensor: Tensor, write: Write) -> None:
        """`tensor.data` is about to be assigned, and stock PyTorch would read the new data for these."""
        for saved in self.protect(records, write, storage_key(tensor)):
            assert saved.damage is not None
            saved.damage.rebound = tensor

    def undo_copy(self, saved: Saved) -> None:
        saved.set_damage(None)
        self.intact.add(saved.key, saved)

    def mark_statistics(self, saved: Saved) -> None:
        saved.ignored_by_backward = True
        saved.set_damage(None)
        self.statistics.add(saved.key, saved)

    def records_in(self, key: int) -> list[Saved]:
        """Those that a write could still be blamed for."""
        return list({id(saved): saved for saved in (*self.intact.get(key), *self._unblamed.get(key))}.values())

    def before_rewind(self, key: int) -> list[Damage]:
        """Make the records of this storage independent of it. Return the damage whose verdict had to be fixed."""
        fixed = []
        for saved in self.damaged.get(key):
            damage = saved.damage
            if damage is not None and damage.changed is None and damage.write is not REWIND:
                damage.changed = self._is_guilty_step(damage.write) or saved.has_changed()
                fixed.append(damage)
        self.protect([saved for saved in self.intact.pop(key) if saved.damage is None], REWIND, key)
        return fixed

    def after_rewind(self, fixed: list[Damage]) -> None:
        for damage in fixed:
            damage.changed = None

    def shelter(self, saved: Saved, whole: Copy | None) -> None:
        """It was saved from a storage that is rewound, and must keep those values."""
        if saved.damage is None or saved.damage.write is EXPOSED:  # the present's return is no write by NumPy
            saved.set_damage(None)
            self.protect([saved], REWIND, saved.key, whole)

    def forget_storage(self, key: int, follow: Tensor | None = None) -> bool:
        """Its owner frees it now and refills it, or the tensor `follow`, before backward, as sharded training does."""
        records = self.intact.pop(key) + self._unblamed.pop(key)
        for saved in records:
            if saved.damage is not None and not saved.damage.write.certain:
                saved.set_damage(None)
            if follow is not None and saved.identity == identity_of(follow):
                saved.tensor = follow
        return bool(records)

    def sweep(self) -> bool:
        """Return `any_alive`."""
        for index in (self.intact, self.damaged, self.statistics, self._unblamed):
            if index.references:
                index.sweep()
        if not self.any_alive():
            self.parameters.clear()
            self._lines_that_wrote.clear()
            return False
        if self.parameters or self._lines_that_wrote:
            self.parameters = {seen: item for seen, item in list(self.parameters.items()) if self.holds(seen[1])}
            for key in self._lines_that_wrote.keys() - self._unblamed.references.keys():
                self._lines_that_wrote.pop(key, None)
        return True

    def any_alive(self) -> bool:
        """As of the last sweep."""
        return bool(self.intact.references or self.damaged.references or self.statistics.references)


def _is_at_risk(saved: Saved) -> bool:
    return saved.damage is not None
