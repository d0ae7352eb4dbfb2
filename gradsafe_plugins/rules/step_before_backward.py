"""An optimizer step overwrites weights that a later backward reads."""

from __future__ import annotations

from gradsafe_plugins.observe.events import Backward, OptimizerInfo, Read, Step
from gradsafe_plugins.rules.alarm import Alarm

RULE = "step-before-backward"


def check(step: Step, reads: list[Read], backward: Backward) -> Alarm:
    loss = next((read.loss for read in reads if read.loss), "")
    message = "{stepped}.step() overwrote weights that a later backward still needed"
    return Alarm(
        RULE,
        step.place,
        f"{message}; it cannot be repaired: {loss}" if loss else message,
        _advice(step, backward),
        {"stepped": step.optimizer},
        operation="step",
        victims=reads,
        backward=backward,
        since=min(read.serial for read in reads) or step.serial,
        stops=bool(loss),
        stock_raises=any(read.stock_raises for read in reads),
    )


def shares_parameters(stepped: OptimizerInfo, backward: Backward) -> bool:
    return any(
        owner is not stepped and owner in backward.receivers
        for gradient in stepped.gradients
        for owner in gradient.owners
    )


def _advice(step: Step, backward: Backward) -> str:
    if not backward.accumulates:
        return "take this gradient before {stepped}.step(), and assign it after"
    if shares_parameters(step.optimizer, backward):
        return (
            "the optimizers share parameters, so take each one's gradients with `torch.autograd.grad` before any "
            "step; then assign `.grad` and step, one optimizer at a time"
        )
    return (
        "step {stepped} after that backward, and restrict the backward with `inputs=` to the parameters it is meant "
        "for: moving the step alone would add that loss to {stepped}'s gradient. "
        "Or run the forward again after the step"
    )
