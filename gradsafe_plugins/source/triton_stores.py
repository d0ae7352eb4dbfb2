"""This module reads from a Triton kernel's source which arguments it stores to, so that saved/ copies only those."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from typing import Any, Callable, Iterator, NamedTuple

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins.source.syntax import called_name

_METADATA = ("dtype", "type", "shape")


class Store(NamedTuple):
    """The kernel may write through this argument, if each argument in `flags` has the truth value beside it."""

    argument: str
    flags: frozenset[tuple[str, bool]]


@functools.lru_cache(maxsize=1024)
def stores_of(kernel: Callable[..., Any]) -> frozenset[Store]:
    """Return a kernel's stores. A pointer that it loads from a table is not followed, and is left to the checksums."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kernel)))
    except (OSError, SyntaxError):
        return frozenset()
    arguments = list(inspect.signature(kernel).parameters)
    sources: dict[str, set[str]] = {}  # for each variable, the variables that it is computed from
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts))
                for variables, value in pairs:
                    for name in _names_in(variables):
                        sources.setdefault(name, set()).update(_names_in(value))
    stores: set[Store] = set()
    for pointer, flags in _pointers(tree, frozenset(), kernel):
        names = walk(_names_in(pointer), lambda name: sources.get(name, ()))
        known = frozenset(flag for flag in flags if flag[0] in arguments and flag[0] not in sources)
        stores.update(Store(name, known) for name in names if name in arguments)
    return frozenset(stores)


def _names_in(node: ast.AST) -> Iterator[str]:
    """Yield the variables that an address in this expression can come from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (called_name(node) == "load" or (isinstance(node, ast.Attribute) and node.attr in _METADATA)):
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)


def _pointers(
    node: ast.AST, flags: frozenset[tuple[str, bool]], kernel: Callable[..., Any]
) -> Iterator[tuple[ast.AST, frozenset[tuple[str, bool]]]]:
    """Yield each expression that the kernel stores through, with the `if` conditions around it."""
    if isinstance(node, ast.If):
        is_negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
        flag = getattr(getattr(node.test, "operand", None) if is_negated else node.test, "id", "")
        for branch, truth in ((node.body, not is_negated), (node.orelse, is_negated)):
            for statement in branch:
                yield from _pointers(statement, flags | {(flag, truth)}, kernel)
        return
    if isinstance(node, ast.Call):
        name, given = called_name(node), {keyword.arg: keyword.value for keyword in node.keywords}
        helper = getattr(kernel.__globals__.get(name), "fn", None)
        if name == "store" or name.startswith("atomic_"):  # in `descriptor.store(...)`, the receiver is the target
            yield from ((item, flags) for item in (node.func, *node.args[:1], given.get("pointer")) if item)
        elif inspect.isfunction(helper) and helper is not kernel:
            given.update(zip(inspect.signature(helper).parameters, node.args))
            yield from ((given[it.argument], flags) for it in stores_of(helper) if it.argument in given)
    for child in ast.iter_child_nodes(node):
        yield from _pointers(child, flags, kernel)
