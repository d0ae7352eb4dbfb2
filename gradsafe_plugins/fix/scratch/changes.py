"""Each way to change a file, done in the layer, with the errors that the kernel would give."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from typing import Any, Callable

from gradsafe_plugins.fix.scratch import caches, real
from gradsafe_plugins.fix.scratch.storage import Storage, TooLargeError
from gradsafe_plugins.fix.scratch.view import SELF, Entry, View, ends_in_slash

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_UNNAMED = getattr(os, "O_TMPFILE", -1)


class Layer(View):
    """The disk as one trial sees and changes it. Methods named as in `os` take the same arguments."""

    def __init__(self, home: str) -> None:
        super().__init__(home)
        self._storage = Storage(home)

    def _target(self, path: Any, dir_fd: int | None = None, follow: bool = False) -> Entry:
        entry = self.find(path, dir_fd, follow)
        is_as_on_disk = entry.source == entry.path and (entry.is_folder or not entry.in_layer)
        if is_as_on_disk and not entry.is_exempt and caches.is_being_filled(entry.path):
            real.make_folders(entry.parent.path or "/")
            entry.is_exempt, entry.in_layer = True, False
        return entry

    def _new(self, entry: Entry) -> str:
        """Where to create it."""
        if entry.is_exempt:
            return entry.path
        if entry.mode:
            raise real.error(errno.EEXIST)
        self._storage.admit_change(entry)
        return entry.upper

    def for_writing(self, path: Any, flags: int, dir_fd: int | None = None) -> str:
        """The file to open in its stead."""
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        with self._storage.locked():
            if flags & os.O_CREAT and ends_in_slash(path):
                self.find(path, dir_fd, follow=False)
                raise real.error(errno.EISDIR)
            entry = self._target(path, dir_fd, follow=not (is_exclusive or flags & os.O_NOFOLLOW))
            if entry.is_exempt:
                return entry.path
            if not entry.mode and not flags & os.O_CREAT:
                raise real.error(errno.ENOENT)
            if is_exclusive or not entry.mode:
                return self._new(entry)
            if entry.is_folder:
                raise real.error(errno.EISDIR)
            if ends_in_slash(path):
                raise real.error(errno.ENOTDIR)
            if stat.S_ISLNK(entry.mode):
                raise real.error(errno.ELOOP)
            if not stat.S_ISREG(entry.mode):
                return entry.holder  # a device or a pipe
            if not entry.in_layer and not real.access(entry.holder, os.W_OK):
                raise real.error(errno.EACCES)
            return self._storage.own(entry, 0 if flags & os.O_TRUNC else None)

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & _UNNAMED == _UNNAMED:
            real.stat(self.for_reading(path, dir_fd))
            return real.open_descriptor(self.temporary, flags, mode)
        if flags & WRITING:
            # Not under the lock, since opening a pipe waits for its reader.
            return real.open_descriptor(self.for_writing(path, flags, dir_fd), flags, mode)
        slash = "/" * ends_in_slash(path)
        entry = self.find(path, dir_fd, follow=bool(slash) or not flags & os.O_NOFOLLOW)
        descriptor = real.open_descriptor(entry.holder + slash, flags, mode)
        self.opened[descriptor] = os.fstat(descriptor), entry.path or "/"
        return descriptor

    def truncate(self, path: Any, length: int) -> None:
        if not isinstance(path, int):
            path = self.for_writing(path, os.O_WRONLY | (os.O_TRUNC if length == 0 else 0))
        real.truncate(path, length)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with self._storage.locked():
            entry = self._target(path, dir_fd)
            if entry.is_exempt:
                return real.mkdir(entry.path, mode)
            if entry.is_folder:
                self._storage.note(entry)
            real.mkdir(self._new(entry), 0o700)
            real.mkdir(f"{entry.upper}/{SELF}", mode)

    def create(self, make: Callable[[str], None], path: Any, dir_fd: int | None) -> None:
        """A link, a pipe or a device."""
        with self._storage.locked():
            entry = self._target(path, dir_fd)
            if ends_in_slash(path) and not entry.mode:
                raise real.error(errno.ENOENT)
            make(self._new(entry))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        self.create(lambda place: real.symlink(src, place), dst, dir_fd)

    def link(
        self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, follow_symlinks: bool = False
    ) -> None:
        def make(place: str) -> None:
            if old.is_folder:
                raise real.error(errno.EPERM)
            try:
                real.link(self._storage.own(old), place, follow_symlinks=False)
            except TooLargeError:
                new = self._target(dst, dst_dir_fd)
                if new.is_exempt:
                    raise
                self._storage.show(new, old.source)

        with self._storage.locked():
            real.lstat(self.for_reading(src, src_dir_fd, follow_symlinks))
            old = self._target(src, src_dir_fd, follow_symlinks)
            self.create(make, dst, dst_dir_fd)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self._storage.locked():
            entry = self._target(path, dir_fd)
            if entry.is_exempt:
                return real.unlink(entry.path)
            if not entry.mode or entry.is_folder or ends_in_slash(path):
                raise real.error(errno.EISDIR if entry.is_folder else errno.ENOTDIR if entry.mode else errno.ENOENT)
            self._storage.admit_change(entry)
            self._storage.remove(entry)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self._storage.locked():
            entry = self._target(path, dir_fd)
            if entry.is_exempt:
                return real.rmdir(entry.path)
            if not entry.is_folder:
                raise real.error(errno.ENOTDIR if entry.mode else errno.ENOENT)
            if _last_name(path) == ".":
                raise real.error(errno.EINVAL)
            self._require_empty(entry)
            self._storage.admit_change(entry)
            self._storage.remove(entry)

    def _require_empty(self, folder: Entry) -> None:
        if self.listing(folder):
            raise real.error(errno.ENOTEMPTY)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        """Nothing is copied, however large the file or folder is."""
        with self._storage.locked():
            old, new = self._target(src, src_dir_fd), self._target(dst, dst_dir_fd)
            if old.is_exempt and new.is_exempt:
                return real.rename(old.path, new.path)
            if {_last_name(src), _last_name(dst)} & {".", ".."}:
                raise real.error(errno.EBUSY)
            if not old.mode:
                raise real.error(errno.ENOENT)
            if not old.is_folder and (ends_in_slash(src) or ends_in_slash(dst)):
                raise real.error(errno.ENOTDIR)
            if new.mode and os.path.samestat(real.lstat(old.holder), real.lstat(new.holder)):
                return
            self._check_move(old, new)
            self._storage.admit_change(old)
            self._storage.admit_change(new)
            if new.is_exempt:
                real.rename(self._storage.own(old), new.path)
            else:
                if new.in_layer and (new.is_folder or not (old.in_layer or old.is_exempt)):
                    self._storage.remove(new)
                if old.in_layer or old.is_exempt:
                    real.rename(old.upper if old.in_layer else old.path, new.upper)
                shows_disk = not old.is_exempt and (old.source_folder if old.in_layer else True)
                self._storage.show(new, old.source if shows_disk else None)
            if not old.is_exempt:
                self._storage.show(old, None)

    def _check_move(self, old: Entry, new: Entry) -> None:
        if new.path.startswith(f"{old.path}/"):
            raise real.error(errno.EINVAL)
        if old.path.startswith(f"{new.path}/"):
            raise real.error(errno.ENOTEMPTY)
        if new.mode and old.is_folder != new.is_folder:
            raise real.error(errno.ENOTDIR if old.is_folder else errno.EISDIR)
        if new.is_folder:
            self._require_empty(new)
        if old.is_folder and new.is_exempt:
            raise real.error(errno.EXDEV)  # as between two disks: shutil.move copies instead

    def set_attribute(self, change: Callable[[Any], None], path: Any, dir_fd: int | None, follow: bool) -> None:
        """A mode, an owner or a time. That is not worth refusing a file for, so one too large keeps what it has."""
        if isinstance(path, int):
            if _is_open_for_writing(path):  # so it is in the layer already
                return change(path)
            path = self.path_of(path)
        with self._storage.locked(), suppress(TooLargeError):
            real.lstat(self.for_reading(path, dir_fd, follow))
            entry = self._target(path, dir_fd, follow or ends_in_slash(path))
            if entry.is_folder or stat.S_ISREG(entry.mode) or stat.S_ISLNK(entry.mode) or entry.in_layer:
                change(self._storage.own(entry))

    def for_entering(self, path: Any) -> str:
        """A folder that can be a process's working folder in its stead."""
        entry = self.find(self.path_of(path) if isinstance(path, int) else path)
        if not entry.is_folder or entry.source_folder == (entry.path or "/"):
            return entry.source_folder or entry.holder
        with self._storage.locked():
            self._storage.mirror(entry)
        return entry.upper

    def for_filling(self, path: Any) -> str:
        """A folder in which native code can create files in its stead."""
        with self._storage.locked():
            entry = self._target(path, follow=True)
            if entry.is_exempt:
                return entry.path
            if not entry.is_folder:
                raise real.error(errno.ENOTDIR if entry.mode else errno.ENOENT)
            self._storage.mirror(entry)
        return entry.upper


def _is_open_for_writing(descriptor: int) -> bool:
    import fcntl  # not on Windows

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & WRITING)


def _last_name(path: Any) -> str:
    return os.path.basename(os.fsdecode(path).rstrip("/"))
