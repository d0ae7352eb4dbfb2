"""This module keeps the report of a run. It turns the policy's faults into findings, and shows each one once."""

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
_IGNORED_WRITE = "{} is ignored, so a write that may have changed a saved tensor was not checked or repaired"
_ITERATIONS_TO_FIND_LINE = 2  # how long to hold back a finding that still lacks a line


@dataclass
class _Entry:
    """An entry holds a finding, and remembers which saved tensors it lists already."""

    finding: Finding
    victims: dict[object, set[int]] = field(default_factory=dict)  # the ids of the modules that saved, by line


class Reporter:
    """The reporter has one finding for each rule and faulty line. A resumed run keeps its reporter."""

    def __init__(self, settings: Settings) -> None:
        self.report = Report(ended=False, root=project_root())
        self.ranks = Ranks(self.report)
        self.output = Output(self.ranks)
        self.names = Names()
        self.timeline = Timeline()
        self.settings = settings
        self._news_at_summary = ""
        self._last_summary = ""
        self._entries: dict[object, _Entry] = {}
        self._untold: list[object] = []  # the keys of the findings that have not been shown yet
        # Ordering findings wait for the rest of their iteration, and then get one corrected order.
        self._waiting: dict[object, tuple[Fault, int]] = {}  # each with the serial of its last event
        self._waiting_for = 0  # the iteration whose end they wait for
        self._lock = threading.RLock()
        self.has_stopped = False  # a GradSafeError was raised, which the program may have caught
        # If this returns True for a fault at which PyTorch raises, a test expects that error, so nothing is repaired.
        self.program_awaits_error: Callable[[Finding], bool] | None = None
        self._raised: list[Finding] = []  # findings that were shown only in a GradSafeError, and not logged
        self._bugs_before = bug_count()
        self.counts = Counts(self.report)

    def begin(self) -> None:
        """Start a session, which may not be the first."""
        self.report.ended, self.report.cut_short = False, None
        self.counts.begin()
        self.names.begin()
        self.ranks.count()

    def keep_current(self) -> None:
        """Bring the report's files up to date. This runs after each backward and each step, in every phase."""
        if self.ranks.missing:
            self.ranks.count_now_and_then()
        if self.output.is_live:
            with self._lock:
                if not self.report.ended:
                    self._note_bugs()
                    self.ranks.note_missing()
                    self.output.update(self.report)

    def ignores_write(self, write: Write) -> bool:
        rule = SavedTensorMutated if write.step is None else StepBeforeBackward
        is_ignored = bool(self.settings.ignore) and self.ignores(rule.name, write.place)
        if is_ignored:
            self.note_blind_spot(_IGNORED_WRITE.format(rule.name))
        return is_ignored

    def ignores_some_write(self) -> bool:
        """Return whether the user's settings ignore either rule on overwritten tensors, at any line."""
        rules = SavedTensorMutated.name, StepBeforeBackward.name
        return any(entry.startswith(rules) for entry in self.settings.ignore)

    def ignores(self, rule: str, culprit: Place | None) -> bool:
        if not self.settings.ignore:
            return False
        return self.settings.ignores(rule, frames_of(culprit)[-1] if culprit and culprit[0] else None)

    def note_blind_spot(self, text: str) -> None:
        """Add something that gradsafe could not check to the report, once."""
        spots = self.report.blind_spots
        if text not in spots:
            # The last line quotes the first blind spot. UNCHECKED stays last, as that line counts those iterations.
            spots.insert(spots.index(UNCHECKED) if UNCHECKED in spots else len(spots), text)

    def record(self, fault: Fault, iteration: int) -> tuple[Finding, bool]:
        """Add a fault to its finding, and return that finding and whether it is new."""
        with self._lock:
            key = _key(fault)
            is_new = key not in self._entries
            entry = _Entry(self._finding(fault, iteration)) if is_new else self._entries[key]
            finding, victims = entry.finding, len(entry.finding.victims)
            if not is_new:
                finding.count += 1
                if fault.stops or fault.forward_traceback:
                    renewed = self._finding(fault, iteration)
                    finding.message, finding.advice = renewed.message, renewed.advice
            self._add_details(entry, fault)
            baseline = self.settings.baseline
            if isinstance(baseline, Baseline) and (is_new or (finding.known and len(finding.victims) > victims)):
                finding.known = baseline.knows(finding, self.report.root)
            if is_new and not self._add(key, entry, fault):
                return finding, True
            if fault.since is not None:
                serial = self.timeline.note(fault)
                if is_new:
                    self._waiting[key] = fault, serial
                if is_new or (fault.operation == "step" and any(fault.since < at for _, at in self._waiting.values())):
                    self._waiting_for = iteration
            if is_new:
                self._save()
            return finding, is_new

    def _add(self, key: object, entry: _Entry, fault: Fault) -> bool:
        """List a new finding, and return whether there was room for it."""
        finding, findings = entry.finding, self.report.findings
        # The first finding of each severity is always listed, so that CI cannot pass because the list was full.
        has_kind = any((other.severity, other.known) == (finding.severity, finding.known) for other in findings)
        if len(findings) >= MAX_FINDINGS and has_kind and not fault.stops:
            self.note_blind_spot(f"only the first {MAX_FINDINGS} findings are listed")
            return False
        self._entries[key] = entry
        self._untold.append(key)
        findings.append(finding)
        # Now that the faulty line is known, this finding replaces any about the same saved tensors that lacked it.
        for victim in fault.victims if finding.culprit else ():
            if earlier := self.withdraw((fault.rule.name, None, line_of(victim.place))):
                finding.iteration = earlier.iteration
                finding.count += earlier.count
        return True

    def tell_caught(self) -> None:
        """Show the findings that an error carried, since the program has caught it and goes on."""
        while self._raised:
            finding = self._raised.pop(0)
            self.ranks.update_report()
            self.output.tell(finding, (finding.rule, finding.message))

    def end_inner_run(self) -> None:
        self.output.log_to(None)
        self.tell_pending()
        self._save()

    def finish(self, error: BaseException | None) -> None:
        """End the report, write it and show the last line. `error` ended the run."""
        cause = error
        while cause is not None and not isinstance(cause, GradSafeError):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            self.tell_caught()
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

    def _save(self) -> None:
        with self._lock:
            self.ranks.update_report()
            self.output.save(self.report)

    def tell_pending(self, iteration: int | None = None) -> None:
        """Show new findings. Those on order wait for their iteration to end, and incomplete ones up to two more."""
        for key in list(self._untold):
            entry = self._entries[key]
            is_early = key in self._waiting and iteration == self._waiting_for
            if is_early and not self.timeline.is_forgetting(self._waiting[key][1]):
                continue
            finding = entry.finding
            lacks_a_line = finding.culprit is None or (finding.outcome == "repaired" and not finding.victims)
            self.ranks.update_report()
            may_change = lacks_a_line or (finding.outcome == "repaired" and self.ranks.missing)
            if may_change and iteration is not None and iteration < finding.iteration + _ITERATIONS_TO_FIND_LINE:
                continue
            self._complete(key)
            self.output.tell(finding, key)
            self._save()

    def tell_summary(self) -> None:
        """Show a summary when the window closes: once, and again only if there is news."""
        self._note_bugs()
        self.ranks.update_report()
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
        """Return the error that stops the run. It carries the findings, so they are logged only if it is caught."""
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
            # After the window a save knows its line, but not its module.
            is_known = line in entry.victims and (victim.place[1] is None or module in entry.victims[line])
            if not is_known and sum(map(len, entry.victims.values())) < MAX_VICTIMS:
                site = self.names.site(victim.place, victim.operation, victim.tensor or None)
                if site is not None:
                    entry.victims.setdefault(line, set()).add(module)
                    if site not in finding.victims:  # a module made anew for each call has a new id each time
                        finding.victims.append(site)

    def _complete(self, key: object) -> None:
        """Mark a finding as shown. If it is about order, add the timelines to it and to all that waited with it."""
        self._untold.remove(key)
        if key in self._waiting:
            waiting, self._waiting = self._waiting, {}
            timelines, corrected = self.timeline.explain(
                list(waiting.values()), lambda fault: _key(fault) in self._entries, self.names.optimizer
            )
            for entry, timeline in zip(map(self._entries.__getitem__, waiting), timelines):
                entry.finding.timeline, entry.finding.corrected = timeline, copy.deepcopy(corrected)

    def withdraw(self, key: object) -> Finding | None:
        """Remove a finding from the report, and return it."""
        self._waiting.pop(key, None)
        entry = self._entries.pop(key, None)
        if entry is None:
            return None
        self.report.findings[:] = [finding for finding in self.report.findings if finding is not entry.finding]
        if key in self._untold:
            self._untold.remove(key)
        return entry.finding


def _key(fault: Fault) -> object:
    """Return a key that is equal for all faults of one finding: the rule, and the faulty or else the saving line."""
    line = line_of(fault.culprit)
    if line is None and fault.victims:
        return fault.rule.name, None, line_of(fault.victims[0].place)
    return fault.rule.name, line
