"""Keeps a gate shut when the owner's program leaves by `os._exit` or `os.exec*`, which run no `atexit` handler."""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable

from gradsafe_plugins.job import Job
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.report.gate import NEVER
from gradsafe_plugins.report.storage import write_report

if TYPE_CHECKING:
    from gradsafe_plugins.follow.process import Follower
    from gradsafe_plugins.follow.verdict import Verdict


def wrap_sudden_ends(job: Job, follower: Follower, verdict: Verdict) -> None:
    """For the rest of the process. Without a gate, the program's way out is left alone."""
    if job.fail_on == NEVER or job.owner != os.getpid():
        return
    leave = os._exit

    @functools.wraps(leave)
    def judge_and_leave(status: int) -> None:
        # A failure needs no verdict, and a watchdog's must not wait for one.
        if not status % 256 and job.owner == os.getpid() and not verdict.is_given:
            try:
                follower.stop_checking(None)
                verdict.give()
            except BaseException:
                leave(1)  # no verdict is no pass
            status = verdict.status
        leave(status)

    def handing_over(execute: Callable[..., Any]) -> Callable[..., Any]:
        """The Python that takes this one's place gives the verdict."""

        @functools.wraps(execute)
        def hand_over(*args: Any, **kwargs: Any) -> Any:
            report = follower.reporter.report if follower.reporter else None
            if job.owner != os.getpid() or report is None or not report.has_trained:
                return execute(*args, **kwargs)
            path = job.new_path_for_verdict()
            with suppress(OSError):
                write_report(replace(report, ended=True), path)
            try:
                return execute(*args, **kwargs)
            finally:  # it has failed, so this process goes on
                with suppress(OSError):
                    path.unlink()

        return hand_over

    for wrapper in (judge_and_leave, handing_over(os.execv), handing_over(os.execve)):  # all `exec*` call these
        wrapper.__module__ = "os"  # where pickle will find it
        Replacements().replace(os, wrapper.__name__, wrapper)
