"""Which parameters a DDP wrapper gave to its reducer, and how the model has changed since."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Collection, Iterator

from torch import Tensor, nn

from gradsafe_plugins._python.heap import is_exactly
from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_state

_LONGEST_CONTAINER, _MAX_OBJECTS = 256, 200_000


class Registration:
    """Parameters are known by their ids, which stay valid because the reducer keeps those that it has."""

    def __init__(self, wrapper: ddp.Wrapper) -> None:
        registered = ddp.registered_parameters(wrapper)
        self.keys = list(map(id, registered))  # by the reducer's index
        self.names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
        self._types = {id(parameter): (parameter.dtype, parameter.device) for parameter in registered}

    def keys_at(self, indices: list[int]) -> list[int]:
        """Empty if the order is lost, as it is when a parameter was replaced before gradsafe met the wrapper."""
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
    """Group the chosen parameters by the path of the largest module that holds no others."""
    mixed = {path for key in names.keys() - set(chosen) for path in _paths_to(names[key])}
    parts: dict[str, list[int]] = {}
    for key in chosen:
        parts.setdefault(next((path for path in _paths_to(names[key]) if path not in mixed), names[key]), []).append(
            key
        )
    return parts


def full_name(model: nn.Module, path: str, name_of: Callable[[nn.Module], str]) -> str:
    """Name a part by the nearest module above it, since the program may know that one better than the whole model."""
    modules = dict(model.named_modules())
    nearest = ["", *(above for above in _paths_to(path) if above in modules)][-1]
    return ".".join(filter(None, [name_of(modules[nearest]), path[len(nearest) :].lstrip(".")]))


def _paths_to(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


def parameters_held(model: nn.Module) -> dict[int, str]:
    """Return their names by id, also of those in plain lists and dicts, which DDP does not see."""
    found: dict[int, tuple[str, Any]] = {}
    pending: list[tuple[str, Any]] = [("", model)]
    for name, value in itertools.islice(pending, _MAX_OBJECTS):  # grows while it is read
        if found.setdefault(id(value), (name, value))[0] != name:
            continue
        if issubclass(type(value), nn.Module):
            members = {**own_state(value), **children_of(value)}
            pending += [(f"{name}.{key}", item) for key, item in members.items() if key not in TORCHS_ATTRIBUTES]
        elif is_exactly(value, list, tuple, dict) and len(value) <= _LONGEST_CONTAINER:
            items = value.items() if type(value) is dict else enumerate(value)
            pending += [(f"{name}[{key!r}]", item) for key, item in items if is_exactly(key, int, str)]
    names = {key: name[1:] for key, (name, value) in found.items() if issubclass(type(value), nn.Parameter)}
    return {**names, **{id(parameter): name for name, parameter in model.named_parameters()}}
