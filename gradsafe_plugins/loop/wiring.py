"""This module follows parameters that seem to be left out of training, until they turn out to change.

The rules parameter-not-optimized and parameter-without-gradient add them, and report those that never do.
"""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from gradsafe_plugins._torch.devices import FLOATS, is_capturing
from gradsafe_plugins._torch.tensors import PLAIN_TYPES, is_backed, same_values, storage_key, unobserved, version_of
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.source.module_tree import parameter_in
from gradsafe_plugins.source.places import Place, here
from gradsafe_plugins.source.reach import held_closely

_MAX_MODULES = 4096
# Programs give such names to the networks that are meant to stay as they are.
_FIXED = re.compile(
    r"loss|criteri|perceptual|lpips|vgg|teacher|targ|tgt|frozen|fixed|pretrained|reference|reward_?model|momentum|shadow"
    r"|(^|[^a-z])(ema|ref|old)($|[^a-z])",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Unmoved:
    """This is a parameter that has not changed. It is found through its module, as `swap_tensors` refuses weakrefs."""

    module: weakref.ref[nn.Module]
    name: str
    stamp: tuple[int, int, int]  # its storage, version and id
    sums: Tensor  # the parameter's sum and norm when it was added
    optimizer: OptimizerInfo  # the optimizer that holds it, or that trains the rest of its model
    awaits_gradient: bool  # True if it lacks a gradient, and False if it lacks an optimizer
    steps: int = 0  # how many steps any optimizer has taken since it was added
    has_alias: bool = False  # `.data` or NumPy can change it without a new version, so only its values can tell


class Wiring:
    """This class holds the parameters that seem untrained. Their values are compared only at exit."""

    def __init__(self, gradients: Gradients, name_of: Callable[[nn.Module], str]) -> None:
        self.name_of = name_of
        self.unmoved: dict[int, Unmoved] = {}  # by the key of its storage
        self._gradients = gradients
        # By module id: where it got a parameter, with the count of optimizers then; and the checkpoint that ran it.
        self._made: dict[int, tuple[weakref.ref[nn.Module], Place, int]] = {}
        self._checkpointed: dict[int, tuple[weakref.ref[nn.Module], Place, tuple[str, ...]]] = {}

    def suspect(self, module: nn.Module, name: str, optimizer: OptimizerInfo, awaits_gradient: bool) -> Unmoved | None:
        """Start to follow a parameter. Return None if it is followed already, or a change could not be detected."""
        parameter = parameter_in(module, name)
        assert parameter is not None
        is_usual = type(parameter) in PLAIN_TYPES and parameter.dtype in FLOATS and is_backed(parameter)
        if not is_usual or is_capturing():
            return None
        item = Unmoved(weakref.ref(module), name, stamp_of(parameter), _sums(parameter), optimizer, awaits_gradient)
        return item if self.unmoved.setdefault(storage_key(parameter), item) is item else None

    def still_suspects(self, item: Unmoved, least_steps: int) -> bool:
        return self.unmoved.get(item.stamp[0]) is item and item.steps >= least_steps and not item.has_alias

    def follow(self, stepped: OptimizerInfo) -> None:
        """Drop the parameters that show a sign of training. This is called after each step."""
        for key, item in list(self.unmoved.items()):
            if item.optimizer is stepped and item.module() is None:  # replaced, as a target network may be
                self.unmoved.pop(key, None)
        for key, item, parameter in self._alive():
            item.steps += 1
            if parameter is None or stamp_of(parameter) != item.stamp or not self._still_waits(item, parameter):
                self.unmoved.pop(key, None)

    def _still_waits(self, item: Unmoved, parameter: Tensor) -> bool:
        awaited = parameter.grad if item.awaits_gradient else self._gradients.of(parameter)
        return parameter.requires_grad and awaited is None

    def note_alias(self, tensor: Tensor) -> None:
        """Record that the program has reached a tensor's memory through `.data` or NumPy."""
        item = self.unmoved.get(storage_key(tensor))
        if item is not None:
            item.has_alias = True

    def compare_values(self) -> None:
        """At exit, drop the parameters whose values have changed. Loading a checkpoint may have moved versions."""
        for key, item, parameter in self._alive():
            if parameter is not None and _can_tell(parameter, item) and same_values(_sums(parameter), item.sums):
                item.has_alias = False
            else:
                del self.unmoved[key]

    def _alive(self) -> Iterator[tuple[int, Unmoved, Tensor | None]]:
        for key, item in list(self.unmoved.items()):
            module = item.module()
            if module is not None:
                yield key, item, parameter_in(module, item.name)

    def note_new_parameter(self, module: nn.Module) -> None:
        if self._gradients.optimizers and len(self._made) < _MAX_MODULES:
            self._made[id(module)] = weakref.ref(module), here(), self._gradients.count

    def made_after(self, module: nn.Module, optimizer_number: int) -> Place | None:
        """Return where a module got a parameter, if that optimizer existed by then."""
        reference, place, optimizers = self._made.get(id(module), (None, None, 0))
        return place if reference is not None and reference() is module and optimizers >= optimizer_number else None

    def note_checkpoint_without_graph(self, function: Any, place: Place) -> None:
        """Record the modules in a reentrant checkpoint, none of whose inputs needs gradient."""
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        for module in held_closely([function])[1] if len(self._checkpointed) < _MAX_MODULES else ():
            self._checkpointed[id(module)] = weakref.ref(module), place, names

    def checkpointed(self) -> list[tuple[nn.Module, Place, tuple[str, ...]]]:
        """Return the modules that such checkpoints held, each with the place and the names that its function uses."""
        held = ((reference(), place, names) for reference, place, names in list(self._checkpointed.values()))
        return [(module, place, names) for module, place, names in held if module is not None]


def stamp_of(parameter: Tensor) -> tuple[int, int, int]:
    return storage_key(parameter), version_of(parameter), id(parameter)


def sounds_fixed(*names: str) -> bool:
    """Return whether one of the names suggests a network that is not meant to train, such as `teacher`."""
    return any(map(_FIXED.search, names))


def _can_tell(parameter: Tensor, item: Unmoved) -> bool:
    """Return whether a parameter's values can show that it was never trained."""
    if (id(parameter), parameter.device, parameter.dtype) != (item.stamp[2], item.sums.device, item.sums.dtype):
        return False
    # An alias most likely means an update by hand. That is not worth a device sync, and half precision may hide it.
    shows_updates = parameter.device.type == "cpu" and parameter.element_size() > 2
    return is_backed(parameter) and (shows_updates or not item.has_alias)


def _sums(parameter: Tensor) -> Tensor:
    """Return two sums, left on the device. One would not do, since the gradient of a softmax adds up to zero."""
    with unobserved():
        return torch.stack([parameter.sum(), parameter.norm()])
