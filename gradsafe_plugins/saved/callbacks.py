"""This module follows the Python code that a backward runs, and logs the writes that such code could notice.

A callback is an `autograd.Function`, a gradient hook, a checkpoint or someone else's unpack hook. `calls.py`
registers each callback here, and `writes.py` fills the log.

NOTE [ Python code in a backward ]

A repair gives backward a copy of a saved tensor. PyTorch's own nodes read nothing else, but a callback can: an
attribute of `ctx`, a closure, a global, or the weights in a recomputation. gradsafe cannot give it the old values.

1. While a callback waits, from its forward to its backward, each write is logged with its storage and its line.
2. If a recomputation uses values that have changed since its forward, the write is a finding, and the run stops.
   So is a stepped weight that a Function keeps on `ctx`. `recomputations.py` has these rules.
3. If a callback only holds such a storage, it may be meant to see the new values, so that is no finding. But no
   repair in the same iteration can then be shown to be exact, and so any fault that needs one stops the run.

    loss = head(checkpoint(body, x)).sum()
    optimizer.step()    # `head` saved its weights, and could be repaired. `body` did not.
    loss.backward()     # the recomputation uses the stepped weights of `body`, so the run stops

Finding what a whole module holds is slow, so for rule 3 that is put off until there is a repair.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from gradsafe_plugins._torch.engine import Node, sequence_number, sequence_number_of
from gradsafe_plugins._torch.tensors import WeakStorage, base_of, identity_of, same_values, storage_key
from gradsafe_plugins.loop.events import Write, next_serial
from gradsafe_plugins.loop.graph import MAX_NODES
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.source.places import Place, here, line_of, where
from gradsafe_plugins.source.reach import storages_held

Roots = Callable[[], Iterable[Any]]

_HOLDS = "{callback} may read a tensor that {writer} overwrote, and cannot be given its old values"
_UNDECIDED = "{callback} holds a tensor that {writer} overwrote; it may be meant to read the new values"
_CHANGES_COPY = "{callback} was handed a copy of a weight or buffer, and changed it or assigned its `.grad`"
_HOLDS_VICTIM = "{callback} may read the overwritten tensor in another way than as a saved tensor"
_MAX_ENTRIES = 16  # per storage; the newest are kept, so an older callback still sees that it was written
_MIN_STORAGES_TO_SWEEP = 1024  # a log of fewer storages is not swept when an entry is added


@dataclass
class Entry:
    """An entry of the log stands for one write to a storage."""

    serial: int
    write: Write
    inside: tuple[int, ...]  # the serials of the callbacks whose forward was running during the write
    made_by: int  # the sequence number of the node that made the target, or -1 if that is not known
    rebound: int  # if a tensor got new data or a new shape, its identity, else 0; logged under the new storage
    former: int = 0  # the key of the storage that the rebound tensor had before
    saves_before: int = 0  # how many tensors the innermost non-reentrant checkpoint had saved
    before: Copy | None = None  # the old values of the storage or the rebound tensor, if they will be compared
    is_lost: bool = False  # there was no room for the copy in `before`


class WriteLog:
    """The log lists the writes since the oldest waiting callback, and keeps none of the program's tensors alive."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[WeakStorage, deque[Entry]]] = {}  # by the key of the storage
        self.latest = 0  # the serial of the last entry
        self.latest_to_weight = self.latest_followed = 0  # the last to a weight; the last that `is_followed` chose
        self._sweep_above = _MIN_STORAGES_TO_SWEEP

    def add(self, key: int, storage: WeakStorage, entry: Entry) -> None:
        self.latest = entry.serial
        self.entries.setdefault(key, (storage, deque(maxlen=_MAX_ENTRIES)))[1].append(entry)
        if len(self.entries) > self._sweep_above:
            self.sweep(0)

    def since(self, key: int, serial: int) -> list[Entry]:
        """Return the writes to this storage that came after `serial`, oldest first."""
        known = self.entries.get(key)
        return [entry for entry in list(known[1]) if entry.serial > serial] if known else []

    def first_rebind(self, entry: Entry, serial: int) -> Entry:
        """Return the first entry after `serial` that rebound the same tensor. Weights may be swapped out and back."""
        earlier = self.since(entry.former, serial)
        while earlier:
            other = earlier.pop()
            if other.serial < entry.serial and other.rebound == entry.rebound:
                entry, earlier = other, self.since(other.former, serial)
        return entry

    def sweep(self, oldest: int | None) -> None:
        """Forget the storages that are freed or were last written before the serial `oldest`; if that is None, all."""
        if oldest is None:
            self.entries.clear()
        for key, (storage, entries) in list(self.entries.items()):
            if storage.is_gone() or (entries and entries[-1].serial < (oldest or 0)):
                self.entries.pop(key, None)
        self._sweep_above = max(2 * len(self.entries), _MIN_STORAGES_TO_SWEEP)


class Kind(enum.Enum):
    """Each value says what a callback is, in the words of a finding."""

    FUNCTION = "an autograd.Function"
    HOOK = "a gradient hook"
    CHECKPOINT = "a checkpoint"
    UNPACK = "a saved-tensor hook"


class Callback:
    """A callback is one piece of Python code that a backward will run."""

    is_nested = False  # it is a checkpoint that contains another, or lies inside one
    is_unlogged = False  # its forward ran while gradsafe was not logging writes
    saves = 0  # how many tensors a non-reentrant checkpoint's forward has saved so far
    state: Any = None  # the `_HeldState` of its forward (`calls.py`), in iterations that are checked closely
    may_differ = False  # an ignored or harmless write may change its recomputation
    forward: Any = None  # what a recomputation, or the result of an unpack hook, is compared with
    kept: tuple[tuple[str, int, Any], ...] = ()  # for each tensor on a Function's `ctx`: its attribute, id and record

    def __init__(self, waiting: dict[int, None], kind: Kind, place: Place, event: int, recomputes: bool) -> None:
        self._waiting = waiting
        self.kind = kind
        self.place = place
        self.event = event  # the serial of the last backward, step or clear before its forward
        self.recomputes = recomputes  # its backward runs a forward again, as a checkpoint's does
        self.serial = next_serial()
        self.sequence_number = sequence_number()  # the lowest that a node of its forward could have
        waiting[self.serial] = None

    def retire(self) -> None:
        """Stop logging writes for this callback, since its graph is used up. Its node may live on."""
        self._waiting.pop(self.serial, None)

    __del__ = retire

    def __str__(self) -> str:
        return f"{self.kind.value} ({where(self.place)})" if line_of(self.place) else self.kind.value


class Call:
    """A call is one run of a callback."""

    builds_graph = False
    has_made_hook = False  # it registered a gradient hook, which may read what this callback holds
    checks: Any = None  # what `recomputations.py` follows during the call
    position = 0  # how many tensors a non-reentrant recomputation has saved
    held: Collection[int] = ()  # the keys of the logged storages that it holds outside any module
    overwritten: Collection[int] = ()  # the keys of the storages with damaged records that it holds likewise
    gradients: Sequence[int] = ()  # the ids of the gradients that a Function which recomputes has received
    returns: Any = None  # the `Returns` that collects what the calls in such a backward return
    has_nested_backward = False
    compared: Any = None  # the comparisons of a recomputation with its forward, by position among the saves
    noise = 0.0  # the rounding that the coarsest type among its saves allows
    is_being_compared = False
    is_reproduced = False  # the recomputation gave exactly the same checksums as its forward
    reasons_to_stop: tuple[str, ...] = ()  # they forbid repairs unless `is_reproduced` turns out true
    suspect: Write | None = None  # a write to a tensor that the recomputation has used
    recorded = 0  # for an unpack hook: the identity of the saved tensor, if its record already covers a rebinding

    def __init__(self, callback: Callback, caller: FrameType | None, saves: int) -> None:
        self.saves = saves  # the count of saves when it began
        self.callback = callback
        self.caller = caller  # the frame that started it
        self.began = next_serial()
        self.written: set[int] = set()  # the keys of the storages that the call itself wrote to
        self.copies_of_leaves: list[tuple[Tensor, Any, Any]] = []  # (copy it was given, its `.grad`, its record)
        self.later: list[weakref.ref[Any]] = []  # the modules and classes that it holds, searched only for a repair


class _Thread(threading.local):
    function: tuple[object, int] | None = None  # the running Function's call site (`_site_of`), and its serial
    starting: Any = None  # the `ctx` whose forward comes next
    unfinished: list[int] | None = None  # the storages that the collectives in that forward write to
    unpacking: Any = None  # the hooks of the checkpoint that is about to recompute

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.checkpoints: list[Callback] = []  # the non-reentrant ones whose forward is running


class Callbacks:
    """This class knows the callbacks that wait or run, and forbids repairs by rule 3."""

    def __init__(self, saves: SavedTensors) -> None:
        self.saves = saves
        self.loop = saves.loop
        self.log = WriteLog()
        self.waiting: dict[int, None] = {}  # the serials of the callbacks whose backward is to come, oldest first
        self.recomputing: dict[int, weakref.ref[Any]] = {}  # by serial: each checkpoint's `ctx` or unpack hook
        self.running: list[Call] = []  # the calls in progress on all threads
        self.backwards = saves.loop.running.backwards
        self.thread = _Thread()
        self.newest = 0  # the serial of the newest callback
        self._newest_number = 0
        self._ran: list[Callback] = []
        self._unsearched: list[Call] = []  # this iteration's calls whose modules have not been searched
        self._searched: dict[int, tuple[Any, set[int] | None]] = {}  # by id: the storages that an object holds
        self._nodes_seen = 0

    def add(self, kind: Kind, place: Place, recomputes: Any = None) -> Callback:
        calls = self.running and self.thread.calls
        event = calls[-1].callback.event if calls else self.saves.serial
        callback = Callback(self.waiting, kind, place, event, recomputes is not None)
        for call in calls if calls and kind is Kind.HOOK else ():
            call.has_made_hook = True
        if not self.backwards:
            self.loop.origins.saving_threads.add(threading.get_ident())
        if recomputes is not None:
            self.recomputing[callback.serial] = weakref.ref(recomputes)
        self.newest, self._newest_number = callback.serial, max(self._newest_number, callback.sequence_number)
        return callback

    def place(self, depth: int, frame: FrameType | None = None) -> Place:
        """Return the user's frames. A recomputation counts as called from where its checkpoint was."""
        calls = self.running and self.thread.calls
        if not calls or calls[-1].callback.kind is not Kind.CHECKPOINT:
            return self.loop.running.here(depth, frame)
        frames, module = here(depth, frame, until=calls[-1].caller)
        return frames + calls[-1].callback.place[0], module or calls[-1].callback.place[1]

    def begin_function(self, builds_graph: bool, callback: Callback | None, caller: FrameType | None) -> None:
        """Note that a Function's forward begins. It lasts while its caller stays at the same instruction."""
        thread, site = self.thread, caller and _site_of(caller)
        if builds_graph or (thread.function is not None and thread.function[0] == site):
            thread.function = None if callback is None else (site, callback.serial)

    def forwards_running(self) -> tuple[int, ...]:
        """Return the serials of the callbacks whose forward this thread is inside."""
        thread = self.thread
        inside = tuple([callback.serial for callback in thread.checkpoints]) if thread.checkpoints else ()
        if thread.function is not None:
            site, serial = thread.function
            frame: FrameType | None = sys._getframe(2)
            while frame is not None and _site_of(frame) != site:
                frame = frame.f_back
            if frame is not None:
                return (*inside, serial)
            thread.function = None
        return inside

    def concerns(self, target: Tensor, key: int) -> int | None:
        """Return the `Entry.made_by` for a write to `target`, or None if no waiting callback could notice the write."""
        calls = self.running and self.thread.calls
        if calls:
            call = calls[-1]
            call.written.add(key)
            if (call.builds_graph or call.callback.recomputes) and self.newest < call.began:
                return None  # a recomputation only repeats the writes of its forward
            return -1
        if not target.requires_grad or self._nodes_seen > MAX_NODES or not self.loop.origins.can_compare:
            return -1
        base = base_of(target)
        node: Node = (target if base is None else base).grad_fn
        self._nodes_seen += 1
        number = None if node is None else sequence_number_of(node)
        return -1 if number is None else number if number <= self._newest_number else None

    def log_write(self, target: Tensor, key: int, write: Write, made_by: int, owner: Any = None) -> Entry | None:
        """Log a write and return its entry, or return None if no callback could tell it from the previous write."""
        log, serial = self.log, next_serial()
        known = log.entries.get(key)
        inside, rebound = self.forwards_running(), 0 if owner is None else identity_of(owner)
        if known and known[1] and known[1][-1].serial > self.newest and not self._ran:
            last = known[1][-1]
            is_alike = (last.inside, last.rebound, last.write.statistics) == (inside, rebound, write.statistics)
            if is_alike and line_of(last.write.place) == line_of(write.place) and last.write.step is write.step:
                return None
        entry = Entry(serial, write, inside, made_by, rebound)
        entry.former = 0 if owner is None else storage_key(owner)
        entry.saves_before = self.thread.checkpoints[-1].saves if self.thread.checkpoints else 0
        log.add(key, known[0] if known else WeakStorage(target), entry)
        if write.step is not None or (made_by < 0 and self._is_weight(target if owner is None else owner, key)):
            log.latest_to_weight = serial
        return entry

    def _is_weight(self, target: Tensor, key: int) -> bool:
        if target.requires_grad:
            return target.is_leaf or not torch.is_grad_enabled()
        return not self.thread.function and not self.running and self.loop.gradients.holds_parameter(key)

    def writes_for(self, callback: Callback, key: int, until: int) -> tuple[list[Entry], list[Entry]]:
        """Return the writes to this storage by the callback's own forward, and those by others since then."""
        own: list[Entry] = []
        others: list[Entry] = []
        for entry in self.log.since(key, callback.serial):
            is_younger = entry.made_by > callback.sequence_number
            if entry.serial >= until or is_younger:
                continue
            if self.loop.is_ignored(entry.write):
                callback.may_differ = True
            else:
                (own if callback.serial in entry.inside else others).append(entry)
        return own, others

    def begin(self, callback: Callback, caller: FrameType | None, roots: Roots, code: Any = None) -> Call:
        """Start a call. `roots` gives the objects that the callback starts with, and `code` is a Function's class."""
        call = Call(callback, caller, self.saves.count)
        if self.backwards:
            callback.is_unlogged |= callback.serial not in self.waiting
            if self.log.latest > callback.serial or self.saves.damaged.references:
                self._look_at_holdings(call, roots(), code)
            self._ran.append(callback)
        self.thread.calls.append(call)
        self.running.append(call)
        self.saves.thread.callbacks += 1
        return call

    def end(self, call: Call) -> None:
        self.saves.thread.callbacks -= 1
        self.running.remove(call)
        self.thread.calls.remove(call)
        call.caller = call.checks = call.callback.state = None
        while call.copies_of_leaves:
            copy, grad, saved = call.copies_of_leaves.pop()
            if copy.grad is not grad or not same_values(copy, saved.damage.copy.values):
                self.loop.running.forbid_repairs(_CHANGES_COPY.format(callback=call.callback), saved.key)
        if call.held:
            self._judge(call, call.held, ())
        if call.later or call.overwritten:
            self._unsearched.append(call)

    def _look_at_holdings(self, call: Call, roots: Iterable[Any], code: Any) -> None:
        shared: list[Any] = []
        parts = [storages_held(roots, shared)] if roots else []
        parts += [self._search(item, [item]) for item in shared if not issubclass(type(item), nn.Module)]
        # A slice of an `nn.Sequential` dies with its graph, but its layers do not.
        layers = (part for item in shared for part in (item if type(item) is nn.Sequential else [item]))
        call.later = [weakref.ref(item) for item in (*layers, code) if issubclass(type(item), (nn.Module, type))]
        if parts:
            logged, damaged = self.log.entries.keys(), self.saves.damaged.references.keys()
            call.held = {key for held in parts for key in (logged if held is None else logged & held)}
            call.overwritten = {key for held in parts for key in (damaged if held is None else damaged & held)}

    def _predates(self, callback: Callback, write: Write) -> bool:
        """Return whether the callback may be older than a write, although the log does not show it."""
        return callback.kind is not Kind.UNPACK and (callback.is_unlogged or not write.certain)

    def _search(self, item: Any, roots: list[Any]) -> set[int] | None:
        if id(item) not in self._searched:
            self._searched[id(item)] = item, storages_held(roots)
        return self._searched[id(item)][1]

    def _judge(self, call: Call, keys: Iterable[int], victims: Iterable[tuple[int, Write]]) -> None:
        """Apply rule 3 to a call, for the logged storages in `keys` and the damaged ones in `victims`."""
        callback, forbid_repairs = call.callback, self.loop.running.forbid_repairs
        for key in keys:
            own, others = self.writes_for(callback, key, call.began)
            # What a hook or Function updates by itself, such as a running total, is no input of its forward.
            is_state = key in call.written and not call.builds_graph
            if is_state or (callback.kind is Kind.UNPACK and not call.builds_graph and self.saves.is_damaged(key)):
                continue
            entries = [*others, *own] if call.builds_graph else others
            entries = [entry for entry in entries if not call.recorded or entry.rebound != call.recorded]
            entry = next((entry for entry in entries if not entry.write.statistics), None)
            if entry is None:
                continue
            names = {"callback": callback, "writer": where(entry.write.place)}
            if any(entry is other for other in others):
                forbid_repairs(_HOLDS.format_map(names))
                if call.has_made_hook or (callback.kind in (Kind.FUNCTION, Kind.HOOK) and not callback.recomputes):
                    self.saves.on_blind(_UNDECIDED.format_map(names))
            else:
                self.forbid_unless_reproduced(call, _HOLDS.format_map(names))
        for key, write in victims:
            if self._predates(callback, write):
                forbid_repairs(_HOLDS_VICTIM.format(callback=callback), key)

    def forbid_unless_reproduced(self, call: Call, reason: str) -> None:
        """Forbid repairs, unless this recomputation turns out to give the same values as its forward."""
        if call.is_being_compared:
            call.reasons_to_stop += (reason,)
        elif not call.is_reproduced:
            self.loop.running.forbid_repairs(reason)

    def look_into_modules(self, victims: dict[int, Write]) -> None:
        """Search the modules that this iteration's calls hold (rule 3), now that the `victims` need a repair."""
        calls, self._unsearched = self._unsearched, []
        if calls:
            self.log.sweep(0)
        for call in calls:
            is_unlogged = any(self._predates(call.callback, write) for write in victims.values())
            self._judge(call, (), [pair for pair in victims.items() if pair[0] in call.overwritten])
            if not call.later or not (is_unlogged or self._has_writes_for(call)):
                continue
            for item in (reference() for reference in call.later):
                roots = backwards_of(item) if isinstance(item, type) else [item]
                held = None if item is None else self._search(item, roots)
                keys = list(self.log.entries) if held is None else self.log.entries.keys() & held
                self._judge(call, keys, [pair for pair in victims.items() if held is None or pair[0] in held])

    def suspect_for(self, call: Call) -> Write | None:
        """Return a write by other code, since its forward, to something that this callback holds."""
        keys = set(call.held)
        for item in filter(lambda item: issubclass(type(item), nn.Module), (reference() for reference in call.later)):
            keys.update(self._search(item, [item]) or ())
        found = [entry for key in keys for entry in self.writes_for(call.callback, key, call.began)[1]]
        return min(found, key=lambda entry: (entry.write.statistics, entry.serial)).write if found else None

    def _has_writes_for(self, call: Call) -> bool:
        """Return whether any logged write makes it worth searching what a call holds. Modules are slow to search."""
        if call.callback.kind is Kind.FUNCTION and len(call.later) == 1:
            return self.log.latest > call.callback.serial
        found = (self.writes_for(call.callback, key, call.began) for key in list(self.log.entries))
        return any(not entry.write.statistics for pair in found for entries in pair for entry in entries)

    def begin_iteration(self) -> None:
        self._unsearched.clear()

    def after_backward(self, retains_graph: bool) -> None:
        ran, self._ran = self._ran, []
        for callback in () if retains_graph else ran:
            callback.retire()
        if not self.backwards:
            self._searched.clear()

    def sweep(self) -> None:
        with contextlib.suppress(RuntimeError):  # a callback was made or freed meanwhile
            serials = [*itertools.islice(self.waiting, 1), *(call.callback.serial for call in self._unsearched)]
            self.log.sweep(min(serials, default=None))
        if len(self.recomputing) > 2 * len(self.waiting):  # a program may keep the graph of every iteration
            for serial in self.recomputing.keys() - self.waiting.keys():
                self.recomputing.pop(serial, None)
        if not self.waiting:
            self._nodes_seen = self._newest_number = 0


def backwards_of(function: type) -> list[Any]:
    """Return the backward of an `autograd.Function`, under both of its names."""
    return [getattr(function, name, None) for name in ("backward", "vjp")]


def _site_of(frame: FrameType) -> tuple[int, int, int]:
    """Identify a running instruction. A frame's id is soon reused, perhaps at the same offset of other code."""
    return id(frame), id(frame.f_code), frame.f_lasti
