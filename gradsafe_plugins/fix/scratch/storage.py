"""The steps from which changes to the layer are made: making room for a file, copying it in, hiding it."""

from __future__ import annotations

import errno
import os
import stat
import threading
from contextlib import contextmanager, suppress
from typing import Iterator

from gradsafe_plugins.fix.scratch import real
from gradsafe_plugins.fix.scratch.view import NOWHERE, SELF, Entry

MAX_COPIED_BYTES = 2 * 10**9  # in one run
COPIED, TOUCHED = "copied", "touched"


class TooLargeError(OSError):
    """A file cannot be updated in the layer, since that would take too large a copy."""


class Storage:
    """The layer's files. Call its methods while `locked`."""

    def __init__(self, home: str) -> None:
        self._home = home
        self._holders: set[tuple[int, int]] = set()  # process and thread
        self._noted: set[str] = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Against other threads and processes. A signal handler or a finalizer may come in again."""
        import fcntl  # not on Windows

        me = os.getpid(), threading.get_ident()
        if me in self._holders:
            yield
            return
        lock = real.open_descriptor(f"{self._home}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            self._holders.add(me)
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if another thread forked meanwhile
            self._holders.discard(me)
            os.close(lock)

    def note(self, folder: Entry) -> None:
        """Where the program writes, code that we cannot contain is likely to write too."""
        if folder.path not in self._noted:
            self._noted.add(folder.path)
            with real.open_stream(f"{self._home}/{TOUCHED}", "ab") as notes:
                notes.write(os.fsencode(f"{folder.path or '/'}\0"))

    def mirror(self, folder: Entry) -> None:
        """Give a folder its place in the layer, which changes nothing that the program sees."""
        if not folder.in_layer:
            self.mirror(folder.parent)
            with suppress(FileExistsError):
                real.mkdir(folder.upper, 0o700)
            folder.in_layer = True

    def admit_change(self, entry: Entry) -> None:
        """Before a name is added to its folder, or taken from it."""
        if not real.access(entry.parent.holder, os.W_OK | os.X_OK):
            raise real.error(errno.EACCES)
        if not entry.is_exempt:
            real.utime(self.own(entry.parent))  # imports look at this time to find a new module
            self.note(entry.parent)

    def own(self, entry: Entry, size: int | None = None) -> str:
        """A file that may be changed in its stead. Only its first `size` bytes are needed."""
        if entry.is_exempt or (entry.in_layer and not entry.is_folder):
            return entry.holder
        self.mirror(entry if entry.is_folder else entry.parent)
        holder = entry.holder
        status = real.lstat(holder)
        copy = f"{entry.upper}/{SELF}" if entry.is_folder else entry.upper
        if holder == copy:
            return copy
        if stat.S_ISLNK(entry.mode):
            real.symlink(real.readlink(holder), copy)
        elif entry.is_folder:
            real.mkdir(copy)
        elif stat.S_ISREG(entry.mode):
            self._copy(holder, copy, status.st_size if size is None else min(size, status.st_size))
            self.note(entry.parent)
        else:
            raise real.error(errno.EPERM)
        if not stat.S_ISLNK(entry.mode):
            real.chmod(copy, stat.S_IMODE(status.st_mode))
        real.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
        entry.in_layer = True
        return copy

    def _copy(self, source: str, copy: str, size: int) -> None:
        with real.open_stream(f"{self._home}/{COPIED}", "a+") as sizes:
            sizes.seek(0)
            if size and size + sum(map(int, sizes)) > MAX_COPIED_BYTES:
                raise TooLargeError(
                    errno.EFBIG,
                    f"gradsafe fix copies files opened for update, up to {MAX_COPIED_BYTES / 1e9:g} GB a run. "
                    "Open this one read-only, or use a smaller one",
                )
            sizes.write(f"{size}\n" if size else "")
        partial = f"{self._home}/partial"  # readers take no lock
        with real.open_stream(partial, "wb") as output, real.open_stream(source if size else os.devnull, "rb") as data:
            while chunk := data.read(min(size, 2**20)):
                size -= output.write(chunk)
        real.rename(partial, copy)

    def show(self, entry: Entry, source: str | None) -> None:
        """Let this place on the disk show under the entry's name, or nothing."""
        if source is None and not real.status(entry.source):
            return
        with suppress(FileExistsError):
            real.mkdir(os.path.dirname(entry.marker), 0o700)
        # A link that leads nowhere, so that nothing can write through it.
        real.symlink(NOWHERE + (source or ""), f"{self._home}/marker")
        real.rename(f"{self._home}/marker", entry.marker)

    def remove(self, entry: Entry) -> None:
        self.show(entry, None)
        if entry.in_layer:
            (real.remove_tree if entry.is_folder else real.unlink)(entry.upper)
