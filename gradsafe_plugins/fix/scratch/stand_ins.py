"""Puts a function of ours in the place of another, wherever that one is known."""

from __future__ import annotations

import functools
import gc
import sys
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, Callable, Iterable, Mapping, Union

from gradsafe_plugins.fix.scratch import real


class StandIn:
    """Passes for a built-in function or a native class. Unlike a function, it does not become a method in a class."""

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._replacement = original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return Union[self._original, other]

    __ror__ = __or__


def rebind(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Replace each original in all loaded modules, in their classes, and among the defaults of their functions."""
    replacements = {id(original): (original, replacement) for original, replacement in pairs}
    seen: set[int] = set()

    def visit(owner: Any) -> None:
        seen.add(id(owner))
        for name, value in list(vars(owner).items()):
            kind = type(value)  # isinstance would wake lazy objects
            if id(value) in replacements:
                setattr(owner, name, replacements[id(value)][1])
            elif kind is staticmethod and id(value.__func__) in replacements:
                setattr(owner, name, staticmethod(replacements[id(value.__func__)][1]))
            elif kind is FunctionType and any(id(default) in replacements for default in value.__defaults__ or ()):
                value.__defaults__ = tuple(replacements.get(id(old), (old, old))[1] for old in value.__defaults__)
            elif issubclass(kind, type) and id(value) not in seen:
                with suppress(TypeError):  # a native class cannot be changed
                    visit(value)

    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith(f"{__package__}."):
            visit(module)


def rebind_in_objects(pairs: Iterable[tuple[Any, Any]]) -> None:
    """After `rebind`, for the originals that dictionaries and attributes hold, such as NumPy's table of openers."""
    originals, replacements = zip(*pairs)
    by_id = dict(zip(map(id, originals), replacements))
    for holder in gc.get_referrers(*originals):
        names = holder if type(holder) is dict else getattr(holder, "__dict__", None)
        if type(names) is dict and names is not vars(real) and "__wrapped__" not in names:
            names.update({name: by_id[id(value)] for name, value in names.items() if id(value) in by_id})


def when_loaded(actions: Mapping[str, Callable[[Any], None]]) -> None:
    """Call each with the module of that name: now if it is loaded, or else before its importer gets it."""

    def watch(loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(self: Any, module: Any) -> None:
            execute(self, module)
            name = getattr(self, "name", "")
            if name in actions and sys.modules.get(name) is module:
                actions[name](module)

        loader.exec_module = exec_module

    watch(SourceFileLoader)
    watch(ExtensionFileLoader)
    for name, action in actions.items():
        if sys.modules.get(name):
            action(sys.modules[name])
