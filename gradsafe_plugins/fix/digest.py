"""Reduces a tensor to a few numbers, so that runs of a large model can be compared without storing them."""

from __future__ import annotations

import functools
import math
from typing import Iterable

import torch

from gradsafe_plugins.fix.comparison import Digest

_PROJECTIONS = 8
_ROW = 1024
_ROWS_AT_ONCE = 1024
_BUCKETS = 8192


def digest(tensor: torch.Tensor | None) -> Digest | None:
    if tensor is None:
        return None
    with torch.no_grad():
        flat = _plain_values(tensor.detach()).reshape(-1)
        generator = torch.Generator().manual_seed(1)  # the program's own generator must not move
        projections, squares, non_finite = [0.0] * _PROJECTIONS, 0.0, 0
        for chunk in flat.split(_ROW * _ROWS_AT_ONCE):
            values = chunk.cpu().double()
            finite = torch.isfinite(values)
            non_finite += len(values) - int(finite.sum())
            values = values.masked_fill(~finite, 0.0)
            rows = torch.cat([values, values.new_zeros(-len(values) % _ROW)]).view(-1, _ROW)
            part = ((rows @ _column_weights()) * _signs(len(rows), generator)).sum(0)
            projections = [total + more for total, more in zip(projections, part.tolist())]
            squares += values.dot(values).tolist()
    return Digest(tuple(tensor.shape), math.sqrt(squares), tuple(projections), non_finite)


def sketch(tensors: Iterable[torch.Tensor | None], sizes: Iterable[int]) -> list[float]:
    """The distance between two sketches is that between the tensors: exactly up to 8,192 elements, then to about 1%.

    Each element is added to one bucket with a random sign. `sizes` keeps the place of a tensor that is missing.
    """
    buckets, start = torch.zeros(_BUCKETS, dtype=torch.float64, device="cpu"), 0
    with torch.no_grad():
        for tensor, size in zip(tensors, sizes):
            generator = torch.Generator().manual_seed(start)
            chunks = () if tensor is None else _plain_values(tensor.detach()).reshape(-1).split(128 * _BUCKETS)
            for chunk in chunks:
                signs = torch.randint(2, chunk.shape, generator=generator, device="cpu") * 2 - 1
                values = chunk.cpu().double().nan_to_num(0.0, 0.0, 0.0) * signs
                rows = torch.cat([values, values.new_zeros(-len(values) % _BUCKETS)]).view(-1, _BUCKETS)
                buckets += rows.sum(0).roll(start % _BUCKETS)
            start += size
    return buckets.tolist()


def number_digest(value: float) -> Digest:
    return Digest((), abs(value), (value,)) if math.isfinite(value) else Digest((), 0.0, (0.0,), non_finite=1)


def _plain_values(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_meta:
        return torch.zeros(0, device="cpu")
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.as_subclass(torch.Tensor)


@functools.lru_cache(maxsize=None)
def _column_weights() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_ROW, _PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")


def _signs(rows: int, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(2, (rows, _PROJECTIONS), generator=generator, device="cpu").double() * 2 - 1
