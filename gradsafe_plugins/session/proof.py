"""The checks around a backward that, with the readers' own, decide whether its repairs are exact."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from gradsafe_plugins._torch.engine import in_forward_mode, may_have_built_a_graph
from gradsafe_plugins.ledger.events import Backward, Read
from gradsafe_plugins.ledger.graph import roots_of
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.plan import Phase

_TANGENTS = "forward-mode AD is on, and its tangents are saved where gradsafe cannot copy them"
_UNHOOKED = (
    "part of the graph was built where gradsafe has no hooks, such as on another thread, "
    "and reads a tensor that was written in a way that PyTorch may not notice"
)
_UNWATCHED_STEP = "the graph is older than a step that was taken while gradsafe was not watching"


class Proof:
    """Raises doubts about what neither a record nor a reader answers for."""

    def __init__(self, ledger: Ledger, course: Course) -> None:
        self._ledger = ledger
        self._saves = ledger.saves
        self._running = ledger.running
        self._course = course
        self._taps = course.taps
        self._may_predate = may_have_built_a_graph()
        self._doubt = -2, ""  # the last one that concerned any repair, with its iteration
        self._repairs: tuple[int, list[Read]] = -2, []
        self._newest_reader = 0  # at the last backward
        self._doubted_lines: dict[object, str] = {}  # these two: of the whole run
        self._guilty_lines: set[object] = set()

    def before(self, backward: Backward, inputs: Sequence[Any]) -> None:
        """While the graph still holds its slots."""
        self._rejoin(backward.iteration)
        overwrites = self._ledger.before_backward()
        if self._ledger.history.faulty and not self._taps.hooks.is_blocked:
            find_needed = functools.partial(self._course.adoption.damaged_among, roots_of(backward.outputs), inputs)
            self._ledger.history.prove_faults(self._guilty_lines, find_needed)
        if self._ledger.aliases.while_graph_waited:
            self._course.note_write_through_alias()
        if backward.creates_graph and self._course.can.stock_slots and self._saves.has_changed_flags():
            follow = functools.partial(self._taps.slots.follow_changed_flags, roots_of(backward.outputs))
            self._taps.hooks.without_ours(follow)
        if overwrites.all or self._ledger.history.has_copies:
            self._check_unhooked_slots(backward, overwrites.silent)
        may_repair = overwrites.all or self._course.phase is Phase.PATCHED or self._taps.regions.has_repairs
        if may_repair and self._ledger.suspects.expects_silent_writes and self._taps.tripwire.is_armed:
            self._taps.stale_slots.vouch_for(roots_of(backward.outputs))

    def _rejoin(self, iteration: int) -> None:
        """A new call site can split an iteration. With the same readers still waiting, it is the same one."""
        history = self._ledger.history
        if history.waiting and history.newest_reader == self._newest_reader:
            if self._doubt[0] == iteration - 1:
                self._doubt = iteration, self._doubt[1]
            if self._repairs[0] == iteration - 1:
                self._repairs = iteration, self._repairs[1]
        self._newest_reader = history.newest_reader

    def after(self, backward: Backward) -> None:
        """A doubt also counts against the repairs of the iteration's other backwards, which let it get this far."""
        self._doubted_lines.update(backward.doubted_lines.items())
        if None in backward.doubts:
            self._doubt = backward.iteration, backward.doubts[None]
            if not backward.faulty_reads and self._repairs[0] == backward.iteration:
                backward.reads.extend(self._repairs[1])
        faulty = backward.faulty_reads
        if not faulty:
            return
        self._repairs = backward.iteration, faulty
        if self._ledger.history.newest_reader:
            self._guilty_lines.update(read.culprit for read in faulty)
        if self._doubt[0] == backward.iteration:
            self._running.doubt(self._doubt[1])
        if in_forward_mode():
            self._running.doubt(_TANGENTS)
        if any(0 < read.serial < self._ledger.history.unlogged_step for read in backward.reads):
            self._running.doubt(_UNWATCHED_STEP)
        if self._course.phase is Phase.WATCHING:
            self._taps.readers.note_leaves(gradient.parameter for gradient in self._ledger.gradients.refresh())
        self._taps.readers.doubt_leaf_hooks()
        backward.refuse_doubtful_repairs()
        # The line has turned out to be a fault, so the gradients that were let through then cannot be trusted.
        for read in faulty if self._doubted_lines else ():
            if read.culprit in self._doubted_lines:
                read.refuse_repair(f"in an earlier iteration {self._doubted_lines[read.culprit]}")

    def _check_unhooked_slots(self, backward: Backward, silent: set[int]) -> None:
        aliases, hooks = self._ledger.aliases, self._taps.hooks
        may_be_unhooked = aliases.expects_unhooked or self._may_predate or hooks.was_disabled
        others = aliases.keys() if self._course.plan.hooks_everywhere and may_be_unhooked else set()
        keys = silent | self._ledger.history.faulty.keys() | others
        if not keys:
            return
        blind, rewindable = hooks.is_blocked, self._ledger.history.changes.keys()
        keys |= rewindable
        roots = roots_of(backward.outputs)
        unhooked = keys if blind else self._course.adoption.unhooked_among(roots, keys)
        is_unsure = not unhooked.isdisjoint(silent | others)
        if is_unsure and not (self._taps.tripwire.is_armed and self._taps.stale_slots.vouch_for(roots)):
            for key in unhooked & silent:
                self._running.doubt(_UNHOOKED, key)
            if unhooked & others and not blind:
                self._running.doubt(_UNHOOKED)
        self._ledger.readings.rewinder.let_linger(unhooked.isdisjoint(rewindable) and len(self._running.backwards) == 1)
