"""TorchScript's interpreter passes no wrapper, so what a scripted call could overwrite is copied until it returns."""

from __future__ import annotations

import re
import weakref
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.compilers import is_compiling, is_traced, script_classes
from gradsafe_plugins._torch.tensors import storage_key, version_of
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.writes import Writes

SCRIPT = "TorchScript"
_IN_PLACE_IN_GRAPH = re.compile(r"\w::\w*[^\W_]_\(")


class ScriptWrappers:
    """Wrappers on the calls of scripted functions and methods that hold an in-place operation."""

    def __init__(self, layers: Layers, writes: Writes) -> None:
        self._layers = layers
        self._after_unwrapped = writes.after_unwrapped
        self._writes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self, replacements: Replacements) -> None:
        def wrap(owner: Any) -> None:
            original = owner.__call__

            def call(script: Any, *args: Any, **kwargs: Any) -> Any:
                if is_traced() or not replacements.live or is_compiling() or not self._writes_in_place(script):
                    return original(script, *args, **kwargs)
                return self._run(lambda: original(script, *args, **kwargs), [*args, *kwargs.values()])

            replacements.replace(owner, "__call__", call)

        for owner in script_classes():
            wrap(owner)

    def _writes_in_place(self, script: Any) -> bool:
        if script not in self._writes:
            self._writes[script] = bool(_IN_PLACE_IN_GRAPH.search(str(script.inlined_graph)))
        return self._writes[script]

    def _run(self, run: Callable[[], Any], arguments: list[Any]) -> Any:
        saves, pack_hook = self._layers.saves, self._layers.pack_hook
        copied: list[Saved] = []
        write = Write(SCRIPT, self._layers.calls.callbacks.place(MAX_STACK), certain=False)

        def copy(saved: Saved) -> None:
            if saved.damage is None and not saved.tensor.is_meta:  # under other hooks, a record may hold no memory
                saves.index_new()
                copied.extend(saves.protect([saved], write, storage_key(saved.tensor)))

        with our_code():
            items = (item for given in arguments for item in (given if isinstance(given, (list, tuple)) else (given,)))
            tensors = [item for item in items if isinstance(item, Tensor)]
            versions = [(item, version_of(item)) for item in tensors if not item.is_inference()]
            for key in set(map(storage_key, tensors)):
                for saved in saves.records_in(key):
                    copy(saved)
        try:
            pack_hook.watch(copy)
            return run()
        finally:
            pack_hook.unwatch(copy)
            for tensor, version in versions:
                if version_of(tensor) != version:
                    self._after_unwrapped(tensor, write)
            for saved in copied:
                if not saved.has_moved:
                    saves.undo_copy(saved)
