"""This module finds the line at which a tensor lost its graph, by following the source back from it.

The rules that explain PyTorch's errors call it, so it runs only after a fault.

1. An expression has a graph if it is computed from a leaf that the gradient should have reached.
2. A variable that is still alive shows whether it has one, and that overrules whatever the source suggests.
3. `detach()` and its like count only if they are given something that has a graph, so `labels.long()` is never named.
4. A cut is forgotten when its result is combined with something that has a graph, as a detached target is.
5. A cut in a branch that may not have run is named only if nothing else explains the loss of the graph.
"""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from torch import Tensor, nn

from gradsafe_plugins._python.heap import is_exactly
from gradsafe_plugins._torch.modules import children_of, parameters_in, wrapped_module
from gradsafe_plugins.source.cutting_calls import Cause, cause_of, grad_switch, keeps_only_metadata, makes_zeros
from gradsafe_plugins.source.named_values import UNKNOWN, function_in, item_of
from gradsafe_plugins.source.places import Place, is_user_file
from gradsafe_plugins.source.scopes import Assignment, Expression, Keys, Scope, is_in_library
from gradsafe_plugins.source.syntax import COMPREHENSIONS, arguments_in, dotted, last_name, subscript_of

_MAX_STEPS = 20_000
_MAX_CALL_DEPTH = 12
_LONGEST_CONTAINER = 64
_NO_CUTS = (Cause.FROZEN, Cause.CONSTANT)  # a value with one of these causes never had a graph
_DELIBERATE = (Cause.DETACH, Cause.NO_GRAD, Cause.COPY, Cause.FROZEN)
_SEQUENCES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# What programs call the values that are meant to have no graph.
_MEANT = re.compile(
    r"targ|tgt|label|teacher|adv|reward|return|baseline|expected|next|(^|[^a-z])(ref|old|ema)($|[^a-z])"
)


class Cut(NamedTuple):
    """A cut is one place at which a graph ends."""

    cause: Cause
    at: Expression | None
    is_sure: bool = True  # the line is known to have run
    seems_meant: bool = False  # the variable's name, such as `target`, suggests that the cut is deliberate
    module: nn.Module | None = None  # the frozen module, for `Cause.FROZEN`

    @property
    def place(self) -> Place | None:
        """Return the place of the cut or, if that is in an installed library, the program's call of the library."""
        at = self.at
        while at is not None and is_in_library(at.scope) and at.scope.caller is not None:
            at = at.scope.caller
        shown = self.at if at is None or is_in_library(at.scope) else at
        return None if shown is None else shown.place


class Flow(NamedTuple):
    """A flow says whether a value may have a graph, and where the graphs that led towards it were cut."""

    has_graph: bool = False
    cuts: tuple[Cut, ...] = ()


class TooLong(Exception):
    """This exception ends a search that has followed too many expressions."""


class CutFinder:
    """This class follows source backwards. `leads_to_leaf` tells whether a tensor's graph reaches a wanted leaf."""

    def __init__(self, leads_to_leaf: Callable[[Tensor], bool]) -> None:
        self._leads_to_leaf = leads_to_leaf
        self._known: dict[object, tuple[Flow, Expression]] = {}
        self._depth = 0

    def cuts_before(self, start: Expression | Scope, keys: Keys = ()) -> list[Cut]:
        """Return the cuts before an expression or a function's result that has no graph, the likeliest first."""
        try:
            flow = self._returned(start, keys) if isinstance(start, Scope) else self._follow(start, keys)
        except (TooLong, RecursionError):
            return []
        cuts = _without_graph(flow, None).cuts
        return sorted(cuts, key=_unlikeliness)

    def _follow(self, given: Any, keys: Keys = ()) -> Flow:
        """Return the flow of an expression or a value, or of the items and attributes in it that `keys` select."""
        if not isinstance(given, Expression):
            return given if isinstance(given, Flow) else Flow(bool(self._holds_graph(given)))
        key = id(given.node), id(given.scope), keys
        if key not in self._known:
            if len(self._known) > _MAX_STEPS:
                raise TooLong
            self._known[key] = Flow(), given  # an attribute may be computed from itself
            self._known[key] = self._computed(given, keys), given
        return self._known[key][0]

    def _computed(self, at: Expression, keys: Keys) -> Flow:
        node = at.node
        if makes_zeros(node):
            return Flow(False, (Cut(Cause.CONSTANT, at),))
        if keeps_only_metadata(node):
            return Flow()
        if cause := cause_of(at, keys):
            return _cut(self._operands(at), cause, at)
        if dotted(node):
            return self._variable(at, keys)
        if isinstance(node, ast.Attribute):
            return self._follow(at.at(node.value), (node.attr, *keys))
        if isinstance(node, ast.Subscript):
            return self._follow(at.at(node.value), (_key_in(at.at(subscript_of(node))), *keys))
        if isinstance(node, ast.IfExp):
            is_true = at.at(node.test).truth()
            branches = [node.body] * (is_true is not False) + [node.orelse] * (is_true is not True)
            return _either([self._follow(at.at(branch), keys) for branch in branches])
        if isinstance(node, COMPREHENSIONS):
            return self._follow(at.at(node.value if isinstance(node, ast.DictComp) else node.elt), keys[1:])
        if keys and last_name(node) == "zip" and [type(part) for part in getattr(node, "args", ())] == [ast.Starred]:
            return self._follow(at.at(node.args[0].value), (UNKNOWN, keys[0], *keys[2:]))  # rows become columns
        if keys and (part := _member(node, keys[0])) is not None:
            return self._follow(at.at(part), keys[1:])
        return self._called(at, keys) if isinstance(node, ast.Call) else self._operands(at)

    def _operands(self, at: Expression) -> Flow:
        node = at.node
        if isinstance(node, ast.Call):
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else [node.func]
            parts = [*receiver, *arguments_in(node)]
            if getattr(node.func, "attr", "") in ("to", "type_as", "view_as", "expand_as", "reshape_as"):
                parts = receiver
        else:
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        return _combined(self._follow(at.at(part)) for part in parts)

    def _variable(self, at: Expression, keys: Keys) -> Flow:
        name, scope = dotted(at.node), at.scope
        is_current = isinstance(at.node, ast.Name) or scope.is_unchanged_since(name, at)
        value = at.value() if is_current else UNKNOWN
        for key in keys:
            value = value if issubclass(type(value), Tensor) else item_of(value, key)
        holds_graph = self._holds_graph(value)
        if holds_graph:
            return Flow(True)
        assignments = scope.assignments(name, at)
        is_set = any(item.is_sure and item.target is None for item in assignments)
        flow = self._assigned(assignments, keys, None if is_set else self._from_outside(at, keys))
        if holds_graph is None:
            return flow
        if issubclass(type(value), nn.Module):  # whatever it was made from, it has parameters of its own
            is_trained = any(parameter.requires_grad for parameter in parameters_in(value))
            return Flow(False, tuple(cut for cut in flow.cuts if is_trained and cut.cause is not Cause.UNSEEN))
        return _without_graph(flow, assignments[0].value if len(assignments) == 1 else None)

    def _assigned(self, assignments: Sequence[Assignment], keys: Keys, before: Flow | None) -> Flow:
        """Return the flow of a variable after these assignments, which are listed latest first."""
        flow = before
        for item in reversed(assignments):
            target = item.target
            is_item = isinstance(target, ast.Subscript)
            written = _key_in(item.value.at(subscript_of(target))) if is_item else UNKNOWN
            if keys and type(keys[0]) is type(written) is str and keys[0] != written:
                continue
            wanted = (*item.keys, *keys) if target is None else keys[1:]
            new = _under_no_grad(self._follow(item.value, wanted), item.value)
            if target is not None and any(getattr(part, "attr", "") == "data" for part in ast.walk(target)):
                is_cut = new.has_graph or any(cut.cause is Cause.DETACH for cut in new.cuts)
                new = Flow(False, (_cut_at(Cause.DATA_WRITE, item.value.at(target)),)) if is_cut else new
            elif getattr(target, "attr", "") == "load_state_dict":
                new = _cut(new, Cause.DATA_WRITE, item.value.at(target))
            if target is not None and getattr(target, "attr", "") != "detach_":
                new = _combined([flow or Flow(), new])
            flow = new if item.is_sure or flow is None else _either([new, flow])
        return flow or Flow()

    def _from_outside(self, at: Expression, keys: Keys) -> Flow:
        """Follow an argument, or a global or an attribute that another function assigns."""
        name, scope = dotted(at.node), at.scope
        if name in scope.arguments:
            return self._follow(scope.arguments[name], keys)
        if name in scope.code.co_varnames:
            parameters = inspect.getargs(scope.code)
            is_parameter = name in (*parameters.args, parameters.varargs, parameters.varkw)
            return _combined(self._follow(item, keys) for item in scope.unplaced if is_parameter)
        owner = at.at(at.node.value) if isinstance(at.node, ast.Attribute) else None
        flows = [self._assigned(found, keys, None) for found in scope.assignments_elsewhere(at)]
        if flows or owner is None:
            return _either([flow for flow in flows if flow != Flow()] or [Flow()])
        is_container = issubclass(type(owner.value()), nn.Module)
        return Flow() if is_container else self._follow(owner, (at.node.attr, *keys))

    def _called(self, call: Expression, keys: Keys) -> Flow:
        arguments = list(map(call.at, call.node.args))
        called = call.at(call.node.func)
        if last_name(called.node) == "checkpoint" and arguments:
            called, *arguments = arguments
        value = called.value()
        if dotted(called.node) == "super":
            return self._follow(call.value())
        if issubclass(type(value), nn.Module):
            flow = self._through_module(value, call, arguments, keys)
            return flow if flow.has_graph or self._holds_graph(value) else _combined([flow, self._follow(called)])
        return self._through_function(value, call, arguments, keys) or self._operands(call)

    def _through_module(self, module: nn.Module, call: Expression, arguments: list[Any], keys: Keys) -> Flow:
        module = wrapped_module(module)
        given = _combined(map(self._follow, [*arguments, *(call.at(item.value) for item in call.node.keywords)]))
        parameters, has_leaf = list(parameters_in(module)), bool(self._holds_graph(module))
        if parameters and not given.has_graph and not any(parameter.requires_grad for parameter in parameters):
            return Flow(False, (*given.cuts, _cut_at(Cause.FROZEN, call)._replace(module=module)))
        if type(module) in _SEQUENCES:
            # Layers of one class behave alike, if all of them have a wanted leaf or none has.
            children = [child for child in children_of(module).values() if child is not None]
            for child in {(type(child), self._holds_graph(child)): child for child in children}.values():
                given = self._through_module(child, call, [given], ())
            return given
        flow = self._through_function(module, call, arguments, keys)
        if flow is None:
            return _combined([given, Flow(has_leaf)])
        if has_leaf and not flow.has_graph and all(cut.cause in _NO_CUTS for cut in flow.cuts):
            return _either([flow, Flow(True)])  # its trained part may run in a way that the source does not show
        return flow

    def _through_function(self, value: Any, call: Expression, arguments: list[Any], keys: Keys) -> Flow | None:
        """Return the flow of a function's result, or None if its source is not there to be followed."""
        function, receiver = function_in(value)
        if function is None or self._depth >= _MAX_CALL_DEPTH:
            return None
        if not is_user_file(function.__code__.co_filename, function.__module__):
            return None
        scope = Scope.of_call(function, call, [*receiver, *arguments])
        returns = [item for item in scope.statements if isinstance(item.node, ast.Return)]
        if not returns:
            return None
        result = Expression(returns[-1].node, returns[-1], scope)
        if is_in_library(scope) and any(last_name(item) == "no_grad" for item in returns[-1].decorators):
            return _under_no_grad(self._operands(call), result)  # as `generate` is, whose body is long
        self._depth += 1
        try:
            return self._returned(scope, keys)
        except RecursionError:  # a very long forward
            return None
        finally:
            self._depth -= 1

    def _returned(self, scope: Scope, keys: Keys) -> Flow:
        flows = []
        for statement in scope.statements:
            node = statement.node
            has_run = isinstance(node, ast.Return) and scope.has_run(statement, None)
            if isinstance(node, ast.Return) and has_run is not False:
                value = Expression(node.value, statement, scope)
                flows.append(_under_no_grad(self._follow(value, keys), value))
                if has_run:
                    break
        return _either(flows or [Flow()])

    def _holds_graph(self, value: Any) -> bool | None:
        """Return whether a tensor, a module or a short list of tensors has a graph, and None for anything else."""
        if issubclass(type(value), Tensor):
            return self._leads_to_leaf(value)
        if issubclass(type(value), nn.Module):
            return any(map(self._leads_to_leaf, parameters_in(value)))
        is_short = is_exactly(value, list, tuple) and 0 < len(value) <= _LONGEST_CONTAINER
        if is_short and all(issubclass(type(item), Tensor) for item in value):
            return any(map(self._leads_to_leaf, value))
        return None


def _unlikeliness(cut: Cut) -> tuple[bool, ...]:
    """Rank a cut. A policy gradient draws its samples on purpose, and needs a graph only through their `log_prob`."""
    return cut.cause is Cause.FROZEN, cut.seems_meant, cut.cause is Cause.UNSEEN, cut.cause is Cause.SAMPLE


def _key_in(at: Expression) -> Any:
    key = at.value()
    return key if is_exactly(key, int, str) else UNKNOWN


def _member(node: ast.AST, key: Any) -> ast.expr | None:
    """Return the part that a key selects from a tuple, a dict, or a constructor's keyword arguments."""
    if isinstance(node, (ast.Tuple, ast.List)) and type(key) is int and 0 <= key < len(node.elts):
        return node.elts[key]
    if isinstance(node, ast.Dict):
        return next((value for name, value in zip(node.keys, node.values) if getattr(name, "value", None) == key), None)
    if isinstance(node, ast.Call) and re.match(r"dict$|[A-Z]", dotted(node.func).rpartition(".")[2]):
        return next((keyword.value for keyword in node.keywords if keyword.arg == key), None)
    return None


def _combined(flows: Iterable[Flow]) -> Flow:
    """Return the flow of a result that is computed from all of these."""
    flows = list(flows)
    has_graph = any(flow.has_graph for flow in flows)
    # A constant zero stays among the cuts, since only the loss's value shows whether anything was added to it.
    cuts = (cut for flow in flows for cut in flow.cuts if flow.has_graph == has_graph or cut.cause is Cause.CONSTANT)
    return Flow(has_graph, _distinct(cuts))


def _either(flows: Sequence[Flow]) -> Flow:
    """Return the flow of a value that is one of these."""
    shared = [cut for cut in flows[0].cuts if all(cut in flow.cuts for flow in flows)]
    others = (cut._replace(is_sure=False) for flow in flows for cut in flow.cuts if cut not in shared)
    # An uncertain cut in a library is dropped, since a library has many branches that this program never takes.
    kept = (cut for cut in others if cut.at is None or not is_in_library(cut.at.scope) or cut.module is not None)
    return Flow(any(flow.has_graph for flow in flows), _distinct([*shared, *kept]))


def _distinct(cuts: Iterable[Cut]) -> tuple[Cut, ...]:
    return tuple({(cut.cause, id(cut.at and cut.at.node), id(cut.module)): cut for cut in cuts}.values())


def _cut_at(cause: Cause, at: Expression, statement: Expression | None = None) -> Cut:
    names = " ".join((statement or at).statement.assigned).lower()
    is_target = _MEANT.search(names) and not re.search("loss|pred|logit", names)
    return Cut(cause, at, seems_meant=bool(is_target) and cause in _DELIBERATE)


def _cut(flow: Flow, cause: Cause, at: Expression, statement: Expression | None = None) -> Flow:
    """Return the flow of the result of an operation, such as `detach()`, that cuts the graph of its input."""
    if flow.has_graph:
        return Flow(False, (_cut_at(cause, at, statement),))
    # In `x.detach().numpy()`, taking away the `detach()` would not be enough.
    is_deeper = cause in (Cause.NUMPY, Cause.DISCRETE, Cause.DATA_WRITE)
    same = [cut for cut in flow.cuts if cut.cause is Cause.DETACH and cut.at and cut.at.statement is at.statement]
    kept = (cut for cut in flow.cuts if cut.cause is not Cause.COPY)  # a copy whose result is cut is a target network
    return Flow(False, tuple(cut._replace(cause=cause) if is_deeper and cut in same else cut for cut in kept))


def _under_no_grad(flow: Flow, value: Expression) -> Flow:
    switch = grad_switch(value)
    if switch is None:
        return flow
    without = _cut(flow, Cause.NO_GRAD, switch[0], value)
    return without if switch[1] else _either([without, flow])


def _without_graph(flow: Flow, made_at: Expression | None) -> Flow:
    """Return the flow of a value that is seen to have no graph."""
    if not flow.has_graph:
        return flow
    is_explained = any(cut.cause is not Cause.CONSTANT for cut in flow.cuts)
    return Flow(False, flow.cuts if is_explained else (*flow.cuts, Cut(Cause.UNSEEN, made_at)))
