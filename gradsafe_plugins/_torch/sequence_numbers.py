"""This module reads autograd's sequence numbers, by which loop/ and the rules tell which of two nodes is older."""

from __future__ import annotations

import ctypes
import functools
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

import torch

from gradsafe_plugins._torch import RELEASE, find, require
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node
from gradsafe_plugins._torch.raw_memory import WORD, words_at

_word_at = ctypes.c_size_t.from_address
_WORDS_SEARCHED = 8  # how many pointer-sized words of a C++ object are searched for a field
_PEEK = ("_ZN2at15sequence_number4peekEv", "?peek@sequence_number@at@@YA_KXZ")  # from GCC or Clang, and from MSVC


def _counter_of_old_torch() -> Callable[[], int] | None:
    """Return the C++ function that reads the counter. Before torch 2.1 there is none in Python."""
    libraries = Path(torch.__file__).parent.glob("lib/*torch_cpu.*") if RELEASE < (2, 1) else ()
    for library, symbol in itertools.product(libraries, _PEEK):
        with suppress(OSError, AttributeError):  # it is no shared library, or has no such symbol
            peek = getattr(ctypes.PyDLL(str(library)), symbol)
            peek.restype = ctypes.c_uint64
            return peek  # type: ignore[no-any-return]
    return None


# This returns the number that this thread's next node will get. The last fallback is always 0, and fails the self-test.
next_number: Callable[[], int] = (
    find("torch._C._autograd", "_get_sequence_nr") or _counter_of_old_torch() or (lambda: 0)
)


def number_of(node: Node) -> int:
    """Return a node's sequence number. Each thread numbers its own nodes, so only those can be compared.

    A Function's `ctx` does not keep its C++ node alive, so the caller must hold a tensor or a node that does.
    """
    if hasattr(node, "_sequence_nr"):
        return node._sequence_nr()  # type: ignore[no-any-return]
    in_function, number = _offsets_on_old_torch()  # before torch 2.1
    address = _word_at(id(node) + (in_function if isinstance(node, FUNCTION_NODE) else object.__basicsize__)).value
    return _word_at(address + number).value


class Identity(torch.autograd.Function):
    """Probes apply this Function to get a node that is written in Python."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]


@functools.lru_cache(maxsize=None)
def _offsets_on_old_torch() -> tuple[int, int]:
    """Find where a Function's `ctx` points to its C++ node, and where a node keeps its number.

    The self-test calls this first. A built-in node starts with its pointer, and a `ctx` has it near its end.
    """
    leaf = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
    for _ in range(2 * _WORDS_SEARCHED):  # raise the counter above the small numbers in a node's other fields
        leaf.neg()
    number = next_number()
    outputs = leaf.neg(), Identity.apply(leaf)
    built_in, ctx = (output.grad_fn for output in outputs)
    head = _first_words_of_node(id(built_in) + object.__basicsize__)
    require(number and number in head, "a node to keep its number among its first fields")
    position, end = head.index(number), torch._C._FunctionBase.__basicsize__
    pointers = range(end - WORD, end - _WORDS_SEARCHED * WORD, -WORD)
    offsets = [offset for offset in pointers if _first_words_of_node(id(ctx) + offset)[position] == number + 1]
    require(len(offsets) == 1, "a Function's ctx to point to its node")
    return offsets[0], position * WORD


def _first_words_of_node(pointer: int) -> list[int]:
    """Return the first words of the C++ node whose address is stored at the address `pointer`."""
    return words_at(words_at(pointer)[0], _WORDS_SEARCHED)
