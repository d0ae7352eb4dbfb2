"""Saved tensors that there was no room to copy, and that a write hit only beside, as in a flat buffer of weights."""

from __future__ import annotations

from typing import Iterable

from torch import Tensor

from gradsafe_plugins._torch.tensors import overlap
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.records import Index, Saved


class Neighbours:
    """With no copy to compare, only its place shows that a record is untouched.

    Places are compared again at a step. Any other write ends the excuse, which keeps a loop of writes linear.
    """

    def __init__(self) -> None:
        self.index = Index()

    def spare(self, key: int, victims: Iterable[Saved], targets: list[Tensor]) -> None:
        """The write that reached `victims` changes nothing but `targets`."""
        for saved in victims:
            damage = saved.damage
            if damage is not None and damage.copy is None and damage.is_beside is None:
                damage.is_beside = not any(overlap(saved.tensor, target) for target in targets)
                if damage.is_beside:
                    self.index.add(key, saved)

    def before_write(self, key: int, write: Write, targets: list[Tensor] | None) -> None:
        """`targets` are a step's parameters; the step's own wrapped writes come without."""
        if key not in self.index.references or not write.certain or (write.step is not None and targets is None):
            return
        for saved in self.index.pop(key):
            if saved.damage is None:
                continue
            if targets is None or any(overlap(saved.tensor, target) for target in targets):
                saved.damage.is_beside = False
                saved.blame(write)
            else:
                self.index.add(key, saved)
