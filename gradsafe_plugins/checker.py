"""The checker that every adapter and the command line share."""

from __future__ import annotations

import logging
import os
from types import TracebackType
from typing import Any, Sequence

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.session import checkers
from gradsafe_plugins.session.checkers import CheckerHandle
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.session import Session
from gradsafe_plugins.settings import Settings


def active_checker() -> Checker | None:
    """The outermost one that is running."""
    checker: Checker | None = checkers.outermost_owner()
    return checker


def checker_for_job(job: Job) -> tuple[Checker, Reporter | None]:
    """Start this process's checker in a `gradsafe run` or `exec`. It has no reporter if checkers are refused."""
    checker = Checker()
    checker.settings = job.settings
    checker._start(resume=False, job=job)
    return checker, checker._reporter


class Checker:
    """Watches the first iterations of a loop, checks the rest, and repairs what it finds. See docs/settings.md.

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
        always_on: bool = Settings.always_on,
        baseline: str | os.PathLike[str] | None = Settings.baseline,
    ) -> None:
        self.settings = Settings(
            check_iters, on_violation, strict, ignore, report_path, max_copy_mb, always_on, baseline
        )
        self.report = Report()
        self._reporter: Reporter | None = None
        self._handle: CheckerHandle | None = None

    @property
    def active(self) -> bool:
        return self._handle is not None and self._handle.is_active

    @property
    def phase(self) -> str:
        """One of "watching", "patched", "idle" and "off"."""
        session = self._session
        return "off" if session is None else session.phase.value

    @property
    def _session(self) -> Session | None:
        return self._handle.session if self._handle is not None and self._handle.is_active else None

    def __enter__(self) -> Checker:
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop(error)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None, "_reporter": None}

    def start(self, resume: bool = False) -> None:
        """Begin a fresh report, or with `resume` go on with the last one. Does nothing if already started."""
        if not self.active:
            self._start(resume)

    def _start(self, resume: bool, job: Job | None = None) -> None:
        self._handle = checkers.prepare(self, self.settings, self._reporter if resume else None, job)
        if self._handle is not None:
            self._reporter = self._handle.session.reporter
            self.report = self._reporter.report
            self._handle.join()

    def stop(self, error: BaseException | None = None) -> None:
        """Leave torch as it was found and write the report. Pass the exception that ended the training, if any."""
        handle = self._handle
        if handle is not None:
            try:
                handle.leave(error)
            finally:
                self._handle = handle if handle.is_active else None

    def mark_iteration(self, index: int | None = None, accumulating: bool = False) -> None:
        """Declare the start of a batch. `accumulating`: it adds to gradient that earlier batches have accumulated."""
        if session := self._session:
            session.mark_iteration(index, accumulating)

    def name_optimizer(self, optimizer: Optimizer, name: str) -> None:
        if session := self._session:
            session.name_optimizer(optimizer, name)

    def name_module(self, module: nn.Module, name: str) -> None:
        if session := self._session:
            session.reporter.names.name_module(module, name)

    def note_blind_spot(self, text: str) -> None:
        if session := self._session:
            session.reporter.note_blind_spot(text)

    def log_to(self, logger: logging.Logger) -> None:
        if session := self._session:
            session.reporter.output.log_to(logger)
