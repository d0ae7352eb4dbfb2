"""This module finds the program's live objects, and runs none of the program's code to do so.

`walk` is the one search over them. Its callers say which members of an object to follow: session/ to name a variable,
saved/ to learn which tensors a hook can read, and fix/ to find an expression for an optimizer.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import sys
from types import CellType, CodeType, FrameType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, Callable, Iterable, Iterator, Tuple, TypeVar

T = TypeVar("T")
_BUILTIN_LOOKUPS = frozenset({"locals", "vars"})
_FRAME_LOOKUPS = frozenset({"f_locals", "getargvalues"})
# These instructions use the result of `locals()` without keeping it, as in `**locals()` and `text % locals()`.
_ONLY_READ = frozenset({"CALL_FUNCTION_EX", "DICT_MERGE", "DICT_UPDATE", "BINARY_MODULO", "BINARY_OP"})
_BUILT_IN_GETTERS = (GetSetDescriptorType, MemberDescriptorType)
_HOLD_FUNCTIONS = (CellType, MethodType, classmethod, staticmethod, property, functools.partial)
Named = Tuple[str, Any]  # an expression in the program's source, and its value


def walk(roots: Iterable[T], members: Callable[[T], Iterable[T]], depth: int = sys.maxsize) -> Iterator[T]:
    """Yield the roots and what `members` leads to in up to `depth` steps, each object once and the nearest first."""
    seen: dict[int, T] = {}  # holding the objects keeps their ids from being reused
    for _ in range(depth + 1):
        level = []
        for item in roots:
            if id(item) not in seen:
                seen[id(item)] = item
                level.append(item)
                yield item
        if not level:
            return
        roots = itertools.chain.from_iterable(map(members, level))


def reachable(
    variables: Iterable[Named],
    members: Callable[[str, Any], Iterable[Named]],
    depth: int = 2,
    entered: set[int] | None = None,
) -> Iterator[Named]:
    """Yield the variables and what `members` leads to, with their expressions. Depth 2 reaches `self.model.encoder`.

    If `entered` is a set, it collects ids, so that an object with several names is searched only once.
    """

    def members_of(named: Named) -> Iterable[Named]:
        if entered is not None:
            if id(named[1]) in entered:
                return ()
            entered.add(id(named[1]))
        return members(*named)

    roots = [(name, value) for name, value in variables if isinstance(name, str) and not name.startswith("__")]
    return walk(roots, members_of, depth)


def family(base: type[T]) -> Iterator[type[T]]:
    """Yield a class and all its subclasses."""
    return walk([base], type.__subclasses__)


def instances_of(base: type[T]) -> list[T]:
    """Return every live instance of a class. This searches the whole heap, so a healthy iteration must not call it."""
    kinds = set(map(id, family(base)))  # by id, since a metaclass may forbid hashing
    # `gc.get_objects()` includes other threads' half-built objects, so its list must be gone before they run again.
    # So it is filled, filtered and emptied by lazy iterators, within one call into C.
    everything: list[Any] = []
    fill: Iterator[Any] = filter(None, map(everything.extend, itertools.starmap(gc.get_objects, [()])))
    wanted = itertools.compress(everything, map(kinds.__contains__, map(id, map(type, everything))))
    return list(itertools.chain(fill, wanted, iter(everything.clear, None)))


def functions_behind(values: Iterable[Any]) -> Iterator[FunctionType]:
    """Yield the functions among the values, in their classes and under decorators, even after `gc.freeze()`."""

    def members(item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind is FunctionType:
            return item.__closure__ or ()
        if issubclass(kind, type):
            read = functools.partial(type.__getattribute__, item)  # a metaclass's own may run the program's code
            return [*read("__dict__").values(), *read("__bases__")]
        return gc.get_referents(item) if issubclass(kind, _HOLD_FUNCTIONS) else [kind]

    return (item for item in walk(list(values), members) if type(item) is FunctionType)


def is_exactly(value: object, *kinds: type) -> bool:
    """Return `type(value) in kinds`, without running the `__eq__` of a metaclass."""
    return id(type(value)) in map(id, kinds)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return `vars(value)`, or nothing for an object whose `__dict__` is unset or is a property, as a proxy's is."""
    getter = next((vars(base)["__dict__"] for base in type(value).__mro__ if "__dict__" in vars(base)), None)
    with contextlib.suppress(AttributeError):
        if isinstance(getter, _BUILT_IN_GETTERS) and type(own := getter.__get__(value)) is dict:
            return own
    return {}


def variable_names(code: CodeType) -> tuple[str, ...]:
    """Return the names of a function's variables, with those that it shares with outer and inner functions."""
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's variables, without the snapshot that `f_locals` leaves in the frame before Python 3.13.

    That snapshot would keep deleted variables alive.
    """
    if hides_its_variables(frame):
        return {}
    snapshot, code = frame.f_locals, frame.f_code
    found = dict(snapshot)
    # Three references are the frame's, ours and `getrefcount`'s. A fourth is the program's, from `locals()`.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in variable_names(code):
            snapshot.pop(name, None)
    return found


def hides_its_variables(frame: FrameType) -> bool:
    """Return whether a function may have kept the result of `locals()`, which reading `f_locals` would change."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    names = code.co_names
    return not _FRAME_LOOKUPS.isdisjoint(names) or (not _BUILTIN_LOOKUPS.isdisjoint(names) and _keeps_locals(code))


@functools.lru_cache(maxsize=64)
def _keeps_locals(code: CodeType) -> bool:
    """Return whether code calls `locals()`, or `vars()` with no argument, for more than to unpack or format it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    return any(
        load.opname == "LOAD_GLOBAL"
        and load.argval in _BUILTIN_LOOKUPS
        and "CALL" in call.opname
        and use.opname not in _ONLY_READ
        for load, call, use in zip(steps, steps[1:], steps[2:])
    )
