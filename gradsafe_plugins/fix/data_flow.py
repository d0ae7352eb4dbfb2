"""This module works out which statements of a block compute which of its variables, as far as the source shows.

loop_edits.py uses it to move a forward, and detach_edits.py to find an output that two losses share. Unlike
source/scopes.py, it has no running frames to ask, and its results are LibCST nodes that an edit can move.
"""

from __future__ import annotations

import os
from typing import Any, Collection, Iterable, Iterator, NamedTuple, Sequence

import libcst as cst

from gradsafe_plugins.fix import inplace_edits, syntax
from gradsafe_plugins.fix.syntax import Source
from gradsafe_plugins.fix.trial import Stack

_COLLECTS = ("append", "extend", "insert", "update")  # these methods change their list or dict


class Part(NamedTuple):
    """A Part is a statement, a statement inside a `with` block, or one value of `a, b = f(), g()`."""

    node: cst.CSTNode
    position: int  # the index of its statement in the block
    reads: frozenset[str]
    writes: frozenset[str]


def parts_of(source: Source, body: Sequence[cst.BaseStatement]) -> list[Part]:
    parts: list[Part] = []
    for position, statement in enumerate(body):
        for node, target in _pieces(statement):
            reads, writes = _uses(source, node)
            if target:
                writes = {source.text(it) for it in syntax.walk(target) if syntax.is_variable(it)}
            elif isinstance(node, cst.BaseCompoundStatement):  # an `if` or a loop may keep a variable's old value
                reads |= writes & {name for part in parts for name in part.writes}
            # `losses["g"]` counts as a variable of its own, and code that reads `losses` as a whole reads it too.
            wholes = reads & {source.text(it) for it in syntax.variables_in(node) if not _has_key(source, it)}
            reads |= {name for part in parts for name in part.writes if name.rpartition("[")[0] in wholes}
            parts.append(Part(node, position, frozenset(reads), frozenset(writes)))
    return parts


def definitions(parts: Sequence[Part]) -> Iterator[tuple[Part, str, Part | None]]:
    """Yield each part with each variable that it reads, and the part that has last assigned that variable."""
    last: dict[str, Part] = {}
    for part in parts:
        yield from ((part, name, last.get(name)) for name in sorted(part.reads))
        last.update(dict.fromkeys(part.writes, part))


def needed_by(parts: Sequence[Part], results: Iterable[Part]) -> set[Part]:
    """Return the results, and the parts that they are computed from."""
    found = set(results)
    for reader, _, writer in reversed(list(definitions(parts))):
        if writer and reader in found:
            found.add(writer)
    return found


def computed_from(parts: Sequence[Part], origins: Iterable[Part]) -> set[Part]:
    """Return the origins, and the parts that are computed from them."""
    found = set(origins)
    found.update(reader for reader, _, writer in definitions(parts) if writer in found)
    return found


def running(source: Source, parts: Sequence[Part], stacks: Iterable[Stack]) -> set[Part]:
    """Return the parts that were executing in any of these call stacks."""
    lines = {line for stack in stacks for file, line in stack if os.path.realpath(file) == source.path}
    code = {node for line in lines for node in source.code_at(line)}
    around = {outer for node in code for outer in source.enclosing(node)}
    return {part for part in parts if part.node in around or not code.isdisjoint(source.enclosing(part.node))}


def reduced(node: Any, kept: Collection[cst.CSTNode]) -> Any:
    """Return a statement with only the parts whose nodes are `kept`, or None if it has none of them."""
    chosen = [(value, target) for value, target in _pieces(node) if value in kept]
    if len(chosen) in (0, len(_pieces(node))):
        return node if chosen else None
    if isinstance(node, cst.Assign):
        values, targets = (_joined([element.value for element in side]) for side in zip(*chosen))
        return cst.Assign([cst.AssignTarget(targets)], values)
    inner = node.body.body if isinstance(node, cst.With) else node.body
    body = [it for it in (reduced(child, kept) for child in inner) if it]
    if isinstance(node, cst.With):
        return node.with_changes(body=node.body.with_changes(body=body))
    return node.with_changes(body=[it.with_changes(semicolon=cst.MaybeSentinel.DEFAULT) for it in body])


def _has_key(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the node is the `losses` of `losses["g"]`."""
    item = source.parent(node)
    return isinstance(item, cst.Subscript) and isinstance(getattr(item.slice[0].slice, "value", 0), cst.SimpleString)


def _joined(items: list[cst.BaseExpression]) -> Any:
    return items[0] if len(items) == 1 else cst.Tuple(list(map(cst.Element, items)), lpar=[], rpar=[])


def _pieces(node: cst.CSTNode) -> list[tuple[cst.CSTNode, cst.CSTNode | None]]:
    """Return the node of each part of a statement, with its target if it is one value of `a, b = f(), g()`."""
    if isinstance(node, cst.With) and not any(item.asname for item in node.items):
        return [piece for inner in node.body.body for piece in _pieces(inner)]
    if isinstance(node, cst.SimpleStatementLine):
        return [piece for inner in node.body for piece in _pieces(inner)]
    if isinstance(node, cst.Assign) and len(node.targets) == 1:
        target, value = node.targets[0].target, node.value
        if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple):
            is_plain = all(isinstance(it, cst.Element) for it in (*target.elements, *value.elements))
            if is_plain and syntax.names_in(target).isdisjoint(syntax.names_in(value)):
                return list(zip(value.elements, target.elements))
    return [(node, None)]


def _uses(source: Source, node: cst.CSTNode) -> tuple[set[str], set[str]]:
    """Return the variables that code reads before it assigns them, and those that it assigns or changes."""
    reads: set[str] = set()
    writes: set[str] = set()
    if not isinstance(node, (cst.BaseSmallStatement, cst.BaseExpression, cst.BaseElement)):
        for child in node.children:
            read, written = _uses(source, child)
            reads, writes = reads | (read - writes), writes | written
    else:
        bound = [] if isinstance(node, cst.AugAssign) else syntax.assigned_in(node)
        reads = {source.text(it) for it in syntax.variables_in(node) if it not in bound}
        changed: list[cst.CSTNode] = [*syntax.assigned_in(node), *inplace_edits.written_variables(source, node)]
        calls = (call for call in syntax.find(node, cst.Call) if syntax.called_name(call) in _COLLECTS)
        changed += [call.func.value for call in calls if isinstance(call.func, cst.Attribute)]
        writes = {source.text(it) for it in changed if not _has_key(source, it)}
    loops = (it.target for it in syntax.walk(node) if isinstance(it, (cst.For, cst.CompFor)))
    own = {name for target in loops for name in syntax.names_in(target)}
    return reads - own, writes - own
