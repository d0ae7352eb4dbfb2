"""Tells whether a test is waiting for PyTorch's error, which a repair would take away from it."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from types import FrameType

from gradsafe_plugins.heap import locals_of
from gradsafe_plugins.ledger.places import user_frames

_EXPECTS = re.compile(r"raises|^suppress$", re.IGNORECASE)  # pytest.raises, assertRaisesRegex, and their objects
_CATCHES = re.compile(r"'(RuntimeError|GradSafeError|Exception|BaseException)'")


def is_in_raises_block() -> bool:
    """At any depth of the calls that are running."""
    return any(_expects(node, frame) for frame in user_frames() for node in _around(frame))


def is_in_try_block(file: str) -> bool:
    """Only of that file: a library may catch the error to skip a batch, and that is no test of it."""
    return any(
        isinstance(node, ast.Try)
        and frame.f_lineno <= (node.body[-1].end_lineno or 0)
        and any(handler.type is None or _would_catch(handler.type) for handler in node.handlers)
        for frame in user_frames()
        if frame.f_code.co_filename == file
        for node in _around(frame)
    )


def _expects(node: ast.AST, frame: FrameType) -> bool:
    if isinstance(node, ast.With):
        return any(_expects(item.context_expr, frame) for item in node.items)
    if isinstance(node, ast.Name):  # `with expectation:`, from a parameter
        return bool(_EXPECTS.search(type(locals_of(frame).get(node.id)).__name__))
    if isinstance(node, ast.Call):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return bool(_EXPECTS.search(name)) and (not node.args or _would_catch(node.args[0]))
    return False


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
