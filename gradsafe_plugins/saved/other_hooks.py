"""This module stands in for other people's saved-tensor hooks, such as `save_on_cpu` and a non-reentrant checkpoint's.

`hook_stack.py` calls `compose` for each pair that the program pushes, and pushes the resulting pair on top of it.

NOTE [ Composing with other hooks ]

1. Their hooks always run, and get what they would get without gradsafe. Ours make a record besides.
2. Under their hooks PyTorch checks no version, so only a change of value is a fault. If a write that no wrapper saw
   may have gone to a neighbour in the storage, the checksum decides, and without one that is a blind spot.
3. The record keeps alive nothing that their hooks let go of. If they copied the tensor, it holds nothing. If they
   keep it somewhere, perhaps only until it is offloaded, it holds the storage weakly.
4. A checkpoint keeps nothing from its forward, so its records are made during the recomputation.

    with save_on_cpu():
        y = x.exp()    # on a GPU the hook copies y, and a later `y += 1` is harmless. On the CPU it keeps y itself.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from gradsafe_plugins._torch.compilers import in_dynamo
from gradsafe_plugins._torch.entry_points import REBINDING
from gradsafe_plugins._torch.hooks import Pair, Probe, is_checkpoint_code
from gradsafe_plugins._torch.sums import sums_of
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    WeakStorage,
    has_memory,
    identity_of,
    same_values,
    storage_key,
    use_count_of,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.saved.callbacks import Call, Callback, Kind
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.recomputed_values import Forward
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH

_SEARCH_DEPTH = 3


def compose(calls: Calls, theirs: Pair) -> OtherHooks:
    """Return an object whose pair of hooks, `ours`, calls the program's pair and checks what it saves."""
    calls.has_met_hooks = True
    if not (calls.knows_checkpoints and is_checkpoint_code(theirs[0])):
        return _UsersHooks(calls, theirs)
    # The hooks that a checkpoint pushes while it unpacks are those of its recomputation.
    checkpoint, calls.callbacks.thread.unpacking = calls.callbacks.thread.unpacking, None
    return _Checkpoint(calls, theirs) if checkpoint is None else _Recomputation(calls, theirs, checkpoint)


class OtherHooks:
    """This holds a pair of someone else's hooks. If `calls` is None, no checker runs, and there is no pair of ours."""

    def __init__(self, calls: Any, theirs: Pair) -> None:
        self.calls: Calls = calls
        self.theirs = theirs
        self.ours: Pair | None = None if calls is None else (self.pack, self.unpack)

    def close(self) -> None:
        """Finish up, since their hooks have left the stack."""
        self.ours = None  # a cycle would keep a checkpoint's inputs until the next collection

    def pack(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def unpack(self, entry: Any) -> Any:
        if in_dynamo():  # compiled autograd traces this
            return self.theirs[1](entry[0])
        if self.calls.saves.is_probing:
            raise RuntimeError("unpacking for a look would run someone else's hook")
        return self._unpack(*entry)

    def _unpack(self, packed: Any, saved: Any, detail: Any) -> Any:
        return self.theirs[1](packed)


class _UsersHooks(OtherHooks):
    """This stands in for any hooks but a checkpoint's. They may keep the tensor, copy it, or recompute it."""

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) is Probe:
            return tensor.answer((self.pack, self.unpack))
        record = functools.partial(self.calls.pack_hook.pack_in_detail, tensor, sys._getframe().f_back)

        def count_references() -> int:  # a function, since on Python 3.14 the count depends on the calling line
            return sys.getrefcount(tensor) + use_count_of(tensor)

        references = count_references()
        try:
            packed = self.theirs[0](tensor)
        except Exception:
            record(keep=False)  # a recomputation ends by raising at its last save
            raise
        is_kept = count_references() > references
        with our_code():
            can_be_weak = type(tensor) in PLAIN_TYPES and has_memory(tensor) and not tensor.is_conj()
            keep = _holds(packed, storage_key(tensor), _SEARCH_DEPTH) or (is_kept and not can_be_weak)
            saved = record(keep=keep)
            saved.by_value = saved.is_under_users_hooks = True
            if is_kept and not keep:
                view = saved.tensor, tensor.device, tensor.stride(), int(tensor.storage_offset())
                saved.revive, saved.key = functools.partial(WeakStorage(tensor).view, *view), storage_key(tensor)
                self.calls.saves.intact.add(saved.key, saved)
            callback = self.calls.callbacks.add(Kind.UNPACK, saved.known_place or NOWHERE)
            if not keep and self.calls.values.is_on:
                callback.forward = sums_of(tensor)
            return packed, saved, callback

    def _unpack(self, packed: Any, saved: Saved, callback: Callback) -> Any:
        their_pack, their_unpack = self.theirs
        result = self._run_theirs(packed, saved, callback)
        with our_code():
            if callback.forward and isinstance(result, Tensor) and self.calls.callbacks.recomputing:
                self.calls.values.note_repacked(callback.forward, result)
            if _has_kept_old_values(saved, result):
                return result
            if not isinstance(result, Tensor) or storage_key(result) != storage_key(saved.tensor):
                saved.checksum = None  # backward reads other memory
            if saved.damage is not None and saved.damage.write.operation in REBINDING and isinstance(result, Tensor):
                saved.damage.rebound = result  # their hooks may have kept the very tensor whose shape has changed
        values = self.calls.saves.unpack(saved)
        if values is saved.tensor:
            return result
        with torch.no_grad():
            packed = their_pack(values)
        return their_unpack(packed)

    def _run_theirs(self, packed: Any, saved: Saved, callback: Callback) -> Any:
        """Call their unpack hook as a callback. Writes to the saved tensor itself are left to its record, `saved`."""
        calls, unpack = self.calls, self.theirs[1]
        call = calls.begin(callback, sys._getframe(), lambda: (packed, unpack))
        if saved.damage is not None and saved.damage.rebound is not None:
            call.recorded = identity_of(saved.damage.rebound)
        elif saved.damage and saved.damage.copy and saved.original is not None:  # it may have got new data since
            call.recorded = identity_of(saved.original) if isinstance(saved.original, Tensor) else saved.identity
        try:
            result = unpack(packed)
            if (
                calls.callbacks.log.latest > callback.serial
                and calls.callbacks.backwards
                and isinstance(result, Tensor)
            ):
                with our_code():
                    if storage_key(result) != storage_key(saved.tensor):
                        calls.recomputations.note_kept(call, [result])
            return result
        finally:
            calls.end(call)


class _Checkpoint(OtherHooks):
    """This follows one call of a non-reentrant checkpoint, from its forward until it can no longer be recomputed."""

    def __init__(self, calls: Calls, theirs: Pair) -> None:
        super().__init__(calls, theirs)
        self.callback = calls.add(Kind.CHECKPOINT, calls.callbacks.place(SAVE_DEPTH), theirs, theirs[1])
        self.recomputed: dict[int, Saved] = {}  # by position among the saves
        self.call: Call | None = None  # the last recomputation
        if calls.values.is_on:
            self.callback.forward = Forward()
        self.reads_before = 0  # how many reads the backward had when the last unpack began
        self._open = calls.callbacks.thread.checkpoints
        self._open.append(self.callback)
        for callback in self._open if len(self._open) > 1 else ():
            callback.is_nested = True

    def close(self) -> None:
        super().close()
        if self.callback in self._open:
            self._open.remove(self.callback)

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) is Probe:
            return tensor.answer((self.pack, self.unpack))
        pack_hook = self.calls.pack_hook
        first = None if pack_hook.detailed_from else pack_hook.pack_in_detail(tensor, sys._getframe().f_back, False)
        if self.callback.forward is not None:
            with our_code():
                place = first.place if first else self.callback.place
                self.calls.values.note_forward_save(self.callback.forward, tensor, place)
        self.callback.saves = count = self.callback.saves + 1
        return self.theirs[0](tensor), first, count - 1

    def _unpack(self, packed: Any, first: Saved | None, position: int) -> Any:
        thread, backwards = self.calls.callbacks.thread, self.calls.callbacks.backwards
        self.reads_before = len(backwards[-1].reads) if backwards else 0
        outer, thread.unpacking, earlier = thread.unpacking, self, self.call
        self.calls.saves.thread.callbacks += 1  # the recomputation may write to its inputs
        try:
            result = self.theirs[1](packed)
        except Exception as error:
            if self.call is not None and self.call is not earlier:
                with our_code():
                    self.calls.values.note_failure(self.call, error, self.recomputed)
            raise
        finally:
            self.calls.saves.thread.callbacks -= 1
            thread.unpacking = outer
        saved = self.recomputed.pop(position, None)
        if saved is None:
            return result
        saved.serial = self.callback.event  # a recomputation's saves count as made by the forward
        if first is not None:
            saved.known_place = first.place
        if self.call is not None and self.call.compared:
            self.calls.values.note_unpack(self.call, position, saved)
        values = self.calls.saves.unpack(saved)
        return result if values is saved.tensor else values


class _Recomputation(OtherHooks):
    """This follows the forward of a `_Checkpoint` when it is run again."""

    def __init__(self, calls: Calls, theirs: Pair, checkpoint: _Checkpoint) -> None:
        super().__init__(calls, theirs)
        self._recomputed = checkpoint.recomputed
        self._recomputed.clear()
        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_code is not _Checkpoint._unpack.__code__:
            caller = caller.f_back
        backwards = calls.callbacks.backwards
        self._input_reads = backwards[-1].reads[checkpoint.reads_before :] if backwards else []
        self._call = calls.begin(checkpoint.callback, caller, lambda: checkpoint.theirs)
        self._call.builds_graph, checkpoint.call = True, self._call
        calls.values.begin(self._call)

    def close(self) -> None:
        super().close()
        call, self._recomputed = self._call, {}
        del self._call
        self.calls.recomputations.note_copied_inputs(call, self._input_reads)
        self.calls.end(call)

    def pack(self, tensor: Tensor) -> Any:
        if type(tensor) is Probe:
            return tensor.answer((self.pack, self.unpack))
        position = self._call.position
        saved = self._recomputed[position] = self.calls.pack_hook.pack(tensor, 2)
        saved.by_value, self._call.position = True, position + 1
        if tensor.requires_grad:
            saved.identity = 0  # the checkpoint keeps a detached alias, which `.data =` does not reach
        if self._call.compared is not None:
            with our_code():
                self.calls.values.note_save(self._call, position, tensor, saved)
        return self.theirs[0](tensor), None, None


def _has_kept_old_values(saved: Saved, result: Any) -> bool:
    """Return whether their hooks have kept the old values by themselves, as `allow_mutation_on_saved_tensors` does."""
    copy = saved.damage.copy if saved.damage else None
    if copy is None or not isinstance(result, Tensor) or storage_key(result) == storage_key(saved.tensor):
        return False
    return same_values(result, copy.values)


def _holds(packed: Any, key: int, depth: int) -> bool:
    """Return whether `packed` holds this storage. This runs for each save, and cannot afford the general walker."""
    if isinstance(packed, Tensor):
        return storage_key(packed) == key
    if isinstance(packed, (list, tuple)):
        members = packed
    else:
        members = list((packed if isinstance(packed, dict) else getattr(packed, "__dict__", {})).values())
    return depth > 0 and any(_holds(member, key, depth - 1) for member in members[:16])
