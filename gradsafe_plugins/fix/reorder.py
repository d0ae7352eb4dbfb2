"""Edits that move a step or a write after the backward that needs the old values."""

from __future__ import annotations

import contextlib
from typing import Callable, Collection, Iterator, Sequence, cast

import libcst as cst

from gradsafe_plugins.fix import restrict, syntax
from gradsafe_plugins.fix.source import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import BackwardCall, Facts, Stack

Follows = Callable[[cst.BaseStatement], bool]

_STEP_CAN_WAIT = "no code between the old place and the new one needs the stepped weights or changes that optimizer"
_BACKWARD_CAN_LEAD = "no code between the new place and the old one changes the gradient that this backward leaves"
_WRITE_CAN_WAIT = "no code between the old place and the new one needs the new values"


class Order:
    """A culprit and a later backward, as two statements of the one block that leads to both."""

    def __init__(self, source: Source, depth: int, culprit: cst.CSTNode, backward: cst.CSTNode) -> None:
        self.source = source
        self.depth = depth  # of this frame in both stacks
        self.culprit = syntax.statement_of(source, culprit)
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
    def of(cls, workspace: Workspace, culprit: Stack, backward: Stack) -> Order:
        depth = next((depth for depth, (a, b) in enumerate(zip(culprit, backward)) if a != b), None)
        if depth is not None and culprit[depth][0] == backward[depth][0]:
            for source, first in workspace.code_at(*culprit[depth]):
                for order in (cls(source, depth, first, second) for second in source.code_at(backward[depth][1])):
                    if order.start < order.end:
                        # A moved step could be skipped on a path that no trial takes.
                        if any(map(_leaves, order.body[order.start : order.end + 1])):
                            raise NotTried("it would have to pass a `return`, `yield`, `break` or `continue`")
                        return order
        raise NotTried("the line that overwrites does not stand above the backward in one block of code")

    def move(self, follows: Follows) -> list[Change] | None:
        """Move the culprit, and the later statements that `follows` picks, under copies of their conditions."""
        current = self.culprit
        removed: list[cst.BaseStatement] = [current]
        moved = [syntax.without_blank_lines(current)]
        while True:
            block = self.source.parent(current)
            if not isinstance(block, (cst.IndentedBlock, cst.Module)):
                return None
            siblings = list(block.body)
            later = siblings[siblings.index(current) + 1 : self.end if block is self.block else None]
            removed += filter(follows, later)
            moved += map(syntax.without_blank_lines, filter(follows, later))
            if block is self.block:
                break
            owner = self.source.parent(block)
            current = syntax.statement_of(self.source, block)
            is_whole = owner is current and not getattr(owner, "orelse", None) and set(siblings) <= set(removed)
            if is_whole and not isinstance(owner, cst.Try):
                removed, moved = [current], [syntax.without_blank_lines(current)]
            elif isinstance(current, cst.If) and not self._is_rebound(current.test, by=[self.body[self.start]]):
                otherwise = cst.UnaryOperation(cst.Not(), syntax.bracketed(current.test))
                moved = [cst.If(current.test if owner is current else otherwise, cst.IndentedBlock(moved))]
            elif not isinstance(current, cst.With):
                return None
        return self._relocate(removed, moved)

    def move_whole(self) -> list[Change] | None:
        """Move the entire loop, `if` or `with` that holds the culprit."""
        whole = self.body[self.start]
        return self._relocate([whole], [syntax.without_blank_lines(whole)])

    def move_backward_up(self, edited: cst.BaseStatement) -> list[Change] | None:
        """Take the backward away, and put its edited form before the culprit, with the clears just above it."""
        first = self.start_of_clears(self.end)
        lifted, crossed = self.body[first : self.end + 1], self.body[self.start : first]
        if any(self._is_rebound(statement, by=crossed) for statement in lifted):
            return None
        moved = list(map(syntax.without_blank_lines, [*lifted[:-1], edited]))
        changes = [Change(self.source, statement, lambda _: cst.RemoveFromParent()) for statement in lifted]
        return [*changes, Change(self.source, crossed[0], lambda step: cst.FlattenSentinel([*moved, step]))]

    def start_of_clears(self, position: int) -> int:
        """Return where the `zero_grad()` calls begin that stand between the culprit and a statement, just above it."""
        while position - 1 > self.start:
            calls = syntax.find(self.body[position - 1], cst.Call)
            if set(map(syntax.called_name, calls)) != {"zero_grad"}:
                break
            if self.source.text(calls[0].func).replace("zero_grad", "step") in self.source.text(
                self.body[position - 2]
            ):
                break  # it finishes that step
            position -= 1
        return position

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


def move_write(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    order = Order.of(workspace, culprit, backward)
    assigns = any(isinstance(it.target, cst.Name) for it in syntax.find(order.culprit, cst.AssignTarget))
    if assigns or culprit[-1] in facts.used_writes:
        raise NotTried("its result is used before the backward")
    for changes in filter(None, (order.move(lambda _: False), order.move_whole())):
        yield Edit("move the in-place operation after the backward", changes, (_WRITE_CAN_WAIT,))
    raise NotTried("a variable that it needs is reassigned before the backward")


def move_step(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """Past the backward that was reported, and failing that, past the later ones too."""
    stepped = facts.steps.get(culprit, set())
    depth = Order.of(workspace, culprit, backward).depth
    callers, (file, line) = culprit[:depth], culprit[depth]
    nearby = (stack for stack in facts.backwards if stack[:depth] == callers and len(stack) > depth)
    later = sorted(stack for stack in nearby if stack[depth][0] == file and stack[depth][1] > line)
    for target in later:
        if target[depth] >= backward[depth]:
            crossed = {stack: facts.backwards[stack] for stack in later if stack[depth] <= target[depth]}
            yield from _moves(workspace, Order.of(workspace, culprit, target), crossed, stepped)
    raise NotTried("a variable that it needs is reassigned before the backward")


def move_backward(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """Before the first of several steps, which may depend on each other and so cannot be moved."""
    order = Order.of(workspace, culprit, backward)
    guard = next(restrict.restrictions(workspace, facts.backwards, {backward: facts.steps.get(culprit, set())}))
    statement = order.body[order.end]
    # The statement is copied to its new place, so the change inside it has to be made first.
    _, node, rewrite = guard.changes[0]
    if node in syntax.find(statement, cst.Call):
        edited = cast(cst.BaseStatement, statement.deep_replace(node, rewrite(node)))
        if changes := order.move_backward_up(edited):
            summary = f"move the backward before the steps, and {guard.summary}"
            yield Edit(summary, changes, (_BACKWARD_CAN_LEAD, *guard.assumptions))
    raise NotTried("it needs a variable that is assigned after the step, or takes no `inputs=`")


def _moves(workspace: Workspace, order: Order, crossed: dict[Stack, BackwardCall], stepped: set[int]) -> Iterator[Edit]:
    source = order.source
    step_calls = syntax.find(order.culprit, cst.Call)
    handles = {  # `opt` in `opt.step()` and in `scaler.step(opt)`
        source.text(node)
        for call in step_calls
        for node in [getattr(call.func, "value", None), *(arg.value for arg in call.args)]
        if isinstance(node, cst.CSTNode) and syntax.is_place(node) and source.text(node) != "self"
    }
    modules = {call.names[number].module for call in crossed.values() for number in stepped & set(call.names)}

    def finishes_step(statement: cst.BaseStatement) -> bool:
        """A scheduler, the scaler's update, a clear, or weight clipping."""
        called = set(map(syntax.called_name, syntax.find(statement, cst.Call)))
        if any("backward" in name for name in called):
            return False
        is_own_clear = "zero_grad" in called and _mentions(source, statement, handles)
        return is_own_clear or not called.isdisjoint({"step", "update", "clamp_", "clip_"})

    def belongs_to_step(statement: cst.BaseStatement) -> bool:
        clears = (f"{module}.zero_grad" for module in modules)
        return finishes_step(statement) or _mentions(source, statement, {*handles, *clears})

    leaking = {stack: stepped for stack, call in crossed.items() if call.accumulates and call.reaches & stepped}
    guards: list[Edit] = []
    with contextlib.suppress(NotTried):
        guards += restrict.restrictions(workspace, crossed, leaking)
    moves = list(filter(None, map(order.move, (finishes_step, belongs_to_step))))
    for guard in (*guards[:1], Edit("", []), *guards[1:]):
        summary = ", and ".join(filter(None, ["move the step after the backward", guard.summary]))
        for changes in moves:
            yield Edit(summary, [*guard.changes, *changes], (_STEP_CAN_WAIT, *guard.assumptions))
    whole = order.move_whole()
    if whole and not any(map(finishes_step, order.body[order.start + 1 : order.end])):
        yield Edit("move the whole update after the backward", whole, (_STEP_CAN_WAIT,))


def _leaves(code: cst.CSTNode, exits: tuple[type, ...] = (cst.Return, cst.Yield, cst.Break, cst.Continue)) -> bool:
    inner = (cst.Return, cst.Yield) if isinstance(code, (cst.For, cst.While)) else exits
    return isinstance(code, exits) or any(_leaves(child, inner) for child in code.children)


def _mentions(source: Source, code: cst.CSTNode, places: Collection[str]) -> bool:
    return any(syntax.is_place(node) and source.text(node) in places for node in syntax.walk(code))
