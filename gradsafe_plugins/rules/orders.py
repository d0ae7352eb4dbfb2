"""Helpers for `Rule.corrected_order`."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Order
from gradsafe_plugins.source.places import NOWHERE, Place


@dataclass
class EventEntry(TimelineEntry):
    """An entry that still knows its event, while the corrected order is worked out."""

    place: Place = NOWHERE  # the very object of that step or backward
    named: dict[OptimizerInfo, str] = field(default_factory=dict)  # its optimizers, the most involved first


def without_roles(order: Order) -> Order:
    return [replace(entry, role=None) for entry in order]


def position_of(role: str, order: Order) -> int | None:
    return {entry.role: position for position, entry in enumerate(order)}.get(role)


def only_for(names: list[str], has_checkpoint: bool) -> str:
    """A reentrant checkpoint refuses `inputs=`."""
    inputs = f"inputs=<parameters of {', '.join(names)}>" if names else "inputs=<the parameters it is meant for>"
    return inputs + ", with use_reentrant=False" * has_checkpoint


def cleared_after_steps(order: Order, name: str, note: str) -> Order:
    result = []
    for entry in without_roles(order):
        result.append(entry)
        if entry.kind == "step" and name in entry.optimizers:
            result.append(TimelineEntry("clear", None, [name], note=note))
    return result
