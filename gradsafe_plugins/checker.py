"""The checker that every adapter and the command line share."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import signal
import threading
from types import TracebackType
from typing import Any, Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins.errors import our_code
from gradsafe_plugins.lifecycle.backwards import Backwards
from gradsafe_plugins.lifecycle.monitor import Monitor
from gradsafe_plugins.lifecycle.reporter import Reporter
from gradsafe_plugins.lifecycle.steps import Steps
from gradsafe_plugins.observe.engine import tap_engine
from gradsafe_plugins.observe.steps import existing_optimizers, tap_clears, tap_scaler, tap_steps
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.settings import Settings

_running: list[Checker] = []  # outermost first; all share one Monitor


def active_checker() -> Checker | None:
    return _running[0] if _running else None


class Checker:
    """Watches the first iterations of a training loop, then repairs what it found. See docs/settings.md.

    A checker started inside another joins it: the run is checked once and both show the same report.
    """

    def __init__(
        self,
        check_iters: int | str = Settings.check_iters,
        on_violation: str = Settings.on_violation,
        strict: bool = Settings.strict,
        ignore: Sequence[str] = Settings.ignore,
        report_path: str | os.PathLike[str] | None = Settings.report_path,
        max_copy_mb: float = Settings.max_copy_mb,
    ) -> None:
        self.settings = Settings(check_iters, on_violation, strict, ignore, report_path, max_copy_mb)
        self.report = Report()
        self._reporter: Reporter | None = None
        self._monitor: Monitor | None = None

    @property
    def active(self) -> bool:
        return self._monitor is not None

    @property
    def phase(self) -> str:
        """One of "watching", "patched", "idle" and "off"."""
        return "off" if self._monitor is None else self._monitor.instruments.phase

    def __enter__(self) -> Checker:
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_monitor": None, "_reporter": None}

    def start(self, resume: bool = False) -> None:
        """Begin a fresh report, or with `resume` go on with the last one. Does nothing if already started."""
        if self._monitor is not None:
            return
        outer = _running[0]._monitor if _running else None
        monitor = outer or Monitor(self._reporter if resume and self._reporter else Reporter(self.settings))
        monitor.reporter.output.add_path(self.settings.report_path)
        try:
            with _interrupts_deferred():
                self._monitor, self._reporter, self.report = monitor, monitor.reporter, monitor.reporter.report
                _running.append(self)
                _merge_settings(monitor)
                if outer is None:
                    with our_code():
                        _install(monitor)
                else:
                    monitor.restart()
        except BaseException as error:
            self.stop(error)
            raise

    def stop(self, error: BaseException | None = None) -> None:
        """Leave torch as it was found and write the report. Pass the exception that ended the training, if any."""
        monitor = self._monitor
        if monitor is None:
            return
        with _interrupts_deferred():
            self._monitor = None
            _running.remove(self)
            if _running:
                _merge_settings(monitor)
                monitor.window.unmark()
                monitor.reporter.output.logger = None
                monitor.reporter.tell_pending()
                monitor.reporter.output.save(self.report)
                return
            _uninstall(monitor)
            with our_code():
                monitor.finish(completed=error is None or (isinstance(error, SystemExit) and not error.code))

    def mark_iteration(self, index: int | None = None, accumulating: bool = False) -> None:
        """Declare the start of a batch. `accumulating`: it continues an accumulation window that is under way."""
        if self._monitor is not None:
            with our_code():
                self._monitor.window.mark(index, accumulating)
                self._monitor.reporter.tell_pending(self._monitor.window.iteration)
                self._monitor.settle()

    def name_optimizer(self, optimizer: Optimizer, name: str) -> None:
        if self._monitor is not None:
            gradients = self._monitor.instruments.gradients
            (gradients.behind(optimizer) or gradients.info(optimizer)).name = name

    def name_module(self, module: nn.Module, name: str) -> None:
        if self._monitor is not None:
            self._monitor.reporter.names.name_module(module, name)

    def note_blind_spot(self, text: str) -> None:
        if self._monitor is not None:
            self._monitor.reporter.note_blind_spot(text)

    def log_to(self, logger: logging.Logger) -> None:
        if self._monitor is not None:
            self._monitor.reporter.output.logger = logger


def _install(monitor: Monitor) -> None:
    instruments, steps = monitor.instruments, Steps(monitor)
    instruments.start()
    for optimizer in existing_optimizers():
        instruments.gradients.info(optimizer)
    tap_engine(instruments.sentinel, Backwards(monitor).run)
    tap_steps(instruments.sentinel, steps.run, steps.on_created)
    tap_clears(instruments.sentinel, steps.on_clear)
    tap_scaler(instruments.sentinel, steps.run_scaled)
    instruments.watch()
    monitor.new_event()
    monitor.settle()


def _uninstall(monitor: Monitor) -> None:
    monitor.anomaly.switch_off()
    monitor.instruments.remove()


def _merge_settings(monitor: Monitor) -> None:
    monitor.reporter.settings = _running[0].settings
    for inner in _running[1:]:
        monitor.reporter.settings = monitor.settings.merged_with(inner.settings)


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


def _stop_all() -> None:
    while _running:
        _running[-1].stop()


def _abandon_in_child() -> None:
    """A forked worker must neither pay for the parent's checks nor write its report."""
    while _running:
        checker = _running.pop()
        if checker._monitor is not None and not _running:
            _uninstall(checker._monitor)
        checker._monitor = None


atexit.register(_stop_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_in_child)
