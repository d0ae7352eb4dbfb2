"""This module contains a trial with Landlock, which needs no privilege. The trial may write only below some folders.

A seccomp filter refuses what Landlock lets through: metadata changes, writes to existing /dev/shm files, connections.
Landlock filters only by TCP port, and so cannot tell torch.distributed's own TCPStore from a remote server. The kernel
therefore holds each of these system calls until a parent process has judged it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import socket
import struct
import threading
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from gradsafe_plugins.fix.containment import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CREATE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_OWN_SIGNALS_ONLY = 2
SHARED_MEMORY = os.path.realpath("/dev/shm") + "/"

# Each CPU type has its AUDIT_ARCH, then its system call numbers for sockets, metadata and contents. Metadata calls are
# grouped by their first arguments: a path, a descriptor, or a descriptor and a path.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        {"seccomp": [317], "connect": [42], "sendto": [44], "sendmsg": [46], "bind": [49, 50]},
        {"path": [76, 90, 92, 94, 132, 188, 189, 197, 198, 235], "fd": [91, 93, 190, 199], "at": [260, 261, 268, 280]},
        {"openat": [257], "unlink": [84, 85, 87], "unlinkat": [263], "rename": [82], "renameat": [264, 316]},
    ),
    "aarch64": (
        0xC00000B7,
        {"seccomp": [277], "connect": [203], "sendto": [206], "sendmsg": [211], "bind": [200, 201]},
        {"path": [5, 6, 14, 15, 45], "fd": [7, 16, 52, 55], "at": [53, 54, 88]},
        {"openat": [56], "unlinkat": [35], "renameat": [38, 276]},
    ),
}
_NEWER_AT_CALLS = dict.fromkeys([452, 463, 466], "at")  # these have the same numbers on every machine
# Each pair holds the argument positions of a descriptor and a path. Position 6 means the working folder, and 7 no path.
_METADATA = {"path": [(6, 0)], "fd": [(0, 7)], "at": [(0, 1)]}
_CONTENTS = {"openat": [(0, 1)], "unlink": [(6, 0)], "unlinkat": [(0, 1)]}
_CONTENTS.update(rename=[(6, 0), (6, 1)], renameat=[(0, 1), (2, 3)])
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_AT_FDCWD, _LISTENING = -100, "0A"


def enter(folders: Sequence[str], is_offline: bool) -> None:
    """Allow writes only below `folders`. This function returns in a child process."""
    version = kernel.call("syscall", _CREATE_RULESET, None, 0, 1)
    overwriting = _WRITE_FILE | _TRUNCATE * (version >= 3)
    writing = overwriting | _CREATE_AND_REMOVE | _MOVE * (version >= 2)
    attributes = struct.pack("3Q", writing, 0, _OWN_SIGNALS_ONLY * (version >= 6))
    rules = kernel.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    writable = [*folders, SHARED_MEMORY]
    # The CUDA driver opens its devices for writing, and names its threads through /proc.
    devices = [path for path in Path("/dev").iterdir() if not path.is_symlink() and path.name != "shm"]
    usable = ["/proc", *(str(path) for path in devices if path.is_char_device() or path.is_dir())]
    for path, rights in {**dict.fromkeys(usable, overwriting), **dict.fromkeys(writable, writing)}.items():
        descriptor = os.open(path, os.O_PATH)
        kernel.call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    kernel.set_option(kernel.NO_NEW_PRIVILEGES)
    kernel.call("syscall", _RESTRICT_SELF, rules, 0)
    os.close(rules)
    supervise(folders, is_offline)


def supervise(writable: Sequence[str], is_offline: bool) -> None:
    """Fork, and return in the child. This process judges the child's system calls until the child ends."""
    architecture, sockets, metadata, contents = _MACHINES[os.uname().machine]
    groups = {**metadata, **contents, **(sockets if is_offline else {}), "seccomp": []}
    kinds = {**_NEWER_AT_CALLS, **{number: kind for kind, numbers in groups.items() for number in numbers}}
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(kinds) + 4, architecture), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, 0, 2, contents["openat"][0]), (_LOAD, 0, 0, 32)]  # load flags, to let reads pass
    steps += [(_JUMP_IF_SET, len(kinds) + 1, len(kinds), os.O_WRONLY | os.O_RDWR)]
    steps += [(_JUMP_IF_EQUAL, len(kinds) - index, 0, number) for index, number in enumerate(kinds)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    judge = _Supervisor(kinds, writable)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = kernel.call("syscall", sockets["seccomp"][0], _SET_FILTER, _NEW_LISTENER, program)
    if child := os.fork():
        threading.Thread(target=judge.answer, args=[listener], daemon=True).start()
        kernel.exit_with(child)
    os.close(listener)


class _Supervisor:
    """A _Supervisor judges each held system call: an errno refuses it, 0 skips it, and None lets it run."""

    def __init__(self, kinds: dict[int, str], writable: Sequence[str]) -> None:
        self._kinds = kinds
        self._writable = (*(f"{folder}/" for folder in writable), "/memfd:")
        self._old = tuple(f"{SHARED_MEMORY}{name}/" for name in os.listdir(SHARED_MEMORY))
        self._own_sockets: set[str] = set()  # the inodes of the sockets that the trial has bound or listens on

    def answer(self, listener: int) -> None:
        while True:
            with suppress(OSError):  # a signal has interrupted the caller
                request = fcntl.ioctl(listener, _RECEIVE, bytes(80))
                identity, thread, number, *arguments = struct.unpack("QI4xi12x6Q", request)
                try:
                    error = self._verdict(f"/proc/{thread}", self._kinds[number], [*arguments, _AT_FDCWD, 0])
                except (OSError, ValueError, OverflowError, struct.error):
                    error = errno.EACCES
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, -(error or 0), error is None))

    def _verdict(self, process: str, kind: str, arguments: list[int]) -> int | None:
        def read(address: int, size: int) -> bytes:
            with open(f"{process}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address) if address else b""

        def opened(position: int) -> str:
            descriptor = ctypes.c_int(arguments[position]).value
            return os.readlink(f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}")

        for folder, address in {**_METADATA, **_CONTENTS}.get(kind, ()):
            name = os.fsdecode(read(arguments[address], 4096).partition(b"\0")[0]).replace("/proc/self", process)
            path = os.path.join(opened(folder), name)
            real = f"{os.path.realpath(path)}/"
            is_foreign = real.startswith(self._old) or (kind in _METADATA and not real.startswith(SHARED_MEMORY))
            if is_foreign and not real.startswith(self._writable):
                return 0 if kind in _METADATA and os.path.islink(path) else errno.EACCES  # `cp -a` touches links
        if kind == "bind":
            self._own_sockets.add(opened(0)[len("socket:[") : -1])
        if kind not in ("connect", "sendto", "sendmsg"):
            return None
        if kind == "sendmsg":
            return self._verdict_on_address(read(*struct.unpack("QI", read(arguments[1], 12))))
        return self._verdict_on_address(read(*(arguments[1:3] if kind == "connect" else arguments[4:6])))

    def _verdict_on_address(self, address: bytes) -> int | None:
        """Allow a connection only to a socket on this machine that the trial itself has opened."""
        family = struct.unpack_from("H", address)[0] if address else socket.AF_UNSPEC
        if family == socket.AF_UNIX:
            name = address[2:].partition(b"\0")[0] or address[2:].replace(b"\0", b"@")
            servers = {row[6] for row in _rows("unix") if " ".join(row[7:]) == os.fsdecode(name)} - {"0"}
            return None if servers & self._own_sockets else errno.ECONNREFUSED
        if family not in (socket.AF_INET, socket.AF_INET6):
            return None
        host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
        if host not in ("::", "::1", "0.0.0.0") and not host.startswith(("127.", "::ffff:127.")):
            return errno.ENETUNREACH
        rows = [*(row for row in _rows("tcp", "tcp6") if row[3] == _LISTENING), *_rows("udp", "udp6")]
        servers = {row[9] for row in rows if row[1].endswith(f":{address[2:4].hex().upper()}")}
        return None if servers and servers <= self._own_sockets else errno.ECONNREFUSED


def _rows(*tables: str) -> list[list[str]]:
    paths = filter(Path.exists, (Path("/proc/net", table) for table in tables))
    return [line.split() for path in paths for line in os.fsdecode(path.read_bytes()).splitlines()[1:]]
