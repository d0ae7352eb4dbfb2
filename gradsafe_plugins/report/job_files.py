"""The files that the processes of a job write when all are asked for one report, and which of them belong together.

NOTE [ Reports on a shared folder ]

1. Each machine has its own `gradsafe exec`, and they share nothing but the report's folder. So every report holds
   when its job `began` and when it was `written`. Distributed jobs that ran at the same time are one job.
2. A file is not replaced if it may come from an earlier attempt at the same job. It is renamed to `.attempt1`.
3. A job that a scheduler has started again takes over the `began` of that attempt, so rule 1 joins the two.

    report.rank1.json             # rank 1, since the restart that moved it to another machine
    report.rank1.attempt1.json    # rank 1 before it, with the finding that caused the restart
"""

from __future__ import annotations

import itertools
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import read_report

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def now() -> int:
    """Return the time in milliseconds, as reports hold it."""
    return time.time_ns() // 10**6


def was_restarted() -> bool:
    """Whether Slurm has requeued this process, or torchrun has started it again."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)


def name_for_process(path: Path, rank: int | None, number: int = 1) -> Path:
    """Where one process writes the report that was asked for at `path`. `number` counts those of the same rank."""
    return _marked(path, ("" if rank is None else f".rank{rank}") + ("" if number == 1 else f".process{number}"))


def is_among_files_of(file: str | os.PathLike[str], report: str | os.PathLike[str]) -> bool:
    """Whether a job that is asked for `report` may write `file`."""
    one, path = Path(os.path.realpath(file)), Path(os.path.realpath(report))
    return one == path or (one.parent == path.parent and bool(_marked_names(path).fullmatch(one.name)))


def keep_earlier_attempt(path: Path, new: Report, is_restart: bool) -> None:
    """Call this before `new` first takes that name. It may move `new.began` back."""
    if not path.is_file() or path.is_symlink():
        return
    with suppress(OSError, ValueError):
        old = read_report(path)
        if new.job is not None and old.job == new.job:
            return
        span = _Span.of(old, str(path))
        is_concurrent = (new.world_size or old.world_size) and span.written >= (new.began or now())
        # A machine that replaces a lost one knows nothing of the restart.
        has_other_machines = os.environ.get("LOCAL_WORLD_SIZE", str(new.world_size)) != str(new.world_size)
        was_cut_short = old.findings and (old.ended is False or old.cut_short)
        if is_restart or is_concurrent or (new.world_size and has_other_machines and was_cut_short):
            names = (_marked(path, f".attempt{number}") for number in itertools.count(1))
            path.rename(next(name for name in names if not os.path.lexists(name)))
        if is_restart and old.began and not _has_mark(path.name, "process"):  # any older run may have left such a file
            new.began = min(old.began, new.began or old.began)


def read_job(name: str) -> dict[str, Report]:
    """Read the file of that name, if any, and the others of its job. An earlier job may have left more."""
    others = _names_of_processes(name)
    named = {name: read_report(name)} if os.path.exists(name) or not others else {}
    if named and named[name].job is None:  # a `Checker` wrote it alone
        others = [path for path in others if _has_mark(path, "attempt")]
    reports = {**named, **{path: read_report(path) for path in others}}
    # The ranks of a program with no job are taken to be one, since nothing else shows it.
    jobs = {path: report.job or (path if _has_mark(path, "attempt") else "") for path, report in reports.items()}
    spans = {path: _Span.of(report, path) for path, report in reports.items()}
    leader = name if named else max(spans, key=lambda path: spans[path].written)
    by_job: dict[str, _Span] = {}
    for path, span in spans.items():
        by_job[jobs[path]] = span.joined(by_job.get(jobs[path], span))
    chosen = _jobs_beside(jobs[leader], by_job)
    return {path: report for path, report in reports.items() if jobs[path] in chosen}


@dataclass(frozen=True)
class _Span:
    """When some reports were being written."""

    began: int
    written: int
    may_have_fellows: bool  # a rank or an earlier attempt wrote one of them

    @classmethod
    def of(cls, report: Report, path: str) -> _Span:
        """In a report of an earlier release, only the job's name and the file tell the time."""
        written = report.written or int(os.path.getmtime(path) * 1000)
        in_name = (report.job or "").partition("-")[0]
        began = report.began or (int(in_name) if in_name.isdecimal() else written)
        return cls(began, written, bool(report.world_size) or _has_mark(path, "attempt"))

    def joined(self, other: _Span) -> _Span:
        has_fellows = self.may_have_fellows or other.may_have_fellows
        return _Span(min(self.began, other.began), max(self.written, other.written), has_fellows)


def _jobs_beside(leader: str, spans: dict[str, _Span]) -> set[str]:
    """Return the leader and the jobs that ran at the same time as it, or as one of those."""
    chosen, whole = {leader}, spans[leader]
    while True:
        overlapping = {
            job
            for job, span in spans.items()
            if job not in chosen and span.began <= whole.written and whole.began <= span.written
            if span.may_have_fellows or whole.may_have_fellows
        }
        if not overlapping:
            return chosen
        chosen |= overlapping
        for job in overlapping:
            whole = whole.joined(spans[job])


def _marked(path: Path, marks: str) -> Path:
    return path.with_name(f"{path.stem}{marks}{path.suffix}")


def _has_mark(name: str, mark: str) -> bool:
    return bool(re.search(rf"\.{mark}\d+(\.\w*)?$", name))


def _marked_names(path: Path) -> re.Pattern[str]:
    marks = r"(?=\.)(\.rank\d+)?(\.process\d+)?(\.attempt\d+)?"
    return re.compile(re.escape(path.stem) + marks + re.escape(path.suffix))


def _names_of_processes(name: str) -> list[str]:
    path = Path(name)
    try:
        found = filter(_marked_names(path).fullmatch, os.listdir(path.parent))
    except OSError:
        return []
    return [str(path.parent / other) for other in sorted(found) if other != path.name]
