"""This module defines and validates the settings that `Checker`, the command line and every adapter share."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Sequence

from gradsafe_plugins.explanations import SEVERITIES
from gradsafe_plugins.report.job_files import is_among_files_of
from gradsafe_plugins.report.model import Frame

POLICIES = ("patch", "anomaly", "raise", "warn")


@dataclass(frozen=True)
class Settings:
    """Settings say how a run is checked. A wrong value raises ValueError.

    Args:
        check_iters: How many of the first iterations get every check, or "all". Later ones get lighter checks.
        on_violation: What to do about an error. "patch" repairs it and goes on, "raise" stops with `GradSafeError`,
            "anomaly" stops once PyTorch's anomaly mode has its forward traceback, and "warn" only reports it.
        strict: True makes warnings count as errors, and stop the run.
        ignore: The findings to leave out, each as "rule", "rule:path" or "rule:path:line". They are not repaired.
        report_path: A JSON file that is kept current with the report.
        max_copy_mb: The most memory, in MiB, that the copies of overwritten tensors may take at one time.
        always_on: False ends the checks after `check_iters` iterations, unless something has been repaired.
        baseline: An earlier report, whose findings are still repaired but neither stop nor fail the run.

    Example:
        >>> Settings(check_iters="all", ignore=["gradient-leak:models/gan.py"]).on_violation
        'patch'
    """

    check_iters: int | str = 20
    on_violation: str = "patch"
    strict: bool = False
    ignore: Sequence[str] = ()
    report_path: str | os.PathLike[str] | None = None
    max_copy_mb: float = 2048
    always_on: bool = True
    baseline: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.check_iters != "all" and (type(self.check_iters) is not int or self.check_iters < 1):
            raise ValueError(f'check_iters must be a positive whole number or "all", not {self.check_iters!r}')
        if self.on_violation not in POLICIES:
            raise ValueError(f"on_violation must be one of {', '.join(POLICIES)}, not {self.on_violation!r}")
        for name in ("strict", "always_on"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name, path in (("report_path", self.report_path), ("baseline", self.baseline)):
            if not isinstance(path, (str, os.PathLike, type(None))) or path == "":
                raise ValueError(f"{name} must be the path of a file or None, not {path!r}")
        if type(self.max_copy_mb) not in (int, float) or not self.max_copy_mb >= 0:
            raise ValueError(f"max_copy_mb must be a number, 0 or more, not {self.max_copy_mb!r}")
        try:
            entries = (self.ignore,) if isinstance(self.ignore, str) else tuple(self.ignore or ())
        except TypeError:
            raise ValueError(f"ignore must be a list of 'rule' or 'rule:path[:line]', not {self.ignore!r}") from None
        for entry in entries:
            _parse_ignore(entry)
        object.__setattr__(self, "ignore", entries)

    @classmethod
    def names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

    def ignores(self, rule: str, culprit: Frame | None) -> bool:
        """Return whether `ignore` lists this rule for the line at fault."""
        for ignored_rule, path, line in map(_parse_ignore, self.ignore):
            if ignored_rule != rule:
                continue
            if not path or (culprit and _is_within(culprit.file, path) and line in (None, culprit.line)):
                return True
        return False

    def check_spares_baseline(self, report: str | os.PathLike[str] | None, without: str = "baseline=None") -> None:
        """Raise ValueError if the report would replace the baseline, after which a new fault would fail only once."""
        if report is None or self.baseline is None:
            return
        if is_among_files_of(self.baseline, report) or is_among_files_of(report, self.baseline):
            raise ValueError(
                f"the report {os.fspath(report)!r} would replace the baseline; "
                f"name another file, or make a new baseline with {without}"
            )

    def merged_with(self, inner: Settings) -> Settings:
        """Return the settings of nested checkers. The inner one decides what this one leaves at its default."""
        default = Settings()
        unset = {name: getattr(inner, name) for name in self.names() if getattr(self, name) == getattr(default, name)}
        return replace(self, **{**unset, "ignore": (*self.ignore, *inner.ignore)})


def ignore_entry_from(folder: str | os.PathLike[str], entry: str) -> str:
    """Start the entry's path at that folder. A path that is not there, such as a library's, stays as it is."""
    rule, path, line = _parse_ignore(entry)
    if not path or not os.path.exists(os.path.join(folder, path)):
        return entry
    return f"{rule}:{os.path.normpath(os.path.join(folder, path))}" + ("" if line is None else f":{line}")


def _parse_ignore(entry: object) -> tuple[str, str, int | None]:
    if not isinstance(entry, str):
        raise ValueError(f"an ignore entry must be 'rule' or 'rule:path[:line]', not {entry!r}")
    rule, colon, place = entry.partition(":")
    if rule not in SEVERITIES:
        raise ValueError(f"unknown rule {rule!r} in ignore; the rules are {', '.join(SEVERITIES)}")
    path, line_colon, line = place.rpartition(":")
    if not (line_colon and line.isdecimal()):
        path, line = place, ""
    if colon and (not path or path.endswith(":")):
        raise ValueError(f"ignore entry {entry!r} must have the form 'rule' or 'rule:path[:line]'")
    return rule, path, int(line) if line else None


def _is_within(file: str, path: str) -> bool:
    """Return whether `path` names the file or one of its folders, by whole path components."""
    have = PurePath(os.path.abspath(file)).parts
    for wanted in (PurePath(path).parts, PurePath(os.path.abspath(path)).parts):
        if wanted and any(have[start : start + len(wanted)] == wanted for start in range(len(have))):
            return True
    return False
