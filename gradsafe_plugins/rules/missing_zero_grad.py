"""A step applies, on top of fresh gradient, gradient that its earlier step applied."""

from __future__ import annotations

from gradsafe_plugins.rules.orders import cleared_after_steps, position_of
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState, Step


class MissingZeroGrad(Rule):
    """Looks for an applied contribution beneath a fresh one."""

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        for contributions in optimizer.distinct_contributions():
            applied = [old for old in contributions if old.serial < optimizer.used_at and optimizer in old.applied]
            if applied and contributions[-1].serial > optimizer.used_at and contributions[-1].place is not None:
                yield Fault(
                    self,
                    step.place,
                    "{stepped}.step() applies again the gradient of its previous step, which was never cleared",
                    "call `{stepped}.zero_grad()` after each step",
                    {"stepped": optimizer},
                    backward=contributions[-1],
                    since=applied[-1].serial,
                )
                return

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        if position_of("culprit", actual) is None:
            return []
        return cleared_after_steps(actual, names["stepped"], "add this clear")
