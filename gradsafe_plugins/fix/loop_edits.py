"""These edits change the training loop: they move a step, a write, a backward or a forward, or pass `inputs=`.

Each rests on an assumption about what the author meant, so candidates.py offers them only as alternatives.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Callable, Iterator, Mapping, Sequence, cast

import libcst as cst

from gradsafe_plugins.fix import data_flow, syntax
from gradsafe_plugins.fix.data_flow import Part
from gradsafe_plugins.fix.syntax import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import BackwardCall, Expressions, Facts, Stack

_STEP_CAN_WAIT = "no code between the old place and the new one needs the stepped weights or changes that optimizer"
_BACKWARD_CAN_LEAD = "no code between the new place and the old one changes the gradient that this backward leaves"
_WRITE_CAN_WAIT = "no code between the old place and the new one needs the new values"
_ONLY_THESE = "this loss is meant to train only the listed parameters, also later in the run"
_CONSTANTS = {"zeros", "zeros_like", "new_zeros", "tensor", "list", "dict"}  # calls that are harmless to repeat


@dataclass
class Order:
    """An Order locates an overwrite and a later backward, as two statements of the one block that leads to both."""

    source: Source
    depth: int  # the index of the block's frame in both stacks
    culprit: cst.BaseStatement  # the innermost statement in that frame that leads to the overwrite
    block: cst.CSTNode
    body: list[cst.BaseStatement]  # the block's statements
    start: int  # the index in `body` of the statement that leads to the overwrite
    end: int  # the index in `body` of the statement that leads to the backward

    @classmethod
    def of(cls, workspace: Workspace, culprit: Stack, backward: Stack) -> Order:
        depth = next((depth for depth, (a, b) in enumerate(zip(culprit, backward)) if a != b), None)
        if depth is not None and culprit[depth][0] == backward[depth][0]:
            pairs = product(workspace.code_at(*culprit[depth]), workspace.code_at(*backward[depth]))
            for (source, first), (_, second) in pairs:
                above_first, above_second = source.enclosing(first), source.enclosing(second)
                block = next(node for node in above_first if node in above_second)
                if not isinstance(block, (cst.IndentedBlock, cst.Module)):
                    continue
                body: list[Any] = list(block.body)
                start, end = (body.index(above[above.index(block) - 1]) for above in (above_first, above_second))
                # A moved step could be skipped on a path that no trial takes.
                if start < end and any(map(_jumps_out, body[start : end + 1])):
                    raise NotTried("it would have to pass a `return`, `yield`, `break` or `continue`")
                if start < end:
                    return cls(source, depth, syntax.statement_of(source, first), block, body, start, end)
        raise NotTried("the line that overwrites does not stand above the backward in one block of code")

    def move(self, follows: Callable[[cst.BaseStatement], bool]) -> list[Change] | None:
        """Move the culprit and the statements that `follows` picks to after the backward, keeping their `if` tests."""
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
        """Remove the backward, and put its edited form before the culprit, with the `zero_grad()` calls above it."""
        first = self.start_of_clears(self.end)
        lifted, crossed = self.body[first : self.end + 1], self.body[self.start : first]
        if any(self._is_rebound(statement, by=crossed) for statement in lifted):
            return None
        moved = list(map(syntax.without_blank_lines, [*lifted[:-1], edited]))
        return [*(syntax.replaced(self.source, it) for it in lifted), syntax.inserted(self.source, crossed[0], moved)]

    def start_of_clears(self, position: int) -> int:
        """Return the index at which the `zero_grad()` calls just above `body[position]` begin, or else `position`."""
        while position - 1 > self.start:
            calls = syntax.find(self.body[position - 1], cst.Call)
            if set(map(syntax.called_name, calls)) != {"zero_grad"}:
                break
            own_step = self.source.text(calls[0].func).replace("zero_grad", "step")
            if own_step in self.source.text(self.body[position - 2]):
                break  # this `zero_grad()` belongs to the step above it
            position -= 1
        return position

    def _relocate(self, removed: list[cst.BaseStatement], moved: Sequence[cst.BaseStatement]) -> list[Change] | None:
        """Delete `removed` and put `moved` after the backward, or return None if a variable changes on the way."""
        crossed = [statement for statement in self.body[self.start + 1 : self.end + 1] if statement not in removed]
        if any(self._is_rebound(statement, by=crossed) for statement in moved):
            return None
        changes = [syntax.replaced(self.source, statement) for statement in removed]
        return [*changes, syntax.inserted(self.source, self.body[self.end], after=moved)]

    def _is_rebound(self, node: cst.CSTNode, by: Sequence[cst.BaseStatement]) -> bool:
        """Return whether `node` reads a variable that the statements in `by` assign."""
        read = {self.source.text(inner) for inner in syntax.walk(node) if syntax.is_variable(inner)}
        read -= {self.source.text(target) for loop in syntax.find(node, cst.For) for target in syntax.walk(loop.target)}
        return any(self.source.text(target) in read for line in by for target in syntax.assigned_in(line))


def move_write(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """Move an in-place operation after the backward that needs the old values."""
    order = Order.of(workspace, culprit, backward)
    assigns = any(isinstance(it.target, cst.Name) for it in syntax.find(order.culprit, cst.AssignTarget))
    if assigns or culprit[-1] in facts.used_writes:
        raise NotTried("its result is used before the backward")
    for changes in filter(None, (order.move(lambda _: False), order.move_whole())):
        yield Edit("move the in-place operation after the backward", changes, (_WRITE_CAN_WAIT,))
    raise NotTried("a variable that it needs is reassigned before the backward")


def move_step(workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack) -> Iterator[Edit]:
    """Move a step after the backward that was reported, and failing that, after the later ones too."""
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
    """Move a backward before the first of several steps, which may depend on each other and so cannot be moved."""
    order = Order.of(workspace, culprit, backward)
    guard = next(restrictions(workspace, facts.backwards, {backward: facts.steps.get(culprit, set())}))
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
    """Yield edits that move a step past the `crossed` backwards, with and without keeping their gradient from it."""
    source = order.source
    handles = {  # `opt` in `opt.step()` and in `scaler.step(opt)`
        source.text(node)
        for call in syntax.find(order.culprit, cst.Call)
        for node in [getattr(call.func, "value", None), *(arg.value for arg in call.args)]
        if isinstance(node, cst.CSTNode) and syntax.is_variable(node) and source.text(node) != "self"
    }
    modules = {call.names[number].module for call in crossed.values() for number in stepped & set(call.names)}

    def mentions(code: cst.CSTNode, variables: set[str]) -> bool:
        return any(syntax.is_variable(node) and source.text(node) in variables for node in syntax.walk(code))

    def finishes_step(statement: cst.BaseStatement) -> bool:
        """Return whether the statement steps a scheduler, updates a scaler, clears gradients or clips weights."""
        called = set(map(syntax.called_name, syntax.find(statement, cst.Call)))
        if any("backward" in name for name in called):
            return False
        is_own_clear = "zero_grad" in called and mentions(statement, handles)
        return is_own_clear or not called.isdisjoint({"step", "update", "clamp_", "clip_"})

    def belongs_to_step(statement: cst.BaseStatement) -> bool:
        clears = (f"{module}.zero_grad" for module in modules)
        return finishes_step(statement) or mentions(statement, {*handles, *clears})

    leaking = {stack: stepped for stack, call in crossed.items() if call.accumulates and call.reaches & stepped}
    guards: list[Edit] = []
    with contextlib.suppress(NotTried):
        guards += restrictions(workspace, crossed, leaking)
    moves = list(filter(None, map(order.move, (finishes_step, belongs_to_step))))
    for guard in (*guards[:1], Edit("", []), *guards[1:]):
        summary = ", and ".join(filter(None, ["move the step after the backward", guard.summary]))
        for changes in moves:
            yield Edit(summary, [*guard.changes, *changes], (_STEP_CAN_WAIT, *guard.assumptions))
    whole = order.move_whole()
    if whole and not any(map(finishes_step, order.body[order.start + 1 : order.end])):
        yield Edit("move the whole update after the backward", whole, (_STEP_CAN_WAIT,))


def _jumps_out(code: cst.CSTNode, exits: tuple[type, ...] = (cst.Return, cst.Yield, cst.Break, cst.Continue)) -> bool:
    """Return whether the code has a `return`, `yield`, `break` or `continue` that jumps out of it."""
    inner = (cst.Return, cst.Yield) if isinstance(code, (cst.For, cst.While)) else exits
    return isinstance(code, exits) or any(_jumps_out(child, inner) for child in code.children)


def restrictions(
    workspace: Workspace, calls: Mapping[Stack, BackwardCall], excluded: Mapping[Stack, set[int]]
) -> Iterator[Edit]:
    """Yield edits that keep the gradient of every backward in `excluded` away from the optimizers listed for it."""
    if not all(stack in calls and calls[stack].accumulates for stack in excluded):
        raise NotTried("the gradient comes from `torch.autograd.grad`")
    choices = {it[-1:]: list(_restrictions_at(workspace, it, calls[it], excluded[it])) for it in excluded}
    if choices and all(choices.values()):
        for rank in range(max(map(len, choices.values()))):
            chosen = [edits[min(rank, len(edits) - 1)] for edits in choices.values()]
            summary = ", ".join(dict.fromkeys(edit.summary for edit in chosen))
            assumptions = tuple(text for edit in chosen for text in edit.assumptions)
            yield Edit(summary, [change for edit in chosen for change in edit.changes], assumptions)
    raise NotTried("the backward has `inputs=` already, or no variable there names the parameters that it is meant for")


def parameter_lists(call: BackwardCall, excluded: set[int]) -> list[str]:
    """Return expressions for the parameters that a backward is meant to train, the likeliest first."""
    lists = []
    for optimizers in (call.last_before - excluded, call.reaches - excluded):
        parts = [_parameters(call.names.get(number, Expressions())) for number in sorted(optimizers)]
        if optimizers and all(parts):
            items = (part[len("list(") : -1] if part.startswith("list(") else part for part in parts)
            lists.append(parts[0] if len(parts) == 1 else f"[{', '.join('*' + item for item in items)}]")
    return list(dict.fromkeys(lists))


def _restrictions_at(workspace: Workspace, stack: Stack, call: BackwardCall, excluded: set[int]) -> Iterator[Edit]:
    """Yield edits that keep one backward's gradient from the `excluded` optimizers, by `inputs=` or by freezing."""
    found = list(workspace.code_at(*stack[-1])) if stack else []
    others = [call.names.get(number, Expressions()) for number in sorted(excluded)]
    # A line may hold several statements, and a framework may call backward under another name.
    for source, code in [it for it in found if any("backward" in name for name in syntax.names_in(it[1]))] or found:
        for invoked, parameters in product(syntax.find(code, cst.Call), parameter_lists(call, excluded)):
            if "backward" in syntax.called_name(invoked) and not syntax.keyword(invoked, "inputs"):
                change = Change(source, invoked, partial(syntax.with_keyword, name="inputs", value=parameters))
                yield Edit("pass inputs= to the backward", [change], (_ONLY_THESE,))
        # Reentrant checkpoints refuse inputs=, and the parameters that the loss is meant for may have no name here.
        if others and all(names.module and not names.has_frozen for names in others):
            before, after = ("".join(f"{n.module}.requires_grad_({flag})\n" for n in others) for flag in (False, True))
            if freezing := syntax.surround(source, code, before, after):
                frozen = " and ".join(f"`{names.module}`" for names in others)
                assumption = f"this loss is not meant to train {frozen}, of which you never freeze a part"
                yield Edit("freeze the other network during the backward", [freezing], (assumption,))


def _parameters(names: Expressions) -> str:
    """Return an expression for an optimizer's parameters without the frozen ones, which `inputs=` refuses."""
    if names.module:
        members = f"{names.module}.parameters()"
        return f"[p for p in {members} if p.requires_grad]" if names.has_frozen else f"list({members})"
    if names.optimizer:
        return f'[p for group in {names.optimizer}.param_groups for p in group["params"] if p.requires_grad]'
    return ""


def forward_again(
    workspace: Workspace, facts: Facts, culprit: Stack, backward: Stack, victims: Sequence[Stack]
) -> Iterator[Edit]:
    """Compute a loss after the step or the write, as SAC and SAM do. This changes the gradient.

    Statements that only this backward needs are moved, and those that something earlier reads are repeated.
    """
    order = Order.of(workspace, culprit, backward)
    source, parts = order.source, data_flow.parts_of(order.source, order.body)
    needed = data_flow.needed_by(parts, data_flow.running(source, parts, [backward[order.depth : order.depth + 1]]))
    stale = needed & data_flow.computed_from(parts, data_flow.running(source, parts, victims))
    again = {part for part in stale if part.position < order.start}
    if not again or again & data_flow.running(source, parts, [*facts.backwards, *facts.steps]):
        raise NotTried("the loss is not computed by statements of its own in the block that holds the backward")
    readers = (part.position for part in stale if part.position > order.start)
    place = order.start_of_clears(min(readers, default=order.end))
    again, moved = _plan(parts, again, place)

    staying = {part.node for part in parts if part not in moved}
    changes = [
        syntax.replaced(source, statement, [rest] if (rest := data_flow.reduced(statement, staying)) else [])
        for statement in (order.body[position] for position in sorted({part.position for part in moved}))
    ]
    added = [
        new
        if data_flow.reduced(statement, staying) is None
        else syntax.with_lines_above(new, [])  # a repeated statement's comments stay with the original
        for statement in order.body
        if (new := data_flow.reduced(statement, {part.node for part in again}))
    ]
    gap = [line for line in syntax.leading_lines(order.body[place]) if not line.comment]
    added[0] = syntax.with_lines_above(added[0], gap + syntax.leading_lines(syntax.without_blank_lines(added[0])))
    changes.append(syntax.inserted(source, order.body[place - 1], after=added))

    stepped = facts.steps.get(culprit, set())
    what, example = ("step", "the usual GAN loop") if stepped else ("write", "sharpness-aware training")
    summary = f"run the forward {'again ' * (again != moved)}after the {what}"
    meaning = f"this loss is meant to see the weights after the {what}, as in {example}, and not those before it"
    yield Edit(summary, changes, (meaning,), may_differ=True)
    if stepped:  # the new graph may leave gradient in an optimizer that has been cleared already
        with contextlib.suppress(NotTried):
            guard = next(restrictions(workspace, facts.backwards, {backward: stepped}))
            assumptions = (meaning, *guard.assumptions)
            yield Edit(f"{summary}, and {guard.summary}", [*changes, *guard.changes], assumptions, may_differ=True)


def _plan(parts: list[Part], again: set[Part], place: int) -> tuple[set[Part], set[Part]]:
    """Return the parts to run after the step or the write, and the subset that is moved there and not repeated.

    Every part must still read each variable from the part that assigned it before the edit.
    """
    end = Part(cst.Pass(), len(parts), frozenset(name for part in parts for name in part.writes), frozenset())
    wanted = {(reader, name): writer for reader, name, writer in data_flow.definitions([*parts, end])}
    earlier = [part for part in parts if part.position < place]
    staying = data_flow.needed_by(earlier, set(earlier) - again)
    edited = [*filter(staying.__contains__, earlier), *filter(again.__contains__, earlier), *parts[len(earlier) :], end]
    for reader, name, writer in data_flow.definitions(edited):
        if writer != (first := wanted[reader, name]):
            # A sum must start anew from `loss = 0`, but a batch must not be drawn again.
            calls = set(map(syntax.called_name, syntax.find(first.node, cst.Call))) if first else set()
            if first and first not in again and calls <= _CONSTANTS and reader in again:
                return _plan(parts, again | {first}, place)
            raise NotTried(f"`{name}` would have another value there")
    return again, again - staying
