"""These edits make a network's output a constant: `no_grad` for a target network, and `detach()` for another agent.

They may change the gradient, so candidates.py offers them only as alternatives.
"""

from __future__ import annotations

import re
from functools import partial
from itertools import chain, count, takewhile
from typing import Any, Iterator

import libcst as cst

from gradsafe_plugins.fix import data_flow, safe_edits, syntax
from gradsafe_plugins.fix.loop_edits import Order
from gradsafe_plugins.fix.syntax import Change, Edit, NotTried, Source, Workspace
from gradsafe_plugins.fix.trial import Facts, Stack, stack_at
from gradsafe_plugins.report.model import Finding

_JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack")
_METADATA = ("shape", "size", "dim", "device", "dtype", "detach", "data", "item")
_LEVELS = 3  # how many frames, from the outermost, are searched for the call of a target network
_detached = partial(syntax.called, "detach")
OWN_AGENT_ONLY = "each loss is meant to train only its own agent, for which the others' outputs are constants"


def no_grad(workspace: Workspace, finding: Finding) -> Iterator[Edit]:
    """Compute a target under `no_grad`, or detach it. The gradient may change only if just that call is affected."""
    shared = set(stack_at(finding.backward)[:-1])
    stacks = [[line for line in stack_at(victim) if line not in shared] for victim in finding.victims]
    names = {name for victim in finding.victims for name in re.findall(r"\w+", victim.module or "")}
    for depth in range(min(_LEVELS, *map(len, stacks)) if stacks else 0):
        statements = {it for stack in stacks for it in safe_edits.statements_at(workspace, *stack[depth])}
        changes = safe_edits.in_blocks(statements, "torch.no_grad()")
        calls = [
            (source, call)
            for source, statement in sorted(statements, key=lambda it: it[0].line(it[1]))
            for call in syntax.find(statement, cst.Call)
            if _callee(call) in names
        ]
        are_alone = bool(calls) and all(isinstance(source.parent(call), cst.Assign) for source, call in calls)
        network = " or ".join(sorted({f"`{source.text(call.func)}`" for source, call in calls})) or "that network"
        meaning = f"no gradient is meant to flow through {network}, which no optimizer trains: a target is a constant"
        if changes:
            yield Edit("compute the target under no_grad", changes, (meaning,), may_differ=are_alone)
        if calls and not are_alone:
            changes = [Change(source, call, _detached) for source, call in calls]
            yield Edit("detach the target", changes, (meaning,), may_differ=True)
    raise NotTried("no statement that runs the network can be put in a `with` block")


def detach_other_agents(workspace: Workspace, backward: Stack) -> Iterator[Edit]:
    """Detach the other agents' outputs, in a loop that updates one agent after another from their joined outputs."""
    for source, code in chain.from_iterable(workspace.code_at(*line) for line in backward[::-1]):
        for loop in (node for node in source.enclosing(code) if isinstance(node, cst.For)):
            yield from _in_loop(source, loop)
    raise NotTried("the source does not show where the agents' outputs are joined")


def _in_loop(source: Source, loop: cst.For) -> Iterator[Edit]:
    """Yield an edit for each `cat` or `stack` of the agents' outputs, which detaches all but the current agent's."""
    scope = next(it for it in source.enclosing(loop) if isinstance(it, (cst.FunctionDef, cst.Module)))
    index, numbering = _index_of(source, loop, scope)
    number, output = _unused("i", scope), _unused("out", scope)

    def only_own(call: cst.Call, outputs: str = "") -> cst.Call:
        chosen = f"{output} if {number} == {index} else {output}.detach()"
        each = f"for {number}, {output} in enumerate({outputs or source.text(call.args[0].value)})"
        return _with_outputs(call, f"[{chosen} {each}]")

    found = [[Change(source, call, only_own)] for call in _joins_in(loop.body)]
    earlier = list(takewhile(lambda it: it is not loop, source.parent(loop).children))
    # The outputs may also be joined above the loop. That line then moves into the loop.
    while earlier and isinstance(first := loop.body.body[0], cst.BaseStatement):
        line = earlier.pop()
        targets = [it.value for it in syntax.assigned_in(line) if isinstance(it, cst.Name)]
        if not isinstance(line, cst.SimpleStatementLine) or len(targets) != 1:
            continue
        for call in _joins_in(line)[:1] if targets[0] in syntax.names_in(loop.body) else ():
            listed = _listed(call.args[0].value)
            outputs = source.text(listed) if syntax.is_variable(listed) else _unused(f"{targets[0]}_parts", scope)
            kept: list[Any] = []
            if not syntax.is_variable(listed):  # the networks must still run only once
                assignment = cst.Assign([cst.AssignTarget(cst.Name(outputs))], syntax.bracketed(listed))
                kept.append(cst.SimpleStatementLine([assignment]))
            between = source.parent(loop).children[len(earlier) + 1 :]
            if any(targets[0] in syntax.names_in(it) for it in takewhile(lambda it: it is not loop, between)):
                kept.append(line.deep_replace(call, _with_outputs(call, outputs)))
            joined: Any = line.deep_replace(call, only_own(call, outputs))
            kept = [syntax.with_lines_above(it, () if at else line.leading_lines) for at, it in enumerate(kept)]
            joined = syntax.with_lines_above(joined, []) if kept else syntax.without_blank_lines(joined)
            found.append([syntax.replaced(source, line, kept), syntax.inserted(source, first, [joined])])
    for changes in found:
        yield Edit("detach the other agents' outputs", [*changes, *numbering], (OWN_AGENT_ONLY,), may_differ=True)


def _index_of(source: Source, loop: cst.For, scope: cst.CSTNode) -> tuple[str, list[Change]]:
    """Return the variable that counts a loop's passes, and the change that adds it if there is none."""
    kind = syntax.called_name(loop.iter) if isinstance(loop.iter, cst.Call) and len(loop.iter.args) == 1 else ""
    if kind == "range":
        return source.text(loop.target), []
    if kind == "enumerate" and isinstance(loop.target, cst.Tuple):
        return source.text(loop.target.elements[0].value), []
    name = _unused("index", scope)
    target = cst.parse_expression(f"{name}, {source.text(syntax.bracketed(loop.target))}")
    counted = cst.Call(cst.Name("enumerate"), [cst.Arg(syntax.bracketed(loop.iter))])
    return name, [Change(source, loop, lambda updated: updated.with_changes(target=target, iter=counted))]


def detach_shared(workspace: Workspace, facts: Facts, finding: Finding) -> Iterator[Edit]:
    """Detach an output where a later loss reads it, if an earlier loss has already trained what computed it."""
    backward = stack_at(finding.backward)
    order = Order.of(workspace, stack_at(finding.culprit), backward)
    source, parts = order.source, data_flow.parts_of(order.source, order.body[: order.end + 1])
    backwards = data_flow.running(source, parts, facts.backwards)
    earlier = data_flow.needed_by(parts, (part for part in backwards if part.position <= order.start))
    later = data_flow.needed_by(parts, (part for part in backwards if part.position == order.end))
    shared = earlier & data_flow.computed_from(parts, data_flow.running(source, parts, map(stack_at, finding.victims)))
    reads = [
        node
        for reader, name, writer in data_flow.definitions(parts)
        if writer in shared and reader in later - earlier and name not in reader.writes
        for node in syntax.variables_in(reader.node)
        if source.text(node) == name and getattr(getattr(source.parent(node), "attr", 0), "value", 0) not in _METADATA
    ]
    if reads:
        what = " and ".join(dict.fromkeys(map(source.text, reads)))
        assumption = f"the later loss is not meant to train what computed `{what}`, and takes it as a constant"
        yield Edit(f"detach {what}", [Change(source, node, _detached) for node in reads], (assumption,))


def _joins_in(code: cst.CSTNode) -> list[cst.Call]:
    calls = syntax.find(code, cst.Call)
    return [call for call in calls if syntax.called_name(call) in _JOINS and call.args and not call.args[0].star]


def _listed(node: cst.BaseExpression) -> cst.BaseExpression:
    """Return `moves` for `[move for move in moves]`, and any other expression as it is."""
    if isinstance(node, cst.ListComp) and node.elt.deep_equals(node.for_in.target) and not node.for_in.ifs:
        return node.for_in.iter
    return node


def _with_outputs(call: cst.Call, outputs: str) -> cst.Call:
    return call.with_changes(args=[call.args[0].with_changes(value=cst.parse_expression(outputs)), *call.args[1:]])


def _callee(call: cst.Call) -> str:
    """Return `critic` for `self.critic(x)` and for `self.critic.forward(x)`."""
    if isinstance(call.func, cst.Attribute) and call.func.attr.value == "forward":
        return syntax.called_name(cst.Call(call.func.value))
    return syntax.called_name(call)


def _unused(name: str, scope: cst.CSTNode) -> str:
    """Return `name`, with a number added if the scope already uses it."""
    taken = syntax.names_in(scope)
    return next(it for it in chain([name], (f"{name}{number}" for number in count(2))) if it not in taken)
