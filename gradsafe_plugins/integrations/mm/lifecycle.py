"""GradSafeHook, and how any of our hooks drives its checker in mmcv and MMEngine, and stops it however the run ends.

No runner has a hook for exceptions, and mmcv 0.2 skips `after_run` when a phase overshoots the last epoch. So, for
the length of a run, the methods that do the work are wrapped on that one runner or loop.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any, Callable, Iterable

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import Adapter, CallGuard, start_checking
from gradsafe_plugins.integrations.mm import driver as mm
from gradsafe_plugins.integrations.mm.frameworks import HOOK_BASES

_ATTRIBUTE = "_gradsafe_guard"


class RunWatcher(Adapter):
    """Mixin that goes before a Hook class. The subclass calls `begin_iteration` from `before_train_iter`."""

    _has_stepped_aside = False  # for this run, whose engine the checker cannot follow

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)  # type: ignore[misc]
        self._has_stepped_aside = False
        guard = open_guard(runner)
        if guard is not None and self.checker not in guard.checkers:
            guard.checkers.append(self.checker)

    def begin_iteration(self, runner: Any) -> None:
        # Not in before_run: a later hook could fail there, outside the guard, or replace the model's parameters.
        if not (self.checker.active or self._has_stepped_aside):
            self._start(runner)
        guard = current_guard(runner)
        # Two gradsafe hooks on a runner share one engine, which must count each batch once.
        if guard is None or self.checker not in guard.checkers[1:]:
            self.checker.mark_iteration(runner.iter, accumulating=mm.is_accumulating(runner))

    def after_run(self, runner: Any) -> None:
        super().after_run(runner)  # type: ignore[misc]
        guard = current_guard(runner)
        if guard is None:
            self.checker.stop()
        elif "run" not in guard.running:  # otherwise it ends a `runner.val()` in the middle of training
            guard.close()

    def _start(self, runner: Any) -> None:
        start_checking(self.checker, runner.logger, mm.unsupported_engine(runner))
        self._has_stepped_aside = not self.checker.active
        mm.name_parts(self.checker, runner)


class RunGuard(CallGuard):
    """Closes when the outermost wrapped call raises, or when it returns and `is_finished()`."""

    def __init__(self, target: Any, methods: Iterable[str], is_finished: Callable[[], bool]) -> None:
        super().__init__(self.close, lambda: self.close() if is_finished() else None)
        self.checkers: list[Checker] = []
        for name in methods:
            self.wrap(target, name)
        self.replacements.replace(vars(target), _ATTRIBUTE, self)

    def close(self, error: BaseException | None = None) -> None:
        if not self.replacements.live:
            return
        self.replacements.restore()
        with ExitStack() as stops:
            for checker in self.checkers:
                stops.callback(checker.stop, error)


def _train_loop(runner: Any) -> Any:
    # The public `train_loop` would build the training set, even in a run that only validates.
    loop = runner._train_loop
    return loop if hasattr(loop, "run") else None


def open_guard(runner: Any) -> RunGuard | None:
    """The guard of this run, made if need be. None if the runner is not set up to train."""
    guard = current_guard(runner)
    if guard is not None:
        return guard
    if not mm.is_mmengine(runner):
        # `run` is already under way when the first hook fires, so guard what it calls.
        return RunGuard(runner, ("train", "val", "call_hook", "batch_processor"), lambda: _has_trained_enough(runner))
    loop = _train_loop(runner)
    return RunGuard(loop, ("run",), lambda: True) if loop is not None else None


def current_guard(runner: Any) -> RunGuard | None:
    """Return the open guard, which all hooks of a run have in common."""
    return getattr(_train_loop(runner) if mm.is_mmengine(runner) else runner, _ATTRIBUTE, None)


def _has_trained_enough(runner: Any) -> bool:
    if runner.max_epochs is not None:
        return bool(runner.epoch >= runner.max_epochs)
    return runner.max_iters is not None and runner.iter >= runner.max_iters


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
