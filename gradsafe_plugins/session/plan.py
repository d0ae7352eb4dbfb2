"""This module defines the plan of which checks are on. controller.py computes it, and session.py applies it."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Phase(enum.Enum):
    """A phase says how closely the run is checked. The values are those of `Checker.phase`."""

    OFF = "off"
    WATCHING = "watching"  # the window is open, so every check runs
    PATCHED = "patched"  # the window is closed, and something has been repaired
    IDLE = "idle"  # the window is closed, and nothing has been repaired


@dataclass(frozen=True)
class Plan:
    """A plan says which checks are on."""

    phase: Phase = Phase.OFF
    hooks: bool = False  # our saved-tensor hooks are on, and Functions and gradient hooks are wrapped
    writes: bool = False  # in-place operations are wrapped
    gradients: bool = False  # the backwards that have added to each `.grad` are recorded
    details: bool = False  # the user's frames are kept for each saved tensor, node and new parameter
    checksums: bool = False  # each saved tensor gets a checksum, so a backward may wait for the device
    anomaly: bool = False  # PyTorch's anomaly mode is on
