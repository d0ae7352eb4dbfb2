"""Composes our saved-tensor hooks with the user's own, such as save_on_cpu."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from gradsafe_plugins.observe.hook_stack import Hooks, Layer
from gradsafe_plugins.observe.saves import Saved, SavedTensors
from gradsafe_plugins.observe.tensors import storage_key, storage_of

_SEARCH_DEPTH = 3
_storage_use_count = getattr(torch._C, "_storage_Use_Count", None)


def stand_in(tensor: Tensor) -> Tensor:
    """Has the shape and type of `tensor`, for a finding to show, and none of its memory."""
    shape = () if getattr(tensor, "is_nested", False) else tensor.shape
    return torch.empty(shape, dtype=torch.uint8 if tensor.is_quantized else tensor.dtype, device="meta")


def refuse_probe(saves: SavedTensors) -> None:
    if saves.thread.probing:
        raise RuntimeError("unpacking for a look would run someone else's hook")


def compose(saves: SavedTensors, theirs: Hooks) -> Layer:
    their_pack, their_unpack = theirs

    def pack(tensor: Tensor) -> tuple[Any, Saved]:
        holders = _holders(tensor)
        packed = their_pack(tensor)
        # Where their hook made a copy, a write does no harm, and an alias of ours would defeat their offloading.
        keeps_memory = _holders(tensor) > holders or _holds(packed, storage_key(tensor), _SEARCH_DEPTH)
        saved = saves.pack(tensor if keeps_memory else stand_in(tensor))
        saved.by_value = True
        return packed, saved

    def unpack(both: tuple[Any, Saved]) -> Any:
        packed, saved = both
        refuse_probe(saves)
        values = saves.unpack(saved)
        if values is saved.tensor:
            return their_unpack(packed)
        with torch.no_grad():
            packed = their_pack(values)
        return their_unpack(packed)

    return Layer(theirs, (pack, unpack))


def _holders(tensor: Tensor) -> int:
    count = sys.getrefcount(tensor)
    if _storage_use_count is not None:
        try:
            storage = storage_of(tensor)
        except RuntimeError:
            return count
        count += _storage_use_count(storage._cdata)
    return count


def _holds(packed: Any, key: int, depth: int) -> bool:
    if isinstance(packed, Tensor):
        return storage_key(packed) == key
    if isinstance(packed, (list, tuple)):
        members = packed
    else:
        members = list((packed if isinstance(packed, dict) else getattr(packed, "__dict__", {})).values())
    return depth > 0 and any(_holds(member, key, depth - 1) for member in members[:16])
