"""A report file that follows the run, so that it needs no signal handler to survive a kill."""

from __future__ import annotations

import _thread
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic

from gradsafe_plugins.report.job_files import name_beside_others, now
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import as_json, is_stream, write_atomically

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds between two writes that bring only new counts
_PAUSE_PER_WRITE = 100  # times as long as the write took, so that a slow disk is left alone
_WRITES_PER_SECOND = 32  # of all ranks together, which may share one file server


class LiveFile:
    """The training thread writes what is new, such as a finding. Another thread writes the counts."""

    def __init__(self, path: Path, is_private: bool) -> None:
        self.name = self.path = path  # the second changes if another machine takes the first
        self.is_stream = is_stream(path)
        self.error: OSError | None = None  # of the latest write
        self._is_private = is_private
        self._news: object = None
        self._counts: object = None
        self._due_at = 0.0
        self._unfinished: str | None = None  # the text that was written last, unless the run had ended
        self._writing = _thread.allocate_lock()

    def lacks_news(self, report: Report) -> bool:
        return _news_in(report) != self._news

    def lacks_counts(self, report: Report) -> bool:
        """They are due only after a pause."""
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
        """The report goes on under another name. An unfinished one left here would be read in its place."""
        self.wait()
        with suppress(OSError, ValueError):
            if self._unfinished and self.path.read_text(encoding="utf-8") == self._unfinished:
                self.path.unlink()

    def _snapshot(self, report: Report) -> Report:
        # If the write fails, these make it be tried again after the longest pause.
        self._news, self._counts, self._due_at = _news_in(report), None, monotonic() + _LONGEST_PAUSE
        report.written = now()
        findings = [replace(finding, victims=list(finding.victims)) for finding in report.findings]
        return replace(report, findings=findings, blind_spots=list(report.blind_spots), checked=replace(report.checked))

    def _store(self, report: Report) -> None:
        start, text = monotonic(), as_json(report, self._is_private)
        try:
            self.path = name_beside_others(self.path, report)
            write_atomically(text, self.path)
        except OSError as error:  # a full disk is no reason to end the training
            self.error = error.with_traceback(None)
            return
        end = monotonic()
        pause = max(_PAUSE_PER_WRITE * (end - start), _SHORTEST_PAUSE, (report.world_size or 1) / _WRITES_PER_SECOND)
        self.error, self._due_at = None, end + min(pause, _LONGEST_PAUSE)
        self._counts, self._unfinished = _counts_in(report), None if report.ended or self.is_stream else text


def _news_in(report: Report) -> object:
    findings = [(id(found), found.outcome, len(found.victims), found.stock_pytorch) for found in report.findings]
    return findings, tuple(report.blind_spots), report.ended, report.checked.is_nothing, report.rank


def _counts_in(report: Report) -> object:
    return [*vars(report.checked).values(), *(finding.count for finding in report.findings)]
