"""Notices, in the window, a write that passed no wrapper and moved the version of a tensor that a callback holds."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable

from torch import Tensor, nn

from gradsafe_plugins._torch.tensors import storage_key, version_of, without_overrides
from gradsafe_plugins.source.reach import held_closely

_MOVED = "may read a tensor that was modified by code that gradsafe cannot intercept"


class HeldState:
    """The versions of the tensors that one callback holds."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by storage
        self._dirty: set[int] = set()  # storages whose version autograd itself moves after the forward

    def add(self, objects: Iterable[Any]) -> None:
        with without_overrides():
            for tensor in held_closely(objects)[0]:
                # `swap_tensors` refuses a weight that has a weak reference.
                if not isinstance(tensor, nn.Parameter) and not tensor.is_inference():
                    self._versions[storage_key(tensor)] = weakref.ref(tensor), version_of(tensor)

    def note_dirty(self, tensors: Iterable[Tensor]) -> None:
        self._dirty.update(map(storage_key, tensors))

    def change(self, is_logged: Callable[[int], object]) -> str:
        """Return what has changed, or an empty string. `is_logged` tells whether a wrapped write reached a storage."""
        with without_overrides():
            for key, (reference, version) in self._versions.items():
                tensor = reference()
                if tensor is not None and version_of(tensor) != version and not (key in self._dirty or is_logged(key)):
                    return _MOVED
        return ""
