"""This module answers the other packages' questions about tensors, their memory and their values, on every torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from types import MemberDescriptorType
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import has_torch_function

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.raw_memory import bytes_at, words_at

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
DATA: Any = vars(Tensor.__base__)["data"]  # torch's own `.data` descriptor, beneath our wrapper

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
identity_of: Callable[[Any], int] = operator.attrgetter("_cdata")  # the address of a tensor's or a storage's C++ object
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
hooks_of: Callable[[Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
set_data: Callable[[Tensor, Tensor], None] = DATA.__set__
copy_unwrapped: Callable[[Tensor, Tensor], Tensor] = vars(Tensor.__base__)["copy_"]
without_overrides: Any = find("torch._C", "DisableTorchFunction")

_count_dispatch_modes = find("torch._C", "_len_torch_dispatch_stack")
_without_dispatch_modes = find("torch.utils._python_dispatch", "_disable_current_modes")
# torch.export runs a model on these, and they have no values.
FAKE_TYPES = (
    find("torch._subclasses.fake_tensor", "FakeTensor"),
    find("torch._subclasses.functional_tensor", "FunctionalTensor"),
)
_COMPRESSED_PARTS = {
    "sparse_csr": ("values", "crow_indices", "col_indices"),
    "sparse_bsr": ("values", "crow_indices", "col_indices"),
    "sparse_csc": ("values", "ccol_indices", "row_indices"),
    "sparse_bsc": ("values", "ccol_indices", "row_indices"),
}


def _storage_on_torch_1(tensor: Tensor) -> Any:
    if tensor.is_sparse_csr:  # torch 1.10 and 1.11 crash when they are asked
        raise RuntimeError("a sparse tensor has no storage")
    return tensor.storage() if RELEASE < (1, 11) else tensor._storage()  # type: ignore[attr-defined]


storage_of: Callable[[Tensor], Any] = getattr(Tensor, "untyped_storage", _storage_on_torch_1)
# This is a faster `storage_key` for a plain tensor. It raises RuntimeError for one that has no ordinary storage.
storage_address: Callable[[Tensor], int] = find("torch._C", "_storage_address") or (
    lambda tensor: storage_of(tensor)._cdata
)
# This returns how many tensors use the live storage at an address, or 0 on a CPU build before torch 2.8.
storage_use_count: Callable[[int], int] = find("torch._C", "_storage_Use_Count") or (lambda address: 0)


class unobserved:
    """This context hides our own work on tensors from the program's graphs, subclasses and modes."""

    def __enter__(self) -> None:
        self._contexts = [without_overrides()]
        if torch.is_inference_mode_enabled():  # a copy made there could not be saved by a backward that builds a graph
            self._contexts.append(torch.inference_mode(False))
        if _without_dispatch_modes and _count_dispatch_modes and _count_dispatch_modes():
            self._contexts.append(_without_dispatch_modes())
        for context in self._contexts:
            context.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        while self._contexts:
            self._contexts.pop().__exit__(None, None, None)


def overrides_restorer() -> Callable[[], None]:
    """Return a function that switches `__torch_function__` handling back on or off, as it is now."""
    context = (without_overrides or contextlib.nullcontext)()  # the self-test reports a torch that lacks it
    with context:  # entering it records the present state
        return functools.partial(context.__exit__, None, None, None)


def dereference(reference: Callable[[], Any]) -> Tensor | None:
    """Follow a weak reference to a tensor that perhaps only C++ still holds. Torch 1 can crash on that."""
    tensor = reference() if RELEASE >= (2, 0) else None
    if tensor is not None and hasattr(tensor, "_fix_weakref"):
        tensor._fix_weakref()
    return tensor


def post_accumulate_hooks_of(leaf: Tensor) -> dict[int, Any] | None:
    return getattr(leaf, "_post_accumulate_grad_hooks", None)


def storage_key(tensor: Tensor) -> int:
    """Return a key that tensors in one storage share. A tensor with no storage, such as a sparse one, has its own."""
    try:
        if type(tensor) in PLAIN_TYPES:
            return storage_address(tensor)
        with without_overrides():
            return storage_address(tensor)
    except RuntimeError:
        return tensor._cdata


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor's values are just the elements of one storage that its shape and strides pick."""
    with without_overrides():
        return _is_ordinary(tensor)


def _is_ordinary(tensor: Tensor) -> bool:
    kind = type(tensor)
    return not (
        tensor.layout is not torch.strided
        or tensor.is_quantized
        or getattr(tensor, "is_nested", False)
        or (kind not in PLAIN_TYPES and (hasattr(kind, "__tensor_flatten__") or _is_wrapper(tensor)))
        or storage_key(tensor) == tensor._cdata
    )


def _is_wrapper(tensor: Tensor) -> bool:
    return hasattr(getattr(type(tensor), "__torch_dispatch__", None), "__func__")


@functools.lru_cache(maxsize=64)
def _slot_names(kind: type) -> list[str]:
    """Return the names in a class's `__slots__`, in one of which a DTensor keeps its local part."""
    return [name for base in kind.__mro__ for name, item in vars(base).items() if type(item) is MemberDescriptorType]


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Return the ordinary tensors that hold the values of a sparse tensor or a wrapper subclass."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return []
    with without_overrides():
        if type(tensor) not in PLAIN_TYPES and _is_wrapper(tensor):
            in_slots = [getattr(tensor, name, None) for name in _slot_names(type(tensor))]
            inner = [value for value in (*vars(tensor).values(), *in_slots) if isinstance(value, Tensor)]
            return [part for item in inner for part in parts_of(item) or [item]]
        if tensor.layout == torch.strided or (RELEASE < (1, 11) and tensor.is_sparse_csr):  # torch 1.10 crashes below
            return []
        tensor = tensor.detach()
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        return [getattr(tensor, name)() for name in _COMPRESSED_PARTS.get(str(tensor.layout)[len("torch.") :], ())]


def written_parts_of(tensor: Tensor) -> list[Tensor]:
    """Return the parts that an in-place operation may change. None changes a nested tensor's offsets."""
    parts = parts_of(tensor)
    return [tensor._values] if parts and getattr(tensor, "is_nested", False) else parts  # type: ignore[list-item]


def memory_keys(tensor: Tensor) -> list[int]:
    """Return the key of every storage through which a tensor's values can change."""
    return [storage_key(tensor), *map(storage_key, parts_of(tensor))]


def _elements_in_storage(tensor: Tensor) -> int:
    storage = storage_of(tensor)
    return int(storage.nbytes()) // tensor.element_size() if hasattr(storage, "nbytes") else len(storage)


def bytes_in_storage(tensor: Tensor) -> int:
    return _elements_in_storage(tensor) * tensor.element_size()


def whole_storage(tensor: Tensor) -> Tensor:
    """Return an ordinary tensor's whole storage as a 1-D tensor, with a version counter of its own."""
    row: Tensor = DATA.__get__(tensor).as_strided((_elements_in_storage(tensor),), (1,), 0)
    return row.conj() if row.is_conj() else torch._neg_view(row) if row.is_neg() else row


def bytes_of(tensor: Tensor) -> Tensor:
    """Return the bytes of a tensor's storage. Torch 1 has no untyped storage, and raises RuntimeError."""
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return functools.partial(Tensor.set_, empty)(storage_of(tensor))  # not through our wrapper


def has_memory(tensor: Tensor) -> bool:
    """Return whether a tensor is ordinary and its storage holds any bytes."""
    with without_overrides():
        return _is_ordinary(tensor) and not tensor.is_meta and _elements_in_storage(tensor) > 0


def is_backed(tensor: Tensor) -> bool:
    """Return whether a tensor is ordinary and can be read. Reading one whose storage was shrunk is a segfault."""
    with without_overrides():
        if not _is_ordinary(tensor) or tensor.is_meta:
            return False
        span = tensor.numel() if tensor.is_contiguous() else span_of(tensor.shape, tensor.stride())
        return max(int(tensor.storage_offset()) + span, 1) <= _elements_in_storage(tensor)


def sorted_shapes(tensors: Iterable[Tensor]) -> tuple[torch.Size, ...]:
    """Return the sorted shapes. A lazy parameter, which raises when asked for its shape, counts as empty."""
    with without_overrides():
        return tuple(sorted(tensor.size() for tensor in tensors))


class WeakStorage(StorageWeakRef):
    """This weak reference keeps a storage's key from being reused, without keeping its memory."""

    __slots__ = ("_kind",)

    def __init__(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        super().__init__(storage)  # type: ignore[no-untyped-call]
        self._kind = type(storage)
        if RELEASE == (1, 11):  # its default calls `eval`, which at exit makes Python forget to die of Ctrl-C
            self._free_weak_ref = self._kind._free_weak_ref

    def is_gone(self) -> bool:
        return bool(self.expired())  # type: ignore[no-untyped-call]

    def view(self, like: Tensor, device: torch.device, strides: Sequence[int], offset: int) -> Tensor | None:
        """Return the storage's elements in the shape and dtype of `like`, or None once it is freed."""
        storage = self._kind._new_with_weak_ptr(self.cdata)
        if storage is None or not len(storage):
            return None
        empty = torch.empty(0, dtype=like.dtype, device=device)
        return functools.partial(Tensor.set_, empty)(storage, offset, like.shape, strides)  # not through our wrapper


def use_count_of(tensor: Tensor) -> int:
    """Return how many tensors use this tensor's storage, or 0 if that is unknown."""
    try:
        return storage_use_count(storage_of(tensor)._cdata)
    except RuntimeError:
        return 0


def storage_classes() -> list[Any]:
    """Return the classes whose `resize_` sharded training calls. Before torch 1.12 each dtype has its own."""
    untyped = find("torch", "UntypedStorage") or find("torch", "_UntypedStorage")
    return [untyped] if untyped else [kind for kind in torch._storage_classes if hasattr(kind, "resize_")]


@functools.lru_cache(maxsize=None)
def _resizable_offset() -> int | None:
    """Find `resizable_` among the flags after a StorageImpl's size. Before torch 2.3, Python cannot ask for it."""
    size = 1237
    tensors = torch.empty(size, dtype=torch.uint8, device="cpu"), torch.frombuffer(bytearray(size), dtype=torch.uint8)
    storages = [storage_of(tensor) for tensor in tensors]
    for start in range(0, 72, 8):
        if all(words_at(storage._cdata + start) == [size] for storage in storages):
            for offset in (start + 8, start + 9):
                if [bytes_at(storage._cdata + offset, 1)[0] for storage in storages] == [1, 0]:
                    return offset
            break
    return None


def _is_resizable_on_old_torch(storage: Any) -> bool:
    offset = _resizable_offset()
    return offset is None or ctypes.c_uint8.from_address(storage._cdata + offset).value != 0


# Torch makes a storage unresizable when it shares it with NumPy, in either direction.
is_resizable: Callable[[Any], bool] = getattr(find("torch", "UntypedStorage"), "resizable", _is_resizable_on_old_torch)


def resizable_flags() -> Any:
    """Return a pointer `p` such that `p[storage_address(tensor)]` is `is_resizable`, or None for an unknown layout.

    To ask torch, Python has to make an object for the storage, which would be a tenth of what a save costs.
    """
    offset = _resizable_offset()
    return offset and ctypes.cast(offset, ctypes.POINTER(ctypes.c_bool))


def may_be_numpy(tensor: Tensor) -> bool:
    """Return whether NumPy seems to share a tensor's memory. Weights, pinned and shared memory are taken not to."""
    if tensor.device.type != "cpu" or parameter_behind(tensor) is not None:
        return False
    if storage_key(tensor) == identity_of(tensor):
        return any(map(may_be_numpy, parts_of(tensor)))
    if is_resizable(storage_of(tensor)):  # mapped, pinned and shared memory is unresizable too
        return False
    can_ask = RELEASE >= (2, 6) or torch.cuda.is_initialized()  # before 2.6, asking would initialise CUDA
    with unobserved():
        return not (tensor.is_shared() or (can_ask and tensor.is_pinned()))


def may_have_numpy_alias(tensor: Tensor) -> bool:
    """Return whether NumPy or another process may write to a tensor's memory. Mapped and pinned memory count too."""
    return tensor.device.type == "cpu" and has_memory(tensor) and not is_resizable(storage_of(tensor))


def is_shared_with_processes(tensor: Tensor) -> bool:
    """Return whether another process can write to a tensor's memory."""
    try:
        storage = storage_of(tensor)
        # An accelerator calls all of its memory shared, but only what came from another process cannot be resized.
        return bool(storage.is_shared()) and (storage.device.type == "cpu" or not is_resizable(storage))
    except (RuntimeError, AttributeError):  # it has no storage, or one that cannot be shared
        return False


def parameter_behind(tensor: Tensor) -> Tensor | None:
    """Return the Parameter that a tensor is, or is a view of."""
    if type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter):  # its metaclass makes that test slow
        return tensor
    base = tensor._base
    return None if base is None or type(base) is Tensor or not isinstance(base, torch.nn.Parameter) else base


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements of storage lie from a tensor's first element to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def has_neighbours(tensor: Tensor) -> bool:
    """Return whether a tensor's storage has elements that are not the tensor's own."""
    with without_overrides():
        if not _is_ordinary(tensor):
            return False
        return min(tensor.numel(), span_of(tensor.shape, tensor.stride())) < _elements_in_storage(tensor)


def overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors may share an element."""
    if not (is_ordinary(first) and is_ordinary(second)):
        return True
    with without_overrides():
        starts = [int(item.storage_offset()) * item.element_size() for item in (first, second)]
        lengths = [span_of(item.shape, item.stride()) * item.element_size() for item in (first, second)]
    ends = map(operator.add, starts, lengths)
    return storage_key(first) == storage_key(second) and max(starts) < min(ends)


def geometry(tensor: Tensor) -> object:
    """Return a tensor's offset, shape, strides and dtype. Tensors of one storage that agree in these are equal."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or getattr(tensor, "is_nested", False):
        return id(tensor)
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def local_part(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a DTensor, and any other tensor as it is."""
    return tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)


def values_of(tensor: Tensor) -> Tensor:
    """Return the numbers that this process holds of a tensor, as an ordinary tensor."""
    if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
        return tensor
    tensor = local_part(tensor.detach())
    if tensor.is_sparse:
        return tensor._values()
    return tensor if tensor.layout == torch.strided or tensor.is_mkldnn else tensor.values()


def meta_like(tensor: Tensor) -> Tensor:
    """Return a tensor with the same shape and dtype and no memory, for a finding to show."""
    if type(tensor) in FAKE_TYPES:  # its mode would refuse a real one
        return tensor
    with without_overrides():
        shape = () if getattr(tensor, "is_nested", False) else tensor.shape
        return _on_meta(shape, torch.uint8 if tensor.is_quantized else tensor.dtype)


@functools.lru_cache(maxsize=256)
def _on_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with unobserved():
        return torch.empty(shape, dtype=dtype, device="meta")


def describe(tensor: Tensor) -> str:
    if type(tensor) not in PLAIN_TYPES and has_torch_function((tensor,)):
        with without_overrides():
            return describe(tensor)
    return describe_as(tensor.dtype, ["nested"] if getattr(tensor, "is_nested", False) else tensor.shape)


def describe_as(dtype: torch.dtype, shape: Iterable[object]) -> str:
    return f"{str(dtype).replace('torch.', '')}[{', '.join(map(str, shape))}]"


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of any layout or subclass are equal, NaN included. This waits for the device."""
    with unobserved():
        if getattr(first, "is_nested", False):
            return all(map(same_values, first.unbind(), second.unbind()))
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if first.is_meta or type(first) in FAKE_TYPES:
            return True
        # Compare the parts: a sparse tensor may be huge when dense, and reducing a DTensor would add a collective.
        ours, theirs = parts_of(first), parts_of(second)
        if ours or theirs:
            return len(ours) == len(theirs) and all(map(same_values, ours, theirs))
        if first.layout != torch.strided:
            first, second = first.to_dense(), second.to_dense()
        if "float8" in str(first.dtype):  # torch 2.1 cannot compare float8
            first, second = first.float(), second.float()
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def close_values(old: Tensor, new: Tensor, loosely: bool = False) -> bool:
    """Return whether two tensors differ by rounding at most, as after normalizing twice. This waits for the device.

    `loosely` compares half of the digits, for values that have been through many operations.
    """
    if same_values(old, new):
        return True
    with unobserved():
        if not (is_ordinary(old) and is_ordinary(new) and (old.is_floating_point() or old.is_complex())):
            return False
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        eps = torch.finfo(old.dtype).eps
        wide = old.dtype if old.is_complex() or old.dtype == torch.float64 else torch.float32  # float8 cannot add
        old, new = old.to(wide), new.to(wide)
        share = max(eps, torch.finfo(torch.float32).eps) ** 0.5 if loosely else 2 * torch.finfo(wide).eps
        largest = float(old.abs().nan_to_num(posinf=0).max())
        return torch.allclose(old, new, rtol=2 * eps, atol=share * largest, equal_nan=True)
