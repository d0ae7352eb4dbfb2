"""This module records what happens to gradients between a backward and its step: clipping and GradScaler's work.

session/ reports each call, and the rules on clipping and on scaled gradients read the record.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import deque
from typing import Any, Iterable

from torch import Tensor

from gradsafe_plugins._torch import sequence_numbers
from gradsafe_plugins._torch.clipping import initial_scale
from gradsafe_plugins._torch.tensors import sorted_shapes
from gradsafe_plugins.loop.events import Backward, Clip, Gradient, OptimizerInfo, Scale, next_serial
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.graph import children, roots_of
from gradsafe_plugins.source.named_values import iterator_given_to

_MAX_SITES = 256
_NEAR_THE_LOSS = 8  # how many nodes to search for the scaler's product, which may yet be divided or added to


class Clips:
    """This class records each clip with the optimizers whose unapplied gradient it clips, or as having no effect."""

    def __init__(self, gradients: Gradients) -> None:
        self.without_effect: dict[object, Clip] = {}  # the latest clip of each call site that has never had an effect
        self._gradients = gradients
        self._effective: set[object] = set()  # the call sites whose clip has had an effect
        self._empty: dict[object, object] = {}  # the empty iterator that each call site was last given

    def note(self, clip: Clip, given: object, parameters: list[Tensor]) -> list[Gradient]:
        """Record a clip that is about to run, and return the gradients that it may change. `given` is its argument."""
        gradients = self._gradients
        gradients.refresh()
        known = gradients.all_of(parameters)
        gradients.note_changes_by_hand(known)
        clip.owners = dict.fromkeys(itertools.chain.from_iterable(map(operator.attrgetter("owners"), known)))
        affected = [owner for owner in clip.owners if any(_is_fresh(gradient, owner) for gradient in known)]
        for owner in affected:
            owner.clips.append(clip)
        if len(self.without_effect) + len(self._effective) + len(self._empty) > _MAX_SITES:
            return known
        # A gradient that belongs to no optimizer is used some other way, such as by being copied to master weights.
        if affected or any(gradients.of(item) is None and _has_grad(item) for item in parameters):
            self._effective.add(clip.identity)
            self.without_effect.pop(clip.identity, None)
            return known
        if not parameters and not hasattr(given, "__next__"):
            given = iterator_given_to("clip")  # a framework may have made a list of it
        if not parameters and given is not None:
            clip.is_used_up = self._empty.get(clip.identity) is given
            self._empty[clip.identity] = given
        if clip.is_used_up or clip.identity not in self._effective:  # the first call may have exhausted it
            clip.covers = frozenset(map(id, parameters))
            clip.shapes = sorted_shapes(parameters)
            clip.is_trainable = any(item.requires_grad for item in parameters)
            self.without_effect[clip.identity] = clip
        return known


def _has_grad(tensor: Tensor) -> bool:
    return not tensor.is_leaf or tensor.grad is not None  # reading a non-leaf's `.grad` warns


def _is_fresh(gradient: Gradient, owner: OptimizerInfo) -> bool:
    return owner in gradient.owners and (owner.hides_gradients or bool(gradient.fresh_for(owner)))


class Scaling:
    """This class knows which losses a GradScaler has scaled, and what is known of the scale without a device sync."""

    def __init__(self) -> None:
        self._read: dict[int, float] = {}  # what `get_scale` last returned, by the id of the scaler
        self._losses: deque[tuple[range, weakref.ref[Any]]] = deque(maxlen=16)  # each scaler's new nodes, by number

    def note_read(self, scaler: Any, value: float) -> None:
        self._read[id(scaler)] = value

    def note_scaled(self, scaler: Any, made: range) -> None:
        self._losses.append((made, weakref.ref(scaler)))

    def note_unscaled(self, scaler: Any, optimizers: Iterable[OptimizerInfo]) -> None:
        for info in optimizers:
            info.unscaled_at, info.scale = next_serial(), self._scale_of(scaler)

    def scale_in(self, backward: Backward) -> Scale | None:
        """Return the factor by which a backward's loss was scaled, or None if it was not."""
        nodes = roots_of(backward.outputs) if self._losses else []
        for node in itertools.islice(nodes, _NEAR_THE_LOSS):  # grows while it is read
            for made, reference in list(self._losses):
                if sequence_numbers.number_of(node) in made and (scaler := reference()) is not None:
                    return self._scale_of(scaler)
            nodes += children(node)
        return None

    def _scale_of(self, scaler: Any) -> Scale:
        read = self._read.get(id(scaler))
        return Scale(initial_scale(scaler), False) if read is None else Scale(read, True)
