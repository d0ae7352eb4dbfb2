"""A step has no fresh gradient, from a backward or assigned by hand."""

from __future__ import annotations

from gradsafe_plugins.observe.events import Step
from gradsafe_plugins.observe.gradients import Gradient
from gradsafe_plugins.observe.tensors import is_all_zero
from gradsafe_plugins.rules.alarm import Alarm

RULE = "step-without-gradient"


def check(step: Step) -> list[Alarm]:
    optimizer = step.optimizer
    gradients = optimizer.gradients
    if any(share.place is not None for gradient in gradients for share in gradient.fresh_for(optimizer)):
        return []
    # A closure that runs no backward skips its batch, or serves an optimizer that needs no gradient.
    if step.has_closure or not any(gradient.parameter.requires_grad for gradient in gradients):
        return []
    if step.has_arguments and optimizer.is_home_made:
        return []  # it may be handed its gradients
    if any(_is_fresh_by_hand(gradient, step) for gradient in gradients):
        return []
    cleared = any(gradient.discarded for gradient in gradients)
    return [
        Alarm(
            RULE,
            step.place,
            "{stepped}.step() has no fresh gradient" + (": it was cleared after backward" if cleared else ""),
            "keep the order: clear, backward, step. If the order is right, "
            "the loss does not depend on {stepped}'s parameters: look for a `detach()` or a replaced layer",
            {"stepped": optimizer},
            since=max(optimizer.judged_at, 0) + 1,
        )
    ]


def _is_fresh_by_hand(gradient: Gradient, step: Step) -> bool:
    grad = gradient.parameter.grad
    if grad is None:
        return False
    if gradient.fresh_for(step.optimizer) and not gradient.discarded:
        return True
    # Zeros assigned over a backward's gradient are a clear; values in a cleared tensor came by a way we cannot see.
    return (not gradient.shares or bool(gradient.fresh_for(step.optimizer))) and not is_all_zero(grad)
