"""The recent events of the loop, for a finding to show."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Callable, Collection

from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.report.model import MAX_TIMELINE, TimelineEntry
from gradsafe_plugins.rules.rule import Alarm
from gradsafe_plugins.source.places import Place, frames_of, line_of

_MEMORY = 256
_MAX_NAMES = 6


@dataclass
class _Event:
    """A forward, backward, unscale, clip, step or clear."""

    kind: str
    place: Place
    serial: int  # of a forward, that of the event before it
    optimizers: Collection[OptimizerInfo]
    scaled: bool


class Timeline:
    """The last few hundred events."""

    def __init__(self) -> None:
        self._events: deque[_Event] = deque(maxlen=_MEMORY)

    def add(
        self, kind: str, place: Place, serial: int, optimizers: Collection[OptimizerInfo] = (), scaled: bool = False
    ) -> None:
        self._events.append(_Event(kind, place, serial, optimizers, scaled))

    def clear(self) -> None:
        self._events.clear()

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
            entry = TimelineEntry(event.kind, frames[-1] if frames else None, names, role, scaled=event.scaled)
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
    is_mutation = alarm.operation == "step"
    if event.kind == "forward":
        return "saved" if event.serial in saved_at else None
    if event.kind == "backward":
        if event.place is alarm.culprit:
            return "culprit"
        is_reader = alarm.backward is not None and event.serial == alarm.backward.serial
        return "needed" if is_reader and (is_mutation or alarm.stock_raises) else None
    if event.place is alarm.culprit or (event.kind == "clear" and line_of(event.place) == line_of(alarm.culprit)):
        return "overwritten" if is_mutation else "culprit"
    return None
