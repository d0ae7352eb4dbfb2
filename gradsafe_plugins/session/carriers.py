"""Looks for the variables that hold a graph after its backward. By the time that fails, they hold a newer one."""

from __future__ import annotations

import contextlib
import itertools
from typing import Iterable, Iterator

from torch import Tensor, nn

from gradsafe_plugins._python.heap import Named, hides_its_variables, is_exactly, reachable
from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, children_of, own_state
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, base_of, version_of
from gradsafe_plugins.loop.origins import Origins
from gradsafe_plugins.session.names import frame_variables, members_of
from gradsafe_plugins.source.places import user_frames

_MAX_LOOKS = 3  # nearly every loop that carries a graph does so from its first iteration on
_MAX_OBJECTS = 40_000  # among the variables, and again in the modules
_MAX_FOR_A_MODULE = 2048  # one may lead to its trainer, and so to everything
_DEPTH = 4  # reaches `self.cache.layers[0].keys`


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
        if any(map(hides_its_variables, user_frames())):
            return  # the carrier may be among them, and a bystander that holds the same tensor would be named
        variables = list(itertools.islice(_below(frame_variables(), set()), _MAX_OBJECTS))
        # The state of modules first: it outlasts an iteration, and a local variable may not.
        everything = itertools.chain(itertools.islice(_state_of_modules(variables), _MAX_OBJECTS), variables)
        found = [(name, value) for name, value in everything if is_exactly(value, *PLAIN_TYPES)]
        self._origins.note_variables((name, node) for name, tensor in found for node in _nodes_of(tensor))


def _nodes_of(tensor: Tensor) -> Iterator[object]:
    """Asking a view whose base was written would make a new node, and so change the order of the next backward."""
    base = base_of(tensor)
    with contextlib.suppress(RuntimeError):  # an inference tensor has no version
        node = (tensor if base is None or not version_of(tensor) else base).grad_fn
        if node is not None:
            yield node


def _state_of_modules(variables: list[Named]) -> Iterator[Named]:
    """Of those among the variables, and of all inside them, however deep."""
    seen: set[int] = set()
    entered: set[int] = set()
    for root in sorted(_modules_among(variables), key=lambda item: item[0].startswith("self")):
        pending = [root]
        for path, module in pending:  # grows while it is read
            if id(module) not in seen:
                seen.add(id(module))
                state = [
                    (f"{path}.{key}", item) for key, item in own_state(module).items() if key not in TORCHS_ATTRIBUTES
                ]
                held = list(itertools.islice(_below(state, entered), _MAX_FOR_A_MODULE))
                yield from held
                pending += [
                    (_child(path, key), child) for key, child in list(children_of(module).items()) if child is not None
                ]
                pending += _modules_among(held)


def _modules_among(variables: list[Named]) -> list[Named]:
    return [(name, value) for name, value in variables if issubclass(type(value), nn.Module)]


def _below(variables: Iterable[Named], entered: set[int]) -> Iterator[Named]:
    """They and what they lead to. Each object is entered once, and a module not at all."""

    def members(name: str, value: object) -> Iterable[Named]:
        if id(value) in entered or issubclass(type(value), nn.Module):
            return ()
        entered.add(id(value))
        return members_of(name, value)

    return reachable(variables, members, _DEPTH)


def _child(path: str, key: str) -> str:
    return f"{path}[{key}]" if key.isdigit() else f"{path}.{key}"
