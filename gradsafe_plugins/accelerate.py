"""gradsafe for Accelerate (`SafeAccelerator`, `wrap`) and for transformers.Trainer (`GradSafeTrainerCallback`)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsafe_plugins.integrations.accelerate.accelerator import SafeAccelerator, wrap

if TYPE_CHECKING:
    from gradsafe_plugins.integrations.transformers.callback import GradSafeTrainerCallback as GradSafeTrainerCallback

# Without the callback, so that `import *` does not need transformers.
__all__ = ["SafeAccelerator", "wrap"]


def __getattr__(name: str) -> Any:
    if name == "GradSafeTrainerCallback":
        from gradsafe_plugins.integrations.transformers.callback import GradSafeTrainerCallback

        return GradSafeTrainerCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
