"""What gradsafe keeps in place of a saved tensor, and an index of such records by storage."""

from __future__ import annotations

import inspect
import itertools
import threading
import weakref
from types import CodeType
from typing import Any, Callable, Iterable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import FUNCTION_NODE, function_of
from gradsafe_plugins._torch.tensors import identity_of, same_values, version_of
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.source.places import NOWHERE, Place, place_at

LOST_UNSEEN = "it was modified by code that gradsafe cannot intercept, so its original values are gone"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"
_ALWAYS_SWEEP_BELOW = 64  # records that are still alive after a sweep


class Damage:
    """A write that reached a saved tensor, or the chance of one, and the copy that was taken before it."""

    def __init__(self, write: Write, copy: Copy | None, loss: str = LOST_NO_ROOM) -> None:
        self.write = write
        self.copy = copy
        self.loss = "" if copy else loss  # why there is no copy
        self.is_beside: bool | None = None  # whether the writes hit only other parts of the storage
        self.rebound: Tensor | None = None  # the tensor whose `.data` was assigned


class Saved:
    """The record of one saved tensor, which autograd holds in place of that tensor.

    It has no constructor, since the pack hook cannot afford a call.
    """

    __slots__ = (
        *("__dict__", "__weakref__"),
        *("code", "identity", "instruction", "key", "original", "required_grad", "serial", "tensor", "version"),
    )

    tensor: Tensor  # a leaf itself; otherwise a detached alias, which shares the version counter but not the graph
    version: int  # the `_version` that it had when autograd saved it
    serial: int  # of the last event before it was saved
    original: Any  # the user's own object if it is a leaf; otherwise the dictionary of its attributes
    code: CodeType  # with `instruction`, the innermost frame, unless `known_place` is set
    instruction: int
    key: int  # of its storage, once it is in the index
    required_grad: bool  # of a Parameter, when it was saved
    identity: int  # of the user's tensor, unless that is a leaf

    known_place: Place | None = None
    own: weakref.ref[Tensor] | None = None  # the user's non-leaf object, in the window or if a Function saved it
    kind: type = Tensor
    is_weight = False  # a Parameter or a view of one; known only in the window
    is_simple = True  # none of the next three is set
    damage: Damage | None = None
    redirect: Callable[[], Tensor] | None = None  # unpacks instead, since the user has put hooks on this one tensor
    detached = False  # in place, which PyTorch refuses at the backward
    ignored_by_backward = False  # the running statistics that training-mode BatchNorm saves
    is_used_up = False  # a Function's last backward has taken it, and may reuse its memory
    by_value = False  # under another hook PyTorch checks no version, so only a change of value is a fault
    revive: Callable[[], Tensor | None] | None = None  # gives the tensor if it is held weakly, and is still alive

    @property
    def place(self) -> Place:
        return self.known_place or place_at(self.code, self.instruction)

    @property
    def has_moved(self) -> bool:
        """Whether its version counter has moved since it was saved."""
        return version_of(self.tensor) != self.version

    def is_kept_by(self, node: Any) -> bool:
        """Whether it is a buffer that this node's Function changes itself, through `.data`, and so expects changed.

        Reversible blocks do that, and so does a backward that adds into a `main_grad`.
        """
        if self.damage is None or not isinstance(node, FUNCTION_NODE) or not isinstance(self.original, Tensor):
            return False
        methods = function_of(node).forward, function_of(node).backward
        own = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
        is_own = any(code in own for code, _ in (self.damage.write.place or NOWHERE)[0])
        return is_own and not self.original.requires_grad and not self.has_moved

    def is_record_of(self, tensor: Tensor) -> bool:
        """Whether autograd saved this very tensor, rather than another one in its storage."""
        return self.original is tensor or (type(self.original) is dict and self.identity == identity_of(tensor))

    def has_changed(self) -> bool:
        """Whether a backward that read the live tensor would be at fault. This may wait for the device."""
        damage, moved = self.damage, self.has_moved
        if moved and not self.by_value:
            return True
        if self.ignored_by_backward or damage is None:
            return moved and not self.ignored_by_backward
        if damage.copy is None:
            return (moved or damage.write.certain) and not damage.is_beside
        if is_capturing():
            return moved
        return not same_values(damage.copy.values, self.tensor if damage.rebound is None else damage.rebound)

    def set_damage(self, damage: Damage | None) -> None:
        self.damage = damage
        self.is_simple = damage is None and self.redirect is None and not self.detached

    def blame(self, write: Write) -> None:
        assert self.damage is not None
        self.damage.write = write

    def redirect_to(self, unpack: Callable[[], Tensor], stand_in: Tensor) -> None:
        self.redirect, self.is_simple, self.ignored_by_backward = unpack, False, True
        self.tensor, self.version, self.original, self.damage = stand_in, version_of(stand_in), None, None


class Index:
    """Live records by the key of a storage."""

    def __init__(self) -> None:
        self.references: dict[int, list[weakref.ref[Saved]]] = {}
        self._sweep_from = 0  # a count of saves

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

    def sweep(self, saves: int) -> None:
        """Drop the entries of freed records. Where many live on, the next sweep waits for as many more `saves`."""
        index = self.references
        if saves < self._sweep_from:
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
        self._sweep_from = saves + sum(map(len, list(index.values()))) - _ALWAYS_SWEEP_BELOW


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    return list(dict.fromkeys(filter(None, map(weakref.ref.__call__, references))))
