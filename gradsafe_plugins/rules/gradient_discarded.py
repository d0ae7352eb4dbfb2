"""A clear throws away the earlier micro-batches of an accumulation."""

from __future__ import annotations

import operator
import weakref

from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.loop.events import Backward, Clip, Step
from gradsafe_plugins.loop.grad_uses import is_grad_mentioned, reaches_an_input
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.rules.orders import cleared_after_steps, position_of
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState
from gradsafe_plugins.source.places import line_of
from gradsafe_plugins.source.statements import statement_at

_LEAST_LOST = 3  # backwards, over steps that each lose equally many; a bad batch is skipped now and then
_MAX_SITES = 8  # each costs a search of the heap
_discarded, _history = operator.attrgetter("discarded"), operator.attrgetter("discarded", "contributions")


class GradientDiscarded(Rule):
    """Looks for cleared gradient of the loss that a step applies. Where no accumulation is declared, it needs more."""

    def setup(self) -> None:
        self._is_read: dict[object, bool] = {}  # by call site that has lost gradient: whether it may have had a use
        self._versions: weakref.WeakKeyDictionary[Backward, int] = weakref.WeakKeyDictionary()  # of its weights
        # For each optimizer: how many backwards its last step lost, and how many steps in a row did.
        self._streaks: weakref.WeakKeyDictionary[OptimizerInfo, tuple[int, int]] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        site = backward.identity
        if not now.checks_order or now.accumulation_start < backward.iteration or len(self._is_read) > _MAX_SITES:
            return ()
        if site not in self._is_read and any(map(_lost, backward.receivers)):
            self._is_read[site] = (
                backward.retains_graph or reaches_an_input(backward, self.gradients) or is_grad_mentioned()
            )
        if self._is_read.get(site) is False:
            weights = (item.parameter for info in backward.receivers for item in info.gradients)
            self._versions[backward] = sum(map(version_of, weights)) + self.gradients.aliases
        return ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        if now.accumulation_start < step.iteration:
            began, before = now.accumulation_serial, step.iteration
            lost = [
                backward for backward in _lost(optimizer) if backward.serial > began and backward.iteration < before
            ]
        else:
            lost = self._lost_repeatedly(optimizer) if self._is_read else []
        if lost:
            yield Fault(
                self,
                optimizer.last_clear or step.place,
                "a clear threw away the gradient that {stepped} had accumulated from earlier micro-batches",
                "clear right after `{stepped}.step()`, not before the backward",
                {"stepped": optimizer},
                backward=lost[0],
                since=lost[0].serial,
            )

    def _lost_repeatedly(self, optimizer: OptimizerInfo) -> list[Backward]:
        lost = _lost(optimizer)
        is_used = any(backward.applied or self._is_read.get(backward.identity, True) for backward in lost)
        have_moved = len(set(map(self._versions.get, (*lost, *optimizer.fresh_backwards()))) - {None}) > 1
        if not lost or is_used or have_moved or _was_looked_at(optimizer, lost):
            self._streaks.pop(optimizer, None)
            return []
        before, steps = self._streaks.get(optimizer, (0, 0))
        steps = steps + 1 if before == len(lost) else 1
        self._streaks[optimizer] = len(lost), steps
        return lost if steps > 1 and steps * len(lost) >= _LEAST_LOST else []

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps([item for item in actual if item.role != "culprit"], names["stepped"], "moved here")


def _lost(optimizer: OptimizerInfo) -> list[Backward]:
    """Oldest first. Only the loss that is applied counts: clearing what another loss left behind is right."""
    lost: set[Backward] = set()
    for discarded, contributions in set(map(_history, filter(_discarded, optimizer.gradients))):
        applied = {backward.identity for backward in optimizer.fresh(contributions) if backward.place is not None}
        lost.update(backward for backward in discarded if backward.identity in applied)
    return sorted(lost, key=lambda backward: backward.serial)


def _was_looked_at(optimizer: OptimizerInfo, lost: list[Backward]) -> bool:
    """A clip returns the norm, by which a batch may be turned down; and an edit may put the lost gradient back."""
    kept = min(backward.serial for backward in optimizer.fresh_backwards())
    is_measured = any(lost[0].serial < clip.serial < kept and _is_result_used(clip) for clip in optimizer.clips)
    is_unscaled = optimizer.unscaled_at > kept
    is_edited = not is_unscaled and any(gradient.is_edited for gradient in optimizer.gradients)
    return is_measured or is_edited or optimizer.has_assigned_gradient()


def _is_result_used(clip: Clip) -> bool:
    line = line_of(clip.place)
    statement = line and statement_at(*line)
    return not (statement and statement.is_call_of("clip"))
