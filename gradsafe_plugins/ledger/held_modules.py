"""The Python side of the modules that a recomputation holds, which no rewind can put back."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Collection, Dict, Iterable, NamedTuple

from torch import Tensor, nn

from gradsafe_plugins._torch.modules import own_parameters, own_state
from gradsafe_plugins._torch.tensors import identity_of, storage_key

MAX_MODULES = 128  # for one reader, since each of a model's checkpoints may hold all of it
_LONGEST_CONTAINER = 16
_DEPTH = 3
_PLAIN = frozenset({bool, int, float, str, type(None)})
_TORCHS_OWN = frozenset(vars(nn.Module()))


class _Attributes(NamedTuple):
    """Those of one module, at one time."""

    plain: list[object]  # all but the tensors
    tensors: list[Tensor]


Snapshot = Dict[int, _Attributes]


class HeldModules:
    """Remembers the mode of each at the forward: its flags, and which parameters it has."""

    def __init__(self) -> None:
        self._modes: dict[int, tuple[weakref.ref[nn.Module], list[object]]] = {}

    def add(self, modules: Iterable[nn.Module]) -> None:
        family = (member for module in modules if id(module) not in self._modes for member in nn.Module.modules(module))
        for module in itertools.islice(family, MAX_MODULES - len(self._modes)):
            self._modes.setdefault(id(module), (weakref.ref(module), _mode_of(module)))

    def have_changed_mode(self) -> bool:
        return any(_mode_of(module) != self._modes[id(module)][1] for module in self._alive())

    def snapshot(self) -> Snapshot:
        return {id(module): _attributes_of(module) for module in self._alive()}

    def have_filled_a_cache(self, before: Snapshot, written: Collection[int]) -> bool:
        """Whether one has stored a tensor along with a key or a flag. A tensor alone is taken for a note."""
        for key, now in self.snapshot().items():
            if key in before and now.plain != before[key].plain:
                old = set(map(identity_of, before[key].tensors))
                if any(identity_of(item) not in old or storage_key(item) in written for item in now.tensors):
                    return True
        return False

    def _alive(self) -> list[nn.Module]:
        modules = (reference() for reference, _ in self._modes.values())
        return [module for module in modules if module is not None]


def _mode_of(module: nn.Module) -> list[object]:
    """Numbers are left out: most that change are counters."""
    mode: list[object] = [id(parameter) for parameter in own_parameters(module) if type(parameter) is nn.Parameter]
    for value in list(vars(module).values()):
        if type(value) is bool or type(value) is str:
            mode.append(value)
        elif type(value) is list:
            mode += [item for item in value[:_LONGEST_CONTAINER] if type(item) is str]
    return mode


def _attributes_of(module: nn.Module) -> _Attributes:
    found = _Attributes([], [])
    for name, value in own_state(module).items():
        if name not in _TORCHS_OWN:
            _collect(value, found, _DEPTH)
    return found


def _collect(value: Any, found: _Attributes, depth: int) -> None:
    kind = type(value)
    if issubclass(kind, Tensor):
        found.tensors.append(value)
    elif type(kind) is type and kind in _PLAIN:
        found.plain.append(value)
    elif depth and (kind is tuple or kind is dict) and len(value) <= _LONGEST_CONTAINER:
        for item in value.items() if kind is dict else value:
            _collect(item, found, depth - 1)
