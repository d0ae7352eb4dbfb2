"""A report file that stays current while the run goes on, so that it needs no signal handler to survive a kill."""

from __future__ import annotations

import io
import json
import os
import re
from contextlib import suppress
from time import monotonic

from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.storage import is_stream, write_atomically, write_report

REWRITE_SECONDS = 30.0  # between two full writes, and the longest that updates are put off
FREE_SECONDS = 1.0  # updates may take this long in all, plus a fraction of the time that the run has lasted
FRACTION_OF_RUN = 0.01

# JSON text holds no raw line break, so the indent tells these keys from anything inside a string.
_RUNNING = re.compile(r'^(?: {6}"count": \d+|  "checked": \{[^}]*\})', re.MULTILINE)
_NUMBER = re.compile(r"\d+")
_PADDED = "%-19d"  # as wide as the largest number that a report may hold


class LiveFile:
    """Written whole when the report's structure changes. In between, only its padded numbers are overwritten."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._file: io.FileIO | None = None
        self.is_stream = is_stream(path)
        self._identity: tuple[int, ...] = ()
        self._structure: object = None
        self._groups: list[tuple[int, bytes]] = []  # the offset and format of each group of running numbers
        self._numbers: list[tuple[int | None, ...]] = []  # those on disk
        self._started = monotonic()
        self._spent = 0.0
        self._rewrite_at = 0.0
        self._has_failed = False

    def __del__(self) -> None:
        self.close()

    def write(self, report: Report) -> None:
        """The whole report. Once the run has ended it has no padding, and the file is closed."""
        self.close()
        self._rewrite_at = monotonic() + REWRITE_SECONDS
        self._has_failed = True
        if report.ended or self.is_stream:
            write_report(report, self.path)
        else:
            self._write_padded(report)
        self._has_failed = False

    def update(self, report: Report) -> bool:
        """Overwrite the numbers that have moved. Returns whether the file needs a `write` instead."""
        now = monotonic()
        if self.is_stream:
            return False
        if now >= self._rewrite_at:
            return True
        if self._has_failed or self._spent > FREE_SECONDS + FRACTION_OF_RUN * (now - self._started):
            return False
        if self._file is None or _structure(report) != self._structure:
            return True
        numbers = _numbers(report)
        if numbers == self._numbers:
            return False
        try:
            if not self._is_in_place():
                return True
            for (offset, form), new, old in zip(self._groups, numbers, self._numbers):
                if new != old:
                    self._file.seek(offset)
                    self._file.write(form % new)
        except OSError:
            return True
        finally:
            self.charge(now)
        self._numbers = numbers
        return False

    @property
    def is_due(self) -> bool:
        """For the regular full write, which no budget puts off."""
        return monotonic() >= self._rewrite_at

    def charge(self, since: float) -> None:
        """Count the time from `since` against the budget for updates."""
        self._spent += monotonic() - since

    def discard(self) -> None:
        """The report goes on under another name. An unfinished one left here would be read in its place."""
        is_ours = self._file is not None and self._is_in_place()
        self.close()
        if is_ours:
            with suppress(OSError):
                os.unlink(self.path)

    def close(self) -> None:
        file, is_ours = self._file, self._has_descriptor()
        self._file = None
        if file is not None and is_ours:
            with suppress(OSError):
                os.close(file.fileno())

    def _has_descriptor(self) -> bool:
        """A program that closes all descriptors gives our number to its own next file."""
        try:
            return self._file is not None and _identity(os.fstat(self._file.fileno()))[:2] == self._identity[:2]
        except OSError:
            return False

    def _write_padded(self, report: Report) -> None:
        self._structure = _structure(report)
        plain = json.dumps(report.to_dict(), indent=2) + "\n"  # ASCII, so characters are bytes
        text, end = "", 0
        self._groups, self._numbers = [], []
        for match in _RUNNING.finditer(plain):
            form, numbers = _NUMBER.sub(_PADDED, match[0]), tuple(map(int, _NUMBER.findall(match[0])))
            text += plain[end : match.start()]
            self._groups.append((len(text), form.encode()))
            self._numbers.append(numbers)
            text += form % numbers
            end = match.end()
        text += plain[end:]
        write_atomically(text, self.path)
        self._file = io.FileIO(os.open(self.path, os.O_RDWR | getattr(os, "O_BINARY", 0)), "r+", closefd=False)
        self._identity = _identity(os.fstat(self._file.fileno()))
        if self._file.readall() != text.encode():  # another process has replaced it already
            self.close()

    def _is_in_place(self) -> bool:
        """Not deleted, replaced or cut short."""
        try:
            return _identity(os.stat(self.path)) == self._identity and self._has_descriptor()
        except OSError:
            return False


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size


def _structure(report: Report) -> object:
    findings = [(id(found), found.outcome, len(found.victims), found.stock_pytorch) for found in report.findings]
    return findings, tuple(report.blind_spots)


def _numbers(report: Report) -> list[tuple[int | None, ...]]:
    """In the order of the file."""
    checked = tuple(number for number in vars(report.checked).values() if number is not None)
    return [*[(finding.count,) for finding in report.findings], checked]
