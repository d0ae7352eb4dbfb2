"""This module counts iterations, and tells controller.py when the window of fully checked ones closes or reopens.

NOTE [ Where an iteration ends ]

An iteration is one pass of the program's loop. Unless the program declares them, they are inferred:

1. A pass ends when, after a step, a line clears or steps the same optimizer again, or runs a backward again with a step
   in between. So two lines that step one optimizer belong to one pass.
2. One line may serve several optimizers in turn, which are *peers*: they are made alike, or one line clears them.
   Such a line may run again within the pass while a peer has yet to step. If an optimizer steps again before any
   peer has, the others were not peers, and the pass has ended after all.
3. A loop like `for _ in range(n_critic)`, which only repeats one update beside another, stays within the pass.

    for batch in batches:          # an iteration
        for agent in agents:       # rule 2
            agent.update(batch)
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Mapping

from gradsafe_plugins.loop.events import OptimizerInfo, next_serial
from gradsafe_plugins.settings import Settings
from gradsafe_plugins.source.loops import is_inner_repeat
from gradsafe_plugins.source.places import line_of

FREE_REOPENINGS = 8  # how often the window may reopen without a pause
REST_PER_WATCHED_ITERATION = 50  # after that, it must first have been closed for this many times its length
MIN_UPDATES = 2  # under gradient accumulation, the window stays open until this many iterations have had a step
# After the window, one iteration in this many is *sampled*: its values are checked. The number is prime, so that the
# samples reach every part of a periodic loop.
SAMPLE_EVERY = 211
_LONGEST_WAIT = 8  # the window stays open for up to this many times its length for an optimizer's first step
_LONGEST_ITERATION = 512  # an iteration ends after this many backwards, so the window closes even if nothing steps
_MOST_REPEATS = 128  # after this many backwards in one pass, an inner loop is taken for the training loop
_MAX_SHAPES = 4096


class Window:
    """The window is the first `check_iters` iterations, and as many again after each change of the loop."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self.open = True
        self.is_sampling = False  # the values of this one iteration are checked, although the window is closed
        self.iteration = 0
        self.accumulation_start = 0  # the first iteration whose gradient the next step should apply
        self.accumulation_serial = 0  # the serial at which the program last declared that accumulation begins
        self.updates = 0  # how many iterations of this window had a step
        self.steps = 0  # counted over the whole run
        self.reopenings = 0
        self.expects_steps = False
        self.opened_at = 0
        self.marked = False  # the program or an adapter declares the iterations, so they are not inferred
        self._settings = settings
        self._turns = 0  # how many steps have run, counting those that a GradScaler skipped
        self._closed_at = 0
        self._held_until = 0
        self._next_sample = 0  # the iteration in which sampling is next switched on or off
        self.shapes: set[object] = set()  # a key for each kind of backward and step so far; a new kind reopens it
        self._peers: set[OptimizerInfo] = set()  # the optimizers that are expected to step in each iteration
        self._newest = 0  # the number of the newest optimizer that had yet to step at a first step in this iteration
        self._has_several = False  # the program has several optimizers
        self._last_backward: object = ()
        # The next five describe the current iteration. `_backwards` maps a call site to `_turns` when it last ran.
        self._backwards: dict[object, int] = {}
        self._backward_count = 0
        self._clears: set[object] = set()
        self._steps: dict[object, int] = {}  # by call site and optimizer, how many optimizers had stepped by then
        self._stepped: set[OptimizerInfo] = set()
        self._last_event: object = None
        self._closing_event: object = None  # the backward or step that ended the previous iteration
        self._accumulates = False

    @property
    def length(self) -> float:
        iterations = self._settings().check_iters
        return math.inf if isinstance(iterations, str) else iterations

    def mark(self, index: int | None, accumulating: bool) -> None:
        """Begin an iteration that the program or an adapter has declared."""
        first = not self.marked and not self._backwards and not self._stepped
        self.marked = True
        self._accumulates |= accumulating
        expected = self.iteration + (not first)
        self._advance()
        self.iteration = expected if index is None else index
        # A resumed run, or a count that restarts, leaves the window as long as it was.
        jump = self.iteration - expected
        self.opened_at += jump
        self._closed_at += jump
        self._held_until += jump
        self._next_sample += jump
        self.accumulation_start = self.accumulation_start + jump if accumulating else self.iteration
        if not accumulating:
            self.accumulation_serial = next_serial()

    def before_backward(self, identity: object) -> None:
        steps = self._backwards.get(identity)
        repeats = steps is not None and ((self._stepped and steps != self._turns) or not self.expects_steps)
        if not self.marked and (
            (repeats and not self._goes_on(identity)) or self._backward_count >= _LONGEST_ITERATION
        ):
            self._advance()
        self._accumulates |= self.expects_steps and identity in self._backwards
        self._backwards[identity] = self._turns
        self._backward_count += 1
        self._last_event = self._last_backward = identity

    def before_clear(self, identity: object, cleared: int, optimizer: OptimizerInfo | None) -> None:
        """Note a `zero_grad`. `cleared` is the id of its module or optimizer."""
        if not self.marked and identity in self._clears and self._stepped:
            if (identity, cleared) in self._clears:
                if not self._goes_on(identity):
                    self._advance()
            elif optimizer and optimizer.last_step is None and optimizer.number <= self._newest:
                self._peers.add(optimizer)
        self._clears.update((identity, (identity, cleared)))

    def forget_peers(self) -> None:
        """Expect no optimizer to step, since a new one has been made and may take another's place."""
        self._peers = set()

    def counts_without_site(self) -> bool:
        """Count a `zero_grad` without its line, if the loop has one backward and one step. Return whether it did."""
        if self.marked or len(self.shapes) > 2:
            return self.marked
        if self._stepped:
            self._advance()
        return True

    def before_step(self, optimizer: OptimizerInfo, identity: object, known: Mapping[int, OptimizerInfo]) -> bool:
        """Return whether the backwards since the last step turn out to have begun a new iteration."""
        if self.marked:
            return False
        key, is_late = (identity, optimizer), False
        if optimizer.last_step is None:
            others = [other for other in list(known.values()) if other.last_step is None and other is not optimizer]
            self._newest = max(other.number for other in (optimizer, *others))
            self._has_several |= len(known) > 1
            self._peers.update(other for other in others if _are_alike(optimizer, other))
        elif key in self._steps and not self._repeats_within(identity):
            if self._peers <= self._stepped:
                self._advance()
            elif is_late := self._steps[key] == len(self._stepped):
                self._peers &= self._stepped
                self.iteration = self.accumulation_start = self.iteration + 1
                self._steps, self._stepped, self._newest = {}, set(), 0
        self._steps[key] = len(self._stepped) + (optimizer not in self._stepped)
        return is_late

    def _goes_on(self, identity: object) -> bool:
        """Return whether a line that runs again is still in the same pass. See NOTE [ Where an iteration ends ]."""
        return bool(self._stepped) and (not self._peers <= self._stepped or self._repeats_within(identity))

    def _repeats_within(self, identity: object) -> bool:
        if not self._has_several or self._backward_count >= _MOST_REPEATS:
            return False
        return _is_inner(identity) and _is_inner(self._last_backward)

    def note_skipped(self, optimizer: OptimizerInfo) -> None:
        """Note a step that a GradScaler has skipped, which ends an iteration too."""
        self._turns += 1
        self._stepped.add(optimizer)

    def after_step(self, optimizer: OptimizerInfo, identity: object) -> None:
        self.steps += 1
        self._turns += 1
        self.updates += not self._stepped
        self._stepped.add(optimizer)
        self.expects_steps = True
        self._last_event = identity

    def _advance(self) -> None:
        self.iteration += 1
        self.accumulation_start = self.accumulation_start if self.marked else self.iteration
        self._closing_event, self._newest = self._last_event, 0
        self._backwards, self._clears, self._stepped, self._steps, self._backward_count = {}, set(), set(), {}, 0

    def is_new(self, shape: object) -> bool:
        """Return whether this kind of backward or step has not been seen before, and remember it."""
        if shape in self.shapes:
            return False
        if len(self.shapes) < _MAX_SHAPES:
            self.shapes.add(shape)
        return True

    def _done(self, after_event: bool) -> int:
        """Return how many iterations are complete."""
        return self.iteration + (after_event and not self.marked and self._last_event == self._closing_event)

    def toggles_sampling(self, after_event: bool) -> bool:
        """Begin or end a sampled iteration if it is time, and return whether it was."""
        if self.iteration + 1 < self._next_sample or (done := self._done(after_event)) < self._next_sample:
            return False
        self.is_sampling = not self.is_sampling
        self._next_sample = done + (1 if self.is_sampling else SAMPLE_EVERY - 1)
        return True

    def sample_next(self) -> None:
        if not self.is_sampling:
            self._next_sample = self.iteration + 1

    def is_over(self, after_event: bool = False) -> bool:
        done = self._done(after_event)
        if done < max(self.opened_at + self.length, self._held_until):
            return False
        waits_for_updates = self._accumulates and self.updates < MIN_UPDATES
        return not waits_for_updates or done >= self.opened_at + self.length + 2 * _LONGEST_ITERATION

    def may_wait(self) -> bool:
        """Return whether to wait for an optimizer's first step, in case an inner loop was counted as iterations."""
        return not self.marked and not self.reopenings and self.iteration < self.opened_at + _LONGEST_WAIT * self.length

    def hold(self, iterations: int) -> None:
        """Keep the window open for that many further iterations."""
        self._held_until = max(self._held_until, self.iteration + 1 + iterations)

    def close(self) -> None:
        self.open = self.is_sampling = False
        self._closed_at, self._next_sample = self.iteration, self.iteration + SAMPLE_EVERY

    def restart(self) -> None:
        self.open, self.updates = True, 0
        self.opened_at = self.iteration + bool(self._backwards or self._stepped)

    def reopen(self) -> bool:
        """Open the window again, unless it has reopened too often. Return whether it did."""
        rested = self.iteration - self._closed_at >= REST_PER_WATCHED_ITERATION * self.length
        if self.reopenings >= FREE_REOPENINGS and not rested:
            return False
        self.open = True
        self.reopenings += 1
        self.updates = 0
        # The iteration under way began outside the window, so it does not count.
        self.opened_at = self.iteration + 1
        return True


def _are_alike(one: OptimizerInfo, other: OptimizerInfo) -> bool:
    """Return whether one line made both or, if they are older than the checker, their parameters have equal shapes."""
    if one.created or other.created:
        return line_of(one.created) == line_of(other.created)
    return [item.shape for item in one.parameters()] == [item.shape for item in other.parameters()]


@functools.lru_cache(maxsize=256)
def _is_inner(identity: tuple[Any, ...]) -> bool:
    return is_inner_repeat(list(zip(identity[::2], identity[1::2])))
