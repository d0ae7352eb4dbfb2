"""What the waiting graphs hold, for `gradsafe fix` to judge its edits by."""

from __future__ import annotations

from gradsafe_plugins._torch.tensors import bytes_in_storage, has_memory, without_overrides
from gradsafe_plugins.ledger.places import Line, line_of
from gradsafe_plugins.ledger.saved import SavedTensors


def saved_bytes(saves: SavedTensors) -> int:
    """Each storage counts once. Weights and gradsafe's own copies do not."""
    weights = {key for _, key, _ in saves.parameters}
    tensors = {saved.key: saved.tensor for saved in (*saves.intact, *saves.damaged) if saved.key not in weights}
    with without_overrides():
        return sum(bytes_in_storage(tensor) for tensor in tensors.values() if has_memory(tensor))


def writes_that_were_used(saves: SavedTensors) -> set[Line | None]:
    """The lines that overwrote a saved tensor whose memory an operation has saved again since."""
    writes: dict[int, dict[int, Line | None]] = {}
    for saved in saves.damaged:
        if saved.damage is not None and saved.damage.write.certain:
            writes.setdefault(saved.key, {})[id(saved.damage.write)] = line_of(saved.damage.write.place)
    return {line for key, lines in writes.items() if len(lines) > 1 or saves.intact.get(key) for line in lines.values()}
