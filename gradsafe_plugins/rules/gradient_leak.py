"""The rule `gradient-leak` finds a backward that is meant for one optimizer, but leaves gradient in another."""

from __future__ import annotations

from collections import deque
from itertools import permutations
from typing import Iterable, Iterator, NamedTuple
from weakref import WeakKeyDictionary

from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.routes import Route
from gradsafe_plugins.rules.orders import inputs_note, position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_MAX_UNDECIDED = 256
_APPLIED = ", and {leaked_into} then applies that gradient along with its own"
_RESTRICT = "restrict it with `backward(inputs=<{meant_for}'s parameters>)`, or "
# Each of these is a message and its advice.
_ON_THE_WAY = (
    "this backward adds gradient to {leaked_into}'s weights on its way to {meant_for}'s" + _APPLIED,
    _RESTRICT + "call `{leaked_into}.zero_grad()` after it and before the backward of {leaked_into}'s own loss",
)
_BEYOND = (
    "this backward goes on past {meant_for}'s weights and adds gradient to {leaked_into}'s" + _APPLIED,
    _RESTRICT + "compute this loss from a `.detach()` of what {leaked_into}'s network passes to {meant_for}'s. "
    "As it is, {leaked_into} also minimises its adversary's loss",
)


class _PossibleLeak(NamedTuple):
    """`leaked_into` has applied the backwards `leaking` and `other`. It is a leak if `meant_for` skips `other`."""

    leaking: Backward
    other: Backward
    leaked_into: OptimizerInfo
    meant_for: OptimizerInfo
    texts: tuple[str, str]
    is_sure: bool = False  # the rule need not wait to see whether `meant_for` applies `other`


class GradientLeak(Rule):
    """This rule notes whose weights each backward passes, and decides once all those optimizers have stepped."""

    def setup(self) -> None:
        self._route_of: WeakKeyDictionary[Backward, Route] = WeakKeyDictionary()
        self._undecided: deque[_PossibleLeak] = deque(maxlen=_MAX_UNDECIDED)

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if len(self.gradients.optimizers) > 1 and backward.receivers and now.checks_order:
            self._route_of[backward] = self.loop.route_of(backward)

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        for contributions in set(map(optimizer.fresh, optimizer.distinct_contributions())):
            if len(contributions) > 1:
                by_site = {(it.identity, *it.receivers): it for it in contributions if it.place is not None}
                self._undecided += self._possible_leaks(by_site.values(), optimizer)
        faults = {}
        for _ in range(len(self._undecided)):
            leaking, other, leaked_into, meant_for, texts, is_sure = leak = self._undecided.popleft()
            if meant_for in other.applied:
                continue
            if _will_apply(meant_for, leaking, step) or (not is_sure and _will_apply(meant_for, other, step)):
                self._undecided.append(leak)
            elif meant_for in leaking.applied:
                roles, since = {"leaked_into": leaked_into, "meant_for": meant_for}, min(leaking.serial, other.serial)
                fault = Fault(self, leaking.place, *texts, roles, backward=leaking, since=since)
                faults[leaking.identity, leaked_into] = fault
        return faults.values()

    def _possible_leaks(self, backwards: Iterable[Backward], info: OptimizerInfo) -> Iterator[_PossibleLeak]:
        for leaking, other in permutations(backwards, 2):
            route, others_route = self._route_of.get(leaking), self._route_of.get(other)
            if route is None or (others_route and others_route.is_penalty):
                continue
            if route.has_own_forward and others_route and others_route.has_own_forward and _repeats(leaking, other):
                continue  # these are two batches of an accumulation, of which one skips a part of the model
            for upstream in route.passes.get(info, ()):
                yield _PossibleLeak(leaking, other, info, upstream, _ON_THE_WAY)
            # A head's loss may train a shared trunk, unless that head is a critic that scores the trunk's own loss.
            for critic in route.passed_before.get(info, ()):
                if others_route is None or critic in other.applied:
                    continue
                # A critic's losses for real and for fake data may be two backwards. This one then seemed to leak into
                # the critic. Withdraw that suspicion if `other` turns out to be this optimizer's own loss.
                into_critic = (it for it in self._undecided if (it.leaking, it.leaked_into) == (leaking, critic))
                mistaken = [it for it in into_critic if info not in it.other.receivers]
                if others_route.is_judged_by(critic, route, bool(mistaken)):
                    for it in mistaken:
                        self._undecided.remove(it)
                    yield _PossibleLeak(leaking, other, info, critic, _BEYOND, bool(mistaken))

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit = position_of("culprit", order)
        if culprit is None or fault.backward is None:
            return []
        leaking = order[culprit]
        kept = [name for name in leaking.optimizers if name != names["leaked_into"]]
        note = inputs_note(kept, self._route_of[fault.backward].has_checkpoint)
        same = leaking.kind, leaking.site, leaking.optimizers  # under accumulation, the line runs for each batch
        for entry in order:
            if (entry.kind, entry.site, entry.optimizers) == same:
                entry.optimizers, entry.note = kept, note
        return order


def _will_apply(optimizer: OptimizerInfo, backward: Backward, step: Step) -> bool:
    """Return whether the optimizer has this backward's gradient and has yet to step, and `step` is not its own."""
    return optimizer is not step.optimizer and optimizer in backward.receivers and optimizer.used_at < backward.serial


def _repeats(backward: Backward, other: Backward) -> bool:
    """Return whether one line ran both backwards, with no step of their optimizers in between."""
    first, last = sorted((backward.serial, other.serial))
    has_stepped = any(first < optimizer.used_at < last for optimizer in (*backward.receivers, *other.receivers))
    return backward.identity == other.identity and not has_stepped
