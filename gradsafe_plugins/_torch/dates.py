"""Autograd's clock: each thread numbers the nodes that it makes, which tells whether a save came before a write."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Callable

import torch

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node

_word_at = ctypes.c_size_t.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)


def _clock_of_old_torch() -> Callable[[], int] | None:
    """It has no Python function for this, but exports the C++ one."""
    libraries = Path(torch.__file__).parent.glob("lib/libtorch_cpu.*") if RELEASE < (2, 1) else ()
    for library in libraries:
        peek = getattr(ctypes.PyDLL(str(library)), "_ZN2at15sequence_number4peekEv", None)
        if peek is not None:
            peek.restype = ctypes.c_uint64
            return peek  # type: ignore[no-any-return]
    return None


def address_on_old_torch(node: Node) -> int:
    """Of its C++ object. A built-in node starts with that pointer, and a Function's ends with it."""
    if RELEASE >= (2, 4):
        raise RuntimeError("the layout of a node is unknown")
    is_function = isinstance(node, FUNCTION_NODE)
    offset = torch._C._FunctionBase.__basicsize__ - 2 * _WORD if is_function else object.__basicsize__
    return _word_at(id(node) + offset).value


def _date_on_old_torch(node: Node) -> int:
    return _word_at(address_on_old_torch(node) + 3 * _WORD).value


_clock = find("torch._C._autograd", "_get_sequence_nr") or _clock_of_old_torch()
HAS_CLOCK = _clock is not None
# The number of this thread's next node.
now: Callable[[], int] = _clock or (lambda: 0)
date_of: Callable[[Node], int] = _date_on_old_torch if RELEASE < (2, 1) else lambda node: node._sequence_nr()
