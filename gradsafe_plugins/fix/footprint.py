"""What the waiting graphs hold, for `gradsafe fix` to judge its edits by."""

from __future__ import annotations

from typing import Iterable

from torch import Tensor

from gradsafe_plugins._torch.tensors import bytes_in_storage, has_memory, storage_key, without_overrides
from gradsafe_plugins.saved.records import LiveRecords
from gradsafe_plugins.source.places import Line, line_of


def saved_bytes(saves: LiveRecords) -> int:
    """Each storage counts once, as far as it is saved: a batch may be a slice of the whole data set.

    Weights and gradsafe's own copies do not count.
    """
    weights = _weights(saves)
    whole: dict[int, int] = {}
    views: dict[int, set[tuple[object, int]]] = {}
    with without_overrides():
        for saved in saves:
            tensor = saved.tensor
            if saved.key not in weights and not saved.ignored_by_backward and has_memory(tensor):
                whole[saved.key] = bytes_in_storage(tensor)
                view = tensor.storage_offset(), tensor.numel() * tensor.element_size()
                views.setdefault(saved.key, set()).add(view)
    return sum(min(whole[key], sum(size for _, size in views[key])) for key in whole)


def _weights(saves: LiveRecords) -> set[int]:
    return {saved.key for saved in saves if saved.is_weight}


def writes_that_were_used(saves: LiveRecords) -> set[Line | None]:
    """The lines that overwrote a saved tensor whose memory an operation has saved again since."""
    saves.index_new()
    writes: dict[int, dict[int, Line | None]] = {}
    for saved in saves.damaged:
        if saved.damage is not None and saved.damage.write.certain:
            writes.setdefault(saved.key, {})[id(saved.damage.write)] = line_of(saved.damage.write.place)
    return {line for key, lines in writes.items() if len(lines) > 1 or saves.intact.get(key) for line in lines.values()}


def overwritten(saves: LiveRecords, trained: Iterable[Tensor]) -> dict[Line | None, str]:
    """The lines that overwrote a saved tensor which is no activation, each with its kind.

    That is "weight" for one of those that are `trained`, "target" for any other weight, and otherwise "state".
    """
    kinds = dict.fromkeys(_weights(saves), "target")
    if saves.damaged:
        kinds.update((key, "weight") for key in map(storage_key, trained) if key in kinds)
    writes = ((saved.key, saved.damage.write) for saved in saves.damaged if saved.damage is not None)
    return {line_of(it.place): kinds.get(key, "state") for key, it in writes if not it.to_activation}
