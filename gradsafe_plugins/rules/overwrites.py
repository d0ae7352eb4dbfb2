"""Helpers for the two rules about overwritten tensors."""

from __future__ import annotations

from gradsafe_plugins.loop.events import Backward, Read, Write

_BEFORE_LOSS = "; it cannot be repaired: "
# The advice where weights move between two backwards that both train them.
SHARPNESS = (
    "run the forward again after this {0}, if that loss is meant to see the moved weights, as in sharpness-aware "
    "training (SAM). A copy of the old weights, which is all that a repair or a clone gives, takes the gradient as if "
    "they had not moved: that turns SAM into plain SGD, with no sharpness term. "
    "If the old weights are meant, make the {0} after that backward"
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
    return f"{message}{_BEFORE_LOSS}{loss}" if loss else message


def without_reason_to_stop(message: str) -> str:
    return message.partition(_BEFORE_LOSS)[0]
