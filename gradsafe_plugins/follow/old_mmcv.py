"""Under `gradsafe run`, a config for mmcv 0.2 can name SafeOptimizerHook without importing gradsafe."""

from __future__ import annotations

import sys
from contextlib import ExitStack, contextmanager
from typing import Iterator

from gradsafe_plugins.import_watch import after_import

_RUNNER = "mmcv.runner"


@contextmanager
def install_when_imported() -> Iterator[None]:
    """Call `mmcv_hooks.install()` if and when the script imports the runner of an mmcv without a hook registry."""
    with ExitStack() as undo:

        def install_if_old() -> None:
            runner = sys.modules[_RUNNER]
            if hasattr(runner, "OptimizerHook") and not hasattr(runner, "HOOKS"):
                from gradsafe_plugins.mmcv_hooks import install, uninstall

                install()
                undo.callback(uninstall)

        with after_import(_RUNNER, install_if_old):
            yield
