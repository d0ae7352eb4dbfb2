"""Turns alarms into findings: one for each rule and culprit line, each told once."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Sequence

from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.lifecycle.output import Output
from gradsafe_plugins.observe.names import Names
from gradsafe_plugins.observe.sites import Place, frames_of, line_of, module_of
from gradsafe_plugins.report.model import MAX_FINDINGS, MAX_VICTIMS, SEVERITIES, Finding, Report
from gradsafe_plugins.report.text import render_finding, summary_line
from gradsafe_plugins.rules import step_before_backward, timeline
from gradsafe_plugins.rules.alarm import Alarm
from gradsafe_plugins.settings import Settings

_ITERATIONS_TO_FIND_WRITER = 2


@dataclass
class _Entry:
    finding: Finding
    alarm: Alarm | None  # until the finding is told
    victims: set[object] = field(default_factory=set)


class Reporter:
    def __init__(self, settings: Settings) -> None:
        self.report = Report()
        self.output = Output()
        self.names = Names()
        self.timeline = timeline.Timeline()
        self.settings = settings
        self._summarised = ""
        self._entries: dict[object, _Entry] = {}
        self.untold: list[object] = []
        self._lock = threading.RLock()

    def ignores(self, rule: str, culprit: Place | None) -> bool:
        settings = self.settings
        if not settings.ignore:
            return False
        return settings.ignores(rule, frames_of(culprit)[-1] if culprit and culprit[0] else None)

    def note_blind_spot(self, text: str) -> None:
        if text not in self.report.blind_spots:
            self.report.blind_spots.append(text)

    def knows(self, alarm: Alarm) -> bool:
        return _key(alarm) in self._entries

    def record(self, alarm: Alarm, iteration: int) -> Finding | None:
        """None if the user ignores it."""
        if self.ignores(alarm.rule, alarm.culprit):
            return None
        with self._lock:
            key = _key(alarm)
            entry = self._entries.get(key)
            is_new = entry is None
            if entry is None:
                entry = _Entry(self._finding(alarm, iteration), alarm)
                if len(self._entries) >= MAX_FINDINGS and not alarm.stops:
                    self.note_blind_spot(f"only the first {MAX_FINDINGS} findings are listed")
                    return entry.finding
                self._entries[key] = entry
                self.untold.append(key)
                self.report.findings.append(entry.finding)
                self._absorb_nameless(alarm, entry.finding)
            else:
                entry.finding.count += 1
                if alarm.stops or alarm.forward_traceback:
                    renewed = self._finding(alarm, iteration)
                    entry.finding.message, entry.finding.advice = renewed.message, renewed.advice
            self._add_details(entry, alarm)
            if is_new:
                self.output.save(self.report)
            return entry.finding

    def withdraw(self, rule: str, culprit: Place | None) -> None:
        self._remove((rule, line_of(culprit)))

    def tell_pending(self, iteration: int | None = None, mid_iteration: bool = False) -> None:
        """An ordering finding waits for the rest of its iteration, and one with no culprit for its writer."""
        for key in list(self.untold):
            entry = self._entries[key]
            if entry.alarm is None or (mid_iteration and entry.alarm.since is not None):
                continue
            nameless = entry.finding.culprit is None
            if nameless and iteration is not None and iteration < entry.finding.iteration + _ITERATIONS_TO_FIND_WRITER:
                continue
            self._complete(key)
            self.output.tell(render_finding(entry.finding), key)
            self.output.save(self.report)

    def tell_summary(self) -> None:
        """Once, and again only if there is news."""
        outcome = repr([len(self.report.blind_spots), *(finding.outcome for finding in self.report.findings)])
        if outcome != self._summarised:
            self._summarised = outcome
            self.output.note(summary_line(self.report))

    def stop(self, findings: Sequence[Finding], preface: str = "") -> GradSafeError:
        """The error to raise. It carries the findings' text, so they are not told as well."""
        for finding in findings:
            finding.outcome = "stopped"
        for key in list(self.untold):
            if any(self._entries[key].finding is finding for finding in findings):
                self._complete(key)
        self.output.save(self.report)
        texts = [preface or "gradsafe stopped the run", *(render_finding(finding) for finding in findings)]
        return GradSafeError("\n\n".join(texts), self.report)

    def _finding(self, alarm: Alarm, iteration: int) -> Finding:
        names = {role: self.names.optimizer(info) for role, info in alarm.optimizers.items()}
        message, advice = alarm.message, alarm.advice
        for role, name in names.items():
            message, advice = (text.replace(f"{{{role}}}", name) for text in (message, advice))
        return Finding(
            alarm.rule,
            "error" if self.settings.strict else SEVERITIES[alarm.rule],
            "repaired" if alarm.victims and not alarm.stops else "flagged",
            message,
            advice,
            iteration,
            culprit=self.names.site(alarm.culprit, alarm.operation),
            backward=self.names.site(alarm.backward.place if alarm.backward else None),
            optimizers=names,
        )

    def _add_details(self, entry: _Entry, alarm: Alarm) -> None:
        finding = entry.finding
        if alarm.stock_raises:
            finding.stock_pytorch = "raises"
        copies = {victim.copy: victim.copied_bytes for victim in alarm.victims}
        finding.copied_bytes = max(finding.copied_bytes, sum(copies.values()))
        tracebacks = (victim.forward_traceback for victim in alarm.victims if victim.forward_traceback)
        finding.forward_traceback = alarm.forward_traceback or next(tracebacks, finding.forward_traceback)
        for victim in alarm.victims:
            identity = line_of(victim.place), id(module_of(victim.place))
            if len(entry.victims) < MAX_VICTIMS and identity not in entry.victims:
                site = self.names.site(victim.place, victim.operation, victim.tensor)
                if site is not None:
                    entry.victims.add(identity)
                    if site not in finding.victims:  # a module made anew for each call has a new id each time
                        finding.victims.append(site)

    def _complete(self, key: object) -> None:
        entry = self._entries[key]
        alarm, entry.alarm = entry.alarm, None
        self.untold.remove(key)
        if alarm is None or alarm.since is None:
            return
        finding = entry.finding
        finding.timeline = self.timeline.around(alarm, self.names.optimizer)
        stepped = alarm.optimizers.get("stepped")
        shared = bool(stepped and alarm.backward and step_before_backward.shares_parameters(stepped, alarm.backward))
        finding.corrected = timeline.corrected(alarm, finding.timeline, finding.optimizers, shared)

    def _absorb_nameless(self, alarm: Alarm, finding: Finding) -> None:
        """Its writer is known now, so the finding that had no culprit becomes this one."""
        for victim in alarm.victims if finding.culprit else ():
            nameless = self._remove((alarm.rule, None, line_of(victim.place)))
            if nameless is not None:
                finding.iteration = nameless.iteration
                finding.count += nameless.count

    def _remove(self, key: object) -> Finding | None:
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self.report.findings[:] = [finding for finding in self.report.findings if finding is not entry.finding]
        if key in self.untold:
            self.untold.remove(key)
        return entry.finding


def _key(alarm: Alarm) -> object:
    line = line_of(alarm.culprit)
    if line is None and alarm.victims:
        return alarm.rule, None, line_of(alarm.victims[0].place)
    return alarm.rule, line
