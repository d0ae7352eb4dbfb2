"""This module tells the rule gradient-discarded whether the program may read a gradient, as for an attack or a log.

Reading `.grad` is not wrapped, so it looks for that name in the code around the backward.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from gradsafe_plugins._python.heap import (
    Named,
    attributes_of,
    functions_behind,
    hides_its_variables,
    instances_of,
    is_exactly,
    locals_of,
    reachable,
)
from gradsafe_plugins.loop.events import Backward
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.graph import leaves_in, roots_of
from gradsafe_plugins.source.places import is_user_file, user_frames

_CALL_DEPTH = 2
# Optimizers and Functions read `.grad` in methods with these names, which does not show that the loop reads it.
_OF_EVERY_LOOP = frozenset({"step", "zero_grad", "backward", "forward", "__init__", "unscale_", "clip_grad_norm_"})


def reaches_an_input(backward: Backward, gradients: Gradients) -> bool:
    """Return whether a backward gives gradient to a leaf that is not a weight."""
    leaves = leaves_in(roots_of(backward.outputs))
    return any(not isinstance(leaf, nn.Parameter) and gradients.of(leaf) is None for leaf in leaves)


def is_grad_mentioned() -> bool:
    """Return whether the backward's callers, or functions that they name, mention `grad`. This searches the heap."""
    frames = list(itertools.islice(user_frames(), 2))
    names = {name for frame in frames for name in _names_in(frame.f_code)}
    if "grad" in names or any(map(hides_its_variables, frames)):
        return True
    named = [_unbound(value) for frame in frames for value in _named_by(frame, names)]
    names.update(*map(_names_if_called, named))
    modules = {str(frame.f_globals.get("__name__")) for frame in frames}
    modules.update(map(_module_of, [*named, *(value for frame in frames for value in list(frame.f_globals.values()))]))
    by_name: dict[str, list[CodeType]] = {}
    for function in _functions_near(frames, modules):
        module = function.__globals__.get("__name__")
        if module in modules and is_user_file(function.__code__.co_filename, module):
            by_name.setdefault(function.__name__, []).append(function.__code__)
    for _ in range(_CALL_DEPTH):
        names |= {
            inner for name in names - _OF_EVERY_LOOP for code in by_name.get(name, ()) for inner in _names_in(code)
        }
    return "grad" in names


def _functions_near(frames: list[FrameType], modules: set[str]) -> set[FunctionType]:
    """Return the functions that gc lists, and those in these frames and modules, which `gc.freeze()` may hide."""
    loaded = (module for module in map(sys.modules.get, modules) if type(module) is ModuleType)
    scopes = [*map(locals_of, frames), *(frame.f_globals for frame in frames), *map(vars, loaded)]
    return {*instances_of(FunctionType), *functions_behind(value for scope in scopes for value in list(scope.values()))}


def _named_by(frame: FrameType, names: set[str]) -> list[Any]:
    """Return a frame's variables, and the globals and attributes that have one of these names."""

    def named(scope: dict[str, Any]) -> list[Named]:
        return [(name, item) for name, item in list(scope.items()) if name in names]

    variables = [*locals_of(frame).items(), *named(frame.f_globals)]
    return [value for _, value in reachable(variables, lambda _, value: named(attributes_of(value)))]


def _unbound(value: Any) -> Any:
    """Return the function behind a bound method or a `partial`."""
    while is_exactly(value, functools.partial, MethodType):
        value = value.__func__ if type(value) is MethodType else value.func
    return value


def _names_if_called(value: Any) -> set[str]:
    """Return the names that the user's function or callable object uses, or none for any other value."""
    function = value if type(value) is FunctionType else inspect.getattr_static(type(value), "__call__", None)
    if type(function) is not FunctionType or function.__name__ in _OF_EVERY_LOOP:
        return set()
    is_programs = is_user_file(function.__code__.co_filename, function.__globals__.get("__name__"))
    return _names_in(function.__code__) if is_programs else set()


def _module_of(value: Any) -> str:
    kind = type(value)
    source = value if kind is FunctionType or kind is type else kind
    return str(vars(value).get("__name__") if kind is ModuleType else getattr(source, "__module__", ""))


def _names_in(code: CodeType) -> set[str]:
    """Return the global and attribute names that code uses, also in its comprehensions and lambdas."""
    inner = (item for item in code.co_consts if isinstance(item, CodeType) and item.co_name.startswith("<"))
    return set(code.co_names).union(*map(_names_in, inner))
