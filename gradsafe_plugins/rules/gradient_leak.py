"""A backward meant for one optimizer leaves gradient in another, which applies it along with its own."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import replace
from typing import Dict, Iterable, Iterator, Set

from torch import Tensor

from gradsafe_plugins._torch.engine import Node
from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.graph import passages, roots_of
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, only_for, position_of, without_roles

# For each optimizer whose weights a backward passes through: those further upstream that it is on its way to.
Route = Dict[OptimizerInfo, Set[OptimizerInfo]]

_MAX_UNDECIDED = 256


class GradientLeak(Rule):
    """Finds each backward's route through the optimizers, and decides once all of them have stepped."""

    name = "gradient-leak"

    def __init__(self, loop: Loop, replicas: Replicas) -> None:
        super().__init__(loop, replicas)
        self._route_of: weakref.WeakKeyDictionary[Backward, Route] = weakref.WeakKeyDictionary()
        # The passing backward, the other one, the optimizer that applied both, and the one upstream.
        self._undecided: deque[tuple[Backward, Backward, OptimizerInfo, OptimizerInfo]] = deque(maxlen=_MAX_UNDECIDED)
        self._routes: dict[object, Route] = {}

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        if len(backward.receivers) < 2 or not now.checks_order:
            return ()
        route = backward.identity, tuple(backward.receivers)
        if route not in self._routes:
            if len(self._routes) > _MAX_UNDECIDED:
                self._routes.clear()
            self._routes[route] = self._passes(list(backward.receivers), roots_of(backward.outputs))
        self._route_of[backward] = self._routes[route]
        return ()

    def _passes(self, receivers: list[OptimizerInfo], roots: list[Node]) -> Route:
        bits = {info: 1 << position for position, info in enumerate(receivers)}

        def owners(leaf: Tensor) -> int:
            gradient = self.gradients.of(leaf)
            return sum(bits.get(info, 0) for info in set(gradient.owners)) if gradient else 0

        def members(mask: int) -> Iterator[OptimizerInfo]:
            return (info for info, bit in bits.items() if mask & bit)

        passes: Route = {}
        for passed, upstream in passages(roots, owners, sum(bits.values())).items():
            for info in members(passed):
                passes.setdefault(info, set()).update(members(upstream))
        # Two optimizers that pass through each other, such as one for weights and one for biases, train one network.
        return {info: {other for other in to if info not in passes.get(other, ())} for info, to in passes.items()}

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        for contributions in set(map(optimizer.fresh, optimizer.distinct_contributions())):
            if len(contributions) < 2:
                continue
            one_a_site = {(it.identity, *it.receivers): it for it in contributions if it.place is not None}.values()
            self._undecided += [
                (passing, other, optimizer, upstream)
                for passing in one_a_site
                for other in one_a_site
                if other is not passing
                for upstream in self._route_of.get(passing, {}).get(optimizer, ())
            ]
        alarms = {}
        for _ in range(len(self._undecided)):
            passing, other, leaked_into, upstream = case = self._undecided.popleft()
            if upstream in other.applied:
                continue
            if _awaits(upstream, passing, step) or _awaits(upstream, other, step):
                self._undecided.append(case)
            elif upstream in passing.applied:
                alarms[passing.identity] = _alarm(self, passing, other, leaked_into, upstream)
        return alarms.values()

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        order, culprit = without_roles(actual), position_of("culprit", actual)
        if culprit is None:
            return []
        kept = [name for name in order[culprit].optimizers if name != names["leaked_into"]]
        order[culprit] = replace(order[culprit], optimizers=kept, note=only_for(kept))
        return order


def _awaits(optimizer: OptimizerInfo, backward: Backward, step: Step) -> bool:
    return optimizer is not step.optimizer and optimizer in backward.receivers and optimizer.used_at < backward.serial


def _alarm(
    rule: Rule, passing: Backward, other: Backward, leaked_into: OptimizerInfo, upstream: OptimizerInfo
) -> Alarm:
    return Alarm(
        rule,
        passing.place,
        "this backward passes through {leaked_into}'s weights on its way to {meant_for}'s, "
        "and {leaked_into} applies what it left there along with its own gradient",
        "restrict it with `backward(inputs=<{meant_for}'s parameters>)`, "
        "or clear {leaked_into} after it and before its own backward",
        {"leaked_into": leaked_into, "meant_for": upstream},
        backward=passing,
        since=min(passing.serial, other.serial),
    )
