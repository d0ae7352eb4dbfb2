"""A step has no fresh gradient, from a backward or assigned by hand."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins.loop.events import Step
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import Gradient, OptimizerInfo
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule

_LEAST_CLEARED = 4  # steps in a row
_NOTHING_FRESH = "{stepped}.step() has no fresh gradient"
_KEEP_ORDER = (
    "keep the order: clear, backward, step. If the order is right, "
    "the loss does not depend on {stepped}'s parameters: look for a `detach()` or a replaced layer"
)
_SWAPPED = "{stepped}.step() has no gradient for a parameter that was swapped in: the one that it replaced got it"
_SWAP_LATER = "replace parameters after the step, and in the model as well as in {stepped}"


class StepWithoutGradient(Rule):
    """Looks for a fresh contribution, unless the optimizer has other ways to its update."""

    name = "step-without-gradient"

    def __init__(self, loop: Loop, replicas: Replicas) -> None:
        super().__init__(loop, replicas)
        # By optimizer and line, once that has applied gradient: in how many steps in a row it was cleared too early.
        self._cleared: dict[object, int] = {}

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        if step.has_swapped:
            message, advice = _SWAPPED, _SWAP_LATER
        else:
            line = optimizer.number, step.identity
            if _has_backward_gradient(optimizer):
                self._cleared[line] = 0
                return
            cleared = any(gradient.discarded for gradient in optimizer.gradients)
            if line in self._cleared:
                # It may skip a batch on purpose, or replay a CUDA graph. Only repeated clears are a fault.
                is_lost = cleared and not optimizer.has_assigned_gradient()
                self._cleared[line] = self._cleared[line] + 1 if is_lost else 0
                if self._cleared[line] < _LEAST_CLEARED:
                    return
            if _may_do_without(step):
                return
            if any(_is_fresh_by_hand(gradient, step) for gradient in optimizer.gradients):
                self._cleared.setdefault(line, 0)
                return
            message, advice = _NOTHING_FRESH + (": it was cleared after backward" if cleared else ""), _KEEP_ORDER
        if _may_do_without(step):
            return
        yield Alarm(self, step.place, message, advice, {"stepped": optimizer}, since=optimizer.used_at + 1)

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        name = names["stepped"]
        own = {entry.kind: entry for entry in actual if entry.kind == "forward" or name in entry.optimizers}
        kinds = ["clear", "forward", "backward", *(kind for kind in ("unscale", "clip") if kind in own), "step"]
        entries = (own.get(kind, TimelineEntry(kind)) for kind in kinds)
        return [replace(entry, optimizers=[name] * (entry.kind != "forward"), role=None) for entry in entries]


def _has_backward_gradient(optimizer: OptimizerInfo) -> bool:
    fresh = (optimizer.fresh(gradient.contributions) for gradient in optimizer.gradients)
    return any(backward.place is not None for contributions in fresh for backward in contributions)


def _may_do_without(step: Step) -> bool:
    optimizer = step.optimizer
    # A closure that runs no backward skips its batch, or serves an optimizer that needs no gradient.
    if step.has_closure or not any(parameter.requires_grad for parameter in optimizer.parameters()):
        return True
    if not optimizer.is_home_made:
        return False
    # It may be handed its gradients, or run a backward itself, which only its first step will show.
    may_get_its_own = step.has_arguments or optimizer.runs_backward or optimizer.last_step is None
    return may_get_its_own or optimizer.may_need_no_gradient


def _is_fresh_by_hand(gradient: Gradient, step: Step) -> bool:
    grad = gradient.parameter.grad
    if grad is None:
        return False
    if gradient.fresh_for(step.optimizer) and not gradient.discarded:
        return True
    # Zeros assigned over a backward's gradient are a clear; values in a cleared tensor came by a way we cannot see.
    return (not gradient.contributions or bool(gradient.fresh_for(step.optimizer))) and not is_all_zero(grad)
