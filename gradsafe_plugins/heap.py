"""Finds live objects: the subclasses and instances of a class, and the variables of a frame."""

from __future__ import annotations

import gc
import inspect
import itertools
import sys
from types import FrameType
from typing import Any, Iterator, TypeVar

T = TypeVar("T")


def family(base: type[T]) -> Iterator[type[T]]:
    pending = [base]
    while pending:
        kind = pending.pop()
        pending += type.__subclasses__(kind)
        yield kind


def instances_of(base: type[T]) -> list[T]:
    """Searches the whole heap, so it is kept for findings."""
    kinds = set(map(id, family(base)))  # by id, since a metaclass may forbid hashing
    # The list of all objects holds other threads' half-built ones, and must be gone before those threads run again.
    # So it is filled, filtered and emptied by lazy iterators, within one call into C.
    everything: list[Any] = []
    fill: Iterator[Any] = filter(None, map(everything.extend, itertools.starmap(gc.get_objects, [()])))
    wanted = itertools.compress(everything, map(kinds.__contains__, map(id, map(type, everything))))
    return list(itertools.chain(fill, wanted, iter(everything.clear, None)))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a snapshot in the frame that would keep deleted variables alive."""
    snapshot, code = frame.f_locals, frame.f_code
    found = dict(snapshot)
    # The frame, this function and the call hold it; one more holder is the program, through `locals()`.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found
