"""This module hands out the wrappers of `write_wrappers.py` for torch's functions, and leaves those functions alone.

Programs compare, pickle and compile `torch.tanh` and `F.leaky_relu_`. So a wrapper is handed only to code that looks
the function up in order to call it, and everyone else gets torch's own.
"""

from __future__ import annotations

import functools
import gc
import importlib
import sys
import types
from contextlib import suppress
from typing import Any, Callable, ClassVar, Iterable

from torch.nn import functional

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import script_as
from gradsafe_plugins._torch.dynamo import was_traced
from gradsafe_plugins._torch.entry_points import FUNCTIONAL_OUT, OUT, EntryPoint
from gradsafe_plugins.source.callees import Use, bytecode_of
from gradsafe_plugins.source.places import is_user_file, user_frames

MakeWrapper = Callable[[Callable[..., Any], EntryPoint], Callable[..., Any]]

_MAX_CALL_SITES = 1024
_NESTING = 3
_LONGEST_TABLE = 1000  # a longer list or dict is data
_latest_imports: set[tuple[int, str]] = set()  # the count of modules and the newest, when they were last looked at
_modules_looked_at: set[str] = set()
_modules_with_imports: list[str] = []  # those of them that hold one of torch's functions


class _Attribute:
    """This descriptor stands for a function in one of torch's modules. The value stays in the module's dictionary.

    Descriptors outlive their checker, since making them takes milliseconds.
    """

    make_wrapper: ClassVar[MakeWrapper | None] = None  # while a checker runs
    asked: ClassVar[set[_Attribute]] = set()  # those that have answered during this checker

    def __init__(self, name: str, function: Any, entry: EntryPoint) -> None:
        self._name = name
        self._function = function
        self._entry = entry
        self._wrapper: Callable[..., Any] | None = None
        self._verdicts: dict[tuple[int, int], tuple[Any, types.CodeType]] = {}  # the code keeps its id from reuse
        self._uses = (Use.CALL_WITH_OUT,) if entry.operation == OUT else (Use.CALL, Use.CALL_WITH_OUT)

    def __get__(self, module: Any, kind: object = None) -> Any:
        if module is None:
            return self
        value = module.__dict__.get(self._name, self._function)
        try:
            caller = sys._getframe(1)
        except ValueError:  # asked by C code on a thread of its own
            return value
        code = caller.f_code
        known = self._verdicts.get((id(code), caller.f_lasti)) or self._decide(code, caller.f_lasti)
        return known[0] if value is self._function else value

    def _decide(self, code: types.CodeType, offset: int) -> tuple[Any, types.CodeType]:
        make_wrapper, wrapper = _Attribute.make_wrapper, self._wrapper
        if make_wrapper is None:
            return self._function, code
        is_write = bytecode_of(code).use_at(offset) in self._uses
        if is_write and wrapper is None:
            wrapper = self._wrapper = make_wrapper(self._function, self._entry)
        if len(self._verdicts) > _MAX_CALL_SITES:
            self._verdicts.clear()
        verdict = self._verdicts[id(code), offset] = wrapper if is_write else self._function, code
        _Attribute.asked.add(self)
        if _Attribute.make_wrapper is not make_wrapper:  # another thread has stopped the checker meanwhile
            self.forget()
        return verdict

    def forget(self) -> None:
        self._wrapper = None
        self._verdicts.clear()

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[self._name] = value

    def __delete__(self, module: Any) -> None:
        module.__dict__.pop(self._name, None)


def _serve(make_wrapper: MakeWrapper | None) -> None:
    _Attribute.make_wrapper = make_wrapper
    while _Attribute.asked:
        _Attribute.asked.pop().forget()


def wrap_functions(replacements: Replacements, make_wrapper: MakeWrapper) -> Callable[[], None]:
    """Give each of torch's modules a class whose attributes see who is asking. Return what to call after imports."""
    _serve(make_wrapper)
    replacements.after_restoring(lambda: _serve(None))
    for module in entry_points.functions():
        kind: type = type(module)
        replacements.replace(module, "__class__", _wrapping_class(module, kind))
    return _ImportedNames(replacements, make_wrapper).follow_imports


@functools.lru_cache(maxsize=64)
def _wrapping_class(module: types.ModuleType, kind: type) -> type:
    attributes: dict[str, Any] = {
        name: _Attribute(name, function, entry)
        for name, (function, entry) in entry_points.functions()[module].items()
        if entry is not FUNCTIONAL_OUT
    }
    attributes.update(__slots__=(), __module__=kind.__module__, __reduce__=_by_name)
    if sys.version_info >= (3, 14) and not hasattr(kind, "__getattr__"):
        # Without one, Python 3.14 lets code that runs often read a module's dictionary, past our attributes.
        attributes["__getattr__"] = kind.__getattribute__
    return type(kind.__name__, (kind,), attributes)


def wrap_functional_out(replacements: Replacements) -> None:
    """Add `out=` to the wrappers on torch.nn.functional, if it has any. Every layer then pays for a look-up."""
    if vars(type(functional)).get("__reduce__") is _by_name:
        for name, (function, entry) in entry_points.functions()[functional].items():
            if entry is FUNCTIONAL_OUT:
                replacements.replace(type(functional), name, _Attribute(name, function, entry))


def _by_name(module: types.ModuleType) -> tuple[Any, ...]:
    """Pickle a module by its name, since cloudpickle knows modules only by their exact class."""
    return importlib.import_module, (module.__name__,)


class _ImportedNames:
    """This class wraps the names that `from torch import relu_` made, where the code only ever calls them."""

    def __init__(self, replacements: Replacements, make_wrapper: MakeWrapper) -> None:
        self._replacements = replacements
        self._make_wrapper = make_wrapper
        self._modules_seen = 0

    def follow_imports(self) -> None:
        if self._modules_seen == len(sys.modules):
            return
        self._modules_seen = len(sys.modules)
        _look_at_new_modules()
        modules = map(sys.modules.get, _modules_with_imports)
        running = [(frame.f_globals, frame.f_code) for frame in user_frames()]
        namespaces = [*(vars(module) for module in modules if module), *(namespace for namespace, _ in running)]
        for namespace in {id(namespace): namespace for namespace in namespaces}.values():
            self._wrap(namespace, [code for owner, code in running if owner is namespace])

    def _wrap(self, namespace: dict[str, Any], running: list[types.CodeType]) -> None:
        entries = _entries_by_id()
        imported = [(name, value) for name, value in list(namespace.items()) if id(value) in entries]
        codes = [*running, *_codes_in(namespace)] if imported else []
        for name, function in imported:
            entry = entries[id(function)]
            uses = {use for code in codes if _mentions(code, name) for use in bytecode_of(code).uses_of(name)}
            is_write = uses and Use.OTHER not in uses and (entry.operation != OUT or Use.CALL_WITH_OUT in uses)
            if is_write and not any(was_traced(code) and name in code.co_names for code in codes):
                wrapper = self._make_wrapper(function, entry)
                script_as(self._replacements, wrapper, function)
                self._replacements.replace(namespace, name, wrapper)


def _look_at_new_modules() -> None:
    with suppress(RuntimeError):  # another thread is importing
        if (len(sys.modules), next(reversed(sys.modules))) in _latest_imports:
            return
    names = list(sys.modules)
    for name in [it for it in names if it not in _modules_looked_at]:
        module = sys.modules.get(name)
        namespace = vars(module) if type(module) is types.ModuleType else {}
        is_users = isinstance(file := namespace.get("__file__"), str) and is_user_file(file, name)
        if is_users and not _entries_by_id().keys().isdisjoint(map(id, list(namespace.values()))):
            _modules_with_imports.append(name)
        _modules_looked_at.add(name)
    _latest_imports.clear()
    _latest_imports.add((len(names), names[-1]))


@functools.lru_cache(maxsize=None)
def _entries_by_id() -> dict[int, EntryPoint]:
    return {id(function): entry for table in entry_points.functions().values() for function, entry in table.values()}


def _mentions(code: types.CodeType, name: str) -> bool:
    nested = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return name in code.co_names or any(_mentions(item, name) for item in nested)


def _codes_in(namespace: dict[str, Any]) -> list[types.CodeType]:
    """Return the code of the functions that a module defines and holds, also in classes, tables and decorators."""

    def members(item: Any) -> Iterable[Any]:
        kind = type(item)
        if kind is types.FunctionType:
            return gc.get_referents(*item.__closure__ or ())
        if issubclass(kind, type):
            return list(vars(item).values()) if vars(item).get("__module__") == namespace.get("__name__") else ()
        is_table = (kind is dict or kind is list or kind is tuple) and len(item) <= _LONGEST_TABLE
        return gc.get_referents(item) if is_table or issubclass(kind, (staticmethod, classmethod, property)) else ()

    found = walk(list(namespace.values()), members, _NESTING)
    return [item.__code__ for item in found if type(item) is types.FunctionType and item.__globals__ is namespace]
