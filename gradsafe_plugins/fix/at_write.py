"""Edits where the tensor is overwritten. Each takes the write away from whatever else holds that tensor."""

from __future__ import annotations

import re
from typing import Iterator

import libcst as cst

from gradsafe_plugins.fix import syntax
from gradsafe_plugins.fix.source import Change, Edit, Source

# In-place methods that have no out-of-place twin with the same meaning.
_ONLY_IN_PLACE = re.compile(
    r"(copy|fill|fill_diagonal|zero|set|resize|resize_as|apply|map"
    r"|normal|uniform|random|bernoulli|exponential|geometric|cauchy|log_normal)_$"
)
_NOT_WRITES = frozenset({"requires_grad_", "share_memory_"})
_TAKE_INPLACE_LAST = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "silu", "hardswish", "hardtanh", "dropout")
_SUMS = (cst.Add, cst.Subtract)
_PRODUCTS = (cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply)

_UNSHARED = "no other code relies on this tensor being changed in place"
_NEW_RESULT = (_UNSHARED, "the result may have another dtype than the old tensor")


def out_of_place(source: Source, code: cst.CSTNode) -> Iterator[Edit]:
    """`x += y` -> `x = x + y`, `x.mul_(y)` -> `x = x.mul(y)`, `f(out=x)` -> `x = f()`."""
    if isinstance(code, cst.AugAssign) and _can_rebind(code.target):
        yield Edit("use an out-of-place operator", [Change(source, code, _expanded)], _NEW_RESULT)

    calls = syntax.find(code, cst.Call)
    methods = [call for call in calls if _writes(call)]
    if methods and not any(_ONLY_IN_PLACE.match(syntax.called_name(call)) for call in methods):
        changes = [Change(source, call, _without_underscore) for call in methods]
        yield from _keeping_result(source, code, "use an out-of-place method", changes)
    for call in calls:
        if syntax.keyword(call, "out"):
            change = Change(source, call, lambda updated: syntax.without_argument(updated, "out"))
            yield from _keeping_result(source, code, "drop out=", [change])


def not_in_place(source: Source, code: cst.CSTNode, callee: str | None = None) -> Iterator[Edit]:
    """`inplace=False` in a call or an assignment. `callee` names what may take the flag by position."""
    summary = "set inplace=False"
    if isinstance(code, cst.Assign) and source.text(code.targets[0].target).endswith(".inplace"):
        yield Edit(summary, [_to_false(source, code.value)], (_UNSHARED,))
    for call in syntax.find(code, cst.Call):
        flag = syntax.keyword(call, "inplace")
        is_known = syntax.called_name(call) in (callee, *_TAKE_INPLACE_LAST)
        if flag is None and call.args and is_known and not call.args[-1].keyword:
            flag = call.args[-1] if source.text(call.args[-1].value) in ("True", "inplace") else None
        if flag is not None and source.text(flag.value) != "False":
            if isinstance(code, cst.Expr) and code.value is call and syntax.is_place(call.args[0].value):
                yield from _keeping_result(source, code, summary, [_to_false(source, flag.value)])
            else:
                yield Edit(summary, [_to_false(source, flag.value)], (_UNSHARED,))


def clone_before(source: Source, code: cst.CSTNode, is_culprit: bool = True) -> Iterator[Edit]:
    """`x[i] = y` -> `x = x.clone(); x[i] = y`, or `f(x)` -> `x = x.clone(); f(x)` where `f` writes."""
    arguments = (arg.value for call in syntax.find(code, cst.Call) for arg in call.args if not arg.star)
    passed = [node for node in arguments if _can_rebind(node) and not source.imported_as(node)]
    written = written_places(source, code) if is_culprit else []
    for name in dict.fromkeys(map(source.text, written or passed)):
        if change := syntax.surround(source, code, f"{name} = {name}.clone()\n"):
            assumption = f"nothing else holds `{name}` and expects to see it change"
            yield Edit(f"clone {name} before the {'write' if written else 'call'}", [change], (assumption,))


def written_places(source: Source, code: cst.CSTNode) -> list[cst.BaseExpression]:
    """The variables that may hold the tensor which `code` writes to, the likeliest first."""
    written: list[cst.CSTNode | None] = [
        target
        for target in syntax.assigned_in(code)
        if isinstance(code, cst.AugAssign) or isinstance(target, cst.Subscript) or _is_data(target)
    ]
    written += [_written_by(source, call) for call in syntax.find(code, cst.Call)]
    places: dict[str, cst.BaseExpression] = {}
    for target in written:
        # `a[i][j] = y` writes to `a[i]` if `a` is a list, and to `a` if it is a tensor.
        while isinstance(target, cst.BaseExpression):
            is_assigned_item = isinstance(target, cst.Subscript) and target in syntax.assigned_in(code)
            if _can_rebind(target) and not is_assigned_item:
                places.setdefault(source.text(target), target)
            if isinstance(target, cst.Call) and isinstance(target.func, cst.Attribute):
                target = None if source.imported_as(target.func) else target.func.value
            elif isinstance(target, cst.Subscript) or (isinstance(target, cst.Attribute) and _is_data(target)):
                target = target.value
            else:
                target = None
    return list(places.values())


def _written_by(source: Source, call: cst.Call) -> cst.BaseExpression | None:
    out = syntax.keyword(call, "out")
    if out:
        return out.value
    if _writes(call) and isinstance(call.func, cst.Attribute) and not source.imported_as(call.func):
        return call.func.value
    if call.args and (_writes(call) or syntax.keyword(call, "inplace") or _is_flagged_by_position(source, call)):
        return call.args[0].value
    return None


def _to_false(source: Source, flag: cst.BaseExpression) -> Change:
    return Change(source, flag, lambda _: cst.Name("False"))


def _keeping_result(source: Source, code: cst.CSTNode, summary: str, changes: list[Change]) -> Iterator[Edit]:
    """The changes make calls write no more. One that stood alone now has to assign its result."""
    if isinstance(code, cst.Expr) and isinstance(code.value, cst.Call):
        target: cst.BaseExpression | None = code.value
        while isinstance(target, cst.Call):
            target = _written_by(source, target)
        if target is None or not _can_rebind(target):
            return
        changes.append(Change(source, code, lambda updated: syntax.assignment(target, updated.value, updated)))
    yield Edit(summary, changes, _NEW_RESULT)


def _writes(call: cst.Call) -> bool:
    name = syntax.called_name(call)
    return name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES


def _is_flagged_by_position(source: Source, call: cst.Call) -> bool:
    """As in `F.relu(x, True)`."""
    last = call.args[-1]
    return syntax.called_name(call) in _TAKE_INPLACE_LAST and not last.keyword and source.text(last.value) == "True"


def _is_data(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Attribute) and node.attr.value == "data"


def _can_rebind(node: cst.CSTNode) -> bool:
    return syntax.is_place(node) and not syntax.is_tensor_index(node) and not _is_data(node)


def _without_underscore(call: cst.Call) -> cst.Call:
    name = cst.Name(syntax.called_name(call)[:-1])
    if isinstance(call.func, cst.Attribute):
        return call.with_changes(func=call.func.with_changes(attr=name))
    return call.with_changes(func=name)


def _expanded(statement: cst.AugAssign) -> cst.Assign:
    kind = getattr(cst, type(statement.operator).__name__[: -len("Assign")])
    value = statement.value
    binds_tighter = isinstance(value, cst.BinaryOperation) and kind in _SUMS and isinstance(value.operator, _PRODUCTS)
    result = cst.BinaryOperation(statement.target, kind(), value if binds_tighter else syntax.bracketed(value))
    return syntax.assignment(statement.target, result, statement)
