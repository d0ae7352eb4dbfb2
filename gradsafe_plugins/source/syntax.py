"""This module parses each of the program's files once, and has helpers for the modules that read the trees."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from typing import Any

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)
_ESCAPE = re.compile(r"\\[ -z|~]")  # a brace may open a field of an f-string


def tree_of(file: str) -> ast.AST:
    """Return the file's syntax tree, which is empty if the file can no longer be parsed."""
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> ast.AST:
    try:
        # Blank out escapes, so that Python does not warn again about invalid ones. No column moves.
        return ast.parse(_ESCAPE.sub("__", source))
    except (SyntaxError, ValueError, RecursionError):  # the file has changed since it was loaded
        return ast.parse("")


def last_name(node: ast.AST) -> str:
    """Return `c` for `a.b.c` and for `f().c()`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def called_name(node: ast.AST) -> str:
    """Return the last name of the function that this node calls, or "" if the node is no call."""
    return last_name(node) if isinstance(node, ast.Call) else ""


def dotted(node: ast.AST) -> str:
    """Return the text of a variable or a chain of attributes, such as "self.cache", or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (before := dotted(node.value)) and f"{before}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def arguments_in(node: ast.AST) -> list[ast.expr]:
    """Return the positional and keyword arguments of a call, or nothing for any other node."""
    return [*node.args, *(keyword.value for keyword in node.keywords)] if isinstance(node, ast.Call) else []


def is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store)


def subscript_of(node: ast.Subscript) -> Any:
    """Return the index expression, which Python 3.8 wraps in an `Index` node."""
    return node.slice.value if type(node.slice).__name__ == "Index" else node.slice  # type: ignore[attr-defined]
