"""The rule `graph-freed` finds the call that freed a graph which a later backward of the same iteration needs."""

from __future__ import annotations

from typing import NamedTuple

from gradsafe_plugins.loop.graph import roots_of
from gradsafe_plugins.loop.origins import FREED_ERROR, OldGraph
from gradsafe_plugins.rules.orders import position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState
from gradsafe_plugins.rules.torch_errors import RaisedFault

_MESSAGE = "this call freed a graph that a later backward of the same iteration needed"
_IF_UNKNOWN = "an earlier call in this iteration freed a graph that this backward needed"
_IF_NESTED = (
    "a backward nested in this one freed a graph that was needed again: "
    "a reentrant checkpoint uses a tensor that is not among its arguments"
)


class _Fix(NamedTuple):
    """A fix is the advice, with the change that it makes to the order of events."""

    advice: str
    note: str = ""  # the note in the corrected order; if it is empty, no such order is shown
    role: str = "culprit"  # who gets the note: "culprit" is the backward that freed the graph, "needed" the later


_ADD = "add the losses and call `backward()` once"
_CHECKPOINT = _Fix(
    "pass `use_reentrant=False` to the checkpoint, or give it that tensor as an argument, not through a closure "
    "or an attribute",
    "with use_reentrant=False",
)
_CREATE_GRAPH = _Fix(
    "pass `create_graph=True` to this `autograd.grad` if its result enters the loss; without it, that term would get "
    "no gradient. If you only inspect the result, `retain_graph=True` on this one call is enough",
    "create_graph=True",
)
_KEEP_DEFAULT = _Fix(
    "drop `retain_graph=False`: the graph that this call creates leads back into the one it frees",
    "without retain_graph=False",
)
_GRAD_FIRST = _Fix(
    "call the later `autograd.grad` before this backward, and give that one call `retain_graph=True`",
    "before the backward, retain_graph=True",
    "needed",
)
_FOR_AN_INPUT = _Fix(
    "no optimizer applied this call's gradient. If you want an input's gradient, as in an adversarial attack, use "
    "`torch.autograd.grad(loss, x, retain_graph=True)`. If it is for a part that you update by hand, compute its loss "
    f"from a `.detach()` of the tensor that the two graphs share. If it should train the shared part, {_ADD}"
)
_SUM = _Fix(
    f"{_ADD}. If one of them should not train the shared part, compute it from a `.detach()` of the shared tensor",
    "one backward, of the summed losses",
    "needed",
)
_REPEAT = _Fix(
    "if these are the losses of one batch, add them and call `backward()` once. "
    "If each is a new batch or a new call of a closure, run the shared forward again for each"
)
_NEW_FORWARD = "run the forward again after the step"
_AFTER_STEP = _Fix(f"{_NEW_FORWARD}: a retained graph would hold the old weights", "after a new forward", "needed")
_DETACH = "give {} loss a `.detach()` of the shared tensor, since it should not train that part. If it should, {}"
_EITHER = _Fix(
    "give the loss that is not meant to train the shared part a `.detach()` of the shared tensor, as a critic's loss "
    "detaches the generator's output, and run what follows that tensor once for each loss. "
    f"If both are meant to train it, {_ADD}"
)


class GraphFreed(Rule):
    """This rule runs once PyTorch has raised "Trying to backward through the graph a second time"."""

    _fix = _SUM  # the fix for the latest fault, which is also the last, since it stops the run

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        old = self.loop.origins.old_graph(backward) if FREED_ERROR in backward.failure else None
        if old is None or old.is_stale:
            return
        culprit, self._fix = old.freed_by or backward, self._choose_fix(old, backward)
        message = _IF_UNKNOWN if old.freed_by is None else _IF_NESTED if culprit is backward else _MESSAGE
        since = min((read.serial for read in old.entrances), default=culprit.serial) if now.checks_order else None
        advice = self._fix.advice
        yield RaisedFault(self, culprit.place, message, advice, victims=old.entrances, backward=backward, since=since)

    def _choose_fix(self, old: OldGraph, backward: Backward) -> _Fix:
        freed_by = old.freed_by
        if freed_by is None:
            return _EITHER
        if freed_by is backward:
            return _CHECKPOINT
        if not freed_by.accumulates:
            return _KEEP_DEFAULT if freed_by.creates_graph else _CREATE_GRAPH
        if not backward.accumulates:
            return _GRAD_FIRST
        if freed_by.identity == backward.identity:
            return _REPEAT
        if _was_cleared(freed_by):
            return _FOR_AN_INPUT
        return self._fix_for_two_losses(old, freed_by, backward) if old.entrances else _EITHER

    def _fix_for_two_losses(self, old: OldGraph, freed_by: Backward, backward: Backward) -> _Fix:
        """Choose a fix by the optimizer that each loss is for, since a summed loss would train both optimizers."""
        trainers = self.loop.origins.trainers
        shared = trainers([read.node for read in old.entrances])
        first, later = set(freed_by.receivers) - shared, trainers(roots_of(backward.outputs)) - shared
        stepped = {info for info in self.gradients.mine() if info.used_at > freed_by.serial}
        if not stepped and bool(first) == bool(later):
            return _EITHER if first & later or len(shared) > 1 else _SUM
        detach_later = not shared.isdisjoint(stepped) if stepped else bool(later)
        if detach_later and not later:
            return _AFTER_STEP
        advice = _DETACH.format("the later" if detach_later else "this", _NEW_FORWARD if stepped else _ADD)
        return _Fix(advice, "with the shared tensor detached", "needed" if detach_later else "culprit")

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit, changed = position_of("culprit", order), position_of(self._fix.role, order)
        if culprit is None or changed is None or not self._fix.note:
            return []
        order[changed].note = self._fix.note
        if self._fix is _SUM:
            order[changed].optimizers = list(dict.fromkeys(order[culprit].optimizers + order[changed].optimizers))
            del order[culprit]
        elif self._fix is _GRAD_FIRST:
            order.insert(culprit, order.pop(changed))
        return order


def _was_cleared(backward: Backward) -> bool:
    """Return whether all the gradient of this backward was cleared before any step applied it."""
    gradients = [gradient for info in backward.receivers for gradient in info.gradients]
    is_kept = backward.applied or any(backward in gradient.contributions for gradient in gradients)
    return not is_kept and any(backward in gradient.discarded for gradient in gradients)
