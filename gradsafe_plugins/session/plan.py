"""What is switched on, as one value that follows from where the run stands."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from gradsafe_plugins._torch.self_test import Capabilities


class Phase(enum.Enum):
    """The values are those of `Checker.phase`."""

    OFF = "off"
    WATCHING = "watching"
    PATCHED = "patched"
    IDLE = "idle"


@dataclass(frozen=True)
class Situation:
    """Where a run stands."""

    window_open: bool = True
    saw_forward: bool = False
    has_repaired: bool = False
    wants_anomaly: bool = False
    always_on: bool = True
    allows_hooks: bool = True  # False under compiled autograd


@dataclass(frozen=True)
class Plan:
    """Everything that is switched on."""

    phase: Phase = Phase.OFF
    events: bool = False  # the wrappers on backward, step and `zero_grad`
    hook_stack: bool = False  # the wrappers on the saved-tensor hooks of others, and on the compiler
    hooks: bool = False  # our saved-tensor hooks, and the wrappers on Functions and gradient hooks
    writes: bool = False
    gradients: bool = False  # which backward's gradient lies in each `.grad` is followed
    details: bool = False  # the frames of each save, and where nodes and parameters are made
    functional_out: bool = False  # `out=` of torch.nn.functional, which is not documented and costs every layer
    anomaly: bool = False
    ddp_wrappers: bool = False  # they are noticed; once one is suspect, so are the program's collectives
    reductions: bool = False  # their forwards and reducers are followed
    clips: bool = False  # the wrappers on clips and scalers


def plan_for(situation: Situation, can: Capabilities) -> Plan:
    watches = situation.window_open
    checks = watches or situation.always_on or situation.has_repaired
    # Writes are wrapped at the first forward, so that what the program imports meets an untouched torch.
    writes = can.order and checks and situation.saw_forward
    return Plan(
        Phase.WATCHING if watches else Phase.PATCHED if situation.has_repaired else Phase.IDLE,
        events=can.order,
        hook_stack=can.repair,
        hooks=can.repair and checks and situation.allows_hooks,
        writes=writes,
        gradients=can.order and checks,
        details=can.repair and watches,
        functional_out=writes and (watches or situation.has_repaired),
        anomaly=situation.wants_anomaly,
        ddp_wrappers=can.reductions,
        reductions=can.reductions and watches,
        clips=can.clips,
    )
