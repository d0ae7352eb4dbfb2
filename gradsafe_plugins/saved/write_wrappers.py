"""Installs the wrappers on every way to write that Python can see. Each announces its write just before it happens."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.compilers import call_before, in_dynamo, is_traced
from gradsafe_plugins._torch.entry_points import EntryPoint
from gradsafe_plugins._torch.sharding import is_engines
from gradsafe_plugins._torch.tensors import (
    DATA,
    geometry,
    set_data,
    storage_classes,
    storage_key,
    without_overrides,
)
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.saved.function_wrappers import ImportedNames, wrap_functions
from gradsafe_plugins.saved.method_wrappers import NOBODY, Listener, wrappers
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.saved.writes import Finish, Writes


class WriteWrappers:
    """The wrappers of methods, functions, `.data` and a storage's `resize_`."""

    def __init__(self, writes: Writes, saves: SavedTensors, loop: Loop) -> None:
        self._writes = writes
        self._saves = saves
        self._gradients = loop.gradients
        self._wiring = loop.wiring
        self._imported: ImportedNames | None = None

    def install(self, replacements: Replacements) -> None:
        shared, prepare = wrappers(), functools.partial(self._prepare, replacements)
        replacements.after_restoring(lambda: shared.serve(NOBODY))
        shared.serve(Listener(self._writes.thread, self._saves, self._gradients, self._writes, prepare))
        for owner, name, wrapper in shared.methods:
            replacements.replace(owner, name, wrapper)
        wrap_functions(replacements, shared.wrap)
        replacements.replace(self, "_imported", ImportedNames(replacements, shared.wrap))
        self.follow_imports()
        self._wrap_data(replacements)
        for owner in storage_classes():
            call_before(replacements, owner, "resize_", self._writes.before_resize, count=2)
            for name in {"data_ptr", "copy_", "fill_", "__setitem__"}.intersection(dir(owner)):
                call_before(replacements, owner, name, self._writes.before_pointer)

    def follow_imports(self) -> None:
        if self._imported is not None:
            self._imported.follow_imports()

    def _prepare(
        self, replacements: Replacements, entry: EntryPoint, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Finish | None:
        """Announce a write, and return what must be called after it."""
        if is_traced() or not replacements.live:
            return None
        if is_engines(sys._getframe(1).f_back):  # there is no caller where a device's thread runs it as a hook
            self._writes.announce_move(entry, args, kwargs)
            return None
        return self._writes.announce(entry, args, kwargs)

    def _wrap_data(self, replacements: Replacements) -> None:
        gradients, wiring = self._gradients, self._wiring
        by_parameter, get_data = gradients.by_parameter, DATA.__get__

        def assign(tensor: Tensor, value: Tensor) -> None:
            if not is_traced() and replacements.live and isinstance(value, Tensor):
                caller = sys._getframe().f_back
                with our_code(), without_overrides():
                    # Not at the tail of `tensor.data += ...`, nor where an engine gathers a weight.
                    is_same = storage_key(tensor) == storage_key(value) and geometry(tensor) == geometry(value)
                    if not is_same and not (value.numel() and is_engines(caller)):
                        self._writes.before_rebind(tensor, value)
            set_data(tensor, value)

        def read(tensor: Tensor) -> Any:
            if not in_dynamo() and replacements.live:
                gradients.aliases += id(tensor) in by_parameter
                if wiring.unmoved:
                    wiring.note_alias(tensor)
            return get_data(tensor)

        replacements.replace(Tensor, "data", _DataProperty(read, assign))


class _DataProperty(property):
    """`Tensor.data` with wrappers. Torch names `Tensor.data.__get__` to `__torch_function__` handlers."""

    def __init__(self, read: Callable[[Tensor], Any], assign: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(read, assign)
        self.__name__ = "data"
        self.__dict__.update(__get__=DATA.__get__, __set__=DATA.__set__)
