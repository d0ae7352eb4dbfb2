"""Notices, in the window, two changes between a callback's forward and its backward that no wrapped write shows."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Callable, Iterable

from torch import Tensor, nn

from gradsafe_plugins._torch.modules import modules_in, own_parameters
from gradsafe_plugins._torch.sharding import swaps_parameters
from gradsafe_plugins._torch.tensors import storage_key, version_of, without_overrides
from gradsafe_plugins.source.reach import held_closely

_MOVED = "may read a tensor that was modified by code that gradsafe cannot intercept"
_OTHER_MODE = "recomputes with a module that has changed its mode or its parameters since the forward"
_MAX_MODULES = 128  # for one callback, since each of a model's checkpoints may hold all of it
_LONGEST_LIST = 16


class HeldState:
    """The versions of the tensors that one callback holds, and the flags of the modules that it recomputes with."""

    def __init__(self, recomputes: bool) -> None:
        self._recomputes = recomputes
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by storage
        self._dirty: set[int] = set()  # storages whose version autograd itself moves after the forward
        self._modes: dict[int, tuple[weakref.ref[nn.Module], list[object]]] = {}

    def add(self, objects: Iterable[Any]) -> None:
        with without_overrides():
            tensors, modules = held_closely(objects)
            for tensor in tensors:
                # `swap_tensors` refuses a weight that has a weak reference.
                if not isinstance(tensor, nn.Parameter) and not tensor.is_inference():
                    self._versions[storage_key(tensor)] = weakref.ref(tensor), version_of(tensor)
        members = (member for module in modules for member in modules_in(module)) if self._recomputes else ()
        for module in itertools.islice(members, _MAX_MODULES - len(self._modes)):
            self._modes.setdefault(id(module), (weakref.ref(module), _mode_of(module)))

    def note_dirty(self, tensors: Iterable[Tensor]) -> None:
        self._dirty.update(map(storage_key, tensors))

    def change(self, is_logged: Callable[[int], object]) -> str:
        """Return what has changed, or an empty string. `is_logged` tells whether a wrapped write reached a storage."""
        with without_overrides():
            for key, (reference, version) in self._versions.items():
                tensor = reference()
                if tensor is not None and version_of(tensor) != version and not (key in self._dirty or is_logged(key)):
                    return _MOVED
        now = ((reference(), mode) for reference, mode in self._modes.values())
        return _OTHER_MODE if any(module is not None and _mode_of(module) != mode for module, mode in now) else ""


def _mode_of(module: nn.Module) -> list[object]:
    """Numbers are left out, since most that change are counters."""
    parameters = () if swaps_parameters(module) else own_parameters(module)
    mode: list[object] = [id(parameter) for parameter in parameters if type(parameter) is nn.Parameter]
    for value in list(vars(module).values()):
        if type(value) is bool or type(value) is str:
            mode.append(value)
        elif type(value) is list:
            mode += [item for item in value[:_LONGEST_LIST] if type(item) is str]
    return mode
