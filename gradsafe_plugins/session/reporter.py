"""Keeps a run's report: a finding for each rule and culprit line, each told once, and the count of iterations."""

from __future__ import annotations

import copy
import threading
from dataclasses import dataclass, field
from typing import Callable, Sequence

from gradsafe_plugins.errors import GradSafeError, bug_count
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.report.model import MAX_FINDINGS, MAX_VICTIMS, Finding, Report
from gradsafe_plugins.report.roots import project_root
from gradsafe_plugins.report.text import render_finding, summary_line, window_line
from gradsafe_plugins.rules.rule import Fault
from gradsafe_plugins.rules.saved_tensor_mutated import SavedTensorMutated
from gradsafe_plugins.rules.step_before_backward import StepBeforeBackward
from gradsafe_plugins.session.counts import UNCHECKED, Counts
from gradsafe_plugins.session.names import Names
from gradsafe_plugins.session.output import Output, Ranks
from gradsafe_plugins.session.timeline import Timeline
from gradsafe_plugins.settings import Settings
from gradsafe_plugins.source.places import Place, frames_of, line_of, module_of

_BUG = "gradsafe hit a bug of its own, so the run after that point does not count as checked"
_UNCHECKED_RANKS = "{} of {} ranks ran without gradsafe; start the whole job with `gradsafe exec`"
_IGNORED_FAULT = "{} occurred, and was ignored"
_IGNORED_WRITE = "{} is ignored, so a write that may have changed a saved tensor was not checked or repaired"
_ITERATIONS_TO_FIND_LINE = 2


@dataclass
class _Entry:
    """A finding, and what is needed to add to it."""

    finding: Finding
    victims: dict[object, set[int]] = field(default_factory=dict)  # by line, the ids of the modules


class Reporter:
    """Keeps the report of a run, and says what is new in it."""

    def __init__(self, settings: Settings) -> None:
        self.report = Report(ended=False, root=project_root())
        self.ranks = Ranks()
        self.output = Output(self.ranks)
        self.names = Names()
        self.timeline = Timeline()
        self.settings = settings
        self._news_at_summary = ""
        self._last_summary = ""
        self._ranks_spot = ""
        self._entries: dict[object, _Entry] = {}
        self._untold: list[object] = []
        # Ordering findings wait for the rest of their iteration, and then get one corrected order.
        self._waiting: dict[object, tuple[Fault, int]] = {}  # each with the serial of its last event
        self._waiting_for = 0  # an iteration
        self._lock = threading.RLock()
        self.has_stopped = False  # the program may have caught it
        # Asked about each fault at which stock PyTorch raises. A test of that error must get it, not a repair.
        self.program_awaits_error: Callable[[Finding], bool] | None = None
        self._raised: list[Finding] = []  # told only by an error so far
        self._bugs_before = bug_count()
        self._counts = Counts(self.report)
        # Bound here to spare a call in each iteration of a long run.
        self.count_iteration = self._counts.count_iteration
        self.count_backward = self._counts.count_backward
        self.count_watched = self._counts.count_watched

    @property
    def baseline(self) -> Baseline | None:
        baseline = self.settings.baseline
        return baseline if isinstance(baseline, Baseline) else None

    def begin(self) -> None:
        """A session starts, perhaps not the first."""
        self.report.ended, self.report.cut_short = False, None
        self._counts.begin()
        self.names.begin()
        self.ranks.call_roll()

    def keep_current(self) -> None:
        """Called after each backward and each step, in every phase."""
        if self.ranks.missing:
            self.ranks.call_roll_now_and_then()
        if self.output.is_live:
            with self._lock:
                if not self.report.ended:
                    self._note_bugs()
                    self._note_missing_ranks()
                    self.output.update(self.report)

    def count_step(self) -> None:
        self.report.checked.steps += 1

    def ignores_write(self, write: Write) -> bool:
        rule = SavedTensorMutated if write.step is None else StepBeforeBackward
        is_ignored = bool(self.settings.ignore) and self.ignores(rule.name, write.place)
        if is_ignored:
            self.note_blind_spot(_IGNORED_WRITE.format(rule.name))
        return is_ignored

    def silences(self, fault: Fault) -> bool:
        """Whether it is ignored. The run is then not called clean, unless it is only a note."""
        is_ignored = self.ignores(fault.rule.name, fault.culprit)
        if is_ignored and fault.severity != "note":
            self.note_blind_spot(_IGNORED_FAULT.format(fault.rule.name))
        return is_ignored

    def ignores_some_write(self) -> bool:
        return any(
            entry.startswith((SavedTensorMutated.name, StepBeforeBackward.name)) for entry in self.settings.ignore
        )

    def ignores(self, rule: str, culprit: Place | None) -> bool:
        settings = self.settings
        if not settings.ignore:
            return False
        return settings.ignores(rule, frames_of(culprit)[-1] if culprit and culprit[0] else None)

    def note_blind_spot(self, text: str) -> None:
        spots = self.report.blind_spots
        if text not in spots:
            # The last line quotes the first one, and counts the unchecked iterations anyway.
            spots.insert(spots.index(UNCHECKED) if UNCHECKED in spots else len(spots), text)

    def record(self, fault: Fault, iteration: int) -> tuple[Finding, bool]:
        """Also return whether the finding is new."""
        with self._lock:
            key = _key(fault)
            entry = self._entries.get(key)
            is_new = entry is None
            if entry is None:
                entry = _Entry(self._finding(fault, iteration))
                self._add_details(entry, fault)
                if self.baseline is not None:
                    entry.finding.known = self.baseline.knows(entry.finding, self.report.root)
                if not fault.stops and not self._has_room_for(entry.finding):
                    self.note_blind_spot(f"only the first {MAX_FINDINGS} findings are listed")
                    return entry.finding, True
                self._entries[key] = entry
                self._untold.append(key)
                self.report.findings.append(entry.finding)
                self._absorb_nameless(fault, entry.finding)
            else:
                entry.finding.count += 1
                if fault.stops or fault.forward_traceback:
                    renewed = self._finding(fault, iteration)
                    entry.finding.message, entry.finding.advice = renewed.message, renewed.advice
                victims = len(entry.finding.victims)
                self._add_details(entry, fault)
                if entry.finding.known and self.baseline is not None and len(entry.finding.victims) > victims:
                    entry.finding.known = self.baseline.knows(entry.finding, self.report.root)
            if fault.since is not None:
                self._note_order(key, fault, is_new, iteration)
            if is_new:
                self._save()
            return entry.finding, is_new

    def _note_order(self, key: object, fault: Fault, is_new: bool, iteration: int) -> None:
        serial = self.timeline.note(fault)
        if is_new:
            self._waiting[key] = fault, serial
        if is_new or (fault.operation == "step" and any((fault.since or 0) < at for _, at in self._waiting.values())):
            self._waiting_for = iteration

    def _has_room_for(self, new: Finding) -> bool:
        """Past the limit, only for the first of its kind: a gate must not pass because the list was full."""
        findings = self.report.findings
        return len(findings) < MAX_FINDINGS or all(
            (it.severity, it.known) != (new.severity, new.known) for it in findings
        )

    def hint(self, fault: Fault) -> None:
        """Of what will be a finding at exit, unless the program mends its ways."""
        for role, info in fault.optimizers.items():
            self.output.note("gradsafe: " + fault.hint.replace(f"{{{role}}}", self.names.optimizer(info)))

    def tell_swallowed(self) -> None:
        """The program goes on after a stop, so it has caught the error that carried the finding."""
        while self._raised:
            finding = self._raised.pop(0)
            self._tell(finding, (finding.rule, finding.message))

    def end_inner_run(self) -> None:
        self.output.log_to(None)
        self.tell_pending()
        self._save()

    def finish(self, error: BaseException | None) -> None:
        """`error` ended the run."""
        if not self._is_carried_by(error):
            self.tell_swallowed()
        self.tell_pending()
        if error is not None:
            self.report.cut_short = f"the run ended early, with {type(error).__name__}"
            if not self.report.findings and bug_count() == self._bugs_before:
                self.note_blind_spot(self.report.cut_short)
        self._note_bugs()
        self.report.ended = True
        self._save()
        if self.output.has_last_word(self.report):
            self._summarise(summary_line(self.report))
        self.timeline.clear()  # its events lead to the optimizers' parameters

    def _is_carried_by(self, error: BaseException | None) -> bool:
        while error is not None and not isinstance(error, GradSafeError):
            error = error.__cause__ or error.__context__
        return error is not None

    def _save(self) -> None:
        with self._lock:
            self.ranks.call_roll()
            self._note_ranks()
            self.output.save(self.report)

    def _note_ranks(self) -> None:
        """Where this process stands in its group, and whether the other ranks are checked too."""
        self.ranks.enter_in(self.report)
        self._note_missing_ranks()

    def _note_missing_ranks(self) -> None:
        report, ranks = self.report, self.ranks
        if ranks.missing or self._ranks_spot:
            spot = _UNCHECKED_RANKS.format(ranks.missing, ranks.size) if ranks.missing else ""
            if spot != self._ranks_spot:
                others = [other for other in report.blind_spots if other != self._ranks_spot]
                report.blind_spots[:], self._ranks_spot = [spot, *others] if spot else others, spot
            for finding in report.findings:
                finding.unchecked_ranks = ranks.missing

    def _tell(self, finding: Finding, subject: object) -> None:
        self._note_ranks()
        self.output.tell(finding, subject)

    def tell_pending(self, iteration: int | None = None) -> None:
        """An ordering finding waits for the rest of its iteration, and one that lacks a line or a rank for a while."""
        for key in list(self._untold):
            entry = self._entries[key]
            is_early = key in self._waiting and iteration == self._waiting_for
            if is_early and not self.timeline.is_forgetting(self._waiting[key][1]):
                continue
            finding = entry.finding
            lacks_a_line = finding.culprit is None or (finding.outcome == "repaired" and not finding.victims)
            self.ranks.call_roll()
            may_change = lacks_a_line or (finding.outcome == "repaired" and self.ranks.missing)
            if may_change and iteration is not None and iteration < finding.iteration + _ITERATIONS_TO_FIND_LINE:
                continue
            self._complete(key)
            self._tell(finding, key)
            self._save()

    def tell_summary(self) -> None:
        """When the window closes: once, and again only if there is news."""
        self._note_bugs()
        self.ranks.call_roll()
        self._note_ranks()
        news = repr([len(self.report.blind_spots), *(finding.outcome for finding in self.report.findings)])
        if news != self._news_at_summary:
            self._news_at_summary = news
            self._summarise(window_line(self.report, self.settings.always_on), ("window", news))

    def _summarise(self, line: str, subject: object = None) -> None:
        if line != self._last_summary:  # a resumed run may have added nothing
            self._last_summary = line
            self.output.note(line, subject)

    def _note_bugs(self) -> None:
        if bug_count() > self._bugs_before:
            self.note_blind_spot(_BUG)
            self.report.cut_short = _BUG

    def stop(self, findings: Sequence[Finding], preface: str) -> GradSafeError:
        """The error to raise. It carries the findings' text, so they are told only if the program catches it."""
        self.has_stopped = True
        for finding in findings:
            if finding.outcome != "stopped":
                self._raised.append(finding)
            finding.outcome = "stopped"
        for key in list(self._untold):
            if any(self._entries[key].finding is finding for finding in findings):
                self._complete(key)
        self._save()
        for finding in findings:
            self.output.note_shown(finding)
        texts = [preface, *(render_finding(finding) for finding in findings)]
        return GradSafeError("\n\n".join(texts), self.report)

    def _finding(self, fault: Fault, iteration: int) -> Finding:
        names = {role: self.names.optimizer(info) for role, info in fault.optimizers.items()}
        message, advice = fault.message, fault.advice
        for role, name in names.items():
            message, advice = (text.replace(f"{{{role}}}", name) for text in (message, advice))
        is_repaired = fault.victims and fault.severity == "error" and not fault.stops
        return Finding(
            fault.rule.name,
            "error" if self.settings.strict and fault.severity == "warning" else fault.severity,
            "repaired" if is_repaired and self.settings.on_violation != "warn" else "flagged",
            message,
            advice,
            iteration,
            culprit=self.names.culprit(fault.culprit, fault.operation),
            backward=self.names.site(fault.backward.place if fault.backward else None),
            optimizers=names,
            origin=self.names.site(fault.origin),
        )

    def _add_details(self, entry: _Entry, fault: Fault) -> None:
        finding = entry.finding
        if fault.stock_raises:
            finding.stock_pytorch = "raises"
        copies = {victim.copy: victim.copied_bytes for victim in fault.victims}
        finding.copied_bytes = max(finding.copied_bytes, sum(copies.values()))
        tracebacks = (victim.forward_traceback for victim in fault.victims if victim.forward_traceback)
        finding.forward_traceback = fault.forward_traceback or next(tracebacks, finding.forward_traceback)
        for victim in fault.victims:
            line, module = line_of(victim.place), id(module_of(victim.place))
            # After the window a record knows its line, but not its module.
            is_known = line in entry.victims and (victim.place[1] is None or module in entry.victims[line])
            if not is_known and sum(map(len, entry.victims.values())) < MAX_VICTIMS:
                site = self.names.site(victim.place, victim.operation, victim.tensor or None)
                if site is not None:
                    entry.victims.setdefault(line, set()).add(module)
                    if site not in finding.victims:  # a module made anew for each call has a new id each time
                        finding.victims.append(site)

    def _complete(self, key: object) -> None:
        self._untold.remove(key)
        if key in self._waiting:
            waiting, self._waiting = self._waiting, {}
            timelines, corrected = self.timeline.explain(
                list(waiting.values()), lambda fault: _key(fault) in self._entries, self.names.optimizer
            )
            for entry, timeline in zip(map(self._entries.__getitem__, waiting), timelines):
                entry.finding.timeline, entry.finding.corrected = timeline, copy.deepcopy(corrected)

    def _absorb_nameless(self, fault: Fault, finding: Finding) -> None:
        """Its writer is known now, so the finding that had no culprit becomes this one."""
        for victim in fault.victims if finding.culprit else ():
            nameless = self.withdraw((fault.rule.name, None, line_of(victim.place)))
            if nameless is not None:
                finding.iteration = nameless.iteration
                finding.count += nameless.count

    def withdraw(self, key: object) -> Finding | None:
        self._waiting.pop(key, None)
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self.report.findings[:] = [finding for finding in self.report.findings if finding is not entry.finding]
        if key in self._untold:
            self._untold.remove(key)
        return entry.finding


def _key(fault: Fault) -> object:
    line = line_of(fault.culprit)
    if line is None and fault.victims:
        return fault.rule.name, None, line_of(fault.victims[0].place)
    return fault.rule.name, line
