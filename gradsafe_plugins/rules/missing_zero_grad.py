"""The rule `missing-zero-grad` finds a step that applies, along with new gradient, the gradient of an earlier step."""

from __future__ import annotations

from gradsafe_plugins.rules.orders import cleared_after_steps, position_of
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState, Step

_MESSAGE = "{stepped}.step() applies again the gradient of its previous step, which was never cleared"
_ADVICE = "call `{stepped}.zero_grad()` after each step"


class MissingZeroGrad(Rule):
    """This rule looks for a `.grad` that holds both a backward that was already applied and a new one."""

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        # Each item lists the backwards that have added to some `.grad` since it was last cleared, oldest first.
        for backwards in optimizer.distinct_contributions():
            applied = [old for old in backwards if old.serial < optimizer.used_at and optimizer in old.applied]
            if applied and backwards[-1].serial > optimizer.used_at and backwards[-1].place is not None:
                new, since = backwards[-1], applied[-1].serial
                return [Fault(self, step.place, _MESSAGE, _ADVICE, {"stepped": optimizer}, backward=new, since=since)]
        return ()

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        return [] if position_of("culprit", order) is None else cleared_after_steps(order, names["stepped"], "add this")
