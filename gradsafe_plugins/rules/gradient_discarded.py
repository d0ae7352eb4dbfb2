"""The rule `gradient-discarded` finds a `zero_grad` that throws away the earlier micro-batches of an accumulation."""

from __future__ import annotations

from operator import attrgetter
from weakref import WeakKeyDictionary

from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.loop.events import Clip, OptimizerInfo
from gradsafe_plugins.loop.grad_uses import is_grad_mentioned, reaches_an_input
from gradsafe_plugins.rules.orders import MOVED, cleared_after_steps, position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step
from gradsafe_plugins.source.places import line_of
from gradsafe_plugins.source.statements import statement_at

_MESSAGE = "this line threw away the gradient that {stepped} had accumulated from earlier micro-batches"
_ADVICE = "call `zero_grad()` right after `{stepped}.step()`, not before each backward"
_MIN_LOST = 3  # this many backwards must be lost, equally many at each step, since a program may skip a bad batch
_MAX_SITES = 8  # each call site costs a search of the heap
_discarded, _history = attrgetter("discarded"), attrgetter("discarded", "contributions")


class GradientDiscarded(Rule):
    """This rule reports a declared accumulation at once. Otherwise, it waits for several steps that lose gradient."""

    def setup(self) -> None:
        self._may_be_used: dict[object, bool] = {}  # by call site: whether the program may read the gradient itself
        self._weight_versions: WeakKeyDictionary[Backward, int] = WeakKeyDictionary()
        # For each optimizer: how many backwards its last step lost, and how many steps in a row have lost that many.
        self._streaks: WeakKeyDictionary[OptimizerInfo, tuple[int, int]] = WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> None:
        site = backward.identity
        if not now.checks_order or now.accumulation_start < backward.iteration or len(self._may_be_used) > _MAX_SITES:
            return
        if site not in self._may_be_used and any(map(_lost, backward.receivers)):
            self._may_be_used[site] = (
                backward.retains_graph or reaches_an_input(backward, self.gradients) or is_grad_mentioned()
            )
        if self._may_be_used.get(site) is False:
            weights = (item.parameter for info in backward.receivers for item in info.gradients)
            self._weight_versions[backward] = sum(map(version_of, weights)) + self.gradients.aliases

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        if now.accumulation_start < step.iteration:
            earlier = (backward for backward in _lost(optimizer) if backward.iteration < step.iteration)
            lost = [backward for backward in earlier if backward.serial > now.accumulation_serial]
        else:
            lost = self._lost_repeatedly(optimizer) if self._may_be_used else []
        if lost:
            place, first = optimizer.last_clear or step.place, lost[0]
            yield Fault(self, place, _MESSAGE, _ADVICE, {"stepped": optimizer}, backward=first, since=first.serial)

    def _lost_repeatedly(self, optimizer: OptimizerInfo) -> list[Backward]:
        """Return the cleared backwards if each step loses as many, and nothing suggests that this is deliberate."""
        lost = _lost(optimizer)
        is_used = any(backward.applied or self._may_be_used.get(backward.identity, True) for backward in lost)
        have_moved = len(set(map(self._weight_versions.get, (*lost, *optimizer.fresh_backwards()))) - {None}) > 1
        before, steps = self._streaks.pop(optimizer, (0, 0))
        if not lost or is_used or have_moved or _was_inspected(optimizer, lost):
            return []
        steps = steps + 1 if before == len(lost) else 1
        self._streaks[optimizer] = len(lost), steps
        return lost if steps > 1 and steps * len(lost) >= _MIN_LOST else []

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        if position_of("culprit", order) is None:
            return []
        return cleared_after_steps([entry for entry in order if entry.role != "culprit"], names["stepped"], MOVED)


def _lost(optimizer: OptimizerInfo) -> list[Backward]:
    """Return the cleared backwards of the loss that is applied, oldest first. Clearing another loss is no fault."""
    lost: set[Backward] = set()
    for discarded, contributions in set(map(_history, filter(_discarded, optimizer.gradients))):
        applied = {backward.identity for backward in optimizer.fresh(contributions) if backward.place is not None}
        lost.update(backward for backward in discarded if backward.identity in applied)
    return sorted(lost, key=lambda backward: backward.serial)


def _was_inspected(optimizer: OptimizerInfo, lost: list[Backward]) -> bool:
    """Return whether the program may have rejected the gradient for the norm that a clip returned, or put it back."""
    kept = min(backward.serial for backward in optimizer.fresh_backwards())
    is_measured = any(lost[0].serial < clip.serial < kept and _is_result_used(clip) for clip in optimizer.clips)
    is_edited = optimizer.unscaled_at <= kept and any(gradient.is_edited for gradient in optimizer.gradients)
    return is_measured or is_edited or optimizer.has_assigned_gradient()


def _is_result_used(clip: Clip) -> bool:
    line = line_of(clip.place)
    statement = line and statement_at(*line)
    return not (statement and statement.is_call_of("clip"))
