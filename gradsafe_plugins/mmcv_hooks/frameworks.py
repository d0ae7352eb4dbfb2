"""Which OpenMMLab runners are installed. mmcv 1.x and MMEngine can sit side by side; mmcv 2 has no runner."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gradsafe_plugins.adapter import FrameworkError, find_framework

INSTALL_MMCV = 'pip install "setuptools<80" wheel && pip install --no-build-isolation "mmcv<2"'

_broken: dict[str, Exception] = {}


def _load(name: str) -> ModuleType | None:
    try:
        return find_framework(name)
    except Exception as error:
        # A broken leftover of one framework must not lock out the users of the other.
        _broken[name] = error
        return None


MMCV_RUNNER = _load("mmcv.runner")
MMENGINE_HOOK_MODULE = _load("mmengine.hooks")

if MMCV_RUNNER is None and MMENGINE_HOOK_MODULE is None:
    if _broken:
        raise next(iter(_broken.values()))
    raise FrameworkError(
        "gradsafe_plugins.mmcv_hooks",
        "MMEngine or an mmcv below 2.0",
        "neither is installed",
        f"pip install mmengine (mmdet 3), or {INSTALL_MMCV} (mmdet 2)",
    )

# Each runner accepts only instances of its own Hook class.
HOOK_BASES = tuple(module.Hook for module in (MMENGINE_HOOK_MODULE, MMCV_RUNNER) if module is not None)

MMCV_HOOKS = getattr(MMCV_RUNNER, "HOOKS", None)  # mmcv 0.2 has no registry
MMENGINE_HOOKS = getattr(MMENGINE_HOOK_MODULE and find_framework("mmengine.registry"), "HOOKS", None)


def register(hook_class: type, registry: Any) -> None:
    if registry is not None:
        registry.register_module(module=hook_class, force=True)


def missing_optimizer_hook() -> Exception:
    """The error for a use of mmcv's optimizer hooks where there are none."""
    return _broken.get("mmcv.runner") or FrameworkError(
        "SafeOptimizerHook",
        "an mmcv below 2.0",
        'only MMEngine is installed, which takes custom_hooks=[dict(type="GradSafeHook")] instead',
        INSTALL_MMCV,
    )
