"""What gradsafe keeps in place of a saved tensor, and an index of such records by storage."""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any, Callable, Iterable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.tensors import same_values, version_of
from gradsafe_plugins.ledger.copies import Copy
from gradsafe_plugins.ledger.events import Write
from gradsafe_plugins.ledger.places import Place

LOST_UNSEEN = "the write passed no tap, so it was noticed too late to copy"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"
LOST_WHILE_IDLE = "it was overwritten while gradsafe was not watching, so the old values are gone"
LOST_TRUSTED = "the tripwire had stopped copying for this write, which had been harmless until now"
LOST_PAST_TRIPWIRE = "a write to it passed none of the tripwire's taps"
LOST_UNFOLLOWED = "it came during the backward, or another write passed none of the tripwire's taps"
LOST_SHARDED = "a sharded engine (FSDP, DeepSpeed) overwrites its weights where gradsafe cannot keep their old values"
LOST_DTENSOR = "it is a DTensor, whose old values are kept only while gradsafe is watching"
LOST_HISTORY = "it was given a new place in the graph, and this backward differentiates through the old one"

REWIND = Write("rewind", None, certain=False)  # our own, and no fault
_ALWAYS_SWEEP_BELOW = 4096


class Damage:
    """A write that reached a saved tensor, or the chance of one, and the copy taken before it."""

    def __init__(self, write: Write, copy: Copy | None, loss: str = LOST_NO_ROOM) -> None:
        self.write = write
        self.copy = copy
        self.loss = "" if copy else loss
        self.is_beside: bool | None = None  # whether the writes hit only other parts of the storage
        self.rebound: Tensor | None = None  # the tensor whose `.data` was assigned
        self.changed: bool | None = None  # whether the values differ, while a rewind hides the answer


class Saved:
    """The record of one saved tensor. Autograd holds it in the tensor's slot."""

    __slots__ = ("__dict__", "__weakref__", "identity", "key", "original", "place", "serial", "tensor", "version")

    tensor: Tensor  # a detached alias: it shares the version counter but not the graph
    version: int
    key: int  # of its storage
    identity: int  # of the user's tensor
    place: Place
    serial: int
    original: Any  # the user's own object if it is a leaf; else the dictionary of its attributes

    kind: type = Tensor
    is_simple = True  # none of the next three is set
    damage: Damage | None = None
    redirect: Callable[[], Tensor] | None = None  # unpacks instead, since the user has put hooks on this one slot
    detached = False  # in place, which PyTorch refuses at the backward
    ignored_by_backward = False  # the running statistics that training-mode BatchNorm saves
    lost_history = False  # it was adopted after autograd had recorded a write to it
    by_value = False  # under another hook PyTorch checks no version, so only a change of value is a fault

    @property
    def has_moved(self) -> bool:
        """Whether its version counter has."""
        return version_of(self.tensor) != self.version

    def has_changed(self) -> bool:
        """Whether a backward that read the live tensor would be at fault. It may wait for the device."""
        damage, moved = self.damage, self.has_moved
        if damage is not None and damage.write is REWIND:
            return moved and not self.by_value
        if moved and not self.by_value:
            return True
        if self.ignored_by_backward or damage is None:
            return moved and not self.ignored_by_backward
        if damage.copy is None:
            return moved or (damage.write.certain and not damage.is_beside)
        if damage.changed is not None:
            return damage.changed
        if is_capturing():
            return moved
        return not same_values(damage.copy.values, self.tensor if damage.rebound is None else damage.rebound)

    def set_damage(self, damage: Damage | None) -> None:
        self.damage = damage
        self.is_simple = damage is None and self.redirect is None and not self.detached

    def blame(self, write: Write) -> None:
        assert self.damage is not None
        self.damage.write = write

    def note_beside(self, is_beside: bool) -> None:
        assert self.damage is not None
        self.damage.is_beside = is_beside

    def redirect_to(self, unpack: Callable[[], Tensor], stand_in: Tensor) -> None:
        self.redirect, self.is_simple, self.ignored_by_backward = unpack, False, True
        self.tensor, self.version, self.original, self.damage = stand_in, version_of(stand_in), None, None

    def mark_detached(self) -> None:
        self.detached, self.is_simple = True, False

    def lose_history(self) -> None:
        self.lost_history = True

    def judge_by_value(self) -> None:
        self.by_value = True

    def date_back(self, place: Place, serial: int) -> None:
        """A recomputation's saves count as made by the forward."""
        self.place, self.serial = place, serial


class Index:
    """Live records by the key of a storage."""

    def __init__(self) -> None:
        self.references: dict[int, list[weakref.ref[Saved]]] = {}
        self._sweep_above = 0

    def add(self, key: int, saved: Saved) -> None:
        self.references.setdefault(key, []).append(weakref.ref(saved))

    def get(self, key: int) -> list[Saved]:
        return _alive(self.references.get(key, ()))

    def pop(self, key: int) -> list[Saved]:
        return _alive(self.references.pop(key, ()))

    def pop_newest(self, key: int, count: int) -> list[Saved]:
        references = self.references.get(key, [])
        newest = references[-count:]
        del references[-count:]
        return _alive(newest)

    def newest(self, key: int, belongs: Callable[[Saved], bool]) -> Saved | None:
        references = self.references.get(key, [])
        while references:
            saved = references[-1]()
            if saved is not None and belongs(saved):
                return saved
            references.pop()
        return None

    def __iter__(self) -> Iterator[Saved]:
        return iter(_alive(itertools.chain.from_iterable(list(self.references.values()))))

    def sweep(self) -> None:
        """Drop the entries of freed records; where many live on, only as often as their number doubles."""
        index = self.references
        if _ALWAYS_SWEEP_BELOW < len(index) < self._sweep_above:
            return
        if threading.active_count() == 1 and not any(
            map(weakref.ref.__call__, itertools.chain.from_iterable(index.values()))
        ):
            index.clear()  # as after nearly every backward; another thread could be adding a record
        for key, references in list(index.items()):
            while references and references[-1]() is None:
                references.pop()
            if not references:
                index.pop(key, None)
            elif len(references) > 1:
                references[:] = [reference for reference in references if reference() is not None]
        self._sweep_above = 2 * len(index)


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    return list(dict.fromkeys(filter(None, map(weakref.ref.__call__, references))))
