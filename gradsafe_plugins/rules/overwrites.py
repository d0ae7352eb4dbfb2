"""This module holds what `saved-tensor-mutated` and `step-before-backward` share, since both report an overwrite."""

from __future__ import annotations

from gradsafe_plugins.loop.events import Backward, Read, Write
from gradsafe_plugins.rules.rule import Fault

_CANNOT_REPAIR = "; it cannot be repaired: "
# This is the advice if the weights change between two backwards that both train them.
SAM_ADVICE = (
    "run the forward again after this {0}, if that loss is meant to see the moved weights, as in sharpness-aware "
    "training (SAM). gradsafe's repair, like a clone, takes the gradient at the old weights, which turns SAM into "
    "plain SGD. If you do want the old weights, move the {0} after that backward"
)


def reads_by_line(backward: Backward, by_steps: bool) -> list[tuple[Write, list[Read]]]:
    """Group the overwritten tensors that a backward read by the line that wrote them, for steps or for other writes."""
    groups: dict[object, tuple[Write, list[Read]]] = {}
    for read in backward.reads:
        if read.write is not None and (read.write.step is not None) == by_steps:
            groups.setdefault(read.line_key, (read.write, []))[1].append(read)
    return list(groups.values())


def reason_to_stop(reads: list[Read]) -> str:
    """Return why one of these reads cannot be repaired, or "" if all can."""
    return next((read.stop_reason for read in reads if read.stop_reason), "")


def with_reads(fault: Fault, reads: list[Read]) -> Fault:
    """Add these reads to the fault, and make it stop the run if one of them cannot be repaired."""
    fault.victims, fault.stock_raises = reads, any(read.stock_raises for read in reads)
    if reason := reason_to_stop(reads):
        fault.message, fault.stops = f"{fault.message}{_CANNOT_REPAIR}{reason}", True
    return fault


def without_reason_to_stop(message: str) -> str:
    return message.partition(_CANNOT_REPAIR)[0]
