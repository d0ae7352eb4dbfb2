"""Streams, graph capture and memory on accelerators. Nothing here initialises one."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, List, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, is_backed, unobserved, values_of

# Waits for the device, and returns a few numbers for each tensor; none for one that cannot be read.
Numbers = Callable[[], List[List[float]]]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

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


def extremes_of(tensors: Sequence[Any]) -> Numbers:
    """The greatest magnitude in each, which is NaN if any element is."""
    return _reduce(tensors, _magnitudes)


def totals_of(tensors: Sequence[Any]) -> Numbers:
    """Two numbers for each, of which at least one changes with nearly any update."""
    return _reduce(tensors, lambda parts: [torch.stack([part.sum(), part.max()]) for part in parts])


def _magnitudes(parts: list[Tensor]) -> Sequence[Tensor]:
    """A GPU takes all the norms in a few kernels. Torch 1 would cast half precision for a norm."""
    if RELEASE >= (2, 0):
        return torch._foreach_norm(parts, math.inf)
    return [torch.maximum(part.max(), -part.min()) for part in parts]


def _reduce(tensors: Sequence[Any], reduce: Callable[[list[Tensor]], Sequence[Tensor]]) -> Numbers:
    """This makes no large temporary and no collective, and leaves the one wait to the function that it returns."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}  # then by position
    count = len(tensors)
    with unobserved():
        for position, part in enumerate(() if is_capturing() else map(_readable_part, tensors)):
            if part is not None:
                groups.setdefault((part.device, part.dtype), {})[position] = part
        tables = [torch.stack(list(reduce(list(parts.values())))).view(len(parts), -1) for parts in groups.values()]
        tables = [torch.cat([table.to(tables[0].device) for table in tables])] if len(tables) > 1 else tables
    positions = [position for group in groups.values() for position in group]

    def read() -> list[list[float]]:
        with unobserved():
            numbers = dict(zip(positions, tables[0].tolist() if tables and not is_capturing() else []))
        return [numbers.get(position, []) for position in range(count)]

    return read


def _readable_part(tensor: Any) -> Tensor | None:
    """The floating-point numbers that this process holds of it, unless they are freed or of an unknown form."""
    if not isinstance(tensor, Tensor):
        return None
    part: Tensor = tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)
    part = part._values() if part.is_sparse else part
    if not is_backed(part) or not part.numel():
        return None
    part = torch.view_as_real(part.conj() if part.is_conj() else part) if part.is_complex() else part
    return part if part.dtype in FLOATS else None


def are_finite(numbers: Iterable[float]) -> bool:
    return all(map(math.isfinite, numbers))


def all_finite(tensors: Sequence[Any]) -> bool:
    """Waits for the device once; True where that is impossible."""
    return all(map(are_finite, extremes_of(tensors)()))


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
