"""The rule `input-not-in-graph` explains why an input of `torch.autograd.grad` "appears to not have been used"."""

from __future__ import annotations

import ast

from torch import Tensor

from gradsafe_plugins.loop.graph import MAX_NODES, leaf_of, nodes_in, roots_of
from gradsafe_plugins.rules.cut_graphs import CUT_TEXTS, cuts_to_report, leading_to, other_lines
from gradsafe_plugins.rules.rule import Backward, Faults, Rule, listed
from gradsafe_plugins.rules.torch_errors import RaisedFault, find_error
from gradsafe_plugins.source.graph_cuts import CutFinder
from gradsafe_plugins.source.losses import argument_of
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, module_of
from gradsafe_plugins.source.scopes import Expression
from gradsafe_plugins.source.syntax import dotted, last_name

# Each of these is a cause and its advice.
_MADE_LATE = (
    "this line makes it, and nothing is computed from it afterwards",
    "make the input before the forward, and compute the output from that very tensor. For a part or a view of a "
    "tensor, take the gradient with respect to the whole, and then index or reshape the result",
)
_UNUSED = (
    "its result, which this line makes, does not reach the output",
    "ask only for the parameters that this output uses. If the others are unused on purpose, pass "
    "`allow_unused=True`, and expect None for them",
)
_UNSEEN = (
    "gradsafe found no line that disconnects the two",
    "check that the forward is given this very tensor, and not a copy. Only if the output truly does not depend on it "
    "(a linear function's derivative does not depend on its input), pass `allow_unused=True`, and take None as zero",
)


class InputNotInGraph(Rule):
    """This rule reads the error's traceback, and does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        raised = find_error(error, "appears to not have been used in the graph")
        if raised is None:
            return
        inputs, tree = raised.given_to_autograd("inputs"), ModuleTree()
        unused = _not_in_graph(inputs, raised.given_to_autograd("outputs"))
        calls = (call for scope in raised.scopes()[:1] for call in scope.running_calls())
        call = next((call for call in calls if last_name(call.node) == "grad"), None)
        output = call and argument_of(call, 0, "outputs")
        given, name = _first_unused(call and argument_of(call, 1, "inputs"), inputs, unused)
        parameters = [id(item) for item in unused if id(item) in tree.owners]
        names = listed(list(tree.groups(parameters, self.loop.wiring.name_of)) or [name])
        cuts = cuts_to_report(CutFinder(leading_to(unused)).cuts_before(output)) if output and unused else []
        places = [cut.place for cut in cuts]
        if cuts:
            cause, advice = CUT_TEXTS[cuts[0].cause]
        elif parameters:
            # Name the last line that computed with them. `call_of` would name the call of their module instead.
            owners = {id(tree.owners[key][0]) for key in parameters}
            uses = [place for _, place in self.loop.origins.operations() if place[0] and id(module_of(place)) in owners]
            places = [uses[-1] if uses else None]
            cause, advice = _UNUSED[0] if uses else _UNSEEN[0], _UNUSED[1]
        else:
            places = [given and _made_and_never_used(given)]
            cause, advice = _MADE_LATE if places[0] else _UNSEEN
        message, backward = f"the output was not computed from {names}: {cause}", Backward(raised.place, 0)
        yield RaisedFault(self, places[0], message, advice, victims=other_lines(places), backward=backward)


def _not_in_graph(inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
    """Return the inputs from which the outputs were not computed, or [] if the graph is too large to tell."""
    nodes = set(nodes_in(roots_of(outputs)))
    leaves = set(map(id, map(leaf_of, nodes)))
    missing = [item for item in inputs if id(item) not in leaves and item.grad_fn not in nodes]
    return missing if len(nodes) < MAX_NODES else []


def _first_unused(
    given: Expression | None, inputs: list[Tensor], unused: list[Tensor]
) -> tuple[Expression | None, str]:
    """Return the expression and the name of the first unused input. `given` is the argument `inputs` in the source."""
    if not unused:
        return given, (given and dotted(given.node)) or "inputs"
    index, items = list(map(id, inputs)).index(id(unused[0])), getattr(given and given.node, "elts", ())
    if given and len(items) == len(inputs):
        given = given.at(items[index])
    name = dotted(given.node) if given else ""
    return given, name if given and name and given.value() is unused[0] else f"{name or 'inputs'}[{index}]"


def _made_and_never_used(given: Expression) -> Place | None:
    """Return the line that made an input, if no later line reads it. The call itself may make a slice or a view."""
    if isinstance(given.node, (ast.Call, ast.Subscript)):
        parts = (part for part in ast.walk(given.node) if isinstance(part, ast.expr) and part is not given.node)
        if any(issubclass(type(given.at(part).value()), Tensor) for part in parts):
            return given.place
    scope, name = given.scope, dotted(given.node)
    calls = [part for part in given.statement.parts if isinstance(part, ast.Call) and given.node in ast.walk(part)]
    if sum(dotted(part) == name for call in calls[-1:] for part in ast.walk(call)) > 1:
        return None  # the forward is among the same call's arguments
    assignments = scope.assignments(name, given) if name else []
    if not assignments:
        passed = scope.arguments.get(name)
        is_read = any(name in item.loaded for item in scope.statements if item is not given.statement)
        return _made_and_never_used(passed) if isinstance(passed, Expression) and not is_read else None
    made = assignments[0].value.statement
    later = scope.statements[scope.statements.index(made) + 1 : scope.statements.index(given.statement)]
    return None if any(name in item.loaded for item in later) else ([(scope.code, made.node.lineno)], None)
