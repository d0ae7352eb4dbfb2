"""Finds what the user's code calls an optimizer, its parameters, and the tensors that it holds."""

from __future__ import annotations

import weakref
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, Callable, Iterator

import torch
from torch import nn

from gradsafe_plugins._python.heap import attributes_of, is_exactly, locals_of, reachable
from gradsafe_plugins._torch.modules import children_of, parameters_in
from gradsafe_plugins.fix.trial import Expressions
from gradsafe_plugins.source.places import user_frames

_MAX_TENSORS, _MAX_ELEMENTS = 200, 10**7


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_for(optimizer: torch.optim.Optimizer, frame: FrameType) -> Expressions:
    """The shortest expressions that `frame` could use."""
    parameters = parameters_of(optimizer)
    wanted = set(map(id, parameters))
    names = Expressions(has_frozen=not all(parameter.requires_grad for parameter in parameters))

    for expression, value in _reachable(frame, _members):
        if issubclass(type(value), nn.Module):  # isinstance() would wake a lazy proxy
            if set(map(id, parameters_in(value))) == wanted:
                names.module = names.module or expression
        elif value is optimizer or _wraps(value, optimizer):
            names.optimizer = names.optimizer or expression
    return names


def held_tensors() -> dict[str, weakref.ref[Any]]:
    """The tensors and NumPy arrays near the running functions' variables, as far as they are cheap to compare."""
    found: dict[str, weakref.ref[Any]] = {}
    elements = 0
    for frame in user_frames():
        for expression, value in _reachable(frame, _contents):
            is_array = type(value).__name__ == "ndarray" and value.dtype.name in ("float32", "float64", "int64")
            if is_array or (type(value) is torch.Tensor and not getattr(value, "is_nested", False)):
                size = value.size if is_array else value.numel()
                if elements + size <= _MAX_ELEMENTS and len(found) < _MAX_TENSORS:
                    found[expression], elements = weakref.ref(value), elements + size
    return found


def _contents(expression: str, value: Any) -> list[tuple[str, object]]:
    if is_exactly(value, list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        return [(f"{expression}[{key!r}]", item) for key, item in islice(items, 16) if is_exactly(key, int, str)]
    is_opaque = issubclass(type(value), (type, ModuleType, torch.optim.Optimizer))
    return [] if is_opaque else [(f"{expression}.{name}", item) for name, item in attributes_of(value).items()]


def _reachable(frame: FrameType, members: Callable[[str, Any], list[tuple[str, object]]]) -> Iterator[tuple[str, Any]]:
    own = locals_of(frame)
    shadowed = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *own}
    variables = [*own.items(), *(item for item in frame.f_globals.items() if item[0] not in shadowed)]
    return reachable(((name, value) for name, value in variables if name.isidentifier()), members)


def _members(expression: str, value: object) -> list[tuple[str, object]]:
    if type(value) is dict:
        return [(f'{expression}["{key}"]', item) for key, item in islice(value.items(), 32) if _is_plain_name(key)]
    if expression != "self" and not issubclass(type(value), nn.Module):
        return []
    members = {**getattr(value, "__dict__", {}), **(children_of(value) if isinstance(value, nn.Module) else {})}
    return [(f"{expression}.{name}", member) for name, member in members.items() if _is_plain_name(name)]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not name.startswith("_")


def _wraps(value: object, optimizer: torch.optim.Optimizer) -> bool:
    """As the optimizer classes of Lightning, Accelerate and MMEngine do."""
    if issubclass(type(value), type) or not hasattr(type(value), "zero_grad"):
        return False
    return getattr(value, "param_groups", None) is optimizer.param_groups
