"""A backward needs a graph that another call in the same iteration has freed."""

from __future__ import annotations

from typing import NamedTuple

from gradsafe_plugins.loop.graph import roots_of
from gradsafe_plugins.loop.origins import FREED_ERROR, OldGraph
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState

_MESSAGE = "this call freed a graph that a later backward of the same iteration needed"
_IF_UNKNOWN = "an earlier call in this iteration freed a graph that this backward needed"
_IF_NESTED = (
    "a backward nested in this one freed a graph that was needed again: "
    "a reentrant checkpoint reaches a tensor that is not among its arguments"
)


class _Cure(NamedTuple):
    """What to do; the same in a few words; and the role of the backward that changes."""

    advice: str
    note: str = ""
    role: str = "culprit"


_CHECKPOINT = _Cure(
    "pass `use_reentrant=False` to the checkpoint, or hand it that tensor as an argument instead of through a closure "
    "or an attribute",
    "with use_reentrant=False",
)
_CREATE_GRAPH = _Cure(
    "pass `create_graph=True` to this `autograd.grad` if its result enters the loss; without it, that term would get "
    "no gradient. If the result is only looked at, `retain_graph=True` on this one call is enough",
    "create_graph=True",
)
_KEEP_DEFAULT = _Cure(
    "drop `retain_graph=False`: the graph that this call creates leads back into the one it frees",
    "without retain_graph=False",
)
_LOOK_FIRST = _Cure(
    "call the later `autograd.grad` before this backward, and have that one call retain the graph",
    "before the backward, retain_graph=True",
    "needed",
)
_FOR_AN_INPUT = _Cure(
    "no optimizer applied this call's gradient. If it is there for an input's gradient, as in an attack, use "
    "`torch.autograd.grad(loss, x, retain_graph=True)`. "
    "If it is for a part that is updated by hand, give it a `.detach()` of the shared tensor. "
    "If it is meant to train the shared part, add the losses and call `backward()` once"
)
_SUM = _Cure(
    "add the losses and call `backward()` once. If one of them is not meant to train the shared part, "
    "give it a `.detach()` of the shared tensor",
    "one backward, of the summed losses",
    "needed",
)
_REPEAT = _Cure(
    "if these are the losses of one batch, add them and call `backward()` once. "
    "If each is a new batch or a new call of a closure, run the shared forward again for each"
)
_DETACH = "give {} loss a `.detach()` of the shared tensor, since it is not meant to train that part. If it is, {}"
_DETACHED = "with the shared tensor detached"
_EITHER = _Cure(
    "give the loss that is not meant to train the shared part a `.detach()` of the shared tensor, as a critic's gets "
    "of the generator's output, and run what follows that tensor once for each loss. "
    "If both are meant to train it, add them and call `backward()` once"
)


class GraphFreed(Rule):
    """Torch has raised, so this only finds the call and the cure."""

    _cure = _SUM  # of the latest fault, which stops the run

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        old = self.loop.origins.old_graph(backward) if FREED_ERROR in backward.failure else None
        if old is None or old.is_stale:
            return
        freed_by = old.freed_by
        self._cure = _EITHER if freed_by is None else self._cure_for(old, freed_by, backward)
        since = min((read.serial for read in old.entrances), default=(freed_by or backward).serial)
        yield Fault(
            self,
            (freed_by or backward).place,
            _IF_UNKNOWN if freed_by is None else _IF_NESTED if freed_by is backward else _MESSAGE,
            self._cure.advice,
            victims=old.entrances,
            backward=backward,
            since=since if now.checks_order else None,
            stops=True,
            stock_raises=True,
        )

    def _cure_for(self, old: OldGraph, freed_by: Backward, backward: Backward) -> _Cure:
        if freed_by is backward:
            return _CHECKPOINT
        if not freed_by.accumulates:
            return _KEEP_DEFAULT if freed_by.creates_graph else _CREATE_GRAPH
        if not backward.accumulates:
            return _LOOK_FIRST
        if freed_by.identity == backward.identity:
            return _REPEAT
        if _was_cleared(freed_by):
            return _FOR_AN_INPUT
        return self._cure_for_two_losses(old, freed_by, backward) if old.entrances else _EITHER

    def _cure_for_two_losses(self, old: OldGraph, freed_by: Backward, backward: Backward) -> _Cure:
        """Goes by whom each loss is for. A sum would hand each loss to the other's optimizer."""
        trainers = self.loop.origins.trainers
        shared = trainers([read.node for read in old.entrances])
        first, later = set(freed_by.receivers) - shared, trainers(roots_of(backward.outputs)) - shared
        stepped = {info for info in self.gradients.mine() if info.used_at > freed_by.serial}
        if stepped:
            is_later, otherwise = not shared.isdisjoint(stepped), "run the forward again after the step"
            if is_later and not later:
                return _Cure(
                    f"{otherwise}: a retained graph would hold the old weights", "after a new forward", "needed"
                )
        elif bool(first) != bool(later):
            is_later, otherwise = bool(later), "add the losses and call `backward()` once"
        else:
            return _EITHER if first & later or len(shared) > 1 else _SUM
        return _Cure(
            _DETACH.format("the later" if is_later else "this", otherwise),
            _DETACHED,
            "needed" if is_later else "culprit",
        )

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        order, cure = without_roles(actual), self._cure
        culprit, changed = position_of("culprit", actual), position_of(cure.role, actual)
        if culprit is None or changed is None or not cure.note:
            return []
        order[changed].note = cure.note
        if cure is _SUM:
            order[changed].optimizers = list(dict.fromkeys(order[culprit].optimizers + order[changed].optimizers))
            del order[culprit]
        elif cure is _LOOK_FIRST:
            order.insert(culprit, order.pop(changed))
        return order


def _was_cleared(backward: Backward) -> bool:
    """All of its gradient, before any step."""
    gradients = [gradient for info in backward.receivers for gradient in info.gradients]
    is_kept = backward.applied or any(backward in gradient.contributions for gradient in gradients)
    return not is_kept and any(backward in gradient.discarded for gradient in gradients)
