"""Waits for the user's program to import a module.

Scripts set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES first. Importing torch or a framework ahead of them would undo that.
"""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence, Tuple

_OURS = "gradsafe_plugins."

Awaited = Tuple[str, Callable[[], None]]  # a module's name, and what to call


def after_import(name: str, callback: Callable[[], None]) -> ContextManager[None]:
    """Call `callback` once, as soon as that module is loaded: at once if it already is, and never after the block."""
    return after_imports([(name, callback)])


@contextmanager
def after_imports(awaited: Iterable[Awaited]) -> Iterator[None]:
    """For many modules. They share a finder, since each finder deepens the stack of every import that it wraps."""
    finder = _Finder(list(awaited))
    sys.meta_path.insert(0, finder)
    try:
        finder.call_back()
        yield
    finally:
        finder.remove()


class _Finder:
    """Sits on `sys.meta_path`, and wraps the loaders of the awaited modules and of ours."""

    def __init__(self, awaited: list[Awaited]) -> None:
        self._awaited = awaited
        self._names = {name for name, _ in awaited}
        self._loading_ours = 0
        self.unfinished: set[str] = set()  # a module is in `sys.modules` before it has run, and just after it failed

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self._overtake_pytest()
        # When one of our own modules is what imports it, the callback must wait for it too, since it needs them.
        if name not in self._names and not name.startswith(_OURS):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def _overtake_pytest(self) -> None:
        """It loads every module of a package that has a plugin, as ours does, without asking the finders after it."""
        ahead = sys.meta_path[: sys.meta_path.index(self)] if self in sys.meta_path else []
        for position, finder in enumerate(ahead):
            if type(finder).__name__ == "AssertionRewritingHook":
                sys.meta_path[position : len(ahead) + 1] = [self, *ahead[position:]]
                return

    def load(self, loader: Any, module: ModuleType) -> None:
        try:
            self._execute(loader, module)
        except Exception:  # the program may catch it and go on with what was loaded
            self.call_back()
            raise
        self.call_back()

    def _execute(self, loader: Any, module: ModuleType) -> None:
        name = module.__name__
        self._loading_ours += name.startswith(_OURS)
        try:
            loader.exec_module(module)
        finally:
            self._loading_ours -= name.startswith(_OURS)
        self.unfinished.discard(name)

    def call_back(self) -> None:
        """For the modules that are loaded."""
        if self._loading_ours or self not in sys.meta_path:
            return
        due = [each for each in self._awaited if each[0] in sys.modules and each[0] not in self.unfinished]
        self._awaited = [each for each in self._awaited if each not in due]
        if not self._awaited:
            self.remove()
        for _, callback in due:
            callback()


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        self._finder.unfinished.add(spec.name)
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.load(self._loader, module)
