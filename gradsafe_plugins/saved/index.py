"""Finds the live records by their storage.

Records enter the index only when a write meets one of their storages, which in most iterations none does.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from typing import Callable, Iterable, Iterator

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.tensors import holders_of_storage, memory_keys, storage_address
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.source.places import Line

_ALWAYS_SWEEP_BELOW = 64  # records that are still alive after a sweep


class Index:
    """Live records by the key of a storage."""

    def __init__(self, lock: threading.RLock) -> None:
        self.references: dict[int, list[weakref.ref[Saved]]] = {}
        self._lock = lock
        self._sweep_from = 0  # a count of saves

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
    """Every record that a graph still holds."""

    def __init__(self) -> None:
        self.count = 0
        self.new: deque[weakref.ref[Saved]] = deque()  # not yet in the index
        self.new_keys: set[int] = set()  # of their storages; a key is added after its record
        self.new_alias_keys: set[int] = set()  # likewise, for records that hold an alias rather than the tensor itself
        self._indexing = lock = threading.RLock()
        self._is_indexing = False
        self.intact = Index(lock)
        self.damaged = Index(lock)
        self.statistics = Index(lock)  # kept apart: BatchNorm's own writes skip them
        self._weights = Index(lock)  # Parameters once more, by which it is, where it lay and whether it required grad
        self._unblamed = Index(lock)  # damaged by a write that may have changed nothing
        self._lines_that_wrote: dict[int, set[Line | None]] = {}

    def index_new(self) -> None:
        """Call this before any look at the index."""
        with self._indexing:
            self._is_indexing = True  # the keys go first, so until the end no other thread may trust them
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
        """A sparse tensor or a subclass has its values in several storages."""
        saved.key, *others = memory_keys(saved.tensor)
        for key in (saved.key, *others):
            self.intact.add(key, saved)

    def __iter__(self) -> Iterator[Saved]:
        self.index_new()
        return iter(dict.fromkeys((*self.intact, *self.damaged, *self.statistics)))

    def may_hold(self, key: int) -> bool:
        """A quick test of whether a record lies in the storage of a live tensor."""
        # A backward's temporaries get the keys of the storages that it has freed, but have no alias.
        if key in self.new_keys or (key in self.new_alias_keys and holders_of_storage(key) != 1) or self._is_indexing:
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
        """Return those that a write could still be blamed for."""
        self.index_new()
        return list(dict.fromkeys((*self.intact.get(key), *self._unblamed.get(key))))

    def has_changed_flags(self) -> bool:
        """Whether a saved weight's `requires_grad` is no longer what it was."""
        return any(map(Saved.has_changed_flag, self._saved_weights()))

    def follow_moved(self, parameters: list[Tensor]) -> set[int]:
        """Return the storages that these weights were saved in. cuDNN moves an RNN's weights, unseen."""
        identities = set(map(id, parameters))
        return {saved.key for saved in self._saved_weights() if id(saved.original) in identities}

    def _saved_weights(self) -> Iterator[Saved]:
        """One record stands for all that are alike, since a program may keep the graph of every iteration."""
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
        """Whether there is a record that was alive at the last sweep, or has been made since."""
        return bool(self.new or self.intact.references or self.damaged.references or self.statistics.references)


def _alive(references: Iterable[weakref.ref[Saved]]) -> list[Saved]:
    return list(dict.fromkeys(filter(None, map(weakref.ref.__call__, references))))
