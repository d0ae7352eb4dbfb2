"""This module makes the Linux system calls that Python lacks, and handles child processes, for the containment."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, NoReturn

PARENT_DEATH_SIGNAL, CHILD_SUBREAPER, NO_NEW_PRIVILEGES = 1, 36, 38  # options of prctl()
SIGNALLED = 128  # is added to a signal's number to make an exit status, as in a shell

_GRACE_SECONDS = 1
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, and raise OSError if it fails."""
    encoded = (os.fsencode(item) if isinstance(item, str) else item for item in arguments)
    result: int = _libc[function](*(ctypes.c_long(item) if isinstance(item, int) else item for item in encoded))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def set_option(option: int, value: int = 1) -> None:
    call("prctl", option, value, 0, 0, 0)


def wait_for(child: int) -> int:
    """Return a child's exit status. Orphans that this process has inherited are reaped meanwhile."""
    while True:
        ended, status = os.wait()
        if ended == child:
            return SIGNALLED + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def exit_with(child: int) -> NoReturn:
    os._exit(wait_for(child))


def succeeds(action: Callable[[], object]) -> bool:
    """Return whether the action raises nothing in a child process."""
    child = os.fork()
    if child == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def end_descendants() -> None:
    """End all children and adopted orphans. SIGTERM comes first, so that multiprocessing removes its shared memory."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for process in filter(str.isdecimal, os.listdir("/proc")):
                with suppress(OSError):
                    if int(Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(process), signal.SIGTERM if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(0.005)
