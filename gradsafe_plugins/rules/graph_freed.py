"""A backward needs a graph that another call in the same iteration has freed."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from gradsafe_plugins.ledger.events import Backward
from gradsafe_plugins.ledger.origins import FREED_ERROR
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule, position_of, without_roles

_MESSAGE = "this call freed a graph that a later backward of the same iteration needed"
_IF_UNKNOWN = "an earlier call in this iteration freed a graph that this backward needed"
_IF_NESTED = (
    "a backward nested in this one freed a graph that was needed again: "
    "a reentrant checkpoint reaches a tensor that is not among its arguments"
)
_SUMMED = "one backward, of the summed losses"
# What to do, and the same in a few words.
_CHECKPOINT = (
    "pass `use_reentrant=False` to the checkpoint, or hand it that tensor as an argument instead of through a closure "
    "or an attribute",
    "with use_reentrant=False",
)
_GRAD = (
    "pass `create_graph=True` to this `autograd.grad` if its result enters the loss; without it, that term would get "
    "no gradient. If the result is only looked at, `retain_graph=True` on this one call is enough",
    "create_graph=True",
)
_SUM = (
    "add the losses and call `backward()` once. If this loss is not meant to train the shared part, "
    "give it a `.detach()` of the shared tensor",
    _SUMMED,
)
_STEPPED = (
    "if this loss is not meant to train the shared part, give it a `.detach()` of the shared tensor; otherwise run "
    "the forward again for the later backward. A step lies between the two, so a retained graph may hold old weights",
    "with the shared tensor detached",
)


class GraphFreed(Rule):
    """Torch has raised, so this only finds the call and the cure."""

    name = "graph-freed"

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        old = self.ledger.origins.old_graph(backward) if FREED_ERROR in backward.failure else None
        if old is None or old.is_stale:
            return
        freed_by = old.freed_by
        advice, cure = self._cure(freed_by, backward)
        yield Alarm(
            self,
            (freed_by or backward).place,
            _IF_UNKNOWN if freed_by is None else _IF_NESTED if freed_by is backward else _MESSAGE,
            advice,
            victims=old.entrances,
            backward=backward,
            since=min((read.serial for read in old.entrances), default=(freed_by or backward).serial)
            if now.checks_order
            else None,
            stops=True,
            stock_raises=True,
            cure=cure if freed_by else "",
        )

    def _cure(self, freed_by: Backward | None, backward: Backward) -> tuple[str, str]:
        if freed_by is None:
            return _SUM
        if freed_by is backward:
            return _CHECKPOINT
        if not freed_by.accumulates:
            return _GRAD
        steps = (info.last_step for info in self.gradients.mine() if info.last_step is not None)
        return _STEPPED if any(step.serial > freed_by.serial for step in steps) else _SUM

    def corrected(self, alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str]) -> list[TimelineEntry]:
        order, culprit, needed = without_roles(actual), position_of("culprit", actual), position_of("needed", actual)
        if culprit is None or not alarm.cure:
            return []
        if alarm.cure == _SUMMED and needed is not None:
            both = list(dict.fromkeys(order[culprit].optimizers + order[needed].optimizers))
            order[needed] = replace(order[needed], optimizers=both, note=_SUMMED)
            del order[culprit]
        else:
            order[culprit].note = alarm.cure
        return order


RULE = GraphFreed
