"""This public module holds the hooks for mmcv 0.2 and 1.x and for MMEngine. Importing it registers them by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsafe_plugins.integrations.mm import installed
from gradsafe_plugins.integrations.mm.hook import GradSafeHook

__all__ = ["GradSafeHook", "install", "uninstall"]

_entries: list[tuple[Any, type]] = [(installed.MMCV_HOOKS, GradSafeHook), (installed.MMENGINE_HOOKS, GradSafeHook)]

if TYPE_CHECKING or installed.HAS_MMCV:
    from gradsafe_plugins.integrations.mm.optimizer_hook import SafeOptimizerHook, install, uninstall

    __all__ += ["SafeOptimizerHook"]
    _entries.append((installed.MMCV_HOOKS, SafeOptimizerHook))
else:

    def install() -> None:
        """Raise an error that says how to get mmcv, since MMEngine has no optimizer hooks."""
        raise installed.missing_mmcv()

    def uninstall() -> None:
        """Do nothing, since nothing can have been installed."""


for _registry, _hook_class in _entries:
    if _registry is not None:
        _registry.register_module(module=_hook_class, force=True)


def __getattr__(name: str) -> Any:
    if name == "SafeOptimizerHook":
        raise installed.missing_mmcv()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
