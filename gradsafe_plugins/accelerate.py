"""This public module holds `SafeAccelerator` and `wrap` for Accelerate, and a callback for transformers.Trainer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsafe_plugins.integrations.accelerate.accelerator import SafeAccelerator, wrap

if TYPE_CHECKING:
    from gradsafe_plugins.integrations.transformers.callback import GradSafeTrainerCallback as GradSafeTrainerCallback

__all__ = ["SafeAccelerator", "wrap"]  # without the callback, so that `import *` does not need transformers


def __getattr__(name: str) -> Any:
    if name == "GradSafeTrainerCallback":
        from gradsafe_plugins.integrations.transformers.callback import GradSafeTrainerCallback

        return GradSafeTrainerCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
