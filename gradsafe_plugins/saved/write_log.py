"""What has been written while Python code waits for a backward. See NOTE [ Python code in a backward ]."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from gradsafe_plugins._torch.tensors import WeakStorage
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.copies import Copy

_MAX_ENTRIES = 16  # for one storage. A callback that is older than all of these still sees that it was written.
_ALWAYS_SWEEP_BELOW = 1024  # storages


@dataclass
class Entry:
    """One write to a storage."""

    serial: int
    write: Write
    inside: tuple[int, ...]  # the serials of the callbacks whose forward made it
    made_by: int  # the sequence number of the node that made the target, or -1 if that is not known
    rebound: int  # the identity of a tensor that got new data or a new shape, under whose new storage this is logged
    former: int = 0  # the key of the storage that it had before
    saves_before: int = 0  # in the forward of the innermost non-reentrant checkpoint
    before: Copy | None = None  # of the whole storage or of the rebound tensor, if the values are to be compared
    is_lost: bool = False  # they were to be, and there was no room


class WriteLog:
    """It keeps none of the program's tensors alive."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[WeakStorage, deque[Entry]]] = {}  # by the key of the storage
        self.latest = 0  # the serial of the last entry
        self.latest_to_weight = self.latest_followed = 0
        self._sweep_above = _ALWAYS_SWEEP_BELOW

    def add(self, key: int, storage: WeakStorage, entry: Entry) -> None:
        self.latest = entry.serial
        self.entries.setdefault(key, (storage, deque(maxlen=_MAX_ENTRIES)))[1].append(entry)
        if len(self.entries) > self._sweep_above:
            self.sweep(0)

    def since(self, key: int, serial: int) -> list[Entry]:
        """Return the later writes to this storage, oldest first."""
        known = self.entries.get(key)
        return [entry for entry in list(known[1]) if entry.serial > serial] if known else []

    def first_rebind(self, entry: Entry, serial: int) -> Entry:
        """Go back to where its tensor first got new data after `serial`. Weights may be swapped, and swapped back."""
        earlier = self.since(entry.former, serial)
        while earlier:
            other = earlier.pop()
            if other.serial < entry.serial and other.rebound == entry.rebound:
                entry, earlier = other, self.since(other.former, serial)
        return entry

    def sweep(self, oldest: int | None) -> None:
        """Forget the storages that are freed, or were last written before the oldest callback, if there is one."""
        if oldest is None:
            self.entries.clear()
        for key, (storage, entries) in list(self.entries.items()):
            if storage.is_gone() or (entries and entries[-1].serial < (oldest or 0)):
                self.entries.pop(key, None)
        self._sweep_above = max(2 * len(self.entries), _ALWAYS_SWEEP_BELOW)
