"""The recent events of the loop, and the order that would be right."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from typing import Callable, Collection

from gradsafe_plugins.observe.events import OptimizerInfo
from gradsafe_plugins.observe.sites import Place, frames_of, line_of
from gradsafe_plugins.report.model import MAX_TIMELINE, TimelineEntry
from gradsafe_plugins.rules.alarm import Alarm

_MEMORY = 256
_MAX_NAMES = 6


@dataclass
class _Event:
    kind: str
    place: Place
    serial: int  # of a forward, that of the event before it
    optimizers: Collection[OptimizerInfo]


class Timeline:
    def __init__(self) -> None:
        self._events: deque[_Event] = deque(maxlen=_MEMORY)

    def add(self, kind: str, place: Place, serial: int, optimizers: Collection[OptimizerInfo] = ()) -> None:
        self._events.append(_Event(kind, place, serial, optimizers))

    def around(self, alarm: Alarm, name: Callable[[OptimizerInfo], str]) -> list[TimelineEntry]:
        """From the step before the first event involved, until now."""
        events = list(self._events)
        since = alarm.since or 0
        first = next((at for at, event in enumerate(events) if event.serial >= since), len(events))
        if first < len(events) and events[first].kind == "step" and events[first].serial == since:
            first += any(victim.serial for victim in alarm.victims)  # the forward came after that step
        while first > 0 and events[first - 1].kind != "step":
            first -= 1
        saved_at = {victim.serial for victim in alarm.victims}
        entries: list[TimelineEntry] = []
        for event in events[first:]:
            role = _role(event, alarm, saved_at)
            frames = frames_of(_victims_line(event, alarm) if role == "saved" else event.place)
            names = [name(info) for info in list(event.optimizers)[:_MAX_NAMES]]
            entry = TimelineEntry(event.kind, frames[-1] if frames else None, names, role)
            if not entries or entries[-1] != entry:
                entries.append(entry)
        return entries[-MAX_TIMELINE:]


def _victims_line(forward: _Event, alarm: Alarm) -> Place:
    """The line of the loop that led to the save, where that is in the same function as the forward's start."""
    loop = [code for code, _ in forward.place[0]]
    for victim in reversed(alarm.victims):
        for frame in victim.place[0] if victim.serial == forward.serial else ():
            if frame[0] in loop:
                return [frame], None
    return forward.place


def _role(event: _Event, alarm: Alarm, saved_at: set[int]) -> str | None:
    is_mutation = alarm.rule == "step-before-backward"
    if event.kind == "forward":
        return "saved" if event.serial in saved_at else None
    if event.kind == "backward":
        if alarm.backward is None or event.serial != alarm.backward.serial:
            return None
        return "needed" if is_mutation else "culprit" if alarm.culprit is event.place else None
    if event.place is alarm.culprit or (event.kind == "clear" and line_of(event.place) == line_of(alarm.culprit)):
        return "overwritten" if is_mutation else "culprit"
    return None


def corrected(alarm: Alarm, actual: list[TimelineEntry], names: dict[str, str], shared: bool) -> list[TimelineEntry]:
    """`names` gives the alarm's optimizers by role; `shared`, whether the stepped one shares parameters."""
    order = [replace(entry, role=None) for entry in actual]
    roles = {entry.role: position for position, entry in enumerate(actual)}
    stepped, culprit = names.get("stepped", ""), roles.get("culprit")
    if alarm.rule == "step-before-backward":
        if "overwritten" not in roles or "needed" not in roles:
            return []
        by_hand = shared or (alarm.backward is not None and not alarm.backward.accumulates)
        return _step_moved(order, roles["overwritten"], roles["needed"], stepped, by_hand)
    if alarm.rule == "optimizer-never-steps":
        return [*order, TimelineEntry("step", None, [stepped], note="add this step")]
    if alarm.rule == "step-without-gradient":
        return _usual_order(order, stepped)
    if culprit is None:
        return []
    if alarm.rule == "gradient-leak":
        kept = [name for name in order[culprit].optimizers if name != names["leaked_into"]]
        order[culprit] = replace(order[culprit], optimizers=kept, note=_only_for(kept))
    elif alarm.rule == "stale-graph":
        order.insert(culprit, TimelineEntry("forward", note="anew, from detached state"))
        forwards = [at for at, entry in enumerate(order[:culprit]) if entry.kind == "forward"]
        if forwards and all(entry.kind != "step" for entry in order[forwards[-1] : culprit]):
            order[forwards[-1]].note = order.pop(culprit).note
    elif alarm.rule == "missing-zero-grad":
        return _cleared_after_steps(order, stepped, "add this clear")
    elif alarm.rule == "gradient-discarded":
        kept_entries = [entry for entry, was in zip(order, actual) if was.role != "culprit"]
        return _cleared_after_steps(kept_entries, stepped, "moved here")
    return order


def _only_for(names: list[str]) -> str:
    return f"inputs=<parameters of {', '.join(names)}>" if names else "inputs=<the parameters it is meant for>"


def _step_moved(order: list[TimelineEntry], step: int, needed: int, name: str, by_hand: bool) -> list[TimelineEntry]:
    between = order[step + 1 : needed + 1]
    # Its clears go with the step, and no backward in between may add to what it applies.
    cleared = [entry for entry in between if entry.kind == "clear" and name in entry.optimizers]
    moved = [order[step], *(replace(entry, optimizers=[name]) for entry in cleared)]
    kept = []
    for entry in between:
        others = [other for other in entry.optimizers if other != name]
        if entry.kind == "backward":
            note = "autograd.grad, assigned later" if by_hand else _only_for(others)
            kept.append(replace(entry, optimizers=others, note=note))
        elif others or entry.kind != "clear":
            kept.append(replace(entry, optimizers=others))
    return [*order[:step], *kept, *(replace(entry, note="moved here") for entry in moved), *order[needed + 1 :]]


def _usual_order(order: list[TimelineEntry], name: str) -> list[TimelineEntry]:
    sites = {entry.kind: entry.site for entry in order if entry.kind == "forward" or name in entry.optimizers}
    kinds = ("clear", "forward", "backward", "step")
    return [TimelineEntry(kind, sites.get(kind), [] if kind == "forward" else [name]) for kind in kinds]


def _cleared_after_steps(order: list[TimelineEntry], name: str, note: str) -> list[TimelineEntry]:
    result = []
    for entry in order:
        result.append(entry)
        if entry.kind == "step" and name in entry.optimizers:
            result.append(TimelineEntry("clear", None, [name], note=note))
    return result
