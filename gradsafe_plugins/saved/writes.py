"""What happens just before a wrapped write or a step: records are copied, and callbacks and rules are told."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import in_backend
from gradsafe_plugins._torch.entry_points import EXPOSURE, POINTER, EntryPoint
from gradsafe_plugins._torch.sharding import is_engines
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
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.kept_tensors import tensors_among
from gradsafe_plugins.saved.numpy_writes import NumpyWrites
from gradsafe_plugins.saved.originals import own_outputs
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.tensors import EXPOSED
from gradsafe_plugins.source.places import here

SHARDED = (
    "sharded weights are freed after forward and gathered again, so a write to them in between is named "
    "only if it is the step of an optimizer under FSDP or DeepSpeed"
)
Finish = Callable[[], object]  # to be called after the write
_COPIES_OF_ONE = 4
_FEW = 64  # records. Comparing the places of more at each write would make a loop of writes quadratic.
_NUMBERS = frozenset({int, float, bool, type(None)})


class _Thread(threading.local):
    step: Write | None = None  # of the optimizer that is updating
    quiet_at = -1  # the count of saves when a step or clip began whose writes concern nobody
    announced: Mapping[int, Write] = {}  # by storage: what the running compiled region writes there


class Writes:
    """What the wrappers of writes call."""

    def __init__(self, loop: Loop, layers: Layers, numpy_writes: NumpyWrites, on_blind: Callable[[str], None]) -> None:
        self.thread = _Thread()
        self._loop = loop
        self._gradients = loop.gradients
        self._shards = loop.shards
        self._saves = layers.saves
        self._pack_hook = layers.pack_hook
        self._callbacks = layers.calls.callbacks
        self._recomputations = layers.calls.recomputations
        self._numpy_writes = numpy_writes
        self._on_blind = on_blind

    def enter_step(self, write: Write | None, quiet: bool) -> None:
        """With `quiet`, this thread's writes concern nobody until the next save."""
        self.thread.step, self.thread.quiet_at = write, self._saves.count if quiet else -1

    def leave_step(self) -> None:
        self.thread.step, self.thread.quiet_at = None, -1

    def graph_waits(self) -> bool:
        return self._saves.any_alive() or bool(self._callbacks.waiting)

    def passes(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Deal with a write to its first argument that reaches no record, as nearly all do. Return False for others."""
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
        if self._saves.may_hold(key):
            return False
        if not target.requires_grad and self._gradients.holds_gradient(key):
            return False
        return not self._callbacks.waiting or self._passes_callbacks(entry.operation, target, key)

    def _passes_callbacks(self, operation: str, target: Tensor, key: int) -> bool:
        if self.thread.step or self.thread.announced or operation == "set_" or is_engines(sys._getframe(2).f_back):
            return False
        with our_code():
            self._log(target, key, lambda: self._describe(operation, target, 1))
        return True

    def announce(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        try:
            targets = [target for target in entry.targets(args, kwargs) if isinstance(target, Tensor)]
            if not targets and entry.is_operator:
                return self._before_custom_operator(args, kwargs)
            if not targets or entry_points.is_redispatch():
                return None
            if entry.operation == EXPOSURE:
                self._before_exposure(targets[0])
                return None
            if self._shards.in_graphs:
                self._note_shards(targets, entry.operation)
            versions = {}
            for target in targets:
                key = self._before_write(target, entry, args)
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

    def announce_kernel(self, entry: EntryPoint, targets: list[Tensor]) -> None:
        """A kernel is about to write to these, and to nothing else in their storages."""
        with our_code(), without_overrides():
            for part in (part for target in targets for part in (*written_parts_of(target), target)):
                self._protect(part, functools.partial(self._describe, entry.operation, part), entry)

    def before_pointer(self, owner: Any) -> None:
        """The address of a tensor or a storage is being taken."""
        try:
            key = storage_key(owner) if isinstance(owner, Tensor) else identity_of(owner)
            if self._saves.may_hold(key) and not in_backend:
                self._saves.checksums.suspect_in([key], lambda: Write(POINTER, self._callbacks.place(MAX_STACK)))
        except Exception as error:
            raise_as_ours(error)

    def _before_custom_operator(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        name = entry_points.custom_name(args[0])
        tensors = tensors_among((*args, *kwargs.values())) if name else ()
        return self._saves.checksums.suspect(tensors, lambda: Write(name, self._callbacks.place(MAX_STACK)))

    def passes_norm(self, args: Sequence[Any], frame: int) -> Finish | None:
        """As `passes`, for a `batch_norm` that the frame with this id calls. Return what must follow it, or None."""
        if len(args) < 6 or args[5] is not True or type(args[3]) is not Tensor or type(args[4]) is not Tensor:
            return None
        if self._callbacks.waiting or self._shards.in_graphs or in_backend or has_torch_function(args):
            return None
        if self._saves.may_hold(storage_key(args[3])) or self._saves.may_hold(storage_key(args[4])):
            return None
        self._pack_hook.norms[frame] = args
        return functools.partial(self._pack_hook.norms.pop, frame)

    def _mark_statistics(self, targets: list[Tensor]) -> None:
        for target in targets if torch.is_grad_enabled() else ():
            self._saves.mark_statistics(storage_key(target))

    def _before_write(self, target: Tensor, entry: EntryPoint, args: Sequence[Any]) -> int:
        """Return the key of the target's own storage."""
        key = storage_key(target)
        if self.graph_waits() and type(target) not in FAKE_TYPES:
            with without_overrides():
                for part in (*written_parts_of(target), target):
                    self._protect(part, functools.partial(self._describe, entry.operation, part), entry)
        if entry.operation == "set_" and self._callbacks.waiting and isinstance(args[-1], Tensor):
            self._log(args[-1], storage_key(args[-1]), functools.partial(self._describe, "data", target), target)
        if self._gradients.tracking and not target.requires_grad:
            self._gradients.on_write(target, key, entry.operation, args)
        return key

    def _protect(self, target: Tensor, describe: Callable[[], Write], entry: EntryPoint) -> None:
        key, step = storage_key(target), self.thread.step
        if self._saves.may_hold(key):
            write = describe()
            describe = lambda: write  # noqa: E731
            victims = self._saves.before_write(key, write, entry.statistics, None if entry.moves_version else target)
            if write.operation not in entry_points.REBINDING and (write.step or len(victims) <= _FEW):
                self._saves.spare_neighbours(victims, [target])
        if self._callbacks.waiting and not (step is not None and step.step and key in step.step.storages):
            self._log(target, key, describe)

    def _log(self, target: Tensor, key: int, describe: Callable[[], Write], owner: Tensor | None = None) -> None:
        """With an `owner`, its `.data` is about to become `target`."""
        callbacks = self._callbacks
        calls = callbacks.running and callbacks.thread.calls
        if calls and calls[-1].checks is not None:
            written = target if owner is None else owner
            calls[-1].written.add(storage_key(written))
            calls[-1].checks.own_inputs.before_write(written, storage_key(written), describe)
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
            if recomputations.is_followed(storage_key(old), write) and copies < _COPIES_OF_ONE and has_memory(old):
                entry.before = recomputations.copy(old, write, alone=owner is not None)
                entry.is_lost, callbacks.log.latest_followed = entry.before is None, entry.serial

    def _before_exposure(self, target: Tensor) -> None:
        """NumPy is about to get the tensor's memory, and can then write it unseen."""
        key = storage_key(target)
        if self._loop.wiring.unmoved:
            self._loop.wiring.note_alias(target)
        if self._gradients.tracking:
            self._gradients.on_write(target, key, EXPOSURE, (target,))
        with without_overrides():
            for saved in self._saves.before_write(key, EXPOSED) if self._saves.may_hold(key) else ():
                self._numpy_writes.watch(saved)
            if self._callbacks.waiting:
                self._log(target, key, lambda: Write(EXPOSURE, self._callbacks.place(MAX_STACK), certain=False))

    def before_step(self, parameters: list[Tensor], write: Write) -> None:
        """The optimizer may write these by any means, wrapped or not."""
        assert write.step is not None
        targets = {storage_key(part): part for item in parameters for part in (item, *parts_of(item))}
        former = self._saves.follow_moved(parameters) - targets.keys()
        write.step.storages.update(targets, former)
        for key in (*targets, *former):
            if self._saves.may_hold(key):
                victims = self._saves.before_write(key, write)
                self._saves.spare_neighbours(victims if key in targets else [], parameters)
        for key, target in targets.items() if self._callbacks.waiting and write.certain else ():
            if has_memory(target):
                self._callbacks.log_write(target, key, write, -1)
                if self._callbacks.recomputing and self._recomputations.is_followed(key, write):
                    self._callbacks.log.latest_followed = self._callbacks.log.latest

    def run_announced(self, writes: Sequence[tuple[Tensor, Write]], run: Callable[[], Any]) -> Any:
        """Call `run`, which makes these writes past the wrappers. Wrapped writes to those tensors are blamed alike."""
        thread, before = self.thread, self.thread.announced
        try:
            with our_code():
                thread.announced = {storage_key(target): write for target, write in writes}
                for target, write in writes:
                    if write.operation == "data":
                        with without_overrides():
                            self.before_rebind(target, target)  # the new data is not made yet
                    self.announce(entry_points.announced(write.operation), (target,), {})
            return run()
        finally:
            thread.announced = before

    def announce_move(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A sharded engine writes. It refills what a graph holds from the shards, so only a write to those counts."""
        if self._shards.in_graphs and entry.operation != EXPOSURE:
            with our_code():
                targets = [target for target in entry.targets(args, kwargs) if isinstance(target, Tensor)]
                self._note_shards(targets, entry.operation)

    def _note_shards(self, targets: list[Tensor], operation: str) -> None:
        if targets and self.thread.step is None:
            serial = self._shards.note_write(targets, functools.partial(self._describe, operation, targets[0]))
            if serial:
                self._saves.note_step(serial)

    def _describe(self, operation: str, target: Tensor, depth: int = MAX_STACK) -> Write:
        step, key = self.thread.step, storage_key(target)
        if step is not None and step.step is not None and key in step.step.storages:
            return step
        if key in self.thread.announced:
            return self.thread.announced[key]
        with without_overrides():
            base = base_of(target)
            to_activation = operation != "data" and not (target if base is None else base).is_leaf
        is_brief = depth < MAX_STACK and not self._pack_hook.is_watching
        place = here(depth, sys._getframe(2)) if is_brief else self._callbacks.place(MAX_STACK)
        return Write(operation, place, to_activation=to_activation)

    def _saved_by_writer(self, entry: EntryPoint, versions: dict[int, int], saved: Saved) -> None:
        """An operation saves its inputs before it writes, as in `x *= x`, and its result after the version moves."""
        key = storage_key(saved.tensor)
        if saved.version == versions.get(key):
            write = self._describe(entry.operation, saved.tensor)
            self._saves.index_new()
            self._saves.protect([saved], write, key)

    def before_rebind(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value` reaches a saved tensor only where autograd kept this very tensor as an input."""
        describe, key = functools.partial(self._describe, "data", tensor), storage_key(tensor)
        is_moved = (tensor.device, tensor.dtype) != (value.device, value.dtype)  # offloaded or cast, not overwritten
        if self._shards.in_graphs and value.numel() and not is_moved:
            self._note_shards([tensor], "data")
        if self._gradients.tracking and not tensor.requires_grad:
            self._gradients.on_write(tensor, key, "data", (tensor, value))
        records = [saved for saved in self._saves.records_in(key) if saved.is_record_of(tensor)]
        outputs = own_outputs(tensor, self._saves) if records else []
        records = [saved for saved in records if saved not in outputs and not saved.ignored_by_backward]
        if not value.numel():  # it will be gathered again before backward, as in ZeRO-3
            if self._saves.forget_storage(key, follow=tensor) and records:
                self._on_blind(SHARDED)
            return
        if records:
            self._saves.before_rebind(records, tensor, describe())
        if self._callbacks.waiting and not is_moved and tensor.numel():
            self._log(value, storage_key(value), describe, owner=tensor)

    def before_resize(self, storage: Any, size: int) -> None:
        if size == 0 and self._saves.forget_storage(identity_of(storage)):
            self._on_blind(SHARDED)

    def after_unwrapped(self, target: Tensor, write: Write) -> None:
        """The target's version has moved during a scripted call."""
        if self._callbacks.waiting:
            self._log(target, storage_key(target), lambda: write)
