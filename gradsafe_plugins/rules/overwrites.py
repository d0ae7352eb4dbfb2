"""What the two rules about overwritten tensors have in common."""

from __future__ import annotations

from gradsafe_plugins.loop.events import Backward, Read, Write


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
