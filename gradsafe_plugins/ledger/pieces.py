"""The part of a storage that one write changes, so that the tripwire copies a row of a buffer and not all of it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch.tensors import DATA, copy_untapped, set_item_untapped, span_of, storage_like, unobserved
from gradsafe_plugins.ledger.copies import Copies, Copy, without_repeats

_BASIC_INDICES = (int, slice, type(None), type(Ellipsis))
_ALONG_A_DIMENSION = ("index_copy_", "index_fill_", "index_add_")


class Region(NamedTuple):
    """A view of the target; with `picks`, only the elements of it that these tensors of positions pick."""

    view: Tensor
    picks: tuple[Any, ...] | None = None


def index_of(operation: str, args: Sequence[Any]) -> tuple[Any, ...]:
    """What a call writes of its first argument. It is empty for all of it."""
    if operation == "__setitem__" and len(args) > 1:
        return args[1] if type(args[1]) is tuple else (args[1],)
    if operation in _ALONG_A_DIMENSION and len(args) > 2 and type(args[1]) is int and args[0].dim():
        return (*[slice(None)] * (args[1] % args[0].dim()), args[2])
    return ()


def region_of(target: Tensor, index: tuple[Any, ...]) -> Region:
    """A mask counts as all of it, since finding what it picks would wait for the device."""
    with unobserved():
        whole = DATA.__get__(target)
        positions = [part for part in index if type(part) not in _BASIC_INDICES]
        if not index or not all(type(part) is Tensor and part.dtype == torch.int64 for part in positions):
            return Region(whole)
        if positions:
            return Region(whole, tuple(part.clone() if type(part) is Tensor else part for part in index))
        try:
            return Region(whole[index])
        except (IndexError, RuntimeError, TypeError, ValueError):
            return Region(whole)  # the write itself is about to raise this


class Piece:
    """Where a region lies, and its values before the write. It keeps none of the storage alive."""

    def __init__(self, region: Region, copies: Copies | None) -> None:
        view, self._index = region
        self._elements = tuple(view.shape), view.stride(), int(view.storage_offset())
        self.start = self._elements[2] * view.element_size()  # these two: in bytes
        self.stop = self.start + span_of(view.shape, view.stride()) * view.element_size()
        self.copy: Copy | None = None
        with unobserved():
            try:
                values = view if self._index is None or copies is None else view[self._index]
            except (IndexError, RuntimeError):
                values, self._index = view, None  # the write itself is about to raise this
            self._is_conj = view.is_conj()
            self.copy = None if copies is None else copies.take(values, spare=True)

    def values_in(self, state: Tensor) -> Tensor:
        """Of a copy of the whole storage. Only for a piece that has a copy."""
        view = self._view(state)
        return view if self._index is None else view[self._index]

    def undo_in(self, state: Tensor) -> None:
        assert self.copy is not None
        if self._index is None:
            copy_untapped(without_repeats(self._view(state)), without_repeats(self.copy.values))
        else:
            set_item_untapped(self._view(state), self._index, self.copy.values)

    def _view(self, state: Tensor) -> Tensor:
        assert self.copy is not None
        view = storage_like(state, self.copy.values, *self._elements)
        return view.conj() if self._is_conj else view
