"""Hooks for mmcv 0.2 and 1.x and for MMEngine. Importing this module registers them by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsafe_plugins.integrations.mm import frameworks
from gradsafe_plugins.integrations.mm.frameworks import install, uninstall
from gradsafe_plugins.integrations.mm.lifecycle import GradSafeHook

__all__ = ["GradSafeHook", "install", "uninstall"]

frameworks.register(GradSafeHook, frameworks.MMCV_HOOKS)
frameworks.register(GradSafeHook, frameworks.MMENGINE_HOOKS)

if TYPE_CHECKING or frameworks.MMCV_RUNNER is not None:
    from gradsafe_plugins.integrations.mm.optimizer_hook import SafeOptimizerHook

    __all__ += ["SafeOptimizerHook"]
    frameworks.register(SafeOptimizerHook, frameworks.MMCV_HOOKS)


def __getattr__(name: str) -> Any:
    if name == "SafeOptimizerHook":
        raise frameworks.missing_optimizer_hook()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
