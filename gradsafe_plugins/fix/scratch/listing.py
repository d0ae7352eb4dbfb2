"""`os.listdir` and `os.scandir` under the layer."""

from __future__ import annotations

import os
import stat
from typing import Any, Iterator

from gradsafe_plugins.fix.scratch.view import Entry, View


def listdir(view: View, path: Any = None) -> list[Any]:
    names = view.listing(_folder(view, path))
    return list(map(os.fsencode, names) if _is_bytes(path) else names)


def scandir(view: View, path: Any = None) -> Scan:
    folder = _folder(view, path)
    encode = os.fsencode if _is_bytes(path) else str
    prefix = "" if isinstance(path, int) else os.path.join("." if path is None else os.fsdecode(path), "")
    return Scan(
        ScannedEntry(encode(name), encode(prefix + name), f"{folder.path}/{name}", known)
        for name, known in view.listing(folder).items()
    )


def _folder(view: View, path: Any) -> Entry:
    return view.find(view.path_of(path) if isinstance(path, int) else "." if path is None else path)


def _is_bytes(path: Any) -> bool:
    return path is not None and not isinstance(path, int) and isinstance(os.fspath(path), bytes)


class Scan:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[ScannedEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> Scan:
        return self

    def __next__(self) -> ScannedEntry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


class ScannedEntry:
    """Passes for an `os.DirEntry`, which cannot be made from Python and would follow links past the layer."""

    __slots__ = ("_absolute", "_known", "_statuses", "name", "path")
    __class__ = os.DirEntry  # type: ignore[assignment]

    def __init__(self, name: Any, path: Any, absolute: str, known: os.DirEntry[str] | None) -> None:
        self.name, self.path, self._absolute, self._known = name, path, absolute, known
        self._statuses: dict[bool, os.stat_result] = {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._statuses:
            self._statuses[follow_symlinks] = os.stat(self._absolute, follow_symlinks=follow_symlinks)
        return self._statuses[follow_symlinks]

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return self._known.is_symlink() if self._known else self._kind(False) == stat.S_IFLNK

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._known and not self._known.is_symlink():
            return self._known.is_dir()
        return self._kind(follow_symlinks) == stat.S_IFDIR

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._known and not self._known.is_symlink():
            return self._known.is_file()
        return self._kind(follow_symlinks) == stat.S_IFREG

    def is_junction(self) -> bool:
        return False

    def _kind(self, follow: bool) -> int:
        try:
            return stat.S_IFMT(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return 0
