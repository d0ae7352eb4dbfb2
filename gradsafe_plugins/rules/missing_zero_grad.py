"""A step applies, on top of fresh gradient, gradient that its earlier step applied."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins.loop.events import Step
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, cleared_after_steps, position_of


class MissingZeroGrad(Rule):
    """Looks for an applied contribution beneath a fresh one."""

    name = "missing-zero-grad"

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        for contributions in optimizer.distinct_contributions():
            applied = [old for old in contributions if old.serial < optimizer.used_at and optimizer in old.applied]
            if applied and contributions[-1].serial > optimizer.used_at and contributions[-1].place is not None:
                yield Alarm(
                    self,
                    step.place,
                    "{stepped}.step() applies again the gradient of its previous step, which was never cleared",
                    "call `{stepped}.zero_grad()` after each step",
                    {"stepped": optimizer},
                    backward=contributions[-1],
                    since=applied[-1].serial,
                )
                return

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps(actual, names["stepped"], "add this clear")
