"""Finds live objects: those of a class, and the functions of a module."""

from __future__ import annotations

import gc
import itertools
import types
from typing import Any, Iterator, TypeVar

T = TypeVar("T")

_NESTING = 4
_LONGEST_TABLE = 1000  # a longer list or dict is data


def family(base: type[T]) -> Iterator[type[T]]:
    pending = [base]
    while pending:
        kind = pending.pop()
        pending += type.__subclasses__(kind)
        yield kind


def instances_of(base: type[T]) -> list[T]:
    # The loop over about a million objects runs in C. Classes go by id, since a metaclass may forbid hashing.
    kinds = set(map(id, family(base)))
    everything = gc.get_objects()
    return list(itertools.compress(everything, map(kinds.__contains__, map(id, map(type, everything)))))


def functions_of(namespace: dict[str, Any]) -> Iterator[types.FunctionType]:
    """Those that a module defines and holds, also in classes, tables and decorators. `gc.freeze()` hides none."""
    level = list(namespace.values())
    for _ in range(_NESTING):
        inner: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is types.FunctionType:
                if item.__globals__ is namespace:
                    yield item
                inner += gc.get_referents(*item.__closure__ or ())
            elif issubclass(kind, type):
                if vars(item).get("__module__") == namespace.get("__name__"):
                    inner += vars(item).values()
            elif issubclass(kind, (staticmethod, classmethod, property)) or (
                (kind is dict or kind is list or kind is tuple) and len(item) <= _LONGEST_TABLE
            ):
                inner += gc.get_referents(item)
        level = inner
