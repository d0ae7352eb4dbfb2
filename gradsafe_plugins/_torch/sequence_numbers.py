"""Autograd's sequence numbers: each thread numbers the nodes that it makes, which tells which node is older."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Any, Callable

import torch

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node

_word_at = ctypes.c_size_t.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)
_HEAD = 8  # words of a node, among which its number lies


def _counter_of_old_torch() -> Callable[[], int] | None:
    """Torch before 2.1 has no Python function for this, but exports the C++ one."""
    libraries = Path(torch.__file__).parent.glob("lib/libtorch_cpu.*") if RELEASE < (2, 1) else ()
    for library in libraries:
        peek = getattr(ctypes.PyDLL(str(library)), "_ZN2at15sequence_number4peekEv", None)
        if peek is not None:
            peek.restype = ctypes.c_uint64
            return peek  # type: ignore[no-any-return]
    return None


# The number of this thread's next node. The self-test fails if it stands still.
next_number: Callable[[], int] = (
    find("torch._C._autograd", "_get_sequence_nr") or _counter_of_old_torch() or (lambda: 0)
)


def number_of(node: Node) -> int:
    """Numbers can be compared only between nodes that one thread has made."""
    if hasattr(node, "_sequence_nr"):
        return node._sequence_nr()  # type: ignore[no-any-return]
    in_function, number = _offsets_on_old_torch()
    address = _word_at(id(node) + (in_function if isinstance(node, FUNCTION_NODE) else object.__basicsize__)).value
    return _word_at(address + number).value


class _Passing(torch.autograd.Function):
    """Gives the layout of a Function's node."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()


@functools.lru_cache(maxsize=None)
def _offsets_on_old_torch() -> tuple[int, int]:
    """Find where a Function's `ctx` points to its C++ node, and where a node keeps its number.

    The self-test calls this first. A built-in node starts with its pointer, and a `ctx` has it near its end.
    """
    leaf = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
    for _ in range(2 * _HEAD):  # past the small numbers in the node's other fields
        leaf.neg()
    number = next_number()
    nodes = leaf.neg().grad_fn, _Passing.apply(leaf).grad_fn
    position = _head_at(_word_at(id(nodes[0]) + object.__basicsize__).value).index(number)
    end = torch._C._FunctionBase.__basicsize__
    offsets = range(end - _WORD, end - _HEAD * _WORD, -_WORD)
    (offset,) = [at for at in offsets if _head_at(_word_at(id(nodes[1]) + at).value)[position] == number + 1]
    return offset, position * _WORD


def _head_at(address: int) -> list[int]:
    """Return zeros if it is no address. The kernel does the reading, since a wrong guess would end the process."""
    source, sink = os.pipe()
    try:
        os.write(sink, (ctypes.c_size_t * _HEAD).from_address(address or _WORD))
        return list(memoryview(os.read(source, _HEAD * _WORD).ljust(_HEAD * _WORD, b"\0")).cast("P"))
    except OSError:
        return [0] * _HEAD
    finally:
        os.close(source)
        os.close(sink)
