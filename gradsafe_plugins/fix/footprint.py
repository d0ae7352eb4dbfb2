"""Just before each backward, recorder.py has this module measure the saved tensors and note what overwrote them."""

from __future__ import annotations

import os
from typing import Iterable

from torch import Tensor

from gradsafe_plugins._torch.tensors import bytes_in_storage, has_memory, storage_key, without_overrides
from gradsafe_plugins.fix.trial import Facts
from gradsafe_plugins.saved.records import LiveRecords
from gradsafe_plugins.source.places import Line, line_of


def saved_bytes(saves: LiveRecords) -> int:
    """Return the memory of the saved activations, without weights and gradsafe's own copies.

    Each storage counts once, and only as far as it is saved, since a batch may be a slice of the whole data set.
    """
    weights = {saved.key for saved in saves if saved.is_weight}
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


def note_writes(saves: LiveRecords, trained: Iterable[Tensor], facts: Facts) -> None:
    """Add to `facts` what each line has overwritten, and whether the new values were saved or written to again."""
    kinds = {saved.key: "target" for saved in saves if saved.is_weight}
    if saves.damaged:
        kinds.update((key, "weight") for key in map(storage_key, trained) if key in kinds)
    saves.index_new()
    certain: dict[int, dict[int, Line | None]] = {}  # for each storage, the line of each write
    for key, write in ((saved.key, saved.damage.write) for saved in saves.damaged if saved.damage is not None):
        at = line_of(write.place)
        line = (os.path.abspath(at[0]), at[1]) if at else None
        if line and not write.to_activation:
            facts.overwritten[line] = kinds.get(key, "state")
        if write.certain:
            certain.setdefault(key, {})[id(write)] = line
    for key, lines in certain.items():
        if len(lines) > 1 or saves.intact.get(key):
            facts.used_writes.update(filter(None, lines.values()))
