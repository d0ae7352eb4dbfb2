"""What a path means when the layer is laid over the disk.

The layer is a tree of folders that mirrors the disk, and holds all its state there, so that processes share it. A name
in that tree hides the same name on the disk, except that two folders are merged. Each folder may hold two of our own:

  MOVED  a link for each name that was deleted or renamed, which says what part of the disk shows there instead
  SELF   an empty folder that bears the mode and times of its parent, once these differ from the disk's
"""

from __future__ import annotations

import errno
import os
import stat
from typing import Any

from gradsafe_plugins.fix.scratch import real

MOVED, SELF = ".gradsafe-moved", ".gradsafe-self"
NOWHERE = f"{os.devnull}/"  # nothing can be opened below it

_KERNEL = ("/proc", "/sys", "/dev/fd")  # their links mean something only to the kernel
_MAX_LINKS = 40


class Entry:
    """A name in a folder, as the program sees it. There may be no file of that name."""

    __slots__ = ("in_layer", "is_exempt", "mode", "parent", "path", "source", "upper")

    def __init__(self, parent: Entry | None, path: str, upper: str, source: str | None) -> None:
        self.parent = parent or self
        self.path = path  # absolute and without links; empty for the root
        self.upper = upper  # its place in the layer
        self.source = source  # the place on the disk that shows here
        self.mode = 0  # 0 if there is no such file
        self.in_layer = False
        self.is_exempt = False  # changes to it are made on the disk

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def marker(self) -> str:
        return f"{self.parent.upper}/{MOVED}/{os.path.basename(self.path)}"

    @property
    def holder(self) -> str:
        """The file that holds its contents, mode and times."""
        if self.in_layer and self.is_folder:
            places = (f"{self.upper}/{SELF}", self.source_folder)
            return next((place for place in places if place and real.status(place)), self.upper)
        if self.in_layer:
            return self.upper
        if self.source is None:
            raise real.error(errno.ENOENT)
        return self.source or "/"

    @property
    def source_folder(self) -> str | None:
        """The folder on the disk whose files show in this one."""
        path = None if self.source is None else self.source or "/"
        status = real.status(path)
        return path if status and stat.S_ISDIR(status.st_mode) else None


class View:
    """Finds files as the kernel would, had the program's changes been made."""

    def __init__(self, home: str) -> None:
        self.home = home
        self.files = f"{home}/files"
        self.temporary = f"{home}/tmp"
        self.opened: dict[int, tuple[os.stat_result, str]] = {}  # by descriptor, which may have been closed since
        self._root = Entry(None, "", self.files, "")
        self._root.mode, self._root.in_layer = stat.S_IFDIR, True

    def find(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Entry:
        """Raises OSError if a folder on the way is missing. `follow` concerns a link at the end."""
        names = self.absolute(path, dir_fd).rstrip("/").split("/")[::-1]
        entry, links = self._root, 0
        while names:
            name = names.pop()
            if not entry.is_folder:
                raise real.error(errno.ENOTDIR if entry.mode else errno.ENOENT)
            if name in ("", ".", ".."):
                entry = entry.parent if name == ".." else entry
                continue
            entry = self.child(entry, name)
            if entry.path in _KERNEL:
                return self._left_to_kernel(entry, "/".join([entry.path, *names[::-1]]))
            if stat.S_ISLNK(entry.mode) and (names or follow):
                links += 1
                if links > _MAX_LINKS:
                    raise real.error(errno.ELOOP)
                target = self.as_shown(real.readlink(entry.holder))
                names += target.rstrip("/").split("/")[::-1]
                entry = self._root if target.startswith("/") else entry.parent
        return entry

    def child(self, folder: Entry, name: str) -> Entry:
        source = None if folder.source is None else f"{folder.source}/{name}"
        entry = Entry(folder, f"{folder.path}/{name}", f"{folder.upper}/{name}", source)
        status = None
        if folder.is_exempt or entry.path == self.home:
            entry.is_exempt, entry.source = True, entry.path
        elif folder.in_layer:
            marker = f"{folder.upper}/{MOVED}/{name}"
            if real.access(marker, os.F_OK, follow_symlinks=False):  # an exception would cost more
                entry.source = real.readlink(marker)[len(NOWHERE) :] or None
            status = real.status(entry.upper)
            entry.in_layer = status is not None
        status = status or real.status(entry.source)
        entry.mode = status.st_mode if status else 0
        return entry

    def _left_to_kernel(self, top: Entry, path: str) -> Entry:
        entry = Entry(top, path, path, path)
        status = real.status(path)
        entry.is_exempt, entry.mode = True, status.st_mode if status else 0
        return entry

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        text = os.fsdecode(path)
        if not text:
            raise real.error(errno.ENOENT)
        if not text.startswith("/"):
            text = f"{real.getcwd() if dir_fd is None else self.path_of(dir_fd)}/{text}"
        return self.as_shown(text)

    def as_shown(self, path: str) -> str:
        """A place in the layer goes by the name of what it stands for."""
        return path[len(self.files) :] or "/" if f"{path}/".startswith(f"{self.files}/") else path

    def path_of(self, descriptor: int) -> str:
        status, known = os.fstat(descriptor), self.opened.get(descriptor)
        if known and os.path.samestat(known[0], status):
            return known[1]
        return real.readlink(f"/proc/self/fd/{descriptor}").replace(f"/{SELF}", "")

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        slash = "/" * ends_in_slash(path)
        return self.find(path, dir_fd, follow or bool(slash)).holder + slash

    def listing(self, folder: Entry) -> dict[str, os.DirEntry[str] | None]:
        """The names in it, each with what the kernel said about it, if it did."""
        with real.scandir(folder.holder) as entries:  # also raises what the kernel would
            found: dict[str, os.DirEntry[str] | None] = {entry.name: entry for entry in entries}
        if folder.in_layer:
            source = folder.source_folder
            if source and source != folder.holder:
                with real.scandir(source) as entries:
                    found = {entry.name: entry for entry in entries}
            moved = f"{folder.upper}/{MOVED}"
            for name in sorted(real.listdir(moved)) if real.status(moved) else ():
                found[name] = None
                if not self.child(folder, name).mode:
                    del found[name]
            with real.scandir(folder.upper) as entries:
                found.update(sorted((entry.name, entry) for entry in entries))
            found.pop(MOVED, None)
            found.pop(SELF, None)
        if folder.path == os.path.dirname(self.home):
            found.pop(os.path.basename(self.home), None)
        return found


def ends_in_slash(path: Any) -> bool:
    return os.fsdecode(path).endswith("/")
