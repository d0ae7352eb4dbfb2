"""Makes the taps, and switches them on and off as a plan says."""

from __future__ import annotations

import threading
from typing import Any, Callable

from gradsafe_plugins._torch.anomaly import switch_on_anomaly_mode
from gradsafe_plugins._torch.engine import Node
from gradsafe_plugins._torch.modules import tap_new_parameters, tap_threads
from gradsafe_plugins._torch.self_test import Capabilities
from gradsafe_plugins.ledger.events import Read, Write
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.replicas import Replicas
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.session.plan import Plan
from gradsafe_plugins.taps.adoption import Adoption
from gradsafe_plugins.taps.announcer import Announcer
from gradsafe_plugins.taps.hook_stack import HookStack
from gradsafe_plugins.taps.layers import Layers
from gradsafe_plugins.taps.numpy_writes import NumpyWrites
from gradsafe_plugins.taps.readers import ReaderTaps
from gradsafe_plugins.taps.reductions import ReductionTaps
from gradsafe_plugins.taps.regions import RegionTaps
from gradsafe_plugins.taps.saves import SaveTap
from gradsafe_plugins.taps.scopes import scope_modules
from gradsafe_plugins.taps.scripts import ScriptTaps
from gradsafe_plugins.taps.slots import SlotTaps
from gradsafe_plugins.taps.stale_slots import StaleSlots
from gradsafe_plugins.taps.tripwire import Tripwire
from gradsafe_plugins.taps.writes import WriteTaps


class Switchboard:
    """`apply` is the only way in which anything is switched; the taps on DDP then wait until there is a wrapper."""

    def __init__(
        self,
        ledger: Ledger,
        can: Capabilities,
        install_sentinel: Callable[[Replacements], None],
        on_forward: Callable[[], bool],
        on_side_door: Callable[[], None],
        on_thread: Callable[[], None],
        on_blind: Callable[[str], None],
        on_unrepairable: Callable[[list[Read]], None],
    ) -> None:
        self.plan = Plan()
        self._can = can
        self.numpy_writes = NumpyWrites()
        self.tripwire = Tripwire(ledger)
        self.saves = SaveTap(ledger, self.numpy_writes, on_forward, on_side_door)
        layers = Layers(ledger, self.saves, self._records, lambda: self.tripwire.is_armed, can.checkpoints)
        self.hooks = HookStack(self.saves.pair, layers, on_blind)
        self.readers = ReaderTaps(ledger, self.hooks, layers)
        self.slots = SlotTaps(ledger, layers)
        self.announcer = Announcer(
            ledger, self.saves, self.numpy_writes, self.tripwire, lambda: self.hooks.may_be_on, on_blind
        )
        self.writes = WriteTaps(ledger, self.announcer, self.saves, self.tripwire)
        self.stale_slots = StaleSlots(ledger, self.readers.reader_of, self.hooks.without_ours, on_blind)
        self.adoption = Adoption(ledger, self._blame)
        self._scripts = ScriptTaps(ledger, self.saves)
        self.regions = RegionTaps(ledger, self.announcer.run_announced, on_blind, on_unrepairable)
        self._gradients = ledger.gradients
        self._aliases = ledger.aliases
        self._origins = ledger.origins
        self._wiring = ledger.wiring
        self._on_thread = on_thread
        self._has_been_hooked = False
        self._installed: dict[str, Replacements] = {}
        # By the field of the plan that asks for it.
        self._installers: dict[str, Callable[[Replacements], None]] = {
            "sentinel": install_sentinel,
            "readers": self._install_readers,
            "hooks_everywhere": self._hook_everywhere,
            "scopes": self._install_scopes,
            "aliases": self.writes.install_before_forward,
            "writes": self._install_writes,
            "functional_out": self.writes.install_functional_out,
            "gradients": self._follow_gradients,
            "origins": self._log_origins,
            "anomaly": switch_on_anomaly_mode,
        }

    def connect(self, replicas: Replicas, install_clips: Callable[[Replacements], None]) -> None:
        """Add the taps on DDP and on clips, before the first `apply`."""
        taps = ReductionTaps(replicas, self.saves)
        self._installers.update(wrappers=taps.install, reductions=taps.install_while_watching, clips=install_clips)

    def apply(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        self.tripwire.switch(plan.tripwire, plan.hooks_everywhere)
        for name in reversed(self._installers):
            has_changed = getattr(plan, name) != getattr(before, name) or (
                name in ("writes", "functional_out") and plan.operations != before.operations
            )
            if name in self._installed and has_changed:
                self._installed[name].restore()
                del self._installed[name]
        for name, install in self._installers.items():
            if getattr(plan, name) and name not in self._installed:
                install(self._installed.setdefault(name, Replacements()))

    def remove_all(self) -> None:
        """Also after an `apply` that was cut short."""
        self.plan = Plan()
        while self._installed:
            self._installed.popitem()[1].restore()
        self.numpy_writes.stop()
        self.tripwire.switch(False, False)
        self.stale_slots.release()

    def _blame(self, node: Node, slot: Any) -> tuple[Write, str] | None:
        return self.stale_slots.blame(node, slot) if self.tripwire.is_armed else None

    def _records(self) -> bool:
        return self.plan.records

    def _install_readers(self, replacements: Replacements) -> None:
        replacements.after_restoring(self.hooks.remove)
        self.hooks.install()
        self.readers.install(replacements)
        self.slots.install(replacements)
        if self._can.regions:
            self.regions.install(replacements)

    def _hook_everywhere(self, replacements: Replacements) -> None:
        replacements.after_restoring(lambda: self.hooks.set_everywhere(False))
        replacements.after_restoring(lambda: self._aliases.expect_unhooked(False))
        self._aliases.expect_unhooked(self._has_been_hooked or threading.active_count() > 1)
        self._has_been_hooked = True
        tap_threads(replacements, self.hooks.call, self._note_unhooked_thread)
        self.hooks.set_everywhere(True)

    def _note_unhooked_thread(self) -> None:
        self.adoption.note_unhooked_thread()
        if self.plan.hooks_everywhere:
            self._aliases.expect_unhooked(True)
            self._on_thread()

    def _install_scopes(self, replacements: Replacements) -> None:
        assert self.plan.scopes is not None
        scope_modules(replacements, self.hooks, self.plan.scopes.kinds, self.plan.scopes.modules)

    def _install_writes(self, replacements: Replacements) -> None:
        self.writes.install(replacements, self.plan.operations)
        if self.plan.records:
            self._scripts.install(replacements)
            self.slots.install_while_recording(replacements)
            self.readers.install_while_recording(replacements)

    def _log_origins(self, replacements: Replacements) -> None:
        replacements.after_restoring(self._origins.waiting.clear)
        replacements.after_restoring(lambda: self.saves.log_operations(None))
        self.saves.log_operations(self._origins.waiting)
        tap_new_parameters(replacements, self._wiring.note_new_parameter)

    def _follow_gradients(self, replacements: Replacements) -> None:
        replacements.after_restoring(lambda: self._gradients.track(False))
        self._gradients.track(True)
