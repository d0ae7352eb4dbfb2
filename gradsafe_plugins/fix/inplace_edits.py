"""These edits change the line that overwrites a tensor, so that it computes a new tensor instead.

Other code that holds the old tensor then no longer sees the write. So candidates.py offers them as alternatives, and
safe_edits.py uses such an edit only where the source shows that no such code exists.
"""

from __future__ import annotations

import re
from typing import Iterator

import libcst as cst

from gradsafe_plugins.fix import syntax
from gradsafe_plugins.fix.syntax import Change, Edit, Source

# These in-place methods have no out-of-place form with the same meaning.
_ONLY_IN_PLACE = re.compile(
    r"(copy|fill|fill_diagonal|zero|set|resize|resize_as|apply|map"
    r"|normal|uniform|random|bernoulli|exponential|geometric|cauchy|log_normal)_$"
)
_NOT_WRITES = frozenset({"requires_grad_", "share_memory_"})
_TAKE_INPLACE_LAST = ("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "silu", "hardswish", "hardtanh", "dropout")
_SUMS = (cst.Add, cst.Subtract)
_PRODUCTS = (cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply)

_UNSHARED = "no other code relies on this tensor being changed in place"
_NEW_RESULT = (_UNSHARED, "it does no harm if the result gets another dtype than the old tensor had")


def out_of_place(source: Source, code: cst.CSTNode) -> Iterator[Edit]:
    """Turn `x += y` into `x = x + y`, `x.mul_(y)` into `x = x.mul(y)`, and `f(out=x)` into `x = f()`."""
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
    """Set `inplace=False` in a call or an assignment. `callee` names a class that may take the flag by position."""
    summary = "set inplace=False"
    if isinstance(code, cst.Assign) and source.text(code.targets[0].target).endswith(".inplace"):
        yield Edit(summary, [_to_false(source, code.value)], (_UNSHARED,))
    for call in syntax.find(code, cst.Call):
        flag = syntax.keyword(call, "inplace")
        is_known = syntax.called_name(call) in (callee, *_TAKE_INPLACE_LAST)
        if flag is None and call.args and is_known and not call.args[-1].keyword:
            flag = call.args[-1] if source.text(call.args[-1].value) in ("True", "inplace") else None
        if flag is not None and source.text(flag.value) != "False":
            if isinstance(code, cst.Expr) and code.value is call and syntax.is_variable(call.args[0].value):
                yield from _keeping_result(source, code, summary, [_to_false(source, flag.value)])
            else:
                yield Edit(summary, [_to_false(source, flag.value)], (_UNSHARED,))


def clone_before(source: Source, code: cst.CSTNode, is_culprit: bool = True) -> Iterator[Edit]:
    """Put `x = x.clone()` before `x[i] = y`, or before a call `f(x)` that leads to the write."""
    arguments = (arg.value for call in syntax.find(code, cst.Call) for arg in call.args if not arg.star)
    passed = [node for node in arguments if _can_rebind(node) and not source.imported_as(node)]
    written = written_variables(source, code) if is_culprit else []
    for name in dict.fromkeys(map(source.text, written or passed)):
        if change := syntax.surround(source, code, f"{name} = {name}.clone()\n"):
            assumption = f"nothing else holds `{name}` and expects to see it change"
            yield Edit(f"clone {name} before the {'write' if written else 'call'}", [change], (assumption,))


def written_variables(source: Source, code: cst.CSTNode) -> list[cst.BaseExpression]:
    """Return the variables that may hold the tensor which `code` writes to, the likeliest first."""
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
    if out := syntax.keyword(call, "out"):
        return out.value
    if _writes(call) and isinstance(call.func, cst.Attribute) and not source.imported_as(call.func):
        return call.func.value
    if not call.args:
        return None
    ends_in_true = not call.args[-1].keyword and source.text(call.args[-1].value) == "True"  # as `F.relu(x, True)` does
    has_flag = syntax.keyword(call, "inplace") or (ends_in_true and syntax.called_name(call) in _TAKE_INPLACE_LAST)
    return call.args[0].value if has_flag or _writes(call) else None


def _to_false(source: Source, flag: cst.BaseExpression) -> Change:
    return Change(source, flag, lambda _: cst.Name("False"))


def _keeping_result(source: Source, code: cst.CSTNode, summary: str, changes: list[Change]) -> Iterator[Edit]:
    """Yield the changes as an edit. A call that stood alone no longer writes, so it has to assign its result."""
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


def _is_data(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Attribute) and node.attr.value == "data"


def _can_rebind(node: cst.CSTNode) -> bool:
    """Return whether assigning to the node writes to no tensor, as assigning to `x[:, 0]` or `x[~mask]` would."""
    if isinstance(node, cst.Subscript):
        first = node.slice[0].slice
        if len(node.slice) > 1 or not isinstance(first, cst.Index):
            return False
        if isinstance(first.value, (cst.Comparison, cst.Ellipsis)) or syntax.find(first, cst.BitInvert):
            return False
    return syntax.is_variable(node) and not _is_data(node)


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
