"""A backward runs through the graph of an earlier iteration."""

from __future__ import annotations

import weakref

from gradsafe_plugins.loop.events import Backward, Read, Step
from gradsafe_plugins.loop.graph import leaf_of, roots_of, walk
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.loop.origins import FREED_ERROR, CarrierNames, OldGraph
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState, listed
from gradsafe_plugins.rules.step_before_backward import StepBeforeBackward

_ADVICE = (
    "detach what is carried from one iteration to the next (`hidden = hidden.detach()`, `total += loss.item()`), "
    "or run the forward again after each step"
)
_ANEW = "anew, from detached state"
_MADE_ONCE = "under no_grad, or anew in each iteration"
_IF_REMADE = (
    "detach {0} between iterations (`x = x.detach()`; `.item()` for a running total), "
    "or reset or empty it for each batch"
)
_IF_MADE_ONCE = (
    "if the weights behind {0} should learn, compute it again in each iteration instead of keeping it. "
    "Otherwise compute it under `torch.no_grad()`"
)
_IF_PASSING = (
    ". If this backward is meant for another optimizer only, restrict it with `inputs=`, or clear {stepped} after it"
)


class StaleGraph(Rule):
    """Stops a step on gradient from a graph that the same optimizer's last step has overwritten."""

    def setup(self) -> None:
        self._saw_stale_gradient = False
        self._carriers: weakref.WeakKeyDictionary[Backward, CarrierNames] = weakref.WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        """A run that stops at the backward cannot wait for the step to say whom the gradient was for."""
        self._saw_stale_gradient |= bool(backward.stale)
        if FREED_ERROR in backward.failure:
            old = self.loop.origins.old_graph(backward)
            return [self._freed(backward, old, now)] if old.is_stale else ()
        if backward.stale and now.checks_order:
            self._carriers[backward] = self.loop.origins.carriers(backward)
        is_lost = any(read.loss for read in backward.reads)
        if is_lost and not backward.reasons_to_stop:  # it could not finish
            return self._behind_lost_weights(backward)
        return self._foregone(backward) if is_lost or now.on_violation == "raise" or now.anomaly_on else ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        found: dict[Backward, list[Read]] = {}
        for gradient in optimizer.gradients if self._saw_stale_gradient else ():
            for backward in gradient.fresh_for(optimizer):
                read, optimizers = backward.stale.get(id(gradient.parameter), (None, ()))
                if read is not None and optimizer in optimizers:
                    found.setdefault(backward, []).append(read)
        return [self._fault(optimizer, backward, reads) for backward, reads in found.items()]

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        order, culprit, made = without_roles(actual), position_of("culprit", actual), position_of("saved", actual)
        backward = fault.backward
        # If it is meant for an optimizer that has not stepped, a new forward would only turn it into a leak.
        if culprit is None or backward is None or (backward.stale and not _is_stale_for_all(backward)):
            return []
        if fault.order_note == _MADE_ONCE and made is not None:
            order[made].note = fault.order_note
            return order
        # The state goes into the first forward since the last backward.
        start = max((at + 1 for at in range(culprit) if order[at].kind in ("backward", "step")), default=0)
        forward = next((entry for entry in order[start:culprit] if entry.kind == "forward"), None)
        if forward is None:
            order.insert(culprit, TimelineEntry("forward", note=_ANEW))
        else:
            forward.note = fault.order_note or _ANEW
        return order

    def _freed(self, backward: Backward, old: OldGraph, now: RunState) -> Fault:
        carriers = self.loop.origins.carriers(backward, old.freed_by)
        advice, cure = _ADVICE, _detached(carriers)
        if old.entrances:
            advice = (_IF_REMADE if old.is_remade else _IF_MADE_ONCE).format(_named(carriers) or "that value")
            cure = cure if old.is_remade else _MADE_ONCE
        return Fault(
            self,
            backward.place,
            "this backward reached a graph that an earlier iteration's backward has freed" + _carried_by(carriers),
            advice + ". `retain_graph=True` would only run through the old graph again",
            victims=old.entrances,
            backward=backward,
            since=min((read.serial for read in old.entrances), default=backward.serial) if now.checks_order else None,
            stops=True,
            stock_raises=True,
            order_note=cure,
        )

    def _foregone(self, backward: Backward) -> list[Fault]:
        """The gradient can be meant for no other optimizer."""
        if not backward.receivers or not _is_stale_for_all(backward):
            return []
        return [self._fault(next(iter(backward.receivers)), backward, [read for read, _ in backward.stale.values()])]

    def _behind_lost_weights(self, backward: Backward) -> list[Fault]:
        """All that a backward which could not be repaired leads to belongs to the optimizer that stepped."""
        reads = [read for read in backward.reads if read.loss and read.write and read.write.step]
        stepped = {read.write.step.optimizer for read in reads if read.write and read.write.step}
        if len(stepped) != 1:
            return []
        leaves = (leaf_of(node) for node in walk(roots_of(backward.outputs)))
        reached = (self.gradients.of(leaf) for leaf in leaves if leaf is not None)
        if {owner for gradient in reached if gradient for owner in gradient.owners} != stepped:
            return []
        return [self._fault(stepped.pop(), backward, reads)]

    def _fault(self, optimizer: OptimizerInfo, backward: Backward, reads: list[Read]) -> Fault:
        steps = {read.write.step for read in backward.reads if read.write and read.write.step}
        carriers = self._carriers.get(backward, [])
        return Fault(
            self,
            backward.place,
            "{stepped} was about to step on gradient from a graph that was built before its last step"
            + _carried_by(carriers),
            _ADVICE + ", and drop `retain_graph=True`" + (_IF_PASSING if len(backward.receivers) > 1 else ""),
            {"stepped": optimizer},
            victims=reads,
            backward=backward,
            since=min(read.serial for read in reads),
            stops=True,
            stock_raises=any(read.stock_raises for read in backward.reads),
            overrules=[(StepBeforeBackward.name, step.place) for step in steps],
            order_note=_detached(carriers),
        )


def _is_stale_for_all(backward: Backward) -> bool:
    return {info for _, optimizers in backward.stale.values() for info in optimizers}.issuperset(backward.receivers)


def _named(carriers: CarrierNames, most: int = 3) -> str:
    return " or ".join(listed(group, most) for group in carriers)


def _carried_by(carriers: CarrierNames) -> str:
    return f"; {_named(carriers)} carried it into this iteration" if carriers else ""


def _detached(carriers: CarrierNames) -> str:
    return f"with {_named(carriers, most=2)} detached first" if carriers else ""
