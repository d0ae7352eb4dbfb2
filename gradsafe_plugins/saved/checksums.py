"""This module notices an overwritten saved tensor by its values, whoever wrote them. The pack and unpack hooks call it.

NOTE [ Checksums ]

1. In the first iterations (`check_iters`), and in a sampled one later, each saved tensor is summed at its save and at
   its unpack. The sums stay on the device until the engine returns, and are then compared with one wait.
2. What is summed at the unpack is what backward gets. So a copy that was taken too late is found out as well.
3. Code that can write unseen is called a suspect: an `autograd.Function`, a custom operator, or whoever asks for
   `data_ptr()`. The saved tensors that it is handed are summed before and after it, and the culprit is the last
   suspect that got them intact.
4. In other iterations, only a tensor that is handed to a suspect is summed, and compared only once a record is damaged.

    y = x.exp()              # 1. ExpBackward saves y, which is summed
    kernel(y.data_ptr())     # 3. y is summed again, and is still intact
    y.sum().backward()       # 1. the sums differ, so the line above is reported and the run stops
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterable

from torch import Tensor

from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, current_node, function_of
from gradsafe_plugins._torch.saved_tensors import may_be_written_by
from gradsafe_plugins._torch.sums import NEGLIGIBLE, Sums, are_comparable, changes, noise_of, rounding_of, sums_of
from gradsafe_plugins._torch.tensors import (
    describe_as,
    geometry,
    is_shared_with_processes,
    memory_keys,
    meta_like,
    storage_key,
)
from gradsafe_plugins.loop.events import UNKNOWN_WRITE, Backward, Read, Write
from gradsafe_plugins.loop.graph import MAX_NODES
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.saved.records import LOST_UNSEEN, OWN_WRITE, Checksum, LiveRecords, Saved, is_made_by
from gradsafe_plugins.source.places import where

_HOGWILD = "some weights lie in memory that other processes may update, so their values were not compared"
_SPOILED = "a saved tensor was also overwritten by code that gradsafe cannot intercept"
_SLIGHT = "a tensor saved at {} changed before backward read it, perhaps only by rounding"
_MAX_SUSPECTS = 16  # how many of its latest suspects one tensor remembers
_ALWAYS_SUSPECTED = 4  # how many of a storage's records that had a suspect before are summed for the next one


class Comparison:
    """A comparison pairs a checksum with the sums that should equal it."""

    def __init__(self, checksum: Checksum, sums: Sums, node_type: type | None = None) -> None:
        self.checksum = checksum
        self.sums = sums
        self.node_type = node_type  # the node that unpacked the tensor
        self.change = 0.0  # known after the backward; NaN if the two cannot be compared

    def read(self, write: Write | None, reason: str) -> Read:
        """Describe the changed tensor as a `Read` for the rules, with `reason` as the reason to stop."""
        layout, checksum = self.sums[0][0], self.checksum
        name = self.node_type.__name__ if self.node_type else None
        tensor = describe_as(layout.dtype, layout.shape)
        return Read(
            checksum.place, checksum.serial, tensor, write, versionless=True, stop_reason=reason, operation=name
        )


class Checksums:
    """This class takes checksums, and judges them after each backward."""

    def __init__(self, records: LiveRecords, loop: Loop, on_blind: Callable[[str], None]) -> None:
        self.is_on = False
        self.unfinished: list[int] = []  # the storages that a collective in the last Function's forward writes to
        self._records = records
        self._running = loop.running
        self._is_ignored = loop.is_ignored
        self._on_blind = on_blind
        self._unattributed: list[tuple[Comparison, Tensor]] = []  # torch 1 cannot say which node is running

    def take(self, saved: Saved, sums: Sums | None = None) -> None:
        """Give a record its checksum, unless another process or an unfinished collective may still write to it."""
        if saved.is_weight and is_shared_with_processes(saved.tensor):
            self._on_blind(_HOGWILD)
        elif self.unfinished and storage_key(saved.tensor) in self.unfinished:
            return
        elif sums := sums or sums_of(saved.tensor):
            is_buffer = type(saved.original) is Tensor and not saved.original.requires_grad
            saved.checksum = Checksum(sums, saved.known_place or saved.place, saved.serial, is_buffer)

    def verify(self, saved: Saved, values: Tensor) -> None:
        """Sum the `values` that a backward is about to read for this record, to be compared once it has returned."""
        backward, checksum = self._running.current(), saved.checksum
        if backward is None or checksum is None or saved.ignored_by_backward or saved.is_used_up:
            return
        node = current_node() if current_node and len(backward.comparisons) < MAX_NODES else None
        if checksum.is_buffer and node is not None and may_be_written_by(node, values):
            return
        if sums := sums_of(values):
            backward.comparisons.append(comparison := Comparison(checksum, sums, None if node is None else type(node)))
            backward.unpacked.append(comparison)
            if current_node is None:
                self._unattributed.append((comparison, meta_like(values)))

    def attribute(self, node: Node) -> None:
        """Assign the latest comparisons to `node`, which has just run. Only torch 1 needs this."""
        while self._unattributed:
            comparison, values = self._unattributed.pop()
            comparison.node_type = type(node)
            if comparison.checksum.is_buffer and may_be_written_by(node, values):
                comparison.sums = comparison.checksum.sums

    def suspect(self, tensors: Iterable[Any], describe: Callable[[], Write]) -> Callable[[], None] | None:
        """Sum the records in these tensors' storages before a suspect gets them. Return what to call after it."""
        return self.suspect_in([key for tensor in tensors for key in memory_keys(tensor)], describe)

    def suspect_in(self, keys: Iterable[int], describe: Callable[[], Write]) -> Callable[[], None] | None:
        """Do the same as `suspect`, given the keys of the storages."""
        records = [saved for key in keys for saved in self._exposed_in(key)]
        if not records:
            return None
        self._sum([saved for saved in records if saved.checksum is None], self.take)
        if not self.is_on:
            return None
        write = describe()
        checksums = {saved: saved.checksum for saved in records if saved.checksum}
        earlier = {saved: it.suspects[-1][1] if it.suspects else None for saved, it in checksums.items()}
        self._sum(earlier, lambda saved, sums: _add_suspect(saved, sums, write))
        return functools.partial(self._sum, earlier, lambda saved, sums: _add_suspect(saved, sums, earlier[saved]))

    def _exposed_in(self, key: int) -> Iterable[Saved]:
        """Yield the records to sum for a suspect. Few are repeated, so a loop of kernels on one weight stays linear."""
        known = 0
        for saved in self._records.intact.newest_first(key) if self._records.may_hold(key) else ():
            known += saved.was_exposed
            if known > _ALWAYS_SUSPECTED:
                return
            saved.was_exposed = True
            if not (saved.is_used_up or saved.ignored_by_backward):
                yield saved

    def _sum(self, records: Iterable[Saved], use: Callable[[Saved, Sums], None]) -> None:
        known: dict[object, Sums | None] = {}
        for saved in records:
            shape = saved.key, geometry(saved.tensor)
            sums = known[shape] = known.get(shape) or sums_of(saved.tensor)
            if sums:
                use(saved, sums)

    def judge(self, backward: Backward, has_failed: bool) -> None:
        """Make the comparisons of a finished backward. After a failure, compare only shapes, and spare the device."""
        self._unattributed, self.unfinished = [], []
        comparable = []
        for comparison in backward.comparisons:
            if not are_comparable(comparison.checksum.sums, comparison.sums):
                comparison.change = math.nan
            elif not has_failed:
                comparable.append(comparison)
        found = changes([(comparison.checksum.sums, comparison.sums) for comparison in comparable])
        for position, change in found.items():
            comparable[position].change = change
        for comparison in backward.unpacked if found else ():
            if comparison.change:
                self._judge_unpacked(backward, comparison)
        for judge in backward.final_checks:
            judge(backward)

    def _judge_unpacked(self, backward: Backward, comparison: Comparison) -> None:
        """Report a changed tensor, but not a buffer whose node is unknown: that very operation may have written it."""
        checksum, node_type = comparison.checksum, comparison.node_type
        function = function_of(node_type) if node_type and issubclass(node_type, FUNCTION_NODE) else None
        allowed = rounding_of(checksum.sums + comparison.sums)
        if not comparison.change > min(allowed, NEGLIGIBLE) or (checksum.is_buffer and node_type is None):
            return
        write = culprit_of(checksum, min(allowed, comparison.change / 2))
        is_own = function is not None and is_made_by(write, function)
        if comparison.change <= (noise_of(checksum.sums) if is_own else allowed):  # as in a reversible block
            if comparison.change > NEGLIGIBLE:
                self._running.forbid_repairs(_SLIGHT.format(where(checksum.place)))
                self._on_blind(_SLIGHT.format(where(checksum.place)))
        elif is_own and checksum.is_buffer:  # a Function may update its own memory bank or statistic
            self._running.forbid_repairs(OWN_WRITE)
            self._on_blind(OWN_WRITE)
        elif not self._is_ignored(write):
            backward.reads.append(comparison.read(write, LOST_UNSEEN))
            self._running.forbid_repairs(_SPOILED)


def _add_suspect(saved: Saved, sums: Sums, write: Write | None) -> None:
    if saved.checksum is not None:
        saved.checksum.suspects = [*saved.checksum.suspects[1 - _MAX_SUSPECTS :], (sums, write)]


def culprit_of(checksum: Checksum, allowed: float) -> Write:
    """Return the last suspect that got the tensor intact. This waits for the device."""
    suspects = [(sums, write) for sums, write in checksum.suspects if are_comparable(checksum.sums, sums)]
    found = changes([(checksum.sums, sums) for sums, _ in suspects])
    intact = [write for position, (_, write) in enumerate(suspects) if found.get(position, 0.0) <= allowed]
    return (intact and intact[-1]) or UNKNOWN_WRITE
