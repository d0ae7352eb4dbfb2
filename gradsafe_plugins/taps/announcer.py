"""Tells the ledger and the tripwire of a write that is about to happen, and says who makes it."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.entry_points import EXPOSURE, EntryPoint
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    has_storage_to_itself,
    identity_of,
    storage_key,
    storage_of,
    version_of,
    without_overrides,
    written_parts_of,
)
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.ledger.events import Write
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.places import line_of
from gradsafe_plugins.ledger.records import Saved
from gradsafe_plugins.ledger.saved import EXPOSED
from gradsafe_plugins.ledger.suspects import Suspect, finish_all
from gradsafe_plugins.taps.numpy_writes import NumpyWrites
from gradsafe_plugins.taps.saves import SaveTap
from gradsafe_plugins.taps.slots import own_outputs
from gradsafe_plugins.taps.tripwire import Describe, Tripwire

SHARDED = (
    "sharded weights are freed after forward and gathered again, so a write to them in between is named "
    "only if it is the step of an optimizer under FSDP or DeepSpeed"
)


class _Thread(threading.local):
    step: Write | None = None  # of the optimizer that is updating
    quiet_at = -1  # the count of saves when it began, if no graph was waiting
    guarded: Collection[int] = ()  # storages that the tripwire has looked at for that step
    announced: Mapping[int, Write] = {}  # by storage: what the running compiled region writes there


class Pending(NamedTuple):
    """What remains to be done for a write while it runs, and after."""

    watcher: Callable[[Saved], None] | None  # for an operation that may itself save what it is about to overwrite
    opened: list[Suspect]


class Announcer:
    """What the taps on writes call."""

    def __init__(
        self,
        ledger: Ledger,
        save_tap: SaveTap,
        numpy_writes: NumpyWrites,
        tripwire: Tripwire,
        are_hooks_on: Callable[[], bool],
        on_blind: Callable[[str], None],
    ) -> None:
        self._ledger = ledger
        self._saves = ledger.saves
        self._gradients = ledger.gradients
        self._aliases = ledger.aliases
        self._save_tap = save_tap
        self._numpy_writes = numpy_writes
        self._tripwire = tripwire
        self._are_hooks_on = are_hooks_on
        self._on_blind = on_blind
        self.thread = _Thread()

    def enter_step(self, write: Write | None, quiet: bool, guarded: Iterable[int] = ()) -> None:
        """`quiet`: no graph is waiting, so until the next save the step's writes concern nobody."""
        thread = self.thread
        thread.step, thread.quiet_at = write, self._saves.count if quiet else -1
        if guarded:
            thread.guarded = {*thread.guarded, *guarded}

    def leave_step(self) -> None:
        thread = self.thread
        thread.step, thread.quiet_at, thread.guarded = None, -1, ()

    @property
    def is_quiet(self) -> bool:
        return self.thread.quiet_at == self._saves.count

    def run_announced(self, writes: Sequence[tuple[Tensor, Write]], run: Callable[[], Any]) -> Any:
        """Call `run`, which makes these writes past the taps. Tapped writes to those tensors are blamed alike."""
        thread, before = self.thread, self.thread.announced
        opened: list[Suspect] = []
        try:
            with our_code():
                thread.announced = {storage_key(target): write for target, write in writes}
                for target, write in writes:
                    if write.operation == "data":
                        with without_overrides():
                            opened += self.before_rebind(target, target)  # the new data is not made yet
                    entry = entry_points.announced(write.operation, line_of(write.place))
                    pending = self.announce(entry, (target,), {})
                    opened += pending.opened if pending else ()
            return run()
        finally:
            thread.announced = before
            finish_all(opened)

    def finish(self, pending: Pending) -> None:
        if pending.watcher is not None:
            self._save_tap.unwatch(pending.watcher)
        if pending.opened:
            finish_all(pending.opened)

    def announce(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> Pending | None:
        try:
            is_simple = len(args) == 1 and not kwargs and type(args[0]) is Tensor and not self._tripwire.is_on
            if is_simple and self._is_unrecorded(args[0]):
                return None
            targets = [target for target in entry.targets(args, kwargs) if isinstance(target, Tensor)]
            if not targets or entry_points.is_redispatch():
                return None
            describe = _once_each(functools.partial(self._describe, entry.operation))
            if self._ledger.shards.in_graphs and entry.operation != EXPOSURE:
                self._note_shards(targets, describe)
            opened = []
            if self._tripwire.is_on and entry.operation != EXPOSURE and not self.is_quiet:
                guarded = self.thread.guarded
                unguarded = [item for item in targets if storage_key(item) not in guarded] if guarded else targets
                opened = self._tripwire.before_call(entry, unguarded, describe, args, kwargs)
            if not (self._gradients.tracking or self._aliases.expects_unhooked or self._saves_may_be_hooked()):
                return Pending(None, opened) if opened else None
            versions = {}
            for target in targets:
                if type(target) in PLAIN_TYPES:
                    try:
                        key = identity_of(storage_of(target))
                    except RuntimeError:
                        key = self._announce_parts(target, entry, describe, args)
                else:
                    key = self._announce_parts(target, entry, describe, args)
                if self._ledger.concerns(key):
                    self._before_write(target, key, entry, describe, args)
                if not target.requires_grad:
                    self._announce_without_grad(target, key, entry, args)
                if (len(args) > 1 or kwargs) and torch.is_grad_enabled() and not target.is_inference():
                    versions[key] = version_of(target)
            watcher = functools.partial(self._saved_by_writer, entry, versions) if versions else None
            return Pending(watcher, opened) if watcher or opened else None
        except Exception as error:
            raise_as_ours(error)

    def announce_move(self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A sharded engine writes. It refills what a graph holds from the shards, so only a write to those counts."""
        with our_code():
            targets = [target for target in entry.targets(args, kwargs) if isinstance(target, Tensor)]
            if self._ledger.shards.in_graphs and entry.operation != EXPOSURE:
                self._note_shards(targets, functools.partial(self._describe, entry.operation))
            for target in targets if self._ledger.history.waiting else ():
                self._ledger.history.check_kept(storage_key(target))

    def _note_shards(self, targets: list[Tensor], describe: Describe) -> None:
        if targets and self.thread.step is None:
            serial = self._ledger.shards.note_write(targets, functools.partial(describe, targets[0]))
            if serial:
                self._saves.note_step(serial)

    def _saves_may_be_hooked(self) -> bool:
        return self._ledger.graph_waits() or self._are_hooks_on()

    def _is_unrecorded(self, target: Tensor) -> bool:
        try:
            return target.requires_grad and not self._ledger.concerns(identity_of(storage_of(target)))
        except RuntimeError:
            return False

    def _announce_without_grad(self, target: Tensor, key: int, entry: EntryPoint, args: Sequence[Any]) -> None:
        if self._gradients.tracking:
            self._gradients.on_write(target, key, entry.operation, args)
        if entry.operation == EXPOSURE and self._ledger.wiring.unmoved:
            self._ledger.wiring.note_alias(target)
        if self.thread.step is None and entry.operation != EXPOSURE:
            graph_waits = self._ledger.graph_waits()
            if (graph_waits or self._aliases.expects_unhooked) and not has_storage_to_itself(target):
                self._aliases.note(target, graph_waits)

    def _announce_parts(self, target: Tensor, entry: EntryPoint, describe: Describe, args: Sequence[Any]) -> int:
        """Return the key of `target` itself."""
        for part in written_parts_of(target):
            if self._ledger.concerns(storage_key(part)):
                self._before_write(part, storage_key(part), entry, describe, args)
        return storage_key(target)

    def _before_write(
        self, target: Tensor, key: int, entry: EntryPoint, describe: Describe, args: Sequence[Any]
    ) -> None:
        step = None if self.thread.step is None else self.thread.step.step
        if step is not None and not self._ledger.concerns_inside(step, target, key):
            self._ledger.history.check_kept(key)
            return
        with without_overrides():
            rebases = torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in args)
            write = functools.partial(describe, target)
            victims = self._ledger.before_write(target, key, write, entry.statistics, entry.rebinds, rebases)
        for saved in victims if entry.operation == EXPOSURE else ():
            self._numpy_writes.watch(saved)

    def _describe(self, operation: str, target: Tensor, is_known: bool = True) -> Write:
        """Without `is_known`, `target` is only an alias of the tensor that is written."""
        if operation == EXPOSURE:
            return EXPOSED
        step, key = self.thread.step, storage_key(target)
        if step is not None and step.step is not None and key in step.step.storages:
            return step
        if key in self.thread.announced:
            return self.thread.announced[key]
        with without_overrides():
            base = base_of(target)
            to_activation = is_known and not (target if base is None else base).is_leaf
        return Write(operation, self._ledger.readings.place(), to_activation=to_activation)

    def _saved_by_writer(self, entry: EntryPoint, versions: dict[int, int], saved: Saved) -> None:
        if saved.key not in versions:
            return
        if entry.statistics:
            self._saves.mark_statistics(saved)
        elif saved.version == versions[saved.key]:  # an input, as in `x *= x`; the result is saved after the bump
            self._saves.protect([saved], self._describe(entry.operation, saved.tensor, is_known=False), saved.key)

    def before_alias(self, owner: Tensor) -> None:
        """`owner.data` is being read."""
        self._save_tap.note_side_door()
        if self._gradients.tracking:
            self._gradients.note_alias(owner)
        if self._ledger.wiring.unmoved:
            self._ledger.wiring.note_alias(owner)
        if self._tripwire.is_on:
            self._tripwire.note_alias(owner)

    def before_rebind(self, tensor: Tensor, value: Tensor) -> list[Suspect]:
        """`tensor.data = value` reaches a slot only where autograd kept this very tensor as an input."""
        describe = _once_each(functools.partial(self._describe, "data", is_known=False))
        is_moved = (tensor.device, tensor.dtype) != (value.device, value.dtype)
        if self._ledger.shards.in_graphs and value.numel() and not is_moved:
            self._note_shards([tensor], describe)
        is_guarded = self._tripwire.is_on and value.numel() and tensor.numel()
        opened = self._tripwire.before_rebind(tensor, describe, is_moved) if is_guarded else []
        self._tell_of_rebind(tensor, value, describe)
        return opened

    def _tell_of_rebind(self, tensor: Tensor, value: Tensor, describe: Describe) -> None:
        key, ledger = storage_key(tensor), self._ledger
        if self._gradients.tracking and not tensor.requires_grad:
            self._gradients.on_write(tensor, key, "data", (tensor, value))
        if ledger.graph_waits() or self._aliases.expects_unhooked:
            self._aliases.note(value, ledger.graph_waits())
        if not ledger.concerns(key):
            return
        records = [saved for saved in self._saves.records_in(key) if saved.identity == identity_of(tensor)]
        outputs = own_outputs(tensor, self._saves) if records else []
        records = [saved for saved in records if saved not in outputs and not saved.ignored_by_backward]
        if value.numel():
            ledger.before_rebind(tensor, value, records, functools.partial(describe, tensor))
        elif ledger.forget_storage(key, follow=tensor) and records:  # gathered again before backward, as in ZeRO-3
            self._on_blind(SHARDED)

    def before_resize(self, storage: Any, size: int) -> None:
        if self._tripwire.is_on and 0 in (size, storage.size()):
            self._ledger.suspects.release(identity_of(storage))
        if size == 0 and self._ledger.forget_storage(identity_of(storage)):
            self._on_blind(SHARDED)


def _once_each(describe: Describe) -> Describe:
    """The tripwire and the history must speak of the same write."""
    known: dict[int, Write] = {}
    return lambda target: known.get(id(target)) or known.setdefault(id(target), describe(target))
