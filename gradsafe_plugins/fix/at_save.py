"""Edits where the tensor is saved. They leave the write, and all that sees it through an alias, as it is."""

from __future__ import annotations

import re
from typing import Collection, Iterator

import libcst as cst

from gradsafe_plugins.fix import probes, syntax
from gradsafe_plugins.fix.source import Change, Edit, Source

# Autograd nodes whose backward reads their own result.
_SAVES_RESULT = re.compile(
    r"(Relu|Sigmoid|Tanh|Tan|Softmax|LogSoftmax|SafeSoftmax|Exp|Expm1|Exp2|Sqrt|Rsqrt|Reciprocal)Backward\d*$"
    r"|(Elu|Celu|LeakyRelu|Threshold|Hardtanh)Backward1$"
)
_NO_TENSORS = frozenset({"len", "range", "int", "float", "size", "dim", "item", "shape", "dtype", "device", "clone"})


def clone_saved(source: Source, code: cst.CSTNode, node_name: str, written: Collection[str]) -> Iterator[Edit]:
    """Clone one result or one operand. `written` holds the names under which the culprit knows the tensor."""
    operands, results = _operands(source, code), _results(code)
    operands.sort(key=lambda operand: (not _is_view_of(source, operand, written), not syntax.is_place(operand)))
    stem = node_name.partition("Backward")[0].lower()
    if _SAVES_RESULT.match(node_name):
        calls = syntax.find(code, cst.Call)
        named = [call for call in calls if syntax.called_name(call).replace("_", "").lower().startswith(stem)]
        ordered = [*named, *results, *(operand for operand in operands if not syntax.is_place(operand))]
    else:
        ordered = [*operands, *results]

    views = [
        operand for operand in operands if _is_view_of(source, operand, written) and not _is_cloned(source, operand)
    ]
    if len({source.text(view) for view in views}) > 1 and not _SAVES_RESULT.match(node_name):
        # `p[:, 0] * p[:, 1]` saves both, and a finding cannot tell them apart.
        changes = _clones(source, views)
        yield Edit("clone each view of the tensor where it is saved", changes, partial=True)

    seen = set()
    for expression in ordered:
        text = source.text(expression)
        if text in seen or _is_cloned(source, expression):
            continue
        seen.add(text)
        # `z.t() @ z` saves z twice.
        twins = [other for other in operands if source.text(other) == text and not _is_cloned(source, other)]
        changes = _clones(source, twins or [expression])
        yield Edit(f"clone {_abridged(text)} where it is saved", changes, partial=True)

    places = [operand for operand in operands if syntax.is_place(operand) and not _is_cloned(source, operand)]
    if len(places) > 1:  # aliases under names of their own
        yield Edit("clone every operand", _clones(source, places), partial=True)


def _clones(source: Source, nodes: list[cst.BaseExpression]) -> list[Change]:
    return [change for node in nodes for change in probes.clone(source, node)]


def _is_view_of(source: Source, node: cst.BaseExpression, names: Collection[str]) -> bool:
    return source.text(node) in names or (isinstance(node, cst.Subscript) and _is_view_of(source, node.value, names))


def _results(code: cst.CSTNode) -> list[cst.BaseExpression]:
    if not isinstance(code, (cst.Assign, cst.AnnAssign, cst.Return)) or code.value is None:
        return []
    values = [element.value for element in code.value.elements] if isinstance(code.value, cst.Tuple) else [code.value]
    return [value for value in values if isinstance(value, (cst.Call, cst.BinaryOperation))]


def _operands(source: Source, code: cst.CSTNode) -> list[cst.BaseExpression]:
    found: list[cst.BaseExpression] = []
    for node in syntax.walk(code):
        if isinstance(node, cst.BinaryOperation):
            found += [node.left, node.right]
        elif isinstance(node, (cst.AugAssign, cst.Index)):
            found.append(node.value)
        elif isinstance(node, cst.Call) and syntax.called_name(node) not in _NO_TENSORS:
            found += [arg.value for arg in node.args if not arg.star]
            if isinstance(node.func, cst.Attribute):
                found.append(node.func.value)
    return [operand for operand in found if _may_be_tensor(source, operand)]


def _may_be_tensor(source: Source, node: cst.BaseExpression) -> bool:
    if isinstance(node, cst.Call):
        return syntax.called_name(node) not in _NO_TENSORS and syntax.called_name(node) != "super"
    if isinstance(node, cst.Name):
        return node.value not in ("self", "ctx", "True", "False", "None") and not syntax.is_library(source, node)
    if isinstance(node, cst.Attribute):
        return node.attr.value not in _NO_TENSORS and not syntax.is_library(source, node)
    return isinstance(node, cst.Subscript) and _may_be_tensor(source, node.value)


def _is_cloned(source: Source, node: cst.BaseExpression) -> bool:
    parent = source.parent(node)
    if isinstance(node, cst.Call) and syntax.called_name(node) == "clone":
        return True
    return isinstance(parent, cst.Attribute) and parent.attr.value == "clone"


def _abridged(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= 40 else words[:37] + "..."
