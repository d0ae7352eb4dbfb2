"""This module reads from a function's bytecode which names it uses, and how.

reach.py and ctx_uses.py learn from it what a hook or a Function can read. It needs no torch, so that
`make test-pythons` can test it on every Python.
"""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType
from typing import Any

_LOOKUPS_BY_FRAME = frozenset({"super", "locals", "vars", "eval", "exec"})
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def code_of(function: Any) -> CodeType | None:
    """Return a function's code, looking through decorators such as `custom_fwd` and `once_differentiable`."""
    return getattr(inspect.unwrap(function), "__code__", None)


def nested_code(code: CodeType) -> list[CodeType]:
    """Return the code of the functions, classes and comprehensions that are defined directly in this code."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def variables_loaded(step: dis.Instruction) -> tuple[str, ...]:
    """Return the variables that an instruction loads. From Python 3.13 it may load two, or store one and load one."""
    if "LOAD_FAST" not in step.opname and step.opname not in ("LOAD_DEREF", "LOAD_CLASSDEREF"):
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[1:] if step.opname.startswith("STORE") else names


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions, without those that only widen the argument of the next one."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def attributes_read(code: CodeType, variable: str) -> frozenset[str] | None:
    """Return the attributes that the code reads from a variable, or None if it uses the variable in any other way."""
    is_shared = any(variable in inner.co_freevars for inner in nested_code(code))
    if is_shared or not _LOOKUPS_BY_FRAME.isdisjoint(code.co_names):
        return None
    steps, names = instructions_of(code), set()
    for step, following in zip(steps, steps[1:]):
        loaded = variables_loaded(step)
        if variable not in loaded:
            continue
        if variable in loaded[:-1] or following.opname not in (*ATTRIBUTE_LOADS, "STORE_ATTR"):
            return None
        if following.opname != "STORE_ATTR":
            names.add(following.argval)
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that the code loads, and then all its names and strings, also in nested functions."""
    global_names = {step.argval for step in instructions_of(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    all_names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for inner_globals, inner_names in map(names_in, nested_code(code)):
        global_names |= inner_globals
        all_names |= inner_names
    return frozenset(global_names), frozenset(all_names)


def attributes_used(code: CodeType) -> set[tuple[str, str]]:
    """Return ("load", name) and ("store", name) for the attributes of any object, also in nested functions."""
    kinds = (*ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR")
    steps = [step for step in instructions_of(code) if step.opname in kinds]
    uses = {(step.opname.partition("_")[0].lower(), step.argval) for step in steps}
    return uses.union(*map(attributes_used, nested_code(code)))


def line_at(code: CodeType, offset: int) -> int:
    lines = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    return lines[-1] if lines else code.co_firstlineno
