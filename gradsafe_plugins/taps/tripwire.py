"""Guards a run without saved-tensor hooks: a write is copied first if an unhooked slot may hold its target."""

from __future__ import annotations

import math
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.dates import now
from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.entry_points import EntryPoint
from gradsafe_plugins._torch.holders import (
    OWN_STORAGE_USES,
    OWN_USES,
    first_holder_test,
    has_accumulator,
    storage_uses_of,
    uses_of,
)
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    WeakStorage,
    base_of,
    has_memory,
    identity_of,
    storage_key,
    storage_of,
    without_overrides,
    written_parts_of,
)
from gradsafe_plugins.ledger.events import Step, Write
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.pieces import index_of, region_of
from gradsafe_plugins.ledger.places import here
from gradsafe_plugins.ledger.suspects import LIFE, WRITTEN_MEANWHILE, Suspect
from gradsafe_plugins.ledger.trust import Habit

Describe = Callable[[Tensor], Write]
Index = Optional[Tuple[Any, ...]]  # picks what is written; None if only shape and version are

_FEW = 2  # a longer list of targets is counted as a whole
_ALONE = OWN_USES, OWN_STORAGE_USES
_ALONE_WITH_BASE = OWN_USES, OWN_STORAGE_USES + 1, OWN_USES + 1
_NO_READERS: frozenset[int] = frozenset()
_MAX_OWNERS = 4096
_SITE_DEPTH = 2
_PLAIN = frozenset(PLAIN_TYPES)
# Of a tensor whose `.data` was read: when, its holders unless it was alone, and what keeps its key from reuse.
_Owner = Tuple[int, object, WeakStorage]


class Tripwire:
    """While every save is hooked it only learns: a write that meets no record shows a harmless count of holders."""

    def __init__(self, ledger: Ledger) -> None:
        self.is_on = False
        self._is_first_holder: Callable[[Tensor], bool]
        self._ledger = ledger
        self._suspects = ledger.suspects
        self._habits = ledger.habits
        self._saves = ledger.saves
        self._waiting_readers, self._running_readers = ledger.history.waiting, ledger.readings.active
        self._sharded = ledger.shards.in_graphs  # a backward gathers from shards that nothing holds
        self._armed_until = -math.inf  # an age of the log
        self._owners: dict[int, _Owner] = {}  # by storage

    @property
    def is_armed(self) -> bool:
        return self._suspects.age <= self._armed_until

    def switch(self, on: bool, hooks_everywhere: bool) -> None:
        """A graph from before the hooks came on may wait for a while yet."""
        if on and not self.is_on:
            self._is_first_holder = first_holder_test()
        self.is_on = on
        if not on:
            self._armed_until = -math.inf
            self._suspects.clear()
        elif not hooks_everywhere:
            if not self.is_armed:
                self._suspects.start()
            self._armed_until = math.inf
        else:
            self._armed_until = min(self._armed_until, self._suspects.age + LIFE)

    def note_alias(self, owner: Tensor) -> None:
        """`owner.data` is being read. The alias does not lead back to its owner, which a slot may hold directly."""
        if type(owner) in _PLAIN:
            try:
                storage = storage_of(owner)
            except RuntimeError:
                return
            key = identity_of(storage)
            counts = uses_of(owner), storage_uses_of(key)
            if len(self._owners) > _MAX_OWNERS:
                self._owners.clear()
            is_free = counts == _ALONE and not self._ledger.history.waiting  # a Function saves without a new node
            known = self._owners.get(key)
            holders = None if is_free else (counts, type(owner) is Parameter and key)
            self._owners[key] = now(), holders, known[2] if known else WeakStorage(owner)

    def is_unheld(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether nothing that a backward reads can hold the first argument. Nearly every write ends here."""
        if self._waiting_readers or self._running_readers or self._sharded or not (self.is_on and args):
            return False
        target = args[0]
        if type(target) not in _PLAIN or ((kwargs or len(args) > 1) and _is_given_twice(target, args, kwargs)):
            return False
        return self._is_first_holder(target) or self._is_alone(target)

    def _is_alone(self, target: Tensor) -> bool:
        """Whether no slot and no record can hold it."""
        if type(target) not in _PLAIN:
            return False
        try:
            storage = storage_of(target)
        except RuntimeError:
            return False
        key = identity_of(storage)
        counts = uses_of(target), storage_uses_of(key)
        if counts == _ALONE:
            return True
        base = base_of(target)
        if base is not None and type(base) in _PLAIN and (*counts, uses_of(base)) == _ALONE_WITH_BASE:
            return True
        owner = self._owners.get(key)
        return owner is not None and owner[:2] == (now(), None)  # it was alone, and nothing has been saved since

    def before_call(
        self, entry: EntryPoint, targets: list[Tensor], describe: Describe, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[Suspect]:
        """Of an operation that writes `targets`. The caller must finish the entries that are returned."""
        saves_itself = len(targets) == 1 and torch.is_grad_enabled() and _is_given_twice(targets[0], args, kwargs)
        if not _PLAIN.issuperset(map(type, targets)):
            targets = [*targets, *(part for item in targets for part in written_parts_of(item))]
        if not saves_itself and len(targets) <= _FEW:
            targets = [item for item in targets if not (self._is_patched(item) or self._is_alone(item))]
        if not targets:
            return []
        if entry.rebinds:
            return [*self.before_rebind(targets[0], describe), *self._before_write(targets, describe, None, False, ())]
        flags = [not item for item in args if type(item) in (bool, float)]  # dropout may be off, or at 0
        switches = entry.line, *flags
        index = index_of(entry.operation, args) if args and args[0] is targets[0] else ()
        return self._before_write(targets, describe, index, saves_itself, switches)

    def _before_write(
        self, targets: list[Tensor], describe: Describe, index: Index, saves_itself: bool, switches: object
    ) -> list[Suspect]:
        habit, keys = self._habit(targets, saves_itself, switches)
        if habit is None:
            return []
        opened: list[Suspect] = []
        with without_overrides():
            if self._needs_no_copy(habit, keys):
                habit.write = habit.write or describe(targets[0])
            else:
                held = [item for item in targets if not item.is_inference()]
                if not saves_itself:
                    held = [item for item in held if not self._is_alone(item) and self._may_be_in_a_slot(item)]
                opened = self._copy(held, habit, describe, index)
            if any(key in self._owners and not item.requires_grad for key, item in zip(keys, targets)):
                self._note_silent_write(is_suspect=not habit.is_harmless)
        return opened

    def _note_silent_write(self, is_suspect: bool) -> None:
        """It moves no version of a tensor that something holds."""
        self._suspects.note_silent_write()
        # A backward that did not expect it has not searched its graph. A recomputation only repeats its forward.
        if is_suspect and self.is_armed and not self._suspects.expects_silent_writes:
            reading = self._ledger.readings.current
            if reading is None or not reading.reader.recomputes:
                self._ledger.running.doubt(WRITTEN_MEANWHILE)

    def before_rebind(self, tensor: Tensor, describe: Describe, is_moved: bool = False) -> list[Suspect]:
        """`tensor` is about to stand for other elements. `is_moved`: to another device or type, so none is copied."""
        with without_overrides():
            if not self.is_armed or uses_of(tensor) == OWN_USES:
                return []
            habit = self._habits.of((_site(), uses_of(tensor), type(tensor) is Parameter and identity_of(tensor)))
            habit.write = habit.write or describe(tensor)
            if habit.is_trusted or is_moved or not _can_be_copied(tensor):
                self._suspects.skip([identity_of(tensor)], habit, self._open_readers())
                self._note_silent_write(is_suspect=False)
            elif uses_of(tensor) > OWN_USES + has_accumulator(tensor):
                self._note_silent_write(is_suspect=True)
                return [self._suspects.add_rebind(tensor, describe(tensor), habit, self._open_readers())]
        return []

    def before_step(self, step: Step, info: OptimizerInfo, write: Write | None = None) -> list[Suspect]:
        """The optimizer may write its parameters by any means. Without a `write`, it is about to."""
        self._suspects.note_step(step.serial)
        parameters = info.parameters()
        keys, counts = info.count_holders(parameters)
        habit = self._habits.of((info.number, write is None or write.certain, counts, self._count_records(keys)))
        if not habit.is_harmless and habit.write is not None and info.may_hide_writes:
            self._note_silent_write(is_suspect=False)
        if habit.write is not None and self._needs_no_copy(habit, keys):
            return []
        write = habit.write = write or Write("step", step.place, step)
        if self._needs_no_copy(habit, keys):
            return []
        with without_overrides():
            held = {id(item) for item in parameters if self._may_be_in_a_slot(item)}
            changing = self._ledger.gradients.note_update(step, info, write.certain) if held else []
            step.storages.update(map(storage_key, changing))
            targets = [item for item in changing if id(item) in held]
            # Parameters that are held but have no gradient may well have one next time.
            return self._copy(targets, habit, lambda _: write, ()) if targets or not held else []

    def _habit(self, targets: list[Tensor], saves_itself: bool, switches: object) -> tuple[Habit | None, list[int]]:
        keys, counts = _count_all(targets)
        if not self.is_armed and (saves_itself or self._is_recorded(keys)):
            return None, keys
        details: object = None
        if len(targets) == 1:
            with without_overrides():
                target, base = targets[0], base_of(targets[0])
                weight = keys[0] if type(target if base is None else base) is Parameter else self._weights_in(keys[0])
                details = weight, base is not None and uses_of(base)
        owners = tuple([owner and owner[1] for owner in map(self._owners.get, keys)]) if self._owners else ()
        circumstances = _site(), details, saves_itself, switches
        return self._habits.of((circumstances, counts, any(owners) and owners, self._count_records(keys))), keys

    def _weights_in(self, key: int) -> object:
        """An alias such as `weight.detach()` does not lead back to the weight, which a slot may hold directly."""
        for info in list(self._ledger.gradients.optimizers.values()):
            if info.census is not None and key in info.census.by_storage:
                return key, uses_of(info.census.by_storage[key])
        return None

    def _needs_no_copy(self, habit: Habit, keys: list[int]) -> bool:
        suspects = self._suspects
        if suspects.age > self._armed_until:
            if not habit.is_trusted and not self._is_recorded(keys):
                habit.acquit()
            return True
        if habit.is_trusted and not (suspects.entries and any(map(suspects.is_suspected, keys))):
            suspects.skip(keys, habit, self._open_readers())
            return True
        return False

    def _copy(self, targets: list[Tensor], habit: Habit, describe: Describe, index: Index) -> list[Suspect]:
        if not targets:
            habit.acquit()
            return []
        opened, inside = [], self._open_readers()
        for target in targets:
            write = habit.write = describe(target)
            if _can_be_copied(target) and not self._ledger.is_ignored(write):
                region = None if index is None else region_of(target, index)
                opened.append(self._suspects.add(target, region, write, habit, inside))
            else:
                self._suspects.skip([storage_key(target)], habit, inside)
        return opened

    def _is_patched(self, target: Tensor) -> bool:
        """Whether its one other holder is a record, as at each return of a known fault."""
        if not self._saves.intact.references or type(target) is not Tensor or uses_of(target) != OWN_USES:
            return False
        key = storage_key(target)
        if key == identity_of(target) or base_of(target) is not None or self._saves.intact.newest(key, bool) is None:
            return False
        storage = storage_of(target)
        return storage_uses_of(identity_of(storage)) == OWN_STORAGE_USES + 1 and key not in self._owners

    def _open_readers(self) -> frozenset[int]:
        history = self._ledger.history
        return history.open_readers() if history.waiting else _NO_READERS

    def _is_recorded(self, keys: list[int]) -> bool:
        return self._saves.any_alive() and any(map(self._saves.holds, keys))

    def _count_records(self, keys: list[int]) -> int:
        return sum(map(self._saves.count_in, keys)) if self._saves.any_alive() else 0

    def _may_be_in_a_slot(self, target: Tensor) -> bool:
        """Whether it has a holder that is neither a record nor the accumulator of its gradient."""
        if target.is_inference():
            return False
        key, base = storage_key(target), base_of(target)
        if key in self._suspects.released:
            return False
        if key in self._suspects.entries or not has_memory(target):
            return True
        storage = storage_of(target)
        records = len({*self._saves.intact.get(key), *self._saves.damaged.get(key)})
        if storage_uses_of(identity_of(storage)) > OWN_STORAGE_USES + (base is not None) + records:
            return True
        if base is not None:
            return uses_of(target) > OWN_USES or uses_of(base) > OWN_USES + 1 + has_accumulator(base)
        return uses_of(target) > OWN_USES and uses_of(target) > OWN_USES + has_accumulator(target)


def _is_given_twice(target: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """As in `x *= x`, which saves what it overwrites."""
    count = 0
    for item in (*args, *kwargs.values()) if kwargs else args:
        count += item is target
    return count > 1


def _site() -> object:
    """Layers in a `Sequential` share their line, and a helper has many callers."""
    frames, module = here(_SITE_DEPTH)
    return tuple([(id(code), line) for code, line in frames]), module and id(module())


def _count_all(tensors: Sequence[Tensor]) -> tuple[list[int], tuple[int, ...]]:
    """The keys of their storages, and the holders of both."""
    try:
        if _PLAIN.issuperset(map(type, tensors)):
            storages = list(map(storage_of, tensors))
            keys = list(map(identity_of, storages))
            return keys, (*map(uses_of, tensors), *map(storage_uses_of, keys))
    except RuntimeError:
        pass
    keys, counts = [], []
    with without_overrides():
        for tensor in tensors:
            storage = storage_of(tensor) if has_memory(tensor) else None
            keys.append(storage_key(tensor))
            counts += [uses_of(tensor), 0 if storage is None else storage_uses_of(identity_of(storage))]
    return keys, tuple(counts)


def _can_be_copied(target: Tensor) -> bool:
    return has_memory(target) and not (target.is_neg() or is_jit_tracing() or is_capturing())
