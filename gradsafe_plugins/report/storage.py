"""This module writes reports to disk, and nothing else in gradsafe does.

`write_report` writes a file once. `ReportFile` is for the report of a process in a job or in a run that is still
going: it keeps its own file up to date, and does not overwrite those of other machines or earlier attempts.
"""

from __future__ import annotations

import _thread
import json
import os
import shutil
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic, sleep

from gradsafe_plugins.report.job_files import keep_earlier_attempt, name_beside_others, now
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.parse import read_report as read_report  # users import it from this module
from gradsafe_plugins.report.redaction import redacted

_TRIES = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds between two writes that bring only new counts
_PAUSE_PER_WRITE = 100  # the pause is this many times as long as the last write took, to spare a slow disk
_WRITES_PER_SECOND = 32  # the limit for all ranks together, since they may share one file server


class ReportFile:
    """This class keeps one file current with a report, so that the report survives a kill with no signal handler.

    The training thread writes what is new, such as a finding. Another thread writes mere changes of the counts.
    """

    def __init__(self, name: Path, report: Report, is_restart: bool, is_private: bool = False) -> None:
        keep_earlier_attempt(name, report, is_restart)
        self.name = self._path = name  # the path changes if another machine takes the name
        self.is_stream = is_stream(name)
        self.failure = ""  # a message for the user, if the latest write failed
        self._is_private = is_private
        self._news: object = None  # the result of `_news_in` at the last write
        self._counts: object = None  # the result of `_counts_in` at the last write
        self._due_at = 0.0
        self._unfinished: str | None = None  # the text that was written last, unless the run had ended
        self._writing = _thread.allocate_lock()

    def lacks_news(self, report: Report) -> bool:
        """Return whether a finding, a blind spot or the run's state has changed since the last write."""
        return _news_in(report) != self._news

    def lacks_counts(self, report: Report) -> bool:
        """Return whether the counts have changed, and the pause since the last write is over."""
        return monotonic() >= self._due_at and _counts_in(report) != self._counts and not self._writing.locked()

    def write(self, report: Report) -> None:
        self.wait()
        self._store(self._snapshot(report))

    def write_in_background(self, report: Report) -> None:
        snapshot, writing = self._snapshot(report), _thread.allocate_lock()

        def store() -> None:
            try:
                self._store(snapshot)
            finally:
                writing.release()

        writing.acquire()
        with suppress(RuntimeError):  # no thread can be started, so the counts wait for the next try
            # `threading` would show the thread to the program, and give it our saved-tensor hooks.
            _thread.start_new_thread(store, ())
            self._writing = writing

    def wait(self) -> None:
        """Wait for a write in the background, which must not land on top of a later one."""
        with self._writing:
            pass

    def discard(self) -> None:
        """Remove this unfinished file once the report has moved to another name, so that it is not read by mistake."""
        self.wait()
        with suppress(OSError, ValueError):
            if self._unfinished and self._path.read_text(encoding="utf-8") == self._unfinished:
                self._path.unlink()

    def _snapshot(self, report: Report) -> Report:
        # These values stay if the write fails, so that it is tried again after the longest pause.
        self._news, self._counts, self._due_at = _news_in(report), None, monotonic() + _LONGEST_PAUSE
        report.written = now()
        findings = [replace(finding, victims=list(finding.victims)) for finding in report.findings]
        return replace(report, findings=findings, blind_spots=list(report.blind_spots), checked=replace(report.checked))

    def _store(self, report: Report) -> None:
        try:
            start, self._path = monotonic(), name_beside_others(self._path, report)
            text = write_report(report, self._path, self._is_private)
        except OSError as error:  # a full disk is no reason to end the training
            self.failure = f"gradsafe: could not write the report to {self._path}: {error}"
            return
        end = monotonic()
        pause = max(_PAUSE_PER_WRITE * (end - start), _SHORTEST_PAUSE, (report.world_size or 1) / _WRITES_PER_SECOND)
        self.failure, self._due_at = "", end + min(pause, _LONGEST_PAUSE)
        self._counts, self._unfinished = _counts_in(report), None if report.ended or self.is_stream else text


def _news_in(report: Report) -> object:
    findings = [(id(found), found.outcome, len(found.victims), found.stock_pytorch) for found in report.findings]
    return findings, tuple(report.blind_spots), report.ended, report.checked.is_nothing, report.rank


def _counts_in(report: Report) -> object:
    return [*vars(report.checked).values(), *(finding.count for finding in report.findings)]


def write_report(report: Report, path: str | os.PathLike[str], is_private: bool = False) -> str:
    """Write the report as JSON and return that text. Only a private report, in a job's folder, has absolute paths."""
    text = json.dumps((report if is_private else redacted(report)).to_dict(), indent=2) + "\n"
    write_atomically(text, path)
    return text


def write_atomically(text: str, path: str | os.PathLike[str]) -> None:
    """Write a file so that another process sees the old text or the new, and never a part."""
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
            sleep(0.02)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise ValueError unless a report can be written there. This changes no file."""
    path = os.fspath(path)
    refusal = f"cannot write the report to {path!r}"
    if "\0" in path:
        raise ValueError(f"{refusal}: the path holds a null character")
    target = os.path.realpath(path)
    if os.path.isdir(target) or path.endswith(("/", os.sep)):
        raise ValueError(f"{refusal}: that is a folder; name a file in it")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise ValueError(f"{refusal}: the file is read-only")
    if is_stream(path):
        return
    if not os.path.exists(folder := os.path.dirname(target)):
        raise ValueError(f"{refusal}: the folder {folder!r} does not exist")
    try:
        with suppress(FileNotFoundError):
            os.stat(target)  # fails on a name that is too long, or a loop of links
        draft = _draft_beside(target)
        open(draft, "x").close()
        os.unlink(draft)
    except OSError as error:
        raise ValueError(f"{refusal}: {error.strerror or error}") from None


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether the path is a device or a pipe, such as /dev/null, which must be written to and not replaced."""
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
