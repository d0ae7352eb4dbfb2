"""The rule `stale-graph` finds a backward that runs through the graph of an earlier iteration."""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

from gradsafe_plugins.loop.events import Backward, OptimizerInfo, Read, Step
from gradsafe_plugins.loop.graph import leaf_of, roots_of, walk
from gradsafe_plugins.loop.origins import FREED_ERROR, OldGraph, VariableNames
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import position_of
from gradsafe_plugins.rules.rule import Fault, Faults, Order, Rule, RunState, listed
from gradsafe_plugins.rules.torch_errors import RaisedFault

_ADVICE = (
    "detach what is carried from one iteration to the next (`hidden = hidden.detach()`, `total += loss.item()`), "
    "or run the forward again after each step"
)
_RUN_AGAIN = "run again, from detached state"
_MADE_ONCE = "under no_grad, or again in each iteration"
_IF_REMADE = "detach {0} between iterations (`x = x.detach()`; `.item()` for a running total), or reset it each time"
_IF_MADE_ONCE = (
    "if the weights behind {0} should learn, compute it again in each iteration instead of keeping it. "
    "Otherwise compute it under `torch.no_grad()`"
)
_IF_PASSING = ". If this backward is not for {stepped}, give it `inputs=`, or call `{stepped}.zero_grad()` after it"
_FREED = "this backward reached a graph that an earlier iteration's backward has freed"
_STALE = "{stepped} was about to step on gradient from a graph that was built before its last step"
_MAY_BE_STALE = (
    "this backward gave {stepped} gradient from a graph that was built before its last step. That was cleared, but the "
    "program then assigned `.grad` or added to it, and gradsafe cannot tell whether the old values came back"
)
_IF_EDITED = "run this backward before {stepped} steps, or give it `inputs=` without the parameters of {stepped}"


class StaleGraph(Rule):
    """This rule stops the run if the old graph is freed, or if an optimizer's own last step has overwritten it."""

    def setup(self) -> None:
        self._saw_stale_gradient = False
        self._variables: WeakKeyDictionary[Backward, VariableNames] = WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        """Report now if the run stops at this backward. Otherwise wait, since a step shows who applies the gradient."""
        self._saw_stale_gradient |= bool(backward.stale)
        if FREED_ERROR in backward.failure:
            old = self.loop.origins.old_graph(backward)
            return [self._freed(backward, old, now)] if old.is_stale else ()
        if backward.stale and now.checks_order:
            self._variables[backward] = self.loop.origins.variables_keeping(backward)
        is_lost = any(read.stop_reason for read in backward.reads)
        if is_lost and not backward.reasons_to_stop:  # the backward raised before it could finish
            return self._after_failed_repair(backward)
        stops_now = is_lost or now.on_violation == "raise" or now.anomaly_on
        if stops_now and backward.receivers and _is_stale_for_all(backward):
            return [self._fault(next(iter(backward.receivers)), backward, [it for it, _ in backward.stale.values()])]
        return ()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        found: dict[Backward, list[Read]] = {}
        for gradient in optimizer.gradients if self._saw_stale_gradient else ():
            kept = [gradient.last_stale] if gradient.may_hold_stale and gradient.last_stale else []
            for backward in dict.fromkeys([*gradient.fresh_for(optimizer), *kept]):
                read, optimizers = backward.stale.get(id(gradient.parameter), (None, ()))
                if read is not None and optimizer in optimizers:
                    found.setdefault(backward, []).append(read)
        for backward, reads in found.items():
            fault = self._fault(optimizer, backward, reads)
            # A backward that served another optimizer has been repaired, and only the edit of `.grad` stops the run.
            is_guess = not (_is_stale_for_all(backward) or backward in optimizer.fresh_backwards())
            yield replace(fault, message=_MAY_BE_STALE, advice=_IF_EDITED, overrules=()) if is_guess else fault

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit, made, backward = position_of("culprit", order), position_of("saved", order), fault.backward
        # If the backward is for an optimizer that has not stepped, a new forward would only turn it into a leak.
        if culprit is None or backward is None or (backward.stale and not _is_stale_for_all(backward)):
            return []
        if fault.order_note == _MADE_ONCE and made is not None:
            order[made].note = fault.order_note
            return order
        # The note about detaching goes on the first forward since the last backward or step.
        start = max((at + 1 for at in range(culprit) if order[at].kind in ("backward", "step")), default=0)
        forward = next((entry for entry in order[start:culprit] if entry.kind == "forward"), None)
        if forward is None:
            order.insert(culprit, TimelineEntry("forward", note=_RUN_AGAIN))
        else:
            forward.note = fault.order_note or _RUN_AGAIN
        return order

    def _freed(self, backward: Backward, old: OldGraph, now: RunState) -> Fault:
        variables = self.loop.origins.variables_keeping(backward, old.freed_by)
        advice, note = _ADVICE, _detached(variables)
        if old.entrances:
            advice = (_IF_REMADE if old.is_remade else _IF_MADE_ONCE).format(_named(variables) or "that value")
            note = note if old.is_remade else _MADE_ONCE
        advice += ". `retain_graph=True` would only run through the old graph again"
        since = min((read.serial for read in old.entrances), default=backward.serial) if now.checks_order else None
        fault = RaisedFault(self, backward.place, _FREED + _carried_by(variables), advice, order_note=note)
        return replace(fault, victims=old.entrances, backward=backward, since=since)

    def _after_failed_repair(self, backward: Backward) -> list[Fault]:
        """Return a fault if all the weights in this unfinished backward belong to the optimizer that stepped."""
        reads = [read for read in backward.reads if read.stop_reason and read.write and read.write.step]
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
        variables = self._variables.get(backward, [])
        return Fault(
            self,
            backward.place,
            _STALE + _carried_by(variables),
            _ADVICE + ", and drop `retain_graph=True`" + (_IF_PASSING if len(backward.receivers) > 1 else ""),
            {"stepped": optimizer},
            victims=reads,
            backward=backward,
            since=min(read.serial for read in reads),
            stops=True,
            stock_raises=any(read.stock_raises for read in backward.reads),
            overrules=[("step-before-backward", step.place) for step in steps],
            order_note=_detached(variables),
        )


def _is_stale_for_all(backward: Backward) -> bool:
    """Return whether the graph is older than the last step of every optimizer that got gradient from it."""
    return {info for _, optimizers in backward.stale.values() for info in optimizers}.issuperset(backward.receivers)


def _named(variables: VariableNames, most: int = 3) -> str:
    return " or ".join(listed(group, most) for group in variables)


def _carried_by(variables: VariableNames) -> str:
    return f"; {_named(variables)} carried it into this iteration" if variables else ""


def _detached(variables: VariableNames) -> str:
    return f"with {_named(variables, most=2)} detached first" if variables else ""
