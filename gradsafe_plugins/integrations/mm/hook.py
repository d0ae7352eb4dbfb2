"""This module holds GradSafeHook, and the mixin that starts and stops its checker and SafeOptimizerHook's.

No runner has a hook for exceptions, and mmcv 0.2 skips `after_run` when a phase overshoots the last epoch. So, for
the length of a run, the methods that do the work are wrapped on that one runner or loop.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import Adapter, CallGuard
from gradsafe_plugins.integrations.mm import driver
from gradsafe_plugins.integrations.mm.installed import HOOK_BASES

_ATTRIBUTE = "_gradsafe_guard"


class CheckingHook(Adapter):
    """This mixin goes before a Hook class. The subclass calls `begin_iteration` from `before_train_iter`."""

    _is_unsupported = False  # whether this run uses an engine that the checker cannot follow

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)  # type: ignore[misc]
        self._is_unsupported = False
        guard = _guard_of(runner)
        if guard is None and _loop_of(runner) is not None:
            guard = _RunGuard(runner)
        if guard is not None and self.checker not in guard.checkers:
            guard.checkers.append(self.checker)

    def begin_iteration(self, runner: Any) -> None:
        # This is not done in before_run, where a later hook could raise outside the guard, or replace the parameters.
        if not (self.checker.active or self._is_unsupported):
            self._is_unsupported = not self._start_checker(runner.logger, driver.unsupported_engine(runner))
            driver.name_parts(self.checker, runner)
        guard = _guard_of(runner)
        # Two gradsafe hooks on a runner share one session, which must count each batch once.
        if guard is None or self.checker not in guard.checkers[1:]:
            driver.mark_batch(self.checker, runner)

    def after_run(self, runner: Any) -> None:
        super().after_run(runner)  # type: ignore[misc]
        guard = _guard_of(runner)
        if guard is None:
            self.checker.stop()
        elif "run" not in guard.running:  # inside `run`, this is only the end of a `runner.val()`
            guard.close()


class _RunGuard(CallGuard):
    """A _RunGuard stops the checkers of all gradsafe's hooks on a runner, when training raises or is complete."""

    def __init__(self, runner: Any) -> None:
        super().__init__(self.close, self._close_if_finished)
        self.checkers: list[Checker] = []
        self._runner = runner
        # mmcv's `run` is already under way when the first hook fires, so guard what it calls.
        methods = ("run",) if driver.is_mmengine(runner) else ("train", "val", "call_hook", "batch_processor")
        self.guard(_loop_of(runner), *methods)
        self.replace(vars(_loop_of(runner)), _ATTRIBUTE, self)

    def _close_if_finished(self) -> None:
        if driver.is_mmengine(self._runner) or _has_trained_enough(self._runner):
            self.close()

    def close(self, error: BaseException | None = None) -> None:
        if self.live:
            self.restore()
            with ExitStack() as stops:
                for checker in self.checkers:
                    stops.callback(checker.stop, error)


def _loop_of(runner: Any) -> Any:
    """Return the object that holds the training loop, or None if the runner is not set up to train."""
    if not driver.is_mmengine(runner):
        return runner
    # The public `train_loop` would build the training set, even in a run that only validates.
    return runner._train_loop if hasattr(runner._train_loop, "run") else None


def _guard_of(runner: Any) -> _RunGuard | None:
    return getattr(_loop_of(runner), _ATTRIBUTE, None)


def _has_trained_enough(runner: Any) -> bool:
    if runner.max_epochs is not None:
        return bool(runner.epoch >= runner.max_epochs)
    return runner.max_iters is not None and runner.iter >= runner.max_iters


class _DefaultPriority:
    """MMEngine's runner needs a hook to have a `priority`; mmcv's refuses a hook that has one.

    Only the calling module tells them apart. Registration sets the attribute on the instance, which then takes over.
    """

    def __get__(self, hook: object, owner: type) -> str:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("mmcv."):
            raise AttributeError("priority")
        return "NORMAL"


class GradSafeHook(CheckingHook, *HOOK_BASES):  # type: ignore[misc]
    """This hook checks a runner's training, and leaves the backward and the step to the model or an optimizer hook.

    Name it in `custom_hooks` in mmcv 1.x and MMEngine, or give it to `register_hook` of any runner.

    Args:
        **settings: The keywords of `Checker`, such as `check_iters` and `on_violation`.

    Example:
        >>> custom_imports = dict(imports=["gradsafe_plugins.mmcv_hooks"])
        >>> custom_hooks = [dict(type="GradSafeHook", check_iters=50)]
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
        """Do nothing. The frameworks pass different arguments at these stages, so neither's default serves both."""

    after_train_iter = before_val_iter = after_val_iter = after_val_epoch = _skip_stage
