"""These edits make the default diff. They change no value, alias or dtype of a tensor that the program can see.

A few matching iterations cannot show that, so each edit rests on what the source shows about a tensor: that it is new,
that it is only read, or that nothing else holds it. That holds for every later run of the same lines. In doubt, the
functions that judge it answer no.
"""

from __future__ import annotations

import operator
import re
from functools import partial
from typing import Iterator, Tuple

import libcst as cst

from gradsafe_plugins.fix import inplace_edits, syntax
from gradsafe_plugins.fix.syntax import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import Facts, stack_at
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.report.roots import is_installed

Statement = Tuple[Source, cst.BaseStatement]

HOOKS = "torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)"

# With Python numbers as operands, the out-of-place forms of these keep the tensor's dtype, also under autocast.
_KEEP_DTYPE = (cst.AddAssign, cst.SubtractAssign, cst.MultiplyAssign, cst.DivideAssign)
_METHODS_THAT_KEEP_DTYPE = {"add_", "sub_", "mul_", "div_", "neg_", "abs_", "clamp_", "relu_", "sigmoid_", "tanh_"}
_SAVES_RESULT = re.compile(r"(Relu|Sigmoid|Tanh|Softmax|LogSoftmax|Exp|Sqrt|Rsqrt|Reciprocal)Backward\d*$")
_TORCH_IMPORT = re.compile(r"(\s*#.*\n)*\s*(from|import) torch\b")
_FORBIDS_HOOKS = re.compile(rb"(torch(\.| import .*\b)|\.(?=\w+\.))(func|jit|export)\b|functorch|torchscript|fullgraph")
_MAX_CLONED_LINES, _MAX_BLOCKS = 3, 2  # with more clones or blocks, one `with` block in a caller reads better

# The operators below only read their arguments, and always return new memory.
_ELEMENTWISE = {"relu", "sigmoid", "tanh", "softmax", "log_softmax", "exp", "sqrt", "rsqrt", "sin", "cos", "abs"}
_ELEMENTWISE |= {"reciprocal", "square", "pow", "clamp", "logsumexp", "gelu", "silu", "elu", "leaky_relu", "softplus"}
_OF_TWO_TENSORS = {"matmul", "mm", "bmm", "linear", "conv1d", "conv2d", "conv3d", "cosine_similarity", "cross_entropy"}
_OF_TWO_TENSORS |= {"nll_loss", "mse_loss", "l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_OF_ONE_TENSOR = {"log", "sum", "mean", "std", "var", "norm", "normalize", "layer_norm", "clone"}
_OF_ONE_TENSOR |= _ELEMENTWISE - {"pow"}
_OPERATORS = _OF_ONE_TENSOR | _OF_TWO_TENSORS | {"pow", "add", "sub", "mul", "div", "rand", "randn", "zeros", "ones"}
_INPLACE_AT = {"relu": 1, "silu": 1, "elu": 2, "leaky_relu": 2}  # the position of the `inplace` argument

_VIEWS = {"t", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze", "detach"}
_METADATA = {"shape", "size", "dim", "dtype", "device"}
_ARITHMETIC = (cst.Add, cst.Subtract, cst.Multiply, cst.Divide, cst.Power, cst.MatrixMultiply)
_SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef, cst.GeneratorExp)


def out_of_place(workspace: Workspace, finding: Finding) -> Iterator[Edit]:
    """Turn `h += 1` into `h = h + 1`, where a line such as `h = x.relu()` has just made the tensor."""
    reason = "the line that overwrites the tensor has no such form"
    for source, code in workspace.code_at(*stack_at(finding.culprit)[-1]) if finding.culprit else ():
        for edit in inplace_edits.out_of_place(source, code):
            target, operands = _parts_of_write(code)
            if not isinstance(target, cst.Name) or not _is_fresh_and_unshared(source, target):
                reason = "the source does not show that the tensor is new and that nothing else holds it"
            elif not all(map(_is_number, operands)):
                reason = "the result might get another dtype"
            else:
                yield Edit(edit.summary, edit.changes)
    raise NotTried(reason)


def _parts_of_write(code: cst.CSTNode) -> tuple[cst.CSTNode | None, list[cst.CSTNode]]:
    """Return a write's target and operands. If the dtype may change, the operand is `code`, which is not a number."""
    if isinstance(code, cst.AugAssign):
        return code.target, [code.value if isinstance(code.operator, _KEEP_DTYPE) else code]
    call = code.value if isinstance(code, cst.Expr) else None
    if isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute):
        is_known = syntax.called_name(call) in _METHODS_THAT_KEEP_DTYPE
        return call.func.value, [arg.value for arg in call.args] if is_known else [code]
    return None, []


def clones(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    """Clone the result that an operator saves, or one of its operands."""
    if len({(victim.file, victim.line) for victim in finding.victims}) > _MAX_CLONED_LINES:
        raise NotTried("the tensors are saved on too many lines")
    overwriting = workspace.code_at(*stack_at(finding.culprit)[-1]) if finding.culprit else ()
    written = {
        source.text(node) for source, code in overwriting for node in inplace_edits.written_variables(source, code)
    }
    for victim in finding.victims:
        is_in_library = is_installed(victim.file) and not all(is_installed(file) for file, _ in stack_at(victim))
        if is_in_library or (victim.module_class or "").startswith("torch."):
            continue
        for source, code in workspace.code_at(victim.file, victim.line):
            expressions = (it for it in syntax.walk(code) if isinstance(it, cst.BaseExpression))
            nodes = [it for it in expressions if not _is_cloned(source, it)]
            if result := _SAVES_RESULT.match(victim.operation or ""):
                name = result[1].lower()
                groups = [[node] for node in nodes if _operator_of(source, node).replace("_", "") == name]
            elif (victim.file, victim.line) in facts.compiled:
                continue  # the compiler may drop the clone, or make it again in backward from the overwritten tensor
            else:
                groups = _operands(source, nodes, written)
            for group in groups:
                what = " and ".join(dict.fromkeys(syntax.abridged(source.text(node)) for node in group))
                yield Edit(f"clone {what}", [Change(source, node, partial(syntax.called, "clone")) for node in group])
    raise NotTried("the source does not show a torch operator that saves the tensor and only reads it")


def _operands(source: Source, nodes: list[cst.BaseExpression], written: set[str]) -> list[list[cst.BaseExpression]]:
    """Return the groups of operands to clone together, the likeliest first. `z.t() @ z` saves one tensor twice."""
    read = [node for node in nodes if _is_read_tensor(source, node)]
    old = [node for node in read if not (_operator_of(source, node) or isinstance(node, cst.BinaryOperation))]
    named = [node for node in old if not written.isdisjoint(map(source.text, syntax.walk(node)))]
    return [named] if named else [[node for node in old if node.deep_equals(one)] for one in old[::-1][:3]]


def _is_cloned(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    return any(isinstance(it, cst.Attribute) and it.attr.value == "clone" for it in (parent, getattr(node, "func", 0)))


def hooks(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    """Put a `with` block that saves copies around each statement that saves, and failing that, around its callers."""
    if file := _backward_that_writes(workspace, facts.imported):
        raise NotTried(f"a backward in {file} writes to a saved tensor, and would then write to its copy")
    # torch.func, TorchScript and export fail under saved-tensor hooks, and may use the model only after training.
    files = workspace.project_files(facts.imported)
    spares_model = any(_FORBIDS_HOOKS.search(workspace.contents(file)) for file in files)
    # A framework calls both the forward and the backward from one line, but the user's line may hold both too.
    callers = stack_at(finding.backward)[: -1 if finding.backward and "backward" in finding.backward.source else None]
    chains = []
    for stack in map(stack_at, finding.victims):
        if spares_model:
            stack = stack[: sum(map(operator.eq, stack, callers)) + 1]
        own = [line for line in stack if not is_installed(line[0])] or stack
        eager = (line for line in own[::-1] if line not in facts.compiled)
        chains.append([found for line in eager for found in statements_at(workspace, *line)])
    if not chains or not all(chains):
        raise NotTried("a tensor is saved in a statement that cannot be put in one")
    levels = [{chain[min(depth, len(chain) - 1)] for chain in chains} for depth in range(max(map(len, chains)))]
    write = syntax.abridged(finding.culprit.source.partition("#")[0]) if finding.culprit else ""
    if finding.culprit and (finding.culprit.module_class or "").startswith("torch.nn."):
        write = finding.culprit.module or write  # the line only calls the model, and one of torch's layers writes
    writer = f"`{write}`" if write and write.isascii() and write.isprintable() else "a later line"
    comment = f"# Save copies for backward, since {writer} overwrites the originals before it runs."
    for level in sorted(levels, key=lambda level: max(len(_blocks(level)), _MAX_BLOCKS)):
        yield Edit("save copies in a `with` block", in_blocks(level, HOOKS, comment))


def in_blocks(statements: set[Statement], manager: str, comment: str = "") -> list[Change]:
    """Put statements under one of torch's context managers."""
    return [change for block in _blocks(statements) for change in _wrap(block, manager, comment)]


def statements_at(workspace: Workspace, file: str, line: int) -> list[Statement]:
    """Return the statement on a line, unless a `with` around it would miss its saves or stay open across a `yield`."""
    for source, code in workspace.code_at(file, line):
        statement = syntax.statement_of(source, code)
        while isinstance(statement, cst.If) and isinstance(source.parent(statement), cst.If):  # an `elif`
            statement = syntax.statement_of(source, source.parent(statement))
        has_torch = source.binds(statement, "torch") in ("torch", None)
        if has_torch and not isinstance(statement, cst.FunctionDef) and not syntax.suspends(statement):
            return [(source, statement)]
    return []


def _blocks(chosen: set[Statement]) -> list[list[Statement]]:
    """Group the statements into `with` blocks, so that adjacent statements share a block."""
    blocks: list[list[Statement]] = []
    for source, statement in sorted(chosen, key=lambda it: (it[0].path, it[0].line(it[1]))):
        siblings = source.parent(statement).children
        if blocks and blocks[-1][-1][1] in siblings[: siblings.index(statement)][-1:]:
            blocks[-1].append((source, statement))
        elif not any((source, outer) in chosen for outer in source.enclosing(statement)[1:]):
            blocks.append([(source, statement)])
    return blocks


def _wrap(block: list[Statement], manager: str, comment: str) -> list[Change]:
    """Return the changes that put adjacent statements under `with manager:`, and import torch if the file has not."""
    (source, first), *others = block
    opening = cst.ensure_type(cst.parse_statement(f"with {manager}:\n    pass"), cst.With)
    above = syntax.leading_lines(first) + ([cst.EmptyLine(comment=cst.Comment(comment))] if comment else [])
    body = cst.IndentedBlock([syntax.with_lines_above(first, []), *(statement for _, statement in others)])
    new: list[cst.BaseStatement] = [opening.with_changes(leading_lines=above, body=body)]
    changes = [syntax.replaced(source, statement) for _, statement in others]
    if source.binds(first, "torch") is None:
        # The import does not go to the top, since what a script does before it imports torch may matter.
        importing = cst.parse_statement("import torch")
        earlier = (line for line in source.module.body if source.line(line) < source.line(first))
        neighbour = next((it for it in earlier if _TORCH_IMPORT.match(source.text(it))), source.enclosing(first)[-2])
        if neighbour is first:
            new.insert(0, importing)
        else:
            changes.append(Change(source, neighbour, lambda line: syntax.preceded_by(importing, line)))
    return [syntax.replaced(source, first, new), *changes]


def _backward_that_writes(workspace: Workspace, files: list[str]) -> str | None:
    """Return a file with a custom Function that writes to its saved tensors. The write would go to the copy."""
    for source in filter(None, (workspace.source(it) for it in files if b"saved_tensors" in workspace.contents(it))):
        for function in syntax.find(source.module, cst.FunctionDef):
            saved = {"saved_tensors"}
            for code in (node for node in syntax.walk(function) if isinstance(node, cst.BaseSmallStatement)):
                if any(saved & syntax.names_in(place) for place in inplace_edits.written_variables(source, code)):
                    return source.path
                if (
                    isinstance(code, cst.Assign)
                    and syntax.is_variable(code.value)
                    and saved & syntax.names_in(code.value)
                ):
                    saved.update(it.value for it in syntax.assigned_in(code) if isinstance(it, cst.Name))
    return None


def _operator_of(source: Source, node: cst.CSTNode) -> str:
    """Return the name of the torch operator that this call is sure to be, or an empty string."""
    if not isinstance(node, cst.Call) or any(arg.star for arg in node.args):
        return ""
    module, _, function = source.imported_as(node.func).rpartition(".")
    positional = [arg.value for arg in node.args if not arg.keyword]
    if module in ("torch", "torch.nn.functional"):
        name = function
    elif isinstance(node.func, cst.Attribute) and not function and source.text(node.func.value) != "self":
        # `net.relu(x)` is a layer, which may work in place, and `meter.mean()` may return a tensor that it keeps.
        name = node.func.attr.value
        if not (name in _ELEMENTWISE and all(map(_is_number, positional))) and not _is_tensor(source, node.func.value):
            return ""
    else:
        return ""
    flags = filter(None, (syntax.keyword(node, flag) for flag in ("out", "inplace", "requires_grad")))
    may_write = len(positional) > _INPLACE_AT.get(name, 99) or any(source.text(flag.value) != "False" for flag in flags)
    return name if name in _OPERATORS and not may_write else ""


def _is_number(node: cst.CSTNode) -> bool:
    return isinstance(node.expression if isinstance(node, cst.UnaryOperation) else node, (cst.Integer, cst.Float))


def _is_tensor(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the expression is sure to be a tensor, and never a number or `None`."""
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, _ARITHMETIC):
        has_tensor = _is_tensor(source, node.left) or _is_tensor(source, node.right)
        return has_tensor or isinstance(node.operator, cst.MatrixMultiply)
    if isinstance(node, cst.Subscript):  # as in `x[:, 0]`
        has_slice = any(isinstance(part.slice, cst.Slice) for part in node.slice)
        return (has_slice and len(node.slice) > 1) or _is_tensor(source, node.value)
    if isinstance(node, cst.Name):
        value = _only_value(source, node)
        return value is not None and _is_tensor(source, value)
    return bool(_operator_of(source, node))


def _is_read_tensor(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the expression is a tensor that an operator reads at once, so that a clone would serve as well."""
    operation = _operation_reading(source, node)
    others = [it for it in operation.children if node not in syntax.walk(it)] if operation else []
    if operation is None or not all(_has_no_effect(source, it) for it in others):
        return False
    if isinstance(operation, cst.Call):
        name, tensors = _operator_of(source, operation), [arg.value for arg in operation.args if not arg.keyword]
        if isinstance(operation.func, cst.Attribute) and not source.imported_as(operation.func):
            tensors = [operation.func.value, *tensors]
            name = name if name in _OF_TWO_TENSORS else "sum"
        if node in tensors[: 2 if name in _OF_TWO_TENSORS else name in _OF_ONE_TENSOR]:
            return True
    return isinstance(getattr(operation, "operator", None), cst.MatrixMultiply) or _is_tensor(source, node)


def _is_fresh_and_unshared(source: Source, variable: cst.Name) -> bool:
    """Return whether an operator has just made this variable's tensor, and no other code can have got hold of it."""
    value = _only_value(source, variable)
    is_arithmetic = isinstance(value, cst.BinaryOperation) and isinstance(value.operator, _ARITHMETIC)
    return value is not None and (_is_tensor(source, value) if is_arithmetic else bool(_operator_of(source, value)))


def _only_value(source: Source, variable: cst.Name) -> cst.BaseExpression | None:
    """Return what was last assigned to the variable on every path that leads here, if it has only been read since."""
    name, enclosing = variable.value, source.enclosing(variable)
    scope = next((outer for outer in enclosing if isinstance(outer, _SCOPES)), None)
    # Any function may reach a global, and an inner function may reach this one's variables.
    inner = (node for node in syntax.walk(scope or variable) if isinstance(node, (*_SCOPES, cst.Global, cst.Nonlocal)))
    is_shared = any(it is not scope and name in syntax.names_in(it) for it in inner)
    is_private = isinstance(scope, cst.FunctionDef) and not is_shared
    for node, parent in zip(enclosing, enclosing[1:]):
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
    """Return the operation that takes this expression as an operand, if that operation only reads it."""
    parent = source.parent(node)
    if isinstance(parent, cst.BinaryOperation):
        return parent if isinstance(parent.operator, _ARITHMETIC) else None
    if isinstance(parent, cst.AugAssign):
        is_read = node is parent.value and _is_tensor(source, node) and isinstance(parent.target, cst.Name)
        return parent if is_read else None
    if isinstance(parent, (cst.Arg, cst.Attribute)) and node is parent.value:
        call = source.parent(parent)
        return call if _operator_of(source, call) else None
    return None


def _is_only_read(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Attribute) and parent.attr.value in _METADATA | _VIEWS:
        return parent.attr.value in _METADATA or _is_only_read(source, source.parent(parent))
    return not isinstance(parent, cst.AugAssign) and _operation_reading(source, node) is not None


def _has_no_effect(source: Source, code: cst.CSTNode) -> bool:
    calls = syntax.find(code, cst.Call)
    is_known = (syntax.called_name(call) in _VIEWS | _METADATA or _operator_of(source, call) for call in calls)
    return all(is_known) and not syntax.suspends(code)
