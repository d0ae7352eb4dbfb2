"""This is gradsafe's only import hook. It calls a function once the user's program has imported a module.

gradsafe waits in this way for torch, the training frameworks and the experiment trackers. It must not import them
itself, since scripts first set variables such as OMP_NUM_THREADS and CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, Sequence, Tuple

_OURS = "gradsafe_plugins."

Awaited = Tuple[str, Callable[[], None]]  # a module's name, and what to call


@contextmanager
def after_imports(awaited: Iterable[Awaited]) -> Iterator[None]:
    """Call each function once, as soon as its module is loaded: at once if it already is, and never after the block.

    Pass many modules in one call, since each call adds a finder, which deepens the stack of the imports that it wraps.
    """
    finder = _Finder(list(awaited))
    sys.meta_path.insert(0, finder)
    try:
        finder.call_back()
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


class _Finder:
    """This finder sits on `sys.meta_path`, and wraps the loaders of the awaited modules and of gradsafe's own."""

    def __init__(self, awaited: list[Awaited]) -> None:
        self._awaited = awaited
        self._names = {name for name, _ in awaited}
        self.loading_ours = 0  # how many of gradsafe's modules are running their top level
        self.unfinished: set[str] = set()  # a module is in `sys.modules` before it has run, and just after it failed

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self._overtake_pytest()
        # gradsafe's own modules are wrapped too: a callback needs them, so it must wait while one is half loaded.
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
        """Move ahead of pytest's finder, which loads the modules of any package with a pytest plugin, such as ours."""
        ahead = sys.meta_path[: sys.meta_path.index(self)] if self in sys.meta_path else []
        for position, finder in enumerate(ahead):
            if type(finder).__name__ == "AssertionRewritingHook":
                sys.meta_path[position : len(ahead) + 1] = [self, *ahead[position:]]
                return

    def call_back(self) -> None:
        """Call the functions whose modules have finished loading."""
        if self.loading_ours or self not in sys.meta_path:
            return
        due = [each for each in self._awaited if each[0] in sys.modules and each[0] not in self.unfinished]
        self._awaited = [each for each in self._awaited if each not in due]
        if not self._awaited:
            with suppress(ValueError):  # another thread has just removed it
                sys.meta_path.remove(self)
        for _, callback in due:
            callback()


class _Loader:
    """This stands in for a module's real loader, and tells the finder when the module has run."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader = loader
        self._finder = finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        self._finder.unfinished.add(spec.name)
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        try:
            self._execute(module, module.__name__)
        except Exception:  # the program may catch it and go on with what was loaded
            self._finder.call_back()
            raise
        self._finder.call_back()

    def _execute(self, module: Any, name: str) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.loading_ours += name.startswith(_OURS)
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.loading_ours -= name.startswith(_OURS)
        self._finder.unfinished.discard(name)
