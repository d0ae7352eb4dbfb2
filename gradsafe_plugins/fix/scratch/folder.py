"""The temporary folder that holds the layer, as the process that starts the trials sees it."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

from gradsafe_plugins.fix.scratch import real, shared_memory
from gradsafe_plugins.fix.scratch.storage import COPIED, TOUCHED
from gradsafe_plugins.fix.scratch.view import View

_ATTEMPTS = 20


class ScratchFolder:
    """Files put directly in `path` are shared with the trials, and kept between them."""

    def __init__(self) -> None:
        self.path = os.path.realpath(tempfile.mkdtemp(prefix="gradsafe-fix-"))
        self.touched: set[str] = set()  # folders in which a trial wrote, as of the last `reset` or `remove`
        self.reset()

    def reset(self) -> None:
        """Forget what the last trial wrote."""
        view = View(self.path)
        for folder in view.files, view.temporary:
            _remove(folder)
            os.mkdir(folder)
        Path(self.path, COPIED).write_bytes(b"")
        self._read_notes()

    def remove(self) -> None:
        try:
            self._read_notes()
            _remove(self.path)
        except KeyboardInterrupt:  # large checkpoints take a while
            _remove(self.path)
            raise

    def _read_notes(self) -> None:
        shared_memory.remove_noted(self.path)
        notes = Path(self.path, TOUCHED)
        if notes.exists():
            self.touched.update(os.fsdecode(notes.read_bytes()).split("\0")[:-1])
            notes.unlink()


def _remove(folder: str) -> None:
    """A process that was just killed may still finish a write."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return real.remove_tree(folder) if os.path.exists(folder) else None
        except OSError:
            if not attempts_left:
                raise
            time.sleep(0.1)
