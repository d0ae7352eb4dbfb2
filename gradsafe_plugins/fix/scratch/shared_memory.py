"""Named memory and semaphores outlive a trial, since the process that would remove them is killed with it."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

_NOTES = "shared"


def note_memory(home: str, shared_memory: Any) -> None:
    start = shared_memory.SharedMemory.__init__

    def __init__(memory: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        start(memory, name, create, *args, **kwargs)
        if create:
            _note(home, memory.name)

    shared_memory.SharedMemory.__init__ = __init__


def note_semaphores(home: str, resource_tracker: Any) -> None:
    original = resource_tracker.register

    def register(name: str, rtype: str) -> None:
        original(name, rtype)
        if rtype == "semaphore":
            _note(home, f"sem.{name.lstrip('/')}")

    resource_tracker.register = register


def _note(home: str, name: str) -> None:
    with open(f"{home}/{_NOTES}", "ab") as notes:
        notes.write(os.fsencode(f"{name}\0"))


def remove_noted(home: str) -> None:
    """Where they are files, as on Linux."""
    notes = Path(home, _NOTES)
    if notes.exists():
        for name in os.fsdecode(notes.read_bytes()).split("\0")[:-1]:
            with suppress(OSError):
                os.unlink(f"/dev/shm/{name}")
        notes.unlink()
