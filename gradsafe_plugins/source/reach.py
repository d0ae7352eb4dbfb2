"""This module finds the tensors that a piece of Python code can get at, from the objects that it starts with.

A hook, a Function's backward or a checkpoint's recomputation may read any of them during backward. saved/ asks, since a
copy of a saved tensor cannot repair such a read.
"""

from __future__ import annotations

import gc
import itertools
import logging
import sys
import types
import weakref
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor, nn

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins._torch.engine import FUNCTION_NODE
from gradsafe_plugins._torch.modules import children_of, own_state
from gradsafe_plugins._torch.sharding import is_engine_state
from gradsafe_plugins._torch.tensors import memory_keys, without_overrides
from gradsafe_plugins.report.roots import is_installed
from gradsafe_plugins.source.bytecode import attributes_read, names_in
from gradsafe_plugins.source.ctx_uses import METADATA
from gradsafe_plugins.source.places import is_user_file

_MAX_OBJECTS = 50_000  # code that reaches more objects than this is assumed to reach every tensor
_NEAR = 96  # `held_closely` looks at this many objects, and a longer list or dict counts as a long container
_LONGEST_CONTAINER = 10_000  # a longer list or dict is taken for a data set, and not searched
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), range, slice, torch.dtype, torch.device})
_DEAD_ENDS = (types.CodeType, types.FrameType, types.TracebackType, logging.Logger)
_LOOKUPS_BY_NAME = frozenset({"globals", "eval", "exec"})


def is_atom(value: Any) -> bool:
    """Return whether a value is a number, a string, a shape or the like, which never leads to a tensor."""
    kind = type(value)
    return kind is torch.Size or (type(kind) is type and kind in _ATOMS)


def storages_held(roots: Iterable[Any], shared: list[Any] | None = None) -> set[int] | None:
    """Follow attributes, containers, closures and the globals that code names, and return the keys of the storages.

    None means any storage at all. If `shared` is a list, modules and long containers are added to it, not searched.
    """
    held: set[int] = set()
    with without_overrides():
        for count, item in enumerate(_objects(roots, shared)):
            if count > _MAX_OBJECTS:
                return None
            if issubclass(type(item), Tensor):
                held.update(memory_keys(item))
    return held


def held_closely(roots: Iterable[Any]) -> tuple[list[Tensor], list[nn.Module]]:
    """Return the tensors among the `_NEAR` objects nearest to the roots, and the modules, which are not searched."""
    shared: list[Any] = []
    near = [item for item in itertools.islice(_objects(roots, shared), _NEAR) if issubclass(type(item), Tensor)]
    return near, [item for item in shared if issubclass(type(item), nn.Module)]


def _objects(roots: Iterable[Any], shared: list[Any] | None) -> Iterator[Any]:
    """Yield the objects that the roots lead to, the nearest first. See `storages_held` for `shared`."""

    def is_shared(item: Any) -> bool:
        kind = type(item)  # `isinstance` would run a lazy proxy's `__class__`
        return issubclass(kind, nn.Module) or ((kind is list or kind is dict) and len(item) > _NEAR)

    def members(item: Any) -> Iterable[Any]:
        return () if shared is not None and is_shared(item) else _without_atoms(_members(item, type(item)))

    for item in walk(_without_atoms(roots), members):
        yield item
        if shared is not None and is_shared(item):
            shared.append(item)


def _without_atoms(items: Iterable[Any]) -> list[Any]:
    return [item for item in items if not (type(type(item)) is type and type(item) in _ATOMS)]


def _members(item: Any, kind: type) -> Iterable[Any]:
    if issubclass(kind, Tensor):
        # From torch 2.1 to 2.11, a non-reentrant checkpoint keeps its arguments on the node of an empty tensor.
        keeps_arguments = kind is Tensor and not item.numel() and isinstance(item.grad_fn, FUNCTION_NODE)
        return [*vars(item).values(), *(vars(item.grad_fn).values() if keeps_arguments else ())]
    if kind is types.MethodType and type(item.__func__) is types.FunctionType and item.__func__.__code__.co_argcount:
        code = item.__func__.__code__
        return [item.__func__, *_parts_used(item.__self__, code, code.co_varnames[0])]
    if kind is weakref.ProxyType or kind is weakref.CallableProxyType:
        try:
            return [getattr(item.__repr__, "__self__", None)]
        except ReferenceError:
            return ()
    if kind is list or kind is tuple or kind is set:
        return item if len(item) <= _LONGEST_CONTAINER else ()
    if issubclass(kind, dict):
        return gc.get_referents(item) if dict.__len__(item) <= _LONGEST_CONTAINER else ()
    if kind is types.FunctionType:
        return _used_by(item)
    if issubclass(kind, type):
        return [value for base in item.__mro__ if is_project_module(base.__module__) for value in vars(base).values()]
    if issubclass(kind, (*_DEAD_ENDS, types.ModuleType)) or str(kind.__module__).startswith("gradsafe_plugins."):
        return ()
    if is_engine_state(kind):
        return ()
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(item)]
    if kind.__name__ == "ndarray":
        return [item.base]
    if issubclass(kind, torch.jit.ScriptModule):
        return [*item.parameters(), *item.buffers()]
    return gc.get_referents(item)


def _used_by(function: types.FunctionType) -> list[Any]:
    """Return the objects that a function can get at: its defaults, its closure and the globals that it names."""
    used = [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        used += [part for value in gc.get_referents(cell) for part in _parts_used(value, code, name)]
    if not is_user_file(code.co_filename, namespace.get("__name__")):
        return used
    global_names, all_names = names_in(code)
    if global_names & _LOOKUPS_BY_NAME or "f_globals" in all_names:
        global_names = frozenset(namespace)
    used += [namespace.get(name) for name in global_names]
    modules = [value for value in used if type(value) is types.ModuleType]
    for module in modules:  # grows while it is read, as in `package.state.mask`
        if is_project_module(module.__name__):
            members = [vars(module).get(name) for name in all_names]
            used += members
            modules += [value for value in members if type(value) is types.ModuleType and value not in modules]
    return used


def _parts_used(value: Any, code: types.CodeType, variable: str) -> list[Any]:
    """Return a variable's value or, if the code reads only its shape or attributes such as `self.mask`, just those."""
    names, kind = attributes_read(code, variable), type(value)
    if names is None or issubclass(kind, (type, types.ModuleType)):
        return [value]
    if kind is list or issubclass(kind, Tensor):
        return [] if names <= {"append", *METADATA} else [value]
    if issubclass(kind, nn.Module):
        members = {**own_state(value), **children_of(value)}
    else:
        members = vars(value) if "__dict__" in vars(kind) and "__getattribute__" not in vars(kind) else {}
    is_plain = names <= members.keys() and not any(hasattr(kind, name) for name in names)
    return [members[name] for name in names] if is_plain and (members or issubclass(kind, nn.Module)) else [value]


def is_project_module(module: object) -> bool:
    """Return whether the named module is the project's own. Libraries hold many objects, and seldom a tensor."""
    loaded = sys.modules.get(module) if isinstance(module, str) else None
    file = getattr(loaded, "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return loaded is None or module == "__main__"
    return not is_installed(file) and is_user_file(file, module)
