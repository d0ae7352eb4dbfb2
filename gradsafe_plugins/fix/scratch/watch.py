"""Notices files that changed on the disk in spite of the layer."""

from __future__ import annotations

import itertools
import os
import stat
import tempfile
import time
from collections import deque
from contextlib import suppress
from typing import Iterable, Tuple

MAX_FILES = 100_000
MAX_FILES_IN_FOLDER = 10_000  # so that one folder of samples does not use up the rest
MAX_SECONDS = 5

_State = Tuple[int, ...]


class Watch:
    """Remembers the files in some folders and below them, the nearest first."""

    def __init__(self, folders: Iterable[str]) -> None:
        self.is_complete = True
        self._started = time.time_ns()
        self._before: dict[str, _State | None] = {}
        self._listed: set[str] = set()  # the folders whose every name is known
        self._skipped: set[str] = set()
        deadline = time.monotonic() + MAX_SECONDS
        waiting = deque(dict.fromkeys(map(os.path.realpath, folders)))
        self._before.update((folder, _state(folder)) for folder in waiting)
        while waiting:
            folder = waiting.popleft()
            paths = _paths_in(folder)
            if f"{folder}/pyvenv.cfg" in paths and self._listed:  # a virtual environment would use up the limit
                self._skipped.add(folder)
                continue
            for path in paths[:MAX_FILES_IN_FOLDER]:
                if len(self._before) >= MAX_FILES or time.monotonic() > deadline:
                    self.is_complete = False
                    return
                while path not in self._before:
                    state = self._before[path] = _state(path)
                    if state and stat.S_ISDIR(state[0]):
                        waiting.append(path)
                    elif state and stat.S_ISLNK(state[0]):  # checkpoints are often kept on another disk
                        path = os.path.realpath(path)
            if len(paths) > MAX_FILES_IN_FOLDER:
                self.is_complete = False
            else:
                self._listed.add(folder)

    def changes(self, touched: Iterable[str]) -> dict[str, str]:
        """Path -> what happened to it. The folders in `touched` were not known before, so times must tell."""
        found = {}
        for path, before in self._before.items():
            now = _state(path)
            if now == before:
                continue
            if now is None or before is None:
                found[path] = "deleted" if now is None else "created"
            elif path in self._listed and now[0] == before[0]:
                found.update({new: "created" for new in _paths_in(path) if new not in self._before})
            elif path not in self._skipped:
                found[path] = "changed"
        shared = {os.path.realpath(tempfile.gettempdir()), "/tmp", "/dev/shm"}  # everybody writes there
        deadline = time.monotonic() + MAX_SECONDS
        for folder in sorted(set(touched) - self._listed - shared):
            paths = _paths_in(folder)
            recent = [path for path in paths if time.monotonic() < deadline and self._is_recent(path)]
            self.is_complete &= len(paths) <= MAX_FILES_IN_FOLDER and time.monotonic() < deadline
            for path in recent or filter(self._is_recent, [folder]):
                found.setdefault(path, "changed")
        return {
            path: change
            for path, change in sorted(found.items())
            if not _is_our_output(path)
            and not path.endswith("/.git/index")  # `git status` refreshes it
            and found.get(os.path.dirname(path)) not in ("deleted", "created")
        }

    def _is_recent(self, path: str) -> bool:
        with suppress(OSError):
            status = os.lstat(path)
            return _holds_data(status.st_mode) and status.st_ctime_ns > self._started
        return False


def _paths_in(folder: str) -> list[str]:
    """One more than are compared, at most."""
    with suppress(OSError), os.scandir(folder) as entries:
        paths = (entry.path for entry in entries if entry.name != "__pycache__")
        return list(itertools.islice(paths, MAX_FILES_IN_FOLDER + 1))
    return []


def _holds_data(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)


def _state(path: str) -> _State | None:
    with suppress(OSError):
        status = os.lstat(path)
        if _holds_data(status.st_mode):
            return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns
        return (status.st_mode,)
    return None


def _is_our_output(path: str) -> bool:
    with suppress(OSError):
        return any(os.path.samestat(os.lstat(path), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
