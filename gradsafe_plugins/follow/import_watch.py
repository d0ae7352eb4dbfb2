"""Waits for the user's program to import a module.

Scripts set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES first. Importing torch or a framework ahead of them would undo that.
"""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence


@contextmanager
def after_import(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once, as soon as that module is loaded: at once if it already is, and never after the block."""
    finder = _Finder(name, callback)
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.remove()


class _Finder:
    """Sits on `sys.meta_path`, and wraps the loaders of the awaited module and of ours."""

    def __init__(self, awaited: str, callback: Callable[[], None]) -> None:
        self._awaited = awaited
        self._callback = callback
        self._loading = 0

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # When one of our own modules is what imports it, the callback must wait for it too, since it needs them.
        if name != self._awaited and not name.startswith("gradsafe_plugins."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def load(self, loader: Any, module: ModuleType) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if not self._loading and self._awaited in sys.modules and self in sys.meta_path:
            self.remove()
            self._callback()


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.load(self._loader, module)
