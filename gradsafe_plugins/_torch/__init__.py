"""Every private name and version branch of torch's that gradsafe relies on, and the self-test that probes them.

Importing these modules must succeed whatever torch has renamed. `self_test` then says what may be used.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])


class Unsupported(Exception):
    """A private part of this torch is missing, or does not behave as gradsafe needs."""


def require(holds: object, what: str) -> None:
    """For a probe of the self-test. `what` completes the reason that `gradsafe doctor` prints."""
    if not holds:
        raise Unsupported(f"expected {what}")


def find(module: str, name: str) -> Any:
    """None if this torch lacks it."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
