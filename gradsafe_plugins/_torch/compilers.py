"""This module keeps TorchDynamo and TorchScript working while torch's functions are wrapped.

Dynamo traces through every wrapper that a compiled function calls, so wrappers ask `is_traced` before they act.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from typing import Any, Callable, Iterable, Iterator

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find

GENERATED_CODE = "torch._inductor."  # the code that the compiler writes has module names like this

# These tables of torch's functions are filled on first use. Filled under our wrappers, they would stay wrong.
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
# From torch 2.5, the compiler puts saved-tensor hooks aside while it traces.
DEFERS_HOOKS = find("torch._C._autograd", "_saved_tensors_hooks_set_tracing") is not None


# Torch 2.3 added these functions of `torch.compiler`, and torch 1 has no Dynamo. The fallback `bool` returns False.
in_dynamo: Callable[[], bool] = (
    find("torch.compiler", "is_dynamo_compiling") or find("torch._dynamo.external_utils", "is_compiling") or bool
)
_has_compiling_flag: Callable[[], bool] = find("torch.compiler", "is_compiling") or bool
_tracing_context: Callable[[], object] = getattr(find("torch._guards", "TracingContext"), "try_get", bool)
is_jit_tracing: Callable[[], bool] = find("torch._C", "_is_tracing") or bool
in_backend: list[int] = []  # the threads on which a backend is compiling


def is_traced() -> bool:
    """Return whether Dynamo or a backend is tracing this code. A wrapper must then call straight through."""
    return in_dynamo() or (bool(in_backend) and threading.get_ident() in in_backend)


def is_compiling() -> bool:
    """Return whether code is being traced, or torch.export is running the model on fake tensors."""
    return _has_compiling_flag() or is_traced() or bool(_tracing_context())


def call_before(
    replacements: Replacements, owner: Any, name: str, handler: Callable[..., None], count: int = 1
) -> None:
    """Wrap a function or method, so that `handler` is called before it with its first `count` arguments."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        handler(*(*args, *kwargs.values())[:count])
        return original(*args, **kwargs)

    replacements.wrap(owner, name, call, unless=is_traced)


def call_after(replacements: Replacements, owner: Any, name: str, handler: Callable[..., None]) -> None:
    """Wrap a function or method, so that `handler` is called after it with its result and its arguments."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        handler(result, *args, **kwargs)
        return result

    replacements.wrap(owner, name, call, unless=is_traced)


@contextlib.contextmanager
def inside_backend() -> Iterator[None]:
    """Make `is_traced` true while a backend runs on fake tensors, whose writes are not the program's."""
    in_backend.append(threading.get_ident())
    try:
        yield
    finally:
        in_backend.remove(threading.get_ident())


@functools.lru_cache(maxsize=None)
def prepare() -> None:
    """Fill torch's lazy tables, and tell Dynamo to skip our code. Call this before anything is wrapped."""
    skip_code = find("torch._dynamo.eval_frame", "skip_code")
    for module, name in _LAZY_TABLES:
        table = find(module, name)
        if table is not None:
            table()
    if skip_code is not None:
        # Hooks also fire between the graphs of a compiled function, where Dynamo would compile them too.
        for code in _our_code():
            skip_code(code)


def _our_code() -> Iterator[types.CodeType]:
    """Yield the code of every function, method and nested function in gradsafe's loaded modules."""

    def members(item: Any) -> Iterable[Any]:
        if isinstance(item, type):
            return [value for value in vars(item).values() if not isinstance(value, type)]
        if isinstance(item, (staticmethod, classmethod, property)):
            return [item.fget if isinstance(item, property) else item.__func__]
        if isinstance(item, types.FunctionType):
            return [getattr(item, "__wrapped__", item.__code__)]
        return item.co_consts if isinstance(item, types.CodeType) else ()

    ours = {name: vars(module) for name, module in list(sys.modules.items()) if name.startswith("gradsafe_plugins.")}
    roots = [value for name in ours for value in ours[name].values() if getattr(value, "__module__", None) == name]
    return (item for item in walk(roots, members) if isinstance(item, types.CodeType))


def script_as(replacements: Replacements, wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Have TorchScript compile `wrapper` to the operator that `original` stands for."""
    table: dict[int, str] = (find("torch.jit._builtins", "_get_builtin_table") or dict)()
    if id(original) in table:
        replacements.replace(table, id(wrapper), table[id(original)])
        replacements.after_restoring(lambda: wrapper)  # the table's key is an id, so keep the wrapper alive


def script_classes() -> list[Any]:
    """Return the classes whose instances run TorchScript when they are called."""
    return [kind for kind in (find("torch._C", "ScriptFunction"), find("torch._C", "ScriptMethod")) if kind]


def has_compiled_code() -> bool:
    with contextlib.suppress(KeyError, AttributeError):
        return bool(sys.modules["torch._dynamo.utils"].counters["stats"]["unique_graphs"])
    return False
