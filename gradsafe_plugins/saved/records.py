"""This module defines the record that autograd holds in place of a saved tensor, and finds records by storage.

`pack_hook.py` makes the records, and `tensors.py` looks them up before a write. They enter the index only when a write
reaches one of their storages, which in most iterations none does.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from types import CodeType
from typing import Any, Callable, Iterable, Iterator, Sequence

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._python.heap import is_exactly
from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.engine import FUNCTION_NODE, function_of
from gradsafe_plugins._torch.sums import Sums
from gradsafe_plugins._torch.tensors import (
    close_values,
    has_neighbours,
    identity_of,
    memory_keys,
    same_values,
    storage_address,
    storage_use_count,
    version_of,
)
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.copies import Copy
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.places import NOWHERE, Line, Place, place_at

LOST_UNSEEN = "it was modified by code that gradsafe cannot intercept, so its original values are gone"
LOST_NO_ROOM = "there was no room for a copy (see max_copy_mb)"
OWN_WRITE = "an autograd.Function has overwritten a tensor that it had saved, and may be meant to see either value"
_ALWAYS_SWEEP_BELOW = 64  # with more live records than this, an index is swept less often


class Checksum:
    """A checksum holds the sums of a tensor at its save, and none of its memory. See NOTE [ Checksums ]."""

    suspects: Sequence[tuple[Sums, Write | None]] = ()  # later sums, each with the code that could write from then on

    def __init__(
        self, sums: Sums, place: Place, serial: int = 0, is_buffer: bool = False, is_weight: bool = False
    ) -> None:
        self.sums = sums
        self.place = place
        self.serial = serial
        self.is_buffer = is_buffer  # the tensor needs no gradient, and is no Parameter
        self.is_weight = is_weight  # the tensor is a Parameter or a view of one


class Damage:
    """A record's damage is the write that reached its tensor, or may do so, and the copy that was taken before it."""

    def __init__(self, write: Write, copy: Copy | None, stop_reason: str = LOST_NO_ROOM) -> None:
        self.write = write
        self.copy = copy
        self.stop_reason = "" if copy else stop_reason  # why there is no copy
        self.may_be_late = False  # the copy may have come after a write through NumPy
        self.is_beside: bool | None = None  # True if the write hit only other parts of the storage; None if untested
        self.rebound: Tensor | None = None  # the tensor whose `.data` was assigned


class Saved:
    """Autograd holds this record in place of one saved tensor.

    The class has no constructor, since the pack hook cannot afford a call.
    """

    __slots__ = (
        *("__dict__", "__weakref__"),
        *("code", "identity", "instruction", "key", "original", "required_grad", "serial", "tensor", "version"),
    )

    tensor: Tensor  # a leaf itself; otherwise a detached alias, which shares the version counter but not the graph
    version: int  # the `_version` that it had when autograd saved it
    serial: int  # the number of the last backward, step or clear before the save
    original: Any  # the user's own object if it is a leaf; otherwise the dictionary of its attributes
    code: CodeType  # with `instruction`, the frame that saved it; unset if `known_place` is set
    instruction: int
    key: int  # the address of its storage, once it is in the index
    required_grad: bool  # a Parameter's `requires_grad` at the save
    identity: int  # the address of the user's tensor, unless that is a leaf

    known_place: Place | None = None
    own: weakref.ref[Tensor] | None = None  # the user's non-leaf object, if a Function or the detailed path saved it
    kind: type = Tensor  # the class of the user's tensor, if that is a subclass
    is_weight = False  # a Parameter or a view of one; only the detailed path of the pack hook sets this
    checksum: Checksum | None = None
    was_exposed = False  # it was handed to a suspect (NOTE [ Checksums ])
    is_gradient = False  # it is no saved tensor but a gradient that a node waits for, and is never copied
    is_simple = True  # none of `damage`, `redirect` and `detached` is set
    damage: Damage | None = None
    redirect: Callable[[], Tensor] | None = None  # replaces unpacking, once the program has called `register_hooks`
    detached = False  # `detach_()` was called on it, which PyTorch refuses at the backward
    ignored_by_backward = False  # the running statistics that training-mode BatchNorm saves
    is_used_up = False  # a Function's last backward has taken it, and may reuse its memory
    by_value = False  # under another hook PyTorch checks no version, so only a change of value is a fault
    is_under_users_hooks = False
    revive: Callable[[], Tensor | None] | None = None  # for a weakly held tensor: returns it, or None if freed

    @property
    def place(self) -> Place:
        return self.known_place or place_at(self.code, self.instruction)

    @property
    def has_moved(self) -> bool:
        """Return whether the tensor's `_version` has changed since it was saved."""
        return version_of(self.tensor) != self.version

    @property
    def live(self) -> Tensor:
        """Return the tensor that plain PyTorch would read now."""
        return self.tensor if self.damage is None or self.damage.rebound is None else self.damage.rebound

    @property
    def may_be_neighbour(self) -> bool:
        """Return whether an unseen write may have hit only another part of the storage, which PyTorch would allow."""
        return self.is_under_users_hooks and self.damage is None and self.has_moved and has_neighbours(self.tensor)

    def has_changed_flag(self) -> bool:
        return type(self.original) is Parameter and self.original.requires_grad != self.required_grad

    def is_kept_by(self, node: Any) -> bool:
        """Return whether this is a buffer that the node's own Function changed through `.data`, and expects to see so.

        Reversible blocks do that, and so does a backward that adds into a `main_grad`.
        """
        is_frozen = isinstance(self.original, Tensor) and not self.original.requires_grad
        return is_frozen and self.was_written_by(node) and not self.has_moved

    def was_written_by(self, node: Any) -> bool:
        """Return whether the write that damaged this record lies in the forward or backward of the node's Function."""
        damage = self.damage
        return damage is not None and isinstance(node, FUNCTION_NODE) and is_made_by(damage.write, function_of(node))

    def is_record_of(self, tensor: Tensor) -> bool:
        """Return whether autograd saved this very tensor, rather than another one in its storage."""
        return self.original is tensor or (type(self.original) is dict and self.identity == identity_of(tensor))

    def has_changed(self, node: Any = None) -> bool:
        """Return whether `node` would get wrong values from the live tensor. This may wait for the device."""
        damage, moved = self.damage, self.has_moved
        if moved and not self.by_value:
            return True
        if self.ignored_by_backward or damage is None:
            return moved and not (self.ignored_by_backward or self.may_be_neighbour)
        if damage.copy is None:
            return (moved or damage.write.certain) and not damage.is_beside
        if is_capturing():
            return moved
        old, new = damage.copy.values, self.live
        # A step in half precision may move no more than the last bit. A reversible block rebuilds what it overwrote.
        return not (same_values(old, new) if damage.write.step else close_values(old, new, self.was_written_by(node)))

    def set_damage(self, damage: Damage | None) -> None:
        self.damage = damage
        self.is_simple = damage is None and self.redirect is None and not self.detached


def is_made_by(write: Write, function: Any) -> bool:
    """Return whether a write lies in the forward or backward of this Function."""
    own = code_of(function.forward), code_of(function.backward)
    frames = (write.place or NOWHERE)[0]
    return write.operation == f"{function.__name__}.forward" or any(code in own for code, _ in frames)


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among these values, also those inside a list, a tuple or a dictionary."""
    groups = (it.values() if type(it) is dict else it if is_exactly(it, list, tuple) else (it,) for it in values)
    return [item for group in groups for item in group if issubclass(type(item), Tensor)]


class Index:
    """An index holds weak references to records, by the address of their storage."""

    def __init__(self, lock: threading.RLock) -> None:
        self.references: dict[int, list[weakref.ref[Saved]]] = {}
        self._lock = lock
        self._sweep_from = 0  # the count of saves before which `sweep` does nothing

    def add(self, key: int, saved: Saved) -> None:
        with self._lock:
            self.references.setdefault(key, []).append(weakref.ref(saved))

    def get(self, key: int) -> list[Saved]:
        return _alive(self.references.get(key, ()))

    def newest_first(self, key: int) -> Iterator[Saved]:
        return filter(None, map(weakref.ref.__call__, reversed(self.references.get(key, ()))))

    def pop(self, key: int) -> list[Saved]:
        return _alive(self.references.pop(key, ()))

    def pop_newest(self, key: int, count: int) -> list[Saved]:
        references = self.references.get(key, [])
        newest = references[-count:]
        del references[-count:]
        return _alive(newest)

    def newest(self, key: int, belongs: Callable[[Saved], bool]) -> Saved | None:
        """Return the newest record that `belongs` accepts, and drop all newer ones."""
        references = self.references.get(key, [])
        with self._lock:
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
        if not any(map(weakref.ref.__call__, itertools.chain.from_iterable(list(index.values())))):
            index.clear()  # as after nearly every backward
        for key, references in list(index.items()):
            references[:] = [reference for reference in references if reference() is not None]
            if not references:
                index.pop(key, None)
        self._sweep_from = saves + sum(map(len, list(index.values()))) - _ALWAYS_SWEEP_BELOW


class LiveRecords:
    """This class knows every record that a graph still holds."""

    def __init__(self) -> None:
        self.count = 0  # how many tensors have been saved so far
        self.new: deque[weakref.ref[Saved]] = deque()  # the records that are not yet in an index
        self.new_keys: set[int] = set()  # the keys of their storages, each added after its record
        self.new_alias_keys: set[int] = set()  # likewise, for records that hold an alias rather than the tensor itself
        self._indexing = lock = threading.RLock()
        self._is_indexing = False
        self.intact = Index(lock)  # no write has reached these records
        self.damaged = Index(lock)  # these records have a `Damage`
        self.statistics = Index(lock)  # running statistics, kept apart so that BatchNorm's own writes skip them
        self._weights = Index(lock)  # saved Parameters again, by their id, storage and `requires_grad` together
        self._unblamed = Index(lock)  # damaged, but perhaps unchanged, so a later write may be the one to blame
        self._lines_that_wrote: dict[int, set[Line | None]] = {}

    def index_new(self) -> None:
        """Move the new records into the index. Call this before any look at it."""
        with self._indexing:
            self._is_indexing = True  # the sets of keys are emptied first, so `may_hold` must not trust them
            self.new_keys.clear()
            self.new_alias_keys.clear()
            self._index_new()
            self._is_indexing = False

    def _index_new(self) -> None:
        new, intact, statistics = self.new, self.intact.references, self.statistics.references
        while new:
            reference = new[0]  # it stays there until it is indexed, so that another thread waits for the lock
            saved = reference()
            if saved is not None:
                try:
                    saved.key = key = storage_address(saved.tensor)
                    (statistics if saved.ignored_by_backward else intact).setdefault(key, []).append(reference)
                    if type(saved.original) is Parameter:
                        self._weights.add(hash((id(saved.original), key, saved.required_grad)), saved)
                except RuntimeError:
                    self.index_parts(saved)
            new.popleft()

    def index_parts(self, saved: Saved) -> None:
        """Index a record under all of its storages, of which a sparse tensor or a subclass has several."""
        saved.key, *others = memory_keys(saved.tensor)
        for key in (saved.key, *others):
            self.intact.add(key, saved)

    def __iter__(self) -> Iterator[Saved]:
        self.index_new()
        return iter(dict.fromkeys((*self.intact, *self.damaged, *self.statistics)))

    def may_hold(self, key: int) -> bool:
        """Return quickly whether a record may lie in this storage, which must belong to a live tensor."""
        # A freed storage's key is soon reused. If only one tensor uses the storage, no record's alias lies in it.
        if key in self.new_keys or (key in self.new_alias_keys and storage_use_count(key) != 1) or self._is_indexing:
            self.index_new()
        if key in self.intact.references and self.intact.newest(key, bool):  # a freed storage leaves its key behind
            return True
        return key in self.damaged.references or key in self.statistics.references

    def holds_other_than_statistics(self, key: int) -> bool:
        self.index_new()
        return self.is_damaged(key) or any(not saved.ignored_by_backward for saved in self.intact.get(key))

    def is_damaged(self, key: int) -> bool:
        return self.damaged.newest(key, lambda saved: saved.damage is not None) is not None

    def records_in(self, key: int) -> list[Saved]:
        """Return the records in this storage that a write could still be blamed for."""
        self.index_new()
        return list(dict.fromkeys((*self.intact.get(key), *self._unblamed.get(key))))

    def has_changed_flags(self) -> bool:
        """Return whether a saved weight's `requires_grad` is no longer what it was."""
        return any(map(Saved.has_changed_flag, self._saved_weights()))

    def follow_moved(self, parameters: list[Tensor]) -> set[int]:
        """Return the keys of the storages that these weights had when saved. cuDNN moves an RNN's weights unseen."""
        identities = set(map(id, parameters))
        return {saved.key for saved in self._saved_weights() if id(saved.original) in identities}

    def _saved_weights(self) -> Iterator[Saved]:
        """Yield one record for each weight, storage and `requires_grad`, however many graphs have saved it."""
        self.index_new()
        return filter(None, (self._weights.newest(key, bool) for key in list(self._weights.references)))

    def sweep(self) -> None:
        """Forget the records that have been freed."""
        with self._indexing:
            references = self.new.copy()
            if not any(map(weakref.ref.__call__, references)):  # as after nearly every backward
                deque(map(deque.popleft, itertools.repeat(self.new, len(references))), maxlen=0)
            self.index_new()
            for index in (self.intact, self.damaged, self.statistics, self._unblamed, self._weights):
                if index.references:
                    index.sweep(self.count)
        for key in self._lines_that_wrote.keys() - self._unblamed.references.keys():
            self._lines_that_wrote.pop(key, None)

    def any_alive(self) -> bool:
        """Return whether there is a record that was alive at the last sweep, or has been made since."""
        return bool(self.new or self.intact.references or self.damaged.references or self.statistics.references)


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    return list(dict.fromkeys(filter(None, map(weakref.ref.__call__, references))))
