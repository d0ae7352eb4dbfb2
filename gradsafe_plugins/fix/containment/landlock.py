"""Contains a process with Landlock, which needs no privilege: it may write only below some folders."""

from __future__ import annotations

import os
import struct
from pathlib import Path
from typing import Sequence

from gradsafe_plugins.fix.containment import kernel, seccomp

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _CREATE_AND_REMOVE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_OWN_SIGNALS_ONLY = 2


def enter(folders: Sequence[str], is_offline: bool) -> None:
    """Returns in a child."""
    version = kernel.call("syscall", _CREATE_RULESET, None, 0, 1)
    overwriting = _WRITE_FILE | _TRUNCATE * (version >= 3)
    writing = overwriting | _CREATE_AND_REMOVE | _MOVE * (version >= 2)
    attributes = struct.pack("3Q", writing, 0, _OWN_SIGNALS_ONLY * (version >= 6))
    rules = kernel.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    writable = [*folders, seccomp.SHARED_MEMORY]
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
    seccomp.supervise(folders, is_offline)
