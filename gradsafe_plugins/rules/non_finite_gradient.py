"""A step turns finite weights into NaN, or under the anomaly policy is about to.

The weights are read before a step, not after it, and are compared with the last reading. So a step that was skipped,
or whose result the program has mended or rolled back, is no finding.
"""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import NamedTuple, Sequence

from torch import Tensor

from gradsafe_plugins._torch.devices import Numbers, are_finite, extremes_of
from gradsafe_plugins._torch.process_groups import default_group
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place

_NAN_ERROR = "returned nan values"
_CAUSES = "look for sqrt, log or a division at zero, also in the unused branch of `where`, and for non-finite inputs"
_OWN_DOING = "its gradient was finite, so look at the optimizer: its state, its learning rate, or `eps` in float16"


class _Reading(NamedTuple):
    """An optimizer's weights before one of its steps. They are known by their ids."""

    step: weakref.ref[Step]
    iteration: int
    finite: set[int]
    doomed: set[int]  # their gradients were not finite


class NonFiniteGradient(Rule):
    """Reads an optimizer's weights and gradients before each step whose values are checked, and its weights at exit."""

    def setup(self) -> None:
        self._last_backward: Backward | None = None
        self._source: Place | None = None  # the forward line of that backward's first non-finite gradient
        self._readings: dict[OptimizerInfo, _Reading] = {}
        self._departed: dict[OptimizerInfo, tuple[list[int], Numbers]] = {}  # the last weights of those that are gone
        self._has_ruined_weights = False  # every gradient may then be NaN, and none shows the cause
        self.gradients.before_release = self._measure_departing

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        self._last_backward, self._source = backward, None
        source = backward.non_finite_source
        if source is not None:
            origins = self.loop.origins
            made = origins.read_at(source.node) if source.node is not None and origins.can_compare else None
            self._source, source.node = made.place if made else None, None  # a finding must not keep the graph alive
        if now.anomaly_on and _NAN_ERROR in backward.failure:
            yield self._about_gradient(None, stops=True)

    def before_step(self, step: Step, now: RunState) -> Faults:
        if not now.reads_values:
            return ()
        info, last = step.optimizer, self._readings.get(step.optimizer)
        skips = now.checks_fully and now.on_violation == "anomaly" and not now.in_scaler_step
        is_repeated = last is not None and last.step() is step  # a closure is run several times
        if is_repeated and not skips:
            return ()
        weights = info.parameters()
        keys, values = list(map(id, weights)), extremes_of([*weights, *map(_gradient_of, weights)])()
        faults = self._about_departed() + ([] if is_repeated else self._about_weights(info, keys, values))
        finite = {key for key, numbers in zip(keys, values) if numbers and are_finite(numbers)}
        doomed = {key for key, numbers in zip(keys, values[len(keys) :]) if not are_finite(numbers)}
        self._readings[info] = _Reading(weakref.ref(step), step.iteration, finite, doomed)
        if skips and doomed and not self._has_ruined_weights:
            faults.append(self._about_gradient(step.place, stops=False))
        return faults

    def at_exit(self, now: RunState) -> Faults:
        return self._read_last() if now.reads_values else ()

    def at_error(self, error: BaseException) -> Faults:
        """Programs often give up on a loss that is NaN. But a device may have failed, or be stuck in a collective."""
        if default_group() is None and not isinstance(error, KeyboardInterrupt):
            with suppress(RuntimeError):
                return self._read_last()
        return ()

    def _measure_departing(self, info: OptimizerInfo) -> None:
        """A `main()` frees its model before the run ends. This waits for nothing, since it may come at any time."""
        if info in self._readings and self.gradients.tracking:
            weights = [gradient.parameter for gradient in info.gradients]
            with suppress(RuntimeError):
                self._departed[info] = list(map(id, weights)), extremes_of(weights)

    def _read_last(self) -> list[Fault]:
        faults = self._about_departed()
        for info in list(self._readings):
            weights = info.parameters()
            faults += self._about_weights(info, list(map(id, weights)), extremes_of(weights)())
        return faults

    def _about_departed(self) -> list[Fault]:
        faults = []
        while self._departed:
            info, (keys, read) = self._departed.popitem()
            faults += self._about_weights(info, keys, read())
        return faults

    def _about_weights(self, info: OptimizerInfo, keys: list[int], values: Sequence[Sequence[float]]) -> list[Fault]:
        """Infinity counts only after such a gradient, since a program may mask weights with it."""
        last, step = self._readings.pop(info, None), info.last_step
        if last is None or step is None:
            return []
        ruined = [
            key
            for key, numbers in zip(keys, values)
            if key in last.finite and (not are_finite(numbers) if key in last.doomed else any(map(math.isnan, numbers)))
        ]
        if not ruined:
            return []
        self._has_ruined_weights, first = True, ruined[0]
        owner = ModuleTree().owners.get(first) if info.optimizer() is not None else None
        name = f"`{self.loop.wiring.name_of(owner[0])}.{owner[1]}`" if owner else f"its parameter {keys.index(first)}"
        others = f" and {len(ruined) - 1} more" if len(ruined) > 1 else ""
        is_exact = step.iteration == last.iteration
        when = (
            f"in iteration {step.iteration}"
            if is_exact
            else f"between iterations {last.iteration} and {step.iteration}"
        )
        kind = "NaN" if any(map(math.isnan, values[keys.index(first)])) else "infinite"
        advice = (
            f"{_CAUSES}. To have the forward operation named, run again with `--on-fault anomaly --check-iters "
            f'{step.iteration + 1}`; in Python, `on_violation="anomaly"`'
        )
        is_own_doing = step is last.step() and not last.doomed
        message = f"{{stepped}}.step() made finite weights {kind} {when}: {name}{others}"
        advice = _OWN_DOING if is_own_doing else advice
        return [Fault(self, step.place, message, advice, {"stepped": info}, iteration=step.iteration)]

    def _about_gradient(self, step: Place | None, stops: bool) -> Fault:
        backward = self._last_backward
        source = backward and backward.non_finite_source
        return Fault(
            self,
            backward.place if backward else step,
            "a gradient holds NaN or infinity" + (f", first produced by {source.operation}" if source else ""),
            f"{_CAUSES}. The first such step is skipped and anomaly mode is switched on, to stop with the whole "
            "forward traceback if it happens again",
            backward=backward,
            stops=stops,
            skips_step=True,
            forward_traceback=source.forward_traceback if source else None,
            origin=self._source,
        )


def _gradient_of(weight: Tensor) -> Tensor | None:
    """PyTorch warns if any other tensor is asked."""
    return weight.grad if weight.is_leaf else None
