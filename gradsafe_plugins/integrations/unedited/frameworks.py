"""When an unedited script imports a training framework, this module wraps the `METHODS` that its package lists."""

from __future__ import annotations

import importlib
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator

from gradsafe_plugins._python.import_watch import Awaited, after_imports
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.integrations import accelerate, lightning, mm, transformers

_FRAMEWORKS = (lightning, accelerate, transformers, mm)


@contextmanager
def attach_when_imported(is_checking: Callable[[], bool]) -> Iterator[None]:
    """Send the frameworks' calls to their drivers during the block, whenever `is_checking()` is true.

    Only classes change, so the program's trainer, its callbacks and its checkpoints hold nothing of gradsafe's.
    """
    wrappers = Replacements()

    def attach(driver: str, module: str, class_name: str, names: tuple[str, ...]) -> None:
        import inspect  # slow to load, and most processes of a job never get here

        owner = getattr(sys.modules[module], class_name, object)
        for name in vars(owner).keys() & names:
            wrappers.wrap(owner, name, partial(_call_driver, driver, name), unless=_when_to_skip(name, is_checking))
            wrapper = vars(owner)[name]
            wrapper.__signature__ = inspect.signature(wrapper)  # getfullargspec does not look through a wrapper

    awaited: list[Awaited] = [("mmcv.runner", partial(_install_on_old_mmcv, wrappers))]
    for framework in _FRAMEWORKS:
        for path, names in framework.METHODS.items():
            module, _, class_name = path.rpartition(".")
            awaited.append((module, partial(attach, f"{framework.__name__}.driver", module, class_name, names)))
    try:
        with after_imports(awaited):
            yield
    finally:
        wrappers.restore()


def _call_driver(driver: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Import the driver only now, since it loads the checker, and a launcher imports its framework too."""
    return getattr(importlib.import_module(driver), name)(original, *args, **kwargs)


def _when_to_skip(name: str, is_checking: Callable[[], bool]) -> Callable[[], bool]:
    compiler = getattr(sys.modules.get("torch"), "compiler", None) if name == accelerate.TRACEABLE else None
    is_traced = getattr(compiler, "is_dynamo_compiling", lambda: False)  # new in torch 2.3
    return lambda: is_traced() or not is_checking()


def _install_on_old_mmcv(wrappers: Replacements) -> None:
    """Let a config for mmcv 0.2, which has no hook registry, name SafeOptimizerHook without importing gradsafe."""
    runner = sys.modules["mmcv.runner"]
    if hasattr(runner, "OptimizerHook") and not hasattr(runner, "HOOKS"):
        from gradsafe_plugins.integrations.mm.optimizer_hook import install, uninstall

        install()
        wrappers.after_restoring(uninstall)
