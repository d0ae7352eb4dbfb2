"""This module names the report file of each process in a job, for storage.py, and finds a job's files again.

NOTE [ Reports on a shared folder ]

1. Each machine has its own `gradsafe exec`, and they share nothing but the report's folder. So every report holds
   when its job `began` and when it was `written`. Jobs that ran at the same time are one job.
2. A file is not replaced if it may come from an earlier attempt at the same job. It is renamed to `.attempt1`.
3. A process with no rank picks another file name if a process on another machine is writing to the same one.
4. A job that a scheduler has started again takes over the `began` of its earlier attempt, so rule 1 joins the two.

    report.rank1.json             # rank 1, since the restart that moved it to another machine
    report.rank1.attempt1.json    # rank 1 before it, with the finding that caused the restart
"""

from __future__ import annotations

import itertools
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.parse import read_report

_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")


def now() -> int:
    """Return the time in milliseconds, as reports hold it."""
    return time.time_ns() // 10**6


def slurm_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def was_restarted() -> bool:
    """Return whether Slurm has requeued this process, or torchrun has started it again."""
    return any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS)


def name_for_process(path: Path, rank: int | None, number: int = 1) -> Path:
    """Return the file, such as report.rank1.process2.json, for the `number`th process of a rank to write for `path`."""
    return _marked(path, ("" if rank is None else f".rank{rank}") + ("" if number == 1 else f".process{number}"))


def is_among_files_of(file: str | os.PathLike[str], report: str | os.PathLike[str]) -> bool:
    """Return whether a job that is asked for `report` may write `file`."""
    one, path = Path(os.path.realpath(file)), Path(os.path.realpath(report))
    return one == path or (one.parent == path.parent and bool(_marked_names(path).fullmatch(one.name)))


def is_in_use(path: Path, new: Report) -> bool:
    """Return whether another job has written that file since the job of `new` began."""
    old = _report_at(path)
    return old is not None and old.job != new.job and _span_of(old, path)[1] >= (new.began or now())


def name_beside_others(path: Path, new: Report) -> Path:
    """Return `path`, or a name of this process's own if it has no rank and the file is in use."""
    is_taken = new.job is not None and new.rank is None and is_in_use(path, new)
    return name_for_process(path, None, int.from_bytes(os.urandom(3), "big") + 2) if is_taken else path


def keep_earlier_attempt(path: Path, new: Report, is_restart: bool) -> None:
    """Rename an earlier attempt's file before `new` first takes its name. This may move `new.began` back."""
    old = _report_at(path)
    if old is None or (new.job is not None and old.job == new.job):
        return
    is_concurrent = _span_of(old, path)[1] >= (new.began or now())
    if is_concurrent and new.rank is None:
        return  # the other job may still be running, so `name_beside_others` gives `new` another name
    is_restart = is_restart and old.slurm_job == new.slurm_job
    # A machine that replaces a lost one knows nothing of the restart.
    has_other_machines = new.world_size and os.environ.get("LOCAL_WORLD_SIZE") not in (None, str(new.world_size))
    was_cut_short = old.findings and (old.ended is False or old.cut_short)
    if is_restart or is_concurrent or (has_other_machines and was_cut_short):
        names = (_marked(path, f".attempt{number}") for number in itertools.count(1))
        with suppress(OSError):
            path.rename(next(name for name in names if not os.path.lexists(name)))
    if is_restart and old.began and ".process" not in path.name:  # any older run may have left such a file
        new.began = min(old.began, new.began or old.began)


def read_job(name: str) -> dict[str, Report]:
    """Read the file of that name, if any, and the others of its job. An earlier job may have left more."""
    given, others = Path(name), []
    with suppress(OSError):
        found = filter(_marked_names(given).fullmatch, sorted(os.listdir(given.parent)))
        others = [str(given.parent / other) for other in found if other != given.name]
    named = {name: read_report(name)} if os.path.exists(name) or not others else {}
    is_dated = not named or named[name].written is not None
    if not is_dated and named[name].job is None:
        return named
    reports = {**named, **{path: read_report(path) for path in others}}
    # A file with no job name counts as a job of its own. Files that also have no date all count as one job.
    jobs = {path: report.job or (path if report.written else "") for path, report in reports.items()}
    spans = {path: _span_of(report, path) for path, report in reports.items()}
    leader = max(spans, key=lambda path: spans[path][1]) if is_dated else name
    by_job: dict[str, tuple[int, int]] = {}
    for path, (began, written) in spans.items():
        first, last = by_job.get(jobs[path], spans[path])
        by_job[jobs[path]] = min(first, began), max(last, written)
    chosen = _jobs_beside(jobs[leader], by_job)
    return {path: report for path, report in reports.items() if jobs[path] in chosen}


def _jobs_beside(leader: str, spans: dict[str, tuple[int, int]]) -> list[str]:
    """Return the job `leader`, and all jobs that overlap with it in time, directly or through other jobs."""
    group: list[str] = []
    end = 0
    for job in sorted(spans, key=spans.__getitem__):
        if spans[job][0] > end:
            if leader in group:
                break
            group = []
        group.append(job)
        end = max(end, spans[job][1])
    return group


def _span_of(report: Report, path: str | Path) -> tuple[int, int]:
    """Return when the report's job began and when it was written. For old reports, use the job's name and the mtime."""
    if report.began and report.written:
        return report.began, report.written
    in_name, written = (report.job or "").partition("-")[0], report.written or int(os.path.getmtime(path) * 1000)
    began = int(in_name) if in_name.isdecimal() else written
    return began, written if report.world_size else began  # copying changes an mtime, which must not join runs


def _report_at(path: Path) -> Report | None:
    with suppress(ValueError, OSError):
        return read_report(path) if path.is_file() and not path.is_symlink() else None
    return None


def _marked(path: Path, marks: str) -> Path:
    return path.with_name(f"{path.stem}{marks}{path.suffix}")


def _marked_names(path: Path) -> re.Pattern[str]:
    marks = r"(?=\.)(\.rank\d+)?(\.process\d+)*(\.attempt\d+)?"
    return re.compile(re.escape(path.stem) + marks + re.escape(path.suffix))
