"""The node of an in-place operation on a view, which autograd hides inside a CopySlices node."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.dates import address_of
from gradsafe_plugins._torch.engine import Node

WRAPPER = "CopySlices"
_word_at = ctypes.c_size_t.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)
_LARGEST_NODE = 1024  # bytes


def node_inside(wrapper: Node) -> Node:
    """None once a backward has freed it."""
    if hasattr(type(wrapper), "_wrapped_node"):
        return wrapper._wrapped_node
    to_python, offset = _way_on_old_torch()
    return to_python(address_of(wrapper) + offset)


class _Dirty(torch.autograd.Function):
    """In place, with a node whose address is known."""

    @staticmethod
    def forward(ctx: Any, view: Tensor, contexts: list[Any]) -> Tensor:
        ctx.mark_dirty(view)
        contexts.append(ctx)
        return view


@functools.lru_cache(maxsize=None)
def _way_on_old_torch() -> tuple[Callable[[int], Node], int]:
    """The C++ function that shows a node to Python, and where a CopySlices keeps its own. The self-test calls it."""
    (library,) = Path(torch.__file__).parent.glob("lib/libtorch_python.*")
    to_python = ctypes.PyDLL(str(library))._ZN5torch8autograd18functionToPyObjectERKSt10shared_ptrINS0_4NodeEE
    to_python.argtypes, to_python.restype = [ctypes.c_void_p], ctypes.py_object
    base, contexts = torch.ones(2, device="cpu", requires_grad=True).clone(), []  # type: ignore[var-annotated]
    _Dirty.apply(base[:1], contexts)
    start, inner = address_of(base.grad_fn), address_of(contexts[0])
    return to_python, next(at for at in range(0, _LARGEST_NODE, _WORD) if _word_at(start + at).value == inner)
