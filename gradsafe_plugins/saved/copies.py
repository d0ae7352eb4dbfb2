"""Copies of tensors that are about to be overwritten, within a cap on their memory.

A copy may never be read: a graph that was built only for a log can wait across a step. Such a copy must not take
the memory that the program needs next. So a copy stays on an accelerator only if its line is known to be at fault,
or while all copies there are tiny. Any other goes to the host, and comes back when a backward reads it.
"""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.devices import Origin, is_capturing, is_out_of_memory, moved
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    copy_unwrapped,
    is_ordinary,
    parts_of,
    span_of,
    unobserved,
)

NO_ROOM = "some saved tensors were not copied, for lack of room (see max_copy_mb)"
_SPARE_BYTES_ON_DEVICE = 2**18
_HOST = torch.device("cpu")


class Copy:
    """The values that a tensor had. A backward gets them with the strides that forward saw."""

    def __init__(self, values: Tensor, source: Tensor, size: int, tally: dict[bool, int]) -> None:
        self.size = size
        self.is_on_host = values.device != source.device
        self._tally = tally
        tally[self.is_on_host] += size
        self._values = values
        self._origin = Origin(source.device)
        self._strides = source.stride() if is_ordinary(source) and source.stride() != values.stride() else None

    def __del__(self) -> None:
        self._tally[self.is_on_host] -= self.size

    @property
    def values(self) -> Tensor:
        """The values on their own device, for comparing. They must never be written."""
        self._origin.before_read(self._values)
        if not self.is_on_host:
            return self._values
        with unobserved():
            return moved(without_repeats(self._values), self._origin.device).expand(self._values.shape)

    def for_backward(self, private: bool = False) -> Tensor:
        """With `private`, the result is for Python code, which may write to it."""
        values = self.values
        if self._strides is None and (self.is_on_host or not private):
            return values
        with unobserved():
            if self._strides is None:
                return clone_with_strides(values)
            spread = values.new_empty(span_of(values.shape, self._strides)).as_strided(values.shape, self._strides)
            copy_unwrapped(without_repeats(spread), without_repeats(values))
            return spread


class Copies:
    """Makes copies while there is room."""

    def __init__(self, megabytes: Callable[[], float], on_blind: Callable[[str], None]) -> None:
        self._tally = {False: 0, True: 0}  # bytes, by whether they were sent to the host
        self._megabytes = megabytes
        self._on_blind = on_blind

    def take(self, tensor: Tensor, is_needed: bool = False) -> Copy | None:
        """`is_needed` says that a backward has read what this line overwrote before."""
        with unobserved():
            return self._take(tensor.detach(), is_needed)

    def _take(self, tensor: Tensor, is_needed: bool) -> Copy | None:
        size, ways = _bytes_in(tensor), [_compact_clone]
        if tensor.device.type not in ("cpu", "meta") and _can_leave_device(tensor):
            stays = is_needed or self._tally[False] + size <= _SPARE_BYTES_ON_DEVICE
            ways = [_compact_clone, _sent_to_host] if stays else [_sent_to_host]
        for copy in ways if sum(self._tally.values()) + size <= self._megabytes() * 2**20 else ():
            try:
                return Copy(copy(tensor), tensor, size, self._tally)
            except RuntimeError as error:
                if not is_out_of_memory(error):  # a healthy run must not die of a copy that it will never read
                    raise
        self._on_blind(NO_ROOM)
        return None


def _bytes_in(tensor: Tensor) -> int:
    if is_ordinary(tensor):
        elements = min(span_of(tensor.shape, tensor.stride()), without_repeats(tensor).numel())
        return elements * tensor.element_size()
    return sum(part.numel() * part.element_size() for part in parts_of(tensor) or [tensor])


def _can_leave_device(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and is_ordinary(tensor) and not is_capturing()


def _sent_to_host(tensor: Tensor) -> Tensor:
    return moved(without_repeats(tensor), _HOST).expand(tensor.shape)


def _compact_clone(tensor: Tensor) -> Tensor:
    """Copying the gaps of a column would make a loop over the columns quadratic."""
    if is_ordinary(tensor) and not tensor.is_contiguous():
        distinct = without_repeats(tensor)
        if span_of(tensor.shape, tensor.stride()) > distinct.numel():
            return distinct.clone().expand(tensor.shape)
    return clone_with_strides(tensor)


def clone_with_strides(tensor: Tensor) -> Tensor:
    if not is_ordinary(tensor) or tensor.is_contiguous():
        return tensor.clone()
    span = tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
    return span.clone().as_strided(tensor.shape, tensor.stride())


def without_repeats(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided([size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides)], strides)
