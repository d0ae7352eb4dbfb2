"""Reports on disk, and the files that the processes of one job write when they are all asked for one report."""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.parse import report_from_json

MAX_REPORT_MB = 64


def write_report(report: Report, path: str | os.PathLike[str]) -> str:
    """Write the report as JSON, and return that text. Another process sees the old file or the new, never a part."""
    text = json.dumps(report.to_dict(), indent=2) + "\n"
    write_atomically(text, path)
    return text


def write_atomically(text: str, path: str | os.PathLike[str]) -> None:
    if is_stream(path):
        with open(path, "a", encoding="utf-8") as stream:
            stream.write(text)
        return
    target = os.path.realpath(path)  # a symbolic link stays one
    draft = _draft_beside(target)
    try:
        with open(draft, "x", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise ValueError unless a report can be written there. Changes nothing."""
    obstacle = _obstacle_to_writing(os.fspath(path))
    if obstacle:
        raise ValueError(f"cannot write the report to {os.fspath(path)!r}: {obstacle}")


def read_report(path: str | os.PathLike[str]) -> Report:
    """Raises ValueError, naming the file and the cause, if it is unreadable, damaged or of a newer schema."""
    limit = MAX_REPORT_MB * 2**20
    try:
        with open(path, "rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise ValueError(f"it is larger than {MAX_REPORT_MB} MB, the limit for a report")
        return report_from_json(content)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read the report {os.fspath(path)!r}: {cause}") from None


def _obstacle_to_writing(path: str) -> str | None:
    if "\0" in path:
        return "the path holds a null character"
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    if os.path.isdir(target) or path.endswith(("/", os.sep)):
        return "that is a folder; name a file in it"
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "the file is read-only"
    if is_stream(path):
        return None
    if not os.path.exists(folder):
        return f"the folder {folder!r} does not exist"
    try:
        with suppress(FileNotFoundError):
            os.stat(target)  # fails on a name that is too long, or a loop of links
        draft = _draft_beside(target)
        open(draft, "x").close()
        os.unlink(draft)
    except OSError as error:
        return error.strerror or str(error)
    return None


def is_stream(path: str | os.PathLike[str]) -> bool:
    """A device or pipe, such as /dev/null, has to be written to and not replaced."""
    if os.fspath(path) in ("/dev/stdout", "/dev/stderr"):
        return True  # even when redirected to a file
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)


def _draft_beside(target: str) -> str:
    # os.urandom leaves the program's random state alone.
    return os.path.join(os.path.dirname(target), f".gradsafe-{os.urandom(8).hex()}.tmp")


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
