"""This module finds the expression that an instruction belongs to, so that a finding can underline the write."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import linecache
import sys
from types import CodeType, SimpleNamespace
from typing import Iterator, NamedTuple, Union

from gradsafe_plugins.source.syntax import is_stored, tree_of

_Node = Union[ast.expr, ast.stmt]


class _Action(NamedTuple):
    """An action is a call, an augmented assignment, or the target of an assignment to an item or attribute."""

    node: _Node
    shown: _Node  # the node to underline; for a whole target, that is its statement


def columns_of(code: CodeType, line: int, offset: int) -> tuple[int | None, int | None]:
    """Return the columns at which an instruction's expression starts and ends; None if unknown or below `line`."""
    lines = linecache.getlines(code.co_filename)
    source = "".join(lines)
    in_file = _actions(tree_of(code.co_filename))
    actions = [action for action in in_file if action.node.lineno <= line <= _end(action.node)[0]]
    found = _running(actions, code, line, offset, source) if actions else None
    if found is None or (isinstance(found.node, ast.Call) and line < _end(found.node.func)[0]):
        return None, None  # before Python 3.11, a chain of calls may be given the line of its receiver
    text, node = lines[line - 1], found.shown
    start = _characters(text, node.col_offset) if node.lineno == line else len(text) - len(text.lstrip())
    last_line, end = _end(node)
    return start, _characters(text, end) if last_line == line else None


if sys.version_info >= (3, 11):

    def _running(actions: list[_Action], code: CodeType, line: int, offset: int, source: str) -> _Action | None:
        first_line, last_line, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        for action in actions:
            node = action.node
            # A method's call begins at its name, if that is on a later line than the receiver.
            is_method_below = isinstance(node, ast.Call) and node.lineno < _end(node.func)[0] == first_line
            if _end(node) == (last_line, end) and (is_method_below or (node.lineno, node.col_offset) == (line, start)):
                return action
        return None

else:

    def _running(actions: list[_Action], code: CodeType, line: int, offset: int, source: str) -> _Action | None:
        kinds = {"CALL": ast.Call, "INPLACE": ast.AugAssign, "STORE_SUBSCR": ast.Subscript, "STORE_ATTR": ast.Attribute}
        name = dis.opname[code.co_code[offset]]
        wanted = tuple(kind for prefix, kind in kinds.items() if name.startswith(prefix))
        fitting = [action for action in actions if isinstance(action.node, wanted)]
        if len(fitting) < 2:  # this spares `executing` from compiling the file again
            return fitting[0] if fitting else None

        import executing

        frame = SimpleNamespace(f_code=code, f_lineno=line, f_lasti=offset, f_globals={})
        answer = executing.Source.executing(frame)
        if answer.node is None or answer.source.text != source:
            return None
        return next((action for action in fitting if _end(action.node) == _end(answer.node)), None)


def _end(node: _Node) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def _characters(text: str, byte_count: int) -> int:
    """Convert one of Python's columns, which count bytes of UTF-8, to characters."""
    return len(text.encode()[:byte_count].decode(errors="ignore"))


@functools.lru_cache(maxsize=8)
def _actions(tree: ast.AST) -> list[_Action]:
    return [action for node in ast.walk(tree) for action in _actions_of(node)]


def _actions_of(node: ast.AST) -> Iterator[_Action]:
    if isinstance(node, (ast.Call, ast.AugAssign)):
        yield _Action(node, node)
    if isinstance(node, (ast.Assign, ast.AugAssign)):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for part in ast.walk(target):
                if isinstance(part, (ast.Subscript, ast.Attribute)) and is_stored(part):
                    yield _Action(part, node if part is target else part)
