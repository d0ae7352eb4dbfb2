"""What gradsafe keeps in place of a saved tensor."""

from __future__ import annotations

import weakref
from types import CodeType
from typing import Any, Callable, Sequence

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import FUNCTION_NODE, function_of
from gradsafe_plugins._torch.equality import close_values, same_values
from gradsafe_plugins._torch.sums import Sums
from gradsafe_plugins._torch.tensors import has_neighbours, identity_of, version_of
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import NOWHERE, Place, place_at

LOST_UNSEEN = "it was modified by code that gradsafe cannot intercept, so its original values are gone"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"
OWN_WRITE = "an autograd.Function has overwritten a tensor that it had saved, and may be meant to see either value"


class Checksum:
    """The sums of a tensor at its save. It keeps none of the tensor's memory. See NOTE [ Checksums ]."""

    __slots__ = ("is_buffer", "is_weight", "place", "serial", "sums", "suspects")

    def __init__(
        self, sums: Sums, place: Place, serial: int = 0, is_buffer: bool = False, is_weight: bool = False
    ) -> None:
        self.sums = sums
        self.place = place
        self.serial = serial
        self.is_buffer = is_buffer  # it needs no gradient, and is no Parameter
        self.is_weight = is_weight  # it is a Parameter or a view of one
        self.suspects: Sequence[tuple[Sums, Write | None]] = ()  # later sums, each with who could write from then on

    @property
    def suspect(self) -> Write | None:
        return self.suspects[-1][1] if self.suspects else None


class Damage:
    """A write that reached a saved tensor, or the chance of one, and the copy that was taken before it."""

    def __init__(self, write: Write, copy: Copy | None, loss: str = LOST_NO_ROOM) -> None:
        self.write = write
        self.copy = copy
        self.loss = "" if copy else loss  # why there is no copy
        self.may_be_late = False  # the copy may have come after a write through NumPy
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
    checksum: Checksum | None = None
    was_exposed = False  # to code that can write past the wrappers
    is_gradient = False  # it is no saved tensor but a gradient that a node waits for, and is never copied
    is_simple = True  # none of the next three is set
    damage: Damage | None = None
    redirect: Callable[[], Tensor] | None = None  # unpacks instead, since the user has put hooks on this one tensor
    detached = False  # in place, which PyTorch refuses at the backward
    ignored_by_backward = False  # the running statistics that training-mode BatchNorm saves
    is_used_up = False  # a Function's last backward has taken it, and may reuse its memory
    by_value = False  # under another hook PyTorch checks no version, so only a change of value is a fault
    is_under_users_hooks = False
    revive: Callable[[], Tensor | None] | None = None  # gives the tensor if it is held weakly, and is still alive

    @property
    def place(self) -> Place:
        return self.known_place or place_at(self.code, self.instruction)

    @property
    def has_moved(self) -> bool:
        """Whether its version counter has moved since it was saved."""
        return version_of(self.tensor) != self.version

    @property
    def is_in_doubt(self) -> bool:
        """Whether the unseen write that moved its version may have gone to a neighbour, which PyTorch would allow."""
        return self.is_under_users_hooks and self.damage is None and self.has_moved and has_neighbours(self.tensor)

    @property
    def is_buffer(self) -> bool:
        """Whether it is a leaf that needs no gradient, and no Parameter."""
        return type(self.original) is Tensor and not self.original.requires_grad

    def has_changed_flag(self) -> bool:
        return type(self.original) is Parameter and self.original.requires_grad != self.required_grad

    def is_kept_by(self, node: Any) -> bool:
        """Whether it is a buffer that this node's Function changes itself, through `.data`, and so expects changed.

        Reversible blocks do that, and so does a backward that adds into a `main_grad`.
        """
        is_frozen = isinstance(self.original, Tensor) and not self.original.requires_grad
        return is_frozen and self.was_written_by(node) and not self.has_moved

    def was_written_by(self, node: Any) -> bool:
        """Whether the write lies in the forward or backward of this node's Function."""
        return bool(
            self.damage and isinstance(node, FUNCTION_NODE) and is_made_by(self.damage.write, function_of(node))
        )

    def is_record_of(self, tensor: Tensor) -> bool:
        """Whether autograd saved this very tensor, rather than another one in its storage."""
        return self.original is tensor or (type(self.original) is dict and self.identity == identity_of(tensor))

    def has_changed(self, reader: Any = None) -> bool:
        """Whether the node `reader` would be at fault if it read the live tensor. This may wait for the device."""
        damage, moved = self.damage, self.has_moved
        if moved and not self.by_value:
            return True
        if self.ignored_by_backward or damage is None:
            return moved and not (self.ignored_by_backward or self.is_in_doubt)
        if damage.copy is None:
            return (moved or damage.write.certain) and not damage.is_beside
        if is_capturing():
            return moved
        old, new = damage.copy.values, self.tensor if damage.rebound is None else damage.rebound
        # A step in half precision may move no more than the last bit. A reversible block rebuilds what it overwrote.
        return not (same_values(old, new) if damage.write.step else close_values(old, new, self.was_written_by(reader)))

    def set_damage(self, damage: Damage | None) -> None:
        self.damage = damage
        self.is_simple = damage is None and self.redirect is None and not self.detached

    def redirect_to(self, unpack: Callable[[], Tensor], stand_in: Tensor) -> None:
        self.redirect, self.is_simple, self.ignored_by_backward, self.checksum = unpack, False, True, None
        self.tensor, self.version, self.original, self.damage = stand_in, version_of(stand_in), None, None


def is_made_by(write: Write, function: Any) -> bool:
    """Whether it lies in the forward or backward of this Function."""
    own = code_of(function.forward), code_of(function.backward)
    frames = (write.place or NOWHERE)[0]
    return write.operation == f"{function.__name__}.forward" or any(code in own for code, _ in frames)
