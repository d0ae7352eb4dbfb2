"""An optimizer step overwrites weights that a later backward reads."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.shards import LOST_SHARDED
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import (
    Alarm,
    Moment,
    Rule,
    by_culprit,
    loss_among,
    only_for,
    position_of,
    with_loss,
    without_roles,
)

# `inputs=` and `autograd.grad`, which the other advice relies on, do not work on sharded weights.
_IF_SHARDED = "run the forward again after the step, or run every backward that reads these weights before it"


class StepBeforeBackward(Rule):
    """Reports each step whose update a backward met."""

    name = "step-before-backward"

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        for write, reads in by_culprit(backward, steps=True):
            step = write.step
            assert step is not None
            yield Alarm(
                self,
                step.place,
                with_loss("{stepped}.step() overwrote weights that a later backward still needed", reads),
                _IF_SHARDED if loss_among(reads) == LOST_SHARDED else _advice(step, backward),
                {"stepped": step.optimizer},
                operation="step",
                victims=reads,
                backward=backward,
                since=min(read.serial for read in reads) or step.serial,
                stops=bool(loss_among(reads)),
                stock_raises=any(read.stock_raises for read in reads),
            )

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        step, needed, backward = position_of("overwritten", actual), position_of("needed", actual), alarm.backward
        if step is None or needed is None or backward is None or alarm.advice == _IF_SHARDED:
            return []
        by_hand = not backward.accumulates or _shares_parameters(alarm.optimizers["stepped"], backward)
        return _step_moved(without_roles(actual), step, needed, names["stepped"], by_hand)


def _step_moved(order: list[TimelineEntry], step: int, needed: int, name: str, by_hand: bool) -> list[TimelineEntry]:
    between = order[step + 1 : needed + 1]
    # Its clears go with the step, and no backward in between may add to what it applies.
    cleared = [entry for entry in between if entry.kind == "clear" and name in entry.optimizers]
    moved = [order[step], *(replace(entry, optimizers=[name]) for entry in cleared)]
    kept = []
    for entry in between:
        others = [other for other in entry.optimizers if other != name]
        if entry.kind == "backward":
            note = "autograd.grad, assigned later" if by_hand else only_for(others)
            kept.append(replace(entry, optimizers=others, note=note))
        elif others or entry.kind != "clear":
            kept.append(replace(entry, optimizers=others))
    return [*order[:step], *kept, *(replace(entry, note="moved here") for entry in moved), *order[needed + 1 :]]


def _shares_parameters(stepped: OptimizerInfo, backward: Backward) -> bool:
    return any(
        owner is not stepped and owner in backward.receivers
        for gradient in stepped.gradients
        for owner in gradient.owners
    )


def _advice(step: Step, backward: Backward) -> str:
    if not backward.accumulates:
        return "take this gradient before {stepped}.step(), and assign it after"
    if _shares_parameters(step.optimizer, backward):
        return (
            "the optimizers share parameters, so take each one's gradients with `torch.autograd.grad` before any "
            "step; then assign `.grad` and step, one optimizer at a time"
        )
    return (
        "step {stepped} after that backward, and restrict the backward with `inputs=` to the parameters it is meant "
        "for: moving the step alone would add that loss to {stepped}'s gradient. "
        "Or run the forward again after the step"
    )
