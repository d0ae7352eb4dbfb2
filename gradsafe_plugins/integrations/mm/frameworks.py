"""Finds the installed OpenMMLab runners, and makes our hooks known to their configs.

mmcv 1.x and MMEngine can sit side by side; mmcv 2 has no runner. mmcv 0.2 has no registry and calls
`OptimizerHook(**optimizer_config)`. SOLO does the same with its own distributed and fp16 hooks, and mmdet 2 with mmcv's
fp16 hook. Those hooks must stay in charge, since SOLO's all-reduce is in them, so `install` wraps their constructors.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from gradsafe_plugins._python.heap import family
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.integrations.adapter import FrameworkError, find_framework

INSTALL_MMCV = 'pip install "setuptools<80" wheel && pip install --no-build-isolation "mmcv<2"'

_broken: dict[str, Exception] = {}
_installed: list[Replacements] = []  # one, or none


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


def install() -> None:
    """Let the constructor of every optimizer hook, present or future, accept `type="SafeOptimizerHook"`.

    Without that argument they behave as before. Calling this again does nothing.
    """
    if _installed:
        return
    if MMCV_RUNNER is None:
        raise missing_optimizer_hook()
    root, replacements = MMCV_RUNNER.OptimizerHook, Replacements()
    _installed.append(replacements)

    def wrap_new_subclass(hook_class: type, /, **kwargs: Any) -> None:
        super(root, hook_class).__init_subclass__(**kwargs)
        _wrap_constructor(replacements, hook_class)

    replacements.replace(root, "__init_subclass__", classmethod(wrap_new_subclass))
    for hook_class in set(family(root)):
        _wrap_constructor(replacements, hook_class)


def uninstall() -> None:
    """Undo `install`. Hooks that are already built keep working."""
    while _installed:
        _installed.pop().restore()


def _wrap_constructor(replacements: Replacements, hook_class: type) -> None:
    original = vars(hook_class).get("__init__")
    if original is None:
        return

    @functools.wraps(original)
    def __init__(hook: Any, *args: Any, **options: Any) -> None:
        wanted = options.get("type")
        if getattr(wanted, "__name__", wanted) != "SafeOptimizerHook":
            original(hook, *args, **options)
            return
        from gradsafe_plugins.integrations.mm.optimizer_hook import SafeOptimizerHook, init_as_safe  # needs mmcv

        del options["type"]
        if isinstance(hook, SafeOptimizerHook):
            original(hook, *args, **options)
        else:
            init_as_safe(hook, args, options)

    replacements.replace(hook_class, "__init__", __init__)
