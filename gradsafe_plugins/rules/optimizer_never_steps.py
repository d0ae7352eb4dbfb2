"""An optimizer's parameters get gradient throughout, and no optimizer steps them."""

from __future__ import annotations

from dataclasses import dataclass

from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import without_roles
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState

# With no clear and no other optimizer stepping, fewer backwards than this may be one long accumulation.
_LONGEST_ACCUMULATION = 256


@dataclass
class _Waiting:
    """An optimizer that has had gradient and no step."""

    last: Backward
    versions: list[int]
    backwards: int = 0
    was_cleared: bool = False


class OptimizerNeverSteps(Rule):
    """Follows each optimizer until its first step, and decides at exit."""

    def setup(self) -> None:
        self._waiting: dict[OptimizerInfo, _Waiting] = {}
        self._last_watched = 0  # iteration

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not now.checks_order:
            return ()
        self._last_watched = backward.iteration
        self._waiting = {info: item for info, item in self._waiting.items() if info.last_step is None}
        for info in backward.receivers:
            if info.last_step is not None or not info.gradients:
                continue
            waiting = self._waiting.get(info) or self._waiting.setdefault(info, _Waiting(backward, _versions(info)))
            waiting.last = backward
            waiting.backwards += 1
            if _is_trained_otherwise(info, waiting):
                waiting.backwards = 0
            elif not waiting.was_cleared:
                waiting.was_cleared = any(gradient.discarded for gradient in info.gradients)
        return ()

    def at_exit(self, now: RunState) -> Faults:
        return [
            Fault(
                self,
                info.created or waiting.last.place,
                "{stepped}'s parameters get gradient, but it never steps",
                "call `{stepped}.step()` after its backward, or freeze the parameters and drop the optimizer",
                {"stepped": info},
                backward=waiting.last,
                since=waiting.last.serial,
                hint="{stepped} gets gradient but has not stepped yet",
            )
            for info, waiting in self._waiting.items()
            if info.last_step is None
            and not _is_trained_otherwise(info, waiting)
            and waiting.backwards >= 2
            and waiting.last.iteration >= self._last_watched - 1
            and (waiting.was_cleared or now.updates > 1 or waiting.backwards > _LONGEST_ACCUMULATION)
        ]

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        return [*without_roles(actual), TimelineEntry("step", None, [names["stepped"]], note="add this step")]


def _versions(info: OptimizerInfo) -> list[int]:
    return [version_of(gradient.parameter) for gradient in info.gradients]


def _is_trained_otherwise(info: OptimizerInfo, waiting: _Waiting) -> bool:
    """By another optimizer over the same parameters, or by hand."""
    if any(owner.last_step is not None for gradient in info.gradients for owner in gradient.owners):
        return True
    return bool(info.gradients) and _versions(info) != waiting.versions
