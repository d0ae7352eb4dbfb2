"""Inside an accumulation that the framework declares, a clear throws earlier micro-batches away."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins.ledger.events import Step
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, cleared_after_steps, position_of


class GradientDiscarded(Rule):
    """Looks for a cleared share that belongs to the accumulation which a step ends."""

    name = "gradient-discarded"

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        if not now.checks_order or now.accumulation_start >= step.iteration:
            return
        for gradient in optimizer.gradients:
            # Only the loss that is applied counts: clearing what another loss left behind is right.
            applied = {share.identity for share in gradient.fresh_for(optimizer) if share.place is not None}
            for lost in gradient.discarded:
                is_earlier_batch = now.accumulation_start <= lost.iteration < step.iteration
                if lost.identity in applied and is_earlier_batch and lost.serial > now.accumulation_serial:
                    yield Alarm(
                        self,
                        optimizer.last_clear or step.place,
                        "a clear threw away the gradient that {stepped} had accumulated from earlier micro-batches",
                        "clear right after `{stepped}.step()`, not before the backward",
                        {"stepped": optimizer},
                        backward=lost,
                        since=lost.serial,
                    )
                    return

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps([item for item in actual if item.role != "culprit"], names["stepped"], "moved here")


RULE = GradientDiscarded
