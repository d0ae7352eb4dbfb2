"""The checkers that are running in this process. However many there are, they share one session."""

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

from gradsafe_plugins._torch.process_groups import disown_default_group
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
    """One checker's part in the session. It lasts until `leave`, even if nobody keeps the checker."""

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
        with _interrupts_deferred(), _lock:
            if not self.is_active:
                return
            _running.remove(self)
            if isinstance(error, KeyboardInterrupt):  # it may have cut short a block of ours that switched them off
                self._restore_overrides()
            if _running:
                _merge_settings()
                self.session.end_inner_run()
            else:
                self.session.stop(error)


def prepare(
    owner: object, settings: Settings, resumed: Reporter | None = None, job: Job | None = None
) -> CheckerHandle | None:
    """A handle that has yet to `join`; None if checkers are refused."""
    if _refused.is_set():
        return None
    _abandon_in_child()  # a job's checker starts in another handler of the same fork
    # A notebook cell that is run again drops its earlier checker, which nobody could stop any more.
    # The traceback of a run that failed may still hold it.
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
        session.reporter.note_blind_spot(str(error))  # the command has read it, so this may be another machine
    if job is None:
        session.reporter.output.add_path(settings.report_path)
    else:
        session.reporter.output.join(job)
        session.reporter.report.root = job.root
    return CheckerHandle(owner, settings, session)


def refuse_checkers() -> None:
    """For the rest of this process, starting a checker does nothing."""
    _refused.set()


def lone_session() -> Session | None:
    """None unless exactly one checker is running."""
    return _running[0].session if len(_running) == 1 else None


def running() -> list[CheckerHandle]:
    """Outermost first."""
    return list(_running)


def _starting_line() -> object:
    """A cell's file name changes with each run; its text does not."""
    return [(code.co_name, source_of(code.co_filename, line)) for code, line in here(1)[0]]


def _merge_settings() -> None:
    settings = _running[0].settings
    for inner in _running[1:]:
        settings = settings.merged_with(inner.settings)
    _running[0].session.reporter.settings = settings


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Ctrl-C in the middle of wrapping or unwrapping would leave torch half done."""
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
    """A forked worker must neither pay for the parent's checks nor write its report."""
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
