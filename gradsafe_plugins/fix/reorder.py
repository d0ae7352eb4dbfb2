"""Edits that move a step or a write after the backward that needs the old values."""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterator, Sequence

import libcst as cst

from gradsafe_plugins.fix import restrict, syntax
from gradsafe_plugins.fix.source import Change, Edit, Source, Workspace
from gradsafe_plugins.fix.trial import BackwardCall, Facts, Stack

Follows = Callable[[cst.BaseStatement], bool]

# Calls that look at no tensor but those that their statement names.
_PLAIN_CALLS = frozenset(
    {"print", "format", "len", "int", "float", "str", "round", "item", "mean", "sum", "append", "zero_grad", "time"}
    | {"info", "debug", "warning", "log", "write", "add_scalar", "set_description", "set_postfix", "get_last_lr"}
)
# Calls that may name a network or its optimizer on either side of the step.
_UNAWARE_OF_STEP = re.compile(r"backward|requires_grad|toggle_optimizer|freeze|^(train|eval|list|parameters)$")


class Order:
    """A culprit and a later backward, as two statements of the one block that leads to both."""

    def __init__(self, source: Source, depth: int, culprit: cst.CSTNode, backward: cst.CSTNode) -> None:
        self.source = source
        self.depth = depth  # of this frame in both stacks
        self.culprit = syntax.statement_of(source, culprit)
        self.backward = backward
        above_culprit, above_backward = source.lineage(culprit), source.lineage(backward)
        self.block = next(node for node in above_culprit if node in above_backward)
        self.body: list[cst.BaseStatement] = []
        self.start = self.end = 0
        if isinstance(self.block, (cst.IndentedBlock, cst.Module)):
            self.body = list(self.block.body)
            self.start, self.end = (
                next(index for index, statement in enumerate(self.body) if statement in above)
                for above in (above_culprit, above_backward)
            )

    @classmethod
    def of(cls, workspace: Workspace, culprit: Stack, backward: Stack) -> Order | None:
        depth = next((depth for depth, (a, b) in enumerate(zip(culprit, backward)) if a != b), None)
        if depth is None or culprit[depth][0] != backward[depth][0]:
            return None
        for source, first in workspace.code_at(*culprit[depth]):
            for second in source.code_at(backward[depth][1]):
                order = cls(source, depth, first, second)
                if order.start < order.end and not order._may_leave_early():
                    return order
        return None

    def _may_leave_early(self) -> bool:
        """Then a moved step could be skipped on a path that no trial takes."""
        for statement in self.body[self.start : self.end + 1]:
            for node in syntax.walk(statement):
                if isinstance(node, (cst.Return, cst.Yield, cst.Break, cst.Continue)):
                    ends_at = (
                        (cst.For, cst.While) if isinstance(node, (cst.Break, cst.Continue)) else (cst.FunctionDef,)
                    )
                    above = self.source.lineage(node)
                    if not any(isinstance(outer, ends_at) for outer in above[: above.index(statement) + 1]):
                        return True
        return False

    def move(self, follows: Follows) -> list[Change] | None:
        """Move the culprit, and the later statements that `follows` picks, under copies of their conditions."""
        current = self.culprit
        removed: list[cst.BaseStatement] = [current]
        moved = [_without_blank_lines(current)]
        while True:
            block = self.source.parent(current)
            if not isinstance(block, (cst.IndentedBlock, cst.Module)):
                return None
            siblings = list(block.body)
            later = siblings[siblings.index(current) + 1 : self.end if block is self.block else None]
            removed += filter(follows, later)
            moved += map(_without_blank_lines, filter(follows, later))
            if block is self.block:
                break
            owner = self.source.parent(block)
            current = syntax.statement_of(self.source, block)
            is_whole = owner is current and not getattr(owner, "orelse", None) and set(siblings) <= set(removed)
            if is_whole and not isinstance(owner, cst.Try):
                removed, moved = [current], [_without_blank_lines(current)]
            elif isinstance(current, cst.If) and not self._is_rebound(current.test, by=[self.body[self.start]]):
                test = (
                    current.test if owner is current else cst.UnaryOperation(cst.Not(), syntax.bracketed(current.test))
                )
                moved = [cst.If(test, cst.IndentedBlock(moved))]
            elif not isinstance(current, cst.With):
                return None
        return self._relocate(removed, moved)

    def move_whole(self) -> list[Change] | None:
        """Move the entire loop, `if` or `with` that holds the culprit."""
        whole = self.body[self.start]
        return self._relocate([whole], [_without_blank_lines(whole)])

    def must_run(self, could_notice: Callable[[cst.CSTNode], bool]) -> set[tuple[str, int]]:
        """The conditional statements that a move passes. The comparison speaks for them only if they ran."""
        lines = set()
        passed = self.body[self.start + 1 : self.end + 1]
        for statement in (*passed, *self.functions_behind(passed)):
            for small in syntax.find(statement, cst.BaseSmallStatement):  # type: ignore[type-abstract]
                holder = self.source.parent(small)
                if holder is not statement and could_notice(small):
                    shares_line = isinstance(holder, cst.SimpleStatementSuite)
                    lines.add(self.source.line(small) * (-1 if shares_line else 1))
                branches = (part for choice in syntax.find(small, cst.IfExp) for part in (choice.body, choice.orelse))
                lines.update(-self.source.line(branch) for branch in branches if could_notice(branch))
        return {(self.source.path, line) for line in lines}

    def functions_behind(self, statements: Sequence[cst.BaseStatement]) -> list[cst.FunctionDef]:
        """Those of this file that the statements may call, at any depth."""
        around = self.source.lineage(self.block)
        functions = [node for node in syntax.find(self.source.module, cst.FunctionDef) if node not in around]
        found = list(statements)
        for code in found:  # grows while it is read
            called = _called_in(code) - {"step"}
            found += [function for function in functions if function.name.value in called and function not in found]
        return [code for code in found[len(statements) :] if isinstance(code, cst.FunctionDef)]

    def uses(self, statement: cst.BaseStatement, words: set[str]) -> bool:
        """Whether it, or a function behind it, does something with these names that a step could matter to."""
        for code in (statement, *self.functions_behind([statement])):
            parts = [node for node in syntax.walk(code) if isinstance(node, cst.BaseSmallStatement)]
            for part in (*parts, *syntax.find(code, cst.For)):
                head = part.iter if isinstance(part, cst.For) else part
                keys = (index.value for index in syntax.find(head, cst.Index))
                named = syntax.names_in(head) | {key.raw_value for key in keys if isinstance(key, cst.SimpleString)}
                if named & words and _may_notice_step(part):
                    return True
        return False

    def _relocate(self, removed: list[cst.BaseStatement], moved: Sequence[cst.BaseStatement]) -> list[Change] | None:
        crossed = [statement for statement in self.body[self.start + 1 : self.end + 1] if statement not in removed]
        if any(self._is_rebound(statement, by=crossed) for statement in moved):
            return None
        changes = [Change(self.source, statement, lambda _: cst.RemoveFromParent()) for statement in removed]
        return [*changes, Change(self.source, self.body[self.end], lambda last: cst.FlattenSentinel([last, *moved]))]

    def _is_rebound(self, node: cst.CSTNode, by: Sequence[cst.BaseStatement]) -> bool:
        """Whether `node` reads a variable that those statements assign."""
        read = {self.source.text(inner) for inner in syntax.walk(node) if syntax.is_place(inner)}
        read -= {self.source.text(target) for loop in syntax.find(node, cst.For) for target in syntax.walk(loop.target)}
        return any(self.source.text(target) in read for line in by for target in syntax.assigned_in(line))


def move_write(workspace: Workspace, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    order = Order.of(workspace, culprit, backward)
    # An assignment's result is probably needed before the backward.
    if order is None or any(isinstance(a.target, cst.Name) for a in syntax.find(order.culprit, cst.AssignTarget)):
        return
    source = order.source
    places = (node for node in syntax.walk(order.body[order.start]) if syntax.is_place(node))
    named = {source.text(node) for node in places if not syntax.is_library(source, node)} - {"self"}

    def could_notice(code: cst.CSTNode) -> bool:
        return _mentions(source, code, named) or not _called_in(code) <= _PLAIN_CALLS

    for changes in (order.move(_never), order.move_whole()):
        if changes:
            yield Edit("move the write after the backward", changes, must_run=order.must_run(could_notice))


def move_step(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """Past the backward that was reported, and failing that, past the later ones too."""
    stepped = facts.steps.get(culprit, set())
    first = Order.of(workspace, culprit, backward)
    if first is None:
        return
    depth = first.depth
    file, line = culprit[depth]
    later = {
        stack: call
        for stack, call in facts.backwards.items()
        if stack[:depth] == culprit[:depth]
        and len(stack) > depth
        and stack[depth][0] == file
        and stack[depth][1] > line
    }
    for target in sorted(later, key=lambda stack: stack[depth]):
        order = Order.of(workspace, culprit, target) if target[depth] >= backward[depth] else None
        if order:
            crossed = {stack: call for stack, call in later.items() if stack[depth] <= target[depth]}
            yield from _moves(workspace, order, crossed, stepped)


def gradient_first(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """For optimizers that share parameters: one `.grad` cannot hold both gradients until both have stepped."""
    order, call = Order.of(workspace, culprit, backward), facts.backwards.get(backward)
    if order is None or call is None or not isinstance(order.backward, cst.Expr):
        return
    source, invoked = order.source, order.backward.value
    if not (isinstance(invoked, cst.Call) and isinstance(invoked.func, cst.Attribute)):
        return
    losses = [arg.value for arg in invoked.args if not arg.keyword] or [invoked.func.value]
    lists = restrict.parameter_lists(call, facts.steps.get(culprit, set()), source)
    if not lists or "backward" not in syntax.called_name(invoked) or "torch" not in syntax.imported_names(source):
        return
    grads, parameter, grad = (syntax.unused_name(source, name) for name in ("grads", "param", "grad"))
    retain = ", retain_graph=True" if syntax.keyword(invoked, "retain_graph") else ""
    early = f"{grads} = torch.autograd.grad({source.text(losses[0])}, {lists[0]}, allow_unused=True{retain})"
    late = cst.parse_statement(
        f"for {parameter}, {grad} in zip({lists[0]}, {grads}):\n"
        f"    if {grad} is not None:\n"
        f"        {parameter}.grad = {grad}.clone() if {parameter}.grad is None else {parameter}.grad + {grad}\n"
    )
    line = syntax.statement_of(source, order.backward)
    insertion = syntax.surround(source, order.body[order.start], early)
    if (
        insertion
        and line is order.body[order.end]
        and isinstance(line, cst.SimpleStatementLine)
        and len(line.body) == 1
    ):
        replacement = Change(source, line, lambda old: _in_place_of(old, late))
        parts = {source.text(node) for node in syntax.walk(losses[0]) if syntax.is_place(node)}
        passed = order.body[order.start : order.end]
        assigned = (node for code in (*passed, *order.functions_behind(passed)) for node in syntax.assigned_in(code))
        # A term that is added after the step would be lost, and its weight may be 0 so far.
        if parts.isdisjoint(map(source.text, assigned)):
            yield Edit("compute the second gradient before the step", [insertion, replacement])


def _moves(workspace: Workspace, order: Order, crossed: dict[Stack, BackwardCall], stepped: set[int]) -> Iterator[Edit]:
    source = order.source
    step_calls = syntax.find(order.culprit, cst.Call)
    handles = {  # `opt` in `opt.step()` and in `scaler.step(opt)`
        source.text(node)
        for call in step_calls
        for node in [getattr(call.func, "value", None), *(arg.value for arg in call.args)]
        if isinstance(node, cst.CSTNode) and syntax.is_place(node) and source.text(node) != "self"
    }

    known = [call.names[number] for call in crossed.values() for number in stepped & set(call.names)]
    stepped_modules = {names.module for names in known}
    network_words = {word for names in known for word in names.network_words}
    optimizer_words = {word for names in known for word in names.optimizer_words}

    def mentions_optimizer(statement: cst.BaseStatement) -> bool:
        return _mentions(source, statement, handles)

    def finishes_step(statement: cst.BaseStatement) -> bool:
        """A scheduler, the scaler's update, a clear, or weight clipping."""
        called = _called_in(statement)
        if any("backward" in name for name in called):
            return False
        is_own_clear = "zero_grad" in called and mentions_optimizer(statement)
        return is_own_clear or not called.isdisjoint({"step", "update", "clamp_", "clip_"})

    def belongs_to_step(statement: cst.BaseStatement) -> bool:
        return (
            finishes_step(statement)
            or mentions_optimizer(statement)
            or (order.uses(statement, optimizer_words) and not order.uses(statement, network_words))
            or _only_clears(statement, source, stepped_modules)
        )

    def passes_a_use(follows: Follows) -> bool:
        """Even one that ran proves nothing: a schedule or a loss weight may take effect later."""
        between = order.body[order.start + 1 : order.end]
        passed = (*(statement for statement in between if not follows(statement)), order.body[order.end])
        return any(order.uses(statement, network_words | optimizer_words) for statement in passed)

    leaking = {stack: stepped for stack, call in crossed.items() if call.accumulates and call.reaches & stepped}
    guards = list(restrict.restrictions(workspace, {stack: crossed[stack] for stack in leaking}, leaking))
    safe = (follows for follows in (finishes_step, belongs_to_step) if not passes_a_use(follows))
    moves = list(filter(None, map(order.move, safe)))

    def uses_weights(code: cst.CSTNode) -> bool:
        return _mentions(source, code, stepped_modules) and not _called_in(code) <= {"zero_grad", "train", "eval"}

    def edit(summary: str, changes: list[Change], guard: Edit | None = None) -> Edit:
        must_run = order.must_run(uses_weights)
        if guard:
            return Edit(f"{summary}, and {guard.summary}", [*guard.changes, *changes], False, must_run | guard.must_run)
        return Edit(summary, changes, must_run=must_run)

    for changes in moves:
        for guard in guards[:1]:
            yield edit("move the step after the backward", changes, guard)
        yield edit("move the step after the backward", changes)
    for guard in guards[1:]:
        for changes in moves:
            yield edit("move the step after the backward", changes, guard)
    whole = order.move_whole()
    if whole and not any(map(finishes_step, order.body[order.start + 1 : order.end])) and not passes_a_use(_never):
        yield edit("move the whole update after the backward", whole)


def _never(statement: cst.BaseStatement) -> bool:
    return False


def _may_notice_step(code: cst.CSTNode) -> bool:
    """All but logging, clearing, freezing and the backward itself."""
    targets = syntax.assigned_in(code)
    written = [node for node in targets if isinstance(node, (cst.Attribute, cst.Subscript))]
    if any("requires_grad" not in syntax.names_in(node) for node in written):
        return True
    if isinstance(code, (cst.Assign, cst.AugAssign)) and not written and not syntax.is_place(code.value):
        return True  # as `loss += critic.weight.sum()`
    return any(not _UNAWARE_OF_STEP.search(name) for name in _called_in(code) - _PLAIN_CALLS)


def _mentions(source: Source, code: cst.CSTNode, places: Collection[str | None]) -> bool:
    return any(syntax.is_place(node) and source.text(node) in places for node in syntax.walk(code))


def _called_in(code: cst.CSTNode) -> set[str]:
    return {syntax.called_name(call) for call in syntax.find(code, cst.Call)}


def _only_clears(statement: cst.BaseStatement, source: Source, modules: set[str | None]) -> bool:
    return any(
        source.text(call.func) == f"{name}.zero_grad" for call in syntax.find(statement, cst.Call) for name in modules
    )


def _without_blank_lines(statement: cst.BaseStatement) -> cst.BaseStatement:
    comments: Sequence[cst.EmptyLine] = [line for line in syntax.leading_lines(statement) if line.comment]
    return syntax.led_by(statement, comments)


def _in_place_of(old: cst.SimpleStatementLine, new: cst.BaseStatement) -> cst.BaseStatement:
    comment = old.trailing_whitespace.comment
    return syntax.led_by(new, [*old.leading_lines, *([cst.EmptyLine(comment=comment)] if comment else [])])
