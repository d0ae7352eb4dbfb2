"""This module runs just before each write that gradsafe can see. See NOTE [ How an overwritten tensor is repaired ].

The wrappers call `before_call` unless `fast_path` suffices, and session/ calls `before_step`. Both have `tensors.py`
copy what is saved in the target, and log the write for the callbacks that wait (`callbacks.py`).

Only a checksum shows these writes: pointers that a Triton kernel loads, a scripted BatchNorm's statistics, what a
`__torch_dispatch__` writes beyond its operator's targets, and `.data.real = ...`. There is no copy of a view of a
weight's old memory either, after `w.data = ...` or `flatten_parameters`, so a later write to the weight stops the run.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import in_backend, is_traced
from gradsafe_plugins._torch.entry_points import EXPOSURE, POINTER, EntryPoint
from gradsafe_plugins._torch.sharding import is_sharding_code
from gradsafe_plugins._torch.tensors import (
    FAKE_TYPES,
    PLAIN_TYPES,
    base_of,
    has_memory,
    identity_of,
    parts_of,
    storage_address,
    storage_key,
    version_of,
    without_overrides,
    written_parts_of,
)
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.originals import records_as_input
from gradsafe_plugins.saved.records import Saved, tensors_among
from gradsafe_plugins.saved.tensors import EXPOSED
from gradsafe_plugins.source.places import here

SHARDED = (
    "sharded weights are freed after forward and gathered again, so a write to them in between is named "
    "only if it is the step of an optimizer under FSDP or DeepSpeed"
)
Finish = Callable[[], object]  # to be called after the write
_MAX_COPIES = 4  # how many copies of one storage the log may hold for recomputations
_MAX_TESTED = 64  # testing more records for overlap at each write would make a loop of writes quadratic
_NUMBERS = frozenset({int, float, bool, type(None)})


class _Thread(threading.local):
    step: Write | None = None  # the step that is updating weights now
    quiet_at = -1  # writes are skipped while the count of saves equals this; see `enter_step`
    compiled: Mapping[int, Write] = {}  # by storage: what the running compiled graph writes there


class Writes:
    """This class finds the records that a write will reach, has them copied, and logs the write."""

    def __init__(self, calls: Calls) -> None:
        self.thread = _Thread()
        self.saves = calls.saves
        self.loop = calls.loop
        self._gradients = calls.loop.gradients
        self._shards = calls.loop.shards
        self._pack_hook = calls.pack_hook
        self._callbacks = calls.callbacks
        self._recomputations = calls.recomputations

    def enter_step(self, write: Write | None, quiet: bool) -> None:
        """Blame a step's `write` for changes to its weights. With `quiet`, skip this thread's writes until a save."""
        self.thread.step, self.thread.quiet_at = write, self.saves.count if quiet else -1

    def leave_step(self) -> None:
        self.thread.step, self.thread.quiet_at = None, -1

    def graph_waits(self) -> bool:
        """Return whether any graph may still be waiting for its backward, so that a write could harm it."""
        return self.saves.any_alive() or bool(self._callbacks.waiting)

    def fast_path(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Handle a write that reaches no record, as nearly all do, and return True. False calls for `before_call`."""
        target: Any = args[0] if args else None
        if type(target) not in PLAIN_TYPES or self._shards.in_graphs or in_backend:
            return False
        try:
            key = storage_address(target)
            if not (entry.saves_no_input or (len(args) == 2 and not kwargs and type(args[1]) in _NUMBERS)):
                for other in (*args[1:], *kwargs.values()):
                    kind = type(other)
                    if kind not in _NUMBERS and (kind not in PLAIN_TYPES or storage_address(other) == key):
                        return False  # the operation may save what it is about to overwrite
        except RuntimeError:
            return False
        if self.saves.may_hold(key):
            return False
        if not target.requires_grad and self._gradients.holds_gradient(key):
            return False
        if self._callbacks.waiting:
            if self.thread.step or self.thread.compiled or entry.operation == "set_":
                return False
            if is_sharding_code(sys._getframe(1).f_back):
                return False
            with our_code():
                self._log(target, key, functools.partial(self._describe, entry.operation, target, 1))
        return True

    def before_call(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        """Copy what this call is about to overwrite. Return what the wrapper must call after it, if anything."""
        if is_traced():
            return None
        try:
            # FSDP and DeepSpeed refill gathered weights from the shards, so only their writes to the shards count.
            is_refill = is_sharding_code(sys._getframe(1).f_back)  # a hook on a device's thread has no caller
            if is_refill and (not self._shards.in_graphs or entry.operation == EXPOSURE):
                return None
            targets = [target for target in entry.targets(args, kwargs) if isinstance(target, Tensor)]
            if is_refill:
                self._note_shards(targets, entry.operation)
                return None
            if not targets and entry.is_operator:  # a custom operator may write more than its schema says
                name = entry_points.custom_name(args[0])
                tensors = tensors_among((*args, *kwargs.values())) if name else ()
                return self.saves.checksums.suspect(tensors, functools.partial(self._write_here, name))
            if not targets or entry_points.is_redispatch():
                return None
            if entry.operation == EXPOSURE:
                self._before_exposure(targets[0])
                return None
            if self._shards.in_graphs:
                self._note_shards(targets, entry.operation)
            versions = {}
            for target in targets:
                key = storage_key(target)
                if self.graph_waits() and type(target) not in FAKE_TYPES:
                    self.protect(target, entry)
                if entry.operation == "set_" and self._callbacks.waiting and isinstance(args[-1], Tensor):
                    describe = functools.partial(self._describe, "data", target)
                    self._log(args[-1], storage_key(args[-1]), describe, owner=target)
                if self._gradients.tracking and not target.requires_grad:
                    self._gradients.on_write(target, key, entry.operation, args)
                if (len(args) > 1 or kwargs) and torch.is_grad_enabled() and not target.is_inference():
                    versions[key] = version_of(target)
            if entry.statistics:
                return functools.partial(self._mark_statistics, targets)
            if not versions:
                return None
            watcher = functools.partial(self._saved_by_writer, entry, versions)
            self._pack_hook.watch(watcher)
            return functools.partial(self._pack_hook.unwatch, watcher)
        except Exception as error:
            raise_as_ours(error)

    def protect(self, target: Tensor, entry: EntryPoint) -> None:
        """Have the records in each of the target's storages copied, and log the write."""
        with without_overrides():
            for part in (*written_parts_of(target), target):
                key, step, write = storage_key(part), self.thread.step, None
                if self.saves.may_hold(key):
                    write = self._describe(entry.operation, part)
                    within = None if entry.moves_version else part
                    victims = self.saves.before_write(key, write, entry.statistics, within)
                    if write.operation not in entry_points.REBINDING and (write.step or len(victims) <= _MAX_TESTED):
                        self.saves.spare_neighbours(victims, [part])
                if self._callbacks.waiting and not (step is not None and step.step and key in step.step.storages):
                    self._log(part, key, functools.partial(self._describe, write or entry.operation, part))

    def before_step(self, parameters: list[Tensor], write: Write) -> None:
        """Copy what is saved in these weights, which the optimizer may write by any means, wrapped or not."""
        assert write.step is not None
        targets = {storage_key(part): part for item in parameters for part in (item, *parts_of(item))}
        former = self.saves.follow_moved(parameters) - targets.keys()
        write.step.storages.update(targets, former)
        for key in (*targets, *former):
            if self.saves.may_hold(key):
                victims = self.saves.before_write(key, write)
                self.saves.spare_neighbours(victims if key in targets else [], parameters)
        for key, target in targets.items() if self._callbacks.waiting and write.certain else ():
            if has_memory(target):
                self._callbacks.log_write(target, key, write, -1)
                if self._callbacks.recomputing and self._recomputations.is_followed(key, write):
                    self._callbacks.log.latest_followed = self._callbacks.log.latest

    def before_pointer(self, owner: Any) -> None:
        """Sum the records in a tensor or storage whose `data_ptr()` is taken, since that code may write there."""
        try:
            key = storage_key(owner) if isinstance(owner, Tensor) else identity_of(owner)
            if self.saves.may_hold(key) and not in_backend:
                self.saves.checksums.suspect_in([key], functools.partial(self._write_here, POINTER))
        except Exception as error:
            raise_as_ours(error)

    def norm_fast_path(self, args: Sequence[Any], frame: int) -> Finish | None:
        """Try the fast path for a training `batch_norm` in the frame with this id. Return what to call after it."""
        if len(args) < 6 or args[5] is not True or type(args[3]) is not Tensor or type(args[4]) is not Tensor:
            return None
        if self._callbacks.waiting or self._shards.in_graphs or in_backend or has_torch_function(args):
            return None
        if self.saves.may_hold(storage_key(args[3])) or self.saves.may_hold(storage_key(args[4])):
            return None
        self._pack_hook.norms[frame] = args
        return functools.partial(self._pack_hook.norms.pop, frame)

    def _mark_statistics(self, targets: list[Tensor]) -> None:
        for target in targets if torch.is_grad_enabled() else ():
            self.saves.mark_statistics(storage_key(target))

    def _log(self, target: Tensor, key: int, describe: Callable[[], Write], owner: Tensor | None = None) -> None:
        """Log a write for the waiting callbacks. With an `owner`, its `.data` is about to become `target`."""
        callbacks = self._callbacks
        calls = callbacks.running and callbacks.thread.calls
        if calls and calls[-1].checks is not None:
            self._recomputations.before_write(calls[-1], target if owner is None else owner, describe)
        made_by = callbacks.concerns(target, key)
        if made_by is None or key == identity_of(target) or entry_points.is_batch_counter(target):
            return
        write, recomputations = describe(), self._recomputations
        owner = target if write.operation in entry_points.REBINDING else owner
        entry = callbacks.log_write(target, key, write, made_by if owner is None else -1, owner)
        if entry is not None and (callbacks.recomputing or recomputations.suspects):
            old = target if owner is None else owner
            # A loop of writes to one storage would otherwise copy it each time.
            copies = sum(earlier.before is not None for earlier in callbacks.log.since(key, 0))
            if recomputations.is_followed(storage_key(old), write) and copies < _MAX_COPIES and has_memory(old):
                entry.before = recomputations.copy(old, write, alone=owner is not None)
                entry.is_lost, callbacks.log.latest_followed = entry.before is None, entry.serial

    def _before_exposure(self, target: Tensor) -> None:
        """Copy what is saved in a tensor whose memory NumPy is about to get, and could then write unseen."""
        key = storage_key(target)
        if self.loop.wiring.unmoved:
            self.loop.wiring.note_alias(target)
        if self._gradients.tracking:
            self._gradients.on_write(target, key, EXPOSURE, (target,))
        with without_overrides():
            for saved in self.saves.before_write(key, EXPOSED) if self.saves.may_hold(key) else ():
                self.saves.numpy_writes.watch(saved)
            if self._callbacks.waiting:
                self._log(target, key, functools.partial(self._write_here, EXPOSURE, certain=False))

    def run_compiled(self, writes: Sequence[tuple[Tensor, Write]], run: Callable[[], Any]) -> Any:
        """Prepare for these writes, then call `run`, which makes them. Wrapped writes inside get the same blame."""
        thread, before = self.thread, self.thread.compiled
        try:
            with our_code():
                thread.compiled = {storage_key(target): write for target, write in writes}
                for target, write in writes:
                    if write.operation == "data":
                        with without_overrides():
                            self.before_rebind(target, target)  # the new data is not made yet
                    self.before_call(entry_points.known_write(write.operation), (target,), {})
            return run()
        finally:
            thread.compiled = before

    def _note_shards(self, targets: list[Tensor], operation: str) -> None:
        if targets and self.thread.step is None:
            serial = self._shards.note_write(targets, functools.partial(self._describe, operation, targets[0]))
            if serial:
                self.saves.note_step(serial)

    def _write_here(self, operation: str, certain: bool = True) -> Write:
        return Write(operation, self._callbacks.place(MAX_STACK), certain=certain)

    def _describe(self, operation: str | Write, target: Tensor, depth: int = MAX_STACK) -> Write:
        """Make the `Write` to blame for an operation on `target`. If `operation` is already a `Write`, return it."""
        if isinstance(operation, Write):
            return operation
        step, key = self.thread.step, storage_key(target)
        if step is not None and step.step is not None and key in step.step.storages:
            return step
        if key in self.thread.compiled:
            return self.thread.compiled[key]
        with without_overrides():
            base = base_of(target)
            to_activation = operation != "data" and not (target if base is None else base).is_leaf
        is_brief = depth < MAX_STACK and not self._pack_hook.is_watching
        place = here(depth, sys._getframe(2)) if is_brief else self._callbacks.place(MAX_STACK)
        return Write(operation, place, to_activation=to_activation)

    def _saved_by_writer(self, entry: EntryPoint, versions: dict[int, int], saved: Saved) -> None:
        """Copy an input that an operation saves before it writes, as in `x *= x`. Its result has a later version."""
        key = storage_key(saved.tensor)
        if saved.version == versions.get(key):
            write = self._describe(entry.operation, saved.tensor)
            self.saves.index_new()
            self.saves.protect([saved], write, key)

    def before_rebind(self, tensor: Tensor, value: Tensor) -> None:
        """Prepare for `tensor.data = value`, which reaches a save only if this very tensor was saved as an input."""
        describe, key = functools.partial(self._describe, "data", tensor), storage_key(tensor)
        is_moved = (tensor.device, tensor.dtype) != (value.device, value.dtype)  # offloaded or cast, not overwritten
        if self._shards.in_graphs and value.numel() and not is_moved:
            self._note_shards([tensor], "data")
        if self._gradients.tracking and not tensor.requires_grad:
            self._gradients.on_write(tensor, key, "data", (tensor, value))
        records = [saved for saved in records_as_input(tensor, self.saves) if not saved.ignored_by_backward]
        if not value.numel():  # it will be gathered again before backward, as in ZeRO-3
            if self.saves.forget_storage(key, follow=tensor) and records:
                self.saves.on_blind(SHARDED)
            return
        for saved in self.saves.protect(records, describe(), key) if records else ():
            assert saved.damage is not None
            saved.damage.rebound = tensor  # plain PyTorch would read the new data
        if self._callbacks.waiting and not is_moved and tensor.numel():
            self._log(value, storage_key(value), describe, owner=tensor)

    def before_resize(self, storage: Any, size: int) -> None:
        if size == 0 and self.saves.forget_storage(identity_of(storage)):
            self.saves.on_blind(SHARDED)

    def after_unwrapped(self, target: Tensor, write: Write) -> None:
        """Log a write that has moved the target's version during a scripted call."""
        if self._callbacks.waiting:
            self._log(target, storage_key(target), lambda: write)
