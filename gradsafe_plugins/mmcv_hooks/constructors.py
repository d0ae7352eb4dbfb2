"""Makes `type="SafeOptimizerHook"` work where a config is passed straight to a hook's constructor.

mmcv 0.2 has no registry and calls `OptimizerHook(**optimizer_config)`. SOLO does the same with its own distributed
and fp16 hooks, and mmdet 2 with mmcv's fp16 hook. Those hooks must stay in charge: SOLO's all-reduce is in them.
"""

from __future__ import annotations

import functools
from typing import Any

from gradsafe_plugins.heap import family
from gradsafe_plugins.mmcv_hooks.frameworks import MMCV_RUNNER, missing_optimizer_hook
from gradsafe_plugins.replacements import Replacements

_installed: list[Replacements] = []  # one, or none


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
        from gradsafe_plugins.mmcv_hooks.optimizer_hook import SafeOptimizerHook, init_as_safe  # needs mmcv

        del options["type"]
        if isinstance(hook, SafeOptimizerHook):
            original(hook, *args, **options)
        else:
            init_as_safe(hook, args, options)

    replacements.replace(hook_class, "__init__", __init__)
