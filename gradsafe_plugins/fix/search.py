"""Finds the safe edit of a program and its shorter alternatives, or judges the user's own edit."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gradsafe_plugins.fix import hazards
from gradsafe_plugins.fix.comparison import Comparison
from gradsafe_plugins.fix.cures import Cures, Version
from gradsafe_plugins.fix.diff import Files
from gradsafe_plugins.fix.progress import line_origins
from gradsafe_plugins.fix.reference import Reference
from gradsafe_plugins.fix.runs import CannotGoOn, Runs
from gradsafe_plugins.fix.source import Workspace
from gradsafe_plugins.fix.stock import Deviation, deviations
from gradsafe_plugins.fix.trial import Outcome, Trial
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
    deviations: list[Deviation] = field(default_factory=list)  # of the unedited program, or of the user's edit
    difference: str = ""  # the first that the user's edit makes, or how it fails
    edited: Outcome = field(default_factory=Outcome)  # of the user's edit


def search(runs: Runs, trial: Trial) -> Result:
    result, reference, workspace = Result(), Reference(runs, trial), Workspace()
    cures = Cures(runs, workspace, reference)

    def fix_of(version: Version) -> Fix:
        files = {path: (workspace.contents(path), data) for path, data in version.files.items()}
        edited, unedited = version.outcome, reference.outcome
        added = max(edited.saved_bytes - unedited.saved_bytes, edited.cloned_bytes - unedited.cloned_bytes, 0)
        return Fix(files, version.titles, version.assumptions, added, cures.remaining(version))

    try:
        reference.look()
        if editable := Version(reference.first).editable:
            is_silent = any(finding.stock_pytorch == "silent" for finding in editable)
            reference.record(with_sketches=is_silent)
            if is_silent:
                unchecked = replace(reference.trial, checked=False, expected=None, sketches=True, left_out={})
                stock = runs.run("the unedited program in stock PyTorch", unchecked)
                result.deviations = [] if stock.failure else deviations(reference.outcome, stock)
            for version in cures.safe_versions():
                result.safe = fix_of(version)
            runs.tell("looking for shorter edits")
            for fix in map(fix_of, cures.short_versions(Version(reference.first))):
                if fix.assumptions and all(fix.files != known.files for known in result.alternatives):
                    result.alternatives.append(fix)
    except CannotGoOn as stop:
        result.stop = stop
    result.unedited, result.findings = reference.first, reference.findings
    return result


def check(runs: Runs, trial: Trial, files: Files) -> Result:
    """Compare the user's edit, in stock PyTorch, with the repaired run of the program without it."""
    result = Result()
    reference = Reference(runs, replace(trial, overlay={path: before for path, (before, _) in files.items()}))
    try:
        reference.look()
        reference.record(with_sketches=True)
        for assumption in (text for finding in reference.findings for text in hazards.shared_gradients(finding)):
            runs.tell(f"the repaired run assumes that {assumption}")
        overlay = {path: after for path, (_, after) in files.items()}
        origins = {path: line_origins(*versions) for path, versions in files.items()}
        edited = replace(reference.trial, overlay=overlay, origins=origins, left_out={}, expected=None)
        final = {key: it for key, it in (reference.trial.expected or {}).items() if key.kind in ("state", "variable")}
        stock = runs.run("your edit in stock PyTorch", replace(edited, checked=False, sketches=True, expected=final))
        result.edited, result.deviations, result.difference = stock, deviations(reference.outcome, stock), stock.failure
        if stock.differs or not stock.failure:
            result.difference = _difference(reference, stock)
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
