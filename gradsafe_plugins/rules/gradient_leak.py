"""A backward meant for one optimizer leaves gradient in another, which applies it along with its own."""

from __future__ import annotations

from collections import deque
from typing import Iterator

from torch import Tensor

from gradsafe_plugins.observe.events import Backward, OptimizerInfo, Step
from gradsafe_plugins.observe.gradients import Gradients
from gradsafe_plugins.observe.graph import Node, passages
from gradsafe_plugins.rules.alarm import Alarm

RULE = "gradient-leak"
_MAX_UNDECIDED = 256


class GradientLeak:
    def __init__(self, gradients: Gradients) -> None:
        self._gradients = gradients
        # The passing backward, the other one, the optimizer that applied both, and the one upstream.
        self._undecided: deque[tuple[Backward, Backward, OptimizerInfo, OptimizerInfo]] = deque(maxlen=_MAX_UNDECIDED)
        self._routes: dict[object, dict[OptimizerInfo, set[OptimizerInfo]]] = {}

    def trace(self, backward: Backward, roots: list[Node]) -> None:
        """Find the optimizers whose weights this backward passes on its way to others."""
        if len(backward.receivers) < 2:
            return
        route = backward.identity, tuple(backward.receivers)
        if route not in self._routes:
            if len(self._routes) > _MAX_UNDECIDED:
                self._routes.clear()
            self._routes[route] = self._passes(list(backward.receivers), roots)
        backward.passes = self._routes[route]

    def _passes(self, receivers: list[OptimizerInfo], roots: list[Node]) -> dict[OptimizerInfo, set[OptimizerInfo]]:
        bits = {info: 1 << position for position, info in enumerate(receivers)}

        def owners(leaf: Tensor) -> int:
            gradient = self._gradients.of(leaf)
            return sum(bits.get(info, 0) for info in set(gradient.owners)) if gradient else 0

        def members(mask: int) -> Iterator[OptimizerInfo]:
            return (info for info, bit in bits.items() if mask & bit)

        passes: dict[OptimizerInfo, set[OptimizerInfo]] = {}
        for passed, upstream in passages(roots, owners, sum(bits.values())).items():
            for info in members(passed):
                passes.setdefault(info, set()).update(members(upstream))
        # Two optimizers that pass through each other, such as one for weights and one for biases, train one network.
        return {info: {other for other in to if info not in passes.get(other, ())} for info, to in passes.items()}

    def check(self, step: Step) -> list[Alarm]:
        """Call once the step's shares are marked as applied."""
        optimizer = step.optimizer
        for shares in set(map(optimizer.fresh, optimizer.distinct_shares())):
            if len(shares) < 2:
                continue
            one_a_site = {
                (share.identity, *share.receivers): share for share in shares if share.place is not None
            }.values()
            self._undecided += [
                (passing, other, optimizer, upstream)
                for passing in one_a_site
                for other in one_a_site
                if other is not passing
                for upstream in passing.passes.get(optimizer, ())
            ]
        alarms = {}
        for _ in range(len(self._undecided)):
            passing, other, leaked_into, upstream = case = self._undecided.popleft()
            if upstream in other.applied:
                continue
            if _awaits(upstream, passing, step) or _awaits(upstream, other, step):
                self._undecided.append(case)
            elif upstream in passing.applied:
                alarms[passing.identity] = _alarm(passing, other, leaked_into, upstream)
        return list(alarms.values())


def _awaits(optimizer: OptimizerInfo, backward: Backward, step: Step) -> bool:
    return optimizer is not step.optimizer and optimizer in backward.receivers and optimizer.judged_at < backward.serial


def _alarm(passing: Backward, other: Backward, leaked_into: OptimizerInfo, upstream: OptimizerInfo) -> Alarm:
    return Alarm(
        RULE,
        passing.place,
        "this backward passes through {leaked_into}'s weights on its way to {meant_for}'s, "
        "and {leaked_into} applies what it left there along with its own gradient",
        "restrict it with `backward(inputs=<{meant_for}'s parameters>)`, "
        "or clear {leaked_into} after it and before its own backward",
        {"leaked_into": leaked_into, "meant_for": upstream},
        backward=passing,
        since=min(passing.serial, other.serial),
    )
