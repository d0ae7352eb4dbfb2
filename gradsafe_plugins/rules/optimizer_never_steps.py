"""The rule `optimizer-never-steps` finds an optimizer whose parameters keep getting gradient that nothing applies."""

from __future__ import annotations

from dataclasses import dataclass

from gradsafe_plugins._torch.tensors import version_of
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState

_MESSAGE = "{stepped}'s parameters get gradient, but it never steps"
_ADVICE = "call `{stepped}.step()` after its backward, or freeze the parameters and drop the optimizer"
_HINT = "{stepped} gets gradient but has not stepped yet"
_MAX_ACCUMULATION = 256  # with no `zero_grad` and no other step, fewer backwards may be one long accumulation


@dataclass
class _Waiting:
    """This describes an optimizer that has had gradient, but no step."""

    last: Backward  # the latest backward that gave it gradient
    versions: list[int]  # the versions of its parameters at its first backward
    backwards: int = 0
    was_cleared: bool = False


class OptimizerNeverSteps(Rule):
    """This rule follows each optimizer until its first step, and decides at exit."""

    def setup(self) -> None:
        self._waiting: dict[OptimizerInfo, _Waiting] = {}
        self._last_iteration = 0

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if not now.checks_order:
            return
        self._last_iteration = backward.iteration
        self._waiting = {info: item for info, item in self._waiting.items() if info.last_step is None}
        for info in backward.receivers:
            if info.last_step is None and info.gradients:
                waiting = self._waiting.get(info) or self._waiting.setdefault(info, _Waiting(backward, _versions(info)))
                waiting.last = backward
                waiting.backwards += 1
                if _is_trained_otherwise(info, waiting):
                    waiting.backwards = 0
                elif not waiting.was_cleared:
                    waiting.was_cleared = any(gradient.discarded for gradient in info.gradients)

    def at_exit(self, now: RunState) -> Faults:
        for info, waiting in list(self._waiting.items()):
            last, place = waiting.last, info.created or waiting.last.place
            is_current = waiting.backwards >= 2 and last.iteration >= self._last_iteration - 1
            is_overdue = waiting.was_cleared or now.updates > 1 or waiting.backwards > _MAX_ACCUMULATION
            if info.last_step is None and is_current and is_overdue and not _is_trained_otherwise(info, waiting):
                roles = {"stepped": info}
                yield Fault(self, place, _MESSAGE, _ADVICE, roles, backward=last, since=last.serial, hint=_HINT)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        return [*order, TimelineEntry("step", None, [names["stepped"]], note="add this step")]


def _versions(info: OptimizerInfo) -> list[int]:
    return [version_of(gradient.parameter) for gradient in info.gradients]


def _is_trained_otherwise(info: OptimizerInfo, waiting: _Waiting) -> bool:
    """Return whether another optimizer steps the same parameters, or the program updates them by hand."""
    if any(owner.last_step is not None for gradient in info.gradients for owner in gradient.owners):
        return True
    return bool(info.gradients) and _versions(info) != waiting.versions
