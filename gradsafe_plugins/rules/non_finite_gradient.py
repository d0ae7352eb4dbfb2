"""The rule `non-finite-gradient` finds a step that turns finite weights into NaN or infinity.

It reads the weights before a step, not after it, and compares them with the last reading. So a step that was skipped,
or whose result the program has rolled back, is no fault. With `on_violation="anomaly"`, it skips the harmful step.
"""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import NamedTuple, Sequence

from gradsafe_plugins._torch.collectives import default_group
from gradsafe_plugins._torch.devices import Numbers, are_finite, extremes_of
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place

_CAUSES = "look for sqrt, log or a division at zero, also in the unused branch of `where`, and for non-finite inputs. "
_RUN_AGAIN = (
    "To have the forward operation named, run again with `--on-violation anomaly --check-iters {}`; "
    'in Python, `on_violation="anomaly"`'
)
_SKIPPED = "gradsafe skips the first such step and switches on anomaly mode, to show a forward traceback the next time"
_OPTIMIZERS_FAULT = (
    "its gradient was finite, so look at the optimizer: its state, its learning rate, or `eps` in float16"
)


class _Reading(NamedTuple):
    """A reading records which of an optimizer's weights and gradients were finite before one of its steps."""

    step: weakref.ref[Step]
    iteration: int
    finite: set[int]  # the ids of the weights that were finite
    bad_gradients: set[int]  # the ids of the weights whose gradient was not finite


class NonFiniteGradient(Rule):
    """This rule reads weights and gradients before each step at which it may read values, and the weights at exit."""

    def setup(self) -> None:
        self._last_backward: Backward | None = None
        self._source: Place | None = None  # the forward line behind the last backward's first non-finite gradient
        self._readings: dict[OptimizerInfo, _Reading] = {}
        self._freed: dict[OptimizerInfo, tuple[list[int], Numbers]] = {}  # the last weights of freed optimizers
        self._has_ruined_weights = False  # if so, every gradient may be NaN, and none shows the cause
        self.gradients.before_release = self._before_optimizer_is_freed

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        self._last_backward, self._source = backward, None
        source, origins = backward.non_finite_source, self.loop.origins
        if source is not None:
            made = origins.read_at(source.node) if source.node is not None and origins.can_compare else None
            self._source, source.node = made.place if made else None, None  # a finding must not keep the graph alive
        if now.anomaly_on and "returned nan values" in backward.failure:
            yield self._gradient_fault(None, stops=True)

    def before_step(self, step: Step, now: RunState) -> Faults:
        if not now.reads_values:
            return ()
        info, last = step.optimizer, self._readings.get(step.optimizer)
        skips = now.checks_fully and now.on_violation == "anomaly" and not now.in_scaler_step
        is_repeated = last is not None and last.step() is step  # a closure is run several times
        if is_repeated and not skips:
            return ()
        weights = info.parameters()
        grads = [weight.grad if weight.is_leaf else None for weight in weights]  # PyTorch warns for a non-leaf's
        keys, values = list(map(id, weights)), extremes_of([*weights, *grads])()
        faults = self._check_freed() + ([] if is_repeated else self._check_weights(info, keys, values))
        finite = {key for key, numbers in zip(keys, values) if numbers and are_finite(numbers)}
        bad_gradients = {key for key, numbers in zip(keys, values[len(keys) :]) if not are_finite(numbers)}
        self._readings[info] = _Reading(weakref.ref(step), step.iteration, finite, bad_gradients)
        if skips and bad_gradients and not self._has_ruined_weights:
            faults.append(self._gradient_fault(step.place, stops=False))
        return faults

    def at_exit(self, now: RunState) -> Faults:
        return self._check_all() if now.reads_values else ()

    def at_error(self, error: BaseException) -> Faults:
        """Check the weights, since programs often give up on a NaN loss. Skip it if a device or a rank might hang."""
        if default_group() is None and not isinstance(error, KeyboardInterrupt):
            with suppress(RuntimeError):
                return self._check_all()
        return ()

    def _before_optimizer_is_freed(self, info: OptimizerInfo) -> None:
        """Measure the weights of an optimizer that is being freed. This may run at any time, so it must not sync."""
        if info in self._readings and self.gradients.tracking:
            weights = [gradient.parameter for gradient in info.gradients]
            with suppress(RuntimeError):
                self._freed[info] = list(map(id, weights)), extremes_of(weights)

    def _check_all(self) -> list[Fault]:
        faults = self._check_freed()
        for info in list(self._readings):
            weights = info.parameters()
            faults += self._check_weights(info, list(map(id, weights)), extremes_of(weights)())
        return faults

    def _check_freed(self) -> list[Fault]:
        faults = []
        while self._freed:
            info, (keys, read) = self._freed.popitem()
            faults += self._check_weights(info, keys, read())
        return faults

    def _check_weights(self, info: OptimizerInfo, keys: list[int], values: Sequence[Sequence[float]]) -> list[Fault]:
        """Compare with the last reading. Infinity counts only after a bad gradient, since it may be used as a mask."""
        last, step = self._readings.pop(info, None), info.last_step
        if last is None or step is None:
            return []
        bad = {key: numbers for key, numbers in zip(keys, values) if key in last.finite and not are_finite(numbers)}
        has_nan = {key for key, numbers in bad.items() if any(map(math.isnan, numbers))}
        ruined = [key for key in bad if key in has_nan or key in last.bad_gradients]
        if not ruined:
            return []
        self._has_ruined_weights, first = True, ruined[0]
        owner = ModuleTree().owners.get(first) if info.optimizer() is not None else None
        name = f"`{self.loop.wiring.name_of(owner[0])}.{owner[1]}`" if owner else f"its parameter {keys.index(first)}"
        others = f" and {len(ruined) - 1} more" if len(ruined) > 1 else ""
        start, end = last.iteration, step.iteration
        when = f"in iteration {end}" if start == end else f"between iterations {start} and {end}"
        kind = "NaN" if first in has_nan else "infinite"
        message = f"{{stepped}}.step() made finite weights {kind} {when}: {name}{others}"
        had_finite_gradient = step is last.step() and not last.bad_gradients
        advice = _OPTIMIZERS_FAULT if had_finite_gradient else _CAUSES + _RUN_AGAIN.format(end + 1)
        return [Fault(self, step.place, message, advice, {"stepped": info}, iteration=end)]

    def _gradient_fault(self, step: Place | None, stops: bool) -> Fault:
        backward = self._last_backward
        source = backward and backward.non_finite_source
        return Fault(
            self,
            backward.place if backward else step,
            "a gradient holds NaN or infinity" + (f", first produced by {source.operation}" if source else ""),
            _CAUSES + _SKIPPED,
            backward=backward,
            stops=stops,
            skips_step=True,
            forward_traceback=source.forward_traceback if source else None,
            origin=self._source,
        )
