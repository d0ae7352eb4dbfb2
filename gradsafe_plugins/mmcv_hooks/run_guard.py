"""Stops checkers however a run ends.

No runner has a hook for exceptions, and mmcv 0.2 skips `after_run` when a phase overshoots the last epoch. So, for
the length of a run, the methods that do the work are wrapped on that one runner or loop.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Iterable

from gradsafe_plugins.call_guard import CallGuard
from gradsafe_plugins.frameworks.mm import is_mmengine

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker

_ATTRIBUTE = "_gradsafe_guard"


class RunGuard(CallGuard):
    """Closes when the outermost wrapped call raises, or when it returns and `is_finished()`."""

    def __init__(self, target: Any, methods: Iterable[str], is_finished: Callable[[], bool]) -> None:
        super().__init__(self.close, lambda: self.close() if is_finished() else None)
        self.checkers: list[Checker] = []
        for name in methods:
            self.wrap(target, name)
        self.replacements.replace(vars(target), _ATTRIBUTE, self)

    @staticmethod
    def on(target: Any) -> RunGuard | None:
        """The open guard of a runner or loop. All hooks of a run share it."""
        return getattr(target, _ATTRIBUTE, None)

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
    if not is_mmengine(runner):
        # `run` is already under way when the first hook fires, so guard what it calls.
        return RunGuard(runner, ("train", "val", "call_hook", "batch_processor"), lambda: _has_trained_enough(runner))
    loop = _train_loop(runner)
    return RunGuard(loop, ("run",), lambda: True) if loop is not None else None


def current_guard(runner: Any) -> RunGuard | None:
    return RunGuard.on(_train_loop(runner) if is_mmengine(runner) else runner)


def _has_trained_enough(runner: Any) -> bool:
    if runner.max_epochs is not None:
        return bool(runner.epoch >= runner.max_epochs)
    return runner.max_iters is not None and runner.iter >= runner.max_iters
