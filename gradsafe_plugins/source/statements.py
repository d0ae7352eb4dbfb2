"""This module splits the program's files into statements, and answers small questions about them for the rules.

It finds where a variable was assigned, and where a result goes on to lose its graph. Unlike scopes.py it has no live
values and does not know which branches ran, so its answers go into findings only as pointers.
"""

from __future__ import annotations

import ast
import functools
import itertools
import re
from types import CodeType
from typing import Iterator, Sequence, Tuple

from gradsafe_plugins.source.places import Place
from gradsafe_plugins.source.syntax import FUNCTIONS, arguments_in, dotted, is_stored, last_name, tree_of

Block = Tuple[ast.AST, str]  # a compound statement and one of its fields, such as "orelse"

_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Module)
_CUTTING_ATTRIBUTES = frozenset(
    "detach detach_ data item numpy tolist argmax argmin argsort long int bool sample multinomial".split()  # noqa: SIM905
)
_CUTTING_CALLS = frozenset("tensor Tensor FloatTensor Variable Parameter argmax argmin multinomial".split())  # noqa: SIM905


class Statement:
    """This is one simple statement, or the head of a compound one, with the blocks around it."""

    def __init__(self, node: ast.stmt, above: tuple[Block, ...]) -> None:
        self.node = node
        self.function = next((item for item, _ in above[::-1] if isinstance(item, FUNCTIONS)), None)
        self.owner = next((item for item, _ in above[::-1] if isinstance(item, ast.ClassDef)), None)
        # The blocks of its function that it lies in, the outermost first.
        self.blocks = list(itertools.takewhile(lambda block: not isinstance(block[0], _SCOPES), above[::-1]))[::-1]
        self.branch = [block for block in above if isinstance(block[0], (ast.If, ast.ExceptHandler))]
        self.decorators: list[ast.expr] = getattr(self.function, "decorator_list", [])
        scope = self.function or self.owner
        # This is the `co_firstlineno` of its function or class, or 0 at the top level.
        self.first_line = min(part.lineno for part in (scope, *self.decorators)) if scope else 0
        self.neighbours: list[Statement] = []  # all the statements of its file
        self.parts = list(_parts(node))
        self.last_line = max(getattr(part, "end_lineno", None) or 0 for part in self.parts)

    def lies_in(self, node: ast.AST) -> bool:
        return any(node is block for block, _ in self.blocks)

    @functools.cached_property
    def assigned(self) -> list[str]:
        is_update = isinstance(self.node, ast.AugAssign)  # `x += y` does not bind `x` to another tensor
        return [] if is_update else list(filter(None, map(dotted, filter(is_stored, self.parts))))

    @property
    def hands_on_a_loss(self) -> bool:
        return isinstance(self.node, ast.Return) or self.mentions("backward")

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """Return the variables that the statement mentions, with those of the loops around it."""
        loops = (part for node, _ in self.blocks if isinstance(node, ast.For) for part in ast.walk(node.iter))
        return frozenset(part.id for part in (*self.parts, *loops) if isinstance(part, ast.Name))

    @property
    def loaded(self) -> list[str]:
        return [dotted(part) for part in self.parts if isinstance(getattr(part, "ctx", None), ast.Load)]

    @property
    def names(self) -> list[str]:
        """Return the statement's variables and chains of attributes in the order of the text, the longer first."""
        ordered = sorted((part for part in self.parts if dotted(part)), key=_position)
        return list(dict.fromkeys(map(dotted, ordered)))

    @property
    def suspects(self) -> list[str]:
        """Return the names by how likely each is the tensor at fault: first those written, last those only added."""
        written: list[ast.expr] = [self.node.target] if isinstance(self.node, ast.AugAssign) else []
        added: list[ast.expr] = []
        for part in self.parts:
            is_item_write = isinstance(part, ast.Subscript) and is_stored(part)
            if isinstance(part, (ast.Subscript, ast.Attribute)) and (is_item_write or last_name(part).endswith("_")):
                written.append(part.value)
            elif isinstance(part, ast.BinOp) and isinstance(part.op, (ast.Add, ast.Sub)):
                added += part.left, part.right
        first, last = {dotted(inner) for part in written for inner in ast.walk(part)}, set(map(dotted, added))
        if any(isinstance(part, ast.Attribute) and not dotted(part) for part in written):
            return []  # as in `layers[0].weight *= mask`: the target has no name, so do not blame another
        return sorted(self.names, key=lambda name: (name not in first, name in last))

    def is_call_of(self, word: str) -> bool:
        """Return whether the statement only calls a function with that word in its name, and drops the result."""
        call = self.node.value if isinstance(self.node, ast.Expr) else None
        return isinstance(call, ast.Call) and word in dotted(call.func)

    def arguments_of(self, word: str) -> list[str]:
        """Return the names that the statement passes to functions with that word in their name."""
        calls = [part for part in self.parts if isinstance(part, ast.Call) and word in dotted(part.func)]
        return [name for call in calls for name in map(dotted, arguments_in(call)) if name]

    def mentions(self, pattern: str) -> bool:
        return any(re.search(pattern, last_name(part)) for part in self.parts)


def statement_at(file: str, line: int) -> Statement | None:
    return next((item for item in _statements(file)[::-1] if item.node.lineno <= line <= item.last_line), None)


def statements_in(code: CodeType) -> list[Statement]:
    """Return the statements of one function, or of a file's top level."""
    first_line = {"<module>": 0, "<lambda>": -1}.get(code.co_name, code.co_firstlineno)
    return [item for item in _statements(code.co_filename) if item.first_line == first_line]


def assignment(code: CodeType, at: Statement, name: str, telling: str) -> Place | None:
    """Return the last assignment to `name` before `at`. One that may not have run must match the pattern `telling`."""
    found = [item for item in _statements(code.co_filename) if name in item.assigned and item is not at]
    here = [item for item in found if item.function is at.function and item.node.lineno < at.node.lineno]
    sure = [item for item in here if at.branch[: len(item.branch)] == item.branch or item.mentions(telling)]
    if name.startswith("self."):
        others = [item for item in found if item.owner is at.owner]
    else:
        others = [item for item in found if item.function is None and name not in code.co_varnames]
    later = [item for item in others if getattr(item.function, "name", "") != "__init__"]
    chosen = sure or here or next((group for group in (later, others) if len(group) == 1), [])
    return _place(code, chosen[-1]) if chosen else None


def cut_after(place: Place) -> Place | None:
    """Return the first statement that takes a line's result out of the graph, in its function or in a caller."""
    for code, line in place[0]:
        start = statement_at(code.co_filename, line)
        uses = [] if start is None else list(_uses_of(start))
        if any(_is_forgotten_loss(item) for item, derived in uses if not _cuts(item, derived)):
            break
        for item, derived in uses:
            # A value that is only logged does not count, since it is not on its way to the loss.
            if _cuts(item, derived) and any(later.hands_on_a_loss for later, _ in _uses_of(item)):
                return _place(code, item)
        if not any(isinstance(item.node, ast.Return) for item, _ in uses):
            break
    return None


def _is_forgotten_loss(item: Statement) -> bool:
    """Return whether a statement computes a loss that nothing uses, which explains more than a metric beside it."""
    is_loss = any(name.isidentifier() and "loss" in name.lower() for name in item.assigned)
    return is_loss and not any(later.hands_on_a_loss for later, _ in _uses_of(item))


def _uses_of(start: Statement) -> Iterator[tuple[Statement, set[str] | None]]:
    """Yield a statement and the later ones that its result reaches, each with the names that then hold that result."""
    following = [item for item in start.neighbours if item.function is start.function]
    derived: set[str] = set()
    for item in following[following.index(start) :]:
        if item is start or not derived.isdisjoint(item.loaded):
            yield item, None if item is start else set(derived)
            target = item.node.target if isinstance(item.node, ast.AugAssign) else None
            kept_in = [dotted(target)] if target else [name.rpartition(".")[0] for name in item.names[:1]]  # `append`
            derived.update(name for name in item.assigned or kept_in if name not in ("", "self"))
        else:
            derived -= set(item.assigned)


def may_cut(code: CodeType) -> bool:
    """Return whether the code names any operation that cuts a graph, without parsing its file."""
    return not {"float", *_CUTTING_ATTRIBUTES, *_CUTTING_CALLS}.isdisjoint(code.co_names)


def cut_of(code: CodeType, name: str) -> Place | None:
    """Return the first statement of this function that uses `name`, if every use takes it out of the graph."""
    body = [item for item in statements_in(code) if name in item.names]
    return _place(code, body[0]) if body and all(_cuts(item, {name}) for item in body) else None


def _cuts(item: Statement, derived: set[str] | None) -> bool:
    """Return whether a statement cuts the graph of one of these names or, without names, of any call's result."""
    for part in item.parts:
        inputs: Sequence[ast.AST] = ()
        if isinstance(part, ast.Attribute) and part.attr in _CUTTING_ATTRIBUTES:
            inputs = [part.value]
        elif isinstance(part, ast.Call):
            called = dotted(part.func)
            inputs = part.args if called == "float" or called.rpartition(".")[2] in _CUTTING_CALLS else ()
        for inner in (inner for value in inputs for inner in ast.walk(value)):
            if isinstance(inner, ast.Call) if derived is None else dotted(inner) in derived:
                return True
    return False


def _place(code: CodeType, item: Statement) -> Place:
    return [(code.replace(co_name=getattr(item.function, "name", "<module>")), item.node.lineno)], None


def _position(node: ast.AST) -> tuple[int, int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0), -len(dotted(node))


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a statement's expressions, without those of the statements inside it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
            yield child
            yield from _parts(child)


def _statements(file: str) -> list[Statement]:
    return _statements_of(tree_of(file))


@functools.lru_cache(maxsize=32)
def _statements_of(tree: ast.AST) -> list[Statement]:
    statements = list(_flatten(tree, ()))
    for statement in statements:
        statement.neighbours = statements
    return statements


def _flatten(node: ast.AST, above: tuple[Block, ...]) -> Iterator[Statement]:
    if isinstance(node, ast.stmt) and any(_parts(node)):
        yield Statement(node, above)
    for field, block in ast.iter_fields(node):
        for child in block if isinstance(block, list) else ():
            if isinstance(child, ast.AST) and not isinstance(child, ast.expr):
                yield from _flatten(child, (*above, (node, field)))
