"""Finds what the user's code calls an optimizer and its parameters."""

from __future__ import annotations

import re
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterator

import torch
from torch import nn

from gradsafe_plugins._torch.modules import children_of, parameters_in
from gradsafe_plugins.fix.trial import Expressions
from gradsafe_plugins.heap import attributes_of, is_exactly, locals_of
from gradsafe_plugins.ledger.places import user_frames
from gradsafe_plugins.variables import reachable


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_for(optimizer: torch.optim.Optimizer, frame: FrameType) -> Expressions:
    """The shortest expressions that `frame` could use."""
    parameters = parameters_of(optimizer)
    wanted = set(map(id, parameters))
    names = Expressions(has_frozen=not all(parameter.requires_grad for parameter in parameters))

    def is_optimizer(value: object) -> bool:
        return value is optimizer or _wraps(value, optimizer)

    for expression, value in _reachable(frame):
        # type(), since isinstance() would wake a lazy proxy.
        kind = type(value)
        if issubclass(kind, nn.Module):
            if set(map(id, parameters_in(value))) == wanted:
                names.module = names.module or expression
        elif is_exactly(value, list, tuple):
            if len(value) == len(wanted) and set(map(id, value)) == wanted:
                names.sequence = names.sequence or expression
        elif is_optimizer(value):
            names.optimizer = names.optimizer or expression

    def is_network(value: Any) -> bool:
        if issubclass(type(value), nn.Module):
            value = list(parameters_in(value))
        held = value if is_exactly(value, list, tuple) else [value]
        return len(held) > 0 and all(id(item) in wanted for item in held)

    names.network_words = words_for(lambda value: any(map(is_network, _with_subjects(value))))
    names.optimizer_words = words_for(lambda value: any(map(is_optimizer, _with_subjects(value))))
    return names


def _with_subjects(value: Any) -> list[object]:
    """The value, and what it works on if it is a helper such as a scheduler, a moving average or a lambda."""
    if type(value) is FunctionType:
        names = value.__code__.co_names if value.__name__ == "<lambda>" else ()
        return [value.__globals__.get(name) for name in names]
    if issubclass(type(value), (nn.Module, ModuleType, type, torch.Tensor, torch.optim.Optimizer)):
        return [value]
    return [value, *attributes_of(value).values()]


def words_for(is_meant: Callable[[Any], bool]) -> set[str]:
    """The variables, attributes and keys under which the user's running functions know such values."""
    words: set[str] = set()
    for frame in user_frames():
        found = [expression for expression, value in _reachable(frame) if is_meant(value)]
        outermost = (text for text in found if not any(text.startswith(f"{other}.") for other in found))
        words.update(re.findall(r"\w+", text)[-1] for text in outermost)
    return words - {"self"}


def _reachable(frame: FrameType) -> Iterator[tuple[str, Any]]:
    own = locals_of(frame)
    shadowed = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *own}
    variables = [*own.items(), *(item for item in frame.f_globals.items() if item[0] not in shadowed)]
    return reachable(((name, value) for name, value in variables if name.isidentifier()), _members)


def _members(expression: str, value: object) -> list[tuple[str, object]]:
    if type(value) is dict:
        return (
            [(f'{expression}["{key}"]', item) for key, item in value.items() if _is_plain_name(key)]
            if len(value) < 32
            else []
        )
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
