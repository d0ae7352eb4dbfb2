"""Reports on disk."""

from __future__ import annotations

import json
import os
import shutil
import stat
import time
from contextlib import suppress

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.parse import report_from_json
from gradsafe_plugins.report.redaction import redacted

MAX_REPORT_MB = 64
_TRIES = 10


def write_report(report: Report, path: str | os.PathLike[str], is_private: bool = False) -> None:
    """Write the report as JSON. Another process sees the old file or the new, never a part."""
    write_atomically(as_json(report, is_private), path)


def as_json(report: Report, is_private: bool = False) -> str:
    """Only a private report, which stays in a job's temporary folder, keeps its absolute paths."""
    return json.dumps((report if is_private else redacted(report)).to_dict(), indent=2) + "\n"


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
        for _ in range(_TRIES - 1):
            with suppress(PermissionError):  # Windows refuses while another process reads the file
                return os.replace(draft, target)
            time.sleep(0.02)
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
