"""This module contains a trial in Linux namespaces, with overlays on some folders and all other files read-only."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import signal
import socket
import struct
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Collection

from gradsafe_plugins.fix.containment import kernel
from gradsafe_plugins.fix.containment.project_copy import LARGE_FILE_BYTES

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x41


def enter(home: str, layers: str, folders: Collection[str], is_offline: bool) -> None:
    """Make all but `home` read-only, and overlay `folders` so that changes go to `layers`. Return in a grandchild."""
    table = [line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    mounts = {os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point)) for point in table}
    servers = re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes()))
    _unshare(_NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | _NEW_NETWORK * is_offline)
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)
    _mount(home, home, flags=_BIND)
    _set_read_only("/", True)
    _set_read_only(home, False)
    os.chdir(home)
    layers = os.path.basename(layers)
    try:
        _overlay(_new_folder(layers), _new_folder(layers), layers)
    except OSError:  # `layers` is on NFS or on a container's overlay, which cannot store an overlay's changes
        _mount("tmpfs", layers, "tmpfs")
    memory = _new_folder(layers)
    _mount("tmpfs", memory, "tmpfs")
    _overlay("/dev/shm", "/dev/shm", memory)
    for folder in sorted(folders, key=len):
        if os.statvfs(folder).f_flag & os.ST_RDONLY:
            _cover(folder, layers, mounts)
    _mount(".", home, flags=_BIND)

    if is_offline:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for path in {*servers, *mounts}:  # a read-only mount does not close a Unix socket, such as Docker's or SSH's
            with suppress(OSError):
                if Path(path).is_socket():
                    _mount(os.devnull, path, flags=_BIND)

    # The forks come last, since LLVM's OpenMP then writes a file to /dev/shm that is named after the new process id.
    if first := os.fork():
        kernel.exit_with(first)
    kernel.set_option(kernel.PARENT_DEATH_SIGNAL, signal.SIGKILL)
    _mount("proc", "/proc", "proc")
    if trial := os.fork():  # PID 1 of a namespace ignores signals, and its exit kills all other processes there
        kernel.exit_with(trial)


def _unshare(kinds: int) -> None:
    user, group = os.getuid(), os.getgid()
    try:
        kernel.call("unshare", kinds)  # try without a user namespace, where root cannot write to others' files
    except PermissionError:
        kernel.call("unshare", kinds | _NEW_USERS)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)


def _cover(folder: str, layers: str, mounts: Collection[str], target: str | None = None) -> None:
    """Put an overlay on a folder. An overlay hides mounts below it, so a folder with any is rebuilt entry by entry."""
    if not any(mount != folder and mount.startswith(os.path.join(folder, "")) for mount in mounts):
        return _overlay(folder, target or folder, layers)
    rebuilt = _new_folder(layers)
    for entry in os.scandir(folder):
        place = Path(rebuilt, entry.name)
        with suppress(PermissionError):  # the trial could not have read it either
            if entry.is_symlink() or (entry.is_file() and entry.stat().st_size < LARGE_FILE_BYTES):
                shutil.copy2(entry, place, follow_symlinks=False)
                continue
            place.mkdir() if entry.is_dir() else place.touch()
            if entry.is_dir() and entry.path not in mounts:
                _cover(entry.path, layers, mounts, str(place))
            else:
                _mount(entry.path, str(place), flags=_BIND | _RECURSIVE)
    _mount(rebuilt, target or folder, flags=_BIND | _RECURSIVE)
    if folder == "/":  # a mount there takes effect only for a process that moves into it
        os.chroot("/..")


def _overlay(folder: str, target: str, layers: str) -> None:
    lower = os.open(folder, os.O_PATH)  # a comma or a colon in its name would end the option
    options = f"lowerdir=/proc/self/fd/{lower},upperdir={_new_folder(layers)},workdir={_new_folder(layers)},userxattr"
    try:
        _mount("overlay", target, "overlay", options=options)
    finally:
        os.close(lower)


def _new_folder(parent: str) -> str:
    """Make a folder and return its relative path, which still works after a mount has covered the working folder."""
    path = f"{parent}/{uuid.uuid4().hex}"
    os.mkdir(path)
    return path


def _mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    kernel.call("mount", source, target, kind, flags, options)


def _set_read_only(path: str, is_on: bool) -> None:
    attributes = struct.pack("4Q", is_on, not is_on, 0, 0)
    kernel.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))
