"""Inside an accumulation window that the framework declares, a clear throws earlier micro-batches away."""

from __future__ import annotations

from gradsafe_plugins.observe.events import Step
from gradsafe_plugins.rules.alarm import Alarm

RULE = "gradient-discarded"


def check(step: Step, window_start: int) -> list[Alarm]:
    """`window_start` is the iteration that began this accumulation window."""
    optimizer = step.optimizer
    if window_start >= step.iteration:
        return []
    for gradient in optimizer.gradients:
        # Only the loss that is applied counts: clearing what another loss left behind is right.
        applied = {share.identity for share in gradient.fresh_for(optimizer) if share.place is not None}
        for lost in gradient.discarded:
            if lost.identity in applied and window_start <= lost.iteration < step.iteration:
                return [
                    Alarm(
                        RULE,
                        optimizer.last_clear or step.place,
                        "a clear threw away the gradient that {stepped} had accumulated from earlier micro-batches",
                        "clear right after `{stepped}.step()`, not before the backward",
                        {"stepped": optimizer},
                        backward=lost,
                        since=lost.serial,
                    )
                ]
    return []
