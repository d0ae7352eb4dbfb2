"""`Check` is the checker of one test, from the set-up of its fixtures to their teardown.

`Expectations` reads the test's source, to see whether it wants PyTorch's error in place of a repair.
This module imports torch, so tests.py imports it only once the test has.
"""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import logging
import re
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import Iterator

import pytest

from gradsafe_plugins._python.heap import locals_of
from gradsafe_plugins.errors import GradSafeError, bug_count
from gradsafe_plugins.report.model import Checked, Finding, Report
from gradsafe_plugins.session import checkers
from gradsafe_plugins.session.checkers import CheckerHandle
from gradsafe_plugins.source.places import is_user_frame

# This logger has no parent, so that `caplog` and `capsys` capture nothing from gradsafe.
_SILENT = logging.Logger("gradsafe")
_SILENT.addHandler(logging.NullHandler())
_EXPECTS = re.compile(r"raises|^suppress$", re.IGNORECASE)  # pytest.raises, assertRaisesRegex, and their objects
_CATCHES = re.compile(r"'(RuntimeError|GradSafeError|Exception|BaseException)'")


class Check:
    """A Check checks one test. It may share the report of a longer-lived checker, so only what is new counts."""

    def __init__(self, handle: CheckerHandle, item: pytest.Item, root: str | None) -> None:
        self._handle, self._session, self._expectations = handle, handle.session, Expectations(item)
        self._reporter = reporter = handle.session.reporter
        self.report = reporter.report
        self.lasting = checkers.running()  # checkers that outlive the test, which `stop` leaves running
        self._is_alone = not self.lasting
        self._before = replace(self.report.checked)
        self._bugs_before = bug_count()  # gradsafe's internal errors are counted, since a test may catch them
        self._spots_before = set(self.report.blind_spots)
        self._counts = self.report.counts()  # each finding's count at the last call of `new_findings`
        self._expected: Counter[object] = Counter()  # how often the test expected each finding's error
        self._own: set[object] = set()  # the identities of this test's findings
        handle.join()
        reporter.program_awaits_error = self._awaits_error
        if self._is_alone:
            self.report.root = root
            reporter.output.log_to(_SILENT)

    running = staticmethod(checkers.running)

    def begin_call(self) -> None:
        """Give the test its own `check_iters` iterations of full checking, if a fixture has trained."""
        if self.report.checked.total_iterations != self._before.total_iterations and self._handle.is_active:
            self._session.restart()

    def end_call(self, error: BaseException | None) -> None:
        """Run the end-of-run rules now, so that their findings fail the test and not its teardown."""
        if self._handle.is_active and (self._is_alone or error is not None):
            with suppress(GradSafeError):  # its findings are in the report
                self._session.conclude(error)

    def new_findings(self, has_failed: bool) -> list[Finding]:
        """Return the findings since the last call. Omit those whose error the test expected, unless it `has_failed`."""
        self._reporter.tell_pending()
        expected, self._expected = self._expected, Counter()
        if not has_failed:
            self._counts += expected
        found = [it for it in self.report.findings if it.count > self._counts[it.identity]]
        self._counts = self.report.counts()
        self._own.update(finding.identity for finding in found)
        return found

    def stop(self) -> None:
        """Stop this checker and any that the test left running, which would otherwise check every later test."""
        self._reporter.program_awaits_error = None
        for handle in reversed(checkers.running()):
            if handle not in self.lasting:
                if handle is self._handle and self._is_alone:
                    self._reporter.output.log_to(_SILENT)  # stopping an inner checker has reset the logger
                with suppress(GradSafeError):
                    handle.leave(None)

    def own_report(self) -> Report:
        """Return the part of the session's report that is this test's."""
        amounts = zip(vars(self.report.checked).values(), vars(self._before).values())
        return Report(
            [finding for finding in self.report.findings if finding.identity in self._own],
            [spot for spot in self.report.blind_spots if spot not in self._spots_before],
            Checked(*(max((now or 0) - (before or 0), 0) for now, before in amounts)),
            cut_short=self.report.cut_short if bug_count() > self._bugs_before else None,
        )

    def _awaits_error(self, finding: Finding) -> bool:
        is_awaited = self._expectations.awaits_error(finding.known)
        self._expected[finding.identity] += is_awaited
        return is_awaited


class Expectations:
    """This class tells whether a test expects PyTorch's error, as with `pytest.raises`. A repair would hide it.

    Create it on the test's thread. A wrong "yes" costs little: the test gets the error, and fails with the finding.
    """

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._thread = threading.get_ident()

    def awaits_error(self, is_known: bool) -> bool:
        """Return whether a running frame expects the error. If the baseline lists the fault, a `try` does not count."""
        frames = list(self._frames())
        if any(_expects(node, frame) for frame in frames for node in _around(frame)):
            return True
        # Only a `try` in the test's file counts, since a library may catch the error just to skip a batch.
        own = (frame for frame in frames if frame.f_code.co_filename == str(self._item.path))
        return self._is_meant_to_fail() or (not is_known and any(map(_is_in_try_block, own)))

    def _is_meant_to_fail(self) -> bool:
        """Return whether the test has `unittest.expectedFailure`, under which a passing test fails."""
        case = getattr(self._item, "cls", None)
        owners = (case, getattr(case, self._item.name, None))
        return any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners)

    def _frames(self) -> Iterator[FrameType]:
        """Yield the user's frames on this thread and on the test's, which may be waiting for this one's result."""
        running = sys._current_frames()
        for thread in {self._thread, threading.get_ident()}:
            frame = running.get(thread)
            while frame is not None:
                if is_user_frame(frame):
                    yield frame
                frame = frame.f_back


def _is_in_try_block(frame: FrameType) -> bool:
    return any(
        isinstance(node, ast.Try)
        and frame.f_lineno <= (node.body[-1].end_lineno or 0)
        and any(handler.type is None or _would_catch(handler.type) for handler in node.handlers)
        for node in _around(frame)
    )


def _expects(node: ast.AST, frame: FrameType) -> bool:
    """Return whether the node is, or enters, something like `pytest.raises` that would catch PyTorch's error."""
    if isinstance(node, ast.With):
        calls = (it for it in ast.walk(node) if isinstance(it, ast.Call) and it.lineno <= frame.f_lineno)
        entered = [argument for call in calls if _name_of(call) == "enter_context" for argument in call.args]
        return any(_expects(it, frame) for it in (*(item.context_expr for item in node.items), *entered))
    if isinstance(node, ast.IfExp):  # `raises(...) if is_faulty else nullcontext()`
        return _expects(node.body, frame) or _expects(node.orelse, frame)
    if isinstance(node, ast.Call):
        return bool(_EXPECTS.search(_name_of(node))) and (not node.args or _would_catch(node.args[0]))
    return bool(_EXPECTS.search(type(_value_of(node, frame)).__name__))  # `with expectation:`, from a parameter


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _value_of(node: ast.AST, frame: FrameType) -> object:
    """Return the value of a name or of its attributes, without running any code."""
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, frame)
        return (getattr if isinstance(owner, tuple) else inspect.getattr_static)(owner, node.attr, None)
    return {**frame.f_globals, **locals_of(frame)}.get(node.id) if isinstance(node, ast.Name) else None


def _would_catch(classes: ast.AST) -> bool:
    """Return whether these exception classes may catch a RuntimeError. A variable is assumed to."""
    text = ast.dump(classes)
    return bool(_CATCHES.search(text)) or not re.search(r"(Error|Interrupt|Exit|Iteration)'", text)


def _around(frame: FrameType) -> list[ast.AST]:
    """Return the blocks and calls that hold the frame's line."""
    blocks = _blocks("".join(linecache.getlines(frame.f_code.co_filename)))
    return [node for node in blocks if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]


@functools.lru_cache(maxsize=32)
def _blocks(source: str) -> list[ast.With | ast.Try | ast.Call]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.With, ast.Try, ast.Call))]
    except (SyntaxError, ValueError):
        return []
