"""This module runs one cell under a checker. It imports torch, so extension.py imports it only when a cell starts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.integrations.adapter import checker_from
from gradsafe_plugins.job.config import check_report_path
from gradsafe_plugins.report.gate import NEVER, failure_of
from gradsafe_plugins.report.html import render_fragment
from gradsafe_plugins.report.model import Finding, Report
from gradsafe_plugins.report.text import render_finding
from gradsafe_plugins.session import checkers


class CheckedCell:
    """A CheckedCell is the checker of one `%%gradsafe` cell. A bad setting raises ValueError."""

    def __init__(self, shell: Any, options: dict[str, Any]) -> None:
        self.result = shell.displayhook.exec_result  # IPython's record of the running cell, if it has one
        self._shell = shell
        if options.get("report_path"):
            check_report_path(options["report_path"])
        self._checker = checker_from(dict(options))
        self._checker.settings.check_spares_baseline(options.get("report_path"), "--no-baseline")
        self._fail_on = options.get("fail_on", NEVER)
        self._is_outermost = False
        self._earlier: dict[object, int] = {}  # each finding's count when this cell began

    def start(self) -> None:
        self._checker.start()
        self._shell.user_ns["gradsafe_report"] = self._checker.report
        self._earlier = self._checker.report.counts()
        session = checkers.lone_session()
        self._is_outermost = session is not None
        if session is not None and hasattr(self._shell, "kernel"):  # a terminal shows no HTML
            session.reporter.output.show_finding = self._show

    def is_ended_by(self, result: Any) -> bool:
        """Return whether this is the cell's own result, and not that of a cell which this one has run."""
        return result is None or self.result is None or result.info.raw_cell == self.result.info.raw_cell

    def finish(self, result: Any) -> None:
        """Stop the checker, and make the cell fail if the checker or `--fail-on` says so."""
        error = None if result is None else result.error_before_exec or result.error_in_exec
        try:
            if error is not None and self._is_outermost:
                checkers.leave_all(error)  # the error kept the cell from stopping its own checkers
            self._checker.stop(error)
            if failure := failure_of(self._own_report(), self._fail_on):
                raise GradSafeError(failure, self._checker.report)
        except GradSafeError as stop:
            if error is None:
                self._fail(result, stop)

    def _own_report(self) -> Report:
        """Return this cell's findings as an ended report, even if an earlier cell's checker is still running."""
        report = self._checker.report
        findings = [it for it in report.findings if it.count > self._earlier.get(it.identity, 0)]
        return replace(report, findings=findings, ended=True)

    def _fail(self, result: Any, error: GradSafeError) -> None:
        """Mark the cell as failed. Its code has ended, so there is nowhere left to raise the error."""
        self._shell.showtraceback((type(error), error, error.__traceback__), exception_only=True)
        self._shell.last_execution_succeeded = False
        if result is not None:
            result.error_in_exec = error

    def _show(self, finding: Finding) -> None:
        self._shell.display_pub.publish({"text/plain": render_finding(finding), "text/html": render_fragment(finding)})
