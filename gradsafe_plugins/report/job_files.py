"""The files that the processes of one job write, when they are all asked for one report."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import read_report


def new_job_name() -> str:
    """Begins with the time in milliseconds."""
    return f"{int(time.time() * 1000)}-{os.urandom(4).hex()}"


def name_for_process(path: Path, rank: int | None, number: int = 1) -> Path:
    """Where one process writes the report that was asked for at `path`. `number` counts those of the same rank."""
    marks = ("" if rank is None else f".rank{rank}") + ("" if number == 1 else f".process{number}")
    return path.with_name(f"{path.stem}{marks}{path.suffix}")


def is_among_files_of(file: str | os.PathLike[str], report: str | os.PathLike[str]) -> bool:
    """Whether a job that is asked for `report` may write `file`."""
    one, path = Path(os.path.realpath(file)), Path(os.path.realpath(report))
    return one == path or (one.parent == path.parent and bool(_marked_names(path).fullmatch(one.name)))


def _marked_names(path: Path) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(path.stem)}(?=\.)(\.rank\d+)?(\.process\d+)?{re.escape(path.suffix)}")


def _names_of_processes(path: Path) -> list[Path]:
    """The files beside `path` that `name_for_process` may have named."""
    marked = _marked_names(path)
    try:
        return sorted(other for other in path.parent.iterdir() if other != path and marked.fullmatch(other.name))
    except OSError:
        return []


def read_job(name: str) -> dict[str, Report]:
    """The file of that name, if any, and those of its job's other processes. An earlier job may have left more."""
    others = _names_of_processes(Path(name))
    named = {name: read_report(name)} if os.path.exists(name) or not others else {}
    if named and named[name].job is None:
        return named
    reports = {**named, **{str(path): read_report(path) for path in others}}
    leader = reports[name if named else max(reports, key=os.path.getmtime)]
    chosen = {path: report for path, report in reports.items() if report.job == leader.job}
    # A rank that was started by itself, or on another machine, is a job of its own that ran at the same time.
    began = (leader.job or "").partition("-")[0]
    ranks = {report.rank for report in chosen.values()}
    for path, report in reports.items():
        is_fellow = leader.world_size and report.world_size == leader.world_size and report.rank not in ranks
        if is_fellow and (not began.isdecimal() or os.path.getmtime(path) * 1000 >= int(began)):
            chosen[path] = report
    return chosen
