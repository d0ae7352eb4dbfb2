"""This module notices weights that train with no `torch.optim` optimizer, as under Keras or fastai, or by hand.

session/ then lists a blind spot, since the rules on order see no step.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import List, Tuple

from torch import Tensor, nn

from gradsafe_plugins._torch.devices import Numbers, totals_of
from gradsafe_plugins.loop.events import Backward, OptimizerInfo
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.graph import leaves_in, roots_of

_MAX_SITES = 64
_MAX_WEIGHTS = 256  # at most this many are followed from one graph
# Each leaf comes with its device and dtype. The reference is only compared, since a dereference can crash torch 1.10.
_Leaves = List[Tuple["weakref.ref[Tensor]", object]]


class HandUpdates:
    """This class notices changes in leaves that no optimizer steps. It compares values, as `.data` moves no version."""

    def __init__(self, gradients: Gradients) -> None:
        self.were_seen = False  # an update by hand has been seen
        self._gradients = gradients
        self._backwards: Counter[object] = Counter()  # how many backwards each call site has run
        self._looks: dict[object, tuple[_Leaves, Numbers]] = {}  # each call site's latest leaves, and their sums

    def look(self, backward: Backward, is_sample: bool) -> None:
        """Compare the leaves at backward 1, 2, 4 and so on of each call site, and in each sampled iteration."""
        site = backward.identity
        if self.were_seen or (site not in self._backwards and len(self._backwards) >= _MAX_SITES):
            return
        count = self._backwards[site] = self._backwards[site] + 1
        if count & (count - 1) and not is_sample:
            return
        # If there is an optimizer, or under `autograd.grad`, a leaf that is not a Parameter is most likely an input.
        kind = Tensor if backward.accumulates and not self._gradients.count else nn.Parameter
        leaves = (leaf for leaf in leaves_in(roots_of(backward.outputs)) if issubclass(type(leaf), kind))
        strays = [leaf for leaf in leaves if not self._is_stepped(leaf)][:_MAX_WEIGHTS]
        leaves_now: _Leaves = [(weakref.ref(leaf), (leaf.device, leaf.dtype)) for leaf in strays]
        before, self._looks[site] = self._looks.get(site), (leaves_now, totals_of(strays))
        if before is not None and strays:
            old, new = (_by_leaf(*look) for look in (before, self._looks[site]))
            self.were_seen = any(old[key] != new[key] for key in old.keys() & new.keys())

    def note_first_step(self, optimizer: OptimizerInfo) -> None:
        """Stop comparing an optimizer's parameters, even if the optimizer is freed before the next comparison."""
        stepped = {id(reference) for item in optimizer.parameters() for reference in weakref.getweakrefs(item)}
        for leaves, _ in self._looks.values():
            leaves[:] = [(reference, None if id(reference) in stepped else form) for reference, form in leaves]

    def _is_stepped(self, leaf: Tensor) -> bool:
        """Return whether a step has begun for a leaf. A program may make an optimizer only for its `zero_grad`."""
        gradient = self._gradients.of(leaf)
        # LBFGS updates before its first step has ended, which only `used_at` shows.
        return gradient is not None and any(owner.last_step or owner.used_at for owner in gradient.owners)

    def forget(self) -> None:
        """Drop our weak references, since `swap_tensors` refuses a tensor that has one."""
        self._looks.clear()


def _by_leaf(leaves: _Leaves, read: Numbers) -> dict[object, str]:
    """Return each leaf's numbers as text, in which NaN equals NaN. A tensor's weak reference identifies it."""
    return {(id(reference), form): repr(numbers) for (reference, form), numbers in zip(leaves, read()) if numbers}
