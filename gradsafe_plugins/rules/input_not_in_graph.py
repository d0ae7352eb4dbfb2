"""`torch.autograd.grad` was asked about an input from which its output was not computed, and that ended the run."""

from __future__ import annotations

import ast

from torch import Tensor

from gradsafe_plugins._torch.engine import Node
from gradsafe_plugins.loop.graph import MAX_NODES, leaf_of, nodes_in, roots_of
from gradsafe_plugins.rules.cut_graphs import EXPLANATIONS, leading_to, other_lines, seen_cuts
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, listed
from gradsafe_plugins.source.graph_cuts import CutFinder
from gradsafe_plugins.source.losses import argument_of
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.places import Place, module_of
from gradsafe_plugins.source.scopes import Expression, Scope
from gradsafe_plugins.source.syntax import dotted, last_name

_MADE_LATE = (
    "this line makes it, and nothing is computed from it afterwards",
    "make the input before the forward, and compute the output from that very tensor. For a part or a view of a "
    "tensor, take the gradient with respect to the whole, and then index or reshape the result",
)
_UNUSED = (
    "its result, which this line makes, does not reach the output",
    "ask only for the parameters that this output uses. If the others are meant to be idle, pass `allow_unused=True`, "
    "and expect None for them",
)
_UNSEEN = (
    "the source shows no line that cuts its path",
    "check that the forward is given this very tensor, and not a copy. Only if the output truly does not depend on it, "
    "as a linear function's derivative does not, the gradient is zero: pass `allow_unused=True`, and expect None",
)


class InputNotInGraph(Rule):
    """Explains the error from its traceback. It does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        refusal = refusal_in(error, "appears to not have been used in the graph")
        if refusal is None:
            return
        inputs, graph = refusal.given_to_autograd("inputs"), nodes_in(roots_of(refusal.given_to_autograd("outputs")))
        unused = [] if len(graph) >= MAX_NODES else _missing(inputs, graph)
        scopes = Scope.of_frames(refusal.passed)
        calls = (call for scope in scopes[:1] for call in scope.running_calls() if last_name(call.node) == "grad")
        call = next(calls, None)
        output = call and argument_of(call, 0, "outputs")
        given = call and _among(argument_of(call, 1, "inputs"), inputs, unused)
        tree = ModuleTree()
        parameters = [id(item) for item in unused if id(item) in tree.owners]
        names = listed(list(tree.groups(parameters, self.loop.wiring.name_of)) or [_name_of(given, inputs, unused)])
        cuts = seen_cuts(CutFinder(leading_to(unused)).cuts_before(output)) if output and unused else []
        places = [cut.place for cut in cuts]
        if cuts:
            cause, advice = EXPLANATIONS[cuts[0].cause]
        elif parameters:
            places = [self._result_of(tree, parameters)]
            cause, advice = _UNUSED[0] if places[0] else _UNSEEN[0], _UNUSED[1]
        else:
            places = [given and _made_and_never_used(given)]
            cause, advice = _MADE_LATE if places[0] else _UNSEEN
        yield Fault(
            self,
            places[0],
            f"the output was not computed from {names}: {cause}",
            advice,
            victims=other_lines(places),
            backward=Backward(refusal.place, 0),
            stops=True,
            stock_raises=True,
        )

    def _result_of(self, tree: ModuleTree, parameters: list[int]) -> Place | None:
        """Return the last line at which one of their modules was seen to run."""
        owners = {id(tree.owners[key][0]) for key in parameters}
        places = [place for _, place in self.loop.origins.operations() if place[0] and id(module_of(place)) in owners]
        return places[-1] if places else None


def _missing(tensors: list[Tensor], graph: list[Node]) -> list[Tensor]:
    nodes, leaves = set(graph), [leaf_of(node) for node in graph]
    known = set(map(id, leaves))
    return [item for item in tensors if (id(item) not in known if item.grad_fn is None else item.grad_fn not in nodes)]


def _among(given: Expression | None, inputs: list[Tensor], unused: list[Tensor]) -> Expression | None:
    """Return the expression for the first unused input, where a list spells them out."""
    members = getattr(given and given.node, "elts", ())
    if given is None or not unused or len(members) != len(inputs):
        return given
    return given.at(members[list(map(id, inputs)).index(id(unused[0]))])


def _name_of(given: Expression | None, inputs: list[Tensor], unused: list[Tensor]) -> str:
    name = dotted(given.node) if given else ""
    if given and name and (not unused or given.value() is unused[0]):
        return name
    return f"{name or 'inputs'}[{list(map(id, inputs)).index(id(unused[0]))}]" if unused else "inputs"


def _made_and_never_used(given: Expression) -> Place | None:
    """Return the line that made an input, if no later one reads it. The call itself makes a slice or a view."""
    if isinstance(given.node, (ast.Call, ast.Subscript)) and _is_made_from_a_tensor(given):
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


def _is_made_from_a_tensor(item: Expression) -> bool:
    parts = (part for part in ast.walk(item.node) if isinstance(part, ast.expr) and part is not item.node)
    return any(issubclass(type(item.at(part).value()), Tensor) for part in parts)
