"""This module remembers the loop's recent events, which a finding shows beside their corrected order."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from typing import Callable, Collection, Sequence

from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.report.model import MAX_TIMELINE, TimelineEntry
from gradsafe_plugins.rules.orders import EventEntry
from gradsafe_plugins.rules.rule import Fault
from gradsafe_plugins.source.places import Place, frames_of, line_of

_MEMORY = 256  # how many events are remembered
_MAX_FAULTS = 64
_MAX_SHOWN = 6  # how many optimizers are shown for one event
_MAX_NAMED = 32  # how many optimizers are named for one event, since each name costs a search


@dataclass
class _Event:
    """An event is a forward, a backward, an unscale, a clip, a step or a `zero_grad`."""

    kind: str
    place: Place
    serial: int  # a forward has the serial of the event before it
    optimizers: Collection[OptimizerInfo]
    scaled: bool


class Timeline:
    """The timeline holds the last few hundred events, and the faults of order among them."""

    def __init__(self) -> None:
        self._events: deque[_Event] = deque(maxlen=_MEMORY)
        self._faults: deque[tuple[Fault, int]] = deque(maxlen=_MAX_FAULTS)  # each with the serial of its last event

    def add(
        self, kind: str, place: Place, serial: int, optimizers: Collection[OptimizerInfo] = (), scaled: bool = False
    ) -> None:
        self._events.append(_Event(kind, place, serial, optimizers, scaled))

    def note(self, fault: Fault) -> int:
        """Remember an ordering fault, new or not, and return the serial of the latest event."""
        self._faults.append((fault, self._events[-1].serial if self._events else 0))
        return self._faults[-1][1]

    def is_forgetting(self, serial: int) -> bool:
        """Return whether the events before this one will soon drop out of the timeline."""
        return len(self._events) > _MEMORY // 2 and self._events[-_MEMORY // 2].serial > serial

    def clear(self) -> None:
        self._events.clear()
        self._faults.clear()

    def explain(
        self, new: Sequence[tuple[Fault, int]], counts: Callable[[Fault], bool], name: Callable[[OptimizerInfo], str]
    ) -> tuple[list[list[TimelineEntry]], list[TimelineEntry]]:
        """Return each new fault's timeline, and one order that corrects them and the recent faults still reported."""
        recent = [(fault, at) for fault, at in list(self._faults) if counts(fault)]
        end = max(at for _, at in new)
        for fault, at in recent:  # a further backward of the same graph may need the same step moved further
            if fault.operation == "step" and (fault.since or 0) < end:
                end = max(end, at)
        faults = [fault for fault, _ in new]
        events = _span(list(self._events), faults, end)
        own = [info for fault in faults for info in fault.optimizers.values()]
        # If an event has too many optimizers, it shows the findings' own, and then those that step or clear nearby.
        involved = [*own, *(info for event in events if len(event.optimizers) == 1 for info in event.optimizers)]
        rank = {info: at - len(involved) for at, info in enumerate(dict.fromkeys(involved))}
        actual = [
            _entry(event, faults, sorted(event.optimizers, key=lambda it: rank.get(it, 0)), name) for event in events
        ]
        event_of = {id(entry.named): event for entry, event in zip(actual, events)}

        def with_roles(order: Sequence[TimelineEntry], fault: Fault) -> list[TimelineEntry]:
            found = (event_of[id(entry.named)] if isinstance(entry, EventEntry) else None for entry in order)
            return [replace(entry, role=_role(event, fault) if event else None) for entry, event in zip(order, found)]

        order: list[TimelineEntry] = list(actual) if all(len(it.optimizers) <= _MAX_NAMED for it in events) else []
        corrected = set()
        in_span = [fault for fault, at in recent if events and events[0].serial < at <= events[-1].serial]
        for fault in [*faults, *in_span]:
            marked, key = with_roles(order, fault), _fix_key(fault)
            is_in_view = any(entry.role not in (None, "saved") for entry in marked)
            if order and key not in corrected and (is_in_view or any(fault is it for it in faults)):
                corrected.add(key)
                names = {role: name(info) for role, info in fault.optimizers.items()}
                order = fault.rule.corrected_order(fault, marked, names)
        order = _plain([replace(entry, role=None) for entry in order])
        is_whole = not any(entry.note for entry in order[:-MAX_TIMELINE])
        timelines = [_nearest_to_roles(_plain(with_roles(actual, fault))) for fault in faults]
        return timelines, order[-MAX_TIMELINE:] if is_whole else []


def _span(events: list[_Event], faults: list[Fault], end: int) -> list[_Event]:
    """Return the events from the step before the first one involved, to the steps and clears that follow the last."""
    earliest = min(faults, key=lambda fault: fault.since or 0)
    since = earliest.since or 0
    first = next((at for at, event in enumerate(events) if event.serial >= since), len(events))
    if first < len(events) and events[first].kind == "step" and events[first].serial == since:
        first += any(victim.serial for victim in earliest.victims)  # the forward came after that step
    while first > 0 and events[first - 1].kind != "step":
        first -= 1
    span: list[_Event] = []
    calls: set[object] = set()
    seen: set[OptimizerInfo] = set()
    for event in events[first:]:
        call = event.kind, line_of(event.place), *event.optimizers
        is_new_turn = event.kind in ("forward", "backward") or call in calls or seen.isdisjoint(event.optimizers)
        if event.serial > end and is_new_turn:
            break
        calls.add(call)
        seen.update(event.optimizers)
        span.append(event)
    return span


def _entry(
    event: _Event, faults: list[Fault], ranked: list[OptimizerInfo], name: Callable[[OptimizerInfo], str]
) -> EventEntry:
    saver = next((fault for fault in faults if _role(event, fault) == "saved"), None)
    frames = frames_of(_victims_line(event, saver) if saver else event.place)
    named = {info: name(info) for info in ranked[:_MAX_NAMED]}
    names = [named[info] for info in event.optimizers if info in named]
    site = frames[-1] if frames else None
    return EventEntry(event.kind, site, names, scaled=event.scaled, place=event.place, named=named)


def _fix_key(fault: Fault) -> object:
    """Return a key that faults share if one change fixes them. Some rules change only their own backward."""
    backward = fault.backward
    is_single = backward is not None and (fault.operation == "step" or backward.place is fault.culprit)
    return fault.rule, line_of(fault.culprit), *fault.optimizers.values(), is_single and backward


def _plain(order: list[TimelineEntry]) -> list[TimelineEntry]:
    """Return the entries as the report holds them, with none twice in a row."""
    entries: list[TimelineEntry] = []
    for it in order:
        ranked = [name for name in it.named.values() if name in it.optimizers] if isinstance(it, EventEntry) else []
        names = [name for name in it.optimizers if name not in ranked[_MAX_SHOWN:]]
        entry = TimelineEntry(it.kind, it.site, names, it.role, it.note, it.scaled)
        if entries[-1:] != [entry]:
            entries.append(entry)
    return entries


def _nearest_to_roles(entries: list[TimelineEntry]) -> list[TimelineEntry]:
    """Return the `MAX_TIMELINE` entries that are nearest to those with a role in the fault, in order."""
    marked = [at for at, entry in enumerate(entries) if entry.role] or [len(entries)]
    nearest = sorted(range(len(entries)), key=lambda at: min(abs(at - mark) for mark in marked))
    return [entries[at] for at in sorted(nearest[:MAX_TIMELINE])]


def _victims_line(forward: _Event, fault: Fault) -> Place:
    """Return the line of the loop that led to the save, if that is in the same function as the forward's start."""
    loop = [code for code, _ in forward.place[0]]
    for victim in reversed(fault.victims):
        for frame in victim.place[0] if victim.serial == forward.serial else ():
            if frame[0] in loop:
                return [frame], None
    return forward.place


def _role(event: _Event, fault: Fault) -> str | None:
    """Return the label that the timeline gives an event for its part in a fault, or None if it has no part."""
    is_mutation = fault.operation == "step"
    if event.kind == "forward":
        return "saved" if any(victim.serial == event.serial for victim in fault.victims) else None
    if event.kind == "backward":
        if event.place is fault.culprit:
            return "culprit"
        is_needed = fault.backward is not None and event.serial == fault.backward.serial
        return "needed" if is_needed and (is_mutation or fault.stock_raises) else None
    line = line_of(fault.culprit)
    if event.place is fault.culprit or (event.kind == "clear" and line and line == line_of(event.place)):
        return "overwritten" if is_mutation else "culprit"
    return None
