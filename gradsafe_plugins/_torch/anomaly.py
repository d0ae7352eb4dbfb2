"""PyTorch's anomaly mode."""

from __future__ import annotations

import torch

from gradsafe_plugins._python.replacements import Replacements


def switch_on_anomaly_mode(replacements: Replacements) -> None:
    """Switch anomaly mode on until `replacements` are restored, unless the program has it on already."""
    if torch.is_anomaly_enabled():
        return
    # Torch 1.13 added the second argument, `check_nan`.
    checks_nan = [torch.is_anomaly_check_nan_enabled()] if hasattr(torch, "is_anomaly_check_nan_enabled") else []
    replacements.after_restoring(lambda: torch.set_anomaly_enabled(False, *checks_nan))
    # PyTorch's own NaN check would take a GradScaler's overflow for a fault, and misses infinity.
    torch.set_anomaly_enabled(True, *([False] if checks_nan else []))
