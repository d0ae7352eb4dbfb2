"""Gives a process the restrictions of an ordinary user, or of a container.

python restrictions.py "user namespaces landlock" ARGUMENTS...    runs Python with those arguments
"""

import ctypes
import errno
import os
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}
LANDLOCK_CREATE_RULESET = 444
NOBODY = 65534


def restrict(names):
    libc = ctypes.CDLL(None, use_errno=True)
    if "user" in names:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        libc.prctl(4, 1, 0, 0, 0)  # a change of user hides the process's own files in /proc
    # Docker's default profile refuses the first, and an old kernel does not know the second.
    refused = {"namespaces": (UNSHARE[os.uname().machine], errno.EPERM), "landlock": (LANDLOCK_CREATE_RULESET, errno.ENOSYS)}
    for number, error in (refused[name] for name in names if name in refused):
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error), (0x06, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        assert libc.prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))) == 0
        assert libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    restrict(sys.argv[1].split())
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
