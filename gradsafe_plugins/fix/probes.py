"""The forms that edits take in an audit: they compute the same, and tell `audit.py` what they part. No line moves."""

from __future__ import annotations

from typing import Any

import libcst as cst

from gradsafe_plugins.fix import syntax
from gradsafe_plugins.fix.source import Change, Source
from gradsafe_plugins.fix.trial import AUDIT

FLAG = f"{AUDIT}.no"


def spared(source: Source, written: cst.BaseExpression) -> Change:
    """Marks an expression whose tensor is no longer written. It needs a `checked`."""
    return Change(source, written, _same, sparing)


def sparing(expression: cst.BaseExpression) -> cst.Call:
    holder = expression
    while isinstance(holder, cst.Subscript):
        holder = holder.value
    attribute = holder.attr.value if isinstance(holder, cst.Attribute) and holder.attr.value != "data" else ""
    return _call("spare", expression, cst.SimpleString(repr(attribute)))


def alike(result: cst.BaseExpression) -> cst.Call:
    """Marks what takes the place of a spared tensor."""
    return _call("alike", result)


def beside(edited: cst.Call, original: cst.Call) -> cst.BaseExpression:
    """Evaluates the original's `out=` too, and with it the probe that is in there."""
    out = syntax.keyword(original, "out")
    assert out is not None
    return alike(_call("first", edited, out.value))


def checked(source: Source, code: cst.CSTNode) -> Change:
    """At the end of a statement, or of the expression in a compound statement's header."""
    if isinstance(code, cst.Return) and code.value is not None:
        return _probe(source, code.value, "check")
    if isinstance(code, cst.BaseSmallStatement):
        return Change(source, code, _same, lambda updated: cst.FlattenSentinel([updated, cst.Expr(_call("check"))]))
    return _probe(source, code.item if isinstance(code, cst.WithItem) else code, "check")


def renewal(place: str) -> str:
    """Of `place = place.clone()`."""
    spared_place = cst.Module([]).code_for_node(sparing(cst.parse_expression(place)))
    return f"{place} = {spared_place}.clone(); {AUDIT}.check()"


def clone(source: Source, node: cst.BaseExpression) -> list[Change]:
    """Clone an operand or a result."""
    outermost, parent = None, source.parent(node)
    if isinstance(parent, (cst.BinaryOperation, cst.AugAssign, cst.Index)):
        return [Change(source, node, syntax.cloned, lambda updated: _call("copy", updated))]
    while isinstance(parent, (cst.Call, cst.Arg, cst.Attribute, cst.Subscript)):
        outermost = parent if isinstance(parent, cst.Call) else outermost
        parent = source.parent(parent)
    is_lent = cst.Name(str(outermost is not None))
    change = Change(source, node, syntax.cloned, lambda updated: _call("clone", updated, is_lent))
    if outermost is None:
        return [change]
    # An operator ends a view, as in `z.clone().t() @ z`.
    if isinstance(parent, cst.BinaryOperation):
        return [change, _probe(source, parent, "returned")]
    return [change, _probe(source, outermost, "returned")]


def _probe(source: Source, node: cst.CSTNode, method: str) -> Change:
    return Change(source, node, _same, lambda updated: _call(method, updated))


def _call(method: str, *values: cst.BaseExpression) -> cst.Call:
    arguments = [cst.Arg(syntax.bracketed(value)) for value in values]
    return cst.Call(cst.Attribute(cst.Name(AUDIT), cst.Name(method)), arguments)


def _same(node: Any) -> Any:
    return node
