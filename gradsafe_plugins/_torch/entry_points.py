"""This module lists the Python functions and methods through which torch writes into an existing tensor.

saved/ wraps each of them, and asks its `EntryPoint` which arguments a call is about to overwrite.
"""

from __future__ import annotations

import functools
import re
import sys
import types
from dataclasses import dataclass
from types import BuiltinFunctionType, ModuleType
from typing import Any, Callable, Dict, Iterable, Sequence

import torch
import torch.utils.dlpack
from torch import Tensor

from gradsafe_plugins._python.heap import attributes_of, instances_of
from gradsafe_plugins._torch import find

Targets = Callable[[Sequence[Any], Dict[str, Any]], Iterable[Any]]

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
# These end in an underscore but leave values and version alone.
_NO_WRITE = {"requires_grad_", "detach_", "share_memory_", "rename_", "_coalesced_"}
# These change which elements a tensor stands for, rather than the elements.
REBINDING = frozenset(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_ set_".split()  # noqa: SIM905
)
_MODULES = ("torch", "torch._VF", "torch._C._nn", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special")

EXPOSURE = "numpy"  # handing memory to NumPy or DLPack is no write, but lets code outside torch make one
POINTER = "data_ptr"  # taking the address does so too, though a kernel that only reads is far more common
COLLECTIVE, TRITON = "collective", "Triton kernel"
OUT = "out="
BROADCAST = "buffer broadcast"  # DDP sends every buffer before each forward, changed or not
_AUTOGRAD = getattr(find("torch._C", "DispatchKey"), "AutogradFunctionality", None)
_is_excluded = None if _AUTOGRAD is None else find("torch._C", "_dispatch_tls_is_dispatch_key_excluded")
_TORCHS_OPERATORS = ("aten", "prim", "profiler", "c10d", "_c10d", "inductor", "gradsafe")  # schemas we trust
_reading_operators: dict[int, Any] = {}  # operators that write nothing, by id, since hashing one is slow
_TENSOR_IN_SIGNATURE = (": torch.Tensor", ": at::Tensor")  # as pybind11 documents an argument


@dataclass(frozen=True)
class EntryPoint:
    """An entry point is one way to write. Findings show its `operation`, and `targets` picks what a call writes."""

    operation: str
    targets: Targets
    statistics: bool = False  # it is a norm's update of its running statistics
    moves_version: bool = True  # it raises `_version`, which all views of one base share

    @functools.cached_property
    def is_operator(self) -> bool:
        """Return whether this is a call through `torch.ops`, whose first argument is the operator."""
        return self.targets is _by_schema

    @functools.cached_property
    def saves_no_input(self) -> bool:
        return self.operation in ("add_", "sub_", "__iadd__", "__isub__", "relu_", "zero_")

    @functools.cached_property
    def writes_first(self) -> bool:
        """Return whether the first argument is all that a call writes."""
        return self.targets is _first and self.operation not in (EXPOSURE, POINTER)


def _first(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    target = args[0] if args else kwargs.get("input", kwargs.get("self"))
    return target if isinstance(target, (list, tuple)) else (target,)


def known_write(operation: str) -> EntryPoint:
    """Return an entry point for a write that is known beforehand, whose one argument is its target."""
    return EntryPoint(operation, _first)


@functools.lru_cache(maxsize=None)
def kernel_launch(operation: str) -> EntryPoint:
    """Return an entry point for a kernel or a collective, which writes to its targets and moves no version."""
    return EntryPoint(operation, _first, moves_version=False)


def _out(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    target = kwargs.get("out")
    return () if target is None else target if isinstance(target, (list, tuple)) else (target,)


FUNCTIONAL_OUT = EntryPoint(OUT, _out)


def _running_statistics(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    given = {**dict(zip(("running_mean", "running_var", "training"), args[3:6])), **kwargs}
    updates = given.get("training", given.get("use_input_stats"))
    return (given.get("running_mean"), given.get("running_var")) if updates is True else ()


def _second(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    return args[1] if len(args) > 1 else ()


# These functions update running statistics, although their names do not end in an underscore.
HIDDEN_UPDATES: dict[str, Targets] = {
    **dict.fromkeys(("batch_norm", "native_batch_norm", "instance_norm"), _running_statistics),
    "batch_norm_gather_stats_with_counts": lambda args, kwargs: args[3:5],
}


def only_reads(operator: Any) -> bool:
    """Return quickly whether an operator of `torch.ops` is already known to write nothing."""
    return id(operator) in _reading_operators


def _by_schema(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable[Any]:
    """Yield the arguments that a `torch.ops` call writes to, by its schema. The operator itself is `args[0]`."""
    written = _written_arguments(args[0])
    if not written and not custom_name(args[0]):
        _reading_operators[id(args[0])] = args[0]
    for position, name in written:
        target = args[position + 1] if position + 1 < len(args) else kwargs.get(name)
        yield from target if isinstance(target, (list, tuple)) else (target,)


def custom_name(operator: Any) -> str:
    """Return the name of a custom operator, which may write more than its schema says, or "" for one of torch's."""
    name = str(operator)
    return "" if name.startswith(_TORCHS_OPERATORS) else name


@functools.lru_cache(maxsize=4096)
def _written_arguments(operator: Any) -> set[tuple[int, str]]:
    """Return the position and name of each argument that any overload of this operator writes to."""
    is_packet = hasattr(type(operator), "overloads")
    overloads = [getattr(operator, name) for name in operator.overloads()] if is_packet else [operator]
    return {
        (sys.maxsize - 1 if getattr(argument, "kwarg_only", False) else position, argument.name)
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if _is_written(argument, overload._schema)
    }


def _is_written(argument: Any, schema: Any) -> bool:
    if hasattr(argument, "alias_info"):
        return bool(argument.alias_info and argument.alias_info.is_write)
    # Torch 1.11 and 1.12 show it only as text, and not at all for the `_foreach_` operators.
    is_list = "_foreach_" in schema.name and _is_in_place(schema.name) and argument.name in ("self", "tensors")
    return is_list or bool(re.search(rf"!\)\S* {argument.name}\b", str(schema)))


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name not in _NO_WRITE


@functools.lru_cache(maxsize=None)
def methods() -> list[tuple[type, str, EntryPoint]]:
    """Return each writing method with its class and name. Finding them by name covers those of a new torch too."""
    names = [name for name in dir(Tensor) if _is_in_place(name) and callable(getattr(Tensor, name))]
    names += [f"__i{name}__" for name in _OPERATORS.split() if hasattr(Tensor, f"__i{name}__")]
    operations = {name: name for name in [*names, "__setitem__", POINTER]}
    operations.update(numpy=EXPOSURE, __dlpack__=EXPOSURE)
    found = [(Tensor, name, EntryPoint(operations[name], _first)) for name in operations if hasattr(Tensor, name)]
    operators = filter(None, (find("torch._ops", name) for name in ("OpOverload", "OpOverloadPacket")))
    return [*found, *((kind, "__call__", EntryPoint("torch.ops", _by_schema)) for kind in operators)]


@functools.lru_cache(maxsize=None)
def functions() -> dict[types.ModuleType, dict[str, tuple[Any, EntryPoint]]]:
    """Return the writing functions of each of torch's modules by name, each with its entry point."""
    found: dict[types.ModuleType, dict[str, tuple[Any, EntryPoint]]] = {}
    for module in filter(None, map(sys.modules.get, _MODULES)):
        with_out = FUNCTIONAL_OUT if module.__name__ == "torch.nn.functional" else EntryPoint(OUT, _out)
        members = vars(module)
        if module.__name__ == "torch._VF":
            hidden = torch._C._VariableFunctions
            members = {name: getattr(hidden, name) for name in dir(hidden) if _is_in_place(name)}
        found[module] = {
            name: (value, EntryPoint(name, _first) if _is_in_place(name) else with_out)
            for name, value in list(members.items())
            if type(value) is types.BuiltinFunctionType and (_is_in_place(name) or name in _names_with_out(module))
        }
    for name, targets in HIDDEN_UPDATES.items():
        found[torch][name] = getattr(torch, name), EntryPoint(name, targets, statistics=True)
    observer = "fused_moving_avg_obs_fake_quant"
    found[torch][observer] = getattr(torch, observer), EntryPoint(observer, lambda args, kwargs: args[3:7])
    for module in (torch, torch.utils.dlpack):
        if hasattr(module, "to_dlpack"):
            found.setdefault(module, {})["to_dlpack"] = module.to_dlpack, EntryPoint(POINTER, _first)
    broadcast = getattr(torch.distributed, "_broadcast_coalesced", None)
    if broadcast is not None:
        found[torch.distributed] = {"_broadcast_coalesced": (broadcast, EntryPoint(BROADCAST, _second))}
    return found


@functools.lru_cache(maxsize=None)
def _names_with_out(module: types.ModuleType) -> set[str]:
    prefix = module.__name__.partition("torch.")[2]
    prefix = f"{prefix}_" if prefix in ("linalg", "fft", "special") else ""
    return {name[len(prefix) :] for name in _operators_with_out() if name.startswith(prefix)}


@functools.lru_cache(maxsize=None)
def _operators_with_out() -> set[str]:
    """Return the operators that take `out=`. Before torch 1.13 only a schema's text shows what is written."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return {
        text[len("aten::") : text.index("(")].partition(".")[0] for text in schemas if "!" in text.partition("*")[2]
    }


def is_batch_counter(target: Tensor) -> bool:
    """Return whether BatchNorm is updating this tensor as its `num_batches_tracked`, which no backward reads."""
    if target.dtype != torch.int64 or target.dim():
        return False
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("gradsafe_plugins."):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == "torch.nn.modules.batchnorm"


def is_redispatch() -> bool:
    """Return whether a `__torch_dispatch__` is carrying out an operator that autograd has already recorded."""
    if _is_excluded is None or not _is_excluded(_AUTOGRAD):
        return False
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame is not None


def loaded_extension() -> str:
    """Return the name of a loaded C++ extension that takes tensors, and so may write to them unseen, or ""."""
    for namespace in map(attributes_of, instances_of(ModuleType)):  # some are not in `sys.modules`
        name = str(namespace.get("__name__"))
        if str(namespace.get("__file__")).endswith((".so", ".pyd")) and not name.startswith(("torch.", "functorch.")):
            functions = (value for value in list(namespace.values()) if type(value) is BuiltinFunctionType)
            if any(words in (it.__doc__ or "") for it in functions for words in _TENSOR_IN_SIGNATURE):
                return name
    return ""
