"""The storages that were written through an alias such as `.data`, which an unhooked slot would not notice."""

from __future__ import annotations

from torch import Tensor

from gradsafe_plugins._torch.tensors import WeakStorage, has_memory, storage_key


class AliasWrites:
    """Such a write matters if a graph was waiting. Of another thread's graph we have no records, so one always may."""

    def __init__(self) -> None:
        self.expects_threads = False  # one without our hooks may be building a graph
        self.while_graph_waited: dict[int, WeakStorage] = {}
        self._beside_threads: dict[int, WeakStorage] = {}

    def expect_threads(self, expected: bool) -> None:
        self.expects_threads = expected
        if not expected:
            self._beside_threads = {}

    def note(self, target: Tensor, graph_waits: bool) -> None:
        key = storage_key(target)
        known = self._beside_threads.get(key)
        if key in self.while_graph_waited or not (known or has_memory(target)):
            return
        storage = known or WeakStorage(target)
        if graph_waits:
            self.while_graph_waited[key] = storage
        if self.expects_threads:
            self._beside_threads[key] = storage

    def keys(self) -> set[int]:
        return {*self.while_graph_waited, *self._beside_threads}

    def sweep(self, graph_waits: bool) -> None:
        if self.while_graph_waited:
            self.while_graph_waited = _living(self.while_graph_waited) if graph_waits else {}
        if self._beside_threads:
            self._beside_threads = _living(self._beside_threads)


def _living(storages: dict[int, WeakStorage]) -> dict[int, WeakStorage]:
    return {key: storage for key, storage in list(storages.items()) if not storage.is_gone()}
