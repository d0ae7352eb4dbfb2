"""This module tells saved/ whether a backward reads weights that have changed under FSDP or DeepSpeed.

NOTE [ Sharded weights ]

1. Under FSDP and DeepSpeed an optimizer steps one tensor, and the graph holds another, which the engine frees and
   refills by collectives (`_torch/sharding.py` pairs them). Its version says nothing, and it is never copied.
2. So each weight's last step and last other write are noted, and compared with when each unpacked tensor was saved.
3. A read after a step stops the run. That waits until the backward ends, so that no rank is left in a collective.
4. A read after any other write is no finding, since the values may be the same. It only forbids repairs.

    first, second = model(a).sum(), model(b).sum()
    first.backward()
    optimizer.step()     # 2. the shards change
    second.backward()    # 3. it gathers the new weights, so the line above is reported
"""

from __future__ import annotations

import itertools
import weakref
from typing import Callable, Dict, Iterable, List, NamedTuple, Tuple

from torch import Tensor
from torch.nn import Module

from gradsafe_plugins._torch.sharding import Sharding, Span, Weights, sharded_in
from gradsafe_plugins._torch.tensors import (
    WeakStorage,
    base_of,
    describe,
    identity_of,
    local_part,
    span_of,
    storage_key,
    without_overrides,
)
from gradsafe_plugins.loop.events import OptimizerInfo, Read, Write, next_serial
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.source.places import Place, line_of

LOST_SHARDED = "FSDP and DeepSpeed overwrite their sharded weights where gradsafe cannot keep their old values"
_WRITTEN = "{writer} wrote to the shards of weights that this backward reads, after their forward"
_BESIDE = "a step changed sharded weights that this backward reads"


class Update(NamedTuple):
    """An update is a step, or another write to a shard."""

    write: Write
    serial: int
    during: int  # the serial of the backward during which it happened, or 0


class _Entry:
    """An entry holds one group of sharded weights, and their last update of each kind."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.stepped: Update | None = None
        self.written: Update | None = None
        self.in_backward: Update | None = None  # the last update during a backward; it affects only later backwards


_ByShard = Dict[int, Tuple[WeakStorage, List[_Entry]]]


class Shards:
    """This class follows the updates of sharded weights. `is_ignored` says which writes the user's settings ignore."""

    def __init__(self, running: Running, is_ignored: Callable[[Write], bool]) -> None:
        self.latest: Update | None = None  # stays None in a run that changes no sharded weights
        self.is_in_use = False
        self.in_graphs: dict[int, _Entry] = {}  # the weights that a forward has used, stepped or not, by their key
        self._running = running
        self._is_ignored = is_ignored
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._entries: dict[OptimizerInfo, list[_Entry]] = {}
        self._by_shard: _ByShard = {}
        self._is_outdated = False  # `_by_shard` must be rebuilt
        self._by_gathered: dict[int, list[tuple[_Entry, list[Span] | None]]] | None = None

    def follow(self, info: OptimizerInfo, sharding: Sharding) -> None:
        """Start to follow the sharded weights that this optimizer steps."""
        self._entries = {known: entries for known, entries in self._entries.items() if known.optimizer() is not None}
        self._entries[info] = list(map(_Entry, sharding.weights))
        self.is_in_use = self._is_outdated = True

    def note_module(self, module: Module) -> None:
        """Follow the weights that an engine has gathered for a module, even if no optimizer has stepped them."""
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        for weights in sharded_in(module):
            known = self.in_graphs.get(weights.key)
            if known is None or not known.weights.key:
                self.in_graphs[weights.key] = _Entry(weights)
                self.is_in_use = self._is_outdated = True

    @property
    def has_shards(self) -> bool:
        """Return False if the graph holds the only copy of each weight, as under ZeRO-1 and ZeRO-2."""
        return bool(self._index_shards())

    def _index_shards(self) -> _ByShard:
        if not self._is_outdated:
            return self._by_shard
        self._is_outdated, self._by_gathered = False, None
        for key in [key for key, entry in list(self.in_graphs.items()) if not entry.weights.key]:
            self.in_graphs.pop(key, None)
        index: _ByShard = {}
        for entry in list(self.in_graphs.values()):
            for shard in entry.weights.find().shards:
                key = storage_key(shard)
                if key not in index:
                    index[key] = self._by_shard[key][0] if key in self._by_shard else WeakStorage(shard), []
                index[key][1].append(entry)
        self._by_shard = index
        return index

    def note_step(self, info: OptimizerInfo, write: Write) -> None:
        update = self._update(write)
        for entry in self._entries.get(info, ()):
            if entry.weights.note_step():
                entry.stepped = update

    def note_write(self, targets: Iterable[Tensor], describe_write: Callable[[], Write]) -> int:
        """Record a write if it reaches a shard, and return its serial. Otherwise return 0."""
        index, keys = self._index_shards(), map(storage_key, map(local_part, targets))
        entries = [entry for key in keys if key in index for entry in index[key][1]]
        if not entries:
            return 0
        update = self._update(describe_write())
        for entry in entries:
            if update.during:
                entry.in_backward = update
            else:
                entry.written = update
        return update.serial

    def _update(self, write: Write) -> Update:
        self.latest = Update(write, write.step.serial if write.step else next_serial(), self._running_serial())
        if not self.latest.during:
            self._by_gathered = None
        return self.latest

    def _running_serial(self) -> int:
        backward = self._running.current()
        return 0 if backward is None else backward.serial

    def before_backward(self) -> None:
        """Drop the indexes, since a forward may have gathered weights, and loading or offloading moves shards."""
        self._by_gathered, self._is_outdated = None, True

    def is_stale(self, tensor: Tensor, identity: int, read: Read) -> bool:
        """Return whether a step has changed a tensor that was saved as `identity`, and if so report `read`."""
        entries = self._entries_of(tensor, identity) if self.has_changed_since(read.serial) else []
        others = [update for entry in entries for update in (entry.in_backward, entry.written)]
        for update in filter(None, [*(entry.stepped for entry in entries), *others]):
            is_own = update.during == self._running_serial() != 0
            if is_own or update.serial <= read.serial or self._is_ignored(update.write):
                continue
            if update.write.step is not None:
                read.write, read.stop_reason = update.write, LOST_SHARDED
                self._running.forbid_repairs(_BESIDE)
                self._running.report(read)
                return True
            line = line_of(update.write.place)
            self._running.forbid_repairs(_WRITTEN.format(writer=f"{line[0]}:{line[1]}" if line else "another line"))
        return False

    def has_changed_since(self, serial: int) -> bool:
        return self.latest is not None and serial < self.latest.serial

    def note_use(self, tensor: Tensor, place: Place, serial: int) -> None:
        """Check a tensor that Python code in the backward reads, and that its forward used after the event `serial`."""
        with without_overrides():
            self.is_stale(tensor, identity_of(tensor), Read(place, serial, describe(tensor)))

    def _entries_of(self, tensor: Tensor, identity: int) -> list[_Entry]:
        index = self._by_gathered
        if index is None:
            index = {}
            for entry in itertools.chain(*list(self._entries.values()), list(self.in_graphs.values())):
                found = entry.weights.find()
                for key in set(found.gathered):
                    index.setdefault(key, []).append((entry, found.spans))
            self._by_gathered = index
        with without_overrides():
            base = base_of(tensor)
            keys = [identity, storage_key(local_part(tensor)), *([] if base is None else [identity_of(base)])]
            held = (found for key in keys for found in index.get(key, ()))
            return [entry for entry, spans in held if spans is None or _overlaps(tensor, spans)]


def _overlaps(tensor: Tensor, spans: list[Span]) -> bool:
    start = int(tensor.storage_offset())
    end = start + span_of(tensor.shape, tensor.stride())
    return any(max(start, span[0]) < min(end, span[1]) for span in spans)
