"""Autograd's clocks: each thread numbers the nodes that it makes, which tells whether a save came before a write."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from gradsafe_plugins._torch import RELEASE, find
from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, in_transform
from gradsafe_plugins._torch.tensors import unobserved

_word_at = ctypes.c_size_t.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)
_THREAD_AFTER_NUMBER = 3 * _WORD
_HEAD = 8  # words of a node, among which its number lies


class _Layout(NamedTuple):
    """Offsets in bytes."""

    in_function: int  # of the pointer to the C++ node, in a Function's `ctx`
    number: int


class _Thread(threading.local):
    clock = 0


_thread = _Thread()


def _clock_of_old_torch() -> Callable[[], int] | None:
    """It has no Python function for this, but exports the C++ one."""
    libraries = Path(torch.__file__).parent.glob("lib/libtorch_cpu.*") if RELEASE < (2, 1) else ()
    for library in libraries:
        peek = getattr(ctypes.PyDLL(str(library)), "_ZN2at15sequence_number4peekEv", None)
        if peek is not None:
            peek.restype = ctypes.c_uint64
            return peek  # type: ignore[no-any-return]
    return None


# The number of this thread's next node. The self-test fails if it stands still.
now: Callable[[], int] = find("torch._C._autograd", "_get_sequence_nr") or _clock_of_old_torch() or (lambda: 0)


def address_of(node: Node) -> int:
    """Of its C++ object."""
    offset = _layout().in_function if isinstance(node, FUNCTION_NODE) else object.__basicsize__
    return _word_at(id(node) + offset).value


def date_of(node: Node) -> int:
    return _word_at(address_of(node) + _layout().number).value


def clock_of(node: Node) -> int:
    """Torch's number for the thread that made it. Dates compare only on one clock."""
    return _word_at(address_of(node) + _layout().number + _THREAD_AFTER_NUMBER).value


def own_clock() -> int:
    """This thread's; 0 while no node can be made to ask. The first call on a thread moves `now`."""
    if not _thread.clock and not (in_transform() or is_jit_tracing()):
        with unobserved(), torch.enable_grad():
            node = _leaf().view(1).grad_fn  # None inside an operator's kernel
            _thread.clock = 0 if node is None else clock_of(node)
    return _thread.clock


def _leaf() -> Tensor:
    return torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)


class _Passing(torch.autograd.Function):
    """Gives the layout of a Function's node."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()


@functools.lru_cache(maxsize=None)
def _layout() -> _Layout:
    """The self-test calls it first. A built-in node starts with its pointer, and a Function's has it near its end."""
    for _ in range(2 * _HEAD):  # past the small numbers in the node's other fields
        _leaf().neg()
    date = now()
    nodes = _leaf().neg().grad_fn, _Passing.apply(_leaf()).grad_fn
    position = _head_at(_word_at(id(nodes[0]) + object.__basicsize__).value).index(date)
    end = torch._C._FunctionBase.__basicsize__
    offsets = range(end - _WORD, end - _HEAD * _WORD, -_WORD)
    (offset,) = [at for at in offsets if _head_at(_word_at(id(nodes[1]) + at).value)[position] == date + 1]
    return _Layout(offset, position * _WORD)


def _head_at(address: int) -> list[int]:
    """Zeros if it is no address. The kernel does the reading, since a wrong guess here would end the process."""
    source, sink = os.pipe()
    try:
        os.write(sink, (ctypes.c_size_t * _HEAD).from_address(address or _WORD))
        return list(memoryview(os.read(source, _HEAD * _WORD).ljust(_HEAD * _WORD, b"\0")).cast("P"))
    except OSError:
        return [0] * _HEAD
    finally:
        os.close(source)
        os.close(sink)
