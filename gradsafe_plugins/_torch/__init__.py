"""This package holds every private name of torch's that gradsafe uses, and every branch on torch's version.

The other packages call these modules in place of torch's internals. Importing them must succeed whatever a new torch
has renamed; `self_test` then finds out which features still work.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch

RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])


class Unsupported(Exception):
    """A private part of this torch is missing, or does not behave as gradsafe needs."""


def require(holds: object, what: str) -> None:
    """Fail a probe of the self-test unless `holds` is true. `gradsafe doctor` prints "expected" and then `what`."""
    if not holds:
        raise Unsupported(f"expected {what}")


def find(module: str, name: str) -> Any:
    """Return an attribute of a module, or None if this torch lacks either."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None
