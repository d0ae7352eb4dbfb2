"""Gradient is clipped or applied while it still carries a GradScaler's factor."""

from __future__ import annotations

import weakref
from dataclasses import replace

from gradsafe_plugins.loop.events import Backward, Clip, Scale, Step
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState

# A limit above this fraction of the scale may have been multiplied by it: by the value that the program read, or by
# a constant equal to the initial one.
_FRACTION_IF_READ, _FRACTION_IF_UNREAD = 1e-4, 1 / 16
_LARGEST_PLAIN_LIMIT = 101


class ScaledGradientUsed(Rule):
    """An unscale after a clip proves that the clip met scaled gradient. A direct step goes by the loss."""

    def setup(self) -> None:
        self._scaled: weakref.WeakSet[Backward] = weakref.WeakSet()  # by a factor that the program has not read

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        scale = self.loop.scaling.scale_in(backward) if now.checks_order else None
        if scale is not None and scale.value > 1 and not scale.was_read:
            self._scaled.add(backward)
        return ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer, scale = step.optimizer, step.optimizer.scale
        fresh = optimizer.fresh_backwards() if scale or self._scaled else None
        if not fresh or any(backward.place is None for backward in fresh):
            return
        first, last = min(backward.serial for backward in fresh), max(fresh, key=lambda backward: backward.serial)
        for clip in optimizer.clips:
            if scale is not None and first < clip.serial < optimizer.unscaled_at and _ignores_scale(clip, scale):
                yield Fault(
                    self,
                    clip.place,
                    "this clip meets gradient that still carries the loss scale; "
                    "the scaler then divides it, so {stepped} gets far too little",
                    "call `scaler.unscale_({stepped})` before the clip. "
                    "Under Accelerate, `accelerator.clip_grad_norm_` does both. "
                    "Lightning unscales by itself, so there move the clip to `on_before_optimizer_step`",
                    {"stepped": optimizer},
                    since=first,
                )
        is_direct = not now.in_scaler_step and optimizer.unscaled_at < last.serial and last in self._scaled
        if is_direct and not any(gradient.is_edited for gradient in optimizer.gradients):
            yield Fault(
                self,
                step.place,
                "{stepped}.step() applies gradient that still carries the loss scale",
                "call `scaler.step({stepped})` instead, which unscales it first, and then `scaler.update()`. "
                "Under Accelerate, `prepare` the optimizer",
                {"stepped": optimizer},
                backward=last,
                since=first,
            )

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        order, culprit, name = without_roles(actual), position_of("culprit", actual), names["stepped"]
        if culprit is None:
            return []
        if order[culprit].kind == "step":
            order[culprit] = replace(order[culprit], scaled=True, note="through the scaler")
            return order
        late = [entry for entry in order[culprit:] if entry.kind == "unscale" and name in entry.optimizers][:1]
        unscale = (
            replace(late[0], note="moved here") if late else TimelineEntry("unscale", None, [name], note="add this")
        )
        return [*order[:culprit], unscale, *(entry for entry in order[culprit:] if not late or entry is not late[0])]


def _ignores_scale(clip: Clip, scale: Scale) -> bool:
    fraction = _FRACTION_IF_READ if scale.was_read else _FRACTION_IF_UNREAD
    largest = min(fraction * scale.value, _LARGEST_PLAIN_LIMIT)
    return clip.limit is not None and scale.value > 1 and clip.limit < largest
