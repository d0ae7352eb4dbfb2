"""The job's checker, as a framework's loop drives it."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterator

from torch.optim import Optimizer

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import cannot_follow
from gradsafe_plugins.session import checkers
from gradsafe_plugins.session.session import Session


class Loop(Checker):
    """Never started. It does nothing while the program runs a checker or an adapter of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._is_marked = False

    @property
    def _session(self) -> Session | None:
        return checkers.lone_session()

    @property
    def steps(self) -> int:
        """Of all optimizers, so far."""
        session = self._session
        return session.steps if session else 0

    def begin_run(self, unsupported_engine: str | None = None) -> None:
        self.end_marks()
        if session := self._session:
            session.restart()
        if unsupported_engine:
            self.note_blind_spot(cannot_follow(unsupported_engine))

    def mark_iteration(self, index: int | None = None, accumulating: bool = False) -> None:
        self._is_marked = True
        super().mark_iteration(index, accumulating)

    def end_marks(self) -> None:
        """Iterations are inferred again, since the program may go on to a loop of its own."""
        self._is_marked = False
        if session := self._session:
            session.unmark()

    @contextmanager
    def batch(self, block: ContextManager[Any], accumulating: Callable[[], bool]) -> Iterator[Any]:
        """Marks the block as a batch, unless an outer loop has marked one."""
        marks = not self._is_marked
        if marks:
            self.mark_iteration(accumulating=accumulating())
        try:
            # As a decorator this runs for each call, and a generator's block can be entered only once.
            with getattr(block, "_recreate_cm", lambda: block)() as value:
                yield value
        finally:
            if marks:
                self.end_marks()

    def name_optimizer(self, optimizer: Optimizer, name: str) -> None:
        """For one that no variable of the program holds."""
        if session := self._session:
            session.name_optimizer(optimizer, name, is_fallback=True)


LOOP = Loop()


def reads_framework(function: Callable[..., Any]) -> Callable[..., Any]:
    """The program did not ask for an adapter, so a release of its framework that we cannot read must not break it."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            LOOP.end_marks()
            LOOP.note_blind_spot(f"the framework's loop could not be read, so iterations are inferred ({error})")
            return None

    return guarded
