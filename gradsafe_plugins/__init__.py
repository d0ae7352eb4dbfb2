"""gradsafe names the line that overwrote a tensor saved for backward, and keeps training with exact gradients.

PYTEST_DONT_REWRITE: under `gradsafe run`, pytest finds this package imported already, and would warn of that.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker
    from gradsafe_plugins.errors import GradSafeError
    from gradsafe_plugins.report.model import Finding, Report, Site
    from gradsafe_plugins.settings import Settings

__version__ = "0.3.0"
__all__ = ["Checker", "Finding", "GradSafeError", "Report", "Settings", "Site"]

_HOMES = {
    "Checker": "checker",
    "GradSafeError": "errors",
    "Settings": "settings",
    **dict.fromkeys(["Finding", "Report", "Site"], "report.model"),
}


def __getattr__(name: str) -> Any:
    # Every Python process of a job imports this package, and most of them never train.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in ("errors", "settings", "report"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext gradsafe_plugins`."""
    unload_ipython_extension(shell)
    importlib.import_module(f"{__name__}.integrations.notebook.extension").Extension(shell).load()


def unload_ipython_extension(shell: Any) -> None:
    importlib.import_module(f"{__name__}.integrations.notebook.extension").Extension.unload_from(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
