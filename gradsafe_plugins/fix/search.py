"""Tries candidate edits until the program has no finding and still computes what the repaired run does."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field, replace
from typing import Callable, Sequence

from gradsafe_plugins.fix import candidates, comparison
from gradsafe_plugins.fix.progress import faults, line_origins
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.source import Edit, UneditableError, Workspace
from gradsafe_plugins.fix.trial import Outcome, Stack, Trial
from gradsafe_plugins.launch import Program
from gradsafe_plugins.report import phrases
from gradsafe_plugins.report.model import MAX_VICTIMS, SEVERITIES, Finding
from gradsafe_plugins.settings import Settings

_NOTES = [rule for rule, severity in SEVERITIES.items() if severity == "note"]  # they stand in no edit's way


@dataclass(frozen=True)
class Limits:
    """How much a search may try."""

    iterations: int | None = None  # None: the checker's window, or longer until something is found
    runs: int = 40
    seconds: float = 300  # for each run


@dataclass
class Result:
    """What a search found and proved."""

    findings: list[Finding] = field(default_factory=list)  # of the unedited program
    blind_spots: list[str] = field(default_factory=list)
    files: dict[str, tuple[bytes, bytes]] = field(default_factory=dict)  # the proven edit: path -> before, after
    iterations: int = 0
    has_ended: bool = False  # the program did, within those iterations
    runs: int = 0
    refusal: str = ""  # why there is no edit
    output: str = ""  # the end of the program's output, if it failed


class _NoProof(Exception):
    """No edit can be proved. The message says why."""


class Search:
    """Tries edits, one fault after another, until the program is clean."""

    def __init__(
        self, runner: Runner, program: Program, limits: Limits, ignore: Sequence[str], tell: Callable[[str], None]
    ) -> None:
        self._runner = runner
        self._limits = limits
        self._tell = tell
        self._workspace = Workspace()
        self._result = Result()
        self._left_out: dict[Stack, set[int]] = {}  # without which the checker stops the unedited program
        self._refuted: set[object] = set()  # edits that changed the results, and so would again after other edits
        self._eager: comparison.Measurements | None = None  # of a compiled program, when nothing is compiled
        self._trial = Trial(program, os.getcwd(), limits.seconds, (*ignore, *_NOTES))

    def run(self) -> Result:
        try:
            outcome = self._first_run()
            if outcome.report.findings:
                self._take_reference(outcome)
                while outcome.report.findings:
                    outcome = self._cure_one(outcome)
                self._result.files = self._workspace.edited()
        except _NoProof as refusal:
            self._result.refusal = str(refusal)
        return self._result

    def _first_run(self) -> Outcome:
        least = self._limits.iterations or int(Settings().check_iters)
        first = replace(self._trial, iterations=least, waits_for_finding=self._limits.iterations is None)
        started = time.monotonic()
        outcome = self._run("looking for faults", first)
        while stale := candidates.stale_leaks(outcome.facts, outcome.report.findings):
            self._result.findings = outcome.report.findings
            for stack, optimizers in stale.items():
                self._left_out[stack] = self._left_out.get(stack, set()) | optimizers
            first, started = replace(first, left_out=self._left_out), time.monotonic()
            outcome = self._run("looking again, with gradient that leaks into the next step left out", first)
            if not outcome.report.findings and not outcome.failure:
                raise _NoProof("gradient from an old graph leaks into a later step; pass inputs= to that backward")
        # An edit can turn a loop into an endless one.
        seconds = min(self._limits.seconds, 60 + 5 * (time.monotonic() - started))
        self._trial = replace(self._trial, extent=outcome.extent, seconds=seconds)

        findings = self._result.findings = outcome.report.findings
        self._result.blind_spots = outcome.report.blind_spots
        self._result.iterations, self._result.has_ended = outcome.iterations, outcome.has_ended
        for finding in findings:
            if finding.outcome == "stopped":
                raise _NoProof(f"{_name(finding)} cannot be repaired, so there is no run to check an edit against")
        self._require_success(outcome)
        if not outcome.extent.backwards:
            raise _NoProof("no backward ran in the program's own process, so nothing was checked")
        for finding in findings:
            if finding.rule not in candidates.EDITABLE_RULES:
                raise _NoProof(
                    f"{_name(finding)} depends on what you meant, so it gets no edit. "
                    f"Follow its advice, or pass --ignore {finding.rule} to fix the rest"
                )
        return outcome

    def _take_reference(self, first: Outcome) -> None:
        leaks = candidates.leaks(first.facts, first.report.findings)
        unedited = replace(self._trial, left_out={**self._left_out, **leaks})
        if leaks:
            first = self._run("recording the run with the leak left out", unedited)
            self._require_success(first)
        losses = [digest for sample in first.measured[comparison.LOSSES] for digest in sample if digest]
        if all(digest.non_finite for digest in losses):
            raise _NoProof("every loss is NaN or infinite, so any edit would seem to match")
        again = self._run("repeating it", replace(unedited, expected=comparison.essential(first.measured)))
        if again.differs:
            raise _NoProof(
                f"two runs of the unedited program already differ ({again.failure}), so no edit can be checked. "
                "Seed every generator, use deterministic kernels, and do not let a run resume from the last one's files"
            )
        self._require_success(again)
        self._trial = replace(self._trial, expected=comparison.repeatable(first.measured, again.measured))
        if first.has_compiled:
            self._take_eager_reference(replace(unedited, eager=True), first)

    def _take_eager_reference(self, trial: Trial, compiled: Outcome) -> None:
        """The compiler may get the unedited and the edited program wrong in the same way."""
        eager = self._run("recording it with torch.compile off", trial)
        self._require_success(eager)
        difference = comparison.compiled_difference(compiled.measured, eager.measured)
        if difference:
            raise _NoProof(
                f"the compiled and the eager run of the unedited program disagree ({difference}), so no edit can be "
                "checked. Half precision rounds differently when compiled: try float32, or TORCHDYNAMO_DISABLE=1"
            )
        repeatable = self._trial.expected or {}
        self._eager = {series: eager.measured[series] for series in repeatable if series in eager.measured}

    def _cure_one(self, current: Outcome) -> Outcome:
        findings = current.report.findings
        leaks = [finding for finding in findings if finding.rule == candidates.LEAK]
        targets = leaks or [min(findings, key=lambda finding: candidates.EDITABLE_RULES.index(finding.rule))]
        tried: list[dict[str, bytes]] = []
        refuted = set(self._refuted) if targets[0].rule == "saved-tensor-mutated" else set()
        for edit in candidates.candidates(self._workspace, current.facts, targets):
            if self._identity(edit) in refuted:
                continue
            try:
                files = edit.render()
            except (UneditableError, UnicodeError) as error:
                self._workspace.problems[edit.changes[0].source.path] = str(error)
                continue
            if files not in tried:
                tried.append(files)
                outcome = self._try(edit, files, current, targets)
                if outcome is not None:
                    self._workspace.current.update(files)
                    return outcome
        reason = f"no edit held, of {len(tried)} tried," if tried else "there is no edit to try"
        raise _NoProof("; ".join([f"{reason} for {_name(targets[0])}", *self._workspace.problems.values()]))

    def _try(self, edit: Edit, files: dict[str, bytes], current: Outcome, targets: list[Finding]) -> Outcome | None:
        """The edited program's outcome, if the edit holds."""
        trial = replace(self._trial, overlay={**self._workspace.current, **files})
        place = edit.changes[0]
        where = f"{os.path.basename(place.source.path)}:{place.source.line(place.node)}"
        outcome = self._run(f"{where}: {edit.summary}", trial)
        if outcome.differs:
            self._refuted.add(self._identity(edit))
        objection = outcome.failure or self._objection(edit, files, current, targets, outcome)
        if not objection and not outcome.report.findings:
            self._tell("    holds, with no finding left")
            objection = self._run("the edited program in stock PyTorch", replace(trial, checked=False)).failure
            if not objection and self._eager is not None:
                eager = replace(trial, checked=False, eager=True, expected=self._eager)
                objection = self._run("the edited program with torch.compile off", eager).failure
        self._tell(f"    no: {objection}" if objection else "    holds")
        return None if objection else outcome

    def _identity(self, edit: Edit) -> object:
        source, node = edit.changes[0].source, edit.changes[0].node
        origins = line_origins(self._workspace.original[source.path], source.data)
        return source.path, origins.get(source.line(node)), edit.summary

    def _objection(
        self, edit: Edit, files: dict[str, bytes], current: Outcome, targets: list[Finding], outcome: Outcome
    ) -> str:
        origins = {path: line_origins(self._workspace.current[path], data) for path, data in files.items()}
        before, after = faults(current.report.findings, {}), faults(outcome.report.findings, origins)
        aimed_at = faults(targets, {})
        added = [fault.rule for fault in after - before if fault.victim is None]
        if added:
            return f"it causes a new {min(added)} finding"
        if aimed_at <= after or (aimed_at & after and not edit.partial):
            return "the finding remains"
        # A victim that merely goes by another name is no progress, unless it was hidden by the cap on their number.
        if len(after) >= len(before) and all(len(finding.victims) < MAX_VICTIMS for finding in targets):
            return "the finding remains"
        return ""

    def _run(self, purpose: str, trial: Trial) -> Outcome:
        if self._result.runs >= self._limits.runs:
            raise _NoProof(f"no edit was proven in {phrases.counted(self._limits.runs, 'run')}; --max-runs allows more")
        self._result.runs += 1
        self._tell(f"run {self._result.runs}: {purpose}")
        return self._runner.run(trial)

    def _require_success(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._result.output = outcome.output
            raise _NoProof(f"the unedited program did not get through its run: {outcome.failure}")


def _name(finding: Finding) -> str:
    site = finding.culprit or next(iter(finding.victims), None)
    return f"the {finding.rule} finding" + (f" at {phrases.location(site)}" if site else "")
