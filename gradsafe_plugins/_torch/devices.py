"""This module copies and reduces tensors on any device with as few waits as possible, for saved/ and the rules.

Nothing here initialises an accelerator, since the program may still choose its GPU, or fork.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, List, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.tensors import is_backed, local_part, unobserved, values_of

# A function of this type waits for the device, and returns a few numbers for each tensor (none if it is unreadable).
Numbers = Callable[[], List[List[float]]]
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_stream_is_capturing = find("torch.cuda", "is_current_stream_capturing")  # from torch 1.12
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured, during which nothing may wait for the device."""
    return _stream_is_capturing is not None and torch.cuda.is_initialized() and bool(_stream_is_capturing())


def is_out_of_memory(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _OUT_OF_MEMORY)


class CopyStream:
    """This is the stream on which a copy was just made. Code that reads the copy on another stream must wait for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        backend = None if device.type == "cpu" else getattr(torch, device.type, None)
        self._current_stream: Any = getattr(backend, "current_stream", None)
        self._stream = self._current_stream and self._current_stream(device)
        self._captured = bool(self._stream) and is_capturing()

    def before_read(self, tensor: Tensor) -> None:
        """Make the current stream wait for the copy, and keep the copy's memory until that stream is done with it."""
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
    """Wait for the device, and return whether every element is zero. Return False if the values cannot be read."""
    return not tensor.is_meta and not is_capturing() and not bool(values_of(tensor).ne(0).any())


def extremes_of(tensors: Sequence[Any]) -> Numbers:
    """Start to compute the greatest magnitude in each tensor, which is NaN if any element is."""
    return _reduce(tensors, _magnitudes)


def totals_of(tensors: Sequence[Any]) -> Numbers:
    """Start to compute two numbers for each tensor, of which at least one changes with nearly any update."""
    return _reduce(tensors, lambda parts: [torch.stack([part.sum(), part.max()]) for part in parts])


def _magnitudes(parts: list[Tensor]) -> Sequence[Tensor]:
    """Take all the infinity norms in a few kernels. Torch 1 would cast half precision for a norm."""
    if RELEASE >= (2, 0):
        return torch._foreach_norm(parts, math.inf)
    return [torch.maximum(part.max(), -part.min()) for part in parts]


def _reduce(tensors: Sequence[Any], reduce: Callable[[list[Tensor]], Sequence[Tensor]]) -> Numbers:
    """Start to reduce tensors, with no large temporary or collective. Only the returned function waits."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}  # the inner keys are positions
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
    """Return the floating-point values that this process holds, unless they are freed or of an unknown form."""
    if not isinstance(tensor, Tensor):
        return None
    part = local_part(tensor)
    part = part._values() if part.is_sparse else part
    if not is_backed(part) or not part.numel():
        return None
    part = torch.view_as_real(part.conj() if part.is_conj() else part) if part.is_complex() else part
    return part if part.dtype in FLOATS else None


def are_finite(numbers: Iterable[float]) -> bool:
    return all(map(math.isfinite, numbers))


def all_finite(tensors: Sequence[Any]) -> bool:
    """Wait for the device once, and return whether all values are finite. Unreadable ones count as finite."""
    return all(map(are_finite, extremes_of(tensors)()))


def use_repeatable_kernels(is_strict: bool) -> None:
    """Force deterministic kernels for good, whatever the program asks. With `is_strict`, any other kernel raises."""
    cudnn: Any = torch.backends.cudnn
    cudnn.deterministic = True
    type(cudnn).benchmark = property(lambda _: False, lambda _, value: None)
    type(cudnn).deterministic = property(lambda _: True, lambda _, value: None)
    if is_strict or RELEASE >= (1, 11):  # torch 1.11 added `warn_only`
        torch.use_deterministic_algorithms(True, **({} if is_strict else {"warn_only": True}))
    if find("torch.utils.deterministic", "fill_uninitialized_memory"):  # torch 2.1 lacks it
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def is_inside_autocast() -> bool:
    """Return whether this thread is in an autocast block. Even a disabled one keeps the cached casts alive."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0
