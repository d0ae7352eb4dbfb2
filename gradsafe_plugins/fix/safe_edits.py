"""Edits that cannot change what a program means. No tensor that it can see gets other values, aliases or a dtype."""

from __future__ import annotations

import operator
import re
from typing import Iterator, Tuple

import libcst as cst

from gradsafe_plugins.fix import at_write, operators, syntax
from gradsafe_plugins.fix.source import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import Facts, stack_at
from gradsafe_plugins.report.model import Finding
from gradsafe_plugins.report.roots import is_installed

Statement = Tuple[Source, cst.BaseStatement]

HOOKS = "torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)"

# With numbers for operands, these keep the dtype of their tensor, also under autocast.
_KEEP_DTYPE = (cst.AddAssign, cst.SubtractAssign, cst.MultiplyAssign, cst.DivideAssign)
_METHODS_THAT_KEEP_DTYPE = {"add_", "sub_", "mul_", "div_", "neg_", "abs_", "clamp_", "relu_", "sigmoid_", "tanh_"}
_SAVES_RESULT = re.compile(r"(Relu|Sigmoid|Tanh|Softmax|LogSoftmax|Exp|Sqrt|Rsqrt|Reciprocal)Backward\d*$")
_TORCH_IMPORT = re.compile(r"(\s*#.*\n)*\s*(from|import) torch\b")
_FORBIDS_HOOKS = re.compile(rb"(torch(\.| import .*\b)|\.(?=\w+\.))(func|jit|export)\b|functorch|torchscript|fullgraph")
_MAX_CLONED_LINES, _MAX_BLOCKS = 3, 2  # beyond these, one block further out reads better


def out_of_place(workspace: Workspace, finding: Finding) -> Iterator[Edit]:
    """`h += 1` -> `h = h + 1`, just after `h = x.relu()`."""
    reason = "the line that overwrites the tensor has no such form"
    for source, code in workspace.code_at(*stack_at(finding.culprit)[-1]) if finding.culprit else ():
        for edit in at_write.out_of_place(source, code):
            target, operands = _parts_of_write(code)
            if not isinstance(target, cst.Name) or not operators.is_fresh_and_unshared(source, target):
                reason = "the source does not show that the tensor is new and that nothing else holds it"
            elif not all(map(operators.is_number, operands)):
                reason = "the result might get another dtype"
            else:
                yield Edit(edit.summary, edit.changes)
    raise NotTried(reason)


def _parts_of_write(code: cst.CSTNode) -> tuple[cst.CSTNode | None, list[cst.CSTNode]]:
    if isinstance(code, cst.AugAssign):
        return code.target, [code.value if isinstance(code.operator, _KEEP_DTYPE) else code]
    call = code.value if isinstance(code, cst.Expr) else None
    if isinstance(call, cst.Call) and isinstance(call.func, cst.Attribute):
        is_known = syntax.called_name(call) in _METHODS_THAT_KEEP_DTYPE
        return call.func.value, [arg.value for arg in call.args] if is_known else [code]
    return None, []


def clones(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    """Of the result that an operator saves, or of an operand."""
    if len({(victim.file, victim.line) for victim in finding.victims}) > _MAX_CLONED_LINES:
        raise NotTried("the tensors are saved on too many lines")
    overwriting = workspace.code_at(*stack_at(finding.culprit)[-1]) if finding.culprit else ()
    written = {source.text(node) for source, code in overwriting for node in at_write.written_places(source, code)}
    for victim in finding.victims:
        is_in_library = is_installed(victim.file) and not all(is_installed(file) for file, _ in stack_at(victim))
        if is_in_library or (victim.module_class or "").startswith("torch."):
            continue
        for source, code in workspace.code_at(victim.file, victim.line):
            nodes = [
                it for it in syntax.walk(code) if isinstance(it, cst.BaseExpression) and not _is_cloned(source, it)
            ]
            if result := _SAVES_RESULT.match(victim.operation or ""):
                name = result[1].lower()
                groups = [[node] for node in nodes if operators.operator_of(source, node).replace("_", "") == name]
            elif (victim.file, victim.line) in facts.compiled:
                continue  # the compiler may drop the clone, or make it again in backward from the overwritten tensor
            else:
                groups = _operands(source, nodes, written)
            for group in groups:
                what = " and ".join(dict.fromkeys(syntax.abridged(source.text(node)) for node in group))
                yield Edit(f"clone {what}", [Change(source, node, syntax.cloned) for node in group])
    raise NotTried("the source does not show a torch operator that saves the tensor and only reads it")


def _operands(source: Source, nodes: list[cst.BaseExpression], written: set[str]) -> list[list[cst.BaseExpression]]:
    """The operands to clone together, the likeliest first. `z.t() @ z` saves one tensor twice."""
    read = [node for node in nodes if operators.is_read_tensor(source, node)]
    old = [node for node in read if not (operators.operator_of(source, node) or isinstance(node, cst.BinaryOperation))]
    named = [node for node in old if not written.isdisjoint(map(source.text, syntax.walk(node)))]
    return [named] if named else [[node for node in old if node.deep_equals(one)] for one in old[::-1][:3]]


def _is_cloned(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    return any(isinstance(it, cst.Attribute) and it.attr.value == "clone" for it in (parent, getattr(node, "func", 0)))


def hooks(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    """A `with` block around each statement that saves, and then around those that lead there."""
    if file := _backward_that_writes(workspace, facts.imported):
        raise NotTried(f"a backward in {file} writes to a saved tensor, and would then write to its copy")
    # Such code cannot run under hooks, and may first meet the model at the end of training.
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
    depths = range(max(map(len, chains)))
    levels = [{chain[min(depth, len(chain) - 1)] for chain in chains} for depth in depths]
    write = syntax.abridged(finding.culprit.source.partition("#")[0]) if finding.culprit else ""
    writer = f"`{write}`" if write and write.isascii() and write.isprintable() else "a later line"
    comment = f"# Save copies for backward, since {writer} overwrites the originals before it runs."
    for level in sorted(levels, key=lambda level: max(len(_blocks(level)), _MAX_BLOCKS)):
        yield Edit("save copies in a `with` block", in_blocks(level, HOOKS, comment))


def in_blocks(statements: set[Statement], manager: str, comment: str = "") -> list[Change]:
    """Put statements under one of torch's context managers."""
    return [change for block in _blocks(statements) for change in _wrap(block, manager, comment)]


def statements_at(workspace: Workspace, file: str, line: int) -> list[Statement]:
    """The one on that line, unless a block around it would miss its saves or stay open while other code runs."""
    for source, code in workspace.code_at(file, line):
        statement = syntax.statement_of(source, code)
        while isinstance(statement, cst.If) and isinstance(source.parent(statement), cst.If):  # an `elif`
            statement = syntax.statement_of(source, source.parent(statement))
        has_torch = source.binds(statement, "torch") in ("torch", None)
        if has_torch and not isinstance(statement, cst.FunctionDef) and not syntax.suspends(statement):
            return [(source, statement)]
    return []


def _blocks(chosen: set[Statement]) -> list[list[Statement]]:
    """Neighbours go into one block."""
    blocks: list[list[Statement]] = []
    for source, statement in sorted(chosen, key=lambda it: (it[0].path, it[0].line(it[1]))):
        siblings = source.parent(statement).children
        if blocks and blocks[-1][-1][1] in siblings[: siblings.index(statement)][-1:]:
            blocks[-1].append((source, statement))
        elif not any((source, outer) in chosen for outer in source.lineage(statement)[1:]):
            blocks.append([(source, statement)])
    return blocks


def _wrap(block: list[Statement], manager: str, comment: str) -> list[Change]:
    (source, first), *others = block
    opening = cst.ensure_type(cst.parse_statement(f"with {manager}:\n    pass"), cst.With)
    above = syntax.leading_lines(first) + ([cst.EmptyLine(comment=cst.Comment(comment))] if comment else [])
    body = cst.IndentedBlock([syntax.led_by(first, []), *(statement for _, statement in others)])
    new: list[cst.BaseStatement] = [opening.with_changes(leading_lines=above, body=body)]
    changes = [Change(source, statement, lambda _: cst.RemoveFromParent()) for _, statement in others]
    if source.binds(first, "torch") is None:
        # Not at the top of the file: what a script does before it imports torch may matter.
        importing = cst.parse_statement("import torch")
        earlier = (line for line in source.module.body if source.line(line) < source.line(first))
        neighbour = next((it for it in earlier if _TORCH_IMPORT.match(source.text(it))), source.lineage(first)[-2])
        if neighbour is first:
            new.insert(0, importing)
        else:
            changes.append(Change(source, neighbour, lambda line: syntax.preceded_by(importing, line)))
    return [Change(source, first, lambda _: cst.FlattenSentinel(new)), *changes]


def _backward_that_writes(workspace: Workspace, files: list[str]) -> str | None:
    """Return a file with a custom Function that updates what it has saved. A copy would take that update."""
    for source in filter(None, (workspace.source(it) for it in files if b"saved_tensors" in workspace.contents(it))):
        for function in syntax.find(source.module, cst.FunctionDef):
            saved = {"saved_tensors"}
            for code in (node for node in syntax.walk(function) if isinstance(node, cst.BaseSmallStatement)):
                if any(saved & syntax.names_in(place) for place in at_write.written_places(source, code)):
                    return source.path
                if isinstance(code, cst.Assign) and syntax.is_place(code.value) and saved & syntax.names_in(code.value):
                    saved.update(it.value for it in syntax.assigned_in(code) if isinstance(it, cst.Name))
    return None
