"""Refuses a change that reached one of Python's original file functions, by a reference that we did not replace."""

from __future__ import annotations

import errno
import os
import stat
import sys
from typing import Any
from urllib.parse import unquote

from gradsafe_plugins.fix.scratch import caches, real
from gradsafe_plugins.fix.scratch.changes import WRITING

# Audit events, and how many of their first arguments are changed.
_EVENTS = {
    **dict.fromkeys(["open", "os.truncate", "os.remove", "os.mkdir", "os.rmdir", "os.symlink"], 1),
    "sqlite3.connect": 1,
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime", "os.chflags", "os.setxattr", "os.removexattr"], 1),
    **dict.fromkeys(["os.rename", "os.link"], 2),
}
_NEVER_WRITTEN = (":memory:", "mode=memory", "immutable=1")


def install(home: str) -> None:
    exempt = (f"{home}/", "/proc/", "/sys/", "/dev/fd/")

    def check(event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not args[2] & WRITING):
            return
        for given in args[event == "os.symlink" :][: _EVENTS[event]]:
            if isinstance(given, int) or (event == "sqlite3.connect" and _is_harmless_database(given, home)):
                continue
            path = os.fsdecode(given)
            path = os.path.normpath(path if os.path.isabs(path) else f"{real.getcwd()}/{path}")
            if not (path.startswith(exempt) or (event == "open" and _is_device(path)) or _is_deliberate(path)):
                reason = f"gradsafe fix refused {event}, which went past its scratch layer"
                raise PermissionError(errno.EACCES, reason, given)

    sys.addaudithook(check)


def _is_device(path: str) -> bool:
    try:
        return not stat.S_ISREG(real.stat(path).st_mode)
    except OSError:
        return False


def _is_harmless_database(database: Any, home: str) -> bool:
    name = unquote(os.fsdecode(database), errors="surrogateescape")
    return not name or name.startswith(f"file://{home}/") or any(sign in name for sign in _NEVER_WRITTEN)


def _is_deliberate(path: str) -> bool:
    """Also the making of the folders above a cache."""
    return sys._getframe(2).f_code is real.make_folders.__code__ or caches.is_being_filled(path)
