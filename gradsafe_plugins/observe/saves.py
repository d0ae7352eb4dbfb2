"""Keeps track of the tensors saved for backward, and copies one just before it is overwritten."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.observe.events import Copier, Copy, Read, Write
from gradsafe_plugins.observe.sites import NOWHERE, Place, here
from gradsafe_plugins.observe.tensors import (
    PLAIN_TYPES,
    describe,
    geometry,
    is_parameter,
    is_resizable,
    same_values,
    sequence_number,
    storage_key,
    storage_of,
    without_overrides,
)

SAVE_DEPTH = 4  # user frames kept for each saved tensor
NUMPY = "numpy"
_ALWAYS_SWEEP_BELOW = 4096
# Out of a pack hook, Ctrl-C would come as a RuntimeError, which many loops catch to skip a batch.
_HOOK_ERRORS_LOSE_THEIR_TYPE = torch.__version__.startswith("1.")

LOST_UNSEEN = "the write passed no tap, so it was noticed too late to copy"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"


class IgnoredFault(RuntimeError):
    """PyTorch's own error, which our hooks switch off, for a fault that the user ignores."""


class Saved:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__dict__", "__weakref__", "identity", "key", "original", "place", "serial", "tensor", "version")

    tensor: Tensor  # a detached alias: it shares the version counter but not the graph
    version: int
    key: int
    identity: int
    place: Place
    serial: int
    original: Any  # the user's own object if it is a leaf; else its class and attributes, if it has any

    damage: Damage | None = None
    ignored_by_backward = False  # the running statistics that training-mode BatchNorm saves
    by_value = False  # under another hook PyTorch checks no version, so only a change of value is a fault


class Damage:
    """A write, or the chance of one, and the copy taken before it."""

    def __init__(self, write: Write, backup: Saved | None, copy: Copy | None, loss: str = "") -> None:
        self.write = write
        self.backup = backup  # watches the copy in its turn
        self.copy = copy
        self.loss = loss
        self.operations = {write.operation}  # also those that changed nothing this time
        self.rebound: Tensor | None = None  # the tensor whose `.data` was assigned


class _Thread(threading.local):
    handed: list[Saved] | None = None  # collects what is unpacked
    probing = False  # unpack for a look, not for a backward


class SavedTensors:
    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self.on_read: Callable[[Read], None] = lambda read: None  # raises to stop
        self.is_ignored: Callable[[Write], bool] = lambda write: False
        self.on_first_save: Callable[[Saved], None] | None = None
        self.on_exposed: Callable[[Saved], None] = lambda saved: None
        self.watchers: list[Callable[[Saved], None]] = []  # see each new record, for the length of some call
        self.by_storage: dict[int, list[weakref.ref[Saved]]] = {}
        self.statistics: dict[int, list[weakref.ref[Saved]]] = {}  # kept apart: BatchNorm's own writes skip them
        self.damaged: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.thread = _Thread()
        self.count = 0
        self.serial = 0
        self.last_step = 0  # as of the running backward's start
        self.interrupted = False  # by a Ctrl-C that is yet to be raised
        self._sweep_above = 0
        self._last_save: tuple[object, Place] = None, NOWHERE

    def pack(self, tensor: Tensor) -> Saved:
        try:
            saved = self.record(tensor) if type(tensor) in PLAIN_TYPES else self._record_subclass(tensor)
            # One operation often saves several tensors, and finding its place is the dearest part of a save.
            frame = sys._getframe().f_back
            operation = sequence_number(), id(frame), frame and frame.f_lasti
            last = self._last_save
            if operation != last[0] or not operation[0]:
                last = self._last_save = operation, here(SAVE_DEPTH, frame)
            saved.place = last[1]
            self.count += 1
            # Another thread may change either meanwhile.
            if (on_first_save := self.on_first_save) is not None:
                on_first_save(saved)
            for watcher in self.watchers and self.watchers[:]:
                watcher(saved)
            if saved.damage is not None and saved.damage.write.operation == NUMPY:
                self.on_exposed(saved)
            return saved
        except Exception as error:
            raise_as_ours(error)
        except KeyboardInterrupt:
            if not _HOOK_ERRORS_LOSE_THEIR_TYPE:
                raise
            self.interrupted = True
            return self.pack(tensor)

    def record(self, tensor: Tensor, watch_numpy: bool = True) -> Saved:
        saved = Saved()
        saved.tensor = alias = tensor.detach()
        saved.version = alias._version
        saved.identity = tensor._cdata
        saved.original = tensor if tensor.is_leaf else (Tensor, tensor.__dict__) if tensor.__dict__ else None
        saved.place = NOWHERE
        saved.serial = self.serial
        try:
            storage = storage_of(alias)
            key = storage._cdata
        except RuntimeError:
            key = saved.identity
        else:
            if not is_resizable(storage) and watch_numpy and _may_be_numpy(tensor):
                self._copy(saved, Write(NUMPY, None, certain=False), {})
        saved.key = key
        self.by_storage.setdefault(key, []).append(weakref.ref(saved))
        return saved

    def _record_subclass(self, tensor: Tensor) -> Saved:
        with without_overrides():
            saved = self.record(tensor, watch_numpy=False)
            if not tensor.is_leaf:
                saved.original = type(tensor), tensor.__dict__
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        thread = self.thread
        if thread.handed is not None:
            thread.handed.append(saved)
            if thread.probing:
                return saved.tensor
        if saved.damage is None and saved.tensor._version == saved.version and saved.serial >= self.last_step:
            return saved.tensor
        return self.read(saved)

    def read(self, saved: Saved) -> Tensor:
        """The values that forward used, reporting what happened to them since."""
        try:
            damage = saved.damage
            read = Read(saved.place, saved.serial, describe(saved.tensor))
            values = self.backup_values(damage)
            if self.has_changed(saved):
                moved = saved.tensor._version != saved.version
                read.stock_raises, read.versionless = moved and not saved.by_value, not moved
                read.write = damage.write if damage else Write("", None)
                read.operations = damage.operations if damage else ()
                if damage and damage.copy and values is not None:
                    read.copy, read.copied_bytes = id(damage.copy), damage.copy.size
                else:
                    read.loss = (damage and damage.loss) or LOST_UNSEEN
            repair = read.write is not None and not self.is_ignored(read.write)
            self.on_read(read if repair else Read(read.place, read.serial, read.tensor))
        except Exception as error:
            raise_as_ours(error)
        if repair and values is not None:
            return values
        if read.stock_raises:
            raise IgnoredFault(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{read.tensor}] is at version {saved.tensor._version}; expected version {saved.version} instead."
            )
        return damage.rebound.detach() if damage and damage.rebound is not None else saved.tensor

    def has_changed(self, saved: Saved) -> bool:
        damage = saved.damage
        moved = saved.tensor._version != saved.version
        if moved and not saved.by_value:
            return True
        if saved.ignored_by_backward or damage is None:
            return moved and not saved.ignored_by_backward
        values = self.backup_values(damage)
        if values is None:
            return moved or damage.write.certain
        return not same_values(values, saved.tensor if damage.rebound is None else damage.rebound)

    def wants_repair(self, saved: Saved) -> bool:
        return saved.damage is not None and not self.is_ignored(saved.damage.write)

    def backup_values(self, damage: Damage | None) -> Tensor | None:
        """A copy can be overwritten too, once a backward has had it."""
        while damage is not None and damage.backup is not None:
            backup = damage.backup
            if backup.damage is None:
                self.copier.before_read(damage.copy)
                return backup.tensor if backup.tensor._version == backup.version else None
            damage = backup.damage
        return None

    def before_write(self, key: int, describe_write: Callable[[], Write], statistics: bool = False) -> list[Saved]:
        """Copy what is saved in this storage. Each record is copied once, so a loop of writes stays linear."""
        references = self.by_storage.pop(key, [])
        if not statistics and self.statistics:
            references += self.statistics.pop(key, [])
        records = [saved for saved in _alive(references) if not saved.ignored_by_backward or not statistics]
        return self.protect(records, describe_write()) if records else []

    def protect(self, records: Iterable[Saved], write: Write) -> list[Saved]:
        copies: dict[object, Damage] = {}
        protected = []
        for saved in records:
            if saved.damage is None:
                self._copy(saved, write, copies)
            elif write.step is not None and write.step is saved.damage.write.step:
                pass  # guarded again within one step; comparing values would wait for the device
            elif saved.damage.backup is None or self.has_changed(saved):
                if write.certain and not saved.damage.write.certain and saved.damage.backup is None:
                    saved.damage.write = write
                continue
            elif write.certain or not saved.damage.write.certain:
                saved.damage.write = write  # the earlier write changed nothing, so it is not the culprit
                saved.damage.operations.add(write.operation)
            self.by_storage.setdefault(saved.key, []).append(weakref.ref(saved))
            protected.append(saved)
        return protected

    def _copy(self, saved: Saved, write: Write, copies: dict[object, Damage]) -> None:
        self.damaged.add(saved)
        if saved.tensor._version != saved.version:
            saved.damage = Damage(Write("", None), None, None, LOST_UNSEEN)
            return
        shape = geometry(saved.tensor)
        if shape not in copies:
            copy = self.copier.take(saved.tensor)
            backup = self.record(copy.tensor, watch_numpy=False) if copy else None
            copies[shape] = Damage(write, backup, copy, LOST_NO_ROOM)
        shared = copies[shape]
        saved.damage = Damage(write, shared.backup, shared.copy, shared.loss)

    def undo_copy(self, saved: Saved) -> None:
        saved.damage = None
        self.damaged.discard(saved)

    def mark_statistics(self, saved: Saved) -> None:
        saved.ignored_by_backward = True
        self.undo_copy(saved)
        self.statistics.setdefault(saved.key, []).append(weakref.ref(saved))

    def records_of(self, tensor: Tensor) -> list[Saved]:
        return _alive(self.by_storage.get(storage_key(tensor), []))

    def forget_storage(self, key: int) -> bool:
        """Its owner frees it now and refills it before backward, as sharded training does."""
        records = _alive(self.by_storage.pop(key, []))
        for saved in records:
            if saved.damage is not None and not saved.damage.write.certain:
                self.undo_copy(saved)
        return bool(records)

    def sweep(self) -> None:
        """Drop the entries of freed records; where many live on, only as often as their number doubles."""
        size = len(self.by_storage)
        if size > _ALWAYS_SWEEP_BELOW and size < self._sweep_above:
            return
        for index in (self.by_storage, self.statistics):
            for key, references in list(index.items()):
                while references and references[-1]() is None:
                    references.pop()
                if not references:
                    index.pop(key, None)
                elif len(references) > 1:
                    references[:] = [reference for reference in references if reference() is not None]
        self._sweep_above = 2 * len(self.by_storage)

    def any_alive(self) -> bool:
        """As of the last sweep."""
        return bool(self.by_storage or self.statistics or self.damaged)


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    records = (reference() for reference in references)
    return list({id(saved): saved for saved in records if saved is not None}.values())


def _may_be_numpy(tensor: Tensor) -> bool:
    # Memory-mapped weights and batches from DataLoader workers are unresizable too.
    return tensor.device.type == "cpu" and not is_parameter(tensor) and not tensor.is_shared()
