"""This module defines `Checker`, the public face of session/, which every adapter and the command line use."""

from __future__ import annotations

import logging
import os
from types import TracebackType
from typing import Any, Sequence, cast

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
    """Return the outermost checker that is running, or None."""
    running = checkers.running()
    return cast(Checker, running[0].owner()) if running else None


def checker_for_job(job: Job) -> tuple[Checker, Reporter | None]:
    """Start this process's checker in a `gradsafe run` or `exec`. It has no reporter if checkers are refused."""
    checker = Checker()
    checker.settings = job.settings
    checker._start(resume=False, job=job)
    return checker, checker._reporter


class Checker:
    """A checker finds in-place and ordering faults in the training that runs inside it, and repairs overwrites.

    A checker that is started inside another joins it, so the run is checked once and both show the same report.

    Args:
        check_iters: How many of the first iterations get every check, or "all". Later ones get lighter checks.
        on_violation: What to do about an error. "patch" repairs it and goes on, "raise" stops with `GradSafeError`,
            "anomaly" stops once PyTorch's anomaly mode has its forward traceback, and "warn" only reports it.
        strict: True makes warnings count as errors, and stop the run.
        ignore: The findings to leave out, each as "rule", "rule:path" or "rule:path:line". They are not repaired.
        report_path: A JSON file that is kept current with the report.
        max_copy_mb: The most memory, in MiB, that the copies of overwritten tensors may take at one time.
        always_on: False ends the checks after `check_iters` iterations, unless something has been repaired.
        baseline: An earlier report, whose findings are still repaired but neither stop nor fail the run.

    Attributes:
        settings: The arguments, as `Settings`.
        report: The `Report` of the current run, or of the last one.

    Example:
        >>> weight = torch.ones(3, requires_grad=True)
        >>> with Checker() as checker:
        ...     y = weight.exp()
        ...     y += 1  # overwrites the result that exp() saved
        ...     y.sum().backward()
        >>> checker.report
        <Report: 1 iteration; 1 error (1 repaired)>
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
        """Return whether the checker has been started, and not yet stopped."""
        return self._handle is not None and self._handle.is_active

    @property
    def phase(self) -> str:
        """Return "watching" while every check runs, and "off" if the checker is not active.

        During the lighter checks this is "patched" if something has been repaired, and otherwise "idle".
        """
        session = self._session
        return "off" if session is None else session.phase.value

    @property
    def _session(self) -> Session | None:
        return self._handle.session if self._handle and self._handle.is_active else None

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
        """Begin a fresh report, or with `resume` go on with the last one. An active checker is left as it is."""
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
        """Declare the start of a batch, before its forward pass. Without this, iterations are inferred.

        Args:
            index: The number that findings give the batch. By default it is the next one.
            accumulating: True if the batch adds to the gradient that earlier batches have accumulated.
        """
        if session := self._session:
            session.mark_iteration(index, accumulating)

    def name_optimizer(self, optimizer: Optimizer, name: str) -> None:
        """Make findings call the optimizer by this name, and not by that of a variable."""
        if session := self._session:
            session.name_optimizer(optimizer, name)

    def name_module(self, module: nn.Module, name: str) -> None:
        """Make findings call the module by this name, and not by that of a variable."""
        if session := self._session:
            session.reporter.names.name_module(module, name)

    def note_blind_spot(self, text: str) -> None:
        """Add to the report a sentence on something that could not be checked, so that the run is not called clean."""
        if session := self._session:
            session.reporter.note_blind_spot(text)

    def log_to(self, logger: logging.Logger) -> None:
        """Send findings and summaries to this logger, in place of the logger "gradsafe"."""
        if session := self._session:
            session.reporter.output.log_to(logger)
