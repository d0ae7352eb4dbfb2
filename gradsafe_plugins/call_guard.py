"""Tells an adapter how its framework's loop ends, where the framework has no callback for that."""

from __future__ import annotations

import functools
from typing import Any, Callable

from gradsafe_plugins.replacements import Replacements


class CallGuard:
    """Wraps methods on single objects, and reports when the outermost wrapped call raises or returns.

    An inner call's exception may yet be caught, as by a loop that skips a batch when out of memory.
    """

    def __init__(self, on_error: Callable[[BaseException], None], on_return: Callable[[], None] | None = None) -> None:
        self.running: list[str] = []  # the wrapped methods in progress, outermost first
        self.replacements = Replacements()
        self._on_error = on_error
        self._on_return = on_return

    def wrap(self, owner: object, name: str) -> None:
        """Does nothing if this version of the framework has no such method."""
        method = getattr(owner, name, None)
        if not callable(method):
            return

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            reports = not self.running
            self.running.append(name)
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                if reports and self.replacements.live:
                    self._on_error(error)
                raise
            finally:
                self.running.pop()
            if reports and self.replacements.live and self._on_return:
                self._on_return()
            return result

        self.replacements.replace(vars(owner), name, guarded)
