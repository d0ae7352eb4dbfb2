"""Compares the values of two tensors of any layout or subclass. Each comparison waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsafe_plugins._torch.tensors import FAKE_TYPES, is_ordinary, parts_of, unobserved


def same_values(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors of any layout or subclass are equal, NaN included. This waits for the device."""
    with unobserved():
        if getattr(first, "is_nested", False):
            return all(map(same_values, first.unbind(), second.unbind()))
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        if first.is_meta or type(first) in FAKE_TYPES:
            return True
        # Compare the parts: a sparse tensor may be huge when dense, and reducing a DTensor would add a collective.
        ours, theirs = parts_of(first), parts_of(second)
        if ours or theirs:
            return len(ours) == len(theirs) and all(map(same_values, ours, theirs))
        if first.layout != torch.strided:
            first, second = first.to_dense(), second.to_dense()
        if "float8" in str(first.dtype):  # which torch 2.1 cannot compare
            first, second = first.float(), second.float()
        return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def close_values(old: Tensor, new: Tensor, loosely: bool = False) -> bool:
    """Return whether two tensors differ by rounding at most, as after normalizing twice. This waits for the device.

    `loosely` compares half of the digits, for values that have been through many operations.
    """
    if same_values(old, new):
        return True
    with unobserved():
        if not (is_ordinary(old) and is_ordinary(new) and (old.is_floating_point() or old.is_complex())):
            return False
        if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return False
        eps = torch.finfo(old.dtype).eps
        wide = old.dtype if old.is_complex() or old.dtype == torch.float64 else torch.float32  # float8 cannot add
        old, new = old.to(wide), new.to(wide)
        share = max(eps, torch.finfo(torch.float32).eps) ** 0.5 if loosely else 2 * torch.finfo(wide).eps
        largest = float(old.abs().nan_to_num(posinf=0).max())
        return torch.allclose(old, new, rtol=2 * eps, atol=share * largest, equal_nan=True)
