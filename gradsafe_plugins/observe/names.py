"""Names for modules and optimizers that the user recognises. Looked up only for a finding."""

from __future__ import annotations

import sys
import weakref
from types import FrameType, ModuleType
from typing import Any, Iterator

from torch import nn

from gradsafe_plugins.observe.census import instances_of
from gradsafe_plugins.observe.events import OptimizerInfo
from gradsafe_plugins.observe.sites import Place, frames_of, is_user_frame, module_of
from gradsafe_plugins.report.model import Site

_SEARCH_DEPTH = 2
_LARGEST_CONTAINER = 256


class Names:
    def __init__(self) -> None:
        self._given: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._parents: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._indexed: dict[int, weakref.ref[nn.Module]] = {}

    def name_module(self, module: nn.Module, name: str) -> None:
        self._given[id(module)] = weakref.ref(module), name

    def site(self, place: Place | None, operation: str | None = None, tensor: str | None = None) -> Site | None:
        if not place or not place[0]:
            return None
        stack = frames_of(place)
        site = Site(**vars(stack[-1]), stack=stack, operation=operation, tensor=tensor)
        module = module_of(place)
        if module is not None:
            site.module = self._path(module)
            site.module_class = f"{type(module).__module__}.{type(module).__qualname__}"
        return site

    def optimizer(self, info: OptimizerInfo) -> str:
        optimizer = info.optimizer()
        if info.name is None and optimizer is not None:
            info.name = _variable_holding(optimizer)
        return info.name or f"{info.kind} #{info.number}"

    def _path(self, module: nn.Module) -> str:
        indexed = self._indexed.get(id(module))
        if indexed is None or indexed() is not module:
            self._index_modules()
        parts: list[str] = []
        seen = set()
        while id(module) not in seen:
            seen.add(id(module))
            named, name = self._given.get(id(module), (None, ""))
            if named is not None and named() is module:
                return ".".join([name, *parts])
            reference, attribute = self._parents.get(id(module), (None, ""))
            parent = None if reference is None else reference()
            if parent is None:
                break
            parts.insert(0, attribute)
            module = parent
        return ".".join([_variable_holding(module) or type(module).__name__, *parts])

    def _index_modules(self) -> None:
        modules = instances_of(nn.Module)
        self._indexed = {id(module): weakref.ref(module) for module in modules}
        self._parents = {
            id(child): (weakref.ref(parent), name)
            for parent in modules
            if isinstance(vars(parent).get("_modules"), dict)
            for name, child in parent._modules.items()
        }


def _variable_holding(wanted: object) -> str | None:
    """The shortest expression for `wanted` among the variables of the running user frames."""
    level: list[tuple[str, Any]] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_frame(frame):
            # The outer name says more: a helper calls every optimizer `opt`.
            level = [*frame.f_locals.items(), *level, *frame.f_globals.items()]
        frame = frame.f_back
    level += vars(sys.modules.get("__main__", sys)).items()
    level = list({(name, id(value)): (name, value) for name, value in level if str(name)[:2] != "__"}.values())
    for depth in range(_SEARCH_DEPTH + 1):
        for name, value in level:
            if value is wanted and name != "self":
                return name[len("self.") :] if name.startswith("self.") else name
        if depth < _SEARCH_DEPTH:
            level = [member for name, value in level for member in _members(name, value)]
    return None


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple):
        if len(value) <= _LARGEST_CONTAINER:
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif issubclass(kind, dict):
        if dict.__len__(value) <= _LARGEST_CONTAINER:
            yield from ((f"{name}[{key!r}]", item) for key, item in list(dict.items(value)) if isinstance(key, str))
    elif not issubclass(kind, (type, ModuleType)) and kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__") if "__dict__" in dir(kind) else {}
        yield from ((f"{name}.{key}", item) for key, item in list(attributes.items()))
