"""Reads from the bytecode of an `autograd.Function` what it does with its arguments and the attributes of `ctx`."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType
from typing import Any

METADATA = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "requires_grad"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def code_of(method: Any) -> CodeType | None:
    """Past decorators such as `custom_fwd` and `once_differentiable`."""
    return getattr(inspect.unwrap(method), "__code__", None)


@functools.lru_cache(maxsize=4096)
def count_reads(code: CodeType | None, name: str, is_attribute: bool) -> int:
    """Count the places that read this variable or attribute for more than its shape or type."""
    if code is None:
        return 0
    steps = list(dis.get_instructions(code))
    count = sum(count_reads(inner, name, is_attribute) for inner in code.co_consts if isinstance(inner, CodeType))
    for step, following in zip(steps, steps[1:]):
        is_load = (
            step.opname in _ATTRIBUTE_LOADS
            if is_attribute
            else "LOAD_FAST" in step.opname or "LOAD_DEREF" in step.opname
        )
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Python 3.13 loads two at once
        if is_load and not (following.opname in _ATTRIBUTE_LOADS and following.argval in METADATA):
            count += names.count(name)
    return count
