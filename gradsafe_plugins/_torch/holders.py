"""Who holds a tensor, and what a slot holds. Where Python is not told, it is read from torch's C++ objects.

Each offset is found by searching objects whose contents are known, and the self-test checks what is read with it.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.slots import SHOWS_HOOKS, node_saving, slot_address, slot_size
from gradsafe_plugins._torch.tensors import (
    DATA,
    WeakStorage,
    identity_of,
    is_ordinary,
    storage_key,
    storage_of,
    unobserved,
)

_pointer_at = ctypes.c_size_t.from_address
_count_at = ctypes.c_uint32.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

# What a tensor that nothing else holds counts: its Python object; and for its storage, itself and the object asked.
OWN_USES, OWN_STORAGE_USES = 1, 2


def _references(address: int) -> int:
    """Of a reference-counted C++ object, whose count follows its table of methods."""
    return _count_at(address + _WORD).value


uses_of: Callable[[Tensor], int] = getattr(Tensor, "_use_count", lambda tensor: _references(tensor._cdata))
# Given the key of a storage whose Python object is alive.
storage_uses_of: Callable[[int], int] = find("torch._C", "_storage_Use_Count") or _references


# All of memory from the second word on: indexed by an object's address, they give its count and the word it lies in.
_memory = memoryview((ctypes.c_char * (sys.maxsize // 64 * _WORD)).from_address(_WORD)).cast("B")
_words, _counts = _memory.cast("P"), _memory.cast("I")


def first_holder_test() -> Callable[[Tensor], bool]:
    """A test of whether nothing else holds a tensor or its storage. It may say no for a storage that Python has seen.

    Asking torch would give each activation's storage a Python object, which costs more than the rest of the check.
    """
    storage_word = _offsets()[0] // _WORD - 1

    def is_first_holder(tensor: Tensor) -> bool:
        address = tensor._cdata
        storage = _words[address // _WORD + storage_word]
        return storage != 0 and _counts[storage >> 2] == _counts[address >> 2] == 1

    return is_first_holder


class Census:
    """Counts the holders of the same tensors again and again, in a few calls however many they are."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._identities = list(map(identity_of, tensors))
        self._pointers = [_bytes_at(at + _offsets()[0], _WORD) for at in self._identities]
        self._storages = b"".join(self._pointers)
        storages = filter(None, memoryview(self._storages).cast("P"))
        self._counts = [_bytes_at(at + _WORD, _counts.itemsize) for at in (*self._identities, *storages)]
        self.keys = list(map(storage_key, tensors))
        self.by_storage = dict(zip(self.keys, tensors))

    def count(self, tensors: list[Tensor]) -> bytes | None:
        """None unless they are the same, with the same storages. So every address that is read is of a live object."""
        if list(map(identity_of, tensors)) != self._identities or b"".join(self._pointers) != self._storages:
            return None
        return b"".join(self._counts)


def _bytes_at(address: int, size: int) -> memoryview:
    return _memory[address - _WORD : address - _WORD + size]


def has_accumulator(leaf: Tensor) -> bool:
    """Whether one of its holders is the node that adds to its `.grad`, which lives as long as a used-up graph does."""
    if not (leaf.requires_grad and leaf.is_leaf):
        return False
    with unobserved(), torch.enable_grad():
        before = uses_of(leaf)
        node = leaf.view_as(leaf).grad_fn  # makes one if there is none
        return node is not None and uses_of(leaf) == before


def _only(offsets: Iterable[int], what: str) -> int:
    found = list(offsets)
    if len(found) != 1:
        raise RuntimeError(f"the place of {what} is unknown")
    return found[0]


@functools.lru_cache(maxsize=None)
def _offsets() -> tuple[int, int, int]:
    """Of a tensor's storage and version counter, and of a slot's version. Call it first with no hooks on."""
    tensor, version = torch.ones(1, device="cpu"), 173
    for _ in range(version):
        tensor.neg_()
    aliases = tensor, tensor.detach(), DATA.__get__(tensor)
    words = {at: [_pointer_at(item._cdata + at).value for item in aliases] for at in range(2 * _WORD, 96, _WORD)}
    node = node_saving(tensor)
    slot = slot_address(node._raw_saved_other)
    return (
        _only((at for at, found in words.items() if set(found) == {identity_of(storage_of(tensor))}), "a storage"),
        _only((at for at, found in words.items() if found[0] == found[1] != found[2]), "a version counter"),
        next(at for at in range(_WORD, slot_size(), 4)[::-1] if _is_version_at(at, slot, version)),
    )


def _is_version_at(offset: int, slot: int, version: int) -> bool:
    """Padding may hold the number by chance, but hardly two different ones."""
    other = node_saving(torch.ones(1, device="cpu").neg_().neg_())
    return (_count_at(slot + offset).value, _count_at(slot_address(other._raw_saved_other) + offset).value) == (
        version,
        2,
    )


def counter_of(tensor: Tensor) -> int:
    """Equal for tensors whose versions move together."""
    return _pointer_at(tensor._cdata + _offsets()[1]).value


def keys_in(slot: Any) -> tuple[int, int]:
    """The identity of the tensor in a slot and the key of its storage. The key is 0 for a hooked or empty slot."""
    identity = _pointer_at(slot_address(slot)).value
    return identity, _pointer_at(identity + _offsets()[0]).value


def tensor_in(slot: Any) -> Tensor:
    """Of a slot with a key: the input itself, or an alias of the output. No version is checked."""
    if SHOWS_HOOKS:  # the other way refuses a fake tensor
        return slot.data  # type: ignore[no-any-return]
    tensor: Tensor = torch._C._wrap_tensor_impl(_capsule(keys_in(slot)[0], None, None))  # type: ignore[attr-defined]
    return tensor


def pin_identity(tensor: Tensor) -> object:
    """While the result lives, no other tensor gets its identity, and `swap_tensors` refuses it."""
    return torch._C._WeakTensorRef(tensor)  # type: ignore[attr-defined]


def pin_keys(slot: Any) -> object:
    """While the result lives, no other tensor or storage gets the keys of this slot. It holds no memory of theirs."""
    tensor = tensor_in(slot)
    return pin_identity(tensor), is_ordinary(tensor) and WeakStorage(tensor)


@functools.lru_cache(maxsize=None)
def _undefined() -> int:
    """The identity in every hooked or empty slot. Call it first with no hooks on."""
    node = node_saving(torch.ones(1, device="cpu"))
    node._raw_saved_other.register_hooks(id, id)
    return keys_in(node._raw_saved_other)[0]


def holds_parts(slot: Any) -> bool:
    """Whether the values of the tensor in a slot lie in other tensors, as a sparse one's do."""
    identity, key = keys_in(slot)
    return not is_ordinary(tensor_in(slot)) if key else identity != _undefined()


def version_in(slot: Any) -> int:
    """That its tensor had when it was saved."""
    return _count_at(slot_address(slot) + _offsets()[2]).value
