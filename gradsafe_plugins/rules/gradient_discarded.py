"""A clear throws away the earlier micro-batches of an accumulation."""

from __future__ import annotations

import weakref
from typing import Iterable

from torch import nn

from gradsafe_plugins.ledger.events import Backward, Step
from gradsafe_plugins.ledger.graph import leaf_of, nodes_in, roots_of
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.replicas import Replicas
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, cleared_after_steps, position_of

_LEAST_LOST = 3  # backwards, over steps that each lose equally many; a bad batch is skipped now and then
_MAX_SITES = 256


class GradientDiscarded(Rule):
    """Looks for a cleared share of the loss that a step applies. Where no accumulation is declared, it needs more."""

    name = "gradient-discarded"

    def __init__(self, ledger: Ledger, replicas: Replicas) -> None:
        super().__init__(ledger, replicas)
        self._has_other_use: dict[object, bool] = {}  # by call site
        # For each optimizer: how many backwards its last step lost, and how many steps in a row did.
        self._streaks: weakref.WeakKeyDictionary[OptimizerInfo, tuple[int, int]] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        is_new = now.checks_order and backward.identity not in self._has_other_use
        if is_new and len(self._has_other_use) < _MAX_SITES and any(_lost(info) for info in backward.receivers):
            self._has_other_use[backward.identity] = _may_have_other_use(backward)
        return ()

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        if not now.checks_order:
            return
        if now.accumulation_start < step.iteration:
            began, before = now.accumulation_serial, step.iteration
            lost = [share for share in _lost(optimizer) if share.serial > began and share.iteration < before]
        else:
            lost = self._lost_as_a_habit(optimizer) if self._has_other_use else []
        if lost:
            yield Alarm(
                self,
                optimizer.last_clear or step.place,
                "a clear threw away the gradient that {stepped} had accumulated from earlier micro-batches",
                "clear right after `{stepped}.step()`, not before the backward",
                {"stepped": optimizer},
                backward=lost[0],
                since=lost[0].serial,
            )

    def _lost_as_a_habit(self, optimizer: OptimizerInfo) -> list[Backward]:
        lost = _lost(optimizer)
        is_used = any(share.applied or self._has_other_use.get(share.identity, True) for share in lost)
        if not lost or is_used or _was_looked_at(optimizer, lost):
            self._streaks.pop(optimizer, None)
            return []
        before, steps = self._streaks.get(optimizer, (0, 0))
        steps = steps + 1 if before == len(lost) else 1
        self._streaks[optimizer] = len(lost), steps
        return lost if steps > 1 and steps * len(lost) >= _LEAST_LOST else []

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps([item for item in actual if item.role != "culprit"], names["stepped"], "moved here")


def _lost(optimizer: OptimizerInfo) -> list[Backward]:
    """Oldest first. Only the loss that is applied counts: clearing what another loss left behind is right."""
    lost: set[Backward] = set()
    for discarded, shares in {(item.discarded, item.shares) for item in optimizer.gradients if item.discarded}:
        applied = {share.identity for share in optimizer.fresh(shares) if share.place is not None}
        lost.update(share for share in discarded if share.identity in applied)
    return sorted(lost, key=lambda share: share.serial)


def _may_have_other_use(backward: Backward) -> bool:
    """As in an attack, which wants an input's gradient, or in code that reads `.grad` before it clears."""
    assert backward.place is not None
    if backward.retains_graph or any("grad" in code.co_names for code, _ in backward.place[0][:2]):
        return True
    leaves = (leaf for leaf in map(leaf_of, nodes_in(roots_of(backward.outputs))) if leaf is not None)
    return not all(isinstance(leaf, nn.Parameter) for leaf in leaves)


def _was_looked_at(optimizer: OptimizerInfo, lost: list[Backward]) -> bool:
    """A clip returns the norm, by which a batch may be turned down; and an edit may put the lost gradient back."""
    kept = min(share.serial for share in optimizer.fresh_backwards())
    is_measured = any(lost[0].serial < clip.serial < kept for clip in optimizer.clips)
    is_unscaled = optimizer.unscaled_at > kept
    return is_measured or (not is_unscaled and any(gradient.is_edited for gradient in optimizer.gradients))


RULE = GradientDiscarded
