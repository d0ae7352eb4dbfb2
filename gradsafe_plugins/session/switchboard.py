"""Switches the wrappers and hooks on and off as a plan says."""

from __future__ import annotations

from typing import Callable

from torch import nn

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.anomaly import switch_on_anomaly_mode
from gradsafe_plugins._torch.compilers import call_before
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.reductions import ReductionWrappers
from gradsafe_plugins.loop.replicas import Replicas
from gradsafe_plugins.saved.engine import Engine
from gradsafe_plugins.saved.function_wrappers import wrap_functional_out
from gradsafe_plugins.session.plan import Plan

Installer = Callable[[Replacements], None]


class Switchboard:
    """`apply` is the only way in which anything is switched; the wrappers on DDP then wait until it is used."""

    def __init__(self, loop: Loop, engine: Engine, install_events: Installer) -> None:
        self._loop = loop
        self._engine = engine
        self._installed: dict[str, Replacements] = {}
        # By the field of the plan that asks for it.
        self._installers: dict[str, Installer] = {
            "events": install_events,
            "hook_stack": engine.install_hook_stack,
            "hooks": engine.install_hooks,
            "writes": engine.install_writes,
            "functional_out": wrap_functional_out,
            "gradients": self._follow_gradients,
            "details": self._install_details,
            "checksums": lambda replacements: replacements.replace(engine.saves.checksums, "is_on", True),
            "recomputations": lambda replacements: replacements.replace(engine.calls.values, "is_on", True),
            "anomaly": switch_on_anomaly_mode,
        }

    def connect(self, replicas: Replicas, install_clips: Installer) -> None:
        """Add the wrappers on DDP and on clips, before the first `apply`."""
        ddp = ReductionWrappers(replicas, self._loop.collectives, self._engine.pack_hook.watch_until_restored)
        self._installers.update(ddp_wrappers=ddp.install, reductions=ddp.install_while_watching, clips=install_clips)

    def apply(self, plan: Plan) -> None:
        for name in reversed(self._installers):
            if name in self._installed and not getattr(plan, name):
                self._installed[name].restore()
                del self._installed[name]
        for name, install in self._installers.items():
            if getattr(plan, name) and name not in self._installed:
                install(self._installed.setdefault(name, Replacements()))

    def _install_details(self, replacements: Replacements) -> None:
        self._engine.pack_hook.watch_closely(replacements)
        call_before(replacements, nn.Module, "register_parameter", self._loop.wiring.note_new_parameter)

    def _follow_gradients(self, replacements: Replacements) -> None:
        replacements.after_restoring(lambda: self._loop.gradients.track(False))
        self._loop.gradients.track(True)
