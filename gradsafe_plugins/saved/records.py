"""What gradsafe keeps in place of a saved tensor."""

from __future__ import annotations

import inspect
import weakref
from types import CodeType
from typing import Any, Callable

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import FUNCTION_NODE, function_of
from gradsafe_plugins._torch.tensors import identity_of, same_values, version_of
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.source.places import NOWHERE, Place, place_at

LOST_UNSEEN = "it was modified by code that gradsafe cannot intercept, so its original values are gone"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"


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

    def has_changed_flag(self) -> bool:
        return type(self.original) is Parameter and self.original.requires_grad != self.required_grad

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

    def redirect_to(self, unpack: Callable[[], Tensor], stand_in: Tensor) -> None:
        self.redirect, self.is_simple, self.ignored_by_backward = unpack, False, True
        self.tensor, self.version, self.original, self.damage = stand_in, version_of(stand_in), None, None
