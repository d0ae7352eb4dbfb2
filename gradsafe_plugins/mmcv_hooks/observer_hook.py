"""GradSafeHook: checks a run and leaves backward and step to whoever does them now."""

from __future__ import annotations

import sys
from typing import Any

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.mmcv_hooks.frameworks import HOOK_BASES
from gradsafe_plugins.mmcv_hooks.lifecycle import RunWatcher


class _DefaultPriority:
    """MMEngine's runner needs a hook to have a `priority`; mmcv's refuses a hook that has one.

    Only the asker tells them apart. Registration sets the attribute on the instance, which then takes over.
    """

    def __get__(self, hook: object, owner: type) -> str:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("mmcv."):
            raise AttributeError("priority")
        return "NORMAL"


class GradSafeHook(RunWatcher, *HOOK_BASES):  # type: ignore[misc]
    """For `custom_hooks` in mmcv 1.x and MMEngine, or `runner.register_hook` in any of the runners.

    Takes the keywords of `Settings`. Use it where the model steps its own optimizers, or to keep an optimizer hook.
    """

    priority = _DefaultPriority()

    def __init__(self, **settings: Any) -> None:
        self.checker = Checker(**settings)

    def get_triggered_stages(self) -> list[str]:
        # Each framework's own version would list stages that the other's runner does not know.
        return ["before_run", "before_train_iter", "after_run"]

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self.begin_iteration(runner)

    def _skip_stage(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        """The frameworks pass different arguments at these stages, so neither's default serves both."""

    after_train_iter = before_val_iter = after_val_iter = after_val_epoch = _skip_stage
