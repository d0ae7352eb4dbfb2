"""The storages that were written through an alias such as `.data`, which an unhooked slot would not notice."""

from __future__ import annotations

from torch import Tensor

from gradsafe_plugins._torch.tensors import WeakStorage, has_memory, storage_key


class AliasWrites:
    """Such a write matters if a graph was waiting. An unhooked graph leaves no records, so one always may be."""

    def __init__(self) -> None:
        self.expects_unhooked = (
            False  # another thread may build such a graph, or one was built before the hooks came on
        )
        self.while_graph_waited: dict[int, WeakStorage] = {}
        self._undated: dict[int, WeakStorage] = {}

    def expect_unhooked(self, expected: bool) -> None:
        self.expects_unhooked = expected
        if not expected:
            self._undated = {}

    def note(self, target: Tensor, graph_waits: bool) -> None:
        key = storage_key(target)
        known = self._undated.get(key)
        if key in self.while_graph_waited or not (known or has_memory(target)):
            return
        storage = known or WeakStorage(target)
        if graph_waits:
            self.while_graph_waited[key] = storage
        if self.expects_unhooked:
            self._undated[key] = storage

    def keys(self) -> set[int]:
        return {*self.while_graph_waited, *self._undated}

    def sweep(self, graph_waits: bool) -> None:
        if self.while_graph_waited:
            self.while_graph_waited = _living(self.while_graph_waited) if graph_waits else {}
        if self._undated:
            self._undated = _living(self._undated)


def _living(storages: dict[int, WeakStorage]) -> dict[int, WeakStorage]:
    return {key: storage for key, storage in list(storages.items()) if not storage.is_gone()}
