"""This module puts the parts of the package together for one checked run. session/ switches them on through it."""

from __future__ import annotations

from typing import Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.self_test import Capabilities
from gradsafe_plugins._torch.tensors import resizable_flags
from gradsafe_plugins.loop.events import Read
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.saved.callback_wrappers import CallbackWrappers
from gradsafe_plugins.saved.callbacks import Callbacks
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.copies import Copies
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.kernel_wrappers import KernelWrappers
from gradsafe_plugins.saved.originals import Originals
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import Recomputations
from gradsafe_plugins.saved.recomputed_values import RecomputedValues
from gradsafe_plugins.saved.regions import RegionWrappers
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.saved.write_wrappers import wrap_writes
from gradsafe_plugins.saved.writes import Writes


class Tracker:
    """A tracker holds the parts. Only its `install_` methods change torch, until their `Replacements` are restored."""

    def __init__(
        self,
        loop: Loop,
        max_copy_mb: Callable[[], float],
        may_repair: Callable[[], bool],
        can: Capabilities,
        on_forward: Callable[[], bool],
        on_blind: Callable[[str], None],
        on_unrepairable: Callable[[list[Read]], None],
    ) -> None:
        self.saves = saves = SavedTensors(loop, Copies(max_copy_mb, on_blind), may_repair)
        self.numpy_writes = saves.numpy_writes
        self.callbacks = callbacks = Callbacks(saves)
        self.recomputations = Recomputations(callbacks)
        self.pack_hook = PackHook(callbacks, self.recomputations, on_forward)
        values = RecomputedValues(callbacks)
        self.calls = Calls(loop, saves, callbacks, self.recomputations, values, self.pack_hook, can.checkpoints)
        self.callback_wrappers = CallbackWrappers(self.calls)
        self.originals = Originals(self.calls)
        self.writes = Writes(self.calls)
        self.regions = RegionWrappers(self.writes, can.region_repairs, on_unrepairable)
        self._kernel_wrappers = KernelWrappers(self.calls, self.writes)
        self._after_imports: list[Callable[[], None]] = []
        self._knows_regions = can.regions

    def install_hook_stack(self, replacements: Replacements) -> None:
        HOOK_STACK.serve(replacements, self.calls)
        if self._knows_regions:
            self.regions.install(replacements)

    def install_hooks(self, replacements: Replacements) -> None:
        self.pack_hook.resizable = resizable_flags()
        HOOK_STACK.switch_on(replacements)
        self.callback_wrappers.install(replacements)
        self.originals.install(replacements)

    def install_writes(self, replacements: Replacements) -> None:
        after_imports = [wrap_writes(replacements, self.writes), self._kernel_wrappers.install(replacements)]
        replacements.replace(self, "_after_imports", after_imports)
        self.follow_imports()
        self.originals.install_while_recording(replacements)

    def follow_imports(self) -> None:
        """Wrap the writes of the modules that the program has imported since the last call."""
        for follow in self._after_imports:
            follow()

    def sweep(self) -> None:
        """Forget what has been freed."""
        self.saves.sweep()
        self.callbacks.sweep()
