"""Tells whether a test is waiting for PyTorch's error, which a repair would take away from it."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import re
import sys
import threading
from types import FrameType
from typing import Iterator

import pytest

from gradsafe_plugins.heap import locals_of
from gradsafe_plugins.source.places import is_user_frame

_EXPECTS = re.compile(r"raises|^suppress$", re.IGNORECASE)  # pytest.raises, assertRaisesRegex, and their objects
_CATCHES = re.compile(r"'(RuntimeError|GradSafeError|Exception|BaseException)'")


class Expectations:
    """Made on the test's thread. A wrong yes costs little: the test gets the error, and fails with the finding."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._thread = threading.get_ident()

    def awaits_error(self, is_known: bool) -> bool:
        """At any depth of the calls that are running. A fault that the baseline lists needs a clearer sign."""
        frames = list(self._frames())
        if any(_expects(node, frame) for frame in frames for node in _around(frame)):
            return True
        # Only a `try` in the test's file: a library may catch the error to skip a batch, and that is no test of it.
        own = (frame for frame in frames if frame.f_code.co_filename == str(self._item.path))
        return self._is_meant_to_fail() or (not is_known and any(map(_is_in_try_block, own)))

    def _is_meant_to_fail(self) -> bool:
        """By `unittest.expectedFailure`, which makes a failure of a test that passes."""
        case = getattr(self._item, "cls", None)
        owners = (case, getattr(case, self._item.name, None))
        return any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners)

    def _frames(self) -> Iterator[FrameType]:
        """Also those of the test, which may be waiting for this thread's result."""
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
    """Of a name or its attributes, without running any code."""
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, frame)
        return (getattr if isinstance(owner, tuple) else inspect.getattr_static)(owner, node.attr, None)
    return {**frame.f_globals, **locals_of(frame)}.get(node.id) if isinstance(node, ast.Name) else None


def _would_catch(classes: ast.AST) -> bool:
    """Unless it names only other errors. A variable may hold any."""
    text = ast.dump(classes)
    return bool(_CATCHES.search(text)) or not re.search(r"(Error|Interrupt|Exit|Iteration)'", text)


def _around(frame: FrameType) -> list[ast.AST]:
    """The blocks and calls that hold the frame's line."""
    blocks = _blocks("".join(linecache.getlines(frame.f_code.co_filename)))
    return [node for node in blocks if node.lineno <= frame.f_lineno <= (node.end_lineno or 0)]


@functools.lru_cache(maxsize=32)
def _blocks(source: str) -> list[ast.With | ast.Try | ast.Call]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, (ast.With, ast.Try, ast.Call))]
    except (SyntaxError, ValueError):
        return []
