"""This module imports the OpenMMLab runners that are installed, for the hooks to derive from.

mmcv 1.x and MMEngine can sit side by side, and mmcv 2 has no runner.
"""

from __future__ import annotations

from gradsafe_plugins.integrations.adapter import FrameworkError, find_framework, find_frameworks

_INSTALL_MMCV = 'pip install "setuptools<80" wheel && pip install --no-build-isolation "mmcv<2"'

_found, _errors = find_frameworks("mmcv.runner", "mmengine.hooks")
if not _found:
    _install = f"pip install mmengine (mmdet 3), or {_INSTALL_MMCV} (mmdet 2)"
    raise next(iter(_errors.values()), None) or FrameworkError(
        "gradsafe_plugins.mmcv_hooks", "MMEngine or an mmcv below 2.0", "neither is installed", _install
    )

HAS_MMCV = "mmcv.runner" in _found
# Each runner accepts only instances of its own Hook class. MMEngine's comes first.
HOOK_BASES = tuple(module.Hook for module in reversed(_found.values()))
MMCV_HOOKS = getattr(_found.get("mmcv.runner"), "HOOKS", None)  # mmcv 0.2 has no registry
MMENGINE_HOOKS = getattr(_found.get("mmengine.hooks") and find_framework("mmengine.registry"), "HOOKS", None)


def missing_mmcv() -> Exception:
    """Return the error for a use of mmcv's optimizer hooks where there are none."""
    found = 'only MMEngine is installed, which takes custom_hooks=[dict(type="GradSafeHook")] instead'
    needs = "an mmcv below 2.0"
    return _errors.get("mmcv.runner") or FrameworkError("SafeOptimizerHook", needs, found, _INSTALL_MMCV)
