"""Which tensors a piece of Python code can get at, from the objects that it starts with."""

from __future__ import annotations

import dis
import functools
import gc
import logging
import sys
import types
import weakref
from collections import deque
from typing import Any, Dict, Iterable

import torch
from torch import Tensor, nn

from gradsafe_plugins._torch.engine import FUNCTION_NODE
from gradsafe_plugins._torch.tensors import identity_of, memory_keys, without_overrides
from gradsafe_plugins.ledger.places import is_user_file

# By the key of a storage and the identity of a tensor: whether such a tensor requires gradient.
Holdings = Dict[int, bool]

_MAX_OBJECTS = 50_000  # past this, the code counts as holding everything
_NEAR = 96  # objects
_LONGEST_CONTAINER = 10_000  # a longer one is a data set
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), range, slice, torch.dtype, torch.device})
_DEAD_ENDS = (types.CodeType, types.FrameType, types.TracebackType, logging.Logger)
_LOOKUPS_BY_NAME = frozenset({"globals", "eval", "exec"})


class Reach:
    """The tensors that some code holds."""

    def __init__(self, parts: list[Holdings] | None) -> None:
        self._parts = parts  # None: everything

    def among(self, keys: dict[int, Any]) -> set[int]:
        if self._parts is None:
            return set(keys)
        return {key for part in self._parts for key in part.keys() & keys.keys()}

    def with_history(self, key: int) -> bool:
        return self._parts is None or any(part.get(key) for part in self._parts)


class Explorer:
    """Follows attributes, containers, closures, and the globals that code names. Each module is explored once."""

    def __init__(self) -> None:
        self._modules: dict[int, tuple[nn.Module, Holdings | None]] = {}

    def reach(self, roots: Iterable[Any]) -> Reach:
        modules: list[nn.Module] = []
        parts = [_explore(roots, modules)]
        for module in modules:
            if id(module) not in self._modules:
                self._modules[id(module)] = module, _explore([module], None)
            parts.append(self._modules[id(module)][1])
        known = [part for part in parts if part is not None]
        return Reach(known if len(known) == len(parts) else None)


def tensors_near(roots: Iterable[Any]) -> list[Tensor]:
    """The few that code holds closely, and outside any module."""
    tensors: list[Tensor] = []
    _explore(roots, [], tensors, _NEAR)
    return tensors


def _explore(
    roots: Iterable[Any],
    modules: list[nn.Module] | None,
    tensors: list[Tensor] | None = None,
    limit: int = _MAX_OBJECTS,
) -> Holdings | None:
    """With a list for `modules`, they are put there and not entered; likewise `tensors`."""
    held: Holdings = {}
    seen: dict[int, Any] = {}
    pending = deque(roots)
    with without_overrides():
        while pending:
            item = pending.popleft()
            kind = type(item)  # isinstance() would wake a lazy proxy
            if (type(kind) is type and kind in _ATOMS) or id(item) in seen:
                continue
            if len(seen) > limit:
                return None
            seen[id(item)] = item
            if issubclass(kind, Tensor) and tensors is not None:
                tensors.append(item)
            elif issubclass(kind, Tensor):
                for key in (identity_of(item), *memory_keys(item)):
                    held[key] = held.get(key, False) or item.requires_grad
                pending += vars(item).values()
                # Some releases keep a checkpoint's arguments on the node of an empty tensor.
                if isinstance(item.grad_fn, FUNCTION_NODE) and not item.numel():
                    pending += vars(item.grad_fn).values()
            elif modules is not None and issubclass(kind, nn.Module):
                modules.append(item)
            else:
                pending += _members(item, kind)
    return held


def _members(item: Any, kind: type) -> Iterable[Any]:
    if kind is list or kind is tuple or kind is set:
        return item if len(item) <= _LONGEST_CONTAINER else ()
    if issubclass(kind, dict):
        return gc.get_referents(item) if dict.__len__(item) <= _LONGEST_CONTAINER else ()
    if kind is types.FunctionType:
        return _used_by(item)
    if issubclass(kind, type):
        return [value for base in item.__mro__ if _is_projects(base.__module__) for value in vars(base).values()]
    if issubclass(kind, (*_DEAD_ENDS, types.ModuleType)) or str(kind.__module__).startswith("gradsafe_plugins."):
        return ()
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(item)]
    if kind.__name__ == "ndarray":
        return [item.base]
    if issubclass(kind, torch.jit.ScriptModule):
        return [*item.parameters(), *item.buffers()]
    return gc.get_referents(item)


def _used_by(function: types.FunctionType) -> list[Any]:
    used = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, *vars(function).values()]
    code, namespace = function.__code__, function.__globals__
    if not is_user_file(code.co_filename, namespace.get("__name__")):
        return used
    global_names, all_names = _names_in(code)
    if global_names & _LOOKUPS_BY_NAME:
        global_names = frozenset(namespace)
    used += [namespace.get(name) for name in global_names]
    modules = [value for value in used if type(value) is types.ModuleType]
    for module in modules:  # grows while it is read, as in `package.state.mask`
        if _is_projects(module.__name__):
            members = [vars(module).get(name) for name in all_names]
            used += members
            modules += [value for value in members if type(value) is types.ModuleType and value not in modules]
    return used


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it loads; and those with its attributes and strings."""
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    all_names = {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = _names_in(constant)
            global_names |= inner[0]
            all_names |= inner[1]
    return frozenset(global_names), frozenset(all_names)


def _is_projects(module: object) -> bool:
    """An installed library's classes and modules lead to all of it, and seldom to a tensor of the program's."""
    loaded = sys.modules.get(module) if isinstance(module, str) else None
    file = getattr(loaded, "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return loaded is None or module == "__main__"
    return "-packages" not in file and is_user_file(file, module)
