"""Switches PyTorch's anomaly mode on for a while, and gives the user's own setting back."""

from __future__ import annotations

import torch

_HAS_NAN_SWITCH = hasattr(torch, "is_anomaly_check_nan_enabled")


class AnomalyMode:
    def __init__(self) -> None:
        self.on = False
        self.since = 0  # iterations
        self.wanted_until: int | None = None
        self._users: tuple[bool, ...] = ()

    def follow(self, iteration: int) -> bool:
        """Switch on or off as wanted. Return whether it was switched off."""
        if self.wanted_until is None:
            return False
        if iteration > self.wanted_until:
            self.switch_off()
            return True
        if not self.on:
            self._switch_on(iteration)
        return False

    def _switch_on(self, iteration: int) -> None:
        self.on, self.since = True, iteration
        self._users = (torch.is_anomaly_enabled(), *([torch.is_anomaly_check_nan_enabled()] if _HAS_NAN_SWITCH else []))
        if not self._users[0]:
            # PyTorch's own NaN check would take a GradScaler's overflow for a fault, and misses infinity.
            torch.set_anomaly_enabled(True, *([False] if _HAS_NAN_SWITCH else []))

    def switch_off(self) -> None:
        self.wanted_until = None
        if self.on:
            self.on = False
            if not self._users[0]:  # otherwise we changed nothing, and their own context may have ended since
                torch.set_anomaly_enabled(*self._users)
