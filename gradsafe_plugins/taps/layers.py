"""Stands in for other people's saved-tensor hooks, such as `save_on_cpu` and a non-reentrant checkpoint's.

Only the innermost pair of hooks runs, so ours must call theirs. Their unpack hook is a reader.
"""

from __future__ import annotations

import sys
import threading
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.holders import keys_in, tensor_in
from gradsafe_plugins._torch.hooks import Pair, Probe, checkpoint_inputs, is_checkpoints
from gradsafe_plugins._torch.tensors import is_ordinary, same_values, storage_holders, storage_key
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.history import Kind, Reader
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.places import NOWHERE
from gradsafe_plugins.ledger.records import Saved
from gradsafe_plugins.taps.saves import SaveTap

_SEARCH_DEPTH = 3


class _Thread(threading.local):
    unpacking: _Region | None = None


class Layers:
    """Makes the layer for a pair of hooks. While `records()` is false, layers note their readers and nothing else."""

    def __init__(
        self,
        ledger: Ledger,
        save_tap: SaveTap,
        records: Callable[[], bool],
        hooks_inputs: Callable[[], bool],
        knows_checkpoints: bool,
    ) -> None:
        self.hooks_inputs = hooks_inputs  # of checkpoints, which the tripwire's search of a graph would not find
        self.ledger = ledger
        self.save_tap = save_tap
        self.records = records
        self.knows_checkpoints = knows_checkpoints
        self._thread = _Thread()

    def over(self, theirs: Pair) -> Layer:
        if not (self.knows_checkpoints and is_checkpoints(theirs[0])):
            return _UsersHooks(self, theirs)
        region = self.swap_unpacking(None)
        return _Region(self, theirs) if region is None else _Recomputation(self, theirs, region)

    def swap_unpacking(self, region: _Region | None) -> _Region | None:
        """The hooks that a checkpoint pushes while it unpacks are those of its recomputation."""
        before, self._thread.unpacking = self._thread.unpacking, region
        return before


class Layer:
    """A pair of someone else's hooks, and the pair of ours that stands in for it."""

    def __init__(self, layers: Layers, theirs: Pair) -> None:
        self.theirs = theirs
        self.ours: Pair = self.pack, self.unpack
        self._layers = layers
        self._ledger = layers.ledger

    def close(self) -> None:
        """It has left the stack."""
        del self.ours  # a cycle would keep a checkpoint's inputs until the next collection

    def pack(self, tensor: Tensor) -> Any:
        return tensor.answer(self.ours) if type(tensor) is Probe else self._pack(tensor)

    def unpack(self, entry: Any) -> Any:
        if self._ledger.saves.probing:
            raise RuntimeError("unpacking for a look would run someone else's hook")
        return self._unpack(entry)

    def _pack(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def _unpack(self, entry: Any) -> Any:
        raise NotImplementedError


class _UsersHooks(Layer):
    """Hooks of unknown purpose. They may keep the tensor, copy it, or recompute it."""

    def _pack(self, tensor: Tensor) -> tuple[Any, Saved | None, Reader]:
        their_pack, their_unpack = self.theirs
        save_tap, saved = self._layers.save_tap, None
        if not self._layers.records():
            packed = their_pack(tensor)
        else:
            holders = sys.getrefcount(tensor) + storage_holders(tensor)
            try:
                packed = their_pack(tensor)
            except Exception:
                save_tap.pack(tensor, keep=False)  # a recomputation ends by raising at its last save
                raise
            # Where their hook made a copy, a write does no harm, and an alias of ours would defeat their offloading.
            is_kept = sys.getrefcount(tensor) + storage_holders(tensor) > holders
            saved = save_tap.pack(tensor, keep=is_kept or _holds(packed, storage_key(tensor), _SEARCH_DEPTH))
            saved.judge_by_value()
        place = NOWHERE if saved is None else saved.place
        return packed, saved, self._ledger.readings.new_reader(Kind.UNPACK, place, lambda: (packed, their_unpack))

    def _unpack(self, entry: tuple[Any, Saved | None, Reader]) -> Any:
        packed, saved, reader = entry
        (their_pack, their_unpack), readings = self.theirs, self._ledger.readings
        result = readings.run(reader, their_unpack, packed, reads_anything=False, spared=saved.key if saved else None)
        if saved is None:
            return result
        with our_code():
            if _has_coped(saved, result):
                return result
        values = self._ledger.saves.unpack(saved)
        if values is saved.tensor:
            return result
        with torch.no_grad():
            packed = their_pack(values)
        return their_unpack(packed)


class _Region(Layer):
    """One call of a non-reentrant checkpoint, from its forward until it can no longer be recomputed."""

    def __init__(self, layers: Layers, theirs: Pair) -> None:
        super().__init__(layers, theirs)
        readings = self._ledger.readings
        place = layers.save_tap.place_of_reader() if layers.records() else NOWHERE
        self.reader = readings.new_reader(Kind.CHECKPOINT, place, lambda: theirs)
        self.recomputed: dict[int, Saved] = {}  # by position among the saves
        self.reads_before = 0  # of the backward, when the last unpack began
        self._size = 0
        self._ledger.history.open_region(self.reader)
        if layers.records():
            self._ledger.history.note_kept(self.reader, theirs)
        if layers.hooks_inputs() and not is_traced():
            self._hook_inputs()

    def _hook_inputs(self) -> None:
        saves = self._ledger.saves
        for slot in checkpoint_inputs(self.theirs[0]):
            if keys_in(slot)[1]:
                saved = self._layers.save_tap.pack(tensor_in(slot))
                with saves.collecting(probing=True):
                    slot.register_hooks(lambda _, saved=saved: saved, saves.unpack)

    def close(self) -> None:
        super().close()
        self._ledger.history.close_region(self.reader)

    def _pack(self, tensor: Tensor) -> tuple[Any, Saved | None, int]:
        first = None
        if self._layers.records():
            first = self._layers.save_tap.pack(tensor, keep=False)
            with our_code():
                if is_ordinary(tensor):
                    self._ledger.history.note_asked(self.reader, storage_key(tensor), tensor)
        self._size += 1
        return self.theirs[0](tensor), first, self._size - 1

    def _unpack(self, entry: tuple[Any, Saved | None, int]) -> Any:
        packed, first, position = entry
        running, outer = self._ledger.running, self._layers.swap_unpacking(self)
        backward = running.current()
        self.reads_before = len(backward.reads) if backward else 0
        running.count_reader(1)  # the recomputation may write to its inputs
        try:
            result = self.theirs[1](packed)
        finally:
            running.count_reader(-1)
            self._layers.swap_unpacking(outer)
        saved = self.recomputed.pop(position, first)
        if saved is None:
            return result
        if first is not None:
            saved.date_back(first.place, first.serial)
        values = self._ledger.saves.unpack(saved)
        return result if values is saved.tensor else values


class _Recomputation(Layer):
    """The forward of a `_Region`, run again on the values that it had the first time."""

    def __init__(self, layers: Layers, theirs: Pair, region: _Region) -> None:
        super().__init__(layers, theirs)
        self._recomputed = region.recomputed
        self._recomputed.clear()
        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_code is not _Region._unpack.__code__:
            caller = caller.f_back
        self._reading = self._ledger.readings.begin(region.reader, caller, differentiates=False)
        backward = self._ledger.running.current()
        if backward is not None:
            self._ledger.readings.note_copied_inputs(self._reading, backward.reads[region.reads_before :])

    def close(self) -> None:
        super().close()
        reading = self._reading
        del self._reading, self._recomputed
        self._ledger.readings.end(reading)

    def _pack(self, tensor: Tensor) -> Any:
        if self._layers.records() or self._reading.view:
            saved = self._layers.save_tap.pack(tensor)
            saved.judge_by_value()
            self._recomputed[len(self._recomputed)] = saved
        return self.theirs[0](tensor)

    def _unpack(self, entry: Any) -> Any:
        return self.theirs[1](entry)


def _has_coped(saved: Saved, result: Any) -> bool:
    """Whether their hooks have kept the old values by themselves, as `allow_mutation_on_saved_tensors` does."""
    copy = saved.damage.copy if saved.damage else None
    if copy is None or not isinstance(result, Tensor) or storage_key(result) == saved.key:
        return False
    return same_values(result, copy.values)


def _holds(packed: Any, key: int, depth: int) -> bool:
    if isinstance(packed, Tensor):
        return storage_key(packed) == key
    if isinstance(packed, (list, tuple)):
        members = packed
    else:
        members = list((packed if isinstance(packed, dict) else getattr(packed, "__dict__", {})).values())
    return depth > 0 and any(_holds(member, key, depth - 1) for member in members[:16])
