"""Reads from a function's bytecode which names it uses, and how. It needs no torch, so every Python can test it."""

from __future__ import annotations

import dis
import functools
from types import CodeType

_LOOKUPS_BY_FRAME = frozenset({"super", "locals", "vars", "eval", "exec"})
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def variables_loaded(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may load two variables, or store one and load another."""
    if "LOAD_FAST" not in step.opname and step.opname not in ("LOAD_DEREF", "LOAD_CLASSDEREF"):
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[1:] if step.opname.startswith("STORE") else names


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Leave out those that only widen the argument of the next one."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@functools.lru_cache(maxsize=4096)
def attributes_read(code: CodeType, variable: str) -> frozenset[str] | None:
    """None if the variable is used in any other way than to read or assign an attribute."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    if any(variable in function.co_freevars for function in inner) or not _LOOKUPS_BY_FRAME.isdisjoint(code.co_names):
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
    """The globals that it loads; and those with its attributes and strings."""
    global_names = {step.argval for step in instructions_of(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    all_names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            global_names |= inner[0]
            all_names |= inner[1]
    return frozenset(global_names), frozenset(all_names)


def attributes_used(code: CodeType) -> set[tuple[str, str]]:
    """Return ("load", name) and ("store", name) for the attributes of any object, also in nested functions."""
    kinds = (*ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR")
    steps = [step for step in instructions_of(code) if step.opname in kinds]
    uses = {(step.opname.partition("_")[0].lower(), step.argval) for step in steps}
    return uses.union(*(attributes_used(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def line_at(code: CodeType, offset: int) -> int:
    lines = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    return lines[-1] if lines else code.co_firstlineno
