"""A backward runs through the graph of an earlier iteration."""

from __future__ import annotations

from typing import Iterable

from gradsafe_plugins.ledger.events import Backward, Read, Step
from gradsafe_plugins.ledger.graph import leaf_of, roots_of, walk
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, position_of, without_roles
from gradsafe_plugins.rules.step_before_backward import StepBeforeBackward

_FREED_ERROR = "backward through the graph a second time"
_ADVICE = (
    "detach what is carried from one iteration to the next (`hidden = hidden.detach()`, `total += loss.item()`), "
    "or run the forward again after each step"
)
_IF_PASSING = (
    ". If this backward is meant for another optimizer only, restrict it with `inputs=`, or clear {stepped} after it"
)


class StaleGraph(Rule):
    """Stops a step on gradient from a graph that the same optimizer's last step has overwritten."""

    name = "stale-graph"
    _saw_stale_gradient = False

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        """A run that stops at the backward cannot wait for the step to say whom the gradient was for."""
        self._saw_stale_gradient |= bool(backward.stale)
        if _FREED_ERROR in backward.failure:
            return [self._freed(backward)]
        is_lost = any(read.loss for read in backward.reads)
        if is_lost and not backward.doubts:  # it could not finish
            return self._behind_lost_weights(backward)
        return self._foregone(backward) if is_lost or now.policy == "raise" or now.anomaly_on else ()

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        optimizer = step.optimizer
        found: dict[Backward, list[Read]] = {}
        for gradient in optimizer.gradients if self._saw_stale_gradient else ():
            shares = gradient.fresh_for(optimizer)
            if gradient.offered is not None and shares and shares[-1].place is None:
                shares = (gradient.offered,)
            for backward in shares:
                read, optimizers = backward.stale.get(id(gradient.parameter), (None, ()))
                if read is not None and optimizer in optimizers:
                    found.setdefault(backward, []).append(read)
        return [self._alarm(optimizer, backward, reads) for backward, reads in found.items()]

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        order, culprit = without_roles(actual), position_of("culprit", actual)
        if culprit is None:
            return []
        order.insert(culprit, TimelineEntry("forward", note="anew, from detached state"))
        forwards = [at for at, entry in enumerate(order[:culprit]) if entry.kind == "forward"]
        if forwards and all(entry.kind != "step" for entry in order[forwards[-1] : culprit]):
            order[forwards[-1]].note = order.pop(culprit).note
        return order

    def _freed(self, backward: Backward) -> Alarm:
        return Alarm(
            self,
            backward.place,
            "this backward reached a graph that an earlier backward has freed",
            _ADVICE + ". `retain_graph=True` is the cure only if no step lies between the two backwards",
            backward=backward,
            since=backward.serial,
            stops=True,
            stock_raises=True,
        )

    def _foregone(self, backward: Backward) -> list[Alarm]:
        """The gradient can be meant for no other optimizer."""
        stale_for = {info for _, optimizers in backward.stale.values() for info in optimizers}
        if not backward.receivers or not stale_for.issuperset(backward.receivers):
            return []
        return [self._alarm(next(iter(backward.receivers)), backward, [read for read, _ in backward.stale.values()])]

    def _behind_lost_weights(self, backward: Backward) -> list[Alarm]:
        """All that a backward which could not be repaired leads to belongs to the optimizer that stepped."""
        reads = [read for read in backward.reads if read.loss and read.write and read.write.step]
        stepped = {read.write.step.optimizer for read in reads if read.write and read.write.step}
        if len(stepped) != 1:
            return []
        leaves = (leaf_of(node) for node in walk(roots_of(backward.outputs)))
        reached = (self.gradients.of(leaf) for leaf in leaves if leaf is not None)
        if {owner for gradient in reached if gradient for owner in gradient.owners} != stepped:
            return []
        return [self._alarm(stepped.pop(), backward, reads)]

    def _alarm(self, optimizer: OptimizerInfo, backward: Backward, reads: list[Read]) -> Alarm:
        steps = {read.write.step for read in backward.reads if read.write and read.write.step}
        return Alarm(
            self,
            backward.place,
            "{stepped} was about to step on gradient from a graph that was built before its last step",
            _ADVICE + ", and drop `retain_graph=True`" + (_IF_PASSING if len(backward.receivers) > 1 else ""),
            {"stepped": optimizer},
            victims=reads,
            backward=backward,
            since=min(read.serial for read in reads),
            stops=True,
            stock_raises=any(read.stock_raises for read in backward.reads),
            overrules=[(StepBeforeBackward.name, step.place) for step in steps],
        )


RULE = StaleGraph
