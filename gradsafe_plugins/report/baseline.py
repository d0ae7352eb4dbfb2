"""This module matches findings with those of an earlier run, which later runs go on repairing but do not fail on.

A match goes by the rule, the file, the text of the line and the modules. A finding that has no line at all is matched
by its rule, its optimizers and its origin.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
from typing import Iterable

from gradsafe_plugins.report.job_files import read_job
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.model import MAX_VICTIMS, Finding, Frame, Report, Site
from gradsafe_plugins.report.redaction import redacted
from gradsafe_plugins.report.roots import is_same_file

_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*""")
_WRAPPERS = ("module", "_orig_mod")  # where DDP, DataParallel and torch.compile keep the model


class Baseline:
    """Each finding of a baseline excuses one faulty line and its saves, so a second line with that text is a new fault.

    A Baseline is path-like, so `Settings` can hold it in place of its path and many checkers need only one read.
    """

    def __init__(self, path: str, reports: Iterable[Report]) -> None:
        self._path = path
        files = {str(number): redacted(report) for number, report in enumerate(reports)}
        self._listed = merge(files).report.findings if files else []
        self._excused: dict[object, object] = {}  # maps a listed finding's identity to that of the finding it excuses

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Baseline:
        """Read a report and the other files of its job, or raise ValueError if one is missing or damaged."""
        if isinstance(path, Baseline):
            return path
        try:
            return cls(os.path.abspath(path), read_job(os.fspath(path)).values())
        except ValueError as error:
            raise ValueError(f"the baseline cannot be used: {error}") from None

    def __fspath__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return repr(self._path)

    def lists(self, rule: str) -> bool:
        return any(listed.rule == rule for listed in self._listed)

    def knows(self, finding: Finding, root: str | None) -> bool:
        """Return whether a finding in the project at `root` is listed. The first line to match an entry keeps it."""
        if finding.culprit is None:
            return self._knows_without_culprit(finding, root)
        excused = (self._excused.setdefault(listed, finding.identity) for _, listed in self._matches(finding, root))
        return finding.identity in excused

    def recount(self, report: Report) -> None:
        """Set `known` on all findings of a whole run. Among lines with the same text, the nearest to the listed wins.

        This is needed after a merge, since two processes may each have used one entry to excuse a different line.
        """
        unplaced = (finding for finding in report.findings if finding.culprit is None)
        known = {finding.identity for finding in unplaced if self._knows_without_culprit(finding, report.root)}
        pairs = [(*match, it.identity) for it in report.findings for match in self._matches(it, report.root)]
        taken = set()
        for _, listed, identity in sorted(pairs, key=lambda pair: pair[0]):
            if listed not in taken and identity not in known:
                taken.add(listed)
                known.add(identity)
        for finding in report.findings:
            finding.known = finding.identity in known

    def _matches(self, finding: Finding, root: str | None) -> list[tuple[int, object]]:
        """Return the distance in lines and the identity of each listed finding that this may be, nearest first."""
        new = finding.culprit
        found = [
            (abs(old.line - new.line), listed.identity)
            for listed in self._listed
            if new and (old := listed.culprit) and listed.rule == finding.rule
            if _is_same_line(old, new, root) and _has_same_layers(listed, finding, root)
            if not _is_copy(new, old, root)
        ]
        return sorted(found, key=lambda match: match[0])

    def _knows_without_culprit(self, finding: Finding, root: str | None) -> bool:
        """Match a finding whose writer is not known, or not yet, by the lines that saved the tensors."""
        alike = [listed for listed in self._listed if listed.rule == finding.rule]
        if not finding.victims:
            # The message is not compared, since its wording changes between releases.
            return any(_has_same_subject(listed, finding, root) for listed in alike if listed.culprit is None)
        return _are_among([old for listed in alike for old in listed.victims], finding.victims, root)


def _has_same_subject(listed: Finding, finding: Finding, root: str | None) -> bool:
    """Return whether two findings that have no line are about the same optimizers, and the same origin if any."""
    old, new = listed.origin, finding.origin
    return listed.optimizers == finding.optimizers and (_is_same_line(old, new, root) if old and new else old is new)


def _has_same_layers(listed: Finding, finding: Finding, root: str | None) -> bool:
    """Return whether the same layers are involved. One line may run many, as the call of a Sequential does."""
    if len(listed.victims) >= MAX_VICTIMS:  # the list is incomplete, so any layer of a listed kind may be missing
        kinds = {(old.function, old.module_class) for old in listed.victims}
        return all(not new.module or (new.function, new.module_class) in kinds for new in finding.victims)
    assert listed.culprit and finding.culprit
    # A finding names only the first module that wrote. Once that is fixed, the next is named, with fewer victims.
    is_same_writer = _is_same_module(listed.culprit, finding.culprit) or len(finding.victims) < len(listed.victims)
    return is_same_writer and (not listed.victims or _are_among(listed.victims, finding.victims, root))


def _are_among(listed: list[Site], victims: list[Site], root: str | None) -> bool:
    """Return whether every site in `victims` is listed. Each listed site can match only one module."""
    taken: dict[int, object] = {}
    for new in victims:
        fitting = [at for at, old in enumerate(listed) if _is_same_line(old, new, root) and _is_same_module(old, new)]
        is_unnamed = not new.module or any(not listed[at].module for at in fitting)
        if not any(is_unnamed or taken.setdefault(at, new.module) == new.module for at in fitting):
            return False
    return True


def _is_same_module(old: Site, new: Site) -> bool:
    """Compare the modules of two sites if both have one. A save after the first iterations has none."""
    return not (old.module and new.module) or _place_in_model(old) == _place_in_model(new)


def _place_in_model(site: Site) -> tuple[str, str]:
    # The first part of a path is only the name of a variable.
    path = ".".join(part for part in (site.module or "").split(".")[1:] if part not in _WRAPPERS)
    # Only torch's classes are compared, since the user may rename theirs, and the line identifies those anyway.
    return path, site.module_class if site.module_class and site.module_class.startswith("torch.") else ""


def _is_same_line(old: Frame, new: Frame, root: str | None) -> bool:
    """Compare two lines by their text, or by their number for a line outside the project, which is stored without."""
    is_same_text = _text(old.source) == _text(new.source) if old.source else old.line == new.line
    return is_same_text and is_same_file(old.file, new.file, root)


def _text(source: str) -> str:
    """Return a line without its spaces and its closing comment."""
    return "".join(_STRING_OR_COMMENT.sub(r"\1", source).split())


def _is_copy(new: Site, old: Site, root: str | None) -> bool:
    """Return whether `new` only repeats the text of the listed line, which is still in its own function."""
    lines = linecache.getlines(new.file if new.file.startswith("<") else os.path.join(root or "", new.file))
    text = _text(new.source)
    twins = [number for number, line in enumerate(lines, 1) if text and _text(line) == text]
    if len(twins) < 2 or new.line not in twins:
        return False
    try:
        tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return False
    scopes = {line: _scope_of(line, tree) for line in twins}
    in_function = [line for line in twins if scopes[line][-1] == old.function]
    in_class = [line for line in in_function if (old.module_class or "").rpartition(".")[2] in scopes[line]]
    return new.line not in (in_class or in_function or twins)


def _scope_of(line: int, tree: ast.Module) -> list[str]:
    """Return the names of the classes and functions around a line, outermost first."""
    definitions = (it for it in ast.walk(tree) if isinstance(it, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)))
    return ["<module>", *(it.name for it in definitions if it.lineno <= line <= (it.end_lineno or 0))]
