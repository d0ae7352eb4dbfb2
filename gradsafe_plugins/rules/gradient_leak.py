"""A backward meant for one optimizer leaves gradient in another, which applies it along with its own."""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import replace
from typing import Iterator, NamedTuple

from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.routes import Route, Routes
from gradsafe_plugins.rules.orders import only_for, position_of, without_roles
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_MAX_UNDECIDED = 256
# The message and the advice.
_ON_THE_WAY = (
    "this backward passes through {leaked_into}'s weights on its way to {meant_for}'s, "
    "and {leaked_into} applies what it left there along with its own gradient",
    "restrict it with `backward(inputs=<{meant_for}'s parameters>)`, "
    "or clear {leaked_into} after it and before its own backward",
)
_BEYOND = (
    "this backward goes on past {meant_for}'s weights into {leaked_into}'s, "
    "and {leaked_into} applies what it left there along with its own gradient",
    "restrict it with `backward(inputs=<{meant_for}'s parameters>)`, or compute this loss from a `.detach()` of what "
    "{leaked_into}'s network hands to {meant_for}'s. As it is, that network also descends its adversary's loss",
)


class _Suspicion(NamedTuple):
    """`leaked_into` has applied two backwards. That is a leak if `meant_for` applies only the first."""

    leaking: Backward
    other: Backward
    leaked_into: OptimizerInfo
    meant_for: OptimizerInfo
    words: tuple[str, str]
    is_sure: bool = False  # whatever `meant_for` goes on to do with the second


class GradientLeak(Rule):
    """Finds each backward's route through the optimizers, and decides once all of them have stepped."""

    def setup(self) -> None:
        self._route_of: weakref.WeakKeyDictionary[Backward, Route] = weakref.WeakKeyDictionary()
        self._undecided: deque[_Suspicion] = deque(maxlen=_MAX_UNDECIDED)
        self._routes = Routes(self.gradients, self.loop.origins)

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if len(self.gradients.optimizers) > 1 and backward.receivers and now.checks_order:
            self._route_of[backward] = self._routes.of(backward)
        return ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        for contributions in set(map(optimizer.fresh, optimizer.distinct_contributions())):
            if len(contributions) > 1:
                one_a_site = {(it.identity, *it.receivers): it for it in contributions if it.place is not None}
                routes = {it: self._route_of.get(it) for it in one_a_site.values()}
                self._undecided += self._suspicions(routes, optimizer)
        faults = {}
        for _ in range(len(self._undecided)):
            leaking, other, leaked_into, meant_for, words, is_sure = suspicion = self._undecided.popleft()
            if meant_for in other.applied:
                continue
            if _awaits(meant_for, leaking, step) or (not is_sure and _awaits(meant_for, other, step)):
                self._undecided.append(suspicion)
            elif meant_for in leaking.applied:
                faults[leaking.identity, leaked_into] = Fault(
                    self,
                    leaking.place,
                    *words,
                    {"leaked_into": leaked_into, "meant_for": meant_for},
                    backward=leaking,
                    since=min(leaking.serial, other.serial),
                )
        return faults.values()

    def _suspicions(self, routes: dict[Backward, Route | None], optimizer: OptimizerInfo) -> Iterator[_Suspicion]:
        for leaking, route in routes.items():
            for other, others_route in routes.items():
                if other is leaking or route is None or (others_route and others_route.is_penalty):
                    continue
                if route.has_own_forward and others_route and others_route.has_own_forward and _repeats(leaking, other):
                    continue  # these are two batches of an accumulation, of which one skips a part of the model
                for upstream in route.passes.get(optimizer, ()):
                    yield _Suspicion(leaking, other, optimizer, upstream, _ON_THE_WAY)
                # A head's loss may train a shared trunk, unless the trunk's own loss is scored by that very head.
                for judge in route.passed_before.get(optimizer, ()):
                    if others_route is not None and judge not in other.applied:
                        # A judge's losses for real and for made data may be two backwards. The second then seemed
                        # to be on its way through the judge, until `other` turned out to be this optimizer's own.
                        mistaken = [
                            it
                            for it in self._undecided
                            if (it.leaking, it.leaked_into) == (leaking, judge) and optimizer not in it.other.receivers
                        ]
                        if not others_route.is_judged_by(judge, route, bool(mistaken)):
                            continue
                        for it in mistaken:
                            self._undecided.remove(it)
                        yield _Suspicion(leaking, other, optimizer, judge, _BEYOND, bool(mistaken))

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        order, culprit = without_roles(actual), position_of("culprit", actual)
        if culprit is None or fault.backward is None:
            return []
        leaking = order[culprit]
        kept = [name for name in leaking.optimizers if name != names["leaked_into"]]
        note = only_for(kept, self._route_of[fault.backward].has_checkpoint)
        # Under accumulation, its line has run for each batch.
        alike = leaking.kind, leaking.site, leaking.optimizers
        return [
            replace(it, optimizers=kept, note=note) if (it.kind, it.site, it.optimizers) == alike else it
            for it in order
        ]


def _awaits(optimizer: OptimizerInfo, backward: Backward, step: Step) -> bool:
    return optimizer is not step.optimizer and optimizer in backward.receivers and optimizer.used_at < backward.serial


def _repeats(backward: Backward, other: Backward) -> bool:
    """Return whether one line has made both, with no step of their optimizers in between."""
    first, last = sorted((backward.serial, other.serial))
    has_stepped = any(first < optimizer.used_at < last for optimizer in (*backward.receivers, *other.receivers))
    return backward.identity == other.identity and not has_stepped
