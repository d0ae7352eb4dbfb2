"""A clip meets no fresh gradient, and a step then applies gradient that nothing has clipped."""

from __future__ import annotations

from dataclasses import replace

from gradsafe_plugins._torch.tensors import sorted_shapes
from gradsafe_plugins.loop.events import Clip, Step
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState

_ONLY_MEASURES = 1e4  # programs pass a huge limit, as they pass an infinite one, to get the norm
_UNCLIPPED = ", so {stepped} steps on unclipped gradient"
# The cause, what to do, and the same in a few words.
_MISPLACED = "this clip meets no fresh gradient", "clip after the backward and before `{stepped}.step()`", "moved here"
_USED_UP = (
    "this clip gets an iterator that is used up",
    "keep the parameters in a list: a generator or a `filter` can be read only once",
    "given a list",
)
_GRADIENTS = (
    "this clip is given gradients, and looks for their `.grad`",
    "give it the parameters",
    "given the parameters",
)
_OTHERS = (
    "this clip is given another network's parameters, which have no fresh gradient",
    "give it {stepped}'s parameters",
    "given these parameters",
)


class ClipWithoutEffect(Rule):
    """Only a call site that has never met fresh gradient is suspected."""

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer, idle = step.optimizer, self.loop.clips.idle
        fresh = optimizer.fresh_backwards() if idle else None
        if not fresh or _is_clipped(optimizer):
            return
        for clip in list(idle.values()):
            binds = clip.limit is not None and 0 < clip.limit < _ONLY_MEASURES
            is_next = clip.serial > max(contribution.serial for contribution in fresh)
            cause = _cause(clip, optimizer, is_next) if binds and clip.serial > optimizer.used_at else None
            if cause is not None:
                # From the last step on, so that a clip after it is shown in its own iteration.
                since = min(clip.serial, optimizer.used_at - 1 if optimizer.last_step and not is_next else clip.serial)
                yield Fault(
                    self,
                    clip.place,
                    cause[0] + _UNCLIPPED,
                    cause[1],
                    {"stepped": optimizer},
                    since=since,
                    order_note=cause[2],
                )

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        culprit, name = position_of("culprit", actual), names["stepped"]
        if culprit is None:
            return []
        clip = replace(actual[culprit], optimizers=[name], role=None, note=fault.order_note)
        order = []
        for entry in without_roles([entry for entry in actual if entry.role != "culprit"]):
            order += [clip, entry] if entry.kind == "step" and name in entry.optimizers else [entry]
        return order


def _is_clipped(optimizer: OptimizerInfo) -> bool:
    return any(clip.serial > optimizer.used_at and clip.limit != float("inf") for clip in optimizer.clips)


def _cause(clip: Clip, optimizer: OptimizerInfo, is_next: bool) -> tuple[str, str, str] | None:
    """`is_next`: it came between the optimizer's last backward and this step."""
    if clip.is_used_up:
        return _USED_UP if is_next else None
    fresh = [gradient.parameter for gradient in optimizer.gradients if gradient.fresh_for(optimizer)]
    if any(id(parameter) in clip.covers for parameter in fresh):
        return _MISPLACED
    if is_next and not clip.is_trainable and any(id(parameter.grad) in clip.covers for parameter in fresh):
        return _GRADIENTS
    if clip.owners:  # that have clips of their own, whose line was copied
        is_others = all(owner is not optimizer and owner.clips for owner in clip.owners)
    else:  # a twin, as a target network is; any other part may join the optimizer later
        is_others = clip.shapes == sorted_shapes(gradient.parameter for gradient in optimizer.gradients)
    return _OTHERS if is_next and clip.is_trainable and is_others else None
