"""This module reads a function's source together with its live values, for graph_cuts.py and module_changes.py.

A scope is one call of a function. If the call is still running, its frame gives the values of its variables. If it has
returned, they are followed back to its arguments, so `self.head` is still known to be a module, and `if self.training:`
is still known to have run.
"""

from __future__ import annotations

import ast
import gc
import itertools
import operator
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, Iterator, NamedTuple, Sequence, Tuple

from torch import nn

from gradsafe_plugins._python.heap import is_exactly, locals_of, variable_names
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.named_values import UNKNOWN, attribute_of, function_in, item_of
from gradsafe_plugins.source.places import Place, is_user_file, is_user_frame
from gradsafe_plugins.source.statements import Statement, statement_at, statements_in
from gradsafe_plugins.source.syntax import COMPREHENSIONS, dotted, subscript_of

Keys = Tuple[Any, ...]  # the subscripts that select a part of a value, such as ("loss", 0) for `outputs["loss"][0]`

_COMPARISONS = {
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge},
}
_GROWING = ("append", "extend", "insert", "update", "load_state_dict")
_LEAVING = (ast.Return, ast.Raise, ast.Continue, ast.Break)


class Expression(NamedTuple):
    """An expression is a part of a statement, in one call of its function."""

    node: Any
    statement: Statement
    scope: Scope

    def at(self, node: ast.AST) -> Expression:
        """Return another part of the same statement."""
        return self._replace(node=node)

    @property
    def place(self) -> Place:
        named = self.node.func if isinstance(self.node, ast.Call) else self.node
        line = named.end_lineno if isinstance(named, ast.Attribute) else named.lineno
        return [(self.scope.code, line or 0)], None

    def value(self) -> Any:
        """Return the expression's value, or UNKNOWN. A container of modules stands for any of its members."""
        node = self.node
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self.scope.value_of(self)
        if isinstance(node, ast.Attribute):
            owner, is_super = self.at(node.value).value(), _calls_super(node.value)
            return _inherited(owner, self.statement, node.attr) if is_super else attribute_of(owner, node.attr)
        if _calls_super(node):
            return self.at(ast.Name("self")).value()
        if isinstance(node, ast.Call):  # a call like `MyLoss()` stands for its `forward`, even if the module is gone
            kind = self.at(node.func).value()
            is_module = issubclass(type(kind), type) and issubclass(kind, nn.Module)
            return MethodType(kind.forward, UNKNOWN) if is_module else UNKNOWN
        if isinstance(node, ast.Subscript):
            return item_of(self.at(node.value).value(), self.at(subscript_of(node)).value())
        if isinstance(node, ast.IfExp):
            is_true = self.at(node.test).truth()
            return UNKNOWN if is_true is None else self.at(node.body if is_true else node.orelse).value()
        return UNKNOWN

    def truth(self) -> bool | None:
        """Return whether this condition holds, or None if that is not known."""
        node = self.node
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            inner = self.at(node.operand).truth()
            return None if inner is None else not inner
        if isinstance(node, ast.BoolOp):
            parts, decides = [self.at(part).truth() for part in node.values], isinstance(node.op, ast.Or)
            return decides if decides in parts else None if None in parts else not decides
        if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _COMPARISONS:
            left, right = self.at(node.left).value(), self.at(node.comparators[0]).value()
            is_identity = isinstance(node.ops[0], (ast.Is, ast.IsNot)) and left is not UNKNOWN and right is None
            is_comparable = all(is_exactly(side, int, float, bool) for side in (left, right))
            if is_identity or is_comparable or type(left) is type(right) is str:
                return bool(_COMPARISONS[type(node.ops[0])](left, right))
        value = self.value()
        return bool(value) if is_exactly(value, bool, int, float, str, type(None)) else None


class Assignment(NamedTuple):
    """An assignment is one way in which a variable may have got its value, or a part of it."""

    value: Expression
    keys: Keys = ()  # the variable got this part of the value
    target: Any = None  # the target, if the statement only updates the variable, as `x[0] = y` does
    is_sure: bool = True  # it is known to have run


class Scope:
    """A scope is one call of a function, or the top level of a file."""

    def __init__(self, code: CodeType, namespace: dict[str, Any], caller: Expression | None = None) -> None:
        self.code = code
        self.namespace = namespace
        self.caller = caller
        self.arguments: dict[str, Any] = {}  # by name: the caller's Expression for each argument, or else its value
        self.unplaced: list[Expression] = []  # arguments that match no named parameter, such as `*args`
        self.current: Statement | None = None  # the statement that is running
        self.variables: dict[str, Any] = {}
        self._values: dict[ast.AST, Any] = {}
        self.statements = statements_in(code)

    @classmethod
    def of_frames(cls, frames: Sequence[tuple[FrameType, int]]) -> list[Scope]:
        """Return a scope for each of the program's own frames. Both lists have the innermost first."""
        scopes: list[Scope] = []
        for frame, line in (item for item in reversed(frames) if is_user_frame(item[0])):
            scope = cls(frame.f_code, frame.f_globals)
            scope.current, scope.variables = statement_at(frame.f_code.co_filename, line), locals_of(frame)
            for call in scopes[0].running_calls() if scopes else ():
                function, receiver = function_in(call.at(call.node.func).value())
                # A statement may call one function twice. The running call is one whose arguments fit the frame.
                if function is not None and function.__code__ is frame.f_code and not scope.fits_its_caller():
                    scope.bind(call, [*receiver, *map(call.at, call.node.args)])
            scopes.insert(0, scope)
        return scopes

    @classmethod
    def of_call(cls, function: FunctionType, call: Expression | None, positional: Sequence[Any]) -> Scope:
        """Return the scope of a call that has returned. The keyword arguments are read from `call`."""
        scope = cls(function.__code__, function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            scope.arguments[name] = next(iter(gc.get_referents(cell)), UNKNOWN)  # it may be empty
        scope.bind(call, positional)
        if call is not None and not scope.unplaced:
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1]), **function.__kwdefaults__ or {})
            scope.arguments = {**defaults, **scope.arguments}
        return scope

    def bind(self, call: Expression | None, positional: Sequence[Any]) -> None:
        """Match the arguments of a call to the function's parameters."""
        self.caller, code = call, self.code
        names = list(code.co_varnames[: code.co_argcount])
        for given in itertools.chain.from_iterable(map(_spread, positional)):
            if isinstance(given, Expression) and isinstance(given.node, ast.Starred):
                names = []
            if names:
                self.arguments[names.pop(0)] = given
            elif isinstance(given, Expression):
                self.unplaced.append(given)
        for keyword in call.node.keywords if call is not None else ():
            assert call is not None
            if keyword.arg in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                self.arguments[keyword.arg] = call.at(keyword.value)
            else:
                self.unplaced.append(call.at(keyword.value))

    def fits_its_caller(self) -> bool:
        """Return whether the known values of the bound arguments are those that the frame holds."""
        given = ((name, item.value()) for name, item in self.arguments.items() if isinstance(item, Expression))
        return self.caller is not None and all(value is UNKNOWN or value is self.latest(name) for name, value in given)

    def running_calls(self) -> list[Expression]:
        """Return the calls in the running statement, the outer ones first."""
        current = self.current
        return [Expression(part, current, self) for part in current.parts if type(part) is ast.Call] if current else []

    def parts_so_far(self, depth: int) -> Iterator[Expression]:
        """Yield the expressions that may have run, with those of the program's functions that they call.

        They come in order. The rest of a running loop comes first, since it may have run in an earlier pass.
        """
        current = self.current
        end = self.statements.index(current) + 1 if current in self.statements else len(self.statements)
        loops = [node for node, _ in current.blocks if isinstance(node, (ast.For, ast.While))] if current else []
        rest = [item for item in self.statements[end:] if loops and item.lies_in(loops[0])]
        for statement in (*rest, *(item for item in self.statements[:end] if self.has_run(item, current) is not False)):
            for part in (Expression(node, statement, self) for node in statement.parts):
                yield part
                is_call = depth and isinstance(part.node, ast.Call) and statement is not current
                function, receiver = function_in(part.at(part.node.func).value()) if is_call else (None, [])
                if function is not None and not is_installed(function.__code__.co_filename):
                    called = Scope.of_call(function, part, [*receiver, *map(part.at, part.node.args)])
                    yield from called.parts_so_far(depth - 1)

    def calls_so_far(self, depth: int) -> Iterator[Expression]:
        return (part for part in self.parts_so_far(depth) if isinstance(part.node, ast.Call))

    def latest(self, name: str) -> Any:
        """Return what a variable holds now, whatever it held earlier."""
        is_local = name in variable_names(self.code)
        return self.variables.get(name, UNKNOWN if is_local else self.namespace.get(name, UNKNOWN))

    def latest_of(self, node: ast.AST) -> Any:
        """Return what a variable or a chain of attributes in the source holds now."""
        if isinstance(node, ast.Attribute):
            return attribute_of(self.latest_of(node.value), node.attr)
        return self.latest(node.id) if isinstance(node, ast.Name) else UNKNOWN

    def value_of(self, use: Expression) -> Any:
        if use.node not in self._values:
            self._values[use.node] = UNKNOWN  # a condition may read the very variable that its branch assigns
            self._values[use.node] = self._look_up(use.node.id, use)
        return self._values[use.node]

    def _look_up(self, name: str, use: Expression) -> Any:
        if self.latest(name) is not UNKNOWN and self.is_unchanged_since(name, use):
            return self.latest(name)
        assignments = [item for item in self.assignments(name, use) if item.target is None]
        if not assignments:
            given = self.arguments.get(name, UNKNOWN)
            return given.value() if isinstance(given, Expression) else given
        if len(assignments) > 1 or not assignments[0].is_sure:
            return UNKNOWN
        value = assignments[0].value.value()
        for key in assignments[0].keys:
            value = item_of(value, key)
        return value

    def is_unchanged_since(self, name: str, use: Expression) -> bool:
        """Return whether the variable still holds the object that it held at this use."""
        if any(_comprehension_sources(name, use)):
            return False
        start, end = use.statement, self.current
        if start not in self.statements:
            return False
        last = self.statements.index(end) if end in self.statements else len(self.statements)
        between = self.statements[self.statements.index(start) : last]
        loops = [node for node, _ in start.blocks if isinstance(node, ast.For) and not (end and end.lies_in(node))]
        between += [item for item in self.statements if item.node in loops]
        return not any(name in item.assigned and self.has_run(item, end) is not False for item in between)

    def assignments(self, name: str, use: Expression) -> list[Assignment]:
        """Return the assignments that may have given the variable its value at this use, the latest first."""
        found = list(_comprehension_sources(name, use))
        position = self.statements.index(use.statement) if use.statement in self.statements else 0
        for statement in self.statements[:position][::-1]:
            if found and found[-1].is_sure and found[-1].target is None:
                break
            own = list(self.assignments_in(statement, name))
            has_run = self.has_run(statement, use.statement) if own else False
            if has_run is not False:
                found += [item._replace(is_sure=bool(has_run)) for item in own]
        return found

    def assignments_elsewhere(self, use: Expression) -> Iterator[list[Assignment]]:
        """Yield, for each other function that assigns this global or attribute, what it assigns, the latest first."""
        name, node = dotted(use.node), use.node
        owner = use.at(node.value).value() if isinstance(node, ast.Attribute) else UNKNOWN
        kinds = () if owner is UNKNOWN else type(owner).__mro__
        members = [(item, f"self.{node.attr}", [owner]) for kind in kinds for item in vars(kind).values()]
        if name.partition(".")[0] not in variable_names(self.code):
            members += [(item, name, []) for item in list(self.namespace.values())]
        for member, target, receiver in members:
            function = function_in(member)[0] if type(member) is FunctionType else None
            code = None if function is None else function.__code__
            if function and code and code is not self.code and target.rpartition(".")[2] in code.co_names:
                is_own = not receiver and target.partition(".")[0] in code.co_varnames
                if is_user_file(code.co_filename, function.__module__) and not is_own:
                    scope = Scope.of_call(function, None, receiver)
                    found = [item for line in scope.statements[::-1] for item in scope.assignments_in(line, target)]
                    yield from [found] * bool(found)
        call = self.caller
        while call is not None and owner is not UNKNOWN:  # a caller has its own name for the owner
            for alias in [alias for alias, value in call.scope.variables.items() if value is owner and alias != "self"]:
                yield from filter(None, [call.scope.assignments(f"{alias}.{node.attr}", call)])
            call = call.scope.caller

    def assignments_in(self, statement: Statement, name: str) -> Iterator[Assignment]:
        if name.partition(".")[0] not in statement.variables:
            return
        node: Any = statement.node
        here = Expression(node, statement, self)
        if isinstance(node, ast.For):
            yield from _unpacked(node.target, name, here.at(node.iter), is_loop=True)
        elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not isinstance(node, ast.AugAssign):
                    yield from _unpacked(target, name, here.at(node.value))
                if (isinstance(node, ast.AugAssign) or dotted(target) != name) and _writes_to(name, here.at(target)):
                    yield Assignment(here.at(node.value), target=target)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = node.value.func
            is_write = isinstance(method, ast.Attribute) and (method.attr in _GROWING or method.attr.endswith("_"))
            if is_write and _writes_to(name, here.at(method.value)):  # type: ignore[attr-defined]
                for argument in node.value.args or [node.value]:
                    yield Assignment(here.at(argument), target=method)

    def has_run(self, statement: Statement, later: Statement | None) -> bool | None:
        """Return whether a statement ran on the way to a later one, or None if that is not known."""
        has_run: bool | None = True
        for node, field in statement.blocks:
            if later is not None and (node, field) in later.blocks:
                continue
            if isinstance(node, ast.If):
                head = next(item for item in self.statements if item.node is node)
                is_true = Expression(node.test, head, self).truth()
                is_left = later is not None and (later.lies_in(node) or isinstance(getattr(node, field)[-1], _LEAVING))
                if is_left or is_true is (field != "body"):
                    return False
                has_run = None if is_true is None else has_run
            elif isinstance(node, ast.ExceptHandler):
                has_run = None
        return has_run


def is_in_library(scope: Scope) -> bool:
    return is_installed(scope.code.co_filename)


def _spread(argument: Any) -> list[Any]:
    """Return one expression for each member of a `*tuple` whose length is known."""
    is_starred = isinstance(argument, Expression) and isinstance(argument.node, ast.Starred)
    members = argument.at(argument.node.value).value() if is_starred else None
    if not is_exactly(members, list, tuple):
        return [argument]
    items = (ast.Subscript(argument.node.value, ast.Constant(index)) for index, _ in enumerate(members or ()))
    return [argument.at(ast.copy_location(item, argument.node)) for item in items]


def _calls_super(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and dotted(node.func) == "super"


def _inherited(owner: Any, within: Statement, name: str) -> Any:
    kinds = itertools.dropwhile(lambda kind: kind.__name__ != getattr(within.owner, "name", ""), type(owner).__mro__)
    found = next((vars(kind)[name] for kind in list(kinds)[1:] if name in vars(kind)), None)
    return MethodType(found, owner) if type(found) is FunctionType else UNKNOWN


def _unpacked(
    target: Any, name: str, value: Expression, is_loop: bool = False, keys: Keys = ()
) -> Iterator[Assignment]:
    """Yield what `name` gets if `value` is assigned to `target`, which may be a tuple or the target of a loop."""
    if dotted(target) == name:
        yield Assignment(value, (UNKNOWN,) * is_loop + keys)
    for position, part in enumerate(target.elts if isinstance(target, (ast.Tuple, ast.List)) else ()):
        called = dotted(value.node.func) if is_loop and not keys and isinstance(value.node, ast.Call) else ""
        if called in ("zip", "enumerate"):
            sources = [ast.Constant(UNKNOWN)] * (called == "enumerate") + value.node.args
            yield from _unpacked(part, name, value.at(sources[min(position, len(sources) - 1)]), is_loop)
        else:
            yield from _unpacked(part, name, value, is_loop, (*keys, position))


def _comprehension_sources(name: str, use: Expression) -> Iterator[Assignment]:
    for part in use.statement.parts:
        if isinstance(part, COMPREHENSIONS) and use.node in ast.walk(part):
            for loop in part.generators:
                if use.node not in ast.walk(loop.iter):
                    yield from _unpacked(loop.target, name, use.at(loop.iter), is_loop=True)


def _writes_to(name: str, target: Expression) -> bool:
    """Return whether this target writes to `name`, also as `p` does in `for p in name.parameters()`."""
    node = target.node
    while dotted(node) != name and isinstance(node, (ast.Attribute, ast.Subscript)):
        if isinstance(node, ast.Attribute) and node.attr not in ("data", "requires_grad"):
            return False
        node = node.value
    loops = (loop for loop, _ in target.statement.blocks if isinstance(loop, ast.For))
    sources = (
        item.value for loop in loops for item in _unpacked(loop.target, dotted(node), target.at(loop.iter), True)
    )
    return dotted(node) == name or any(dotted(part) == name for source in sources for part in ast.walk(source.node))
