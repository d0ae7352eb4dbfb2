"""A step applies, on top of fresh gradient, gradient that its earlier step applied."""

from __future__ import annotations

from gradsafe_plugins.observe.events import Step
from gradsafe_plugins.rules.alarm import Alarm

RULE = "missing-zero-grad"


def check(step: Step) -> list[Alarm]:
    optimizer = step.optimizer
    for shares in optimizer.distinct_shares():
        applied = [share for share in shares if share.serial < optimizer.judged_at and optimizer in share.applied]
        if applied and shares[-1].serial > optimizer.judged_at and shares[-1].place is not None:
            return [
                Alarm(
                    RULE,
                    step.place,
                    "{stepped}.step() applies again the gradient of its previous step, which was never cleared",
                    "call `{stepped}.zero_grad()` after each step",
                    {"stepped": optimizer},
                    backward=shares[-1],
                    since=applied[-1].serial,
                )
            ]
    return []
