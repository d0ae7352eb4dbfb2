"""This module reads from the bytecode of an `autograd.Function` what it does with its arguments and with `ctx`.

saved/ treats a tensor on `ctx` as saved only if backward reads its values.
"""

from __future__ import annotations

import functools
import inspect
import re
from types import CodeType, FunctionType
from typing import Any

from gradsafe_plugins.source.bytecode import ATTRIBUTE_LOADS, code_of, instructions_of, nested_code, variables_loaded

METADATA = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_cuda", "requires_grad"})
_TAKES_A_TEMPLATE = re.compile(r"_(like|as)\b")  # as in `torch.zeros_like(ctx.x)`
_HELPERS = (FunctionType, staticmethod, classmethod)


@functools.lru_cache(maxsize=4096)
def count_reads(code: CodeType | None, name: str, is_attribute: bool) -> int:
    """Count the places that read this variable or attribute for more than its shape or type."""
    if code is None:
        return 0
    steps = [step for step in instructions_of(code) if step.opname != "PUSH_NULL"]
    count = sum(count_reads(inner, name, is_attribute) for inner in nested_code(code))
    for at, (step, following) in enumerate(zip(steps, steps[1:])):
        names = variables_loaded(step)
        if is_attribute:
            names = (step.argval,) if step.opname in ATTRIBUTE_LOADS else ()
        is_template = any(_TAKES_A_TEMPLATE.search(it.argrepr) for it in steps[max(at - 2, 0) : at])
        is_metadata = following.opname in ATTRIBUTE_LOADS and (
            following.argval in METADATA or following.argval.startswith("new_")
        )
        if not is_template:
            count += names[: -1 if is_metadata else None].count(name)  # the attribute is of the last name
    return count


def reads_attribute(function: Any, name: str) -> bool:
    """Return whether a Function's backward, a parent's backward or a helper that they name reads this attribute."""
    methods = [inspect.unwrap(base.backward) for base in function.__mro__ if "backward" in vars(base)]
    for method in list(filter(inspect.isfunction, methods)):
        for word in method.__code__.co_names:
            helpers = method.__globals__.get(word), inspect.getattr_static(function, word, None)
            methods += [getattr(it, "__func__", it) for it in helpers if type(it) in _HELPERS and word != "forward"]
    return any(count_reads(code_of(method), name, True) for method in methods)
