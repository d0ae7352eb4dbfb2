"""Under `gradsafe run`, a config for mmcv 0.2 can name SafeOptimizerHook without importing gradsafe."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable, Iterator

_RUNNER = "mmcv.runner"


@contextmanager
def install_when_imported() -> Iterator[None]:
    """Call `mmcv_hooks.install()` if and when the script imports the runner of an mmcv without a hook registry."""
    with ExitStack() as undo:

        def install_if_old(runner: ModuleType) -> None:
            if hasattr(runner, "OptimizerHook") and not hasattr(runner, "HOOKS"):
                from gradsafe_plugins.mmcv_hooks.constructors import install, uninstall

                install()
                undo.callback(uninstall)

        watcher = _ImportWatcher(install_if_old)
        if _RUNNER in sys.modules:
            install_if_old(sys.modules[_RUNNER])
        else:
            sys.meta_path.insert(0, watcher)
        try:
            yield
        finally:
            if watcher in sys.meta_path:
                sys.meta_path.remove(watcher)


class _ImportWatcher:
    """Finds mmcv.runner through the other finders, and asks to be told once it has loaded."""

    def __init__(self, after_import: Callable[[ModuleType], None]) -> None:
        self._after_import = after_import
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _RUNNER or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, self._after_import)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, after_import: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._after_import = after_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._after_import(module)
