"""Two operators that a repair puts into a compiled graph. The compiler cannot see through them, as it can a clone."""

from __future__ import annotations

import functools
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsafe_plugins._torch.equality import same_values
from gradsafe_plugins._torch.tensors import span_of, unobserved


class Kept(NamedTuple):
    """This pairs a saved input with the copy that backward gets in its place."""

    number: int
    live: Tensor
    copy: Tensor


class _Thread(threading.local):
    def __init__(self) -> None:
        self.changed: set[int] = set()
        self.kept: list[Kept] | None = None  # it is None while nobody collects them


_thread = _Thread()


def collect_kept(into: list[Kept] | None) -> list[Kept] | None:
    """Have this thread's calls of `keep` append to a list, and return the list that they filled until now."""
    before, _thread.kept = _thread.kept, into
    return before


def take_changed() -> set[int]:
    """Return the numbers for which `compare` has found a difference on this thread since the last call."""
    changed, _thread.changed = _thread.changed, set()
    return changed


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its exact strides, gaps and repeats included, since the backward is compiled for them."""
    if not tensor.numel():
        return _allocate(tensor)
    span = span_of(tensor.shape, tensor.stride())
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _allocate(tensor: Tensor, *_: Any) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _keep(tensor: Tensor, number: int) -> Tensor:
    with unobserved():
        copy = _copy(tensor)
        if _thread.kept is not None:
            _thread.kept.append(Kept(number, tensor.detach(), copy.detach()))
    return copy


def _compare(old: Tensor, new: Tensor, number: int) -> Tensor:
    if not same_values(old, new):
        _thread.changed.add(number)
    with unobserved():
        return _copy(old)


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    """Define the operators at the first repair, and for good, since a graph may call them much later."""
    api: Any = torch.library
    library = api.Library("gradsafe", "DEF")
    wanted = "needs_exact_strides", "cudagraph_unsafe"  # from torch 2.8
    tags = [getattr(torch.Tag, name) for name in wanted if hasattr(torch.Tag, name)]
    for name, arguments, kernel in (("keep", "Tensor tensor", _keep), ("compare", "Tensor old, Tensor new", _compare)):
        library.define(f"{name}({arguments}, int number) -> Tensor", **{"tags": tags} if tags else {})
        library.impl(name, kernel, "CompositeExplicitAutograd")
        library.impl(name, _allocate, "Meta")
    return library


def operator_named(name: str) -> Any:
    """Return `keep(tensor, number)` or `compare(old, new, number)`. Both return a copy of their first argument."""
    _library()
    return getattr(torch.ops.gradsafe, name).default
