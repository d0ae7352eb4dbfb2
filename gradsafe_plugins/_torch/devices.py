"""Streams, graph capture and memory on accelerators. Nothing here initialises one."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.tensors import values_of

_stream_is_capturing = find("torch.cuda", "is_current_stream_capturing")
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def is_capturing() -> bool:
    """While a CUDA graph is captured, nothing may wait for the device."""
    return _stream_is_capturing is not None and torch.cuda.is_initialized() and bool(_stream_is_capturing())


def is_out_of_memory(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _OUT_OF_MEMORY)


def _backend(device: torch.device, function: str) -> Any:
    return None if device.type == "cpu" else getattr(getattr(torch, device.type, None), function, None)


class Origin:
    """The stream on which a copy was just made, so that code that reads it on another can be made to wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._current_stream = _backend(device, "current_stream")
        self._stream = self._current_stream and self._current_stream(device)
        self._captured = bool(self._stream) and is_capturing()

    def before_read(self, tensor: Tensor) -> None:
        stream = self._current_stream and self._current_stream(self.device)
        # A capture starts with the device at rest, and may not wait for a stream outside it.
        if stream != self._stream and self._captured == is_capturing():
            stream.wait_stream(self._stream)
            if tensor.device == self.device:
                values_of(tensor).record_stream(stream)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy between host and device. CUDA does so through pinned memory, in the order of its stream, with no wait."""
    return tensor.to(device, non_blocking="cuda" in (tensor.device.type, device.type))


def is_all_zero(tensor: Tensor) -> bool:
    """Waits for the device; False where that is impossible."""
    return not tensor.is_meta and not is_capturing() and not bool(values_of(tensor).ne(0).any())


def all_finite(tensors: Iterable[Any]) -> bool:
    """Waits for the device once; True where that is impossible."""
    if is_capturing():
        return True
    with torch.no_grad():
        flags = [values_of(item).isfinite().all() for item in tensors if isinstance(item, Tensor) and not item.is_meta]
        return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())


def use_repeatable_kernels(is_strict: bool) -> None:
    """For good, whatever the program asks of cuDNN. With `is_strict`, a kernel that has no such form raises."""
    cudnn: Any = torch.backends.cudnn
    cudnn.deterministic = True
    type(cudnn).benchmark = property(lambda _: False, lambda _, value: None)
    type(cudnn).deterministic = property(lambda _: True, lambda _, value: None)
    if is_strict or RELEASE >= (1, 11):
        torch.use_deterministic_algorithms(True, **({} if is_strict else {"warn_only": True}))
    if find("torch.utils.deterministic", "fill_uninitialized_memory"):
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def is_inside_autocast() -> bool:
    """On this thread. A block counts even if it is disabled: only leaving the outermost one drops the cached casts."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0
