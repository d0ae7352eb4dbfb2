"""Names the line that overwrote a tensor saved for backward, and keeps training with exact gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.report.model import Finding, Report, Site
from gradsafe_plugins.settings import Settings

if TYPE_CHECKING:
    from gradsafe_plugins.checker import Checker

__version__ = "0.2.0"
__all__ = ["Checker", "Finding", "GradSafeError", "Report", "Settings", "Site"]


def __getattr__(name: str) -> Any:
    # Commands that only read a report should not wait for torch to load.
    if name == "Checker":
        from gradsafe_plugins.checker import Checker

        return Checker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
