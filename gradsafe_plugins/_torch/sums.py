"""This module computes saved/'s checksums: about a hundred sums that tell whether a tensor changed, and how much.

The elements are read as rows of a prime length, and the rows are added. That is one reduction with no temporary, and
it sees a shuffle or a rotation, which a plain sum or a norm would miss. The rows overlap so that none is left short.
"""

from __future__ import annotations

import functools
import math
from typing import List, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.compilers import is_jit_tracing
from gradsafe_plugins._torch.devices import is_capturing
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, bytes_of, has_memory, parts_of, unobserved

NEGLIGIBLE = 1e-4  # a change below this share of the norm leaves a gradient exact
_ROW_LENGTHS = (61, 59, 53, 47)  # twice the longest, in float32, fills the smallest block that CUDA allocates
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NATIVE = (torch.float32, torch.float64, torch.uint8, *_INTEGERS.values())
_HALVES = (torch.float16, torch.bfloat16)
_PIECES, _SMALLEST_PIECE = 16, 2**14  # only CUDA adds half precision in float32 without casting the tensor first
_dispatch_modes = find("torch._C", "_len_torch_dispatch_stack") or bool
_function_modes = find("torch._C", "_is_torch_function_mode_enabled") or bool


class Layout(NamedTuple):
    """A layout says how to sum the tensors that have one shape, order in memory and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    views: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # sizes and strides; all but the last are summed over
    order: tuple[int, ...]  # the order of the dimensions in memory
    total: torch.dtype  # the dtype of the sums
    is_direct: bool  # one view and one sum will do


# A checksum has one pair for each ordinary tensor that holds a part of the values.
Sums = List[Tuple[Layout, Tensor]]


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Layout:
    order = sorted((at for at, size in enumerate(shape) if size != 1 and strides[at]), key=strides.__getitem__)
    runs: list[tuple[int, int]] = []  # the count and the stride of each run of evenly spaced elements
    for at in order:
        if runs and strides[at] == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * shape[at], runs[-1][1]
        else:
            runs.append((shape[at], strides[at]))
    runs = [(0, 1)] if 0 in shape else runs or [(1, 1)]
    views = []
    for at, (count, stride) in enumerate(runs):
        length = next((length for length in _ROW_LENGTHS if count % length), _ROW_LENGTHS[0])
        rows = max(count // length, 1)
        dimensions = [*runs[:at], *runs[at + 1 :], (rows, length * stride), (count - (rows - 1) * length, stride)]
        views.append((tuple(size for size, _ in dimensions), tuple(step for _, step in dimensions)))
    is_direct = len(views) == 1 and (dtype in _NATIVE or (dtype in _HALVES and runs[0][0] <= _SMALLEST_PIECE))
    total = torch.float32 if dtype in _HALVES else dtype
    return Layout(tuple(shape), dtype, tuple(views), tuple(order), total, is_direct)


def sums_of(tensor: Tensor) -> Sums | None:
    """Return a checksum without waiting for the device, or None if the values cannot be read, as when freed."""
    if is_jit_tracing() or is_capturing():
        return None
    try:
        if type(tensor) in PLAIN_TYPES and not (torch.is_grad_enabled() or _dispatch_modes() or _function_modes()):
            layout = _layout(tensor.shape, tensor.stride(), tensor.dtype)
            if layout.is_direct and not (tensor.is_meta or tensor.is_neg()):
                # `as_strided` raises if the storage has shrunk.
                view = tensor.as_strided(*layout.views[0])
                return [(layout, view.sum(0) if layout.dtype is torch.float32 else view.sum(0, dtype=layout.total))]
    except RuntimeError:
        pass
    try:
        with unobserved():
            return [_sum(part) for part in _ordinary_parts(tensor)] or None
    except RuntimeError:
        return None


def _ordinary_parts(tensor: Tensor) -> list[Tensor]:
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # its values may still be on their way
        return []
    if tensor.is_quantized:
        return [bytes_of(tensor)]
    is_strided_nested = getattr(tensor, "is_nested", False) and tensor.layout == torch.strided
    parts = [tensor.values()] if is_strided_nested else parts_of(tensor) or [tensor]
    parts = [part.detach() for part in parts if has_memory(part)]
    return [half for part in parts for half in ((part.real, part.imag) if part.is_complex() else (part,))]


def _sum(tensor: Tensor) -> tuple[Layout, Tensor]:
    if tensor.is_neg():  # as the imaginary part of a conjugate is; summing it would make a copy
        layout, negated = _sum(torch._neg_view(tensor))
        return layout, -negated
    if tensor.dtype not in (*_NATIVE, *_HALVES, torch.bool):
        tensor = tensor.view(_INTEGERS[tensor.element_size()])
    layout = _layout(tensor.shape, tensor.stride(), tensor.dtype)
    if tensor.dtype == torch.bool:
        tensor = tensor.view(torch.uint8)
    total = torch.uint8 if layout.total == torch.bool else layout.total
    sums = []
    for sizes, strides in layout.views:
        view, summed = tensor.as_strided(sizes, strides), tuple(range(len(sizes) - 1))
        is_cast = total != view.dtype and not view.is_cuda and view.numel() > _SMALLEST_PIECE
        pieces = view.chunk(_PIECES, max(summed, key=sizes.__getitem__)) if is_cast else [view]
        sums.append(functools.reduce(torch.add, [piece.sum(summed, dtype=total) for piece in pieces]))
    return layout, sums[0] if len(sums) == 1 else torch.cat(sums)


def are_alike(first: Sums, second: Sums) -> bool:
    """Return whether two checksums are of tensors with the same shape and dtype. Half precision counts as float32."""
    return [(layout.shape, layout.total) for layout, _ in first] == [(it.shape, it.total) for it, _ in second]


def are_comparable(first: Sums, second: Sums) -> bool:
    """Return whether equal values would have given equal checksums."""
    if len(first) == 1 == len(second) and first[0][0] is second[0][0]:
        return first[0][1].device == second[0][1].device
    ours, theirs = ([(layout.order, sums.shape, sums.device) for layout, sums in each] for each in (first, second))
    return ours == theirs and are_alike(first, second)


def changes(pairs: Sequence[tuple[Sums, Sums]]) -> dict[int, float]:
    """Return the distance within each unequal pair of comparable checksums, by position. This waits for the device.

    The measure is the norm of the change over that of the values, and infinite for integers.
    """
    groups: dict[object, list[tuple[int, Layout, Tensor, Tensor]]] = {}
    for position, (first, second) in enumerate(pairs):
        for (layout, old), (_, new) in zip(first, second):
            groups.setdefault((old.device, old.dtype), []).append((position, layout, old, new))
    if not groups:
        return {}
    with unobserved():
        blocks = []
        for group in groups.values():
            old, new = torch.cat([part[2] for part in group]), torch.cat([part[3] for part in group])
            blocks.append(torch.stack([old, new] if old.is_floating_point() else [old != old, old != new]))
        device = next((block.device for block in blocks if block.device.type != "cpu"), None)
        wide = torch.float64 if any(block.dtype == torch.float64 for block in blocks) else torch.float32
        old, new = torch.cat([block.to(device, wide, non_blocking=True) for block in blocks], 1).cpu()
        if torch.equal(old, new):
            return {}
        parts = [part for group in groups.values() for part in group]
        lengths = [part[2].numel() for part in parts]
        found: dict[int, float] = {}
        for (position, layout, _, _), before, after in zip(parts, old.split(lengths), new.split(lengths)):
            size = 0.0 if torch.equal(before, after) else _distance(layout, before.tolist(), after.tolist())
            if size:
                found[position] = max(size, found.get(position, 0.0))
        return found


def _distance(layout: Layout, old: list[float], new: list[float]) -> float:
    """Return the relative change between two lists of sums, or infinity for integers and changed non-finite values."""
    finite = [(a, b) for a, b in zip(old, new) if abs(a) < 1e150 and abs(b) < 1e150]
    others = [(a, b) for a, b in zip(old, new) if not (abs(a) < 1e150 and abs(b) < 1e150)]
    if not layout.total.is_floating_point or any(a != b and not (a != a and b != b) for a, b in others):
        return math.inf
    if all(a == b for a, b in finite):
        return 0.0
    (mean, spread), (shift, scatter) = _moments([a for a, _ in finite]), _moments([b - a for a, b in finite])
    size, eps = math.hypot(mean, spread), torch.finfo(layout.total).eps
    if not size:
        return math.inf
    # A sum of positive numbers grows faster than their norm, and would hide a change that is random.
    norm = math.hypot(spread, mean / math.sqrt(max(math.prod(layout.shape) / len(old), 1)))
    return max(abs(shift) / size, (scatter - 4 * eps * size) / norm, eps / 2)


def _moments(values: list[float]) -> tuple[float, float]:
    mean = sum(values) / len(values)
    return mean, math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))


def rounding_of(sums: Sums) -> float:
    """Return the relative change to allow for if the values are rounded to their dtype once or twice more."""
    eps = max((torch.finfo(it.dtype).eps for it, _ in sums if it.dtype.is_floating_point), default=0.0)
    return 2 * eps if eps > NEGLIGIBLE else 4 * eps


def noise_of(sums: Sums) -> float:
    """Return the relative change to allow for if the values are computed in another order, or by another kernel."""
    noise = 1e-10
    for layout, total in sums:
        noise = max(noise, _noise_in(layout.dtype, total.is_cuda))
    return noise


@functools.lru_cache(maxsize=None)
def _noise_in(dtype: torch.dtype, is_cuda: bool) -> float:
    eps = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    uses_tf32 = is_cuda and dtype == torch.float32
    return max(min(math.sqrt(eps), 256 * eps), 2e-3 if uses_tf32 else 0.0)
