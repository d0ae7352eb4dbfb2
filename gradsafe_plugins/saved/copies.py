"""This module copies a tensor that is about to be overwritten, within a cap on memory. `tensors.py` asks for that.

A copy may never be read: a graph that was built only for a log can wait across a step. Such a copy must not take
the memory that the program needs next. So a copy stays on an accelerator only if its line is known to be at fault,
or while all copies there are tiny. Any other goes to the host, and comes back when a backward reads it.
"""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.devices import CopyStream, is_capturing, is_out_of_memory, moved
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, copy_unwrapped, is_ordinary, parts_of, span_of, unobserved

NO_ROOM = "some saved tensors were not copied, for lack of room (see max_copy_mb)"
_SPARE_BYTES_ON_DEVICE = 2**18  # how much of an accelerator's memory the copies that may never be read can take


class Copy:
    """A copy holds the values that a tensor had. A backward gets them with the strides that forward saw."""

    def __init__(self, values: Tensor, source: Tensor, size: int, tally: dict[bool, int]) -> None:
        self.size = size
        self.is_on_host = values.device != source.device
        self._tally = tally
        tally[self.is_on_host] += size
        self._values = values
        self._origin = CopyStream(source.device)
        self._strides = source.stride() if is_ordinary(source) and source.stride() != values.stride() else None

    def __del__(self) -> None:
        self._tally[self.is_on_host] -= self.size

    @property
    def values(self) -> Tensor:
        """Return the values on their own device, for comparing. The caller must never write to them."""
        self._origin.before_read(self._values)
        if not self.is_on_host:
            return self._values
        with unobserved():
            return moved(_without_repeats(self._values), self._origin.device).expand(self._values.shape)

    def for_backward(self, private: bool = False) -> Tensor:
        """Return the values with their old strides. Ask for `private` ones if Python code may write to them."""
        values = self.values
        if self._strides is None and (self.is_on_host or not private):
            return values
        with unobserved():
            if self._strides is None:
                return _clone_with_strides(values)
            spread = values.new_empty(span_of(values.shape, self._strides)).as_strided(values.shape, self._strides)
            copy_unwrapped(_without_repeats(spread), _without_repeats(values))
            return spread


class Copies:
    """This class makes copies while there is room."""

    def __init__(self, megabytes: Callable[[], float], on_blind: Callable[[str], None]) -> None:
        self._tally = {False: 0, True: 0}  # bytes, by whether they were sent to the host
        self._megabytes = megabytes
        self.on_blind = on_blind

    def take(self, tensor: Tensor, is_needed: bool = False) -> Copy | None:
        """Return a copy, or None if there is no room. Pass `is_needed` if the writing line is known to be at fault."""
        with unobserved():
            tensor = tensor.detach()
            size, ways = _bytes_in(tensor), [_compact_clone]
            is_on_device = tensor.device.type not in ("cpu", "meta")
            if is_on_device and type(tensor) in PLAIN_TYPES and is_ordinary(tensor) and not is_capturing():
                stays = is_needed or self._tally[False] + size <= _SPARE_BYTES_ON_DEVICE
                ways = [_compact_clone, _sent_to_host] if stays else [_sent_to_host]
            for copy in ways if sum(self._tally.values()) + size <= self._megabytes() * 2**20 else ():
                try:
                    return Copy(copy(tensor), tensor, size, self._tally)
                except RuntimeError as error:
                    if not is_out_of_memory(error):  # a healthy run must not die of a copy that it will never read
                        raise
            self.on_blind(NO_ROOM)
            return None


def _bytes_in(tensor: Tensor) -> int:
    if is_ordinary(tensor):
        return min(span_of(tensor.shape, tensor.stride()), _without_repeats(tensor).numel()) * tensor.element_size()
    return sum(part.numel() * part.element_size() for part in parts_of(tensor) or [tensor])


def _sent_to_host(tensor: Tensor) -> Tensor:
    return moved(_without_repeats(tensor), torch.device("cpu")).expand(tensor.shape)


def _compact_clone(tensor: Tensor) -> Tensor:
    """Clone a tensor without the gaps between its elements, which would make a loop over columns quadratic."""
    if is_ordinary(tensor) and not tensor.is_contiguous():
        distinct = _without_repeats(tensor)
        if span_of(tensor.shape, tensor.stride()) > distinct.numel():
            return distinct.clone().expand(tensor.shape)
    return _clone_with_strides(tensor)


def _clone_with_strides(tensor: Tensor) -> Tensor:
    if not is_ordinary(tensor) or tensor.is_contiguous():
        return tensor.clone()
    span = tensor.as_strided((span_of(tensor.shape, tensor.stride()),), (1,))
    return span.clone().as_strided(tensor.shape, tensor.stride())


def _without_repeats(tensor: Tensor) -> Tensor:
    """Return a view in which each expanded dimension, whose stride is 0, has size 1."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    return tensor.as_strided([size if stride else min(size, 1) for size, stride in zip(tensor.shape, strides)], strides)
