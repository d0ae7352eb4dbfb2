"""The processes of a job see who is alive by locks on files, since the system drops a lock when its process ends."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

_fcntl: Any = None
_msvcrt: Any = None
try:
    import fcntl as _fcntl
except ImportError:
    with suppress(ImportError):
        import msvcrt as _msvcrt  # Windows has no fcntl

_TAKEN = (BlockingIOError, PermissionError)


def lock(path: str | os.PathLike[str], waits: bool) -> bool:
    """Lock the file until this process ends, and return False if another one holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    try:
        if _fcntl:
            _fcntl.lockf(descriptor, _fcntl.LOCK_EX | (0 if waits else _fcntl.LOCK_NB))
        elif _msvcrt:
            _msvcrt.locking(descriptor, _msvcrt.LK_LOCK if waits else _msvcrt.LK_NBLCK, 1)
    except _TAKEN:
        os.close(descriptor)
        return False
    return True


def is_locked(path: str | os.PathLike[str]) -> bool:
    """Return whether another process holds the lock. Never call this on a lock of this process: it would release it."""
    with suppress(OSError), open(path, "r+b") as file:
        try:
            if _fcntl:
                _fcntl.lockf(file, _fcntl.LOCK_SH | _fcntl.LOCK_NB)
            elif _msvcrt:
                _msvcrt.locking(file.fileno(), _msvcrt.LK_NBLCK, 1)
                _msvcrt.locking(file.fileno(), _msvcrt.LK_UNLCK, 1)
        except _TAKEN:
            return True
        return not (_fcntl or _msvcrt)
    return False
