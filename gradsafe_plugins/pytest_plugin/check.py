"""The checker of one test, from the set-up of its fixtures to their teardown. This module imports torch."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.pytest_plugin.expectations import Expectations
from gradsafe_plugins.report.model import Checked, Finding, Report
from gradsafe_plugins.session import members
from gradsafe_plugins.session.members import Member
from gradsafe_plugins.settings import Settings

# Outside the tree of loggers, so that `caplog` and `capsys` get nothing that they would not get without gradsafe.
_SILENT = logging.Logger("gradsafe")
_SILENT.addHandler(logging.NullHandler())


class Check:
    """A checker that outlives tests shares its session with theirs, so only what is new counts as this test's."""

    def __init__(self, member: Member, item: pytest.Item, root: str | None) -> None:
        self._member, self._session, self._expectations = member, member.session, Expectations(item)
        self._reporter = reporter = member.session.reporter
        self.report = reporter.report
        self.lasting = members.running()  # the checkers that are not the test's to end
        self._is_alone = not self.lasting
        self._before = replace(self.report.checked)
        self._spots_before = set(self.report.blind_spots)
        self._counts = self.report.counts()  # those already handed out
        self._expected: Counter[object] = Counter()
        self._own: set[object] = set()
        member.join()
        reporter.program_awaits_error = self._awaits_error
        if self._is_alone:
            self.report.root = root
            reporter.output.log_to(_SILENT)

    @classmethod
    def start(cls, owner: object, settings: Settings, item: pytest.Item, root: str | None) -> Check | None:
        """None where checkers are refused."""
        member = members.prepare(owner, settings)
        return cls(member, item, root) if member else None

    running = staticmethod(members.running)

    def begin_call(self) -> None:
        """A fixture that trains must not use up the test's window."""
        if self.report.checked.total_iterations != self._before.total_iterations and self._member.is_active:
            self._session.restart()

    def end_call(self, error: BaseException | None) -> None:
        """Ask the rules that wait for a run's end now, so that the test fails and not its teardown."""
        if self._member.is_active and (self._is_alone or error is not None):
            with suppress(GradSafeError):  # its findings are in the report
                self._session.conclude(error)

    def news(self, has_failed: bool) -> list[Finding]:
        """The findings since the last call, but for the errors that the test expected, unless it `has_failed`."""
        self._reporter.tell_pending()
        expected, self._expected = self._expected, Counter()
        if not has_failed:
            self._counts += expected
        found = [it for it in self.report.findings if it.count > self._counts[it.identity]]
        self._counts = self.report.counts()
        self._own.update(finding.identity for finding in found)
        return found

    def stop(self) -> None:
        """Also the checkers that the test left running, or they would hold on to every later test."""
        self._reporter.program_awaits_error = None
        for member in reversed(members.running()):
            if member not in self.lasting:
                if member is self._member and self._is_alone:
                    self._reporter.output.log_to(_SILENT)  # an inner checker's end has undone it
                with suppress(GradSafeError):
                    member.leave(None)

    def own_report(self) -> Report:
        """Return the part of the session's that is this test's."""
        amounts = zip(vars(self.report.checked).values(), vars(self._before).values())
        return Report(
            [finding for finding in self.report.findings if finding.identity in self._own],
            [spot for spot in self.report.blind_spots if spot not in self._spots_before],
            Checked(*(max((now or 0) - (before or 0), 0) for now, before in amounts)),
        )

    def _awaits_error(self, finding: Finding) -> bool:
        is_awaited = self._expectations.awaits_error(finding.known)
        self._expected[finding.identity] += is_awaited
        return is_awaited
