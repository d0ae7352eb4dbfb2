"""Finds a reentrant checkpoint whose forward overwrote its own input.

The input is saved only after that forward, so no record shows the write. The recomputation does: if the same line
changes the values once more, the two runs cannot have used the same ones.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.tensors import DATA, identity_of, is_ordinary, storage_key, unobserved
from gradsafe_plugins.ledger.copies import Copies, Copy
from gradsafe_plugins.ledger.events import Write
from gradsafe_plugins.ledger.history import History, Reader
from gradsafe_plugins.ledger.places import line_of


class Repeat(NamedTuple):
    """A write that the recomputation has made again, and the input's values before it."""

    tensor: Tensor
    write: Write
    before: Copy


class OwnInputs:
    """The inputs of one recomputation that need a gradient. The others may be counters or caches."""

    def __init__(self, reader: Reader, history: History, copies: Copies) -> None:
        self.changed: list[Repeat] = []
        self._reader = reader
        self._history = history
        self._copies = copies
        self._inputs: dict[int, list[Tensor]] = {}  # by storage
        self._repeats: dict[int, Repeat] = {}  # by identity

    def add(self, tensor: Tensor) -> None:
        if tensor.requires_grad and is_ordinary(tensor):
            self._inputs.setdefault(storage_key(tensor), []).append(tensor)

    def before_write(self, key: int, describe: Callable[[], Write]) -> None:
        for tensor in self._inputs.get(key, ()):
            self._note(tensor, describe)

    def before_rebind(self, tensor: Tensor, describe: Callable[[], Write]) -> None:
        """The checkpoint hands its function a new leaf for each input, so that is what `.data =` reaches."""
        if tensor.requires_grad and tensor.is_leaf and storage_key(tensor) in self._inputs:
            self._note(tensor, describe)

    def compare(self) -> None:
        """Before the recomputed graph's backward, whose hooks may update an input on purpose."""
        self.changed = [repeat for repeat in self._repeats.values() if _differs_beyond_rounding(repeat)]

    def _note(self, tensor: Tensor, describe: Callable[[], Write]) -> None:
        if identity_of(tensor) in self._repeats or is_capturing():
            return
        write = describe()
        if write.certain and self._was_made_by_forward(write, storage_key(tensor)):
            before = self._copies.take(tensor)
            if before is not None:
                self._repeats[identity_of(tensor)] = Repeat(tensor, write, before)

    def _was_made_by_forward(self, write: Write, key: int) -> bool:
        """A line that only the recomputation runs may be refilling an offloaded input."""
        # After `.data =`, the input no longer has the storage under which that was logged.
        keys = list(self._history.changes) if write.operation == "data" else [key]
        own = (change for item in keys for change in self._history.since(item, self._reader)[0])
        return any(line_of(change.write.place) == line_of(write.place) for change in own)


def _differs_beyond_rounding(repeat: Repeat) -> bool:
    """Normalizing twice moves the last digits and harms nothing, so half of the digits are compared."""
    with unobserved():
        old, new = repeat.before.values, DATA.__get__(repeat.tensor)
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device) or old.is_meta or not old.numel():
            return False
        distance = (new - old).abs()
        scale = old.abs().nan_to_num(posinf=0).max()
        return bool((distance > torch.finfo(distance.dtype).eps ** 0.5 * scale).any())
