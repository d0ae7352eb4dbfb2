"""This module wraps collectives, Triton launches and TorchScript calls, whose writes call no method of a tensor.

Collectives and Triton launches tell `writes.py` their targets, and are then repaired like any other write. A scripted
call has no known targets, so every saved tensor that it could overwrite is copied, and kept if its version moves.
"""

from __future__ import annotations

import functools
import re
import sys
import weakref
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.collectives import Collective
from gradsafe_plugins._torch.compilers import is_compiling, is_traced, script_classes
from gradsafe_plugins._torch.entry_points import COLLECTIVE, TRITON, kernel_launch
from gradsafe_plugins._torch.sharding import is_sharding_code
from gradsafe_plugins._torch.tensors import storage_key, version_of
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.triton_stores import stores_of

_KERNEL_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
_IN_PLACE_IN_GRAPH = re.compile(r"\w::\w*[^\W_]_\(")


class KernelWrappers:
    """This class wraps collectives, Triton launches and TorchScript calls for one checker."""

    def __init__(self, calls: Calls, writes: Writes) -> None:
        self._calls = calls
        self._writes = writes
        self._script_writes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self, replacements: Replacements) -> Callable[[], None]:
        """Install the wrappers. Return what to call once the program has imported more modules, such as Triton."""
        self._calls.loop.collectives.listen(replacements, self._before_collective)
        for owner in script_classes():
            replacements.wrap(owner, "__call__", self._run_script, unless=is_traced)
        return functools.partial(self._wrap_triton, replacements, dict(_KERNEL_CLASSES))

    def _wrap_triton(self, replacements: Replacements, awaited: dict[str, str]) -> None:
        for module in awaited.keys() & sys.modules.keys():
            kind = getattr(sys.modules[module], awaited[module], None)
            if hasattr(kind, "run"):
                replacements.wrap(kind, "run", self._run_triton, unless=is_traced)
                del awaited[module]

    def _before_collective(self, collective: Collective) -> None:
        targets = collective.written()
        if targets and not is_sharding_code(collective.caller()):
            unfinished = self._calls.callbacks.thread.unfinished
            if unfinished is not None:  # a Function may save a target before its values have arrived
                unfinished += map(storage_key, targets)
            with our_code():
                for target in targets if self._writes.graph_waits() else ():
                    self._writes.protect(target, kernel_launch(COLLECTIVE))

    def _run_triton(self, run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("warmup") and self._writes.graph_waits():
            with our_code():
                for target in _stored_to(kernel, {**dict(zip(kernel.arg_names, args)), **kwargs}):
                    self._writes.protect(target, kernel_launch(TRITON))
        return run(kernel, *args, **kwargs)

    def _writes_in_place(self, script: Any) -> bool:
        if script not in self._script_writes:
            self._script_writes[script] = bool(_IN_PLACE_IN_GRAPH.search(str(script.inlined_graph)))
        return self._script_writes[script]

    def _run_script(self, run: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not self._writes_in_place(script):
            return run(script, *args, **kwargs)
        saves, pack_hook = self._calls.saves, self._calls.pack_hook
        copied: list[Saved] = []
        write = Write("TorchScript", self._calls.callbacks.place(MAX_STACK), certain=False)

        def copy(saved: Saved) -> None:
            if saved.damage is None and not saved.tensor.is_meta:  # under other hooks, a record may hold no memory
                saves.index_new()
                copied.extend(saves.protect([saved], write, storage_key(saved.tensor)))

        with our_code():
            arguments = (*args, *kwargs.values())
            items = (item for given in arguments for item in (given if isinstance(given, (list, tuple)) else (given,)))
            tensors = [item for item in items if isinstance(item, Tensor)]
            versions = [(item, version_of(item)) for item in tensors if not item.is_inference()]
            for key in set(map(storage_key, tensors)):
                for saved in saves.records_in(key):
                    copy(saved)
        try:
            pack_hook.watch(copy)
            return run(script, *args, **kwargs)
        finally:
            pack_hook.unwatch(copy)
            for tensor, version in versions:
                if version_of(tensor) != version:
                    self._writes.after_unwrapped(tensor, write)
            for saved in copied:
                if not saved.has_moved:
                    saved.set_damage(None)
                    saves.intact.add(storage_key(saved.tensor), saved)


def _stored_to(kernel: Any, given: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a Triton kernel stores to, given its arguments by name."""
    stored = [name for name, flags in stores_of(kernel.fn) if not any(_rules_out(given, *flag) for flag in flags)]
    return [given[name] for name in dict.fromkeys(stored) if isinstance(given.get(name), Tensor)]


def _rules_out(given: dict[str, Any], flag: str, needed: bool) -> bool:
    """Return whether a flag argument switches a store off. The unused output is then often some unrelated tensor."""
    value = given.get(flag, needed)
    return (value is None or isinstance(value, int)) and bool(value) != needed
