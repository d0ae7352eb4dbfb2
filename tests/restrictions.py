"""Gives a process the restrictions of an ordinary user, or of a container.

python restrictions.py "user namespaces landlock volume=data" ARGUMENTS...    runs Python with those arguments

`user` gives up root, `namespaces` and `landlock` forbid them, and `volume=PATH` makes that path a mount point.
Mounts are made in a namespace of the process's own, so nothing changes on the machine.
"""

import ctypes
import errno
import os
import stat
import struct
import sys
from pathlib import Path

UNSHARE = {"x86_64": 272, "aarch64": 97}
LANDLOCK_CREATE_RULESET = 444
NOBODY = 65534
NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
SET_DUMPABLE, SET_SECCOMP, NO_NEW_PRIVILEGES = 4, 22, 38


def call(function, *arguments):
    encoded = (os.fsencode(item) if isinstance(item, (str, Path)) else item for item in arguments)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc[function](*(ctypes.c_long(item) if isinstance(item, int) else item for item in encoded)) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def take_own_mounts():
    user, group = os.getuid(), os.getgid()
    call("unshare", NEW_MOUNTS | (NEW_USERS if user else 0))
    if user:
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    call("mount", "none", "/", None, RECURSIVE | PRIVATE, None)


def is_closed(folder):
    return not folder.stat().st_mode & stat.S_IXOTH and folder.stat().st_uid != NOBODY


def open_the_way_to(folders):
    """Where a closed folder lies above one of these, put an open one in its place that holds nothing else."""
    folders = sorted({Path(folder).resolve() for folder in folders if os.path.isdir(folder)})
    closed = {parent for folder in folders for parent in folder.parents if is_closed(parent)}
    if not closed:
        return
    take_own_mounts()
    descriptors = {folder: os.open(folder, os.O_PATH) for folder in folders if closed & set(folder.parents)}
    mask = os.umask(0o022)
    for path in sorted({*closed, *descriptors}):
        path.mkdir(parents=True, exist_ok=True)
        if path in closed:
            call("mount", "tmpfs", path, "tmpfs", 0, "mode=755")
        else:
            call("mount", f"/proc/self/fd/{descriptors[path]}", path, None, BIND | RECURSIVE, None)
    os.umask(mask)
    os.chdir(os.getcwd())


def become_nobody():
    checkout = Path(__file__).resolve().parent.parent
    open_the_way_to([sys.prefix, sys.base_prefix, checkout, os.getcwd(), *sys.path])
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    call("prctl", SET_DUMPABLE, 1, 0, 0, 0)  # a change of user hides the process's own files in /proc


def forbid(number, error):
    """Make a system call fail with that error."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("prctl", SET_SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code)))


def restrict(names):
    for path in (name.partition("=")[2] for name in names if name.startswith("volume=")):
        take_own_mounts()
        call("mount", path, path, None, BIND, None)
    if "user" in names and os.getuid() == 0:
        become_nobody()
    if "namespaces" in names:
        forbid(UNSHARE[os.uname().machine], errno.EPERM)  # as Docker's default profile does
    if "landlock" in names:
        forbid(LANDLOCK_CREATE_RULESET, errno.ENOSYS)  # as an old kernel does


if __name__ == "__main__":
    restrict(sys.argv[1].split())
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
