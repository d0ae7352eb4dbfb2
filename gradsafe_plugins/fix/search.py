"""Finds the safe edit of a program and its shorter alternatives, or judges the user's own edit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import groupby, starmap
from typing import NamedTuple

from gradsafe_plugins.fix.candidates import EARLY_STEP, EDITABLE_RULES, shared_gradients
from gradsafe_plugins.fix.comparison import FINAL, difference, only, same_sample
from gradsafe_plugins.fix.cures import Cures, Version, line_origins
from gradsafe_plugins.fix.diff import Files
from gradsafe_plugins.fix.reference import Reference
from gradsafe_plugins.fix.runner import CannotGoOn, Runs
from gradsafe_plugins.fix.source import Workspace
from gradsafe_plugins.fix.trial import Outcome, Trial, Update
from gradsafe_plugins.report.model import Finding

_NO_LATER_RECOMPUTATION = "no checkpoint begins to recompute from overwritten values later in the run"


class Fix(NamedTuple):
    """Edits that have been run together."""

    files: Files
    titles: tuple[str, ...]
    assumptions: tuple[str, ...]  # none for the safe one
    added_bytes: int  # for one backward
    remaining: list[Finding]  # as the unedited program has them
    distances: list[Deviation]  # from the repaired run, for one that trains differently


@dataclass
class Result:
    """What the runs have shown."""

    reference: Reference
    safe: Fix | None = None
    alternatives: list[Fix] = field(default_factory=list)  # they matched the repaired run
    departures: list[Fix] = field(default_factory=list)  # they change the gradient, and are numbered after those
    stop: CannotGoOn | None = None  # what ended the runs early
    deviations: list[Deviation] = field(default_factory=list)  # of the unedited program, or of the user's edit
    difference: str = ""  # the first that the user's edit makes, or how it fails
    edited: Outcome = field(default_factory=Outcome)  # of the user's edit

    @property
    def choices(self) -> dict[int, Fix]:
        """What `--pick` takes, by its number."""
        return dict(enumerate([*self.alternatives, *self.departures], 1))


def search(runs: Runs, trial: Trial) -> Result:
    reference, workspace = Reference(runs, trial), Workspace()
    result, cures = Result(reference), Cures(runs, workspace, reference)

    def fix_of(version: Version) -> Fix:
        files = {path: (workspace.contents(path), data) for path, data in version.files.items()}
        edited, unedited = version.outcome, reference.first
        added = max(edited.saved_bytes - unedited.saved_bytes, edited.cloned_bytes - unedited.cloned_bytes, 0)
        distances = deviations(reference.outcome, edited) if version.differs else []
        return Fix(files, version.titles, version.assumptions, added, cures.remaining(version), distances)

    try:
        reference.look()
        if Version(reference.first).editable:
            is_silent = any(it.rule in EDITABLE_RULES and it.stock_pytorch == "silent" for it in reference.findings)
            may_depart = reference.first.facts.overwritten or any(it.rule == EARLY_STEP for it in reference.findings)
            reference.record(with_sketches=is_silent or bool(may_depart))
            if is_silent:
                unchecked = replace(reference.trial, checked=False, expected=None, sketches=True, left_out={})
                stock = runs.run("the unedited program in stock PyTorch", unchecked.with_checkpoints())
                result.deviations = [] if stock.failure else deviations(reference.outcome, stock)
            for version in cures.safe_versions():
                result.safe = fix_of(version)
            runs.tell("looking for shorter edits")
            assumptions = () if reference.trial.checkpoints else (_NO_LATER_RECOMPUTATION,)
            for version in cures.short_versions(Version(reference.first, assumptions=assumptions)):
                fix, listed = fix_of(version), result.departures if version.differs else result.alternatives
                if result.safe and not result.safe.remaining and set(result.safe.titles) <= set(fix.titles):
                    continue  # it only adds to an edit that is enough
                if fix.assumptions and all(fix.files != known.files for known in listed):
                    listed.append(fix)
    except CannotGoOn as stop:
        result.stop = stop
    return result


def check(runs: Runs, trial: Trial, files: Files) -> Result:
    """Compare the user's edit, in stock PyTorch, with the repaired run of the program without it."""
    reference = Reference(runs, replace(trial, overlay={path: before for path, (before, _) in files.items()}))
    result = Result(reference)
    try:
        reference.look()
        reference.record(with_sketches=True)
        for assumption in (text for finding in reference.findings for text in shared_gradients(finding)):
            runs.tell(f"the comparison assumes that {assumption}")
        overlay = {path: after for path, (_, after) in files.items()}
        origins = {path: line_origins(*versions) for path, versions in files.items()}
        edited = replace(reference.trial, overlay=overlay, origins=origins, left_out={})
        stock, result.difference = _compare(runs, "your edit in stock PyTorch", edited.with_checkpoints(), reference)
        result.edited, result.deviations = stock, deviations(reference.outcome, stock)
        if not result.difference and not edited.checkpoints:
            _, result.difference = _compare(runs, "the same with checkpoints switched off", edited, reference)
        if stock.differs or not stock.failure:
            result.edited = runs.run("your edit, looking for faults", replace(edited, expected=None).with_checkpoints())
    except CannotGoOn as stop:
        result.stop = stop
    return result


def _compare(runs: Runs, purpose: str, trial: Trial, reference: Reference) -> tuple[Outcome, str]:
    """Run an edit in stock PyTorch. It may add up two losses, or print one more number: that is no difference."""
    expected = trial.expected or {}
    edited = runs.run(purpose, replace(trial, checked=False, sketches=True, expected=only(FINAL, expected)))
    if edited.failure and not edited.differs:
        return edited, edited.failure
    if edited.iterations != reference.outcome.iterations:
        absent = reference.outcome.updates.keys() - edited.updates.keys()
        return edited, "an optimizer no longer steps" if absent else ""
    comparable = {
        series: samples
        for series, samples in expected.items()
        if series.kind not in ("loss", "readout") or len(samples) == len(edited.measured.get(series, ()))
    }
    return edited, difference(edited.measured, comparable)


class Deviation(NamedTuple):
    """What became of one optimizer's gradients."""

    optimizer: str  # empty for a program that has none
    updates: int  # that were compared
    errors: list[tuple[int, float]]  # of each wrong one: its iteration, and its distance relative to the exact norm
    is_inherited: bool  # it was still exact when another optimizer's first went wrong


def deviations(exact: Outcome, stock: Outcome) -> list[Deviation]:
    """How far stock PyTorch's gradients are from exact in the updates of both runs. Each follows its own weights."""
    pairs: dict[str, list[tuple[Update, Update]]] = {}
    for number, updates in exact.updates.items():
        others = stock.updates.get(number, [])
        if stock.iterations != exact.iterations and len(others) == len(updates):  # a finding can change that count
            others = [other._replace(iteration=update.iteration) for update, other in zip(updates, others)]
        # A gradient scaler may skip other steps in one run than in the other.
        ours, theirs = _by_time(updates), _by_time(others)
        for time, update in ours.items():
            if time in theirs and not _is_broken(update):
                pairs.setdefault(exact.facts.optimizers.get(number, ""), []).append((update, theirs[time]))
    errors = {name: sorted(filter(None, starmap(_error, compared))) for name, compared in pairs.items()}
    earliest = min((wrong[0][0] for wrong in errors.values() if wrong), default=0)
    found = []
    for name, wrong in errors.items():
        is_inherited = bool(wrong) and any(earliest <= update.iteration < wrong[0][0] for update, _ in pairs[name])
        found.append(Deviation(name, len(pairs[name]), wrong, is_inherited))
    return found


def _by_time(updates: list[Update]) -> dict[tuple[int, int], Update]:
    iterations = groupby(updates, lambda update: update.iteration)
    return {(iteration, index): update for iteration, group in iterations for index, update in enumerate(group)}


def _error(exact: Update, stock: Update) -> tuple[int, float] | None:
    if same_sample(stock.sample, exact.sample):
        return None
    norm = math.hypot(*(digest.norm for digest in exact.sample if digest))
    return exact.iteration, math.inf if _is_broken(stock) or not norm else math.dist(exact.sketch, stock.sketch) / norm


def _is_broken(update: Update) -> bool:
    return any(digest.non_finite for digest in update.sample if digest)
