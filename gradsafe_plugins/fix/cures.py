"""Tries edits on a program, one finding after another, and keeps those that match the repaired run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Iterable, Iterator, Mapping, Sequence

from gradsafe_plugins.fix import candidates, comparison
from gradsafe_plugins.fix.candidates import name_of
from gradsafe_plugins.fix.constants import OWN_AGENT_ONLY
from gradsafe_plugins.fix.reference import Reference, add_checkpointed
from gradsafe_plugins.fix.runner import Runs
from gradsafe_plugins.fix.source import Edit, NotTried, Workspace
from gradsafe_plugins.fix.trial import Extent, Line, Outcome, Trial
from gradsafe_plugins.report.model import MAX_VICTIMS, Finding, Site
from gradsafe_plugins.report.roots import is_installed

LineMaps = Mapping[str, Mapping[int, int]]  # real path -> line after an edit -> line before it


@dataclass(frozen=True)
class Version:
    """The program with some edits, and how it ran."""

    outcome: Outcome
    files: dict[str, bytes] = field(default_factory=dict)  # the edited ones, by real path
    titles: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # none if every edit is safe
    differs: bool = False  # from the repaired run, on purpose; further edits must match this version instead

    @property
    def editable(self) -> list[Finding]:
        found = self.outcome.report.findings
        return [finding for rule in candidates.EDITABLE_RULES for finding in found if finding.rule == rule]


class Cures:
    """Makes edited versions of a program."""

    def __init__(self, runs: Runs, workspace: Workspace, reference: Reference) -> None:
        self._runs = runs
        self._workspace = workspace
        self._reference = reference
        self._safe_files: dict[str, bytes] = {}

    def safe_versions(self) -> Iterator[Version]:
        """Each cures one more finding. Leaks stay, and their gradient is left out as it was of the reference."""
        reference = self._reference
        if not reference.trial.checkpoints:
            self._runs.tell("no edit is safe: a checkpoint recomputes from the overwritten tensors, not from copies")
            return
        # A safe edit changes no variable, and one that holds uninitialised memory could only get in its way.
        expected = {key: samples for key, samples in (reference.trial.expected or {}).items() if key.kind != "variable"}
        trial, version = replace(reference.trial, expected=expected), Version(reference.outcome)
        tried: set[object] = set()
        while finding := next((it for it in version.editable if self._key(version, it) not in tried), None):
            key, edited = self._key(version, finding), version
            tried.add(key)
            # Half a cure could take PyTorch's error away, and leave a wrong gradient.
            while rest := next((it for it in edited.editable if self._key(edited, it) == key), None):
                if (further := self._with_safe_edit(trial, edited, rest)) is None:
                    break
                edited = further
            else:
                version, self._safe_files = edited, edited.files
                yield version

    def short_versions(self, version: Version, only_one: bool = False) -> Iterator[Version]:
        """Each has no editable finding left. They differ in the first finding that has a short edit."""
        trial, findings = replace(self._reference.trial, left_out={}), version.editable
        if not findings:
            yield version
            return
        trial = _following(trial, version.outcome) if version.differs else trial
        targets = [finding for finding in findings if finding.rule == candidates.LEAK] or findings[:1]
        edited = None
        for kind in candidates.short_kinds(self._workspace, version.outcome.facts, targets, findings):
            # A version that matches the repaired run so far should go on matching it.
            if match := self._first_match(trial, version, targets, [kind], version.differs or not only_one):
                edited = match if match.differs == version.differs else edited
                yield from self.short_versions(match, only_one=True)
                if only_one:
                    return
        # Another finding may have a short edit.
        if not edited and (version.assumptions or len(findings) > 1):
            edited = self._with_safe_edit(trial, version, targets[0])
            yield from self.short_versions(edited, only_one) if edited else ()

    def remaining(self, version: Version) -> list[Finding]:
        """The findings of the unedited program that this version still has, or that no run could judge."""
        unedited = Version(self._reference.first)
        left = {self._key(version, finding) for finding in version.outcome.report.findings}
        cured = [finding for finding in unedited.editable if self._key(unedited, finding) not in left]
        identities = {finding.identity for finding in cured if version.assumptions or finding.rule != candidates.LEAK}
        return [finding for finding in self._reference.findings if finding.identity not in identities]

    def _with_safe_edit(self, trial: Trial, version: Version, finding: Finding) -> Version | None:
        workspace, facts = self._workspace, version.outcome.facts
        if reason := candidates.why_none_is_safe(workspace, facts, finding, has_leak=bool(trial.left_out)):
            self._runs.tell(f"no edit is safe for {name_of(finding)}: {reason}")
            return None
        return self._first_match(trial, version, [finding], candidates.safe_kinds(workspace, facts, finding))

    def _first_match(
        self,
        trial: Trial,
        version: Version,
        targets: list[Finding],
        kinds: Iterable[candidates.Kind],
        may_differ: bool = False,
    ) -> Version | None:
        for edit, files in self._edits(version, kinds):
            if files == self._safe_files:
                break  # the safe edit is the short one
            if edited := self._try(trial, version, targets, edit, files, may_differ and edit.may_differ):
                return edited
        return None

    def _edits(self, version: Version, kinds: Iterable[candidates.Kind]) -> Iterator[tuple[Edit, dict[str, bytes]]]:
        workspace, seen = self._workspace, []
        for name, generator in kinds:
            workspace.edited = version.files
            edits: list[Edit] = []
            try:
                edits += generator
            except NotTried as reason:
                if not edits:
                    self._runs.tell(f"not tried: {name}, since {'; '.join(workspace.problems.values()) or reason}")
            # --write cannot apply an edit to an installed package, so those come last.
            for edit in sorted(edits, key=lambda edit: is_installed(edit.changes[0].source.path)):
                try:
                    files = edit.render()
                except (NotTried, UnicodeError) as error:
                    self._runs.tell(f"not tried: {edit.summary}, since {error}")
                    continue
                if files not in seen:
                    seen.append(files)
                    yield edit, {**version.files, **files}

    def _try(
        self,
        trial: Trial,
        version: Version,
        targets: list[Finding],
        edit: Edit,
        files: dict[str, bytes],
        may_differ: bool,
    ) -> Version | None:
        source, node, _ = edit.changes[0]
        line = self._origins(version.files).get(source.path, {}).get(source.line(node), source.line(node))
        title = f"{os.path.basename(source.path)}:{line}: {edit.summary}"
        trial = replace(trial, overlay=files, origins=self._origins(files))
        expected, differs = trial.expected or {}, version.differs
        outcome = self._runs.run(title, replace(trial, expected=None, sketches=True) if may_differ else trial)
        if may_differ and not outcome.failure and comparison.difference(outcome.measured, expected):
            trial, differs = _following(trial, outcome), True
            if comparison.loses_gradient(outcome.measured, expected):
                outcome.failure = "a parameter gets no gradient any more"
        if not trial.checkpoints and not outcome.failure:
            checkpointed = self._runs.run("the same with checkpoints on", trial.with_checkpoints())
            add_checkpointed(outcome, checkpointed)
            outcome.failure = "" if Version(checkpointed).editable else checkpointed.failure
        shared = () if OWN_AGENT_ONLY in edit.assumptions else candidates.shared_gradients(targets[0])
        assumptions = (*version.assumptions, *edit.assumptions, *shared)
        edited = Version(outcome, files, (*version.titles, title), assumptions, differs)
        before = {path: version.files.get(path) or self._workspace.contents(path) for path in files}
        moved = {path: line_origins(before[path], files[path]) for path in files}
        objection = outcome.failure or lack_of_progress(version.outcome, outcome, moved, targets)
        if not objection and not edited.editable:
            stock = replace(trial, checked=False).with_checkpoints()
            objection = self._runs.run("the same in stock PyTorch", stock).failure
            if not objection and self._reference.eager is not None:
                eager = replace(trial, checked=False, eager=True, expected=None if differs else self._reference.eager)
                run = self._runs.run("the same with torch.compile off", eager.with_checkpoints())
                objection = run.failure
                if differs and not objection:
                    objection = comparison.compiled_difference(outcome.measured, run.measured)
            stopped = self._reference.stopped
            if not objection and stopped and stopped.stock_pytorch == "raises":
                further = replace(stock, expected=None, extent=Extent(outcome.extent.backwards + 1))
                if not self._runs.run("the same, one backward further", further).failure:
                    objection = f"it would take away PyTorch's error for {name_of(stopped)} without fixing that fault"
        verdict = "yes, but it trains differently" if differs else "yes: the results match"
        self._runs.tell(f"    no: {objection}" if objection else f"    {verdict}")
        return None if objection else edited

    def _origins(self, files: dict[str, bytes]) -> dict[str, dict[int, int]]:
        return {path: line_origins(self._workspace.contents(path), data) for path, data in files.items()}

    def _key(self, version: Version, finding: Finding) -> object:
        """What stays the same of a finding while edits move its lines."""
        return finding.rule, place_before(finding.culprit, self._origins(version.files))


def _following(trial: Trial, outcome: Outcome) -> Trial:
    """Return a trial that expects the losses and gradients of a version that has left the repaired run."""
    return replace(trial, expected=comparison.only(comparison.ESSENTIAL, outcome.measured), sketches=True)


def lack_of_progress(old: Outcome, new: Outcome, origins: LineMaps, targets: Sequence[Finding]) -> str:
    """Say why an edit brought the findings no closer to none, or return an empty string if it did."""
    before, after = _faults(old.report.findings, {}), _faults(new.report.findings, origins)
    if added := [rule for rule, _, victim in after - before if victim is None]:
        return f"it causes a new {min(added)} finding"
    # A victim that merely goes by another name is no progress, and one may have been hidden by the cap on their number.
    is_capped = any(len(finding.victims) >= MAX_VICTIMS for finding in targets)
    remains = _faults(targets, {}) <= after or (len(after) >= len(before) and not is_capped)
    return "the finding remains" if remains else ""


def place_before(site: Site | None, origins: LineMaps) -> Line | None:
    if site is None:
        return None
    path = os.path.realpath(site.file)
    return path, origins[path].get(site.line, 0) if path in origins else site.line


def _faults(findings: Sequence[Finding], origins: LineMaps) -> set[tuple[str, Line | None, object]]:
    """Each rule and culprit, alone and with each victim, at the lines that they had before the edit."""
    found: set[tuple[str, Line | None, object]] = set()
    for finding in findings:
        culprit = place_before(finding.culprit, origins)
        found.add((finding.rule, culprit, None))
        for victim in finding.victims:
            saver = victim.operation, (victim.module or "").partition(".")[2]
            found.add((finding.rule, culprit, (place_before(victim, origins), saver)))
    return found


def line_origins(before: bytes, after: bytes) -> dict[int, int]:
    """For each line that was kept, changed or moved, the number that it had."""
    old, new = ([line.strip() for line in data.splitlines()] for data in (before, after))
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    gone = {old[index]: index for tag, first, last, _, _ in blocks if tag != "equal" for index in range(first, last)}
    origins = {}
    for tag, first, last, start, stop in blocks:
        for index in range(start, stop):
            if tag != "equal" and new[index] in gone:
                origins[index + 1] = gone[new[index]] + 1
            elif first < last:
                origins[index + 1] = min(first + index - start, last - 1) + 1
    return origins
