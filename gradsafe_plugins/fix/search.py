"""This module tries edits, one finding after another, and keeps those that match the repaired run.

cli/fix.py calls `search` for the safe edit and its alternatives, or `check` for the user's own edit.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Iterable, Iterator, Mapping, Sequence

from gradsafe_plugins.fix import candidates, comparison
from gradsafe_plugins.fix.candidates import EARLY_STEP, LEAK, Kind, editable, name_of, shared_gradients
from gradsafe_plugins.fix.comparison import Deviation, deviations
from gradsafe_plugins.fix.detach_edits import OWN_AGENT_ONLY
from gradsafe_plugins.fix.files import Files, line_origins
from gradsafe_plugins.fix.reference import Reference, add_checkpointed
from gradsafe_plugins.fix.runner import CannotGoOn, Runs
from gradsafe_plugins.fix.syntax import Edit, NotTried, Workspace
from gradsafe_plugins.fix.trial import ESSENTIAL, FINAL, Line, Outcome, StopPoint, Trial, only
from gradsafe_plugins.report.model import MAX_VICTIMS, Finding, Site
from gradsafe_plugins.report.roots import is_installed

LineMaps = Mapping[str, Mapping[int, int]]  # for each real path, the number that each line had before an edit

_NO_LATER_RECOMPUTATION = "no checkpoint begins to recompute from overwritten values later in the run"


@dataclass(frozen=True)
class Fix:
    """A Fix is the program with some edits, and the outcome of its run. A search starts from one with no edits."""

    reference: Reference
    outcome: Outcome
    files: Files = field(default_factory=dict)
    titles: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # what the edits assume about the program; empty if every edit is safe
    differs: bool = False  # an edit changes the gradient on purpose, so further edits must match this fix's run

    @cached_property
    def origins(self) -> LineMaps:
        return {path: line_origins(*versions) for path, versions in self.files.items()}

    def key(self, finding: Finding) -> object:
        """Return the finding's rule and its line before the edits, which identify it while edits move lines."""
        return finding.rule, _line_before(finding.culprit, self.origins)

    @property
    def remaining(self) -> list[Finding]:
        """Return the findings of the unedited program that the edits leave, or that no run could judge."""
        left = set(map(self.key, self.outcome.report.findings))
        gone = (it for it in editable(self.reference.first) if (it.rule, _line_before(it.culprit, {})) not in left)
        fixed = {finding.identity for finding in gone if self.assumptions or finding.rule != LEAK}
        return [finding for finding in self.reference.findings if finding.identity not in fixed]

    @property
    def added_bytes(self) -> int:
        """Return how much memory the edits add to one backward."""
        edited, unedited = self.outcome, self.reference.first
        return max(edited.saved_bytes - unedited.saved_bytes, edited.cloned_bytes - unedited.cloned_bytes, 0)

    @property
    def distances(self) -> list[Deviation]:
        return deviations(self.reference.outcome, self.outcome) if self.differs else []


@dataclass
class Result:
    """A Result holds what the runs have shown, for cli/fix_result.py to print."""

    reference: Reference
    safe: Fix | None = None  # the default diff
    alternatives: list[Fix] = field(default_factory=list)  # these matched the repaired run
    differing: list[Fix] = field(default_factory=list)  # these change the gradient on purpose
    stop: CannotGoOn | None = None  # what ended the runs early
    deviations: list[Deviation] = field(default_factory=list)  # how wrong the unedited program or the user's edit is
    difference: str = ""  # how the user's edit first differs from the repaired run, or how it fails
    edited: Outcome = field(default_factory=Outcome)  # the run of the user's edit

    @property
    def choices(self) -> dict[int, Fix]:
        """Return the fixes that `--pick` takes, by their numbers."""
        return dict(enumerate([*self.alternatives, *self.differing], 1))


def search(runs: Runs, trial: Trial) -> Result:
    """Find a program's faults, then its safe edit, and then the shorter alternatives."""
    reference = Reference(runs, trial)
    result = Result(reference)
    try:
        reference.look()
        if not editable(reference.first):
            return result
        findings = [finding for finding in reference.findings if finding.rule in candidates.EDITABLE_RULES]
        is_silent = any(finding.stock_pytorch == "silent" for finding in findings)
        may_differ = reference.first.facts.overwritten or any(finding.rule == EARLY_STEP for finding in findings)
        reference.record(measures_deviations=is_silent or bool(may_differ))
        if is_silent:
            unchecked = replace(reference.trial, checked=False, expected=None, sketches=True, left_out={})
            stock = runs.run("the unedited program in plain PyTorch", unchecked.with_checkpoints())
            result.deviations = [] if stock.failure else deviations(reference.outcome, stock)
        editor = _Editor(runs, result)
        editor.find_safe_edit()
        editor.find_alternatives()
    except CannotGoOn as stop:
        result.stop = stop
    return result


class _Editor:
    """An _Editor tries edits, and adds each success to the result at once, since the runs may end at any time."""

    def __init__(self, runs: Runs, result: Result) -> None:
        self._runs, self._result, self._reference = runs, result, result.reference
        self._workspace = Workspace()

    def find_safe_edit(self) -> None:
        """Add a safe edit for each finding. Leaks are not edited: their gradient is dropped, as in the repaired run."""
        reference = self._reference
        if not reference.trial.checkpoints:
            self._runs.tell("no edit is safe: a checkpoint recomputes from the overwritten tensors, not from copies")
            return
        # Skip the program's variables: a safe edit changes none, and one from `torch.empty` could differ by chance.
        expected = {key: samples for key, samples in (reference.trial.expected or {}).items() if key.kind != "variable"}
        trial, fix = replace(reference.trial, expected=expected), Fix(reference, reference.outcome)
        tried: set[object] = set()
        while finding := next((it for it in editable(fix.outcome) if fix.key(it) not in tried), None):
            key, edited = fix.key(finding), fix
            tried.add(key)
            # An edit that fixes only part of a finding could take PyTorch's error away, and leave a wrong gradient.
            while rest := next((it for it in editable(edited.outcome) if edited.key(it) == key), None):
                if (further := self._with_safe_edit(trial, edited, rest)) is None:
                    break
                edited = further
            else:
                self._result.safe = fix = edited

    def find_alternatives(self) -> None:
        self._runs.tell("looking for shorter edits")
        result, reference = self._result, self._reference
        assumptions = () if reference.trial.checkpoints else (_NO_LATER_RECOMPUTATION,)
        for fix in self._completions(Fix(reference, reference.first, assumptions=assumptions)):
            if result.safe and not result.safe.remaining and set(result.safe.titles) <= set(fix.titles):
                continue  # it only adds to an edit that is enough
            listed = result.differing if fix.differs else result.alternatives
            if fix.assumptions and all(fix.files != known.files for known in listed):
                listed.append(fix)

    def _completions(self, fix: Fix, only_one: bool = False) -> Iterator[Fix]:
        """Yield `fix` with edits added until no editable finding is left.

        For the first finding that has short edits, each kind that works gives a result. Later findings take the first.
        """
        trial, findings = replace(self._reference.trial, left_out={}), editable(fix.outcome)
        if not findings:
            yield fix
            return
        trial = _expecting(trial, fix.outcome) if fix.differs else trial
        targets = [finding for finding in findings if finding.rule == LEAK] or findings[:1]
        edited = None
        for kind in candidates.short_kinds(self._workspace, fix.outcome.facts, targets, findings):
            # A fix that matches the repaired run so far should go on matching it.
            if match := self._first_match(trial, fix, targets, [kind], fix.differs or not only_one):
                edited = match if match.differs == fix.differs else edited
                yield from self._completions(match, only_one=True)
                if only_one:
                    return
        # This finding has no short edit. Give it a safe edit, since another finding may have a short edit.
        if not edited and (fix.assumptions or len(findings) > 1):
            edited = self._with_safe_edit(trial, fix, targets[0])
            yield from self._completions(edited, only_one) if edited else ()

    def _with_safe_edit(self, trial: Trial, fix: Fix, finding: Finding) -> Fix | None:
        workspace, facts = self._workspace, fix.outcome.facts
        if reason := candidates.why_none_is_safe(workspace, facts, finding, has_leak=bool(trial.left_out)):
            self._runs.tell(f"no edit is safe for {name_of(finding)}: {reason}")
            return None
        return self._first_match(trial, fix, [finding], candidates.safe_kinds(workspace, facts, finding))

    def _first_match(
        self, trial: Trial, fix: Fix, targets: list[Finding], kinds: Iterable[Kind], may_differ: bool = False
    ) -> Fix | None:
        """Try edits of these kinds in order, and return `fix` with the first that works, or None."""
        for edit, files in self._edits(fix, kinds):
            if self._result.safe and files == self._result.safe.files:
                break  # the safe edit is also the short one
            edit = edit._replace(may_differ=may_differ and edit.may_differ)
            if edited := self._try(replace(trial, files=files), fix, targets, edit):
                return edited
        return None

    def _edits(self, fix: Fix, kinds: Iterable[Kind]) -> Iterator[tuple[Edit, Files]]:
        """Yield each distinct edit of these kinds, with the files as they are once it is added to `fix`."""
        workspace, seen = self._workspace, []
        workspace.edited = {path: after for path, (_, after) in fix.files.items()}
        for name, generator in kinds:
            edits: list[Edit] = []
            try:
                edits += generator
            except NotTried as reason:
                if not edits:
                    self._runs.tell(f"not tried: {name}, since {'; '.join(workspace.problems.values()) or reason}")
            # --write cannot apply an edit to an installed package, so those come last.
            for edit in sorted(edits, key=lambda edit: is_installed(edit.changes[0].source.path)):
                try:
                    files = {path: (workspace.contents(path), data) for path, data in edit.render().items()}
                except (NotTried, UnicodeError) as error:
                    self._runs.tell(f"not tried: {edit.summary}, since {error}")
                    continue
                if files not in seen:
                    seen.append(files)
                    yield edit, {**fix.files, **files}

    def _try(self, trial: Trial, fix: Fix, targets: list[Finding], edit: Edit) -> Fix | None:
        """Run a trial whose files have one more edit than `fix`. Return the new fix, or None if the edit is no good."""
        source, node, _ = edit.changes[0]
        line = fix.origins.get(source.path, {}).get(source.line(node), source.line(node))
        title = f"{os.path.basename(source.path)}:{line}: {edit.summary}"
        expected, differs = trial.expected or {}, fix.differs
        outcome = self._runs.run(title, replace(trial, expected=None, sketches=True) if edit.may_differ else trial)
        if edit.may_differ and not outcome.failure and comparison.difference(outcome.measured, expected):
            trial, differs = _expecting(trial, outcome), True
            if comparison.loses_gradient(outcome.measured, expected):
                outcome.failure = "a parameter gets no gradient any more"
        if not trial.checkpoints and not outcome.failure:
            checkpointed = self._runs.run("the same with checkpoints on", trial.with_checkpoints())
            add_checkpointed(outcome, checkpointed)
            outcome.failure = "" if editable(checkpointed) else checkpointed.failure
        shared = () if OWN_AGENT_ONLY in edit.assumptions else shared_gradients(targets[0])
        assumptions = (*fix.assumptions, *edit.assumptions, *shared)
        edited = Fix(self._reference, outcome, trial.files, (*fix.titles, title), assumptions, differs)
        objection = outcome.failure or _lack_of_progress(fix, edited, targets)
        if not objection and not editable(outcome):
            objection = self._failure_in_plain_pytorch(replace(trial, checked=False), edited)
        verdict = "yes, but it trains differently" if differs else "yes: the results match"
        self._runs.tell(f"    no: {objection}" if objection else f"    {verdict}")
        return None if objection else edited

    def _failure_in_plain_pytorch(self, trial: Trial, fix: Fix) -> str:
        """Run a finished fix without the checker, and say how it fails, or return an empty string."""
        stock, eager, stopped = trial.with_checkpoints(), self._reference.eager, self._reference.stopped
        if failure := self._runs.run("the same in plain PyTorch", stock).failure:
            return failure
        if eager is not None:
            uncompiled = replace(trial, eager=True, expected=None if fix.differs else eager).with_checkpoints()
            run = self._runs.run("the same with torch.compile off", uncompiled)
            difference = comparison.compiled_difference(fix.outcome.measured, run.measured) if fix.differs else ""
            if run.failure or difference:
                return run.failure or difference
        if stopped and stopped.stock_pytorch == "raises":
            further = replace(stock, expected=None, stop_point=StopPoint(fix.outcome.stop_point.backwards + 1))
            if not self._runs.run("the same, one backward further", further).failure:
                return f"it would take away PyTorch's error for {name_of(stopped)} without fixing that fault"
        return ""


def _expecting(trial: Trial, outcome: Outcome) -> Trial:
    """Return a trial that expects the losses and gradients of `outcome`, in place of the repaired run's."""
    return replace(trial, expected=only(ESSENTIAL, outcome.measured), sketches=True)


def _lack_of_progress(old: Fix, new: Fix, targets: Sequence[Finding]) -> str:
    """Say why an edit brought the findings no closer to none, or return an empty string if it did."""
    earlier = {path: old.files[path][1] if path in old.files else data for path, (data, _) in new.files.items()}
    origins = {path: line_origins(earlier[path], data) for path, (_, data) in new.files.items()}
    before, after = _faults(old.outcome.report.findings, {}), _faults(new.outcome.report.findings, origins)
    if added := [rule for rule, _, victim in after - before if victim is None]:
        return f"it causes a new {min(added)} finding"
    # A saving line that only changed its name is no progress. But at MAX_VICTIMS, an unlisted one may replace a fixed
    # one.
    is_capped = any(len(finding.victims) >= MAX_VICTIMS for finding in targets)
    remains = _faults(targets, {}) <= after or (len(after) >= len(before) and not is_capped)
    return "the finding remains" if remains else ""


def _faults(findings: Sequence[Finding], origins: LineMaps) -> set[tuple[str, Line | None, object]]:
    """Return each rule and faulty line, alone and with each line that saved a tensor, numbered as before the edit."""
    found: set[tuple[str, Line | None, object]] = set()
    for finding in findings:
        culprit = _line_before(finding.culprit, origins)
        found.add((finding.rule, culprit, None))
        for victim in finding.victims:
            saver = victim.operation, (victim.module or "").partition(".")[2]
            found.add((finding.rule, culprit, (_line_before(victim, origins), saver)))
    return found


def _line_before(site: Site | None, origins: LineMaps) -> Line | None:
    if site is None:
        return None
    path = os.path.realpath(site.file)
    return path, origins[path].get(site.line, 0) if path in origins else site.line


def check(runs: Runs, trial: Trial, files: Files) -> Result:
    """Compare the user's edit, in plain PyTorch, with the repaired run of the program without it."""
    reference = Reference(runs, replace(trial, files={path: (old, old) for path, (old, _) in files.items()}))
    result = Result(reference)
    try:
        reference.look()
        reference.record(measures_deviations=True)
        for assumption in (text for finding in reference.findings for text in shared_gradients(finding)):
            runs.tell(f"the comparison assumes that {assumption}")
        edited = replace(reference.trial, files=files, left_out={})
        stock, result.difference = _compare(runs, "your edit in plain PyTorch", edited.with_checkpoints(), reference)
        result.edited, result.deviations = stock, deviations(reference.outcome, stock)
        if not result.difference and not edited.checkpoints:
            _, result.difference = _compare(runs, "the same with checkpoints switched off", edited, reference)
        if stock.differs or not stock.failure:
            result.edited = runs.run("your edit, looking for faults", replace(edited, expected=None).with_checkpoints())
    except CannotGoOn as stop:
        result.stop = stop
    return result


def _compare(runs: Runs, purpose: str, trial: Trial, reference: Reference) -> tuple[Outcome, str]:
    """Run the user's edit in plain PyTorch and say how it differs. It may merge two losses or print more, and match."""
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
    return edited, comparison.difference(edited.measured, comparable)
