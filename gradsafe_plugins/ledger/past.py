"""Works out from the tripwire's log what the tensors in unhooked slots held when they were saved."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import Iterator, Sequence

from torch import Tensor

from gradsafe_plugins._torch.holders import counter_of
from gradsafe_plugins._torch.tensors import (
    MIXES_DTYPES,
    same_values,
    span_of,
    storage_like,
    unobserved,
    version_of,
    whole_storage,
)
from gradsafe_plugins.ledger.copies import Copies, Copy
from gradsafe_plugins.ledger.records import LOST_NO_ROOM, LOST_PAST_TRIPWIRE, LOST_TRUSTED
from gradsafe_plugins.ledger.suspects import Suspect

_OWN_NODES = 8  # that a write makes itself, and that may save its target
_MIXED = "it was written as another type, which this torch cannot undo"


@dataclass(eq=False)
class Save:
    """A tensor in an unhooked slot, and what the log says of it."""

    tensor: Tensor
    version: int
    date: int | None  # of its node; None if that cannot be compared with a write's
    reader: int = 0  # the time of the Function that saved it, which is older than the writes in its forward
    first: int | None = None  # the position of the first entry since it was saved
    first_loud: int | None = None  # and of the one that moved its version
    copy: Copy | None = None
    loss: str = ""
    has_changed: bool = False
    culprit: Suspect | None = None
    has_moved: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_moved = version_of(self.tensor) != self.version


class Past:
    """The entries of one storage. Undoing them, newest first, passes through the values of every save."""

    def __init__(self, entries: Sequence[Suspect], copies: Copies) -> None:
        self.entries = entries = list(entries)
        self.is_recorded_from = [False] * (len(entries) + 1)  # whether autograd noted that entry or a later one
        for position in reversed(range(len(entries))):
            self.is_recorded_from[position] = entries[position].is_recorded or self.is_recorded_from[position + 1]
        self._copies = copies
        self._dates = [entry.date for entry in entries]
        self._leaving: dict[tuple[int, int], int] = {}  # by counter and version: the position of the entry
        self._reaching: dict[tuple[int, int], int] = {}
        for position, entry in enumerate(entries):
            for counter, (before, after) in entry.versions.items():
                if after > before:
                    self._leaving[counter, before] = self._reaching[counter, after] = position

    def place(self, save: Save) -> None:
        """Find the first entry after the save: by its version, and for writes that move none, by its date."""
        mark = counter_of(save.tensor), save.version
        first = save.first_loud = self._leaving.get(mark) if save.has_moved else None
        if save.date is not None:
            if first is not None and self.entries[first].date < save.date - _OWN_NODES:
                first = save.first_loud = None  # an older tensor had the counter's address
            dated = max(bisect.bisect(self._dates, save.date), self._reaching.get(mark, -1) + 1)
            while dated < len(self.entries) and save.reader in self.entries[dated].inside:
                dated += 1
            if dated < (len(self.entries) if first is None else first):
                first = dated
        save.first = first
        if not save.has_moved and next(self.reaching(save), None) is None:
            save.first = None  # the writes were all beside it

    def restore(self, saves: list[Save]) -> None:
        """Give each save, all of which are placed, its copy or its loss, and its culprit."""
        pending = sorted(saves, key=lambda save: save.first or 0)
        expected = {counter_of(save.tensor): version_of(save.tensor) for save in saves}
        copies = [piece.copy for entry in self.entries for piece in entry.pieces if piece.copy is not None]
        kinds = {tensor.dtype for tensor in (*(save.tensor for save in saves), *(copy.values for copy in copies))}
        if len(kinds) > 1 and not MIXES_DTYPES:
            for save in saves:
                self._lose(save, _MIXED)
            return
        with unobserved():
            state, loss = whole_storage(saves[0].tensor).clone(), ""
            for position in reversed(range(len(self.entries))):
                entry = self.entries[position]
                for counter in expected.keys() & entry.versions.keys():
                    before, after = entry.versions[counter]
                    loss = loss or ("" if after == expected[counter] else LOST_PAST_TRIPWIRE)
                    expected[counter] = before
                loss = _undo(entry, state, loss)
                while pending and pending[-1].first == position:
                    save = pending.pop()
                    is_explained = expected[counter_of(save.tensor)] == save.version
                    self._settle(save, state, loss or ("" if is_explained else LOST_PAST_TRIPWIRE))
                if not pending:
                    return

    def _lose(self, save: Save, loss: str) -> None:
        save.loss = loss
        save.culprit = next(self.reaching(save), None)
        save.has_changed = save.culprit is not None and save.culprit.write.certain

    def _settle(self, save: Save, state: Tensor, loss: str) -> None:
        tensor = save.tensor
        if loss:
            self._lose(save, loss)
            return
        old = storage_like(state, tensor, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        old = old.conj() if tensor.is_conj() else old
        save.has_changed = not same_values(old, tensor)
        if save.has_changed or save.has_moved:
            save.copy = self._copies.take(old)
            save.loss = "" if save.copy else LOST_NO_ROOM
            save.culprit = self._first_to_change(save, state)

    def reaching(self, save: Save) -> Iterator[Suspect]:
        """Those since the save that may have written its elements, up to the one that moved its version."""
        tensor, end = save.tensor, len(self.entries) if save.first_loud is None else save.first_loud
        size = tensor.element_size()
        start = int(tensor.storage_offset()) * size
        stop = start + span_of(tensor.shape, tensor.stride()) * size
        for position in range(end if save.first is None else save.first, end):
            if any(max(piece.start, start) < min(piece.stop, stop) for piece in self.entries[position].pieces):
                yield self.entries[position]
        if save.first_loud is not None:
            yield self.entries[save.first_loud]

    def _first_to_change(self, save: Save, state: Tensor) -> Suspect | None:
        """A write that left the values alone is passed over. What it left shows in the next one's copy."""
        entries = list(self.reaching(save))
        for entry, following in zip(entries, entries[1:]):
            copied = [(piece, piece.copy.values) for piece in following.pieces if piece.copy is not None]
            if not all(same_values(piece.values_in(state), values) for piece, values in copied):
                return entry
        return entries[-1] if entries else None


def _undo(entry: Suspect, state: Tensor, loss: str) -> str:
    """Return why `state` is not known to be what it was before the entry; empty if it is."""
    if not entry.is_complete:
        return LOST_PAST_TRIPWIRE
    for piece in reversed(entry.pieces):
        if piece.copy is None:
            return LOST_TRUSTED if entry.is_gap else LOST_NO_ROOM
        if piece.stop > len(state) * state.element_size():
            return LOST_PAST_TRIPWIRE  # the storage has shrunk
        piece.undo_in(state)
    return "" if entry.is_whole else loss
