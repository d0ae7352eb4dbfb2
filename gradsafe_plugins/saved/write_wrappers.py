"""This module wraps torch's in-place methods and functions, and `.data`, so that each write first calls `writes.py`.

One set of wrappers serves checker after checker. To make them anew would be most of what a short checker costs, and
pytest starts one for each test.

Programs compare, pickle and compile `torch.tanh` and `F.leaky_relu_`. So the wrapper of a function is handed only to
code that looks the function up in order to call it, and everyone else gets torch's own.
"""

from __future__ import annotations

import functools
import gc
import importlib
import operator
import sys
import types
from contextlib import suppress
from typing import Any, Callable, ClassVar, Iterable

from torch import Tensor
from torch.nn import functional

from gradsafe_plugins._python.heap import walk
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import call_before, in_dynamo, is_traced, script_as
from gradsafe_plugins._torch.dynamo import was_traced
from gradsafe_plugins._torch.entry_points import FUNCTIONAL_OUT, OUT, EntryPoint
from gradsafe_plugins._torch.sharding import is_sharding_code
from gradsafe_plugins._torch.tensors import DATA, geometry, set_data, storage_classes, storage_key, without_overrides
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.gradients import CLEARING_OPERATIONS
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.callees import Use, bytecode_of
from gradsafe_plugins.source.places import is_user_file, user_frames

MakeWrapper = Callable[[Callable[..., Any], EntryPoint], Callable[..., Any]]

_MAX_CALL_SITES = 1024
_SEARCH_DEPTH = 3  # how deep in a module's classes, containers and closures `_codes_in` looks for functions
_LONGEST_TABLE = 1000  # a longer list or dict is taken to hold data, and is not searched for functions
_latest_imports: set[tuple[int, str]] = set()  # the length and last name of `sys.modules` at the last look
_modules_looked_at: set[str] = set()
_modules_with_imports: list[str] = []  # the user's modules that imported one of torch's writing functions by name
# The wrappers use this stand-in while no checker runs. Since `quiet_at` equals `count`, they pass each call on.
_NO_CHECKER: Any = types.SimpleNamespace(quiet_at=0, count=0, tracking=False, before_call=lambda *write: None)
_latest: list[_Wrappers] = []  # the current set of wrappers; empty until the first checker needs it


def wrap_writes(replacements: Replacements, writes: Writes) -> Callable[[], None]:
    """Install the wrappers. Return what to call once the program has imported more modules."""
    originals = [getattr(owner, name) for owner, name, _ in entry_points.methods()]
    # If someone has replaced a method, make new wrappers. The replacement may call an old one, which stays inactive.
    if not _latest or not all(map(operator.is_, originals, _latest[0].originals)):
        _latest[:] = [_Wrappers(originals)]
    wrappers = _latest[0]
    replacements.after_restoring(lambda: wrappers.serve(_NO_CHECKER, _NO_CHECKER, _NO_CHECKER, _NO_CHECKER))
    wrappers.serve(writes, writes.thread, writes.saves, writes.loop.gradients)
    for owner, name, wrapper in wrappers.methods:
        replacements.replace(owner, name, wrapper)
    _Attribute.serve(wrappers.wrap)
    replacements.after_restoring(lambda: _Attribute.serve(None))
    for module in entry_points.functions():
        kind: type = type(module)
        replacements.replace(module, "__class__", _wrapping_class(module, kind))
    _wrap_data(replacements, writes)
    for owner in storage_classes():
        call_before(replacements, owner, "resize_", writes.before_resize, count=2)
        for name in {"data_ptr", "copy_", "fill_", "__setitem__"}.intersection(dir(owner)):
            call_before(replacements, owner, name, writes.before_pointer)
    return _ImportedNames(replacements, wrappers.wrap).follow_imports


class _Wrappers:
    """This is one set of wrappers, written by hand for speed. They only pass calls on until `serve` names a checker."""

    def __init__(self, originals: list[Any]) -> None:
        self.originals = originals
        # All the wrappers share these variables, since a write cannot afford to look up attributes.
        writes = thread = saves = gradients = _NO_CHECKER

        def serve(*parts: Any) -> None:
            nonlocal writes, thread, saves, gradients
            writes, thread, saves, gradients = parts

        def wrap(original: Callable[..., Any], entry: EntryPoint) -> Any:
            may_clear = entry.operation in CLEARING_OPERATIONS
            writes_first, is_operator, is_norm = entry.writes_first, entry.is_operator, entry.operation == "batch_norm"
            is_pointer = entry.operation == entry_points.POINTER

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if in_dynamo():
                    return original(*args, **kwargs)
                if thread.quiet_at == saves.count and not (may_clear and gradients.tracking):
                    finish = None
                elif writes_first:
                    finish = None if writes.fast_path(entry, args, kwargs) else writes.before_call(entry, args, kwargs)
                elif is_pointer:
                    finish = writes.before_pointer(args[0])
                elif is_norm:
                    finish = writes.norm_fast_path(args, id(sys._getframe())) or writes.before_call(entry, args, kwargs)
                elif is_operator and entry_points.only_reads(args[0]):
                    finish = None
                else:
                    finish = writes.before_call(entry, args, kwargs)
                try:
                    return original(*args, **kwargs)  # one line for all cases: jit.trace compares source lines
                finally:
                    if finish is not None:
                        finish()

            return functools.update_wrapper(wrapper, original)

        self.serve, self.wrap = serve, wrap
        self.methods = []
        for (owner, name, entry), original in zip(entry_points.methods(), originals):
            wrapper = wrap(original, entry)
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"  # for pickle
            self.methods.append((owner, name, wrapper if entry.is_operator else _Method(original, wrapper)))


class _Method:
    """This descriptor gives `x.add_` the wrapper, but `Tensor.add_` torch's own method unless it is about to be called.

    A `__torch_function__` compares the function that it is given with `Tensor.add_`, whenever that was looked up.
    """

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper, self._bind = original, wrapper, wrapper.__get__

    def __get__(self, tensor: Any, kind: object = None) -> Any:
        if tensor is not None:
            return self._bind(tensor)
        caller = sys._getframe().f_back
        is_called = caller is not None and bytecode_of(caller.f_code).use_at(caller.f_lasti) is not Use.OTHER
        return self._wrapper if is_called else self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Equal torch's own method, since Dynamo compares them to learn whether a subclass overrides it."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _wrap_data(replacements: Replacements, writes: Writes) -> None:
    gradients, wiring = writes.loop.gradients, writes.loop.wiring
    by_parameter, get_data = gradients.by_parameter, DATA.__get__

    def assign(tensor: Tensor, value: Tensor) -> None:
        if not is_traced() and replacements.live and isinstance(value, Tensor):
            caller = sys._getframe().f_back
            with our_code(), without_overrides():
                # Skip the assignment that ends `tensor.data += ...`, and FSDP or DeepSpeed gathering a weight.
                is_same = storage_key(tensor) == storage_key(value) and geometry(tensor) == geometry(value)
                if not is_same and not (value.numel() and is_sharding_code(caller)):
                    writes.before_rebind(tensor, value)
        set_data(tensor, value)

    def read(tensor: Tensor) -> Any:
        if not in_dynamo() and replacements.live:
            gradients.aliases += id(tensor) in by_parameter
            if wiring.unmoved:
                wiring.note_alias(tensor)
        return get_data(tensor)

    replacements.replace(Tensor, "data", _DataProperty(read, assign))


class _DataProperty(property):
    """This stands in for `Tensor.data`. Torch names `Tensor.data.__get__` to `__torch_function__` handlers."""

    def __init__(self, read: Callable[[Tensor], Any], assign: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(read, assign)
        self.__name__ = "data"
        self.__dict__.update(__get__=DATA.__get__, __set__=DATA.__set__)


class _Attribute:
    """This descriptor stands for a function in one of torch's modules. The value stays in the module's dictionary.

    Descriptors outlive their checker, since making them takes milliseconds.
    """

    make_wrapper: ClassVar[MakeWrapper | None] = None  # while a checker runs
    asked: ClassVar[set[_Attribute]] = set()  # the descriptors with cached answers, to clear when the checker stops

    def __init__(self, name: str, function: Any, entry: EntryPoint) -> None:
        self._name = name
        self._function = function
        self._entry = entry
        self._wrapper: Callable[..., Any] | None = None
        # What each call site gets. The code object is held so that its id is not reused.
        self._verdicts: dict[tuple[int, int], tuple[Any, types.CodeType]] = {}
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
        """Choose and cache the wrapper if the caller's bytecode shows a call that writes, else torch's function."""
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

    @classmethod
    def serve(cls, make_wrapper: MakeWrapper | None) -> None:
        cls.make_wrapper = make_wrapper
        while cls.asked:
            cls.asked.pop().forget()

    def forget(self) -> None:
        self._wrapper = None
        self._verdicts.clear()

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[self._name] = value

    def __delete__(self, module: Any) -> None:
        module.__dict__.pop(self._name, None)


@functools.lru_cache(maxsize=64)
def _wrapping_class(module: types.ModuleType, kind: type) -> type:
    """Return a class for one of torch's modules, with an `_Attribute` in place of each function that can write."""
    attributes: dict[str, Any] = {
        name: _Attribute(name, function, entry)
        for name, (function, entry) in entry_points.functions()[module].items()
        if entry is not FUNCTIONAL_OUT
    }
    attributes.update(__slots__=(), __module__=kind.__module__, __reduce__=_by_name)
    if sys.version_info >= (3, 14) and not hasattr(kind, "__getattr__"):
        # Without `__getattr__`, Python 3.14 lets hot code read a module's dictionary directly, past our descriptors.
        attributes["__getattr__"] = kind.__getattribute__
    return type(kind.__name__, (kind,), attributes)


def wrap_functional_out(replacements: Replacements) -> None:
    """Also wrap the `out=` calls of torch.nn.functional, if writes are wrapped. This slows each layer a little."""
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

    found = walk(list(namespace.values()), members, _SEARCH_DEPTH)
    return [item.__code__ for item in found if type(item) is types.FunctionType and item.__globals__ is namespace]
