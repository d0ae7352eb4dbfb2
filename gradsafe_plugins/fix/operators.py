"""What the source alone shows about a tensor: that it is new, that it is only read, or that nothing else holds it.

The answers hold for every later run of the same lines, so the safe edits rest on them. If unsure, they are False.
"""

from __future__ import annotations

import libcst as cst

from gradsafe_plugins.fix import syntax
from gradsafe_plugins.fix.source import Source

# The operators below only read their arguments, and always return new memory.
_ELEMENTWISE = {"relu", "sigmoid", "tanh", "softmax", "log_softmax", "exp", "sqrt", "rsqrt", "sin", "cos", "abs"}
_ELEMENTWISE |= {"reciprocal", "square", "pow", "clamp", "logsumexp", "gelu", "silu", "elu", "leaky_relu", "softplus"}
_OF_TWO_TENSORS = {"matmul", "mm", "bmm", "linear", "conv1d", "conv2d", "conv3d", "cosine_similarity", "cross_entropy"}
_OF_TWO_TENSORS |= {"nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_OF_ONE_TENSOR = {"log", "sum", "mean", "std", "var", "norm", "normalize", "layer_norm", "clone"}
_OF_ONE_TENSOR |= _ELEMENTWISE - {"pow"}
_OPERATORS = _OF_ONE_TENSOR | _OF_TWO_TENSORS | {"pow", "add", "sub", "mul", "div", "rand", "randn", "zeros", "ones"}
_INPLACE_AT = {"relu": 1, "silu": 1, "elu": 2, "leaky_relu": 2}  # the position of that flag

_VIEWS = {"t", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze", "detach"}
_METADATA = {"shape", "size", "dim", "dtype", "device"}
_ARITHMETIC = (cst.Add, cst.Subtract, cst.Multiply, cst.Divide, cst.Power, cst.MatrixMultiply)
_SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef, cst.GeneratorExp)


def operator_of(source: Source, node: cst.CSTNode) -> str:
    """The name of the torch operator that this call is sure to be, or an empty string."""
    if not isinstance(node, cst.Call) or any(arg.star for arg in node.args):
        return ""
    module, _, function = source.imported_as(node.func).rpartition(".")
    positional = [arg.value for arg in node.args if not arg.keyword]
    if module in ("torch", "torch.nn.functional"):
        name = function
    elif isinstance(node.func, cst.Attribute) and not function and source.text(node.func.value) != "self":
        # `net.relu(x)` is a layer, which may work in place, and `meter.mean()` may return a tensor that it keeps.
        name = node.func.attr.value
        if not (name in _ELEMENTWISE and all(map(is_number, positional))) and not is_tensor(source, node.func.value):
            return ""
    else:
        return ""
    flags = filter(None, (syntax.keyword(node, flag) for flag in ("out", "inplace", "requires_grad")))
    may_write = len(positional) > _INPLACE_AT.get(name, 99) or any(source.text(flag.value) != "False" for flag in flags)
    return name if name in _OPERATORS and not may_write else ""


def is_number(node: cst.CSTNode) -> bool:
    return isinstance(node.expression if isinstance(node, cst.UnaryOperation) else node, (cst.Integer, cst.Float))


def is_tensor(source: Source, node: cst.CSTNode) -> bool:
    """Whether it cannot be a number or `None` instead."""
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, _ARITHMETIC):
        has_tensor = is_tensor(source, node.left) or is_tensor(source, node.right)
        return has_tensor or isinstance(node.operator, cst.MatrixMultiply)
    if isinstance(node, cst.Subscript):  # as in `x[:, 0]`
        has_slice = any(isinstance(part.slice, cst.Slice) for part in node.slice)
        return (has_slice and len(node.slice) > 1) or is_tensor(source, node.value)
    if isinstance(node, cst.Name):
        value = _only_value(source, node)
        return value is not None and is_tensor(source, value)
    return bool(operator_of(source, node))


def is_read_tensor(source: Source, node: cst.CSTNode) -> bool:
    """Whether it is a tensor that an operator reads at once, so that a clone would serve as well."""
    operation = _operation_reading(source, node)
    if operation is None or not all(
        _has_no_effect(source, it) for it in operation.children if node not in syntax.walk(it)
    ):
        return False
    if isinstance(operation, cst.Call):
        name, tensors = operator_of(source, operation), [arg.value for arg in operation.args if not arg.keyword]
        if isinstance(operation.func, cst.Attribute) and not source.imported_as(operation.func):
            tensors = [operation.func.value, *tensors]
            name = name if name in _OF_TWO_TENSORS else "sum"
        if node in tensors[: 2 if name in _OF_TWO_TENSORS else name in _OF_ONE_TENSOR]:
            return True
    return isinstance(getattr(operation, "operator", None), cst.MatrixMultiply) or is_tensor(source, node)


def is_fresh_and_unshared(source: Source, variable: cst.Name) -> bool:
    """Whether an operator made this variable's tensor just before, and no other code can have got hold of it."""
    value = _only_value(source, variable)
    is_arithmetic = isinstance(value, cst.BinaryOperation) and isinstance(value.operator, _ARITHMETIC)
    return value is not None and (is_tensor(source, value) if is_arithmetic else bool(operator_of(source, value)))


def _only_value(source: Source, variable: cst.Name) -> cst.BaseExpression | None:
    """What was last assigned to it on every path that leads here, if it has only been read since."""
    name, lineage = variable.value, source.lineage(variable)
    scope = next((outer for outer in lineage if isinstance(outer, _SCOPES)), None)
    # Any function may reach a global, and an inner function may reach this one's variables.
    inner = (node for node in syntax.walk(scope or variable) if isinstance(node, (*_SCOPES, cst.Global, cst.Nonlocal)))
    is_private = isinstance(scope, cst.FunctionDef) and all(
        it is scope or name not in syntax.names_in(it) for it in inner
    )
    for node, parent in zip(lineage, lineage[1:]):
        if isinstance(parent, (cst.SimpleStatementLine, cst.SimpleStatementSuite, cst.IndentedBlock, cst.Module)):
            earlier = list(parent.body)[: list(parent.body).index(node)]
        elif isinstance(parent, cst.If):
            earlier = [] if node is parent.test else [parent.test]
        elif isinstance(parent, (cst.BaseCompoundStatement, cst.BaseComp, cst.Lambda)):
            return None
        else:
            earlier = [part for part in syntax.find(parent, cst.NamedExpr) if name in syntax.names_in(part.target)]
        for code in reversed(earlier):
            last = code.body[0] if isinstance(code, cst.SimpleStatementLine) and len(code.body) == 1 else code
            if isinstance(last, cst.Assign) and [source.text(it.target) for it in last.targets] == [name]:
                return last.value
            uses = [use for use in syntax.find(code, cst.Name) if use.value == name]
            is_fine = "set_grad_enabled" not in syntax.names_in(code) if is_private else _has_no_effect(source, code)
            if not is_fine or not all(_is_only_read(source, use) for use in uses):
                return None
    return None


def _operation_reading(source: Source, node: cst.CSTNode) -> cst.CSTNode | None:
    """The operation that takes this expression as an operand, if it only reads it."""
    parent = source.parent(node)
    if isinstance(parent, cst.BinaryOperation):
        return parent if isinstance(parent.operator, _ARITHMETIC) else None
    if isinstance(parent, cst.AugAssign):
        is_read = node is parent.value and is_tensor(source, node) and isinstance(parent.target, cst.Name)
        return parent if is_read else None
    if isinstance(parent, (cst.Arg, cst.Attribute)) and node is parent.value:
        call = source.parent(parent)
        return call if operator_of(source, call) else None
    return None


def _is_only_read(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute) and parent.attr.value in _METADATA | _VIEWS:
        return parent.attr.value in _METADATA or _is_only_read(source, source.parent(parent))
    return not isinstance(parent, cst.AugAssign) and _operation_reading(source, node) is not None


def _has_no_effect(source: Source, code: cst.CSTNode) -> bool:
    calls = syntax.find(code, cst.Call)
    is_known = (syntax.called_name(call) in _VIEWS | _METADATA or operator_of(source, call) for call in calls)
    return all(is_known) and not syntax.suspends(code)
