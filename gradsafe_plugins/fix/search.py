"""Records what the repaired program computes, then has it edited until it does the same with no finding."""

from __future__ import annotations

import os
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Callable, NamedTuple, Sequence

from gradsafe_plugins.fix import candidates, comparison
from gradsafe_plugins.fix.at_write import written_places
from gradsafe_plugins.fix.cures import Cures, key_of
from gradsafe_plugins.fix.runner import Runner
from gradsafe_plugins.fix.runs import NoProof, Runs, name_of
from gradsafe_plugins.fix.source import Workspace
from gradsafe_plugins.fix.stock import Deviation, deviations
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.fix.trial import Outcome, Stack, Trial
from gradsafe_plugins.fix.twins import Twins, twins_of
from gradsafe_plugins.launch import Program
from gradsafe_plugins.report.model import SEVERITIES, Finding
from gradsafe_plugins.settings import Settings

_NOTES = [rule for rule, severity in SEVERITIES.items() if severity == "note"]  # they stand in no edit's way


@dataclass(frozen=True)
class Limits:
    """How much a search may try."""

    iterations: int | None = None  # None: the checker's window, or longer until something is found
    runs: int = 60
    seconds: float = 300  # for each run


class Cost(NamedTuple):
    """What an edit does to memory, in bytes."""

    saved_before: int = 0  # for one backward, at most
    saved_after: int = 0
    largest_copy: int = 0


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
    cost: Cost = field(default_factory=Cost)
    twins: list[Twins] = field(default_factory=list)
    deviations: list[Deviation] = field(default_factory=list)  # of stock PyTorch, if a fault is silent there
    disproved: list[Finding] = field(default_factory=list)  # those whose usual cure changed the results


class Search:
    """Tries edits, one fault after another, until the program is clean."""

    def __init__(
        self, runner: Runner, program: Program, limits: Limits, ignore: Sequence[str], tell: Callable[[str], None]
    ) -> None:
        self._runs = Runs(runner, limits.runs, tell)
        self._limits = limits
        self._workspace = Workspace()
        self._result = Result()
        self._left_out: dict[Stack, set[int]] = {}  # without which the checker stops the unedited program
        self._eager: comparison.Measurements | None = None  # of a compiled program, when nothing is compiled
        self._trial = Trial(program, os.getcwd(), limits.seconds, (*ignore, *_NOTES))

    def run(self) -> Result:
        try:
            outcome = self._first_run()
            if outcome.report.findings:
                self._take_reference(outcome)
                self._cure_all(outcome)
        except NoProof as refusal:
            self._result.refusal = str(refusal)
        self._result.runs = self._runs.count
        return self._result

    def _first_run(self) -> Outcome:
        least = self._limits.iterations or int(Settings().check_iters)
        first = replace(self._trial, iterations=least, waits_for_finding=self._limits.iterations is None)
        started = time.monotonic()
        outcome = self._runs.run("looking for faults", first)
        while stale := candidates.stale_leaks(outcome.facts, outcome.report.findings):
            self._result.findings = outcome.report.findings
            for stack, optimizers in stale.items():
                self._left_out[stack] = self._left_out.get(stack, set()) | optimizers
            first, started = replace(first, left_out=self._left_out), time.monotonic()
            outcome = self._runs.run("looking again, with gradient that leaks into the next step left out", first)
            if not outcome.report.findings and not outcome.failure:
                raise NoProof("gradient from an old graph leaks into a later step; pass inputs= to that backward")
        # An edit can turn a loop into an endless one.
        seconds = min(self._limits.seconds, 60 + 5 * (time.monotonic() - started))
        self._trial = replace(self._trial, extent=outcome.extent, seconds=seconds)

        findings = self._result.findings = outcome.report.findings
        self._result.blind_spots = outcome.report.blind_spots
        self._result.iterations, self._result.has_ended = outcome.iterations, outcome.has_ended
        for finding in findings:
            if finding.outcome == "stopped":
                raise NoProof(f"{name_of(finding)} cannot be repaired, so there is no run to check an edit against")
        self._require_success(outcome)
        if not outcome.extent.backwards:
            raise NoProof("no backward ran in the program's own process, so nothing was checked")
        for finding in findings:
            if finding.rule not in candidates.EDITABLE_RULES:
                raise NoProof(
                    f"{name_of(finding)} depends on what you meant, so it gets no edit. "
                    f"Follow its advice, or pass --ignore {finding.rule} to fix the rest"
                )
        return outcome

    def _take_reference(self, first: Outcome) -> None:
        leaks = candidates.leaks(first.facts, first.report.findings)
        unedited = replace(self._trial, left_out={**self._left_out, **leaks})
        is_silent = any(finding.stock_pytorch == "silent" for finding in first.report.findings)
        if leaks:
            first = self._runs.run("recording the run with the leak left out", unedited)
            self._require_success(first)
        losses = [digest for sample in first.measured[comparison.LOSSES] for digest in sample if digest]
        if all(digest.non_finite for digest in losses):
            raise NoProof("every loss is NaN or infinite, so any edit would seem to match")
        repeat = replace(unedited, expected=comparison.essential(first.measured), sketches=is_silent)
        again = self._runs.run("repeating it", repeat)
        if again.differs:
            raise NoProof(
                f"two runs of the unedited program already differ ({again.failure}), so no edit can be checked. "
                "Seed every generator, and use deterministic kernels"
            )
        self._require_success(again)
        self._trial = replace(self._trial, expected=comparison.repeatable(first.measured, again.measured))
        if first.has_compiled:
            self._take_eager_reference(replace(unedited, eager=True), first)
        if is_silent:
            self._compare_with_stock(again)

    def _take_eager_reference(self, trial: Trial, compiled: Outcome) -> None:
        """The compiler may get the unedited and the edited program wrong in the same way."""
        eager = self._runs.run("recording it with torch.compile off", trial)
        self._require_success(eager)
        difference = comparison.compiled_difference(compiled.measured, eager.measured)
        if difference:
            raise NoProof(
                f"the compiled and the eager run of the unedited program disagree ({difference}), so no edit can be "
                "checked. Half precision rounds differently when compiled: try float32, or TORCHDYNAMO_DISABLE=1"
            )
        repeatable = self._trial.expected or {}
        self._eager = {series: eager.measured[series] for series in repeatable if series in eager.measured}

    def _compare_with_stock(self, exact: Outcome) -> None:
        stock = replace(self._trial, checked=False, expected=None, sketches=True)
        self._result.deviations = deviations(exact, self._runs.run("the unedited program in stock PyTorch", stock))

    def _cure_all(self, unedited: Outcome) -> None:
        result, outcome = self._result, unedited
        cures = Cures(self._runs, self._workspace, self._trial, self._eager)
        try:
            while outcome.report.findings:
                outcome = cures.cure_one(outcome)
        finally:
            result.disproved = [finding for finding in result.findings if key_of(finding) in cures.disproved]
        result.files = self._workspace.edited()
        result.cost = Cost(unedited.saved_bytes, outcome.saved_bytes, cures.largest_copy)
        if cures.executed:
            roots = {
                os.path.realpath(self._trial.folder),
                *(os.path.dirname(path) for path in result.files if not is_installed(path)),
            }
            result.twins = twins_of(self._faulty_lines(), roots, cures.executed)

    def _faulty_lines(self) -> list[bytes]:
        """Those that the edit changes, and those that overwrite a saved tensor in plain sight."""
        original, lines = Workspace(), []
        for before, after in self._result.files.values():
            old, new = (Counter(map(bytes.strip, data.splitlines())) for data in (before, after))
            lines += [line for line in old - new if b"backward" not in line]
        for finding in self._result.findings:
            culprit = finding.culprit
            for source, code in original.code_at(culprit.file, culprit.line) if culprit else ():
                if finding.rule == candidates.MUTATION and written_places(source, code):
                    lines.append(source.data.splitlines()[source.line(code) - 1])
        return lines

    def _require_success(self, outcome: Outcome) -> None:
        if outcome.failure:
            self._result.output = outcome.output
            raise NoProof(f"the unedited program did not get through its run: {outcome.failure}")
