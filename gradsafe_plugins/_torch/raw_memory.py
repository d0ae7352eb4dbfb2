"""This module reads torch's C++ objects, for the few things that torch does not show to Python.

Their layout depends on the release and on its compiler, and a wrong address would end the process. So a layout is
first worked out with `bytes_at` and `words_at`, which cannot crash. Only an address found that way is read directly.
"""

from __future__ import annotations

import ctypes
import os

WORD = ctypes.sizeof(ctypes.c_size_t)


def bytes_at(address: int, size: int) -> bytes:
    """Read memory, or return zeros if it is unreadable. The kernel copies it through a pipe, so this cannot crash."""
    source, sink = os.pipe()
    try:
        copied = os.write(sink, (ctypes.c_char * size).from_address(address or WORD))
        return (os.read(source, size) if copied else b"").ljust(size, b"\0")
    except OSError:
        return bytes(size)
    finally:
        os.close(source)
        os.close(sink)


def words_at(address: int, count: int = 1) -> list[int]:
    """Return what `bytes_at` reads, as pointers."""
    return list(memoryview(bytes_at(address, count * WORD)).cast("P"))
