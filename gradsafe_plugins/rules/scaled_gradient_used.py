"""The rule `scaled-gradient-used` finds gradient that is clipped or applied before a GradScaler has unscaled it."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakSet

from gradsafe_plugins.loop.events import Clip, Scale
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import MOVED, position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

# A clip's limit above this fraction of the scale may have been multiplied by the scale on purpose: by the value from
# `get_scale`, or else by a constant that equals the initial scale.
_FRACTION_IF_READ, _FRACTION_IF_UNREAD = 1e-4, 1 / 16
_LARGEST_PLAIN_LIMIT = 101
# Each of these is a message and its advice.
_CLIPPED = (
    "this clip runs before the gradient is unscaled; the scaler then divides it, so {stepped} gets far too little",
    "call `scaler.unscale_({stepped})` before the clip. Under Accelerate, `accelerator.clip_grad_norm_` does both. "
    "Lightning unscales by itself, so there move the clip to `on_before_optimizer_step`",
)
_STEPPED = (
    "{stepped}.step() applies gradient that is still multiplied by the loss scale",
    "call `scaler.step({stepped})` instead, which unscales it first, and then `scaler.update()`. "
    "Under Accelerate, `prepare` the optimizer",
)


class ScaledGradientUsed(Rule):
    """This rule looks for an `unscale_` after a clip, and for a scaled loss whose step bypasses the scaler."""

    def setup(self) -> None:
        self._scaled: WeakSet[Backward] = WeakSet()  # the backwards scaled by a factor that the program has not read

    def after_backward(self, backward: Backward, now: RunState) -> None:
        scale = self.loop.scaling.scale_in(backward) if now.checks_order else None
        if scale is not None and scale.value > 1 and not scale.was_read:
            self._scaled.add(backward)

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer, scale = step.optimizer, step.optimizer.scale
        fresh = optimizer.fresh_backwards() if scale or self._scaled else None
        if not fresh or any(backward.place is None for backward in fresh):
            return
        first, last = min(backward.serial for backward in fresh), max(fresh, key=lambda backward: backward.serial)
        for clip in optimizer.clips:
            if scale is not None and first < clip.serial < optimizer.unscaled_at and _ignores_scale(clip, scale):
                yield Fault(self, clip.place, *_CLIPPED, {"stepped": optimizer}, since=first)
        is_direct = not now.in_scaler_step and optimizer.unscaled_at < last.serial and last in self._scaled
        if is_direct and not any(gradient.is_edited for gradient in optimizer.gradients):
            yield Fault(self, step.place, *_STEPPED, {"stepped": optimizer}, backward=last, since=first)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit, name = position_of("culprit", order), names["stepped"]
        if culprit is None:
            return []
        unscales = [at for at, entry in enumerate(order) if entry.kind == "unscale" and name in entry.optimizers]
        if order[culprit].kind == "step":
            order[culprit] = replace(order[culprit], scaled=True, note="through the scaler")
        elif late := [at for at in unscales if at > culprit]:
            order.insert(culprit, replace(order.pop(late[0]), note=MOVED))
        else:
            order.insert(culprit, TimelineEntry("unscale", None, [name], note="add this"))
        return order


def _ignores_scale(clip: Clip, scale: Scale) -> bool:
    largest = min((_FRACTION_IF_READ if scale.was_read else _FRACTION_IF_UNREAD) * scale.value, _LARGEST_PLAIN_LIMIT)
    return clip.limit is not None and scale.value > 1 and clip.limit < largest
