"""What the two rules about overwritten tensors share."""

from __future__ import annotations

from gradsafe_plugins.ledger.events import Backward, Read, Write
from gradsafe_plugins.ledger.places import line_of
from gradsafe_plugins.ledger.records import (
    LOST_HISTORY,
    LOST_PAST_TRIPWIRE,
    LOST_TRUSTED,
    LOST_UNFOLLOWED,
    LOST_WHILE_IDLE,
)


def by_culprit(backward: Backward, steps: bool) -> list[tuple[Write, list[Read]]]:
    """The reads of what steps, or other writes, overwrote: one group for each guilty line."""
    groups: dict[object, tuple[Write, list[Read]]] = {}
    for read in backward.reads:
        if read.write is not None and (read.write.step is not None) == steps:
            groups.setdefault(read.culprit, (read.write, []))[1].append(read)
    return list(groups.values())


def loss_among(reads: list[Read]) -> str:
    return next((read.loss for read in reads if read.loss), "")


def with_loss(message: str, reads: list[Read]) -> str:
    loss = loss_among(reads)
    return f"{message}; it cannot be repaired: {loss}" if loss else message


def with_hint(advice: str, write: Write, reads: list[Read], backward: Backward) -> str:
    losses = {read.loss for read in reads}
    if LOST_PAST_TRIPWIRE in losses:
        hint = f'`check_iters={backward.iteration + 2}` or `"all"` would watch it, and see more ways to write'
        return f"{hint}. Otherwise: {advice}" if line_of(write.place) else hint
    if losses.isdisjoint((LOST_WHILE_IDLE, LOST_TRUSTED, LOST_HISTORY, LOST_UNFOLLOWED)):
        return advice
    hint = f'`check_iters={backward.iteration + 2}` or `"all"` would name the write and repair it'
    return f"{hint}. Otherwise: {advice}" if line_of(write.place) else hint
