"""The observers, and which of them are on in each phase."""

from __future__ import annotations

import threading
from typing import Callable

from gradsafe_plugins.observe import compilers, other_hooks, scopes
from gradsafe_plugins.observe.adoption import Adoption
from gradsafe_plugins.observe.checkpoints import Checkpoints
from gradsafe_plugins.observe.entry_points import user_code
from gradsafe_plugins.observe.events import Backward
from gradsafe_plugins.observe.gradients import Gradients
from gradsafe_plugins.observe.hook_stack import Hooks, HookStack, Layer
from gradsafe_plugins.observe.numpy_writes import NumpyWrites
from gradsafe_plugins.observe.patches import Patches
from gradsafe_plugins.observe.saves import SavedTensors
from gradsafe_plugins.observe.writes import WriteTaps
from gradsafe_plugins.repair.lasting import LastingPatch
from gradsafe_plugins.repair.snapshots import Snapshots


class _Thread(threading.local):
    backward: Backward | None = None


class Instruments:
    def __init__(self, max_copy_mb: Callable[[], float], on_blind: Callable[[str], None]) -> None:
        self.phase = "off"
        self.thread = _Thread()
        self.running: list[Backward] = []
        self.sentinel = Patches()  # what stays from start to exit
        self.lasting = LastingPatch()
        self.gradients = Gradients()
        self.snapshots = Snapshots(
            max_copy_mb, lambda: on_blind("some saved tensors were not copied, for lack of room (see max_copy_mb)")
        )
        self.saves = SavedTensors(self.snapshots)
        self.checkpoints = Checkpoints(self.saves, self.current_backward, self.gradients.parameter_in)
        self.hooks = HookStack((self.saves.pack, self.saves.unpack), self._compose, on_blind)
        self.writes = WriteTaps(self.saves, self.checkpoints, self.gradients, on_blind)
        self.numpy_writes = NumpyWrites(self.saves)
        self.adoption = Adoption(self.saves)
        self.saves.on_exposed = self.numpy_writes.watch
        self.checkpoints.on_use = self._on_checkpoint
        self._of_phase = Patches()

    def current_backward(self) -> Backward | None:
        """On a thread of the engine's own, which Python did not start, the newest one."""
        backward = self.thread.backward
        if backward is None and self.running and isinstance(threading.current_thread(), threading._DummyThread):
            return self.running[-1]
        return backward

    def start(self) -> None:
        compilers.prepare()
        self.hooks.install()
        scopes.hand_back_originals(self.sentinel, self.saves)

    def watch(self) -> None:
        """Write taps wait for the first save, so that what the program imports meets an untouched torch."""
        self.writes.remove()
        self._enter("watching", everywhere=True)
        self.gradients.track(True)

    def arm(self) -> None:
        if self.phase == "watching" and not self.writes.installed:
            self.writes.install()

    def follow_imports(self) -> None:
        if self.phase == "watching" and self.writes.installed and user_code.is_outdated():
            self.writes.install()

    def rest(self) -> None:
        """Keep only what the known faults need."""
        lasting = self.lasting
        self.numpy_writes.stop()
        self.adoption.release()
        self.gradients.track(lasting.guards_steps)
        if not lasting.needed:
            self.writes.remove()
            self._enter("idle", everywhere=False)
            return
        self.writes.install(lasting.operations)
        self._enter("patched", lasting.everywhere)
        scopes.scope_modules(self._of_phase, self.hooks, lasting.kinds, lasting.modules)

    def remove(self) -> None:
        self.numpy_writes.stop()
        self.writes.remove()
        self._enter("off", everywhere=False)
        self.hooks.remove()
        self.sentinel.restore()
        self.gradients.track(False)
        self.adoption.release()
        self.saves.on_first_save = None

    def _enter(self, phase: str, everywhere: bool) -> None:
        self.phase = phase
        self._of_phase.restore()
        self._of_phase = Patches()
        if phase in ("watching", "patched"):
            self.checkpoints.tap_reentrant(self._of_phase)
        if everywhere:
            scopes.scope_data_parallel(self._of_phase, self.hooks)
        self.hooks.everywhere = everywhere
        self.hooks.sync()

    def _compose(self, theirs: Hooks) -> Layer:
        return self.checkpoints.layer_for(theirs) or other_hooks.compose(self.saves, theirs)

    def _on_checkpoint(self) -> None:
        self.lasting.uses_checkpoints = True
        if self.phase == "patched":
            self.hooks.everywhere = True
