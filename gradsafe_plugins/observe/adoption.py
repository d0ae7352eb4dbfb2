"""Takes over saved tensors of a graph that was built while no hooks were on."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor

from gradsafe_plugins.observe.events import OptimizerInfo, Step, Write
from gradsafe_plugins.observe.graph import Node, probing, walk
from gradsafe_plugins.observe.saves import Damage, Saved, SavedTensors
from gradsafe_plugins.observe.tensors import PLAIN_TYPES, set_data, storage_key

IN_PLACE_ERROR = "modified by an inplace operation"
LOST_WHILE_IDLE = "it was overwritten while gradsafe was not watching, so the old values are gone"
_LOST_IN_CHECKPOINT = "its graph was built while gradsafe was not watching, and holds tensors that other hooks keep"
_CHECKPOINT = "torch.utils.checkpoint"
_SHOWS_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[tuple[str, str]]:
    """The attribute of each saved slot, and the one that unpacks it."""
    names = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return [(name, "saved_tensors" if is_custom else name[len("_raw") :]) for name in names]


class Adoption:
    def __init__(self, saves: SavedTensors) -> None:
        self.weights: dict[int, Saved] = {}  # by storage: parameters as they were before a step that is new
        self.recomputes = False  # the graph just adopted holds a checkpoint
        self._parameters: list[Tensor] = []
        self._saves = saves

    def keep_weights(self, parameters: Iterable[Tensor], write: Write) -> None:
        for parameter in parameters:
            key = storage_key(parameter)
            if key not in self.weights:
                # The whole storage, since a saved view may cover any of it.
                whole = parameter.detach()
                with contextlib.suppress(RuntimeError):
                    whole = whole.as_strided((_storage_length(whole),), (1,), 0)
                self.weights[key] = self._saves.record(whole, watch_numpy=False)
                self._saves.protect([self.weights[key]], write)
            self._parameters.append(parameter)

    def release(self) -> None:
        self.weights, self._parameters = {}, []

    @contextlib.contextmanager
    def old_weights_for_recomputation(self) -> Iterator[None]:
        """An unwatched checkpoint cannot be told when it recomputes, so the old weights stay in for the backward."""
        self.recomputes = False
        current = []
        try:
            for parameter in self._parameters:
                kept = self.weights.get(storage_key(parameter))
                old = self._saves.backup_values(kept.damage) if kept else None
                if old is not None and old.dtype == parameter.dtype and type(parameter) in PLAIN_TYPES:
                    current.append((parameter, parameter.data))
                    set_data(parameter, old.as_strided(parameter.shape, parameter.stride(), parameter.storage_offset()))
            yield
        finally:
            for parameter, values in current:
                set_data(parameter, values)

    def adopt(
        self, roots: list[Node], optimizers: Iterable[OptimizerInfo], other_hooks: bool, watched_checkpoints: bool
    ) -> list[tuple[Node, Saved]]:
        """Hook the overwritten slots, so that reading one is repaired or stopped. Return them."""
        if other_hooks and not _SHOWS_HOOKS:
            return []  # looking at a slot could run a checkpoint's recomputation
        steps = _last_steps(optimizers)
        adopted: list[tuple[Node, Saved]] = []
        opaque = recomputes = False
        for node in walk(roots):
            kind: type = type(node)
            for raw_name, name in _slots(kind):
                try:
                    raw = getattr(node, raw_name)
                except RuntimeError:
                    continue  # freed
                slots = [slot for slot in (raw if isinstance(raw, (tuple, list)) else [raw]) if slot is not None]
                hooks = [slot.unpack_hook for slot in slots if _SHOWS_HOOKS and slot.unpack_hook is not None]
                if hooks:
                    homes = {str(getattr(hook, "__module__", "")) for hook in hooks}
                    recomputes |= _CHECKPOINT in homes
                    opaque |= any(not home.startswith(("gradsafe_plugins.", _CHECKPOINT)) for home in homes)
                    continue
                records = self._adopt_slots(node, name, slots, steps)
                recomputes |= records is not None and type(node).__name__.startswith("Checkpoint")
                adopted += [(node, saved) for saved in records or ()]
        # A checkpoint from after the step needs the new weights, so the two kinds cannot share a backward.
        self.recomputes = recomputes and not watched_checkpoints
        for _, saved in adopted if opaque or (recomputes and watched_checkpoints) else ():
            if saved.damage is not None:
                saved.damage = Damage(saved.damage.write, None, None, _LOST_IN_CHECKPOINT)
        return adopted

    def _adopt_slots(self, node: Node, name: str, slots: list[Any], steps: dict[int, Step]) -> list[Saved] | None:
        """None if they are hooked already."""
        expected = None
        with probing(self._saves) as ours:
            try:
                found = getattr(node, name)
            except RuntimeError as error:
                match = re.search(r"expected version (\d+)", str(error))
                if match is None:
                    return []
                expected, found = int(match.group(1)), ()
        if ours:
            return None
        tensors = [item for item in (found if isinstance(found, (tuple, list)) else [found]) if item is not None]
        if expected is None and not any(self._silently_stale(node, storage_key(item), steps) for item in tensors):
            return []

        records = []

        def pack(tensor: Tensor) -> Saved:
            saved = self._saves.record(tensor, watch_numpy=False)
            saved.serial = 0
            # PyTorch names only the first stale tensor of a list, so any that was ever written is suspect.
            if (expected is not None and saved.version > 0) or self._silently_stale(node, saved.key, steps):
                self._mark(saved, expected, len(slots) == 1, steps)
                records.append(saved)
            return saved

        for slot in slots:
            with contextlib.suppress(RuntimeError):  # a slot that holds None
                slot.register_hooks(pack, self._saves.unpack)
        return records

    def _silently_stale(self, node: Node, key: int, steps: dict[int, Step]) -> bool:
        kept = self.weights.get(key)
        if kept is not None:
            # After a step that moved the version, a slot that PyTorch accepts was saved later than the step.
            return kept.tensor._version == kept.version
        if key not in steps or not steps[key].optimizer.hides_writes or not hasattr(node, "_sequence_nr"):
            return False
        # The counter is per thread. The lower bound keeps out the small numbers of other threads' nodes.
        earlier, last = steps[key].optimizer.sequence_numbers
        return bool(earlier <= node._sequence_nr() < last)

    def _mark(self, saved: Saved, expected: int | None, alone: bool, steps: dict[int, Step]) -> None:
        kept = self.weights.get(saved.key)
        if kept is not None and kept.damage is not None:
            old = self._saves.backup_values(kept.damage)
            saved.version = kept.version if expected is None or not alone else expected
            if old is not None and saved.version == kept.version and old.dtype == saved.tensor.dtype:
                tensor = saved.tensor
                view = old.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                backup = self._saves.record(view.conj() if tensor.is_conj() else view, watch_numpy=False)
                saved.damage = Damage(kept.damage.write, backup, kept.damage.copy)
            else:
                loss = kept.damage.loss if old is None else LOST_WHILE_IDLE
                saved.damage = Damage(kept.damage.write, None, None, loss)
        else:
            step = steps.get(saved.key)
            write = Write("", None) if step is None else Write("step", step.place, step)
            saved.damage = Damage(write, None, None, LOST_WHILE_IDLE)
            saved.version = saved.version if expected is None else expected
        self._saves.damaged.add(saved)


def _storage_length(tensor: Tensor) -> int:
    if hasattr(tensor, "untyped_storage"):
        return tensor.untyped_storage().nbytes() // tensor.element_size()
    return len(tensor.storage())


def _last_steps(optimizers: Iterable[OptimizerInfo]) -> dict[int, Step]:
    steps = sorted((info.last_step for info in optimizers if info.last_step), key=lambda step: step.serial)
    by_storage = {}
    for step in steps:
        for position, parameter in enumerate(step.optimizer.parameters()):
            if position >= len(step.updated) or step.updated[position]:
                by_storage[storage_key(parameter)] = step
    return by_storage
