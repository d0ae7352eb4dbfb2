"""Questions about tensors, answered alike on every supported torch."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Callable

import torch
from torch import Tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

without_overrides: Any = torch._C.DisableTorchFunction
# Counts the autograd nodes that this thread has made; always 0 on torch 1.
sequence_number: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", lambda: 0)
set_data: Callable[[Tensor, Tensor], None] = vars(Tensor.__base__)["data"].__set__
storage_of: Callable[[Tensor], Any] = (
    getattr(Tensor, "untyped_storage", None) or getattr(Tensor, "_storage", None) or Tensor.storage
)


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors that share memory. One with no ordinary storage, such as a sparse one, stands for itself."""
    try:
        if type(tensor) in PLAIN_TYPES:
            return storage_of(tensor)._cdata  # type: ignore[no-any-return]
        with without_overrides():
            return storage_of(tensor)._cdata  # type: ignore[no-any-return]
    except RuntimeError:
        return tensor._cdata


@functools.lru_cache(maxsize=None)
def _resizable_offset() -> int | None:
    """Where a StorageImpl keeps `resizable_`, which old torch does not expose: among the flags after its size."""
    size = 1237
    tensors = torch.empty(size, dtype=torch.uint8, device="cpu"), torch.frombuffer(bytearray(size), dtype=torch.uint8)
    storages = [storage_of(tensor) for tensor in tensors]
    for start in range(0, 72, 8):
        if all(ctypes.c_int64.from_address(storage._cdata + start).value == size for storage in storages):
            for offset in (start + 8, start + 9):
                if [ctypes.c_uint8.from_address(storage._cdata + offset).value for storage in storages] == [1, 0]:
                    return offset
            break
    return None


def _is_resizable_on_old_torch(storage: Any) -> bool:
    offset = _resizable_offset()
    return offset is None or ctypes.c_uint8.from_address(storage._cdata + offset).value != 0


# Torch makes a storage unresizable when it shares it with NumPy, in either direction.
is_resizable: Callable[[Any], bool] = getattr(
    getattr(torch, "UntypedStorage", None), "resizable", _is_resizable_on_old_torch
)


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def geometry(tensor: Tensor) -> object:
    """Equal for two tensors of one storage that hold the same values."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or getattr(tensor, "is_nested", False):
        return id(tensor)
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def same_values(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN. This waits for the device, so it is kept for tensors already under suspicion."""
    with torch.no_grad(), without_overrides():
        if getattr(first, "is_nested", False):
            return all(map(same_values, first.unbind(), second.unbind()))
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if first.is_meta:
            return True
        if first.layout != torch.strided:
            first, second = first.to_dense(), second.to_dense()
        first, second = _local(first), _local(second)
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def values_of(tensor: Tensor) -> Tensor:
    """The numbers that this process holds, as an ordinary tensor."""
    if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.requires_grad:
        return tensor
    tensor = _local(tensor.detach())
    if tensor.is_sparse:
        return tensor._values()
    return tensor if tensor.layout == torch.strided else tensor.values()


def is_all_zero(tensor: Tensor) -> bool:
    """Waits for the device."""
    return not tensor.is_meta and not bool(values_of(tensor).ne(0).any())


def _local(tensor: Tensor) -> Tensor:
    # Reducing a DTensor would add a collective that the other ranks may not make.
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def describe(tensor: Tensor) -> str:
    shape = "nested" if getattr(tensor, "is_nested", False) else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).replace('torch.', '')}[{shape}]"
