"""Looks for the variables that hold a graph after its backward. By the time that fails, they hold a newer one."""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterator

from torch import Tensor, nn

from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_state
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, base_of, version_of
from gradsafe_plugins.ledger.origins import Origins
from gradsafe_plugins.session.names import members_of, program_variables
from gradsafe_plugins.variables import Named, reachable

_MAX_LOOKS = 3  # nearly every loop that carries a graph does so from its first iteration on
_MAX_OBJECTS = 50_000


class Carriers:
    """Tells the origins which variable holds which node, at the first few forwards that follow a backward."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._looks = 0
        self._is_expected = False

    def expect(self) -> None:
        self._is_expected = self._looks < _MAX_LOOKS

    def look_if_expected(self) -> None:
        if self._is_expected:
            self._is_expected = False
            self._looks += 1
            self.look()

    def look(self) -> None:
        found = [(name, value) for name, value in itertools.islice(_everything(), _MAX_OBJECTS) if _is_plain(value)]
        self._origins.note_variables((name, node) for name, tensor in found for node in _nodes_of(tensor))


def _is_plain(value: object) -> bool:
    return any(type(value) is kind for kind in PLAIN_TYPES)


def _nodes_of(tensor: Tensor) -> Iterator[object]:
    """Asking a view whose base was written would make a new node, and so change the order of the next backward."""
    base = base_of(tensor)
    with contextlib.suppress(RuntimeError):  # an inference tensor has no version
        node = (tensor if base is None or not version_of(tensor) else base).grad_fn
        if node is not None:
            yield node


def _everything() -> Iterator[Named]:
    """The state of modules first, however deep they lie: it outlasts an iteration, and a local variable may not."""
    variables = list(itertools.islice(program_variables(), _MAX_OBJECTS // 2))
    modules = [(name, value) for name, value in variables if issubclass(type(value), nn.Module)]
    seen = set()
    for root in sorted(modules, key=lambda item: item[0].startswith("self")):
        pending = [root]
        for path, module in pending:  # grows while it is read
            if id(module) not in seen:
                seen.add(id(module))
                state = [
                    (f"{path}.{key}", item) for key, item in own_state(module).items() if key not in TORCHS_ATTRIBUTES
                ]
                yield from reachable(state, members_of)
                pending += [
                    (_child(path, key), child) for key, child in list(children_of(module).items()) if child is not None
                ]
    yield from variables


def _child(path: str, key: str) -> str:
    return f"{path}[{key}]" if key.isdigit() else f"{path}.{key}"
