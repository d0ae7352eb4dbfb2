"""The file functions as they were before the layer went in. The layer itself reaches the disk only through these."""

from __future__ import annotations

import io
import os
from os import (
    access,
    chdir,
    chmod,
    getcwd,
    link,
    listdir,
    lstat,
    mkdir,
    readlink,
    rename,
    rmdir,
    scandir,
    stat,
    symlink,
    truncate,
    unlink,
    utime,
)

__all__ = ["access", "chdir", "chmod", "getcwd", "link", "listdir", "lstat", "mkdir", "readlink", "rename", "rmdir"]
__all__ += ["scandir", "stat", "symlink", "truncate", "unlink", "utime"]

open_descriptor, open_stream = os.open, io.open
FileIO = io.FileIO


def status(path: str | None) -> os.stat_result | None:
    """None if nothing is there. A link is not followed."""
    try:
        return None if path is None else lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def make_folders(path: str) -> None:
    if status(path) is None:
        make_folders(os.path.dirname(path))
        try:  # noqa: SIM105
            mkdir(path)
        except FileExistsError:
            pass  # another process was faster


def remove_tree(path: str) -> None:
    """Whatever its permissions are, and without following a link."""
    chmod(path, 0o700)
    with scandir(path) as entries:
        for entry in list(entries):
            (remove_tree if entry.is_dir(follow_symlinks=False) else unlink)(entry.path)
    rmdir(path)


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
