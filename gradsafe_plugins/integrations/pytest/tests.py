"""These hooks of pytest's run around each test, in the process that runs it. They pass their reports to summary.py."""

from __future__ import annotations

import functools
import importlib
import json
import sys
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Generator

import pytest

from gradsafe_plugins._python.import_watch import after_imports
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.integrations.pytest.choices import Choice, Choices
from gradsafe_plugins.job.launch import drop_our_frames
from gradsafe_plugins.report.gate import failing
from gradsafe_plugins.report.model import Finding, Report
from gradsafe_plugins.report.text import render_finding

if TYPE_CHECKING:
    from gradsafe_plugins.integrations.pytest.check import Check

ATTRIBUTE = "gradsafe"  # holds the test's findings on pytest's report of its teardown, as JSON that xdist can carry

Wrapper = Generator[None, Any, None]

_OPTED_OUT = "some tests opted out of being checked"
_OTHER_THREAD = "a test was not checked, since it first imported torch on another thread"
_NO_TORCH = "a test was not checked, since a mock or None stood in for torch in sys.modules"


def has_torch() -> bool:
    """Return whether the real torch is loaded. The tests of a package may put None or a mock in its place."""
    return isinstance(getattr(sys.modules.get("torch"), "__file__", None), str)


class Tests:
    """This plugin gives each test a checker, and turns its findings into the test's outcome."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self._choice: Choice | None = None  # this field and the next three describe the running test
        self._check: Check | None = None
        self._why_unchecked = ""
        self._is_calling = False
        self._remark = ""  # findings to append to the report of a test that failed for another reason
        self._unexcused = ""  # findings from a teardown or a shared fixture, which the test's `xfail` does not excuse
        self._shared: set[object] = set()  # findings from the class, module or session fixtures that this test set up
        self._blamed: dict[pytest.Item, dict[object, Finding]] = {}  # findings that fail a test, kept for reruns
        self._awaiting_torch = ExitStack()
        self._between_tests = Replacements()  # changes to torch that are slow to make, and harmless to keep

    def report(self) -> Report | None:
        if self._choice is not None and not self._why_unchecked:
            importlib.import_module("torch")  # which starts the checker, if it was waiting
        return self._check.report if self._check else None

    def stop(self) -> None:
        self._awaiting_torch.close()
        if self._check is not None:
            self._check.stop()

    def leave_torch(self) -> None:
        self.stop()
        self._between_tests.restore()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if has_torch() and session.items and not session.config.option.collectonly:
            from gradsafe_plugins._torch import self_test

            self_test.results()  # takes seconds, which the first test's time limit should not have to cover

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Start the checker after pytest has read the marks that skip, and before it sets fixtures up."""
        try:
            self._begin(item)
        except ValueError as error:
            raise pytest.fail.Exception(f"the marker `gradsafe` is wrong: {error}", pytrace=False) from None

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Start a checker for a skipped test too, since its teardown may end a module's or session's fixture."""
        if not (self._choice or self._why_unchecked) and (nextitem is None or nextitem.parent is not item.parent):
            with suppress(ValueError):
                self._begin(item)

    def _begin(self, item: pytest.Item) -> None:
        self.stop()
        self._choice = self._check = None
        self._shared.clear()
        self._choice = choice = self._choices.of(item)
        self._why_unchecked = "" if choice else _OPTED_OUT
        if choice is None:
            self.leave_torch()
        else:
            # Wait for the test to import torch, since it may set CUDA_VISIBLE_DEVICES first, or not use torch at all.
            start = functools.partial(self._start, item, choice, threading.get_ident())
            self._awaiting_torch.enter_context(after_imports([("torch", start)]))

    def _start(self, item: pytest.Item, choice: Choice, thread: int) -> None:
        if threading.get_ident() != thread or not has_torch():
            self._why_unchecked = _OTHER_THREAD if has_torch() else _NO_TORCH
            return
        from gradsafe_plugins._torch import saved_tensors, self_test
        from gradsafe_plugins.integrations.pytest.check import Check
        from gradsafe_plugins.session import checkers

        if self_test.capabilities().repair:
            saved_tensors.keep_getters(self._between_tests)
        if handle := checkers.prepare(self, choice.settings):
            self._check = Check(handle, item, self._choices.root)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Wrapper:
        outlives_test = fixturedef.scope != "function"
        before = self._check.running() if self._check and outlives_test else []
        found = self._check.report.counts() if self._check and outlives_test else Counter()
        yield
        if self._check and outlives_test:
            self._shared.update(self._check.report.counts() - found)
            self._check.lasting += [handle for handle in self._check.running() if handle not in before]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Wrapper:
        if self._check is not None:
            self._check.begin_call()
        self._is_calling = True
        yield
        self._is_calling = False

    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_judge(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        """Fail the test for its findings, once unittest's result is in `call` and before pytest applies xfail."""
        if call.when == "teardown":
            self.stop()
        check, choice = self._check, self._choice
        error = call.excinfo.value if call.excinfo else None
        # Skip subtests, which are reported in the middle of a test. Findings from a set-up are judged after the call.
        if check is None or choice is None or self._is_calling or (call.when == "setup" and error is None):
            return
        if call.when != "teardown":
            check.end_call(error)
        is_skip = isinstance(error, pytest.skip.Exception)
        findings = failing(check.new_findings(has_failed=error is not None and not is_skip), choice.fail_on)
        if findings:
            self._blamed.setdefault(item, {}).update({finding.identity: finding for finding in findings})
        if call.when != "teardown":  # a rerun does not set up shared fixtures again, and may miss a rare fault
            findings = list(self._blamed.get(item, {}).values())
        text = "\n\n".join(map(render_finding, findings))
        if any(call.when == "teardown" or finding.identity in self._shared for finding in findings):
            self._unexcused = text
        if findings and (error is None or is_skip):
            call.excinfo = _raised(_Failure(text, check.report))
        elif type(error) is GradSafeError:
            drop_our_frames(error)
            call.excinfo = _raised(error)
        elif findings:
            self._remark = text

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        self._remark = self._unexcused = ""
        report = (yield).get_result()
        if self._unexcused and hasattr(report, "wasxfail"):
            del report.wasxfail
            report.outcome, report.longrepr = "failed", self._unexcused
        elif report.failed and call.excinfo and isinstance(call.excinfo.value, _Failure):
            report.longrepr = str(call.excinfo.value)
        elif self._remark and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("gradsafe", self._remark)
        if call.when == "teardown":
            own = self._check.own_report() if self._check else Report(blind_spots=[self._why_unchecked])
            of_all_attempts = dict(self._blamed.get(item, {}))
            of_all_attempts.update({finding.identity: finding for finding in own.findings})
            own.findings = list(of_all_attempts.values())
            if own.has_trained or own.cut_short or self._why_unchecked:
                setattr(report, ATTRIBUTE, json.dumps(own.to_dict()))
            self._choice, self._check, self._why_unchecked = None, None, ""


class _Failure(GradSafeError):
    """A _Failure fails a test for its findings alone. It is a RuntimeError like PyTorch's, for `xfail(raises=...)`."""


def _raised(error: BaseException) -> pytest.ExceptionInfo[BaseException]:
    __tracebackhide__ = True
    try:
        raise error
    except BaseException:
        return pytest.ExceptionInfo.from_current()
