"""An optimizer's parameters get gradient throughout, and no optimizer steps them."""

from __future__ import annotations

from dataclasses import dataclass

from gradsafe_plugins.observe.events import Backward, OptimizerInfo
from gradsafe_plugins.rules.alarm import Alarm

RULE = "optimizer-never-steps"
# With no clear and no other optimizer stepping, fewer backwards than this may be one long accumulation.
_LONGEST_ACCUMULATION = 256


@dataclass
class _Waiting:
    last: Backward
    versions: list[int]
    backwards: int = 0
    was_cleared: bool = False


class OptimizerNeverSteps:
    def __init__(self) -> None:
        self._waiting: dict[OptimizerInfo, _Waiting] = {}

    def on_backward(self, backward: Backward) -> list[OptimizerInfo]:
        """Return the optimizers that have just come under suspicion."""
        suspects = []
        for info in backward.receivers:
            if info.last_step is not None or not info.gradients:
                continue
            if info not in self._waiting:
                self._waiting[info] = _Waiting(backward, _versions(info))
            waiting = self._waiting[info]
            waiting.last = backward
            waiting.backwards += 1
            if _is_trained_otherwise(info, waiting):
                waiting.backwards = 0
            elif not waiting.was_cleared and any(gradient.discarded for gradient in info.gradients):
                waiting.was_cleared = True
                suspects.append(info)
        return suspects

    def check(self, last_watched: int, updates: int) -> list[Alarm]:
        return [
            Alarm(
                RULE,
                info.created or waiting.last.place,
                "{stepped}'s parameters get gradient, but it never steps",
                "call `{stepped}.step()` after its backward, or freeze the parameters and drop the optimizer",
                {"stepped": info},
                backward=waiting.last,
                since=waiting.last.serial,
            )
            for info, waiting in self._waiting.items()
            if info.last_step is None
            and not _is_trained_otherwise(info, waiting)
            and waiting.backwards >= 2
            and waiting.last.iteration >= last_watched - 1
            and (waiting.was_cleared or updates > 1 or waiting.backwards > _LONGEST_ACCUMULATION)
        ]


def _versions(info: OptimizerInfo) -> list[int]:
    return [gradient.parameter._version for gradient in info.gradients]


def _is_trained_otherwise(info: OptimizerInfo, waiting: _Waiting) -> bool:
    """By another optimizer over the same parameters, or by hand."""
    if any(owner.last_step is not None for gradient in info.gradients for owner in gradient.owners):
        return True
    return bool(info.gradients) and _versions(info) != waiting.versions
