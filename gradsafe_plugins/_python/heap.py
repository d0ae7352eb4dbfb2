"""Finds live objects: subclasses, instances, functions, attributes, and a frame's variables with what they lead to."""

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
_ONLY_READ = frozenset({"CALL_FUNCTION_EX", "DICT_MERGE", "DICT_UPDATE", "BINARY_MODULO", "BINARY_OP"})  # `**` and `%`
_BUILT_IN_GETTERS = (GetSetDescriptorType, MemberDescriptorType)
_HOLD_FUNCTIONS = (CellType, MethodType, classmethod, staticmethod, property, functools.partial)
Named = Tuple[str, Any]

_DEPTH = 2  # reaches `self.model.generator`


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


def functions_behind(values: Iterable[Any]) -> Iterator[FunctionType]:
    """Those among the values, their methods and what decorators wrap. `gc.freeze()` hides none of these."""
    pending, seen = list(values), set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        kind = type(item)
        if kind is FunctionType:
            yield item
            pending += item.__closure__ or ()
        elif issubclass(kind, type):
            read = functools.partial(type.__getattribute__, item)  # a metaclass's own may run the program's code
            pending += [*read("__dict__").values(), *read("__bases__")]
        else:
            pending += gc.get_referents(item) if issubclass(kind, _HOLD_FUNCTIONS) else [kind]


def is_exactly(value: object, *kinds: type) -> bool:
    """As `type(value) in kinds`, which would run the `__eq__` of a metaclass."""
    return id(type(value)) in map(id, kinds)


def attributes_of(value: Any) -> dict[str, Any]:
    """Runs none of the program's code: a proxy's `__dict__` is a property, and a compiled class's may be unset."""
    getter = next((vars(base)["__dict__"] for base in type(value).__mro__ if "__dict__" in vars(base)), None)
    with contextlib.suppress(AttributeError):
        if isinstance(getter, _BUILT_IN_GETTERS) and type(own := getter.__get__(value)) is dict:
            return own
    return {}


def variable_names(code: CodeType) -> tuple[str, ...]:
    """A function's own, and those that it shares with the functions around and inside it."""
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, `f_locals` leaves a snapshot in the frame that would keep deleted variables alive."""
    if hides_its_variables(frame):
        return {}
    snapshot, code = frame.f_locals, frame.f_code
    found = dict(snapshot)
    # The frame, this function and the call refer to it. Any further reference is the program's, from `locals()`.
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(snapshot) <= 3:
        for name in variable_names(code):
            snapshot.pop(name, None)
    return found


def hides_its_variables(frame: FrameType) -> bool:
    """Whether it is a function that may have kept its snapshot, into which a look would write."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    names = code.co_names
    return not _FRAME_LOOKUPS.isdisjoint(names) or (not _BUILTIN_LOOKUPS.isdisjoint(names) and _keeps_locals(code))


@functools.lru_cache(maxsize=64)
def _keeps_locals(code: CodeType) -> bool:
    """Whether it calls `locals()`, or `vars()` with no argument, for more than to unpack or format the result."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    return any(
        load.opname == "LOAD_GLOBAL"
        and load.argval in _BUILTIN_LOOKUPS
        and "CALL" in call.opname
        and use.opname not in _ONLY_READ
        for load, call, use in zip(steps, steps[1:], steps[2:])
    )


def reachable(
    variables: Iterable[Named], members: Callable[[str, Any], Iterable[Named]], depth: int = _DEPTH
) -> Iterator[Named]:
    """Yield what the variables lead to, shortest expressions first. `members` goes one step beyond an expression."""
    level = [(name, value) for name, value in variables if isinstance(name, str) and not name.startswith("__")]
    yield from level
    for _ in range(depth):
        parents, level = level, []
        for member in (member for name, value in parents for member in members(name, value)):
            level.append(member)
            yield member
