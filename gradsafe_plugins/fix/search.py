"""Finds the safe edit of a program and its shorter alternatives, or judges the user's own edit."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradsafe_plugins.fix import candidates
from gradsafe_plugins.fix.comparison import Comparison
from gradsafe_plugins.fix.cures import Cures, Version
from gradsafe_plugins.fix.diff import Files, changed_lines
from gradsafe_plugins.fix.progress import line_origins
from gradsafe_plugins.fix.reference import Reference
from gradsafe_plugins.fix.runs import CannotGoOn, Runs
from gradsafe_plugins.fix.source import Workspace
from gradsafe_plugins.fix.stock import Deviation, deviations
from gradsafe_plugins.fix.trial import Outcome, Trial
from gradsafe_plugins.fix.twins import Twins, twins_of
from gradsafe_plugins.report.model import Finding


class Fix(NamedTuple):
    """Edits that have been run together, and matched the repaired run."""

    files: Files
    titles: tuple[str, ...]
    assumptions: tuple[str, ...]  # none for the safe one
    added_bytes: int  # for one backward
    remaining: list[Finding]  # as the unedited program has them


@dataclass
class Result:
    """What the runs have shown."""

    unedited: Outcome = field(default_factory=Outcome)
    findings: list[Finding] = field(default_factory=list)
    safe: Fix | None = None
    alternatives: list[Fix] = field(default_factory=list)
    stop: CannotGoOn | None = None  # what ended the runs early
    twins: list[Twins] = field(default_factory=list)
    deviations: list[Deviation] = field(default_factory=list)  # of the unedited program, or of the user's edit
    difference: str = ""  # the first that the user's edit makes, or how it fails
    edited: Outcome = field(default_factory=Outcome)  # of the user's edit


def search(runs: Runs, trial: Trial) -> Result:
    result, reference, workspace = Result(), Reference(runs, trial), Workspace()
    cures = Cures(runs, workspace, reference)

    def fix_of(version: Version) -> Fix:
        files = {path: (workspace.contents(path), data) for path, data in version.files.items()}
        added = version.bytes_beyond(Version(reference.outcome))
        return Fix(files, version.titles, version.assumptions, added, cures.remaining(version))

    try:
        reference.look()
        if Version(reference.first).editable:
            is_silent = any(finding.stock_pytorch == "silent" for finding in Version(reference.first).editable)
            reference.record(with_sketches=is_silent)
            if is_silent:
                stock = replace(reference.trial, checked=False, expected=None, sketches=True, left_out={})
                result.deviations = deviations(
                    reference.outcome, runs.run("the unedited program in stock PyTorch", stock)
                )
            for version in cures.safe_versions():
                result.safe = fix_of(version)
            runs.tell("looking for shorter edits")
            for fix in map(fix_of, cures.short_versions()):
                if fix.assumptions and not any(
                    fix.files == known.files for known in (result.safe, *result.alternatives) if known
                ):
                    result.alternatives.append(fix)
    except CannotGoOn as stop:
        result.stop = stop
    result.unedited, result.findings = reference.first, reference.findings
    result.alternatives.sort(key=lambda fix: len(changed_lines(fix.files)))
    writes = [finding.culprit for finding in result.findings if finding.rule == candidates.MUTATION and finding.culprit]
    result.twins = twins_of(workspace, writes, os.path.realpath(trial.folder)) if result.safe else []
    return result


def check(runs: Runs, trial: Trial, files: Files) -> Result:
    """Compare the user's edit, in stock PyTorch, with the repaired run of the program without it."""
    result = Result()
    reference = Reference(runs, replace(trial, overlay={path: before for path, (before, _) in files.items()}))
    try:
        reference.look()
        reference.record(with_sketches=True)
        overlay = {path: after for path, (_, after) in files.items()}
        origins = {path: line_origins(*versions) for path, versions in files.items()}
        edited = replace(reference.trial, overlay=overlay, origins=origins, left_out={}, expected=None)
        stock = result.edited = runs.run("your edit in stock PyTorch", replace(edited, checked=False, sketches=True))
        result.deviations = deviations(reference.outcome, stock)
        result.difference = stock.failure or _difference(reference, stock)
        if not stock.failure:
            result.edited = runs.run("your edit under the checker", edited)
    except CannotGoOn as stop:
        result.stop = stop
    result.unedited, result.findings = reference.first, reference.findings
    return result


def _difference(reference: Reference, edited: Outcome) -> str:
    """An edit may add up two losses, or print one more number. That alone is no difference."""
    expected = reference.trial.expected or {}
    if edited.iterations != reference.outcome.iterations:
        absent = reference.outcome.updates.keys() - edited.updates.keys()
        return "an optimizer no longer steps" if absent else ""
    comparable = {
        series: samples
        for series, samples in expected.items()
        if series.kind not in ("loss", "readout") or len(samples) == len(edited.measured.get(series, ()))
    }
    comparison = Comparison(comparable)
    found = (comparison.add(series, sample) for series, samples in edited.measured.items() for sample in samples)
    return next(filter(None, found), "") or comparison.finish()
