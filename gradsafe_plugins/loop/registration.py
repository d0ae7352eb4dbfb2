"""This module tells the DDP rules which parameters a reducer has, and how the model has changed since then."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Collection, Iterator

from torch import Tensor, nn

from gradsafe_plugins._python.heap import Named, is_exactly, reachable
from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_state

_LONGEST_CONTAINER, _MAX_OBJECTS = 256, 200_000


class Registration:
    """This lists a reducer's parameters by their ids, which stay valid because the reducer keeps them alive."""

    def __init__(self, wrapper: ddp.Wrapper) -> None:
        registered = ddp.registered_parameters(wrapper)
        self.keys = list(map(id, registered))  # the ids, in the reducer's order
        self.names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
        self._types = {id(parameter): (parameter.dtype, parameter.device) for parameter in registered}

    def keys_at(self, indices: list[int]) -> list[int]:
        """Return the ids at the reducer's indices, or none if a parameter was replaced before gradsafe started."""
        is_known = all(key in self.names for key in self.keys) and max(indices, default=0) < len(self.keys)
        return [self.keys[index] for index in indices] if is_known else []

    def change_to(self, key: int, parameter: Tensor | None) -> str:
        """Say what has cut a registered parameter off from the reducer. `parameter` is None if it left the model."""
        if parameter is None:
            return "replaced or removed"
        if not parameter.requires_grad:
            return "frozen"
        return "cast or moved" if (parameter.dtype, parameter.device) != self._types[key] else ""


def largest_parts(chosen: Collection[int], names: dict[int, str]) -> dict[str, list[int]]:
    """Group the chosen parameters by the path of the largest module that holds only chosen parameters."""
    mixed = {path for key in names.keys() - set(chosen) for path in _paths_to(names[key])}
    parts: dict[str, list[int]] = {}
    for key in chosen:
        part = next((path for path in _paths_to(names[key]) if path not in mixed), names[key])
        parts.setdefault(part, []).append(key)
    return parts


def full_name(model: nn.Module, path: str, name_of: Callable[[nn.Module], str]) -> str:
    """Name a part by the nearest module above it, since the program may know that one better than the whole model."""
    modules = dict(model.named_modules())
    nearest = ["", *(above for above in _paths_to(path) if above in modules)][-1]
    return ".".join(filter(None, [name_of(modules[nearest]), path[len(nearest) :].lstrip(".")]))


def _paths_to(name: str) -> Iterator[str]:
    """Yield "a", "a.b" and "a.b.c" for the name "a.b.c"."""
    return itertools.accumulate(name.split("."), "{}.{}".format)


def parameters_held(model: nn.Module) -> dict[int, str]:
    """Return the names of a model's parameters by id, also of those in plain lists and dicts, which DDP misses."""

    def members(name: str, value: Any) -> list[Named]:
        if issubclass(type(value), nn.Module):
            own = {**own_state(value), **children_of(value)}
            return [(f"{name}.{key}", item) for key, item in own.items() if key not in TORCHS_ATTRIBUTES]
        if is_exactly(value, list, tuple, dict) and len(value) <= _LONGEST_CONTAINER:
            items = value.items() if type(value) is dict else enumerate(value)
            return [(f"{name}[{key!r}]", item) for key, item in items if is_exactly(key, int, str)]
        return []

    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, value in itertools.islice(reachable([("", model)], members, _MAX_OBJECTS, set()), _MAX_OBJECTS):
        if issubclass(type(value), nn.Parameter):
            names.setdefault(id(value), name[1:])
    return names
