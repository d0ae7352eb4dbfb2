"""PyTorch's anomaly mode."""

from __future__ import annotations

import torch

from gradsafe_plugins._python.replacements import Replacements

_HAS_NAN_SWITCH = hasattr(torch, "is_anomaly_check_nan_enabled")


def switch_on_anomaly_mode(replacements: Replacements) -> None:
    """If the user has it on, nothing is changed: their own context may end before ours does."""
    if torch.is_anomaly_enabled():
        return
    theirs = [torch.is_anomaly_check_nan_enabled()] if _HAS_NAN_SWITCH else []
    replacements.after_restoring(lambda: torch.set_anomaly_enabled(False, *theirs))
    # PyTorch's own NaN check would take a GradScaler's overflow for a fault, and misses infinity.
    torch.set_anomaly_enabled(True, *([False] if _HAS_NAN_SWITCH else []))
