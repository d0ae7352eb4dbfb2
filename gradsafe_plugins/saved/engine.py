"""The parts of this package, put together for one checked run."""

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
from gradsafe_plugins.saved.numpy_writes import NumpyWrites
from gradsafe_plugins.saved.originals import Originals
from gradsafe_plugins.saved.other_hooks import Layers
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import Recomputations
from gradsafe_plugins.saved.recomputed_values import RecomputedValues
from gradsafe_plugins.saved.regions import RegionWrappers
from gradsafe_plugins.saved.scripts import ScriptWrappers
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.saved.write_wrappers import WriteWrappers
from gradsafe_plugins.saved.writes import Writes


class Engine:
    """Making it changes nothing in torch. Each `install_` method lasts until its `Replacements` are restored."""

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
        copies = Copies(max_copy_mb, on_blind)
        self.saves = saves = SavedTensors(copies, loop, may_repair, on_blind)
        self.callbacks = callbacks = Callbacks(saves, loop, on_blind)
        self.recomputations = Recomputations(callbacks, copies, loop)
        self.numpy_writes = NumpyWrites()
        self.pack_hook = PackHook(saves, callbacks, self.recomputations, loop.origins, self.numpy_writes, on_forward)
        values = RecomputedValues(callbacks, loop.running, on_blind)
        self.calls = Calls(saves, callbacks, self.recomputations, self.pack_hook, loop.running, values)
        self.layers = layers = Layers(saves, self.pack_hook, self.calls, loop.running, can.checkpoints)
        self.callback_wrappers = CallbackWrappers(loop, layers)
        self.originals = Originals(layers)
        self.writes = Writes(loop, layers, self.numpy_writes, on_blind)
        self.write_wrappers = WriteWrappers(self.writes, saves, loop)
        self.kernel_wrappers = KernelWrappers(self.writes, self.callback_wrappers.functions, loop.collectives)
        self.regions = RegionWrappers(
            loop, saves, self.writes.run_announced, can.region_repairs, on_blind, on_unrepairable
        )
        self._scripts = ScriptWrappers(layers, self.writes)
        self._on_blind = on_blind
        self._knows_regions = can.regions

    def install_hook_stack(self, replacements: Replacements) -> None:
        HOOK_STACK.serve(replacements, self.layers, self._on_blind)
        if self._knows_regions:
            self.regions.install(replacements)

    def install_hooks(self, replacements: Replacements) -> None:
        self.pack_hook.resizable = resizable_flags()
        HOOK_STACK.switch_on(replacements)
        self.callback_wrappers.install(replacements)
        self.originals.install(replacements)

    def install_writes(self, replacements: Replacements) -> None:
        self.write_wrappers.install(replacements)
        self.kernel_wrappers.install(replacements)
        self._scripts.install(replacements)
        self.originals.install_while_recording(replacements)

    def sweep(self) -> None:
        """Forget what has been freed."""
        self.saves.sweep()
        self.callbacks.sweep()
