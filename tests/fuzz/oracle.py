"""Gives everything that a backward reads a private copy of the values that forward used. Uses nothing of gradsafe."""

import contextlib
from collections import namedtuple

import torch

_Slot = namedtuple("_Slot", "way original version copy earlier")


class Oracle:
    """Makes the copies, and notes in `overwritten` each way by which a backward would else have read other values.

    The ways are "slot", "ctx", "closure", "thread" and "recomputation". Slots that the user's own hooks would copy
    have the way "copied", and are never noted.
    """

    def __init__(self):
        self.overwritten = set()
        self.saw_a_version_move = False
        self._way = "slot"
        self._slots = []
        self._by_address = {}

    @contextlib.contextmanager
    def copying_slots(self):
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            # Slots hold their own graphs, in a cycle that Python cannot collect.
            self._slots.clear()
            self._by_address.clear()

    def on_copies(self, way, function, *tensors):
        """For a function that keeps its arguments for backward without saving them."""
        return self._watching(way, tensors, lambda: function(*(tensor.clone() for tensor in tensors)))

    def once(self, inputs, function, *args, **kwargs):
        """Stands for a checkpoint: with every slot copied, there is nothing to recompute."""
        return self._watching("recomputation", inputs, lambda: self.inline("slot", function, *args, **kwargs))

    def inline(self, way, function, *args, **kwargs):
        """Stands for a worker thread or the user's hooks, either of which would displace the copying."""
        outer = self._way
        self._way = outer if outer == "thread" else way
        try:
            return function(*args, **kwargs)
        finally:
            self._way = outer

    def _pack(self, tensor, way=None):
        # A backward that builds a graph saves our copies, where it would have saved their originals.
        earlier = self._by_address.get(tensor.data_ptr())
        copy = tensor.detach().clone()
        self._slots.append(_Slot(way or self._way, tensor, tensor._version, copy, earlier))
        self._by_address[copy.data_ptr()] = self._slots[-1]
        return len(self._slots) - 1

    def _unpack(self, index):
        slot = self._slots[index]
        while slot is not None:
            if slot.way != "copied" and not torch.equal(slot.original.detach(), slot.copy):
                self.overwritten.add(slot.way)
            self.saw_a_version_move |= slot.way != "copied" and slot.original._version != slot.version
            slot = slot.earlier
        return self._slots[index].copy

    def _watching(self, way, tensors, compute):
        watched = [self._pack(tensor, way) for tensor in tensors]

        def compare(_):
            for index in watched:
                self._unpack(index)

        result = compute()
        if result.requires_grad:
            result.register_hook(compare)
        return result
