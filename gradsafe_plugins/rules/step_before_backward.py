"""The rule `step-before-backward` reports an optimizer step that overwrites weights which a later backward reads."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gradsafe_plugins._torch.saved_tensors import saves_tensors
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.graph import children, leaf_of, nodes_in, roots_of
from gradsafe_plugins.loop.routes import Route
from gradsafe_plugins.loop.shards import LOST_SHARDED
from gradsafe_plugins.rules.orders import MOVED, EventEntry, inputs_note
from gradsafe_plugins.rules.overwrites import SAM_ADVICE, reads_by_line, reason_to_stop, with_reads
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_MESSAGE = "{stepped}.step() overwrote weights that a later backward still needed"
# `inputs=` and `autograd.grad`, which the other advice relies on, do not work on sharded weights.
_IF_SHARDED = "run the forward again after the step, or run every backward that reads these weights before it"
_AGAIN = (
    ". Or run the forward again after the step, as SAC and most GANs do: "
    "that gives a different gradient, taken at the updated weights"
)
_RESTRICT = (
    "run that backward before {stepped}.step(), and restrict it with `inputs=` to the parameters it should train: "
    "without `inputs=`, {stepped} would apply that loss's gradient too"
)
_DETACH = (
    "if that loss is not meant to train {stepped}'s network, as with another agent or a generator, compute it "
    "from a `.detach()` of that network's output; the other networks get the same gradient as before. Or "
)
_BY_HAND = (
    "the optimizers share parameters, so take each one's gradients with `torch.autograd.grad` before any "
    "step; then assign `.grad` and step, one optimizer at a time"
)


class _Facts(NamedTuple):
    """The corrected order needs these facts about a backward that came after steps, when its graph is already gone."""

    steps: list[Step]  # oldest first
    can_move: bool  # the steps can be moved: nothing that the timeline leaves out depends on their position
    has_new_forward: bool  # part of its graph is newer than the steps, so a forward in between belongs to it
    shares_graph: bool  # a backward since then has retained a graph, which may be a part of this one
    has_checkpoint: bool


class StepBeforeBackward(Rule):
    """This rule only reports and advises: saved/tensors.py finds the step, and gives backward the old weights."""

    def setup(self) -> None:
        self._facts: WeakKeyDictionary[Backward, _Facts] = WeakKeyDictionary()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        for write, reads in reads_by_line(backward, by_steps=True):
            step, route = write.step, self.loop.route_of(backward)
            assert step is not None
            if backward not in self._facts:
                self._facts[backward] = self._gather_facts(backward, route)
            advice = _IF_SHARDED if reason_to_stop(reads) == LOST_SHARDED else _advice(step.optimizer, backward, route)
            roles, since = {"stepped": step.optimizer}, min(read.serial for read in reads) or step.serial
            fault = Fault(self, step.place, _MESSAGE, advice, roles, operation="step", backward=backward, since=since)
            yield with_reads(fault, reads)

    def _gather_facts(self, backward: Backward, route: Route) -> _Facts:
        early = {read.write.step for read in backward.reads if read.write and read.write.step}
        steps, stepped = sorted(early, key=lambda step: step.serial), {step.optimizer for step in early}
        new = self.loop.origins.made_since(nodes_in(roots_of(backward.outputs)), steps[0].serial)
        inputs = (leaf_of(child) for node in new for child in children(node))
        used_since = self.gradients.all_of(leaf for leaf in inputs if leaf is not None)
        must_stay = (
            any(step.closure_ran_backward for step in steps)
            or any(not stepped.isdisjoint(gradient.owners) for gradient in used_since)  # it also uses the new weights
            or any(len(set(gradient.owners)) > 1 for info in stepped for gradient in info.gradients)
            or any(map(_was_cleared_unseen, stepped))
        )
        is_new = any(map(saves_tensors, map(type, new)))
        recent = list(self.loop.origins.recent)
        is_shared = any(other.retains_graph and steps[0].serial < other.serial for _, other in recent)
        return _Facts(steps, not must_stay, is_new, is_shared, route.has_checkpoint)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        """Return an order in which each step applies the gradient that it does in the repaired run."""
        backward = fault.backward
        if backward is None or fault.advice == _IF_SHARDED or not self._facts[backward].can_move:
            return []
        steps, _, has_new_forward, shares_graph, has_checkpoint = self._facts[backward]
        stale = {step.optimizer for step in steps} - backward.applied
        for step in steps:
            early, at = _position(step, order), _position(backward, order)
            if early is None or at is None:
                return []
            entry, reader = order[early], order[at]
            assert isinstance(reader, EventEntry)
            if early > at:
                continue
            if not has_new_forward and any(it.kind == "forward" for it in order[early:at]):
                return []  # that forward is another loss's, and may be meant to see the new weights
            users = {info: name for info, name in reader.named.items() if info not in stale and _keeps(info, backward)}
            kept = [name for name in reader.optimizers if name in users.values()]
            if reader.optimizers and not kept:
                return []
            if kept != reader.optimizers or (fault.stops and backward.accumulates and not kept):
                order[at] = replace(reader, optimizers=kept, note=inputs_note(kept, has_checkpoint))
            moved = _with_step_later(order[early : at + 1], entry.optimizers[0])
            if not moved and users and all(info.last_clear for info in users):
                moved = _with_backward_earlier(order[early : at + 1], shares_graph and not backward.retains_graph)
            if not moved:
                return []
            order[early : at + 1] = moved
        return order


def _was_cleared_unseen(info: OptimizerInfo) -> bool:
    """Return whether the gradient was cleared by hand since the step, which the order of events does not show."""
    applied = (old.applied for mix in info.distinct_contributions() for old in mix)
    return info.last_clear is None and not any(info in optimizers for optimizers in applied)


def _keeps(info: OptimizerInfo, backward: Backward) -> bool:
    """Return whether the optimizer has applied this backward's gradient, or still holds it."""
    return info in backward.applied or any(backward in mix for mix in info.distinct_contributions())


def _position(event: Step | Backward, order: Order) -> int | None:
    return next((at for at, it in enumerate(order) if isinstance(it, EventEntry) and it.place is event.place), None)


def _split(entries: Order, names: list[str]) -> tuple[Order, Order]:
    """Return the entries of these optimizers, and the rest. A `zero_grad` of several may be in both."""
    theirs, rest = [], []
    for entry in entries:
        own = [name for name in entry.optimizers if name in names]
        others = [name for name in entry.optimizers if name not in names]
        if own:
            theirs.append(replace(entry, optimizers=own, note=entry.note or MOVED))
        if others or not own:
            rest.append(replace(entry, optimizers=others))
    return theirs, rest


def _with_step_later(entries: Order, name: str) -> Order:
    """Move the first entry, with its `zero_grad`, after the last. Return [] if anything between uses its gradient."""
    moved, rest = _split(entries, [name])
    return [*rest, *moved] if all(entry.kind == "clear" for entry in moved[1:]) else []


def _with_backward_earlier(entries: Order, must_retain: bool) -> Order:
    """Move the last entry, with its `zero_grad`, before the first. Return [] if its loss may not be ready by then."""
    *between, backward = entries
    clears, rest = _split(between, backward.optimizers)
    if any(entry.kind != "clear" for entry in clears) or any(entry.kind == "forward" for entry in rest):
        return []
    notes = MOVED, backward.note, "retain_graph=True" * must_retain
    return [*clears, replace(backward, note=", ".join(filter(None, notes))), *rest]


def _advice(stepped: OptimizerInfo, backward: Backward, route: Route) -> str:
    if not backward.accumulates:
        return "take this gradient before {stepped}.step(), and assign it after" + _AGAIN
    owners = {owner for gradient in stepped.gradients for owner in gradient.owners}
    weights = {id(gradient.parameter) for gradient in stepped.gradients}
    if route.weights and route.weights <= weights and owners.issuperset(backward.receivers):
        return SAM_ADVICE.format("step")
    if owners.intersection(backward.receivers) - {stepped}:
        return _BY_HAND + _AGAIN
    is_beside = stepped in route.reached and stepped not in route.passed
    return _DETACH + _RESTRICT if is_beside else _RESTRICT + _AGAIN
