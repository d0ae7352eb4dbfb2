"""Tries edits on a program, one finding after another, and keeps those that match the repaired run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Iterable, Iterator

from gradsafe_plugins.fix import candidates
from gradsafe_plugins.fix.progress import lack_of_progress, line_origins, place_before
from gradsafe_plugins.fix.reference import Reference
from gradsafe_plugins.fix.runs import Runs, name_of
from gradsafe_plugins.fix.source import Edit, NotTried, UneditableError, Workspace
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.fix.trial import Outcome, Trial, stack_at
from gradsafe_plugins.report.model import Finding

# An edit is cheap if it takes little more than the victims' own bytes, or a trifle beside all that is saved.
_CHEAP_OF_VICTIMS, _CHEAP_OF_SAVED = 2, 0.01
_MAX_RIVALS = 2  # further edits that are tried once a dear one matches
_KEPT_RUNS = 8  # are not spent on rivals
_WORTH_A_CHANGE = 0.75  # of its cost; otherwise the prettier edit stays


@dataclass(frozen=True)
class Version:
    """The program with some edits, and how it ran."""

    outcome: Outcome
    files: dict[str, bytes] = field(default_factory=dict)  # the edited ones, by real path
    titles: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # none if every edit is safe

    @property
    def editable(self) -> list[Finding]:
        found = self.outcome.report.findings
        return [finding for rule in candidates.EDITABLE_RULES for finding in found if finding.rule == rule]

    def bytes_beyond(self, other: Version) -> int:
        """For one backward."""
        mine, theirs = self.outcome, other.outcome
        return max(mine.saved_bytes - theirs.saved_bytes, mine.cloned_bytes - theirs.cloned_bytes, 0)


class Cures:
    """Makes edited versions of a program."""

    def __init__(self, runs: Runs, workspace: Workspace, reference: Reference) -> None:
        self._runs = runs
        self._workspace = workspace
        self._reference = reference
        self._outcomes: dict[object, Outcome] = {}

    def safe_versions(self) -> Iterator[Version]:
        """Each cures one more finding. Leaks stay, and their gradient is left out as it was of the reference."""
        reference = self._reference
        # A safe edit changes no variable, and one that holds uninitialised memory could only get in its way.
        expected = {key: samples for key, samples in (reference.trial.expected or {}).items() if key.kind != "variable"}
        trial, version = replace(reference.trial, expected=expected), Version(reference.outcome)
        tried: set[object] = set()
        while finding := next((it for it in version.editable if self._key(version, it) not in tried), None):
            key, edited = self._key(version, finding), version
            tried.add(key)
            if finding.rule == candidates.LEAK or stack_at(finding.backward) in reference.stale_leaks:
                self._runs.tell(
                    f"no edit is safe for {name_of(finding)}: which loss may train which network is your choice"
                )
                continue
            # Half a cure could take PyTorch's error away, and leave a wrong gradient.
            while rest := next((it for it in edited.editable if self._key(edited, it) == key), None):
                if (further := self._cheapest_safe(trial, edited, rest)) is None:
                    break
                edited = further
            else:
                version = edited
                yield version

    def short_versions(self, version: Version | None = None, only_one: bool = False) -> Iterator[Version]:
        """Each has no editable finding left. They differ in the first finding that has a short edit."""
        version = version or Version(self._reference.first)
        trial, findings = replace(self._reference.trial, left_out={}), version.editable
        if not findings:
            yield version
            return
        targets = [finding for finding in findings if finding.rule == candidates.LEAK] or findings[:1]
        has_matched = False
        for kind in candidates.short_kinds(self._workspace, version.outcome.facts, targets):
            edited = next(
                filter(None, (self._try(trial, version, targets, *it) for it in self._edits(version, [kind]))), None
            )
            if edited:
                has_matched = True
                yield from self.short_versions(edited, only_one=True)
                if only_one:
                    return
        # Another finding may have a short edit.
        if not has_matched and (version.assumptions or len(findings) > 1) and targets[0].rule != candidates.LEAK:
            edited = self._cheapest_safe(trial, version, targets[0])
            yield from self.short_versions(edited, only_one) if edited else ()

    def remaining(self, version: Version) -> list[Finding]:
        """The findings of the unedited program that this version still has, or that no run could judge."""
        unedited, left = (
            Version(self._reference.first),
            {self._key(version, it) for it in version.outcome.report.findings},
        )
        cured = [finding for finding in unedited.editable if self._key(unedited, finding) not in left]
        identities = {finding.identity for finding in cured if version.assumptions or finding.rule != candidates.LEAK}
        return [finding for finding in self._reference.findings if finding.identity not in identities]

    def _cheapest_safe(self, trial: Trial, version: Version, finding: Finding) -> Version | None:
        cheap = max(_CHEAP_OF_VICTIMS * finding.copied_bytes, _CHEAP_OF_SAVED * version.outcome.saved_bytes)

        def cost(edited: Version) -> int:  # the victims that an edit leaves will need their copies too
            return edited.bytes_beyond(version) + sum(left.copied_bytes for left in edited.editable)

        best, rivals = None, 0
        for edit, files in self._edits(version, candidates.safe_kinds(self._workspace, version.outcome.facts, finding)):
            rivals += best is not None
            edited = self._try(trial, version, [finding], edit, files)
            if edited and (best is None or cost(edited) < _WORTH_A_CHANGE * cost(best)):
                best = edited
            if best and (best.bytes_beyond(version) <= cheap or rivals == _MAX_RIVALS or self._runs.left < _KEPT_RUNS):
                break
        return best

    def _edits(self, version: Version, kinds: Iterable[candidates.Kind]) -> Iterator[tuple[Edit, dict[str, bytes]]]:
        seen: list[dict[str, bytes]] = []
        for name, generator in kinds:
            self._workspace.edited = version.files
            edits: list[Edit] = []
            try:
                edits += generator
            except NotTried as reason:
                if not edits:
                    self._runs.tell(
                        f"not tried: {name}, since {'; '.join(self._workspace.problems.values()) or reason}"
                    )
            # --write cannot apply an edit to an installed package, so those come last.
            for edit in sorted(edits, key=lambda edit: is_installed(edit.changes[0].source.path)):
                try:
                    files = edit.render()
                except (UneditableError, UnicodeError) as error:
                    self._runs.tell(f"not tried: {edit.summary}, since {error}")
                    continue
                if files not in seen:
                    seen.append(files)
                    yield edit, {**version.files, **files}

    def _try(
        self, trial: Trial, version: Version, targets: list[Finding], edit: Edit, files: dict[str, bytes]
    ) -> Version | None:
        place = edit.changes[0]
        line = self._origins(version.files).get(place.source.path, {}).get(place.source.line(place.node))
        title = f"{os.path.basename(place.source.path)}:{line or place.source.line(place.node)}: {edit.summary}"
        trial = replace(trial, overlay=files, origins=self._origins(files))
        outcome = self._run(title, trial)
        edited = Version(outcome, files, (*version.titles, title), (*version.assumptions, *edit.assumptions))
        moved = {
            path: line_origins(version.files.get(path) or self._workspace.contents(path), files[path]) for path in files
        }
        objection = outcome.failure or lack_of_progress(version.outcome, outcome, moved, targets, edit.partial)
        if not objection and not edited.editable:
            stock = replace(trial, checked=False)
            objection = self._run("the same in stock PyTorch", stock).failure
            if not objection and self._reference.eager is not None:
                eager = replace(stock, eager=True, expected=self._reference.eager)
                objection = self._run("the same with torch.compile off", eager).failure
        self._runs.tell(f"    no: {objection}" if objection else "    matches")
        return None if objection else edited

    def _run(self, title: str, trial: Trial) -> Outcome:
        """An edit may come up again as an alternative."""
        key = tuple(sorted(trial.overlay.items())), trial.checked, trial.eager, bool(trial.left_out)
        if key not in self._outcomes:
            self._outcomes[key] = self._runs.run(title, trial)
        elif trial.checked:
            self._runs.tell(f"as above: {title}")
        return self._outcomes[key]

    def _origins(self, files: dict[str, bytes]) -> dict[str, dict[int, int]]:
        return {path: line_origins(self._workspace.contents(path), data) for path, data in files.items()}

    def _key(self, version: Version, finding: Finding) -> object:
        """What stays the same of a finding while edits move its lines."""
        origins = self._origins(version.files)
        return finding.rule, place_before(finding.culprit, origins)
