"""Notices, in the window, a write that passed no wrapper and reached a tensor that a callback holds."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable, Iterator

from torch import Tensor, nn

from gradsafe_plugins._torch.sums import Sums, sums_of
from gradsafe_plugins._torch.tensors import storage_key, version_of, without_overrides
from gradsafe_plugins.source.reach import held_closely

MOVED = "may read a tensor that was modified by code that gradsafe cannot intercept"


class HeldState:
    """The versions of the tensors that one callback holds, and for a hook their sums."""

    def __init__(self) -> None:
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by storage
        self._dirty: set[int] = set()  # storages whose version autograd itself moves after the forward
        self._sums: list[tuple[Callable[[], Tensor | None], Sums]] = []

    def add(self, objects: Iterable[Any], with_sums: bool = False) -> None:
        with without_overrides():
            for tensor in held_closely(objects)[0]:
                # `swap_tensors` refuses a weight that has a weak reference.
                is_weight = isinstance(tensor, nn.Parameter)
                if not is_weight and not tensor.is_inference():
                    self._versions[storage_key(tensor)] = weakref.ref(tensor), version_of(tensor)
                if sums := with_sums and sums_of(tensor):
                    self._sums.append(([tensor].pop if is_weight else weakref.ref(tensor), sums))

    def note_dirty(self, tensors: Iterable[Tensor]) -> None:
        self._dirty.update(map(storage_key, tensors))

    def has_moved(self, is_logged: Callable[[int], object]) -> bool:
        """`is_logged` tells whether a wrapped write reached a storage."""
        with without_overrides():
            for key, (reference, version) in self._versions.items():
                tensor = reference()
                if tensor is not None and version_of(tensor) != version and not (key in self._dirty or is_logged(key)):
                    return True
        return False

    def sums(self, is_logged: Callable[[int], object]) -> Iterator[tuple[Sums, Sums]]:
        """Yield the old and the present sums of each tensor, once."""
        while self._sums:
            reference, old = self._sums.pop()
            tensor = reference()
            if new := tensor is not None and not is_logged(storage_key(tensor)) and sums_of(tensor):
                yield old, new
