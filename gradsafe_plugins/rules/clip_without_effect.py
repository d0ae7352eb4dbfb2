"""The rule `clip-without-effect` finds a gradient clip that gets no new gradient, so that a step is not clipped."""

from __future__ import annotations

from dataclasses import replace

from gradsafe_plugins._torch.tensors import sorted_shapes
from gradsafe_plugins.loop.events import Clip, OptimizerInfo
from gradsafe_plugins.rules.orders import MOVED, position_of
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState, Step

_ONLY_MEASURES = 1e4  # a limit this large means that the program calls the clip only to get the norm
# Each tuple holds a cause, its advice, and the note for the corrected order.
_MISPLACED = "runs when there is no new gradient", "clip after the backward and before `{stepped}.step()`", MOVED
_USED_UP = (
    "gets an iterator that is used up",
    "keep the parameters in a list: a generator or a `filter` can be read only once",
    "given a list",
)
_GRADIENTS = "is given gradients instead of parameters", "give it the parameters", "given the parameters"
_OTHERS = (
    "is given another network's parameters, which have no new gradient",
    "give it {stepped}'s parameters",
    "given these parameters",
)


class ClipWithoutEffect(Rule):
    """This rule looks only at clips whose line has never had new gradient to clip."""

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer, idle = step.optimizer, self.loop.clips.without_effect
        fresh = optimizer.fresh_backwards() if idle else None
        if not fresh or any(clip.serial > optimizer.used_at and clip.limit != float("inf") for clip in optimizer.clips):
            return
        for clip in list(idle.values()):
            limits = clip.limit is not None and 0 < clip.limit < _ONLY_MEASURES
            is_after_backward = clip.serial > max(backward.serial for backward in fresh)
            if limits and clip.serial > optimizer.used_at and (texts := _diagnose(clip, optimizer, is_after_backward)):
                cause, advice, note = texts
                message = f"this clip {cause}, so {{stepped}} steps on unclipped gradient"
                # A clip that follows the last step is shown together with that step.
                since = optimizer.used_at - 1 if optimizer.last_step and not is_after_backward else clip.serial
                yield Fault(self, clip.place, message, advice, {"stepped": optimizer}, since=since, order_note=note)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit, name = position_of("culprit", order), names["stepped"]
        if culprit is None:
            return []
        clip = replace(order[culprit], optimizers=[name], note=fault.order_note)
        result = []
        for entry in (entry for entry in order if entry.role != "culprit"):
            result += [clip, entry] if entry.kind == "step" and name in entry.optimizers else [entry]
        return result


def _diagnose(clip: Clip, optimizer: OptimizerInfo, is_after_backward: bool) -> tuple[str, str, str] | None:
    """Return the texts that say why the clip missed this optimizer's gradient, or None if it may be meant to."""
    if clip.is_used_up:
        return _USED_UP if is_after_backward else None
    fresh = [gradient.parameter for gradient in optimizer.gradients if gradient.fresh_for(optimizer)]
    if any(id(parameter) in clip.covers for parameter in fresh):
        return _MISPLACED
    if is_after_backward and not clip.is_trainable and any(id(parameter.grad) in clip.covers for parameter in fresh):
        return _GRADIENTS
    if clip.owners:  # if those other optimizers are clipped too, this line was probably copied from their clip
        is_others = all(owner is not optimizer and owner.clips for owner in clip.owners)
    else:  # a target network has the same shapes; any other parameters may yet be added to the optimizer
        is_others = clip.shapes == sorted_shapes(gradient.parameter for gradient in optimizer.gradients)
    return _OTHERS if is_after_backward and clip.is_trainable and is_others else None
