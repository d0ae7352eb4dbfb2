"""Copies of tensors that are about to be overwritten, within a cap on their memory."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins.observe.tensors import values_of, without_overrides


class Snapshot:
    def __init__(self, tensor: Tensor, size: int, owner: Snapshots) -> None:
        self.tensor = tensor
        self.size = size
        self.made: Any = None  # a CUDA event
        self._owner = owner
        owner.used += size

    def __del__(self) -> None:
        self._owner.used -= self.size


class Snapshots:
    def __init__(self, megabytes: Callable[[], float], on_full: Callable[[], None]) -> None:
        self.used = 0
        self._megabytes = megabytes
        self._on_full = on_full

    def take(self, tensor: Tensor) -> Snapshot | None:
        if torch.is_inference_mode_enabled():
            # A copy made there could not be saved again by a backward that builds a graph.
            with torch.inference_mode(False):
                return self.take(tensor)
        with without_overrides():
            size = values_of(tensor).numel() * tensor.element_size()
            copy = _clone(tensor) if self.used + size <= self._megabytes() * 2**20 else None
        if copy is None:
            self._on_full()
            return None
        snapshot = Snapshot(copy, size, self)
        if copy.is_cuda:
            snapshot.made = torch.cuda.current_stream(copy.device).record_event()
        return snapshot

    def before_read(self, copy: Snapshot) -> None:
        if copy.made is not None:
            stream = torch.cuda.current_stream(copy.tensor.device)
            stream.wait_event(copy.made)
            values_of(copy.tensor).record_stream(stream)


def _clone(tensor: Tensor) -> Tensor | None:
    try:
        return (tensor.detach() if tensor.requires_grad else tensor).clone()
    except RuntimeError as error:
        # A healthy run must not die of a copy that it will never read.
        if "memory" not in str(error):
            raise
        return None
