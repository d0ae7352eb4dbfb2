"""The processes of one `gradsafe run` or `exec` share their settings and a temporary folder, which `Job` stands for.

The job's owner is the process of the command itself. The others leave their reports in the folder, for verdict.py.
An error here must never end a training run, so a process that cannot reach the folder goes on alone.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from gradsafe_plugins.job import file_locks
from gradsafe_plugins.report.gate import NEVER
from gradsafe_plugins.report.job_files import is_in_use, keep_earlier_attempt, name_for_process, now, was_restarted
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.report.roots import project_root
from gradsafe_plugins.report.storage import read_report
from gradsafe_plugins.settings import Settings

_OWNER = "owner"


@dataclass
class Job:
    """A Job is one `gradsafe run` or `exec`. Each of its processes gets a copy, as JSON in its environment."""

    name: str
    folder: str
    owner: int  # the process id of the command
    console: list[int] | None  # the device and inode of the owner's standard error
    settings: Settings
    report_paths: list[str] = field(default_factory=list)  # as the user gave them; each process adds its rank or number
    root: str | None = None  # the root of the project in which the command was given
    began: int = field(default_factory=now)
    is_restart: bool = field(default_factory=was_restarted)  # whether the whole command was restarted
    fail_on: str = NEVER  # as given to the innermost command
    nesting: str = ""  # a suffix for the report files of processes under a nested `gradsafe run` or `exec`

    @classmethod
    def open(cls, settings: Settings) -> Job:
        """Return a new job, which this process owns."""
        chosen = tempfile.tempdir
        folder = tempfile.mkdtemp(prefix="gradsafe-job-")
        tempfile.tempdir = chosen  # Python remembers the folder, and the program may yet set TMPDIR
        name = f"{now()}-{os.urandom(4).hex()}"
        job = cls(name, folder, os.getpid(), _console(), settings, _report_paths(settings), project_root())
        job.show_alive()
        return job

    @classmethod
    def from_json(cls, text: str) -> Job:
        values = json.loads(text)
        return cls(**{**values, "settings": Settings(**values["settings"])})

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def nested(self, inner: Settings) -> Job:
        """Return this job with the settings of a `gradsafe run` or `exec` that was started inside it."""
        paths = list(dict.fromkeys([*self.report_paths, *_report_paths(inner)]))
        nesting = f"{self.nesting}+{os.urandom(4).hex()}"
        return replace(self, settings=self.settings.merged_with(inner), report_paths=paths, nesting=nesting)

    @property
    def is_intact(self) -> bool:
        return Path(self.folder, f"{_OWNER}.lock").exists()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def awaits_verdict(self) -> bool:
        """Return whether the owner is alive, and on this machine."""
        return self.is_alive(_OWNER)

    @property
    def reaches_console(self) -> bool:
        """Return whether this process's standard error is still the owner's. A test runner may have captured it."""
        return _console() == self.console

    def note_shown(self, identity: object) -> bool:
        """Record that a message goes to this process's standard error, and return whether it is new to that stream."""
        return self.claim((identity, _console()))

    def was_shown(self, identity: object) -> bool:
        return any(self._is_claimed((identity, console)) for console in (self.console, _console()))

    def show_alive(self, name: str = _OWNER, waits: bool = True) -> bool:
        """Hold the lock of that name until this process ends, and return whether this process got it.

        Others test the lock to see who is alive. A process id would not do, since a dead child keeps it until reaped.
        """
        if _held.get((self.folder, name)) != os.getpid():
            try:
                if not file_locks.lock(Path(self.folder, f"{name}.lock"), waits):
                    return False
            except OSError:
                return True
            _held[self.folder, name] = os.getpid()
        return True

    def is_alive(self, name: str) -> bool:
        is_own = _held.get((self.folder, name)) == os.getpid()
        return is_own or file_locks.is_locked(Path(self.folder, f"{name}.lock"))

    def claim(self, subject: object) -> bool:
        """Return whether this is the first process to claim `subject`. Return True if the folder cannot be reached."""
        try:
            self._file_for(subject, ".claim").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _is_claimed(self, subject: object) -> bool:
        return self._file_for(subject, ".claim").exists()

    def claim_name(self, path: Path, rank: int | None, report: Report) -> Path:
        """Return where this process may write the report that the command asked for at `path`."""
        if not os.path.isdir(self.folder):
            first = name_for_process(path, rank)
            is_free = rank is not None and not self._has_written(first)
            return first if is_free else name_for_process(path, rank, os.getpid())
        own = self._next_name(path, rank)
        is_left_over = own != path and not self._is_claimed(path) and os.path.isfile(path) and not os.path.islink(path)
        if is_left_over and not is_in_use(path, report):
            keep_earlier_attempt(path, report, self.is_restart)
            with suppress(OSError):
                path.unlink()  # an earlier run's report would be read in place of this run's
        return own

    def take_over_name(self, path: Path, rank: int | None) -> Path:
        """Return where to write the program's own `report_path`. The newest process gets that name, if it is free.

        A program may read the file after each child, so an ended child's report is renamed to make way.
        """
        first = name_for_process(path, rank)
        if not self.show_alive(self._file_for(first, "").name, waits=False):
            self.claim(first)
            return self._next_name(path, rank)
        if not self.claim(first) and self._has_written(first):
            with suppress(OSError):
                first.replace(self._next_name(path, rank))
        return first

    def _next_name(self, path: Path, rank: int | None) -> Path:
        names = (name_for_process(path, rank, number) for number in itertools.count(1))
        return next(name for name in names if self.claim(name))

    def _has_written(self, path: Path) -> bool:
        try:
            return read_report(path).job == self.name
        except ValueError:
            return False

    def note_blind_spot(self, text: str) -> None:
        """Leave a blind spot for the verdict, from a process that has no report to put it in."""
        with suppress(OSError):
            self._file_for(text, ".note").write_text(text, encoding="utf-8", errors="replace")

    def blind_spots(self) -> list[str]:
        notes = Path(self.folder).glob("*.note")
        return sorted({note.read_text(encoding="utf-8", errors="replace") for note in notes} - {""})

    def note_rank(self, rank: int) -> None:
        """Make the verdict expect a report from this rank. Ranks on other machines belong to other commands."""
        with suppress(OSError):
            Path(self.folder, f"{rank}.rank").touch()

    def ranks(self) -> set[int]:
        return {int(path.stem) for path in Path(self.folder).glob("*.rank")}

    def new_path_for_verdict(self) -> Path:
        """Return a new path in the job's folder, where a process can leave its report for the owner."""
        return Path(self.folder, f"{os.getpid()}-{os.urandom(4).hex()}{self.nesting}.json")

    def reports(self) -> dict[str, Report]:
        """Return the reports of the processes below this command that have trained, by the names of their locks."""
        found = {}
        for path in sorted(Path(self.folder).glob(f"*{self.nesting}*.json" if self.nesting else "*.json")):
            try:
                found[path.stem] = read_report(path)
            except ValueError as error:
                found[path.stem] = Report(blind_spots=[str(error)])
        return found

    def others_are_training(self) -> bool:
        return any(report.ended is False and self.is_alive(name) for name, report in self.reports().items())

    def _file_for(self, subject: object, suffix: str) -> Path:
        return Path(self.folder, hashlib.sha256(ascii(subject).encode()).hexdigest() + suffix)


_held: dict[tuple[str, str], int] = {}  # by folder and name, the id of the locking process; forks inherit no locks


def _report_paths(settings: Settings) -> list[str]:
    return [] if settings.report_path is None else [os.path.abspath(settings.report_path)]


def _console() -> list[int] | None:
    try:
        # If the program has replaced sys.stderr with its own object, that usually forwards to descriptor 2.
        status = os.fstat(sys.stderr.fileno() if isinstance(sys.stderr, io.IOBase) else 2)
    except (OSError, ValueError):
        return None
    return [status.st_dev, status.st_ino]
