"""These helpers serve `Rule.corrected_order`, which edits the list of events that session/timeline.py gives it."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.rule import Order
from gradsafe_plugins.source.places import NOWHERE, Place

MOVED = "moved here"


@dataclass
class EventEntry(TimelineEntry):
    """This entry stands for an event that really happened, unlike one that a rule has added to the order."""

    place: Place = NOWHERE  # the event's own `place` object, so that `is` identifies the event
    named: dict[OptimizerInfo, str] = field(default_factory=dict)  # its optimizers' names, the most involved first


def position_of(role: str, order: Order) -> int | None:
    """Return the index of the last entry with this role. The role "culprit" marks the event at `Fault.culprit`."""
    return {entry.role: position for position, entry in enumerate(order)}.get(role)


def inputs_note(names: list[str], has_checkpoint: bool) -> str:
    """Return the note that restricts a backward to these optimizers. A reentrant checkpoint refuses `inputs=`."""
    inputs = f"inputs=<parameters of {', '.join(names)}>" if names else "inputs=<the parameters it should train>"
    return inputs + ", with use_reentrant=False" * has_checkpoint


def cleared_after_steps(order: Order, name: str, note: str) -> Order:
    """Return the order with a `zero_grad` after each step of this optimizer."""
    result = []
    for entry in order:
        result.append(entry)
        if entry.kind == "step" and name in entry.optimizers:
            result.append(TimelineEntry("clear", None, [name], note=note))
    return result
