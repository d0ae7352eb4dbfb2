"""Keeps TorchDynamo and TorchScript working while torch's functions are wrapped."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from typing import Any, Callable, Iterator

import torch

# Tables keyed by torch's own functions and filled on first use. Filled under our wrappers, they would stay wrong.
_LAZY_TABLES = (
    ("torch.overrides", "get_overridable_functions"),
    ("torch.overrides", "get_ignored_functions"),
    ("torch.overrides", "get_testing_overrides"),
    ("torch.overrides", "_get_tensor_methods"),
    ("torch.jit._builtins", "_get_builtin_table"),
    ("torch.utils._device", "_device_constructors"),
    ("torch._prims.context", "torch_to_refs_map"),
    ("torch._dynamo.trace_rules", "get_torch_obj_rule_map"),
    ("torch._dynamo.trace_rules", "get_tensor_method"),
)


def _never() -> bool:
    return False


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


# True only in code that Dynamo traces: a wrapper then calls straight through and leaves no mark on the graph.
is_traced: Callable[[], bool] = (
    _find("torch.compiler", "is_dynamo_compiling") or _find("torch._dynamo.external_utils", "is_compiling") or _never
)
# Also true while the compiler's later stages run the model on fake tensors.
is_compiling: Callable[[], bool] = _find("torch.compiler", "is_compiling") or _never


@functools.lru_cache(maxsize=None)
def prepare() -> None:
    """Call before anything is wrapped."""
    skip_code = _find("torch._dynamo.eval_frame", "skip_code")
    for module, name in _LAZY_TABLES:
        table = _find(module, name)
        if table is not None:
            table()
    if skip_code is not None:
        # Hooks also fire between the graphs of a compiled function, where Dynamo would compile them too.
        for code in _our_code():
            skip_code(code)


def _our_code() -> Iterator[types.CodeType]:
    pending: list[Any] = []
    for name, module in list(sys.modules.items()):
        if name.startswith("gradsafe_plugins."):
            pending += [value for value in vars(module).values() if getattr(value, "__module__", None) == name]
    while pending:
        item = pending.pop()
        if isinstance(item, type):
            pending += [value for value in vars(item).values() if not isinstance(value, type)]
        elif isinstance(item, (staticmethod, classmethod)):
            pending.append(item.__func__)
        elif isinstance(item, property):
            pending.append(item.fget)
        elif isinstance(item, types.FunctionType):
            pending.append(getattr(item, "__wrapped__", item.__code__))
        elif isinstance(item, types.CodeType):
            yield item
            pending += item.co_consts


def script_as(wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Have TorchScript compile `wrapper` to the operator that `original` stands for."""
    table = torch.jit._builtins._get_builtin_table()
    if id(original) in table:
        # The table is keyed by address, so the wrapper must outlive its entry.
        _scripted_wrappers.append(wrapper)
        table[id(wrapper)] = table[id(original)]


_scripted_wrappers: list[Callable[..., Any]] = []


def has_compiled_code() -> bool:
    with contextlib.suppress(KeyError, AttributeError):
        return bool(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])
    return False
