"""Reversible replacement of attributes."""

from __future__ import annotations

import types
from typing import Any

_INHERITED = object()


def _own_value(owner: Any, name: str) -> Any:
    if isinstance(owner, types.CellType):
        return owner.cell_contents
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _INHERITED)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif value is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


class Patches:
    """Replacements that are undone together. An owner is a class, a module, a closure cell or a dict of globals.

    A replacement that someone else has since wrapped cannot be removed, so each must pass through once `live` is false.
    """

    def __init__(self) -> None:
        self.live = True
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        self._replaced.append((owner, name, _own_value(owner, name), replacement))
        _assign(owner, name, replacement)

    def restore(self) -> None:
        self.live = False
        while self._replaced:
            owner, name, previous, replacement = self._replaced[-1]
            if _own_value(owner, name) is replacement:
                _assign(owner, name, previous)
            self._replaced.pop()
