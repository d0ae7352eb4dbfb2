"""This module merges the reports that tests.py makes for each test. Under xdist it runs only in the controller."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from gradsafe_plugins.integrations.pytest.choices import Choices
from gradsafe_plugins.integrations.pytest.tests import ATTRIBUTE
from gradsafe_plugins.job.folder import Job
from gradsafe_plugins.job.verdict import add_report
from gradsafe_plugins.report.gate import brief, failing, failure_of
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.model import Checked, Report
from gradsafe_plugins.report.parse import report_from_json
from gradsafe_plugins.report.phrases import counted, printable
from gradsafe_plugins.report.storage import is_stream, write_report
from gradsafe_plugins.report.text import render_finding, summary_line
from gradsafe_plugins.settings import Settings

_MAX_TESTS_NAMED = 3


class Summary:
    """This plugin lists the findings, writes the run's report, and fails a run in which no one test is to blame."""

    def __init__(self, choices: Choices, job: Job | None) -> None:
        self._choices = choices
        self._job = job
        self._with_findings: dict[str, Report] = {}  # by test
        self._amounts: Counter[str] = Counter()  # the fields of `Checked`, summed over all tests
        self._blind_spots: dict[str, list[str]] = {}  # each with the tests that had it
        self._failed: set[str] = set()
        self._tests = self._with_backward = 0
        self._lines: list[str] = []
        self._cut_short: str | None = None
        self._is_begun = False

    def pytest_runtest_logstart(self) -> None:
        """Replace an earlier run's report at once, so that it is not taken for this one's if pytest is killed."""
        path = self._choices.report_path
        if not (self._is_begun or self._job or path is None or is_stream(Path(path))):
            with suppress(OSError):  # the write at the end reports the error
                write_report(Report(ended=False), path)
        self._is_begun = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tests += report.when == "teardown"
        if report.failed:
            self._failed.add(report.nodeid)
        if hasattr(report, ATTRIBUTE):
            own = report_from_json(getattr(report, ATTRIBUTE).encode())
            self._amounts.update({name: amount or 0 for name, amount in vars(own.checked).items()})
            for spot in own.blind_spots:
                self._blind_spots.setdefault(spot, []).append(report.nodeid)
            self._cut_short = self._cut_short or own.cut_short
            self._with_backward += not own.checked.is_nothing
            if own.findings:
                self._with_findings[report.nodeid] = own

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._is_begun:  # so that `--collect-only` or a mistyped name replaces no report
            return
        merged = merge(self._with_findings or {"": Report()})
        report = Report(merged.report.findings, list(self._blind_spots), Checked(**self._amounts), ended=True)
        report.root, report.cut_short = self._choices.root, self._cut_short
        if session.exitstatus == pytest.ExitCode.INTERRUPTED or self._tests < session.testscollected:
            report.cut_short = "pytest did not finish all its tests"
            report.blind_spots.insert(0, report.cut_short)
        failure = self._failure(report)
        for finding, tests in zip(report.findings, merged.seen_in):
            is_shown = self._failed.issuperset(tests) and failing([finding], self._choices.fail_on)
            is_short = is_shown or (finding.known and finding.outcome != "stopped")
            text = brief(finding) + ", known" * finding.known if is_short else render_finding(finding)
            self._lines += [text, f"  found by: {_named(tests)}", ""]
        for spot, tests in self._blind_spots.items():
            self._lines += [f"blind spot: {printable(spot)}", f"  in: {_named(tests)}", ""]
        self._lines.append(f"{counted(self._tests, 'test')}, {self._with_backward:,} with a backward")
        self._lines.append(summary_line(report))
        failures = list(filter(None, [failure, self._store(report)]))
        self._lines += failures
        if failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("gradsafe")
            terminalreporter.write_line("\n".join(self._lines))

    def _failure(self, report: Report) -> str:
        """Say why the run fails: it was cut short, checked nothing, or one baseline entry excused two lines."""
        choices, excused = self._choices, [finding for finding in report.findings if finding.known]
        if choices.baseline is not None:
            choices.baseline.recount(report)
        copies = [finding for finding in excused if not finding.known]
        if not (copies or choices.needs_backward or report.cut_short):
            return ""
        return failure_of(replace(report, findings=copies), choices.fail_on)

    def _store(self, report: Report) -> str:
        """Write the report, and return what went wrong, if anything."""
        path = self._choices.report_path
        try:
            if self._job is not None and self._job.awaits_verdict:
                add_report(self._job.nested(Settings(report_path=path)), report)
            elif path is not None:
                write_report(report, path)
        except OSError as error:
            return f"gradsafe: could not write the report: {error}"
        return ""


def _named(tests: list[str]) -> str:
    more = len(tests) - _MAX_TESTS_NAMED
    return printable(", ".join(sorted(tests)[:_MAX_TESTS_NAMED])) + (f" and {more:,} more" if more > 0 else "")
