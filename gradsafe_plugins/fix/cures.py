"""Tries the candidate edits for one fault, and keeps the cheapest that is proven."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Iterator

from gradsafe_plugins.fix import candidates
from gradsafe_plugins.fix.comparison import Measurements
from gradsafe_plugins.fix.progress import faults, line_origins
from gradsafe_plugins.fix.runs import NoProof, Runs, name_of
from gradsafe_plugins.fix.source import Edit, UneditableError, Workspace
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.fix.trial import Audited, Line, Outcome, Trial
from gradsafe_plugins.report.model import MAX_VICTIMS, Finding
from gradsafe_plugins.report.phrases import size

# An edit is cheap if it takes little more than the victims' own bytes, or a trifle beside all that is saved.
_CHEAP_OF_VICTIMS, _CHEAP_OF_SAVED = 1.25, 0.01
_MAX_RIVALS = 8  # further edits that are tried once a dear one holds
_KEPT_RUNS = 8  # are not spent on rivals


@dataclass
class _Held:
    """An edit that has passed its comparison and its audit."""

    title: str
    files: dict[str, bytes]
    trial: Trial
    outcome: Outcome
    audited: Audited
    cost: int  # in bytes


class Cures:
    """Edits the workspace. `trial` expects the reference's results, and `eager` is those with the compiler off."""

    def __init__(self, runs: Runs, workspace: Workspace, trial: Trial, eager: Measurements | None) -> None:
        self.executed: set[Line] = set()  # lines of the unedited files, by real path
        self.largest_copy = 0
        self.disproved: set[tuple[str, str]] = set()  # `key_of` each finding for which an edit changed the results
        self._runs = runs
        self._workspace = workspace
        self._trial = trial
        self._eager = eager
        self._refuted: set[object] = set()  # edits that changed the results, and so would again after other edits

    def cure_one(self, current: Outcome) -> Outcome:
        """Return the outcome of the edited program."""
        findings = current.report.findings
        leaks = [finding for finding in findings if finding.rule == candidates.LEAK]
        targets = leaks or [min(findings, key=lambda finding: candidates.EDITABLE_RULES.index(finding.rule))]
        cheap = max(_CHEAP_OF_VICTIMS * targets[0].copied_bytes, _CHEAP_OF_SAVED * current.saved_bytes)
        dear: list[_Held] = []
        tried = rivals = 0
        for edit, files in self._candidates(current, targets):
            if dear and (rivals == _MAX_RIVALS or self._runs.left <= _KEPT_RUNS):
                break
            tried, rivals = tried + 1, rivals + bool(dear)
            held = self._try(edit, files, current, targets)
            if held and held.cost > cheap:
                self._runs.tell(f"    holds, but takes {size(held.cost)}; looking for a cheaper edit")
                dear.append(held)
            elif held and self._confirm(held):
                return self._adopt(held)
        # An edit that leaves victims will cost their copies too.
        for held in sorted(dear, key=lambda held: held.cost + _bytes_to_copy(held.outcome)):
            self._runs.tell(f"the cheapest is {held.title}")
            if self._confirm(held):
                return self._adopt(held)
        reason = f"no edit held, of {tried} tried," if tried else "there is no edit to try"
        raise NoProof("; ".join([f"{reason} for {name_of(targets[0])}", *self._workspace.problems.values()]))

    def _candidates(self, current: Outcome, targets: list[Finding]) -> Iterator[tuple[Edit, dict[str, bytes]]]:
        seen: list[dict[str, bytes]] = []
        refuted = set(self._refuted) if targets[0].rule == candidates.MUTATION else set()
        edits = candidates.candidates(self._workspace, current.facts, targets)
        # --write cannot apply an edit to an installed package, so those come last.
        for edit in sorted(edits, key=lambda edit: any(is_installed(change.source.path) for change in edit.changes)):
            if self._identity(edit) in refuted:
                continue
            try:
                files = edit.render()
            except (UneditableError, UnicodeError) as error:
                self._workspace.problems[edit.changes[0].source.path] = str(error)
                continue
            if files not in seen:
                seen.append(files)
                yield edit, files

    def _try(self, edit: Edit, files: dict[str, bytes], current: Outcome, targets: list[Finding]) -> _Held | None:
        trial = replace(self._trial, overlay={**self._workspace.current, **files})
        place = edit.changes[0]
        title = f"{os.path.basename(place.source.path)}:{place.source.line(place.node)}: {edit.summary}"
        outcome = last = self._runs.run(title, trial)
        objection = outcome.failure or self._lack_of_progress(edit, files, current, targets, outcome)
        if not objection and (edit.is_probed or edit.must_run or targets[0].rule == candidates.MUTATION):
            last = self._audit(edit)
            objection = last.failure or self._gap_in_audit(edit, files, last.audited)
        if last.differs:
            self._refuted.add(self._identity(edit))
            self.disproved.update(map(key_of, targets))
        if objection:
            self._runs.tell(f"    no: {objection}")
            return None
        cost = max(outcome.saved_bytes - current.saved_bytes, last.audited.largest_copy)
        return _Held(title, files, trial, outcome, last.audited, cost)

    def _audit(self, edit: Edit) -> Outcome:
        overlay = {**self._workspace.current, **edit.render(probed=True)}
        trial = replace(self._trial, overlay=overlay, checked=False, eager=True, audits=True, expected=None)
        return self._runs.run("the same edit, to see what else could notice it later", trial)

    def _gap_in_audit(self, edit: Edit, files: dict[str, bytes], audited: Audited) -> str:
        if edit.is_probed and not audited.probes:
            return "the tensor that it concerns could not be followed"
        unrun = edit.must_run and sorted(edit.must_run - _executed(audited, self._workspace.current, files))
        if unrun:
            return f"it moves code past {os.path.basename(unrun[0][0])}:{abs(unrun[0][1])}, which may not have run"
        return ""

    def _confirm(self, held: _Held) -> bool:
        """The last edit must also hold with no checker."""
        objection = ""
        if not held.outcome.report.findings:
            self._runs.tell("    holds, with no finding left")
            stock = replace(held.trial, checked=False)
            objection = self._runs.run("the edited program in stock PyTorch", stock).failure
            if not objection and self._eager is not None:
                eager = replace(stock, eager=True, expected=self._eager)
                objection = self._runs.run("the edited program with torch.compile off", eager).failure
        self._runs.tell(f"    no: {objection}" if objection else "    holds")
        return not objection

    def _adopt(self, held: _Held) -> Outcome:
        self._workspace.current.update(held.files)
        self.executed |= _executed(held.audited, self._workspace.original, self._workspace.current)
        self.largest_copy = max(self.largest_copy, held.audited.largest_copy)
        return held.outcome

    def _identity(self, edit: Edit) -> object:
        source, node = edit.changes[0].source, edit.changes[0].node
        origins = line_origins(self._workspace.original[source.path], source.data)
        return source.path, origins.get(source.line(node)), edit.summary

    def _lack_of_progress(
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


def key_of(finding: Finding) -> tuple[str, str]:
    """What stays the same while edits move its lines."""
    return finding.rule, finding.culprit.source.strip() if finding.culprit else ""


def _bytes_to_copy(outcome: Outcome) -> int:
    return sum(finding.copied_bytes for finding in outcome.report.findings)


def _executed(audited: Audited, earlier: dict[str, bytes], audited_files: dict[str, bytes]) -> set[Line]:
    """The lines that an audit ran, numbered as in the earlier files."""
    found: set[Line] = set()
    for file, lines in audited.lines.items():
        path = os.path.realpath(file)
        origins = line_origins(earlier[path], audited_files[path]) if path in audited_files else None
        found.update((path, line if origins is None else origins.get(line, 0)) for line in lines)
    return found
