"""This module finds a recomputation that uses overwritten values: rule 2 of NOTE [ Python code in a backward ].

A recomputation uses a tensor if it saves it, or if it is a weight behind one that it saves. While a line's writes are
compared (rule 2), torch 2 also shows the tensors that are read but not saved, such as a mask that is added.

1. A step changes the values, so it is a finding at once.
2. Any other write may leave them as they were, as a repeated `clamp_` or a refilled mask does. So the first few times
   that a line overwrites what a waiting checkpoint holds, the storage is copied, and the recomputation compares it.
   Later that line costs nothing, and a use of what it wrote is a blind spot, and forbids repairs.
3. Rule 2 also covers a write that a non-reentrant checkpoint's own forward made after it had saved the tensor.
4. A recomputation that repeats a write of its forward did not start from the values that the forward started from.
   That forbids repairs. A norm in training is exempt, since it computes nothing from the statistics that it updates.
5. A reentrant checkpoint saves its input only after its forward, so no record shows a write that this forward made to
   it. If the same line changes the values once more in the recomputation, that is a finding.

The pack hook shows this module what a recomputation saves, and `writes.py` asks it which writes need a copy.

Without checksums, these are missed: the first write of a line whose earlier writes reached no checkpoint, a nested
checkpoint's write to its input through a list or a closure, and an early step on a weight that only a worker thread or
autocast's cache reads. On torch 1 or after compiling, so is a write to a tensor that is read but not saved.
"""

from __future__ import annotations

import itertools
from types import FunctionType
from typing import Any, Callable, Iterable

from torch import Tensor

from gradsafe_plugins._torch.compilers import has_compiled_code
from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import Node, sequence_number
from gradsafe_plugins._torch.entry_points import BROADCAST
from gradsafe_plugins._torch.modules import own_parameters
from gradsafe_plugins._torch.tensors import (
    DATA,
    base_of,
    close_values,
    describe,
    identity_of,
    is_ordinary,
    memory_keys,
    overlap,
    span_of,
    storage_key,
    unobserved,
    version_of,
    whole_storage,
    without_overrides,
)
from gradsafe_plugins._torch.uses import CAN_SEE_USES, Uses
from gradsafe_plugins.loop.events import Read, Write
from gradsafe_plugins.loop.graph import leaves_behind
from gradsafe_plugins.report.console import debug
from gradsafe_plugins.saved.callbacks import Call, Callbacks, Entry, Kind
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.source.places import SAVE_DEPTH, Line, Place, line_of, module_of, where
from gradsafe_plugins.source.reach import storages_held

_RECOMPUTED = "recomputes part of the graph from it, and cannot be given its old values"
KEPT = "reads it in another way than as a saved tensor, and cannot be given its old values"
_WRITES_AGAIN = "writes to it again during backward, so no copy holds what forward used"
_MAY_DIFFER = "recomputes part of the graph from a tensor that {writer} overwrote"
_NOT_COMPARED = "a checkpoint recomputed from a tensor that {writer} had written since; the values were not compared"
_COMPARISONS = 4  # how many backwards the writes of each line are compared for


class _Checks:
    """This holds what is followed during one recomputation."""

    def __init__(self) -> None:
        self.inputs: list[tuple[Tensor, int]] = []  # a Function's `ctx.saved_tensors`, with their versions
        self.uses: Uses | None = None
        self.reported: set[int] = set()  # the keys of the storages that need no further report
        self.nodes_seen: set[Node] = set()
        self.first_node = sequence_number()  # a device's thread counts apart, so older nodes may have higher numbers
        # The rest is for rule 5. Inputs that need no gradient are left out, since they may be counters or caches.
        self.trainable: dict[int, list[Tensor]] = {}  # the inputs, by storage
        self.repeats: dict[int, tuple[Tensor, Write, Copy] | None] = {}  # by an input's identity: its first write
        self.inputs_matter = False  # stays false if only constants are saved, so that any input gives one gradient
        self.has_harmless_repeat = False
        self.changed: list[tuple[Tensor, Write]] = []


class Recomputations:
    """This class judges what each running callback uses."""

    def __init__(self, callbacks: Callbacks) -> None:
        self.suspects: dict[Line | None, bool] = {}  # lines whose targets were used; True if last compared
        self._callbacks = callbacks
        self._log = callbacks.log
        self._copies = callbacks.saves.copies
        self._loop = callbacks.loop
        # By writing line: before how many different backwards it has written, and the number of the last of them.
        self._turns: dict[Line | None, tuple[int, int]] = {}
        self._seen_lines: set[Line | None] = set()  # the lines that have written to what a checkpoint held
        # The cache of `_is_held`: the count of backwards, the last serial searched, and the storages found.
        self._held: tuple[int, int, set[int] | None] = -1, 0, None

    def is_followed(self, key: int, write: Write) -> bool:
        """Return whether to compare this write's values in a recomputation (rule 2), and count it against its line."""
        line, now = line_of(write.place), self._loop.gradients.backwards
        count, last = self._turns.get(line, (0, -1))
        count += now != last
        self._turns[line] = count, now
        if count > _COMPARISONS or write.operation == BROADCAST:
            return False
        if line in self.suspects:
            return True
        return not (self._callbacks.backwards or write.statistics) and self._is_held(key, now)

    def _is_held(self, key: int, now: int) -> bool:
        """Return whether a waiting checkpoint holds this storage. Each is searched once between two backwards."""
        since, searched, held = self._held if self._held[0] == now else (now, 0, set())
        recomputing, running = self._callbacks.recomputing, self._callbacks.forwards_running()
        for serial in _newer_than(searched, recomputing):
            owner = recomputing.get(serial, lambda: None)()
            is_function = type(owner) is FunctionType
            if held is None or (serial in running and not is_function):  # a `ctx` is not filled yet
                break
            found = storages_held([owner if is_function else getattr(owner, "__dict__", None)])
            held.update(found or ())
            searched, held = serial, None if found is None else held
        self._held = since, searched, held
        return held is None or key in held

    def copy(self, target: Tensor, write: Write, alone: bool) -> Copy | None:
        """Copy the target's whole storage, or with `alone` only the target."""
        debug("copied %s: a checkpoint holds it, and %s is about to overwrite it", describe(target), where(write.place))
        with unobserved():
            return self._copies.take(target if alone else whole_storage(target))

    def blind_spots(self) -> list[str]:
        lines = [line for line, was_compared in self.suspects.items() if line and not was_compared]
        return [_NOT_COMPARED.format(writer=f"{file}:{line}") for file, line in lines]

    def before_write(self, call: Call, target: Tensor, describe_write: Callable[[], Write]) -> None:
        """Copy an input that a recomputation is about to overwrite from a line that its forward also ran (rule 5)."""
        checks, key = _checks_of(call), storage_key(target)
        call.written.add(key)
        inputs = checks.trainable.get(key, [])
        if inputs and describe_write().operation == "data":  # `.data =` reaches only the detached input
            inputs = [target] if target.requires_grad and target.is_leaf else []
        for tensor in inputs:
            if identity_of(tensor) not in checks.repeats and not is_capturing():
                write = describe_write()
                before = self._copies.take(tensor) if write.certain and self._is_repeated(call, write) else None
                checks.repeats[identity_of(tensor)] = None if before is None else (tensor, write, before)

    def _is_repeated(self, call: Call, write: Write) -> bool:
        """Return whether this line wrote in the forward too, to any storage: `.data =` gives an input a new one.

        A line that only the recomputation runs may be refilling an offloaded input.
        """
        own = (self._callbacks.writes_for(call.callback, key, call.began)[0] for key in list(self._log.entries))
        return any(line_of(entry.write.place) == line_of(write.place) for entries in own for entry in entries)

    def begin(self, call: Call) -> None:
        """Start following a callback that is known to recompute."""

        def on_use(tensor: Tensor) -> None:
            for outer in self._callbacks.thread.calls:
                self._note_use(outer, tensor, storage_key(tensor), lambda: self._callbacks.place(SAVE_DEPTH))

        checks = _checks_of(call)
        for key in call.held:  # a line may have used up its `_COMPARISONS` on tensors that no checkpoint held
            lines = {line_of(entry.write.place) for entry in self._log.since(key, call.callback.serial)}
            for line in lines - self._seen_lines:
                self._seen_lines.add(line)
                if self._turns.get(line, (0, 0))[0] > _COMPARISONS:
                    del self._turns[line]
        # Under a mode, compiled code would be compiled anew, and then save other tensors than its forward did.
        if CAN_SEE_USES and self._log.latest_followed > call.callback.serial and not has_compiled_code():
            checks.uses = Uses(self._log.entries.__contains__, on_use).__enter__()

    def follow_reads(self, call: Call) -> None:
        """Report any stepped weight that a Function's backward reads through a module on its `ctx`."""

        def on_use(tensor: Tensor) -> None:
            if storage_key(tensor) not in _checks_of(call).reported:
                self.note_kept(call, [tensor])

        if CAN_SEE_USES and not has_compiled_code():
            _checks_of(call).uses = Uses(self._log.entries.__contains__, on_use, any_read=True).__enter__()

    def note_unpacked(self, call: Call, tensors: Iterable[Tensor | None]) -> None:
        """Note a Function's saved tensors. Its forward ran before their save, so a recomputation repeats any write."""
        checks = _checks_of(call)
        with without_overrides():
            for tensor in (item for item in tensors if item is not None):
                if not call.callback.recomputes:  # the unpack hook has already checked it
                    checks.reported.add(storage_key(tensor))
                    continue
                checks.inputs.append((tensor, version_of(tensor)))
                if not call.builds_graph and tensor.requires_grad and is_ordinary(tensor):
                    checks.trainable.setdefault(storage_key(tensor), []).append(tensor)

    def note_nested_backward(self, call: Call) -> None:
        """Compare the inputs before the recomputed graph's backward, whose hooks may update one on purpose."""
        call.builds_graph, checks = True, call.checks
        if checks is not None:
            repeats = [repeat for repeat in checks.repeats.values() if repeat]
            may_matter = checks.inputs_matter or self._callbacks.newest > call.began
            checks.has_harmless_repeat = bool(repeats) and not may_matter
            if may_matter:
                checks.changed = [(tensor, write) for tensor, write, before in repeats if _differs(tensor, before)]

    def needs_saves(self) -> bool:
        """Return whether anything has been written that a running callback could save."""
        for call in self._callbacks.running[:]:
            if self._log.latest > call.callback.serial or self._loop.shards.latest is not None:
                return True
        return False

    def note_save(self, call: Call, tensor: Tensor, find_place: Callable[[], Place]) -> None:
        """Judge a tensor that a callback saves, and so is recomputing from."""
        call.builds_graph = True
        checks, calls, shards = _checks_of(call), self._callbacks.thread.calls, self._loop.shards
        used, callback = [tensor], calls[0].callback
        with without_overrides():
            if checks.trainable and not checks.inputs_matter:
                checks.inputs_matter = tensor.requires_grad or storage_key(tensor) in checks.trainable
            may_recompute = call.callback.recomputes or call.callback.kind is Kind.UNPACK
            has_stale_shards = shards.has_changed_since(callback.event) and may_recompute
            if self._log.latest_to_weight > callback.serial or has_stale_shards:
                # A bias, and under autocast a weight, is read but not saved. A frozen one is in no graph either.
                used += leaves_behind(tensor, range(checks.first_node, sequence_number()), checks.nodes_seen)
                module = module_of(find_place())
                if module is not None and type(module).__module__.startswith("torch."):
                    used += [item for item in own_parameters(module) if not item.requires_grad]
            for item in used:
                if has_stale_shards:
                    shards.note_use(item, find_place(), call.callback.event)
                gradient = self._loop.gradients.of(item)  # not by storage, since cuDNN moves an RNN's weights
                for info, serial in gradient.updated.items() if gradient else ():
                    if serial > callback.serial and storage_key(item) not in self._log.entries and info.last_step:
                        step = Write("step", info.last_step.place, info.last_step)
                        if not self._loop.is_ignored(step):
                            self._report(calls[0], storage_key(item), step, describe(item), find_place(), _RECOMPUTED)
                for key in memory_keys(item):
                    for outer in calls if key in self._log.entries else ():
                        self._note_use(outer, item, key, find_place)

    def note_kept(self, call: Call, tensors: Iterable[Tensor]) -> None:
        """Report the stepped weights among the tensors that a forward left on `ctx`, or that a pack hook kept."""
        callback = call.callback
        for tensor in tensors:
            if self._loop.shards.has_changed_since(callback.event) and callback.kind is Kind.FUNCTION:
                self._loop.shards.note_use(tensor, callback.place, callback.event)
            key = storage_key(tensor)
            for entry in self._callbacks.writes_for(callback, key, call.began)[1]:
                if _was_stepped(tensor, entry.write):
                    self._report(call, key, entry.write, describe(tensor), callback.place, KEPT)

    def _note_use(self, call: Call, tensor: Tensor, key: int, find_place: Callable[[], Place]) -> None:
        """Report a tensor that a recomputation uses if it has changed since the forward; if unsure, forbid repairs."""
        if key in _checks_of(call).reported:
            return
        own, others = self._callbacks.writes_for(call.callback, key, call.began)
        base = base_of(tensor)
        identities = (0, identity_of(tensor), 0 if base is None else identity_of(base))
        others = [self._log.first_rebind(it, call.callback.serial) for it in others if it.rebound in identities]
        stepped = next((entry for entry in others if _was_stepped(tensor, entry.write)), None)
        others = [entry for entry in others if entry.write.step is None]
        # Its own forward may have written the tensor after it had saved it.
        late = [it for it in own if it.inside[-1] == call.callback.serial and it.saves_before > call.position][:1]
        others[:0] = [it for it in late if not it.write.statistics]  # quantization folds statistics into weights
        call.callback.may_differ |= any(it.write.statistics for it in late)
        is_refilled = any(key in running.written for running in self._callbacks.thread.calls)
        culprit = stepped or (others and not is_refilled and self._first_change(tensor, others))
        if culprit:
            self._report(call, key, culprit.write, describe(tensor), find_place(), _RECOMPUTED)
        elif ((others or late) and not is_refilled) or any(not entry.write.statistics for entry in (*own, *others)):
            call.suspect = call.suspect or (*others, *own)[0].write
            writer = where((*others, *own)[0].write.place)
            self._loop.running.forbid_repairs(f"{call.callback} {_MAY_DIFFER.format(writer=writer)}")

    def _first_change(self, tensor: Tensor, entries: list[Entry]) -> Entry | None:
        """Return the first write that changed the tensor's values. A write with no room for a copy counts as one."""
        for entry, following in zip(entries, [*entries[1:], None]):
            line = line_of(entry.write.place)
            if entry.is_lost and entry.write.certain:
                return entry
            if entry.before is not None and not is_capturing():
                self.suspects[line] = True
                now = base_of(tensor) if entry.rebound not in (0, identity_of(tensor)) else tensor
                old = entry.before.values if entry.rebound else _part(entry.before.values, tensor)
                if old is None or now is None or close_values(old, now):
                    return None
                after = following and following.before and not following.rebound and _part(following.before.values, now)
                if isinstance(after, Tensor) and close_values(old, after):
                    continue  # it hit only another part of the storage
                return entry
            if entry.write.operation != BROADCAST:
                if line not in self.suspects:
                    self._turns[line] = 0, -1
                self.suspects[line] = False
        return None

    def note_copied_inputs(self, call: Call, reads: list[Read]) -> None:
        """Forbid repairs if a write to the copy of an input should have shown in an alias or a nested checkpoint."""
        keys = [read.key for read in reads if read.write is not None]
        has_alias = len(set(keys)) < len(keys)
        if keys and call.written and (has_alias or call.callback.is_nested):
            self._loop.running.forbid_repairs(f"{call.callback} {_WRITES_AGAIN}")

    def end(self, call: Call) -> None:
        checks, callback = call.checks, call.callback
        own = (self._callbacks.writes_for(callback, key, call.began)[0] for key in call.written)
        if any(not entry.write.statistics for entries in own for entry in entries):
            self._callbacks.forbid_unless_reproduced(call, f"{callback} {_WRITES_AGAIN}")
        if checks is not None:
            with without_overrides():
                if any(version_of(it) != version or storage_key(it) in call.written for it, version in checks.inputs):
                    self._loop.running.forbid_repairs(f"{callback} {_WRITES_AGAIN}")
            callback.may_differ |= checks.has_harmless_repeat
            for tensor, write in checks.changed:
                if not self._loop.is_ignored(write):
                    self._report(call, storage_key(tensor), write, describe(tensor), callback.place, _WRITES_AGAIN)

    def _report(self, call: Call, key: int, write: Write, tensor: str, place: Place, stop_reason: str) -> None:
        _checks_of(call).reported.add(key)
        read = Read(place, call.callback.event, tensor, write, key, stop_reason=f"{call.callback} {stop_reason}")
        self._loop.running.report(read)


def _checks_of(call: Call) -> _Checks:
    checks = call.checks = call.checks or _Checks()
    return checks


def _differs(tensor: Tensor, before: Copy) -> bool:
    """Return whether an input has changed beyond rounding. Normalizing twice moves the last digits, and is harmless."""
    with unobserved():
        old, new = before.values, DATA.__get__(tensor)
        is_alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        return is_alike and not close_values(old, new, loosely=True)


def _newer_than(serial: int, serials: dict[int, Any]) -> list[int]:
    """Return the keys of `serials` that are greater than `serial`, oldest first."""
    try:
        return list(itertools.takewhile(serial.__lt__, reversed(serials)))[::-1]
    except RuntimeError:  # another thread has added one
        return _newer_than(serial, serials.copy())


def _was_stepped(tensor: Tensor, write: Write) -> bool:
    """Return whether a step changed this tensor, and not only its neighbours in a flat buffer."""
    if write.step is None:
        return False
    key = storage_key(tensor)
    beside = [weight for weight in write.step.optimizer.parameters() if storage_key(weight) == key]
    return not beside or any(overlap(tensor, weight) for weight in beside)


def _part(whole: Tensor, tensor: Tensor) -> Tensor | None:
    """Return the elements that `tensor` picks, out of a copy of its whole storage."""
    if not is_ordinary(tensor) or tensor.dtype != whole.dtype or tensor.is_conj() or tensor.is_neg():
        return None
    start = int(tensor.storage_offset())
    if start + span_of(tensor.shape, tensor.stride()) > len(whole):
        return None
    with unobserved():
        return whole.as_strided(tensor.shape, tensor.stride(), start)
