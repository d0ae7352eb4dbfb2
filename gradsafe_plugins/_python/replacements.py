"""This module is the one way in which gradsafe replaces an attribute of another library, and later restores it."""

from __future__ import annotations

import functools
import re
import types
import warnings
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

_ABSENT = object()


def _own_value(owner: Any, name: Any) -> Any:
    if isinstance(owner, types.CellType):
        return owner.cell_contents
    if name == "__class__":
        return type(owner)
    if name in ("__code__", "__kwdefaults__"):
        return getattr(owner, name)
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, dict):
        if value is _ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Replacements:
    """This class records replaced attributes of classes, modules, functions, cells or dicts, to restore them together.

    A wrapper that someone else has since wrapped cannot be removed, so it must only call through once `live` is False.
    """

    def __init__(self) -> None:
        self.live = True
        self._made: list[tuple[Any, Any, Any, Any]] = []
        self._afterwards: list[Callable[[], object]] = []

    def __enter__(self) -> Replacements:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def replace(self, owner: Any, name: Any, replacement: Any) -> None:
        self._made.append((owner, name, _own_value(owner, name), replacement))
        _assign(owner, name, replacement)

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any], unless: Callable[[], bool] = bool) -> None:
        """Make each call of the function `owner.name` go to `handler(original, *args, **kwargs)`.

        The call goes straight to the original while `unless()` is true, and once the changes have been undone.
        """
        original = owner[name] if isinstance(owner, dict) else getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if unless() or not self.live:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        if isinstance(original, types.BuiltinFunctionType):
            del wrapper.__wrapped__  # `inspect.signature` would follow it, and raise
        self.replace(owner, name, wrapper)

    def after_restoring(self, action: Callable[[], object]) -> None:
        self._afterwards.append(action)

    def restore(self) -> None:
        self.live = False
        while self._made:
            owner, name, previous, replacement = self._made[-1]
            if _own_value(owner, name) is replacement:
                _assign(owner, name, previous)
            self._made.pop()  # only now, so that a restore that Ctrl-C cuts short can be repeated
        while self._afterwards:
            self._afterwards[-1]()
            self._afterwards.pop()


@contextmanager
def ignoring_warnings(message: str = "") -> Iterator[None]:
    """Ignore warnings in a block. Unlike `catch_warnings`, keep the filters that modules imported meanwhile add."""
    entry = ("ignore", re.compile(message), Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)
