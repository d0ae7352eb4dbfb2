"""Stops checkers however a run ends.

No runner has a hook for exceptions, and mmcv 0.2 skips `after_run` when a phase overshoots the last epoch. So, for
the length of a run, the methods that do the work are wrapped on that one runner or loop.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Callable, Iterable

from gradsafe_plugins.adapter import shadow

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker

_ATTRIBUTE = "_gradsafe_guard"


class RunGuard:
    """Closes when the outermost wrapped call raises, or when it returns and `is_finished()`."""

    def __init__(self, target: Any, methods: Iterable[str], is_finished: Callable[[], bool]) -> None:
        self.checkers: list[Checker] = []
        self.running: list[str] = []  # the wrapped methods in progress, outermost first
        self._target = target
        self._is_finished = is_finished
        wrappers = {name: self._wrap(name) for name in methods if callable(getattr(target, name, None))}
        self._restorers = [shadow(target, name, ours) for name, ours in {**wrappers, _ATTRIBUTE: self}.items()]

    @staticmethod
    def on(target: Any) -> RunGuard | None:
        """The open guard of a runner or loop. All hooks of a run share it."""
        return getattr(target, _ATTRIBUTE, None)

    def close(self, error: BaseException | None = None) -> None:
        if RunGuard.on(self._target) is not self:
            return
        for restore in self._restorers:
            restore()
        with ExitStack() as stops:
            for checker in self.checkers:
                stops.callback(checker.stop, error)

    def _wrap(self, name: str) -> Callable[..., Any]:
        method = getattr(self._target, name)

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            # An inner call's exception may yet be caught, as by a runner that skips a batch when out of memory.
            outermost = not self.running
            self.running.append(name)
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                if outermost:
                    self.close(error)
                raise
            finally:
                self.running.pop()
            if outermost and self._is_finished():
                self.close()
            return result

        return guarded
