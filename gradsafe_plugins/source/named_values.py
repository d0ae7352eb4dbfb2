"""This module finds what the names in a line of the program stand for, without running code. scopes.py builds on it."""

from __future__ import annotations

import inspect
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from gradsafe_plugins._python.heap import is_exactly, locals_of, variable_names
from gradsafe_plugins._torch.modules import children_of, own_state
from gradsafe_plugins.source.places import user_frames
from gradsafe_plugins.source.statements import statement_at

UNKNOWN: Any = object()  # for a value that cannot be found without running code


def look_up(frame: FrameType, name: str) -> Any:
    """Return the value of a variable or a chain of attributes in a frame, or None if it has none."""
    first, *attributes = name.split(".")
    is_local = first in variable_names(frame.f_code)
    value: Any = locals_of(frame).get(first, None if is_local else frame.f_globals.get(first))
    for attribute in attributes:
        value = attribute_of(value, attribute)
    return None if value is UNKNOWN else value


def attribute_of(owner: Any, name: str) -> Any:
    """Return what `getattr` would, or UNKNOWN where that would run code, as a property does."""
    if owner is UNKNOWN:
        return UNKNOWN
    if issubclass(type(owner), ModuleType):
        return vars(owner).get(name, UNKNOWN)
    members = {**own_state(owner), **children_of(owner)} if issubclass(type(owner), nn.Module) else {}
    if name in members and name != "forward":  # frameworks assign their own wrappers to `module.forward`
        return members[name]
    found = inspect.getattr_static(type(owner) if name == "forward" else owner, name, UNKNOWN)
    if type(found) is staticmethod:
        return found.__func__
    if type(found) is FunctionType and found is inspect.getattr_static(type(owner), name, None):
        return MethodType(found, owner)
    return UNKNOWN if type(found) is not FunctionType and hasattr(type(found), "__get__") else found


def item_of(container: Any, key: Any) -> Any:
    """Return `container[key]`, or UNKNOWN. For an unknown key, a container of modules stands for any of them."""
    if issubclass(type(container), (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return children_of(container).get(str(key), container) if is_exactly(key, int, str) else container
    if type(container) is dict and is_exactly(key, int, str):
        return container.get(key, UNKNOWN)
    if is_exactly(container, list, tuple) and type(key) is int and -len(container) <= key < len(container):
        return container[key]
    return UNKNOWN


def function_in(value: Any) -> tuple[FunctionType | None, list[Any]]:
    """Return the Python function that runs when this is called, without its decorators, and its `self` if any."""
    if value is not UNKNOWN and not is_exactly(value, FunctionType, MethodType) and not issubclass(type(value), type):
        value = attribute_of(value, "forward" if issubclass(type(value), nn.Module) else "__call__")
    function, receiver = (value.__func__, [value.__self__]) if type(value) is MethodType else (value, [])
    while type(function) is FunctionType and type(vars(function).get("__wrapped__")) is FunctionType:
        function = vars(function)["__wrapped__"]
    return (function, receiver) if type(function) is FunctionType else (None, [])


def iterator_given_to(word: str) -> object | None:
    """Return an iterator that the program's running statement passes to a function with that word in its name."""
    frame = next(user_frames(), None)
    statement = None if frame is None else statement_at(frame.f_code.co_filename, frame.f_lineno)
    values = (look_up(frame, name) for name in statement.arguments_of(word)) if frame and statement else ()
    return next((value for value in values if hasattr(type(value), "__next__")), None)
