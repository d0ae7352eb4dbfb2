"""The Python entry points through which torch writes into an existing tensor."""

from __future__ import annotations

import functools
import gc
import sys
import types
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradsafe_plugins.observe.census import functions_of, instances_of
from gradsafe_plugins.observe.sites import is_user_file, is_user_frame

Targets = Callable[[Sequence[Any], Dict[str, Any]], Iterable[Any]]

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
# These end in an underscore but leave values and version alone.
_NO_WRITE = {"requires_grad_", "detach_", "share_memory_", "rename_", "_coalesced_"}
_NAMESPACES: list[Any] = [torch, torch._VF, torch._C._nn, torch.nn.functional]
_OUT_NAMESPACES: list[Any] = [torch, torch.linalg, torch.fft, torch.special, torch.nn.functional]


@dataclass(frozen=True)
class EntryPoint:
    owner: Any
    name: str
    targets: Targets
    operation: str
    statistics: bool = False  # a hidden update of running statistics
    certain: bool = True


def _first(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    target = args[0] if args else kwargs.get("input", kwargs.get("self"))
    return target if isinstance(target, (list, tuple)) else (target,)


def _out(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    target = kwargs.get("out")
    return () if target is None else target if isinstance(target, (list, tuple)) else (target,)


def _running_statistics(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    given = {**dict(zip(("running_mean", "running_var", "training"), args[3:6])), **kwargs}
    updates = given.get("training", given.get("use_input_stats"))
    return (given.get("running_mean"), given.get("running_var")) if updates is True else ()


def _gathered_statistics(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    return args[3:5]


def _broadcast(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    return args[1] if len(args) > 1 else ()


def _by_schema(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    for position, name in _written_arguments(args[0]):
        target = args[position + 1] if position + 1 < len(args) else kwargs.get(name)
        yield from target if isinstance(target, (list, tuple)) else (target,)


@functools.lru_cache(maxsize=4096)
def _written_arguments(operator: Any) -> set[tuple[int, str]]:
    is_packet = hasattr(type(operator), "overloads")
    overloads = [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
    return {
        (sys.maxsize - 1 if getattr(argument, "kwarg_only", False) else position, argument.name)
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if getattr(getattr(argument, "alias_info", None), "is_write", False)
    }


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _NO_WRITE


@functools.lru_cache(maxsize=None)
def standard() -> list[EntryPoint]:
    """Found by name, so that a new torch's operators are covered as they come."""
    methods = [name for name in dir(Tensor) if _is_in_place(name) and callable(getattr(Tensor, name))]
    methods += [f"__i{name}__" for name in _OPERATORS.split() if hasattr(Tensor, f"__i{name}__")]
    entries = [EntryPoint(Tensor, name, _first, name) for name in [*methods, "__setitem__"]]
    entries.append(EntryPoint(Tensor, "numpy", _first, "numpy", certain=False))
    for owner in _NAMESPACES:
        for name in dir(torch._C._VariableFunctions if owner is torch._VF else owner):
            if _is_in_place(name) and isinstance(getattr(owner, name), types.BuiltinFunctionType):
                entries.append(EntryPoint(owner, name, _first, name))
    # It passes `out=` inside torch's own code.
    entries.append(EntryPoint(torch.nn.init, "eye_", _first, "eye_"))
    hidden = dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm"), _running_statistics)
    hidden["batch_norm_gather_stats_with_counts"] = _gathered_statistics
    entries += [EntryPoint(torch, name, targets, name, statistics=True) for name, targets in hidden.items()]
    if hasattr(torch.distributed, "_broadcast_coalesced"):
        entries.append(EntryPoint(torch.distributed, "_broadcast_coalesced", _broadcast, "buffer broadcast"))
    for name in ("OpOverload", "OpOverloadPacket"):
        if hasattr(torch._ops, name):
            entries.append(EntryPoint(getattr(torch._ops, name), "__call__", _by_schema, "torch.ops"))
    return entries


class UserCode:
    """Entry points that only the user's code can tell us about.

    Hundreds of functions take `out=`. Wrapping them all would slow every call, so only those are wrapped that are
    named in a function which passes `out`. Names imported from torch earlier are rebound in the user's modules.
    """

    def __init__(self) -> None:
        self._modules_seen = 0
        self._out_names: set[str] = set()
        self._namespaces: dict[int, dict[str, Any]] = {}

    def is_outdated(self) -> bool:
        return self._modules_seen != len(sys.modules)

    def entry_points(self) -> Iterator[EntryPoint]:
        namespaces = self._scan()
        for owner in _OUT_NAMESPACES:
            for name in self._out_names:
                function = vars(owner).get(name)
                if _is_torch_builtin(function) and not _is_in_place(name):
                    yield EntryPoint(owner, name, _out, "out=")
        for namespace in namespaces:
            for name, value in list(namespace.items()):
                if _is_torch_builtin(value):
                    if _is_in_place(value.__name__):
                        yield EntryPoint(namespace, name, _first, value.__name__)
                    elif name in self._out_names:
                        yield EntryPoint(namespace, name, _out, "out=")

    def _scan(self) -> list[dict[str, Any]]:
        running: dict[int, dict[str, Any]] = {}
        frame: types.FrameType | None = sys._getframe()
        while frame is not None:
            if is_user_frame(frame):
                running[id(frame.f_globals)] = frame.f_globals
                self._read(frame.f_code)
            frame = frame.f_back
        for namespace in running.values():
            for function in functions_of(namespace):
                self._read(function.__code__)
        if self.is_outdated():
            self._modules_seen = len(sys.modules)
            self._scan_all_functions()
        return list({**self._namespaces, **running}.values())

    def _scan_all_functions(self) -> None:
        uses_torch: dict[int, bool] = {}
        self._namespaces = {}
        for function in _all_functions():
            namespace = function.__globals__
            if not is_user_file(function.__code__.co_filename, namespace.get("__name__")):
                continue
            if id(namespace) not in uses_torch:
                values = list(namespace.values())
                imported_early = any(map(_is_torch_builtin, values))
                uses_torch[id(namespace)] = imported_early or any(value is torch for value in values)
                if imported_early:
                    self._namespaces[id(namespace)] = namespace
            if uses_torch[id(namespace)]:
                self._read(function.__code__)

    def _read(self, code: types.CodeType) -> None:
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._read(constant)
            elif type(constant) is tuple and any(type(item) is str and item == "out" for item in constant):
                self._out_names.update(code.co_names)
                if "normalize" in code.co_names:  # F.normalize hands its `out` to torch.div
                    self._out_names.add("div")


def _all_functions() -> Iterator[types.FunctionType]:
    yield from instances_of(types.FunctionType)
    if gc.get_freeze_count():  # frozen objects are in no list of the heap
        for name, module in list(sys.modules.items()):
            namespace = vars(module) if type(module) is types.ModuleType else {}
            file = namespace.get("__file__")
            if isinstance(file, str) and is_user_file(file, name):
                yield from functions_of(namespace)


def _is_torch_builtin(value: Any) -> bool:
    return type(value) is types.BuiltinFunctionType and (
        str(value.__module__).startswith("torch") or value.__qualname__.startswith("_VariableFunctionsClass.")
    )


user_code = UserCode()
