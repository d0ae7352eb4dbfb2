"""What is switched on, as one value that follows from where the run stands."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Phase(enum.Enum):
    """The values are those of `Checker.phase`."""

    OFF = "off"
    WATCHING = "watching"
    PATCHED = "patched"
    IDLE = "idle"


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
    checksums: bool = False  # of each saved tensor, so a backward may wait for the device
    recomputations: bool = False  # each is compared with its forward, likewise
    functional_out: bool = False  # `out=` of torch.nn.functional, which is not documented and costs every layer
    anomaly: bool = False
    ddp_wrappers: bool = False  # they are noticed; once one is suspect, so are the program's collectives
    reductions: bool = False  # their forwards and reducers are followed
    clips: bool = False  # the wrappers on clips and scalers
