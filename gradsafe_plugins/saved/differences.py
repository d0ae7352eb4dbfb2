"""Decides whether a recomputation differs from its forward. See NOTE [ Comparing a recomputation ]."""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

import torch

from gradsafe_plugins._torch.sums import NEGLIGIBLE, noise_of
from gradsafe_plugins.loop.events import Read
from gradsafe_plugins.saved.checksums import Comparison

_LARGE = 0.3  # of the norm. Dropout of a tenth, drawn again, moves its output by 0.45.
_COARSE = 0.01  # with such noise, as in half precision, scores tie so often that indices differ before anything else


class Recomputed(NamedTuple):
    """One tensor of a recomputation, with its values to compare or with what is plainly wrong about it."""

    read: Read
    values: Comparison | None = None
    mismatch: str = ""  # another shape, or another module
    may_be_unfilled: bool = False
    is_at_end: bool = False  # what the unfilled memory of the others does not reach
    is_aside: bool = False  # it needs no gradient, and may be only for a log
    inputs: Comparison | None = None

    @property
    def change(self) -> float:
        return math.inf if self.values is None else self.values.change

    @property
    def is_output(self) -> bool:
        """Whether the checkpoint has returned it, rather than saved it for a node to read."""
        return self.is_at_end and self.values is not None and self.values.reader is None


class Verdict(NamedTuple):
    """What the tensors of one recomputation show."""

    first: Recomputed | None  # that differs by more than noise can explain
    is_in_doubt: bool  # they differ, and may do so harmlessly
    is_noisy: bool


def judge_checkpoint(tensors: Sequence[Recomputed], noise: float, is_noisy: bool, has_suspect: bool) -> Verdict:
    """`tensors` are in the order of the forward, and `is_noisy` says that this checkpoint has shown noise before.

    `noise` is the least that is allowed, and `has_suspect` says that it has used a tensor that was written since.
    """
    changed = [tensor for tensor in tensors if tensor.change]
    # The coarsest type bounds the noise of all, since autocast mixes them.
    values = [tensor.values for tensor in tensors if changed and tensor.values]
    noise = max([noise, *(noise_of(it.checksum.sums + it.sums) for it in values)])
    reaches_the_end = any(tensor.is_at_end for tensor in changed)
    if any(tensor.is_at_end for tensor in tensors) and not reaches_the_end:
        changed = [tensor for tensor in changed if not (tensor.is_aside or math.isnan(tensor.change))]
    for tensor in changed:
        dtype = tensor.values.sums[0][0].dtype if tensor.values else torch.long
        # A norm magnifies the noise in its input.
        is_noisy |= tensor.change <= noise or (tensor.inputs is not None and 0 < tensor.inputs.change <= noise)
        if not tensor.change > noise or (tensor.may_be_unfilled and not reaches_the_end):
            continue
        if tensor.values and _is_index(dtype) and noise > _COARSE and not has_suspect:
            break
        if is_noisy and tensor.inputs and tensor.inputs.change > _LARGE:  # they were picked by an index that differs
            break
        if not is_noisy or (dtype.is_floating_point and tensor.change > _LARGE):
            return Verdict(tensor, True, is_noisy)
        if _is_index(dtype):
            break
    # An output bounds nothing that led to it: behind LayerScale, a redrawn mask moves only its last bits.
    return Verdict(None, any(tensor.is_output for tensor in changed) or _is_in_doubt(changed), is_noisy)


def judge_other(tensors: Sequence[Recomputed]) -> Verdict:
    """For a Function that may run its modules on other inputs in backward, as a reversible or implicit layer does."""
    for tensor in tensors:
        has_same_inputs = tensor.inputs is not None and tensor.inputs.change <= NEGLIGIBLE
        if (
            tensor.values
            and has_same_inputs
            and tensor.change > _LARGE
            and not (tensor.may_be_unfilled or tensor.is_aside)
        ):
            return Verdict(tensor, True, False)
    return Verdict(None, _is_in_doubt(tensors), False)


def _is_index(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _is_in_doubt(tensors: Sequence[Recomputed]) -> bool:
    return not all(tensor.change <= NEGLIGIBLE for tensor in tensors)
