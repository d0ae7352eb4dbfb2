"""This module reads a running trial's tensors and variables for recorder.py.

Each tensor is reduced to a few numbers, so that runs of a large model can be compared without storing them.
"""

from __future__ import annotations

import functools
import math
import weakref
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import nn

from gradsafe_plugins._python.heap import attributes_of, is_exactly, locals_of, reachable
from gradsafe_plugins._torch.modules import children_of, parameters_in
from gradsafe_plugins.fix.trial import Digest, Expressions
from gradsafe_plugins.source.places import user_frames

_PROJECTIONS = 8
_ROW = _ROWS_AT_ONCE = 1024  # `digest` reads a tensor in rows of this length, this many rows at a time
_BUCKETS = 8192
_MAX_TENSORS, _MAX_ELEMENTS = 200, 10**7  # the most that `held_tensors` returns


def digest(tensor: torch.Tensor | None) -> Digest | None:
    """Reduce a tensor to its shape, its norm and eight random projections."""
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
            signs = torch.randint(2, (len(rows), _PROJECTIONS), generator=generator, device="cpu").double() * 2 - 1
            part = ((rows @ _column_weights()) * signs).sum(0)
            projections = [total + more for total, more in zip(projections, part.tolist())]
            squares += values.dot(values).tolist()
    return Digest(tuple(tensor.shape), math.sqrt(squares), tuple(projections), non_finite)


def sketch(tensors: Iterable[torch.Tensor | None], sizes: Iterable[int]) -> list[float]:
    """Compute a count sketch: add each element to one of 8,192 buckets with a random sign.

    The distance between two sketches is that between the tensors: exactly up to 8,192 elements, then to about 1%.
    `sizes` holds each tensor's number of elements, so that a None does not shift the tensors after it.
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


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def names_for(optimizer: torch.optim.Optimizer, frame: FrameType) -> Expressions:
    """Return the shortest expressions by which `frame` could name an optimizer and its parameters."""
    parameters = parameters_of(optimizer)
    wanted = set(map(id, parameters))
    names = Expressions(has_frozen=not all(parameter.requires_grad for parameter in parameters))

    for expression, value in _reachable(frame, _members):
        if issubclass(type(value), nn.Module):  # isinstance() would make a lazy proxy load its object
            if set(map(id, parameters_in(value))) == wanted:
                names.module = names.module or expression
        elif value is optimizer or _wraps(value, optimizer):
            names.optimizer = names.optimizer or expression
    return names


def held_tensors() -> dict[str, weakref.ref[Any]]:
    """Return the tensors and NumPy arrays that the user's frames can reach, by expression, up to a size limit."""
    found: dict[str, weakref.ref[Any]] = {}
    elements = 0
    for frame in user_frames():
        for expression, value in _reachable(frame, _contents):
            is_array = type(value).__name__ == "ndarray" and value.dtype.name in ("float32", "float64", "int64")
            if is_array or (type(value) is torch.Tensor and not getattr(value, "is_nested", False)):
                size = value.size if is_array else value.numel()
                if elements + size <= _MAX_ELEMENTS and len(found) < _MAX_TENSORS:
                    found[expression], elements = weakref.ref(value), elements + size
    return found


def _contents(expression: str, value: Any) -> list[tuple[str, object]]:
    if is_exactly(value, list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        return [(f"{expression}[{key!r}]", item) for key, item in islice(items, 16) if is_exactly(key, int, str)]
    is_opaque = issubclass(type(value), (type, ModuleType, torch.optim.Optimizer))
    return [] if is_opaque else [(f"{expression}.{name}", item) for name, item in attributes_of(value).items()]


def _reachable(frame: FrameType, members: Callable[[str, Any], list[tuple[str, object]]]) -> Iterator[tuple[str, Any]]:
    """Yield the frame's variables and what `members` finds inside them, each with an expression that names it."""
    own = locals_of(frame)
    shadowed = {*frame.f_code.co_varnames, *frame.f_code.co_cellvars, *own}
    variables = [*own.items(), *(item for item in frame.f_globals.items() if item[0] not in shadowed)]
    return reachable(((name, value) for name, value in variables if name.isidentifier()), members)


def _members(expression: str, value: object) -> list[tuple[str, object]]:
    if type(value) is dict:
        return [(f'{expression}["{key}"]', item) for key, item in islice(value.items(), 32) if _is_plain_name(key)]
    if expression != "self" and not issubclass(type(value), nn.Module):
        return []
    members = {**getattr(value, "__dict__", {}), **(children_of(value) if isinstance(value, nn.Module) else {})}
    return [(f"{expression}.{name}", member) for name, member in members.items() if _is_plain_name(name)]


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not name.startswith("_")


def _wraps(value: object, optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the value wraps the optimizer, as the classes of Lightning, Accelerate and MMEngine do."""
    if issubclass(type(value), type) or not hasattr(type(value), "zero_grad"):
        return False
    return getattr(value, "param_groups", None) is optimizer.param_groups
