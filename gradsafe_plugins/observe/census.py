"""Finds the live objects of a class."""

from __future__ import annotations

import gc
import itertools
from typing import Iterator, TypeVar

T = TypeVar("T")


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
