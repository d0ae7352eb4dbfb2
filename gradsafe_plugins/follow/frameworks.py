"""Waits for the program to import a training framework, and then attaches to it."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from gradsafe_plugins.follow.old_mmcv import install_when_imported


@contextmanager
def attach_when_imported() -> Iterator[None]:
    with install_when_imported():
        yield
