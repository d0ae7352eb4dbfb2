"""Copies of tensors that are about to be overwritten, within a cap on their memory."""

from __future__ import annotations

import copy as shallow
from typing import Callable

from torch import Tensor

from gradsafe_plugins._torch.devices import Origin, is_out_of_memory
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    copy_untapped,
    is_ordinary,
    is_plain_row,
    parts_of,
    span_of,
    unobserved,
)

NO_ROOM = "some saved tensors were not copied, for lack of room (see max_copy_mb)"
_SPARE_SHARE = 0.5  # of the cap, for copies that nothing is known to need


class _Charge:
    """Counts bytes against the cap for as long as it lives."""

    def __init__(self, tally: list[int], size: int) -> None:
        self._tally, self._size = tally, size
        tally[0] += size

    def __del__(self) -> None:
        self._tally[0] -= self._size


class Copy:
    """The values that a tensor had. A backward gets them with the strides that forward saw."""

    def __init__(self, values: Tensor, size: int, charge: _Charge, strides: tuple[int, ...] | None = None) -> None:
        self.size = size
        self._values = values
        self._charge = charge
        self._strides = strides  # where the values are kept closer together than they were
        self._origin = Origin(values)

    @property
    def values(self) -> Tensor:
        """For comparing. Never to be written."""
        self._origin.before_read(self._values)
        return self._values

    def for_backward(self, private: bool = False) -> Tensor:
        """`private`: for Python code, which may write to it."""
        values = self.values
        if self._strides is None and not private:
            return values
        with unobserved():
            if self._strides is None:
                return clone_with_strides(values)
            spread = values.new_empty(span_of(values.shape, self._strides)).as_strided(values.shape, self._strides)
            copy_untapped(without_repeats(spread), without_repeats(values))
            return spread

    def part(self, tensor: Tensor) -> Copy | None:
        """Of a copy of a whole storage: the elements that `tensor` picks. It takes no more memory."""
        if type(tensor) not in PLAIN_TYPES or not is_ordinary(tensor) or tensor.is_neg():
            return None
        start, length = int(tensor.storage_offset()), span_of(tensor.shape, tensor.stride())
        if tensor.dtype != self._values.dtype or start + length > len(self._values):
            return None
        part = shallow.copy(self)
        with unobserved():
            view = self._values.as_strided(tensor.shape, tensor.stride(), start)
            part._values = view.conj() if tensor.is_conj() else view
        part.size = min(length, tensor.numel()) * tensor.element_size()
        return part


class Copies:
    """Makes copies while there is room."""

    def __init__(self, megabytes: Callable[[], float], on_blind: Callable[[str], None]) -> None:
        self._tally = [0]
        self._megabytes = megabytes
        self._on_blind = on_blind

    def take(self, tensor: Tensor, spare: bool = False) -> Copy | None:
        """`spare`: nothing is known to need it, so it must leave room for others and its lack is no news."""
        room = self._megabytes() * 2**20 * (_SPARE_SHARE if spare else 1) - self._tally[0]
        try:
            if is_plain_row(tensor) and not tensor.requires_grad:
                size = tensor.numel() * tensor.element_size()
                copy = Copy(tensor.clone(), size, _Charge(self._tally, size)) if size <= room else None
            else:
                with unobserved():
                    copy = self._copy(tensor.detach() if tensor.requires_grad else tensor, room)
        except RuntimeError as error:
            # A healthy run must not die of a copy that it will never read.
            if not is_out_of_memory(error):
                raise
            copy = None
        if copy is None and not spare:
            self._on_blind(NO_ROOM)
        return copy

    def _copy(self, tensor: Tensor, room: float) -> Copy | None:
        ordinary = is_ordinary(tensor)
        if ordinary:
            distinct = without_repeats(tensor)
            span = span_of(tensor.shape, tensor.stride())
            size = min(span, distinct.numel()) * tensor.element_size()
        else:
            size = sum(part.numel() * part.element_size() for part in parts_of(tensor) or [tensor])
        if size > room:
            return None
        if ordinary and span > distinct.numel():
            # Copying the gaps of a column would make a loop over the columns quadratic.
            return Copy(distinct.clone().expand(tensor.shape), size, _Charge(self._tally, size), tensor.stride())
        return Copy(clone_with_strides(tensor), size, _Charge(self._tally, size))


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
