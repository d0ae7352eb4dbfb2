"""Refuses what Landlock lets through: changes to a file's mode, owner or times, and connections to other programs.

Landlock knows TCP ports at best, and so cannot tell a process group's own store from a server elsewhere. The kernel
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

# For each machine: its AUDIT_ARCH, then the numbers of system calls. Those that change a file's metadata are grouped by
# their first arguments: a path, a descriptor, or a descriptor and a path.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        {"seccomp": [317], "connect": [42], "sendto": [44], "sendmsg": [46], "bind": [49, 50]},
        {"path": [76, 90, 92, 94, 132, 188, 189, 197, 198, 235], "fd": [91, 93, 190, 199], "at": [260, 261, 268, 280]},
    ),
    "aarch64": (
        0xC00000B7,
        {"seccomp": [277], "connect": [203], "sendto": [206], "sendmsg": [211], "bind": [200, 201]},
        {"path": [5, 6, 14, 15, 45], "fd": [7, 16, 52, 55], "at": [53, 54, 88]},
    ),
}
_NEWER_AT_CALLS = dict.fromkeys([452, 463, 466], "at")  # these have the same numbers on every machine
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_AT_FDCWD, _LISTENING = -100, "0A"


def supervise(writable: Sequence[str], is_offline: bool) -> None:
    """Returns in a child, whose system calls this process judges until the child ends."""
    architecture, sockets, files = _MACHINES[os.uname().machine]
    groups = {**files, **(sockets if is_offline else {}), "seccomp": []}
    kinds = {**_NEWER_AT_CALLS, **{number: kind for kind, numbers in groups.items() for number in numbers}}
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(kinds) + 1, architecture), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(kinds) - index, 0, number) for index, number in enumerate(kinds)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = kernel.call("syscall", sockets["seccomp"][0], _SET_FILTER, _NEW_LISTENER, program)
    if child := os.fork():
        threading.Thread(target=_Judge(kinds, writable).answer, args=[listener], daemon=True).start()
        kernel.exit_with(child)
    os.close(listener)


class _Judge:
    """Answers the kernel. A verdict is an error number, 0 to skip the call, or None to let it go on."""

    def __init__(self, kinds: dict[int, str], writable: Sequence[str]) -> None:
        self._kinds = kinds
        self._writable = (*(f"{folder}/" for folder in writable), "/memfd:")
        self._own_sockets: set[str] = set()  # by inode

    def answer(self, listener: int) -> None:
        while True:
            with suppress(OSError):  # a signal has interrupted the caller
                request = fcntl.ioctl(listener, _RECEIVE, bytes(80))
                identity, thread, number, *arguments = struct.unpack("QI4xi12x6Q", request)
                try:
                    error = self._verdict(f"/proc/{thread}", self._kinds[number], arguments)
                except (OSError, ValueError, OverflowError, struct.error):
                    error = errno.EACCES
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, -(error or 0), error is None))

    def _verdict(self, process: str, kind: str, arguments: list[int]) -> int | None:
        def read(address: int, size: int) -> bytes:
            with open(f"{process}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), size, address) if address else b""

        descriptor = _AT_FDCWD if kind == "path" else ctypes.c_int(arguments[0]).value
        opened = os.readlink(f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}")
        if kind in ("path", "fd", "at"):
            name = read({"path": arguments[0], "fd": 0, "at": arguments[1]}[kind], 4096).partition(b"\0")[0]
            path = os.path.join(opened, os.fsdecode(name).replace("/proc/self", process))
            refusal = 0 if os.path.islink(path) else errno.EACCES  # `cp -a` and `tar` set the times of a link itself
            return None if f"{os.path.realpath(path)}/".startswith(self._writable) else refusal
        if kind == "bind":
            self._own_sockets.add(opened[len("socket:[") : -1])
            return None
        if kind == "sendmsg":
            return self._verdict_on_address(read(*struct.unpack("QI", read(arguments[1], 12))))
        return self._verdict_on_address(read(*(arguments[1:3] if kind == "connect" else arguments[4:6])))

    def _verdict_on_address(self, address: bytes) -> int | None:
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
