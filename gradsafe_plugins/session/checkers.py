"""This module lists the checkers that are running in this process, and starts and stops the one session they share."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import weakref
from dataclasses import replace
from typing import Any, Iterator

from gradsafe_plugins._torch.collectives import disown_default_group
from gradsafe_plugins._torch.tensors import overrides_restorer
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.baseline import Baseline
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.session import Session
from gradsafe_plugins.settings import Settings
from gradsafe_plugins.source.cells import cell_run
from gradsafe_plugins.source.places import here, source_of

_running: list[CheckerHandle] = []  # outermost first
_refused = threading.Event()
_lock = threading.RLock()
_process = os.getpid()


class CheckerHandle:
    """A handle is one checker's share in the session. It lasts until `leave`, even if the checker has been freed."""

    def __init__(self, owner: object, settings: Settings, session: Session) -> None:
        self.owner = weakref.ref(owner)
        self.settings = settings
        self.session = session
        self.started_by = _starting_line()
        self.cell_run = cell_run()
        self._restore_overrides = overrides_restorer()

    @property
    def is_active(self) -> bool:
        return self in _running

    def join(self) -> None:
        """Start the session, or begin a new window in it if another checker has already started it."""
        try:
            with _interrupts_deferred(), _lock:
                _running.append(self)
                _merge_settings()
                with our_code():
                    if len(_running) == 1:
                        self.session.start()
                    else:
                        self.session.restart()
        except BaseException as error:
            self.leave(error)
            raise

    def leave(self, error: BaseException | None) -> None:
        """Stop this checker, and the session too if no other checker is running. `error` ended the run."""
        with _interrupts_deferred(), _lock:
            if not self.is_active:
                return
            _running.remove(self)
            if isinstance(error, KeyboardInterrupt):  # it may have come while we had `__torch_function__` switched off
                self._restore_overrides()
            if _running:
                _merge_settings()
                self.session.end_inner_run()
            else:
                self.session.stop(error)


def prepare(
    owner: object, settings: Settings, resumed: Reporter | None = None, job: Job | None = None
) -> CheckerHandle | None:
    """Return a handle on which to call `join`, or None after `refuse_checkers`."""
    if _refused.is_set():
        return None
    _abandon_in_child()  # a job starts its checker from another at-fork handler, which may run before ours
    # When a notebook cell runs again, stop the checker of its earlier run, which the user can no longer reach.
    # That checker may still be alive, in the traceback of a failed run.
    for handle in _running[::-1]:
        if (handle.owner() is None or handle.cell_run != cell_run()) and handle.started_by == _starting_line():
            handle.leave(None)
    for one in (settings, *(handle.settings for handle in _running)):
        one.check_spares_baseline(settings.report_path)
    session = _running[0].session if _running else Session(resumed or Reporter(settings))
    try:
        settings = replace(settings, baseline=Baseline.read(settings.baseline)) if settings.baseline else settings
    except ValueError as error:
        if job is None:
            raise
        session.reporter.note_blind_spot(str(error))  # the command could read it, but perhaps on another machine
    if job is None:
        session.reporter.output.add_path(settings.report_path)
    else:
        session.reporter.output.join(job)
        session.reporter.report.root = job.root
    return CheckerHandle(owner, settings, session)


def refuse_checkers() -> None:
    """Make starting a checker do nothing, for the rest of this process."""
    _refused.set()


def lone_session() -> Session | None:
    """Return the session if exactly one checker is running, and otherwise None."""
    return _running[0].session if len(_running) == 1 else None


def running() -> list[CheckerHandle]:
    """Return the handles of the running checkers, with the outermost first."""
    return list(_running)


def _starting_line() -> object:
    """Return the text of the line that starts a checker, since a cell's file name changes with each run."""
    return [(code.co_name, source_of(code.co_filename, line)) for code, line in here(1)[0]]


def _merge_settings() -> None:
    settings = _running[0].settings
    for inner in _running[1:]:
        settings = settings.merged_with(inner.settings)  # fix/worker.py overrides this method
    _running[0].session.reporter.settings = settings


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Put Ctrl-C off until the block ends, since it would leave torch half wrapped or half unwrapped."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *interrupt: caught.append(interrupt))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def leave_all(error: BaseException | None) -> None:
    while _running:
        _running[-1].leave(error)


def _abandon_in_child() -> None:
    """Drop the parent's session in a forked child, which must neither pay for its checks nor write its report."""
    global _lock, _process
    if _process == os.getpid():
        return
    _process = os.getpid()
    _lock = threading.RLock()
    disown_default_group()
    if _running:
        _running[0].session.abandon()
        _running.clear()


atexit.register(lambda: leave_all(getattr(sys, "last_value", None)))  # set if an exception ended the script
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
