"""Finds a recomputation that uses overwritten values. This is rule 2 of NOTE [ Python code in a backward ].

A recomputation uses a tensor if it saves it, or if it is a weight behind one that it saves. While a line is being
followed, torch 2 also shows what it only computes from, such as a mask that it adds.

1. A step changes the values, so it is a finding at once.
2. Any other write may leave them as they were, as a repeated `clamp_` or a refilled mask does. So the first few times
   that a line overwrites what a waiting checkpoint holds, the storage is copied, and the recomputation compares it.
   Later that line costs nothing, and a use of what it wrote is a blind spot, and forbids repairs.
3. So it is for a write that a non-reentrant checkpoint's own forward made after it had saved the tensor.
4. A recomputation that repeats a write of its forward did not start from the values that the forward started from.
   That forbids repairs. A norm in training is exempt, since it computes nothing from the statistics that it updates.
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
from gradsafe_plugins._torch.equality import close_values
from gradsafe_plugins._torch.modules import own_parameters
from gradsafe_plugins._torch.tensors import (
    base_of,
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
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.report.console import debug
from gradsafe_plugins.saved.callbacks import Call, Callbacks, Kind
from gradsafe_plugins.saved.copies import Copies, Copy
from gradsafe_plugins.saved.own_inputs import OwnInputs
from gradsafe_plugins.saved.write_log import Entry
from gradsafe_plugins.source.places import SAVE_DEPTH, Line, Place, line_of, module_of, where
from gradsafe_plugins.source.reach import storages_held

RECOMPUTED = "recomputes part of the graph from it, and cannot be given its old values"
KEPT = "reads it in another way than as a saved tensor, and cannot be given its old values"
_WRITES_AGAIN = "writes to it again during backward, so no copy holds what forward used"
_MAY_DIFFER = "recomputes part of the graph from a tensor that {writer} overwrote"
_NOT_COMPARED = "a checkpoint recomputed from a tensor that {writer} had written since; the values were not compared"
_COMPARISONS = 4  # for each line, in backwards


class _Checks:
    """What is followed during one recomputation."""

    def __init__(self, own_inputs: OwnInputs) -> None:
        self.own_inputs = own_inputs
        self.inputs: list[tuple[Tensor, int]] = []  # that a Function took from `ctx.saved_tensors`, with their versions
        self.uses: Uses | None = None
        self.reported: set[int] = set()  # storages
        self.nodes_seen: set[Node] = set()
        self.first_node = sequence_number()  # a device's thread counts apart, so older nodes may have higher numbers


class Recomputations:
    """Judges what each running callback uses."""

    def __init__(self, callbacks: Callbacks, copies: Copies, loop: Loop) -> None:
        self.suspects: dict[Line | None, bool] = {}  # lines whose targets were used: whether the last was compared
        self._callbacks = callbacks
        self._log = callbacks.log
        self._copies = copies
        self._loop = loop
        self._turns: dict[Line | None, tuple[int, int]] = {}  # before how many backwards it has written, and the last
        self._met: set[Line | None] = set()  # that have written to what a checkpoint held
        self._held: tuple[int, int, set[int] | None] = -1, 0, None  # backwards, the last serial searched, storages

    def is_followed(self, key: int, write: Write) -> bool:
        """Whether the uses of what this write overwrites are to be followed, and the values compared."""
        line, now = line_of(write.place), self._loop.gradients.backwards
        count, last = self._turns.get(line, (0, -1))
        count += now != last
        self._turns[line] = count, now
        if count > _COMPARISONS or write.operation == BROADCAST:
            return False
        return line in self.suspects or (
            not (self._callbacks.backwards or write.statistics) and self._is_held(key, now)
        )

    def _is_held(self, key: int, now: int) -> bool:
        """Whether a waiting checkpoint holds this storage. Each is searched once between two backwards."""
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
        """Copy the target's storage, or the target `alone`."""
        debug("copied %s: a checkpoint holds it, and %s is about to overwrite it", describe(target), where(write.place))
        with unobserved():
            return self._copies.take(target if alone else whole_storage(target))

    def blind_spots(self) -> list[str]:
        lines = [line for line, was_compared in self.suspects.items() if line and not was_compared]
        return [_NOT_COMPARED.format(writer=f"{file}:{line}") for file, line in lines]

    def _checks(self, call: Call) -> _Checks:
        if call.checks is None:
            call.checks = _Checks(OwnInputs(self._copies, lambda write: self._is_repeated(call, write)))
        checks: _Checks = call.checks
        return checks

    def _is_repeated(self, call: Call, write: Write) -> bool:
        """Whether this line wrote in the forward too, to any storage: `.data =` gives an input a new one."""
        own = (self._callbacks.writes_for(call.callback, key, call.began)[0] for key in list(self._log.entries))
        return any(line_of(entry.write.place) == line_of(write.place) for entries in own for entry in entries)

    def begin(self, call: Call) -> None:
        """The callback is known to recompute."""

        def on_use(tensor: Tensor) -> None:
            for outer in self._callbacks.thread.calls:
                self._note_use(outer, tensor, storage_key(tensor), lambda: self._callbacks.place(SAVE_DEPTH))

        checks = self._checks(call)
        for key in call.held:  # a line may have used up its turns on tensors that no checkpoint held
            for line in {line_of(it.write.place) for it in self._log.since(key, call.callback.serial)} - self._met:
                self._met.add(line)
                if self._turns.get(line, (0, 0))[0] > _COMPARISONS:
                    del self._turns[line]
        # Under a mode, compiled code would be compiled anew, and then save other tensors than its forward did.
        if CAN_SEE_USES and self._log.latest_followed > call.callback.serial and not has_compiled_code():
            checks.uses = Uses(self._log.entries.__contains__, on_use).__enter__()

    def follow_reads(self, call: Call) -> None:
        """Weights were stepped since this Function's forward, and it has kept a module through which to reach them."""

        def on_use(tensor: Tensor) -> None:
            if storage_key(tensor) not in self._checks(call).reported:
                self.note_kept(call, [tensor])

        if CAN_SEE_USES and not has_compiled_code():
            self._checks(call).uses = Uses(self._log.entries.__contains__, on_use, any_read=True).__enter__()

    def note_unpacked(self, call: Call, tensors: Iterable[Tensor | None]) -> None:
        """A Function's tensors are saved after its forward, so a recomputation that writes them does so twice."""
        checks = self._checks(call)
        with without_overrides():
            for tensor in (item for item in tensors if item is not None):
                if not call.callback.recomputes:  # its record has answered for it
                    checks.reported.add(storage_key(tensor))
                    continue
                checks.inputs.append((tensor, version_of(tensor)))
                if not call.builds_graph:
                    checks.own_inputs.add(tensor)

    def note_nested_backward(self, call: Call) -> None:
        call.builds_graph = True
        if call.checks is not None:
            call.checks.own_inputs.compare(has_callbacks=self._callbacks.newest > call.began)

    def has_shards(self) -> bool:
        return self._loop.shards.latest is not None

    def needs_saves(self) -> bool:
        """Whether anything has been written that the saves of a running callback could meet."""
        for call in self._callbacks.running[:]:  # noqa: SIM110  (this runs for each save of a recomputation)
            if self._log.latest > call.callback.serial or self.has_shards():
                return True
        return False

    def note_save(self, call: Call, tensor: Tensor, find_place: Callable[[], Place]) -> None:
        """A callback that saves a tensor is recomputing from it."""
        call.builds_graph = True
        checks, calls, shards = self._checks(call), self._callbacks.thread.calls, self._loop.shards
        used, callback = [tensor], calls[0].callback
        with without_overrides():
            checks.own_inputs.note_save(tensor)
            has_stale_shards = shards.has_changed_since(callback.event) and (
                call.callback.recomputes or call.callback.kind is Kind.UNPACK
            )
            if self._log.latest_to_weight > callback.serial or has_stale_shards:
                # A bias, and under autocast a weight, is read but not saved. A frozen one is in no graph either.
                used += leaves_behind(tensor, range(checks.first_node, sequence_number()), checks.nodes_seen)
                module = module_of(find_place())
                if module is not None and type(module).__module__.startswith("torch."):
                    used += [item for item in own_parameters(module) if not item.requires_grad]
            for item in used:
                if has_stale_shards:
                    shards.note_use(item, find_place(), call.callback.event)
                gradient = self._loop.gradients.of(item)  # by the weight itself, since cuDNN moves an RNN's
                for info, serial in gradient.updated.items() if gradient else ():
                    if serial > callback.serial and storage_key(item) not in self._log.entries and info.last_step:
                        step = Write("step", info.last_step.place, info.last_step)
                        if not self._loop.is_ignored(step):
                            self._report(calls[0], storage_key(item), step, describe(item), find_place(), RECOMPUTED)
                for key in memory_keys(item):
                    for outer in calls if key in self._log.entries else ():
                        self._note_use(outer, item, key, find_place)

    def note_kept(self, call: Call, tensors: Iterable[Tensor]) -> None:
        """The callback was left these tensors by its forward, as attributes of `ctx` or by a pack hook."""
        callback = call.callback
        for tensor in tensors:
            if self._loop.shards.has_changed_since(callback.event) and callback.kind is Kind.FUNCTION:
                self._loop.shards.note_use(tensor, callback.place, callback.event)
            key = storage_key(tensor)
            for entry in self._callbacks.writes_for(callback, key, call.began)[1]:
                if _was_stepped(tensor, entry.write):
                    self._report(call, key, entry.write, describe(tensor), callback.place, KEPT)

    def _note_use(self, call: Call, tensor: Tensor, key: int, find_place: Callable[[], Place]) -> None:
        if key in self._checks(call).reported:
            return
        own, others = self._callbacks.writes_for(call.callback, key, call.began)
        base = base_of(tensor)
        identities = (0, identity_of(tensor), 0 if base is None else identity_of(base))
        others = [self._log.first_rebind(it, call.callback.serial) for it in others if it.rebound in identities]
        stepped = next((entry for entry in others if _was_stepped(tensor, entry.write)), None)
        others = [entry for entry in others if entry.write.step is None]
        # Its own forward may have written the tensor after it had saved it.
        late = [it for it in own if it.inside[-1] == call.callback.serial and it.saves_before > call.position][:1]
        others[:0] = [it for it in late if not it.write.statistics]  # quantization folds them into the weights
        call.callback.may_differ |= any(it.write.statistics for it in late)
        is_refilled = any(key in running.written for running in self._callbacks.thread.calls)
        culprit = stepped or (others and not is_refilled and self._first_change(tensor, others))
        if culprit:
            self._report(call, key, culprit.write, describe(tensor), find_place(), RECOMPUTED)
        elif ((others or late) and not is_refilled) or any(not entry.write.statistics for entry in (*own, *others)):
            call.suspect = call.suspect or (*others, *own)[0].write
            writer = where((*others, *own)[0].write.place)
            self._loop.running.forbid_repairs(f"{call.callback} {_MAY_DIFFER.format(writer=writer)}")

    def _first_change(self, tensor: Tensor, entries: list[Entry]) -> Entry | None:
        """Return the write after which the values differ. Where there was no room for a copy, they are taken to."""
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
        """Each input has a copy of its own, so a write to one no longer shows in an alias or a nested checkpoint."""
        keys = [read.key for read in reads if read.write is not None]
        has_alias = len(set(keys)) < len(keys)
        if keys and call.written and (has_alias or call.callback.is_nested):
            self._loop.running.forbid_repairs(f"{call.callback} {_WRITES_AGAIN}")

    def end(self, call: Call) -> None:
        checks, callback = call.checks, call.callback
        own = (self._callbacks.writes_for(callback, key, call.began)[0] for key in call.written)
        if any(not entry.write.statistics for entries in own for entry in entries):
            self._callbacks.doubt(call, f"{callback} {_WRITES_AGAIN}")
        if checks is not None:
            with without_overrides():
                if any(version_of(it) != version or storage_key(it) in call.written for it, version in checks.inputs):
                    self._loop.running.forbid_repairs(f"{callback} {_WRITES_AGAIN}")
            callback.may_differ |= checks.own_inputs.are_irrelevant
            for tensor, write in checks.own_inputs.changed:
                if not self._loop.is_ignored(write):
                    self._report(call, storage_key(tensor), write, describe(tensor), callback.place, _WRITES_AGAIN)

    def _report(self, call: Call, key: int, write: Write, tensor: str, place: Place, loss: str) -> None:
        self._checks(call).reported.add(key)
        self._loop.running.report(Read(place, call.callback.event, tensor, write, key, loss=f"{call.callback} {loss}"))


def _newer_than(serial: int, serials: dict[int, Any]) -> list[int]:
    try:
        return list(itertools.takewhile(serial.__lt__, reversed(serials)))[::-1]
    except RuntimeError:  # another thread has added one
        return _newer_than(serial, serials.copy())


def _was_stepped(tensor: Tensor, write: Write) -> bool:
    """It may be only a neighbour of the stepped weights, in a flat buffer."""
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
