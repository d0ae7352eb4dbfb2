"""Before a backward, finds the unhooked slots that logged writes have reached, and hooks them to their old values."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from gradsafe_plugins._torch.dates import clock_of, date_of, now, own_clock
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, is_opaque
from gradsafe_plugins._torch.holders import counter_of, holds_parts, keys_in, pin_keys, tensor_in, version_in
from gradsafe_plugins._torch.sharding import local_part
from gradsafe_plugins._torch.slots import Field, unhook
from gradsafe_plugins._torch.tensors import (
    has_memory,
    same_values,
    storage_key,
    unobserved,
    version_of,
    without_overrides,
)
from gradsafe_plugins._torch.wrapped import WRAPPER, node_inside
from gradsafe_plugins.ledger.events import UNKNOWN_WRITE, Read, Write
from gradsafe_plugins.ledger.graph import fields_among, nodes_in
from gradsafe_plugins.ledger.history import Kind, Reader
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.past import Past, Save
from gradsafe_plugins.ledger.places import line_of
from gradsafe_plugins.ledger.records import (
    LOST_DTENSOR,
    LOST_HISTORY,
    LOST_NO_ROOM,
    LOST_PAST_TRIPWIRE,
    LOST_TRUSTED,
    LOST_UNFOLLOWED,
    LOST_WHILE_IDLE,
    Damage,
    Saved,
)
from gradsafe_plugins.ledger.suspects import WRITTEN_MEANWHILE, Skip, Suspect
from gradsafe_plugins.ledger.trust import Habit

_UNDATED = (
    "a tensor was saved on one thread and written on another in a way that moves no version, "
    "and the tripwire cannot tell which came first"
)
_TOO_OLD = "part of the graph is older than the tripwire's log"
_UNCOPIED = "{writer} wrote to a tensor that this graph saved, and there is no copy to tell whether that changed it"
_WRITTEN_BEFORE_REBIND = "it had been written to before, in the data that it no longer stands for"
_OPAQUE = "a later write may have reached a sparse or wrapped tensor, or a C++ node whose saved tensors cannot be seen"


class _Slot(Save):
    """A save, with where it lies."""

    def __init__(self, field: Field, slot: Any, date: int | None, reader: Reader | None) -> None:
        super().__init__(tensor_in(slot), version_in(slot), date, reader.time if reader else 0)
        self.field, self.slot, self.owner = field, slot, reader
        self.identity, self.key = keys_in(slot)
        self.clock = clock_of(field.node)
        self.is_rebased = False


class StaleSlots:
    """`reader_of` gives the reader of a Function's node; `unhooked` runs an action with no hooks on, if it can."""

    def __init__(
        self,
        ledger: Ledger,
        reader_of: Callable[[Node], Reader | None],
        unhooked: Callable[[Callable[[], None]], None],
        on_blind: Callable[[str], None],
    ) -> None:
        self.adopted: dict[Write, Habit] = {}  # in this iteration
        self._ledger = ledger
        self._suspects = ledger.suspects
        self._saves = ledger.saves
        self._reader_of = reader_of
        self._unhooked = unhooked
        self._on_blind = on_blind
        self._age = -1
        self._repaired_at = 0  # a date
        self._was_dated = False
        self._doubt = ""  # of this iteration
        self._keys: set[int] = set()  # of the running backward's unhooked slots
        self._pins: list[object] = []
        self._skips: dict[int, Skip] = {}  # of those, when it began

    def adopt(self, roots: list[Node], for_a_repair: bool = False) -> list[Write]:
        """Return the writes that were found. Once there is a repair, each slot that it cannot answer for is a doubt."""
        nodes, found, loud = nodes_in(roots), [], set()
        # A new call site can split an iteration, so losses from before its last repair still belong to it.
        if self._age != self._suspects.age and not any(map(self._predates_repair, roots)):
            self._doubt, self.adopted, self._repaired_at = "", {}, 0
        self._age = self._suspects.age
        with without_overrides():
            for slot in self._examine(nodes, for_a_repair or bool(self.adopted)):
                write = self._judge(slot)
                found += [write] if write else []
                loud |= {(slot.key, counter_of(slot.tensor))} if slot.has_moved else set()
            # Opening every slot is dear. Only a process group has DTensors, whose memory plain tensors share.
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                found += filter(None, (self._judge_dtensor(field, slot) for field, slot in slots_of(nodes)))
        if (self.adopted or for_a_repair) and self._may_have_reached_opaque(nodes, loud):
            self._doubt = _OPAQUE
        if found:
            self._repaired_at = now()
        if not (self.adopted or for_a_repair):
            self._keys = set()
            return found
        with without_overrides():  # the backward frees them, and a gradient could then pass for one
            self._pins = [pin_keys(slot) for _, slot in slots_of(nodes) if keys_in(slot)[1]]
        if self._doubt:
            self._ledger.running.doubt(self._doubt)
        return found

    def _predates_repair(self, root: Node) -> bool:
        return date_of(root) < self._repaired_at and clock_of(root) == own_clock()

    def vouch_for(self, roots: list[Node]) -> bool:
        """Whether the log tells of every unhooked slot if a write has reached it."""
        self.adopt(roots, for_a_repair=True)
        return self._was_dated

    @property
    def follows_backward(self) -> bool:
        return bool(self._keys or self.adopted)

    def after_backward(self, reads: list[Read], began: int) -> None:
        """`began` is its serial."""
        keys, self._keys, self._pins = self._keys, set(), []
        written = [key for key in keys if any(entry.serial > began for entry in self._suspects.entries.get(key, ()))]
        skipped = [key for key in keys if self._suspects.skips.get(key) is not self._skips.get(key)]
        if written or skipped:
            self._ledger.running.doubt(WRITTEN_MEANWHILE)
        for write in {read.write for read in reads if read.write} & self.adopted.keys():
            self._ledger.habits.distrust(self.adopted[write])

    def release(self) -> None:
        self.adopted, self._keys, self._skips, self._pins = {}, set(), {}, []

    def blame(self, node: Node, slot: Any) -> tuple[Write, str]:
        """For a slot that PyTorch would refuse: the write that the log knows of, and why it was not repaired."""
        date, clock = date_of(node), clock_of(node)
        for key in keys_in(slot):
            skip = self._suspects.skips.get(key)
            if skip is not None and skip.habit.write is not None and skip.date > date and skip.clock == clock:
                return skip.habit.write, LOST_TRUSTED if skip.habit.is_trusted else LOST_WHILE_IDLE
            for entry in self._suspects.entries.get(key, ()):
                is_loud = any(after > before for before, after in entry.versions.values())
                if is_loud and entry.date > date and entry.clock == clock:
                    return entry.write, LOST_UNFOLLOWED
        return UNKNOWN_WRITE, LOST_PAST_TRIPWIRE

    def _examine(self, nodes: list[Node], thorough: bool) -> list[_Slot]:
        """The slots whose storage or tensor the log knows, each with its past."""
        entries, skips = self._suspects.entries, self._suspects.skips
        unhooked = [(field, slot, keys) for field, slot in slots_of(nodes) for keys in [keys_in(slot)] if keys[1]]
        self._keys = {key for _, _, keys in unhooked for key in keys}
        self._skips = {key: skips[key] for key in self._keys & skips.keys()}
        if self._keys.isdisjoint(entries) and not thorough:
            return []
        saving = {field.node for field, _, _ in unhooked}
        self._was_dated = {*map(clock_of, saving)} <= {own_clock()}
        if any(date_of(node) < self._suspects.complete_since and clock_of(node) == own_clock() for node in saving):
            self._doubt = _TOO_OLD
        clocks = functools.lru_cache(maxsize=None)(lambda key: {entry.clock for entry in entries.get(key, ())})
        known = (found for found in unhooked if any(key in entries or key in skips for key in found[2]))
        slots = [self._slot(field, slot, clocks) for field, slot, _ in known]
        by_storage: dict[int, list[_Slot]] = {}
        for slot in slots:
            if not self._follow_rebind(slot) and slot.key in entries and has_memory(slot.tensor):
                by_storage.setdefault(slot.key, []).append(slot)
        for key, group in by_storage.items():
            past = Past(entries.get(key, []), self._ledger.copies)
            for slot in group:
                past.place(slot)
                slot.is_rebased = slot.first is not None and past.is_recorded_from[slot.first]
            placed: list[Save] = [slot for slot in group if slot.first is not None]
            if placed:
                past.restore(placed)
            for slot in group:
                if slot.first is not None and not slot.has_moved and not slot.field.holds_unread_statistics:
                    for entry in past.reaching(slot):
                        entry.habit.keep_copying()  # a clamp that changes nothing today may tomorrow
        return slots

    def _may_have_reached_opaque(self, nodes: list[Node], loud: set[tuple[int, int]]) -> bool:
        """`loud` are the storages and counters of the writes that PyTorch would notice there too."""
        with without_overrides():
            in_parts = [field.node for field, slot in slots_of(nodes) if holds_parts(slot)]
        hidden = [*filter(is_opaque, nodes), *in_parts]
        if not hidden:
            return False
        oldest, clocks = min(map(date_of, hidden)), {*map(clock_of, hidden)}
        entries = [entry for entries in list(self._suspects.entries.values()) for entry in entries]
        writes: list[Suspect | Skip] = [
            skip for skip in list(self._suspects.skips.values()) if not skip.habit.is_harmless
        ]
        writes += [entry for entry in entries if not any((entry.key, counter) in loud for counter in entry.versions)]
        return any(write.date > oldest or clocks != {write.clock} for write in writes)

    def _slot(self, field: Field, slot: Any, clocks: Callable[[int], set[int]]) -> _Slot:
        """A Function is older than the writes in its own forward, and only its reader tells which those are."""
        node = field.node
        reader = self._reader_of(node) if isinstance(node, FUNCTION_NODE) else None
        is_dated = reader is not None or not isinstance(node, FUNCTION_NODE)
        is_dated &= all(clocks(key) <= {clock_of(node)} for key in keys_in(slot))
        return _Slot(field, slot, date_of(node) if is_dated else None, reader)

    def _follow_rebind(self, slot: _Slot) -> bool:
        """Return whether its tensor has come to stand for other elements since it was saved."""
        mark = counter_of(slot.tensor)
        for entry in self._suspects.entries.get(slot.identity, ()):
            before, after = entry.versions.get(mark, (-1, -1))
            is_later = after > before >= slot.version or (before >= slot.version and self._is_later(entry, slot))
            if not is_later:
                continue
            slot.culprit, slot.copy, slot.is_rebased = entry, entry.pieces[0].copy, entry.is_recorded or slot.has_moved
            if before != slot.version or self._may_be_later(entry.earlier, slot):
                slot.copy, slot.loss = None, _WRITTEN_BEFORE_REBIND
            elif slot.copy is None:
                slot.loss = LOST_NO_ROOM
            slot.has_changed = slot.copy is None or not same_values(slot.copy.values, slot.tensor)
            return True
        return False

    def _is_later(self, item: Suspect | Skip | None, slot: _Slot) -> bool:
        if item is None or slot.date is None or item.clock != slot.clock:
            return False
        return item.date > slot.date and slot.reader not in item.inside

    def _may_be_later(self, skip: Skip | None, slot: _Slot) -> bool:
        """Where dates do not compare, only a harmless write is known not to have met the slot."""
        is_undated = skip is not None and (slot.date is None or skip.clock != slot.clock) and not skip.habit.is_harmless
        return is_undated or self._is_later(skip, slot)

    def _is_explained(self, entry: Suspect, slot: _Slot) -> bool:
        """Whether the slot's version tells on which side of the save the write lies."""
        before, after = entry.versions.get(counter_of(slot.tensor), (0, 0))
        return after > before

    def _judge(self, slot: _Slot) -> Write | None:
        """Hook the slot if it is stale, and return the write to blame."""
        if slot.field.holds_unread_statistics and not slot.has_moved:
            return None
        uncopied = self._uncopied_write(slot)
        culprit = slot.culprit
        if culprit is None or not (slot.has_changed or slot.has_moved) or self._ledger.is_ignored(culprit.write):
            if not slot.has_moved and (uncopied or slot.loss):
                self._doubt = uncopied or slot.loss
            return None
        if slot.has_moved and not culprit.is_rebind and slot.first_loud is None:
            return None  # the write that moved it was not seen, and PyTorch will refuse it
        if slot.has_moved and _is_refused_view(slot.tensor):
            return None
        loses_history = slot.is_rebased and slot.tensor.requires_grad
        if loses_history and not self._give_other_history(slot):
            return None
        recomputes = slot.owner is not None and slot.owner.recomputes and slot.owner.kind is not Kind.CHECKPOINT
        loss = slot.loss or uncopied or (LOST_HISTORY if loses_history and recomputes else "")
        date = slot.date
        saved = self._saves.record(
            slot.tensor, serial=culprit.serial if date is None else self._suspects.step_before(date)
        )
        damage = Damage(culprit.write, None if loss else slot.copy, loss)
        damage.rebound = None if slot.has_moved else slot.tensor  # a hook may yet give it its old data back
        self._saves.adopt(saved, slot.version, damage)
        if loses_history:
            saved.lose_history()
        if not self._hook(slot, saved):
            # It was saved as a leaf, as the view of a frozen weight is, and has since come to have a history.
            self._unhooked(functools.partial(unhook, slot.slot, slot.tensor.detach()))
            saved.lose_history()
            if not self._hook(slot, saved):
                self._doubt = LOST_HISTORY
                return None
        self.adopted[culprit.write] = culprit.habit
        self._suspects.note_needed(culprit)
        return culprit.write

    def _judge_dtensor(self, field: Field, raw_slot: Any) -> Write | None:
        """A write to its local part moves no version of its own. The backward stops if it reads such a slot."""
        tensor = tensor_in(raw_slot) if keys_in(raw_slot)[1] else None
        if tensor is None or local_part(tensor) is tensor:
            return None
        if isinstance(field.node, FUNCTION_NODE) or field.holds_unread_statistics:
            return None
        slot = _Slot(field, raw_slot, date_of(field.node), None)
        culprit = None if slot.has_moved else self._first_to_change(local_part(tensor), date_of(field.node), slot.clock)
        if culprit is None or self._ledger.is_ignored(culprit.write):
            return None
        saved = self._saves.record(tensor, serial=culprit.serial)
        self._saves.adopt(saved, slot.version, Damage(culprit.write, None, LOST_DTENSOR))
        if not self._hook(slot, saved):
            return None
        self.adopted[culprit.write] = culprit.habit
        return culprit.write

    def _first_to_change(self, part: Tensor, date: int, clock: int) -> Suspect | None:
        """Of the logged writes since `date`."""
        entries = self._suspects.entries.get(storage_key(part), ())
        later = [entry for entry in entries if entry.date > date and entry.clock == clock]
        if not (later and has_memory(part)):
            return None
        counter = counter_of(part)
        version = next((entry.versions[counter][0] for entry in later if counter in entry.versions), version_of(part))
        save = Save(part, version, date, first=0)
        Past(later, self._ledger.copies).restore([save])
        return save.culprit if save.has_changed else None

    def _hook(self, slot: _Slot, saved: Saved) -> bool:
        with self._saves.collecting(probing=True), contextlib.suppress(RuntimeError):
            slot.slot.register_hooks(lambda _: saved, self._saves.unpack)
            return True
        return False

    def _uncopied_write(self, slot: _Slot) -> str:
        """Why the slot may have been changed in a way that the log cannot undo; empty if it has not."""
        for key in (slot.key, slot.identity):
            skip = self._suspects.skips.get(key)
            write = skip and skip.habit.write
            if skip is None or write is None or self._ledger.is_ignored(write):
                continue
            hides = write.step is None or write.step.optimizer.may_hide_writes or write.step.optimizer.is_home_made
            if hides and self._may_be_later(skip, slot):
                line = line_of(write.place)
                return _UNCOPIED.format(writer=f"{line[0]}:{line[1]}" if line else "another line")
        if slot.date is None:
            entries = self._suspects.entries.get(slot.key, [])[: slot.first]
            rebinds = self._suspects.entries.get(slot.identity, [])
            if not all(self._is_explained(entry, slot) for entry in (*entries, *rebinds)):
                self._on_blind(_UNDATED)
                return _UNDATED
        return ""

    def _give_other_history(self, slot: _Slot) -> bool:
        """Hooking a slot notes where its tensor stands in the graph now, which may be behind the slot's own node."""
        with unobserved(), torch.enable_grad():
            stand_in: Tensor = slot.tensor.detach().requires_grad_().view_as(slot.tensor)
        self._unhooked(functools.partial(unhook, slot.slot, stand_in))
        return keys_in(slot.slot)[0] != slot.identity


def _is_refused_view(tensor: Tensor) -> bool:
    """Once its base is written, torch refuses any look at the history of a view from `split`, and so the backward."""
    try:
        tensor.grad_fn  # noqa: B018
    except RuntimeError:
        return True
    return False


def slots_of(nodes: list[Node]) -> Iterator[tuple[Field, Any]]:
    inner = [node_inside(node) for node in nodes if type(node).__name__ == WRAPPER]
    return ((field, slot) for field in fields_among([*nodes, *filter(None, inner)]) for slot in field.slots)
