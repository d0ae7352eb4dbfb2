"""How a hook drives its checker, in mmcv and MMEngine alike."""

from __future__ import annotations

from typing import Any

from gradsafe_plugins.adapter import Adapter, start_checking
from gradsafe_plugins.frameworks import mm
from gradsafe_plugins.mmcv_hooks.run_guard import current_guard, open_guard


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
