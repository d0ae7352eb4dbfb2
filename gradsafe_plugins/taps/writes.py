"""Taps on in-place writes: each announces the write just before it happens."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from torch import Tensor
from torch.overrides import has_torch_function

from gradsafe_plugins._torch.compilers import is_traced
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
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.suspects import Suspect, finish_all
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.announcer import Announcer, Pending
from gradsafe_plugins.taps.functions import ImportedNames, Operations, is_wanted, tap_functional_out, tap_functions
from gradsafe_plugins.taps.saves import SaveTap
from gradsafe_plugins.taps.tripwire import Tripwire
from gradsafe_plugins.taps.write_wrappers import NOBODY, Listener, Method, wrappers


class WriteTaps:
    """Every way to write that Python can see."""

    def __init__(self, ledger: Ledger, announcer: Announcer, save_tap: SaveTap, tripwire: Tripwire) -> None:
        self._saves = ledger.saves
        self._gradients = ledger.gradients
        self._aliases = ledger.aliases
        self._announcer = announcer
        self._save_tap = save_tap
        self._tripwire = tripwire
        self._imported: ImportedNames | None = None

    def install(self, replacements: Replacements, operations: Operations) -> None:
        """Tap every way to write; or these operations, and the ways to an alias that has its own version counter."""
        taps, prepare = wrappers(), functools.partial(self._prepare, replacements)
        replacements.after_restoring(lambda: taps.serve(NOBODY))
        taps.serve(Listener(self._announcer.thread, self._saves, self._gradients, self._tripwire.is_unheld, prepare))
        for owner, name, entry, tap in taps.methods:
            if is_wanted(entry, operations):
                replacements.replace(owner, name, tap)
        tap_functions(replacements, taps.wrap, operations)
        self._imported = ImportedNames(replacements, taps.wrap, operations)
        replacements.after_restoring(self._forget_imports)
        self.follow_imports()
        self._tap_data(replacements)
        for owner in storage_classes():
            self._tap_resize(replacements, owner)

    def install_functional_out(self, replacements: Replacements) -> None:
        tap_functional_out(replacements)

    def install_before_forward(self, replacements: Replacements) -> None:
        """Until the writes are tapped, whatever is reached through `.data` counts as written."""

        def note(tensor: Tensor) -> None:
            if not is_traced() and replacements.live:
                with our_code():
                    self._aliases.note(tensor, graph_waits=False)

        def assign(tensor: Tensor, value: Tensor) -> None:
            set_data(tensor, value)
            note(tensor)

        def read(tensor: Tensor) -> Any:
            note(tensor)
            return DATA.__get__(tensor)

        replacements.replace(Tensor, "data", _DataProperty(read, assign))

    def follow_imports(self) -> None:
        if self._imported is not None:
            self._imported.follow_imports()

    def _forget_imports(self) -> None:
        self._imported = None

    def _prepare(
        self,
        replacements: Replacements,
        original: Callable[..., Any],
        entry: EntryPoint,
        method: Method,
        is_quiet: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Callable[[], None] | None:
        """Announce a write. Return what must be called after it."""
        if is_traced() or not replacements.live:
            return None
        pending, undo = None, None
        if not is_quiet:
            caller = sys._getframe(1).f_back  # None where a device's thread calls the tap itself, as a hook
            announce = self._announcer.announce_move if is_engines(caller) else self._announcer.announce
            pending = announce(entry, args, kwargs)
        if method and has_torch_function(args):
            # A `__torch_function__` compares the function that it is given with torch's own.
            undo = Replacements()
            undo.replace(*method, original)
        if pending is not None and pending.watcher is not None:
            self._save_tap.watch(pending.watcher)
        return None if pending is None and undo is None else functools.partial(self._finish, pending, undo)

    def _finish(self, pending: Pending | None, undo: Replacements | None) -> None:
        if undo is not None:
            undo.restore()
        if pending is not None:
            self._announcer.finish(pending)

    def _tap_data(self, replacements: Replacements) -> None:
        def assign(tensor: Tensor, value: Tensor) -> None:
            opened: list[Suspect] = []
            if not is_traced() and replacements.live and isinstance(value, Tensor):
                caller = sys._getframe().f_back
                with our_code(), without_overrides():
                    # Not at the tail of `tensor.data += ...`, nor where an engine gathers a weight.
                    is_same = storage_key(tensor) == storage_key(value) and geometry(tensor) == geometry(value)
                    if not is_same and not (value.numel() and is_engines(caller)):
                        opened = self._announcer.before_rebind(tensor, value)
            try:
                set_data(tensor, value)
            finally:
                if opened:
                    finish_all(opened)

        def read(tensor: Tensor) -> Any:
            if not is_traced() and replacements.live:
                self._announcer.before_alias(tensor)
            return DATA.__get__(tensor)

        replacements.replace(Tensor, "data", _DataProperty(read, assign))

    def _tap_resize(self, replacements: Replacements, owner: Any) -> None:
        original = owner.resize_

        def resize_(storage: Any, size: int) -> Any:
            if not is_traced() and replacements.live:
                self._announcer.before_resize(storage, size)
            return original(storage, size)

        replacements.replace(owner, "resize_", resize_)


class _DataProperty(property):
    """`Tensor.data` with taps. Torch names `Tensor.data.__get__` to `__torch_function__` handlers."""

    def __init__(self, read: Callable[[Tensor], Any], assign: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(read, assign)
        self.__name__ = "data"
        self.__dict__.update(__get__=DATA.__get__, __set__=DATA.__set__)
