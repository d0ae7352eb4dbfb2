"""This module finds the lines that froze a model, cast it or switched on its checkpoints.

The rules that explain PyTorch's errors call it, and it reads the source of what has run.
"""

from __future__ import annotations

import ast
import re
from typing import Any, Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn

from gradsafe_plugins._python.heap import attributes_of, instances_of
from gradsafe_plugins._torch.modules import parameters_in
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.named_values import UNKNOWN, attribute_of, function_in
from gradsafe_plugins.source.places import Place, where
from gradsafe_plugins.source.scopes import Expression, Scope, is_in_library
from gradsafe_plugins.source.syntax import arguments_in, dotted, is_stored, last_name

_METHODS = ("to", "type", "half", "requires_grad", "requires_grad_", "freeze")
_ENABLE_CHECKPOINTS = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
_SET_UPS = ("__init__", "setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start")


def lines_that_froze(parameters: Collection[int], scopes: Sequence[Scope]) -> list[Expression]:
    """Return the lines that froze the parameters with these ids, the latest first."""
    return _lines_that(_freezes, parameters, scopes)


def lines_that_cast(parameters: Collection[int], scopes: Sequence[Scope]) -> list[Expression]:
    """Return the lines that cast the parameters with these ids to float16, the latest first."""
    return _lines_that(_casts, parameters, scopes)


def checkpoints_line(checkpoint: Place, scopes: Sequence[Scope]) -> Place:
    """Return the place of a checkpoint or, if that is in a library, the program's line that switched it on."""
    calls = (call for scope in scopes if not is_in_library(scope) for call in scope.calls_so_far(depth=2))
    for call in calls if is_installed(where(checkpoint)) else ():
        if last_name(call.node) in _ENABLE_CHECKPOINTS or _is_set("gradient_checkpointing", call):
            return call.place
    return checkpoint


def _freezes(at: Expression) -> bool:
    node = at.node
    if isinstance(node, ast.Attribute) and node.attr == "requires_grad" and is_stored(node):
        return not at.at(at.statement.node.value).truth()  # type: ignore[attr-defined]
    if not isinstance(node, ast.Call):
        return False
    if last_name(node) == "requires_grad_":
        return any(not at.at(flag).truth() for flag in arguments_in(node))
    # peft freezes the adapters that it loads, unless it is told otherwise.
    is_loaded = re.search(r"PeftModel\w*\.from_pretrained", dotted(node.func)) and not _is_set("is_trainable", at)
    is_configured = last_name(node).endswith("Config") and _is_set("inference_mode", at)
    return bool(is_loaded or is_configured) or last_name(node) == "freeze"


def _is_set(keyword: str, call: Expression) -> bool:
    return any(item.arg == keyword and call.at(item.value).truth() for item in call.node.keywords)


def _casts(at: Expression) -> bool:
    node = at.node
    if not isinstance(node, ast.Call):
        return False
    given = arguments_in(node) if last_name(node) in ("to", "type") else []
    given += [item.value for item in node.keywords if item.arg in ("dtype", "torch_dtype")]
    values = [at.at(part).value() for part in given]
    is_named = any(value is torch.float16 or (type(value) is str and value == "float16") for value in values)
    return is_named or last_name(node) == "half"


def _lines_that(
    changes: Callable[[Expression], bool], parameters: Collection[int], scopes: Sequence[Scope]
) -> list[Expression]:
    modules = {id(module): module for module in instances_of(nn.Module) if _holds(module, parameters)}
    variables = (value for scope in scopes for value in scope.variables.values())
    trainers = [value for value in variables if not modules.keys().isdisjoint(map(id, attributes_of(value).values()))]
    holders = [*modules.values(), *trainers]
    found = [
        part
        for scope in (*_set_ups_of(holders), *reversed(scopes))
        for part in scope.parts_so_far(depth=3)
        if not is_in_library(part.scope) and changes(part) and any(_holds(item, parameters) for item in _subjects(part))
    ]
    return list({(part.scope.code, part.node.lineno): part for part in reversed(found)}.values())


def _set_ups_of(holders: list[Any]) -> Iterator[Scope]:
    """Yield the scopes of the program's `__init__`, `setup` and similar methods of these objects."""
    for holder in holders:
        for name in _SET_UPS:
            function, receiver = function_in(attribute_of(holder, name))
            if function is not None and not is_in_library(scope := Scope.of_call(function, None, receiver)):
                yield scope


def _holds(value: Any, parameters: Collection[int]) -> bool:
    held = parameters_in(value) if issubclass(type(value), nn.Module) else [value]
    return any(id(item) in parameters for item in held)


def _subjects(change: Expression) -> list[Any]:
    """Return the modules and parameters that a change is applied to, or else those that its statement assigns."""
    if last_name(change.node).endswith("Config"):  # it is applied to a model elsewhere
        return instances_of(nn.Module)
    method = change.node.func if isinstance(change.node, ast.Call) else change.node
    found = list(_named_in(change.at(method.value))) if isinstance(method, ast.Attribute) else []
    is_built = any(isinstance(part, ast.Call) for part in ast.walk(method)) or last_name(method) not in _METHODS
    return found or [_latest(change.at(part)) for part in filter(is_stored, change.statement.parts) if is_built]


def _named_in(at: Expression) -> Iterator[Any]:
    """Yield the modules and parameters that an expression selects, also through the variable of a loop."""
    node = at.node
    sources = at.scope.assignments(node.id, at) if isinstance(node, ast.Name) else []
    loops = [item.value for item in sources if isinstance(item.value.statement.node, ast.For)]
    value = UNKNOWN if loops else _latest(at)
    if issubclass(type(value), (nn.Module, Tensor)):
        yield value
    elif type(value) in (list, tuple):
        yield from value
    elif isinstance(node, ast.Call) and issubclass(type(_latest(at.at(node.func))), nn.Module):
        yield UNKNOWN  # a module's output, which is neither a module nor a parameter
    else:
        inner = [node.func, *node.args[: dotted(node.func) in ("list", "enumerate")]] if type(node) is ast.Call else []
        inner += getattr(node, "elts", [node.value] if isinstance(node, (ast.Attribute, ast.Subscript)) else [])
        for part in (*loops[:1], *map(at.at, inner)):
            yield from _named_in(part)


def _latest(at: Expression) -> Any:
    """Return an expression's value when it ran or, if unknown, now: programs wrap a model and keep its name."""
    value = at.value()
    return at.scope.latest_of(at.node) if value is UNKNOWN else value
