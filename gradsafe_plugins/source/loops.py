"""This module reads from the source which variables the program's loops assign, and which loops only repeat a step.

session/ uses it to count iterations, and to prefer a name that does not change from one pass to the next.
"""

from __future__ import annotations

import ast
import functools
from collections import Counter
from types import CodeType
from typing import Iterator, Sequence

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins.source.syntax import FUNCTIONS, called_name, is_stored, tree_of

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def loops_around_assignment(code: CodeType, variable: str) -> int:
    """Return how many of this code's loops enclose the deepest assignment to the variable."""
    return _depths(tree_of(code.co_filename))[code.co_name, variable]


def is_inner_repeat(lines: Sequence[tuple[str, int]]) -> bool:
    """Return whether these nested calls, innermost first, lie in a loop like `for _ in range(n_critic)`.

    Such a loop ignores its count, and stands beside another backward within one pass of an outer loop.
    """
    blocks = []  # the loops and functions around the lines, innermost first
    for file, line in lines:
        tree = tree_of(file)
        blocks += [(tree, block) for block in reversed(list(_blocks_around(tree, line)))]
    loops = [at for at, (_, block) in enumerate(blocks) if isinstance(block, _LOOPS)]
    if len(loops) < 2:
        return False
    (tree, loop), (_, parent) = blocks[loops[0] : loops[0] + 2]
    if not (isinstance(loop, ast.For) and isinstance(loop.target, ast.Name) and called_name(loop.iter) == "range"):
        return False
    names = (node for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
    if any(name.id == loop.target.id for name in names):
        return False
    functions = (node for node in ast.walk(tree) if isinstance(node, FUNCTIONS))
    backwards = {"backward", *(node.name for node in functions if "backward" in _calls_outside_loops(node))}
    return not backwards.isdisjoint(_calls_outside_loops(parent))


def _calls_outside_loops(block: ast.AST) -> set[str]:
    def parts(node: ast.AST) -> list[ast.AST]:
        return [child for child in ast.iter_child_nodes(node) if not isinstance(child, (*_LOOPS, *FUNCTIONS))]

    return set(map(called_name, walk([block], parts)))


def _blocks_around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield the loops and the function that hold the line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.stmt, ast.ExceptHandler)) and child.lineno <= line <= (child.end_lineno or 0):
            if isinstance(child, (*_LOOPS, *FUNCTIONS)):
                yield child
            yield from _blocks_around(child, line)


@functools.lru_cache(maxsize=8)
def _depths(tree: ast.AST) -> Counter[tuple[str, str]]:
    depths: Counter[tuple[str, str]] = Counter()
    pending = [(tree, "<module>", 0)]
    for node, scope, depth in pending:  # grows while it is read
        if isinstance(node, ast.Name) and is_stored(node):
            depths[scope, node.id] = max(depth, depths[scope, node.id])
        inner = (node.name, 0) if isinstance(node, FUNCTIONS) else (scope, depth)
        is_loop = isinstance(node, (*_LOOPS, ast.comprehension))
        pending += [(child, inner[0], inner[1] + is_loop) for child in ast.iter_child_nodes(node)]
    return depths
