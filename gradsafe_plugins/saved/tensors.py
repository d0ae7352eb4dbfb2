"""This module copies a saved tensor just before it is overwritten, and hands that copy to backward.

NOTE [ How an overwritten tensor is repaired ]

1. The pack hook (`pack_hook.py`) hands autograd a `Saved` record, with the tensor and its version. Hooks switch
   PyTorch's version check off, so the unpack hook makes that check.
2. Each in-place operation has a wrapper (`write_wrappers.py`), which runs first. Nearly every write reaches no
   record, and ends in `Writes.fast_path`. Any other goes to `Writes.before_call`, and an optimizer's step goes to
   `Writes.before_step`. Both pass the storage to `SavedTensors.before_write`, which copies each record that lies
   there. An operation that moves the version gets no test of overlap: the slices of one buffer share a version
   counter, so PyTorch refuses them all anyway.
3. A backward that unpacks a copied record (`SavedTensors.unpack`) gets the copy, and that is the finding. A write that
   moves no version counts only if the values differ. A record whose version moved with no copy stops the run.
4. Any code that sees that a copy may not be enough calls `forbid_repairs`. When the engine has returned, `Proof.after`
   turns that into a reason to stop, and `Policy._must_stop` stops the run before any step. If the unpack hook raised
   instead, `Backwards._explain` leads there (all in session/). Otherwise the gradient is exact, and training goes on.

Nothing else is ever done: gradsafe never writes to the program's tensors.

    y = x.exp()           # 1. ExpBackward saves y
    y.add_(1)             # 2. y is copied first
    y.sum().backward()    # 3. ExpBackward reads the copy, and the line above is reported
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, Iterable

from torch import Tensor

from gradsafe_plugins._torch.compilers import in_dynamo
from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins._torch.saved_tensors import DETACHED_ERROR
from gradsafe_plugins._torch.tensors import (
    WeakStorage,
    dereference,
    describe,
    geometry,
    has_memory,
    identity_of,
    may_have_numpy_alias,
    memory_keys,
    overlap,
    same_values,
    storage_key,
    unobserved,
    version_of,
)
from gradsafe_plugins.errors import IN_PLACE_ERROR, raise_as_ours
from gradsafe_plugins.loop.events import UNKNOWN_WRITE, Read, Write, next_serial
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.report.console import debug
from gradsafe_plugins.saved.checksums import Checksums
from gradsafe_plugins.saved.copies import Copies, Copy
from gradsafe_plugins.saved.numpy_writes import NumpyWrites
from gradsafe_plugins.saved.records import LOST_UNSEEN, OWN_WRITE, Damage, LiveRecords, Saved
from gradsafe_plugins.source.places import Line, line_of, where

EXPOSED = Write(EXPOSURE, None, certain=False)
OVERWRITTEN_PREFIX = f"{IN_PLACE_ERROR}: [saved "  # identifies `Overwritten` on torch 1, where it loses its class
_NOT_ASKED = "gradsafe was asked only to warn"
_LOST_SHARED = "a copy of it would share the memory that was overwritten"
_MAYBE_NEIGHBOUR = (
    "code that gradsafe cannot intercept wrote to a tensor saved at {} under your saved-tensor hooks, or only to its "
    "neighbour in the same storage, and its values were not compared"
)
_ALWAYS_RECHECKED = 4  # how many records that earlier writes left unchanged are looked at again
_MAX_OVERLAP_TESTS = 512  # with more records, tests of overlap would make a loop of writes quadratic


class Overwritten(RuntimeError):
    """The unpack hook raises this in place of PyTorch's own error, which hooks switch off."""

    def __init__(self, saved: Saved) -> None:
        super().__init__(
            f"{OVERWRITTEN_PREFIX}{describe(saved.tensor)}] is at version {version_of(saved.tensor)}; "
            f"expected version {saved.version} instead."
        )


def _pytorchs_error(saved: Saved) -> str:
    """Return the text that PyTorch would give, as far as a record knows it."""
    own = dereference(saved.own) if saved.own else None
    maker = f", which is output {own.output_nr} of {own.grad_fn.name()}," if own is not None and own.grad_fn else ""
    # Torch 1 has no name for the types of other devices.
    kind = saved.tensor.type() if saved.tensor.device.type in ("cpu", "cuda") else saved.tensor.dtype
    return (
        f"{IN_PLACE_ERROR}: [{kind} {list(saved.tensor.shape)}]{maker} is at version "
        f"{version_of(saved.tensor)}; expected version {saved.version} instead."
    )


class _Thread(threading.local):
    collecting: tuple[list[Saved], bool, Any] | None = None  # see `collect`
    suspect: tuple[Callable[[], Write], list[Any]] | None = None  # a running Function's write; what to call after it
    callbacks = 0  # how many callbacks this thread is inside


class SavedTensors(LiveRecords):
    """This class copies records before a write, and judges them when they are unpacked."""

    def __init__(self, loop: Loop, copies: Copies, may_repair: Callable[[], bool]) -> None:
        super().__init__()
        self.loop = loop
        self.copies = copies
        self.may_repair = may_repair  # false under `on_violation="warn"`
        self.on_blind = copies.on_blind  # adds a blind spot to the report
        self.checksums = Checksums(self, loop, self.on_blind)
        self.numpy_writes = NumpyWrites()
        self.serial = 0  # the number of the last backward, step or clear
        self.faulty_lines: set[Line | None] = set()  # the lines that overwrote something that a backward needed
        self.thread = _Thread()
        self._exposed_victims: set[Line | None] = set()  # the lines whose saved tensors NumPy has overwritten
        self._numpy_copies: weakref.WeakValueDictionary[object, Copy] = weakref.WeakValueDictionary()
        self._collectors: list[None] = []  # an item for each running `collect`; if empty, `unpack` need not look
        self._last_step = 0  # records older than this serial are reported when unpacked, even if intact

    def new_event(self) -> int:
        self.serial = next_serial()
        return self.serial

    def note_step(self, serial: int) -> None:
        """Note a step or a write to a shard. If it may have hit a graph, let the rules see older records being read."""
        self.serial = next_serial()
        if self.damaged.references or self.loop.shards.is_in_use:
            self._last_step = serial

    def before_write(self, key: int, write: Write, statistics: bool = False, part: Tensor | None = None) -> list[Saved]:
        """Copy the records in this storage, or only those that overlap `part`, and return them.

        Each record is copied once and compared a bounded number of times, so a loop of writes stays linear.
        """
        self.index_new()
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
        reached = dict.fromkeys(records)
        if part is not None and len(records) <= _MAX_OVERLAP_TESTS:
            for saved in records:
                if saved.damage is None and saved.revive is None and not overlap(saved.tensor, part):
                    reached.pop(saved, None)
                    (self.statistics if saved.ignored_by_backward else self.intact).add(key, saved)
        return self.protect(reached, write, key)

    def protect(self, records: Iterable[Saved], write: Write, key: int) -> list[Saved]:
        """Copy each record unless it has a copy, and return those for which `write` would now be blamed."""
        copies: dict[object, Copy | None] = {}
        protected = []
        for saved in records:
            damage = saved.damage
            if saved.redirect is not None or saved.is_used_up or (saved.revive is not None and not _revive(saved)):
                continue
            if damage is None or (damage.is_beside and (saved.by_value or not saved.has_moved)):
                self._set_damage(saved, self._damage_by(write, saved, key, copies))
            elif write.step is not None and damage.write.step is write.step:
                # The same step has copied it already, and comparing values would wait for the device.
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

    def _damage_by(self, write: Write, saved: Saved, key: int, copies: dict[object, Copy | None]) -> Damage:
        """Take the copy. Records that show the same elements share one, through `copies`."""
        if saved.is_gradient:
            return Damage(write, None)
        if saved.has_moved:
            return Damage(UNKNOWN_WRITE, None, LOST_UNSEEN)
        shape = geometry(saved.tensor)
        if shape not in copies:
            copy = copies[shape] = self.copies.take(saved.tensor, line_of(write.place) in self.faulty_lines)
            done = "found no room to copy" if copy is None else "copied to the host" if copy.is_on_host else "copied"
            details = describe(saved.tensor), where(saved.place), where(write.place)
            debug("%s %s, saved at %s: %s is about to overwrite it", done, *details)
        copy = copies[shape]
        if copy is not None and key != saved.key and key in memory_keys(copy.values):
            return Damage(write, None, _LOST_SHARED)
        damage = Damage(write, copy)
        with unobserved():
            damage.may_be_late = may_have_numpy_alias(saved.tensor)
        return damage

    def _set_damage(self, saved: Saved, damage: Damage) -> None:
        if saved.tensor is saved.original:
            with unobserved():
                alias = saved.tensor.detach()  # the leaf may be about to get new data
            saved.version += version_of(alias) - version_of(saved.tensor)  # an alias made inside a kernel starts at 0
            saved.tensor = alias
        saved.set_damage(damage)
        for key in set(memory_keys(saved.tensor)):
            self.damaged.add(key, saved)

    def unpack(self, saved: Saved) -> Tensor:
        """Return the values that forward used. This is the unpack hook."""
        if self._collectors:
            if in_dynamo():  # compiled autograd traces this; the records were checked before the backward
                return saved.tensor
            if collecting := self.thread.collecting:
                collecting[0].append(saved)
                if collecting[1]:
                    return saved.tensor
        if saved.is_simple and version_of(saved.tensor) == saved.version and saved.serial >= self._last_step:
            if saved.checksum is not None and (self.checksums.is_on or self.damaged.references):
                self.checksums.verify(saved, saved.tensor)
            return saved.tensor
        if saved.redirect is not None:
            return saved.redirect()
        if self.thread.collecting and saved.is_kept_by(self.thread.collecting[2]):
            self.loop.running.forbid_repairs(OWN_WRITE)
            return saved.tensor
        if saved.detached and not self.thread.callbacks:
            raise RuntimeError(DETACHED_ERROR)
        try:
            values = self._read(saved)
        except Exception as error:
            raise_as_ours(error)
        if values is None:
            raise Overwritten(saved) if self.may_repair() else RuntimeError(_pytorchs_error(saved))
        return values

    def _read(self, saved: Saved) -> Tensor | None:
        """Report what has happened to the tensor since it was saved. Return None if the backward cannot go on."""
        damage, moved = saved.damage, saved.has_moved
        write = UNKNOWN_WRITE if damage is None else damage.write
        stock_raises = moved and not saved.by_value
        read = Read(saved.place, saved.serial, describe(saved.tensor), key=storage_key(saved.tensor))
        # Outside a backward, as when the program reads `node._saved_*`, nothing could verify a repair, so none is made.
        in_backward = self.loop.running.current() is not None
        if in_backward and self.loop.shards.latest is not None:
            # Only a leaf's identity is safe to use. Any other tensor may be freed, and its address go to a weight.
            identity = identity_of(saved.original) if isinstance(saved.original, Tensor) else 0
            if self.loop.shards.is_stale(saved.tensor, identity, read):
                return saved.tensor  # the run stops once the engine is through, so no rank is left in a collective
        live = saved.tensor if damage is None or damage.rebound is None else damage.rebound.detach()
        if not in_backward or self.loop.is_ignored(write):
            if in_backward:
                self.loop.running.report(read)
            return None if stock_raises else live
        copy = damage.copy if damage else None
        node = self.thread.collecting and self.thread.collecting[2]
        if self._is_known_fault(saved, write) or saved.has_changed(node):
            read.write, read.stock_raises, read.versionless = write, stock_raises, not moved
            read.storage = WeakStorage(saved.tensor) if has_memory(saved.tensor) else None
            if write.operation == EXPOSURE:
                self._exposed_victims.add(line_of(saved.place))
            if copy is None:
                read.stop_reason = damage.stop_reason if damage else LOST_UNSEEN
            else:
                read.copy, read.copied_bytes = id(copy), copy.size
                read.copy_may_be_late = damage is not None and damage.may_be_late
        elif damage is not None and copy is None and not write.certain:  # NumPy may have changed it
            self.loop.running.forbid_repairs(damage.stop_reason, read.key)
        elif saved.may_be_neighbour and not saved.ignored_by_backward and not (saved.checksum and self.checksums.is_on):
            self.loop.running.forbid_repairs(reason := _MAYBE_NEIGHBOUR.format(where(saved.place)))
            self.on_blind(reason)
        self.loop.running.report(read)
        if read.write is not None and not self.may_repair():
            read.stop_reason = read.stop_reason or (_NOT_ASKED if stock_raises else "")
            return None if stock_raises else live
        if copy is None or (read.write is None and not is_capturing()):  # a Function may write to the live tensor
            if not read.stop_reason and (self.checksums.is_on or self.damaged.references):
                self.checksums.verify(saved, live)
            return None if read.stop_reason else live
        values = copy.for_backward(private=self.thread.callbacks > 0 or self.thread.collecting is not None)
        self.checksums.verify(saved, values)
        return values

    def _is_known_fault(self, saved: Saved, write: Write) -> bool:
        """Return whether the write counts without comparing values, which needs a copy and a wait for the device."""
        if saved.damage is None or saved.damage.copy is None:
            return write.operation == EXPOSURE and line_of(saved.place) in self._exposed_victims
        step = write.step
        if step is None or step.has_closure:
            return False
        return line_of(write.place) in self.faulty_lines or (step.is_scaled and not step.optimizer.is_home_made)

    def collect(self, unpack: Callable[[Any], Any], source: Any, probing: bool = False) -> tuple[Any, list[Saved]]:
        """Return `unpack(source)` and the records that it unpacked. With `probing`, they are not judged."""
        thread = self.thread
        before = thread.collecting
        handed: list[Saved] = []
        thread.collecting = handed, probing, source
        self._collectors.append(None)
        try:
            return unpack(source), handed
        except RuntimeError:
            if not probing:
                raise
            return None, handed
        finally:
            thread.collecting = before
            self._collectors.pop()

    def expect_tracing(self) -> None:
        """Prepare the unpack hook for being traced by compiled autograd from now on."""
        self._collectors.append(None)

    @property
    def is_probing(self) -> bool:
        return bool(self._collectors and self.thread.collecting and self.thread.collecting[1])

    def copy_exposed(self, saved: Saved) -> None:
        """Copy a tensor at its save, since NumPy can write it unseen. Saves of the same values share one copy."""
        shape = storage_key(saved.tensor), geometry(saved.tensor)
        copy = self._numpy_copies.get(shape)
        if copy is None or not same_values(copy.values, saved.tensor):
            copy = self.copies.take(saved.tensor)
            debug("copied %s, saved at %s: it shares memory with NumPy", describe(saved.tensor), where(saved.place))
        if copy is not None:
            self._numpy_copies[shape] = copy
        self.index_new()
        self._set_damage(saved, Damage(EXPOSED, copy))
        self.numpy_writes.watch(saved)

    def spare_neighbours(self, victims: list[Saved], targets: list[Tensor]) -> None:
        """Mark as unharmed the records that have no copy and overlap no target, as in a flat buffer of weights."""
        for saved in victims:
            damage = saved.damage
            if damage is not None and damage.copy is None and damage.is_beside is None:
                damage.is_beside = not any(overlap(saved.tensor, target) for target in targets)
                if damage.is_beside:
                    self.intact.add(saved.key, saved)

    def mark_statistics(self, key: int) -> None:
        """Mark the running statistic that a training-mode norm has just saved, which its backward will not read."""
        saved = self.intact.newest(key, bool) if self.may_hold(key) else None
        if saved is not None and (saved.damage is None or saved.damage.write is EXPOSED):
            saved.ignored_by_backward = True
            if saved.damage is not None:
                saved.set_damage(None)
            self.intact.pop_newest(key, 1)
            self.statistics.add(key, saved)

    def forget_storage(self, key: int, follow: Tensor | None = None) -> bool:
        """Forget the records in a storage that sharded training frees and will refill; return whether there were any.

        If the refill goes to the tensor `follow` instead, the records of that tensor read from it.
        """
        self.index_new()
        records = self.intact.pop(key) + self._unblamed.pop(key)
        for saved in records:
            saved.checksum = None
            if saved.damage is not None and not saved.damage.write.certain:
                saved.set_damage(None)
            if follow is not None and saved.is_record_of(follow):
                saved.tensor = follow
        return bool(records)


def _revive(saved: Saved) -> bool:
    """Make a record hold its tensor strongly from now on, and return whether the tensor still exists."""
    assert saved.revive is not None
    tensor, saved.revive = saved.revive(), None
    if tensor is not None:
        saved.tensor, saved.version = tensor, version_of(tensor)
    return tensor is not None
