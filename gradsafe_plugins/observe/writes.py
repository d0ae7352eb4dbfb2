"""Taps on in-place writes: each tells the observers just before the write happens."""

from __future__ import annotations

import functools
import re
import threading
import weakref
from typing import Any, Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.observe import entry_points
from gradsafe_plugins.observe.checkpoints import Checkpoints
from gradsafe_plugins.observe.compilers import is_compiling, is_traced, script_as
from gradsafe_plugins.observe.entry_points import EntryPoint
from gradsafe_plugins.observe.events import Write
from gradsafe_plugins.observe.gradients import CLEARING_OPERATIONS, Gradients
from gradsafe_plugins.observe.graph import own_outputs
from gradsafe_plugins.observe.patches import Patches
from gradsafe_plugins.observe.saves import NUMPY, Saved, SavedTensors
from gradsafe_plugins.observe.sites import here
from gradsafe_plugins.observe.tensors import geometry, set_data, storage_key, storage_of

SCRIPT = "TorchScript"
_IN_PLACE_IN_GRAPH = re.compile(r"\w::\w*[^\W_]_\(")


class _Thread(threading.local):
    step_write: Write | None = None  # inside an optimizer's step, every write is that step's


class WriteTaps:
    def __init__(
        self, saves: SavedTensors, checkpoints: Checkpoints, gradients: Gradients, on_blind: Callable[[str], None]
    ) -> None:
        self.thread = _Thread()
        self.quiet = False  # a step is running and no graph is waiting, so its writes concern nobody
        self.installed = False
        self._saves = saves
        self._checkpoints = checkpoints
        self._gradients = gradients
        self._on_blind = on_blind
        self._patches = Patches()
        self._script_writes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self, operations: Collection[str] | None = None) -> None:
        """Tap every way to write, or only the named operations."""
        self.remove()
        self._patches = Patches()
        self.installed = True
        for entry in [*entry_points.standard(), *entry_points.user_code.entry_points()]:
            if operations is None or entry.operation in operations:
                self._tap(entry)
        if operations is None or "data" in operations:
            self._tap_data()
        if operations is None or SCRIPT in operations:
            self._tap_script(torch._C.ScriptFunction)
            self._tap_script(torch._C.ScriptMethod)
        self._tap_storage_resize()

    def remove(self) -> None:
        self._patches.restore()
        self.installed = False

    def _tap(self, entry: EntryPoint) -> None:
        owner, name, patches = entry.owner, entry.name, self._patches
        original = owner[name] if isinstance(owner, dict) else getattr(owner, name)
        always = entry.operation in CLEARING_OPERATIONS
        announce = self._announce

        def tap(*args: Any, **kwargs: Any) -> Any:
            if is_traced() or not patches.live:
                return original(*args, **kwargs)
            watcher = None if self.quiet and not always else announce(entry, args, kwargs)
            unwrapped = None
            try:
                if watcher is not None:
                    self._saves.watchers.append(watcher)
                if has_torch_function(args):
                    # A `__torch_function__` compares the function that it is given with torch's own.
                    unwrapped = Patches()
                    unwrapped.replace(owner, name, original)
                return original(*args, **kwargs)  # one line for all cases: jit.trace compares source lines
            finally:
                if unwrapped is not None:
                    unwrapped.restore()
                if watcher is not None and watcher in self._saves.watchers:
                    self._saves.watchers.remove(watcher)

        functools.update_wrapper(tap, original)
        if not isinstance(owner, (type, dict)):
            tap.__module__, tap.__qualname__ = owner.__name__, name  # where pickle finds it
        script_as(tap, original)
        patches.replace(owner, name, tap)

    def _announce(
        self, entry: EntryPoint, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[[Saved], None] | None:
        """Return a watcher if the operation may itself save what it is about to overwrite."""
        try:
            saves = self._saves
            versions = {}
            for target in entry.targets(args, kwargs):
                if not isinstance(target, Tensor):
                    continue
                key = storage_key(target)
                if key in saves.by_storage or key in saves.statistics or self._checkpoints.regions:
                    self._before_write(target, key, entry)
                if self._gradients.tracking and not target.requires_grad:
                    self._gradients.on_write(target, key, entry.operation, args)
                if (len(args) > 1 or kwargs) and torch.is_grad_enabled() and not target.is_inference():
                    versions[key] = target._version
            return functools.partial(self._saved_by_writer, entry, versions) if versions else None
        except Exception as error:
            raise_as_ours(error)

    def _before_write(self, target: Tensor, key: int, entry: EntryPoint) -> None:
        describe = functools.partial(self._describe, entry.operation, entry.certain)
        if entry.statistics:
            self._saves.before_write(key, describe, statistics=True)
            return
        protected = self._saves.before_write(key, describe)
        if entry.operation == NUMPY:
            for saved in protected:
                self._saves.on_exposed(saved)
        elif self._checkpoints.regions:
            self._checkpoints.before_write(key, describe, _suspect(target, protected))

    def _describe(self, operation: str, certain: bool = True) -> Write:
        if operation == NUMPY:
            return Write(NUMPY, None, certain=False)
        return self.thread.step_write or Write(operation, self._checkpoints.place_in_forward(), certain=certain)

    def _saved_by_writer(self, entry: EntryPoint, versions: dict[int, int], saved: Saved) -> None:
        if saved.key not in versions:
            return
        if entry.statistics:
            self._saves.mark_statistics(saved)
        elif saved.version == versions[saved.key]:  # an input, as in `x *= x`; the result is saved after the bump
            self._saves.protect([saved], self._describe(entry.operation))

    def _tap_data(self) -> None:
        patches = self._patches
        descriptor = vars(Tensor.__base__)["data"]

        def assign(tensor: Tensor, value: Tensor) -> None:
            if not is_traced() and patches.live and isinstance(value, Tensor):
                try:
                    self._before_rebind(tensor, value)
                except Exception as error:
                    raise_as_ours(error)
            set_data(tensor, value)

        patches.replace(Tensor, "data", _DataProperty(descriptor, assign))

    def _before_rebind(self, tensor: Tensor, value: Tensor) -> None:
        """`tensor.data = value` reaches backward only where autograd kept this very tensor as an input."""
        key = storage_key(tensor)
        if key == storage_key(value) and geometry(tensor) == geometry(value):
            return  # the tail of `tensor.data += ...`
        if self._gradients.tracking and not tensor.requires_grad:
            self._gradients.on_write(tensor, key, "data", (tensor, value))
        if self._checkpoints.regions and value.numel():
            suspect = _suspect(tensor, self._saves.records_of(tensor))
            self._checkpoints.before_write(key, lambda: self._describe("data"), suspect)
        records = [saved for saved in self._saves.records_of(tensor) if saved.identity == tensor._cdata]
        if not records:
            return
        outputs = own_outputs(tensor, self._saves)
        records = [saved for saved in records if saved not in outputs and not saved.ignored_by_backward]
        if not value.numel():  # released for now and gathered again before backward, as ZeRO-3 does
            self._on_blind(_SHARDED)
            for saved in records:
                saved.tensor = tensor
            self._saves.forget_storage(key)
            return
        for saved in self._saves.protect(records, self._describe("data")):
            if saved.damage is not None:
                saved.damage.rebound = tensor

    def _tap_storage_resize(self) -> None:
        patches = self._patches
        typed = (torch.FloatStorage, torch.HalfStorage, torch.cuda.FloatStorage, torch.cuda.HalfStorage)
        untyped = type(storage_of(torch.empty(0)))

        def tap(owner: Any) -> None:
            original = owner.resize_

            def resize_(storage: Any, size: int) -> Any:
                if not is_traced() and patches.live and size == 0 and self._saves.forget_storage(storage._cdata):
                    self._on_blind(_SHARDED)
                return original(storage, size)

            patches.replace(owner, "resize_", resize_)

        for owner in typed if untyped in typed else [untyped]:
            if hasattr(owner, "resize_"):
                tap(owner)

    def _tap_script(self, owner: Any) -> None:
        original, patches = owner.__call__, self._patches

        def call(script: Any, *args: Any, **kwargs: Any) -> Any:
            if is_traced() or not patches.live or is_compiling() or not self._writes_in_place(script):
                return original(script, *args, **kwargs)
            return self._run_script(lambda: original(script, *args, **kwargs), [*args, *kwargs.values()])

        patches.replace(owner, "__call__", call)

    def _writes_in_place(self, script: Any) -> bool:
        if script not in self._script_writes:
            self._script_writes[script] = bool(_IN_PLACE_IN_GRAPH.search(str(script.inlined_graph)))
        return self._script_writes[script]

    def _run_script(self, run: Callable[[], Any], arguments: list[Any]) -> Any:
        """No tap sees inside the interpreter, so whatever the call saves or is given is copied until it returns."""
        saves, thread_id = self._saves, threading.get_ident()
        write = Write(SCRIPT, here(), certain=False)
        copied: list[Saved] = []

        def watch(saved: Saved) -> None:
            if saved.damage is None and threading.get_ident() == thread_id:
                copied.extend(saves.protect([saved], write))

        for argument in arguments:
            for item in argument if isinstance(argument, (list, tuple)) else (argument,):
                for saved in saves.records_of(item) if isinstance(item, Tensor) else ():
                    watch(saved)
        saves.watchers.append(watch)
        try:
            return run()
        finally:
            saves.watchers.remove(watch)
            for saved in copied:
                if saved.tensor._version == saved.version:
                    saves.undo_copy(saved)


def _suspect(target: Tensor, records: list[Saved]) -> Tensor | None:
    """A weight, or a saved tensor: repairing that removes PyTorch's error, so a recomputation must be right too."""
    leaves = [saved.original for saved in records if isinstance(saved.original, Tensor)]
    owner = leaves[0] if leaves else target
    owner = owner if owner._base is None else owner._base
    return owner if records or isinstance(owner, torch.nn.Parameter) else None


_SHARDED = (
    "sharded weights (FSDP, ZeRO) are freed after forward and gathered again, "
    "so a step between their forward and backward is stopped or missed, not repaired"
)


class _DataProperty(property):
    """`Tensor.data` with a tapped setter. Torch names `Tensor.data.__get__` to `__torch_function__` handlers."""

    def __init__(self, descriptor: Any, assign: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(descriptor.__get__, assign)
        self.__name__ = "data"
        self.__dict__.update(__get__=descriptor.__get__, __set__=descriptor.__set__)
