"""A gradient holds NaN or infinity, and no GradScaler is there to skip the step."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins._torch.devices import all_finite
from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule
from gradsafe_plugins.source.places import Place

_NAN_ERROR = "returned nan values"


class NonFiniteGradient(Rule):
    """Reads the gradients before each step, under the anomaly policy only."""

    name = "non-finite-gradient"
    _last_backward: Backward | None = None

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        self._last_backward = backward
        if now.anomaly_on and _NAN_ERROR in backward.failure:
            yield self._alarm(None, stops=True)

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        is_checked = now.is_watching and now.policy == "anomaly" and not now.scaled
        if is_checked and not all_finite(gradient.parameter.grad for gradient in step.optimizer.gradients):
            yield self._alarm(step.place, stops=False)

    def _alarm(self, step: Place | None, stops: bool) -> Alarm:
        backward = self._last_backward
        source = backward and backward.non_finite_source  # known once anomaly mode is on
        return Alarm(
            self,
            backward.place if backward else step,
            "a gradient holds NaN or infinity" + (f", first produced by {source.operation}" if source else ""),
            "look for sqrt, log or a division at zero, and for non-finite inputs. The first such step is skipped and "
            "anomaly mode is switched on, to show the forward operation when it happens again",
            backward=backward,
            stops=stops,
            skips_step=True,
            forward_traceback=source.forward_traceback if source else None,
        )
