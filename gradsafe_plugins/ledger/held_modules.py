"""The Python side of the modules that a recomputation holds, which no rewind can put back."""

from __future__ import annotations

import inspect
import itertools
import weakref
from types import FunctionType, SimpleNamespace
from typing import Any, Collection, Dict, Iterable, NamedTuple

from torch import Tensor, nn

from gradsafe_plugins._torch.modules import TORCHS_ATTRIBUTES, modules_in, own_parameters, own_state
from gradsafe_plugins._torch.sharding import swaps_parameters
from gradsafe_plugins._torch.tensors import identity_of, storage_key
from gradsafe_plugins.ledger.places import Place, module_of
from gradsafe_plugins.ledger.reach import is_projects

_MAX_MODULES = 128  # whose mode one reader notes, since each of a model's checkpoints may hold all of it
_LONGEST_CONTAINER = 16
_DEPTH = 3
_PLAIN = frozenset({bool, int, float, str})


class _Attributes(NamedTuple):
    """Those of one module, at one time."""

    filled: list[object]  # the paths that lead to a value other than None
    plain: list[object]
    tensors: list[Tensor]


Snapshot = Dict[int, _Attributes]


class HeldModules:
    """Remembers the mode of each at the forward: its flags, and which parameters it has."""

    def __init__(self) -> None:
        self._roots: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._modes: dict[int, tuple[weakref.ref[nn.Module], list[object]]] = {}

    def add(self, modules: Iterable[nn.Module]) -> None:
        new = {id(module): module for module in modules if id(module) not in self._roots}
        self._roots.update(new)
        for module in itertools.islice(_families(new.values()), _MAX_MODULES - len(self._modes)):
            self._modes.setdefault(id(module), (weakref.ref(module), _mode_of(module)))

    def have_changed_mode(self) -> bool:
        now = ((reference(), mode) for reference, mode in self._modes.values())
        return any(module is not None and _mode_of(module) != mode for module, mode in now)

    def wrote_by_a_method(self, places: list[Place]) -> bool:
        """Outside their forward, as when an adapter is merged. Such a method changes more than tensors."""
        family = {id(module): type(module) for module in _families(self._roots.values())}
        members = (value for kind in set(family.values()) for base in kind.__mro__ for value in vars(base).values())
        codes = {getattr(inspect.unwrap(item), "__code__", None) for item in members if type(item) is FunctionType}
        return any(place[0] and place[0][0][0] in codes and id(module_of(place)) not in family for place in places)

    def snapshot(self) -> Snapshot:
        return {id(module): _attributes_of(module) for module in _families(self._roots.values())}

    def have_filled_a_cache(self, before: Snapshot, written: Collection[int]) -> bool:
        """Whether one has filled an empty place, or renewed a tensor along with a key. A tensor alone is a note."""
        for key, now in self.snapshot().items():
            then = before.get(key, now)
            old = set(map(identity_of, then.tensors))
            renewed = any(identity_of(item) not in old or storage_key(item) in written for item in now.tensors)
            if now.filled != then.filled or (renewed and now.plain != then.plain):
                return True
        return False


def _families(modules: Iterable[nn.Module]) -> Iterable[nn.Module]:
    return (member for module in modules for member in modules_in(module))


def _mode_of(module: nn.Module) -> list[object]:
    """Numbers are left out: most that change are counters."""
    parameters = () if swaps_parameters(module) else own_parameters(module)
    mode: list[object] = [id(parameter) for parameter in parameters if type(parameter) is nn.Parameter]
    for value in list(vars(module).values()):
        if type(value) is bool or type(value) is str:
            mode.append(value)
        elif type(value) is list:
            mode += [item for item in value[:_LONGEST_CONTAINER] if type(item) is str]
    return mode


def _attributes_of(module: nn.Module) -> _Attributes:
    found = _Attributes([], [], [])
    for name, value in own_state(module).items():
        if name not in TORCHS_ATTRIBUTES:
            _collect(value, found, (name,))
    return found


def _collect(value: Any, found: _Attributes, path: tuple[int | str, ...]) -> None:
    kind = type(value)
    if value is not None and all(step == 0 or type(step) is str for step in path):  # a list may grow, as a log does
        found.filled.append(path)
    if issubclass(kind, Tensor):
        found.tensors.append(value)
    elif type(kind) is type and kind in _PLAIN:
        found.plain.append(value)
    elif len(path) <= _DEPTH:
        for step, item in itertools.islice(_items(value), _LONGEST_CONTAINER):
            _collect(item, found, (*path, step))


def _items(value: Any) -> Iterable[tuple[int | str, Any]]:
    kind = type(value)
    if kind is tuple or kind is list:
        return enumerate(value)
    if issubclass(kind, dict):
        return ((f"{position}", item) for position, item in enumerate(list(dict.items(value))))
    is_helper = kind is SimpleNamespace or ("__dict__" in vars(kind) and is_projects(kind.__module__))
    return vars(value).items() if is_helper and not issubclass(kind, nn.Module) else ()
