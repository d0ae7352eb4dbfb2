"""The slots that our hooks did not fill: saved while idle, outside a patch's scope, or on another thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Collection, Iterable, Sequence

from torch import Tensor

from gradsafe_plugins._torch.engine import Node, sequence_number, sequence_number_of
from gradsafe_plugins._torch.slots import Field, expected_version, fields_of
from gradsafe_plugins._torch.tensors import memory_keys, storage_key, version_of
from gradsafe_plugins.ledger.events import UNKNOWN_WRITE, Step, Write
from gradsafe_plugins.ledger.graph import fields_in, nodes_toward, walk
from gradsafe_plugins.ledger.history import Change, Kind, Reader
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.places import NOWHERE
from gradsafe_plugins.ledger.records import LOST_NO_ROOM, LOST_WHILE_IDLE, Damage, Saved
from gradsafe_plugins.taps.slots import records_in


class Adoption:
    """Hooks the overwritten ones among such slots, so that reading one is repaired or stopped."""

    def __init__(self, ledger: Ledger, blame: Callable[[Node, Any], tuple[Write, str] | None]) -> None:
        self._blame = blame  # gives the write to a slot and the loss, if the tripwire was on
        self._ledger = ledger
        self._saves = ledger.saves
        self._anchor: Reader | None = None  # stands for the graph that was built while idle
        self._versions: dict[int, tuple[Tensor, int]] = {}  # by storage: a weight, and its version at that time
        self._iteration = 0
        self._is_alone = False  # no other thread can have built part of a graph since
        self._nodes = range(0)  # that graph's sequence numbers

    def expect_unhooked_graph(self, parameters: list[Tensor], iteration: int) -> None:
        """A step is new. Have the weights copied before it, for a graph that was built while no hooks were on."""
        if self._anchor is None:
            self._iteration, self._is_alone = iteration, threading.active_count() == 1
            steps = (info.sequence_numbers[0] for info in self._ledger.gradients.mine())
            self._nodes = range(max(steps, default=0), sequence_number())
            self._anchor = self._ledger.readings.new_reader(Kind.FUNCTION, NOWHERE, self._weights)
        for parameter in parameters:
            self._versions.setdefault(storage_key(parameter), (parameter, version_of(parameter)))

    def _weights(self) -> list[Tensor]:
        return [parameter for parameter, _ in self._versions.values()]

    def note_unhooked_thread(self) -> None:
        self._is_alone = False

    def follow(self, iteration: int) -> None:
        """A later iteration's unhooked slots are another thread's, and younger than the step."""
        if self._anchor is not None and iteration != self._iteration:
            self.release()

    def release(self) -> None:
        self._anchor, self._versions = None, {}

    def unhooked_among(self, roots: list[Node], keys: Collection[int]) -> set[int]:
        """Those of these storages that the graph reads through a slot which neither PyTorch nor we would check."""
        found: set[int] = set()
        for field in fields_in(roots):
            for tensor in self._look(field)[0]:
                found.update(key for key in memory_keys(tensor) if key in keys)
        return found

    def damaged_among(self, roots: list[Node], inputs: Sequence[Any]) -> set[int]:
        """The storages of the damaged records that a backward will read."""
        fields = (field for node in nodes_toward(roots, inputs) for field in fields_of(node))
        ours = (field for field in fields if all(hook == self._saves.unpack for hook in field.unpack_hooks()))
        return {saved.key for field in ours for saved in records_in(field, self._saves) if saved.damage is not None}

    def adopt(self, roots: list[Node]) -> list[tuple[Node, Saved]]:
        """Return the records that were made for overwritten slots."""
        steps = _last_steps(self._ledger.gradients.mine())
        fields = [field for node in walk(roots) for field in fields_of(node)]
        return [(field.node, saved) for field in fields for saved in self._adopt(field, steps)]

    def _look(self, field: Field) -> tuple[list[Tensor], int | None]:
        """The tensors of an unhooked field; or, if PyTorch refuses it, the version that it expected."""
        if field.unpack_hooks():
            return [], None
        with self._saves.collecting(probing=True) as ours:
            try:
                tensors = field.unpack()
            except RuntimeError as error:
                return [], expected_version(error)
        return [] if ours else tensors, None

    def _adopt(self, field: Field, steps: dict[int, Step]) -> list[Saved]:
        tensors, expected = self._look(field)
        # The slots keep `pack`, which must not keep their node.
        number, alone = sequence_number_of(field.node) if sequence_number() else None, len(field.slots) == 1
        if expected is None and not any(self._is_silently_stale(number, storage_key(item), steps) for item in tensors):
            return []
        records = []

        def pack(blamed: tuple[Write, str] | None, tensor: Tensor) -> Saved:
            saved = self._saves.record(tensor, serial=0)
            # PyTorch names only the first stale tensor of a list, so any written one is suspect.
            if (expected is not None and saved.version > 0) or self._is_silently_stale(number, saved.key, steps):
                self._mark(saved, expected, number, alone, steps, blamed)
                records.append(saved)
            return saved

        with self._saves.collecting(probing=True):
            for slot in field.slots:
                with contextlib.suppress(RuntimeError):  # a slot that holds None
                    slot.register_hooks(functools.partial(pack, self._blame(field.node, slot)), self._saves.unpack)
        return records

    def _kept(self, key: int) -> Change | None:
        """The new step's change to this storage."""
        if self._anchor is None or key not in self._versions:
            return None
        change = self._ledger.history.since(key, self._anchor)[1]
        return change if change is not None and change.write.step is not None else None

    def _is_silently_stale(self, number: int | None, key: int, steps: dict[int, Step]) -> bool:
        # The counter is per thread. The lower bounds keep out the small numbers of other threads' nodes.
        if self._kept(key) is not None:
            parameter, version = self._versions[key]
            # After a step that moved the version, a slot that PyTorch accepts was saved later than the step.
            return version_of(parameter) == version and (self._is_alone if number is None else number in self._nodes)
        if key not in steps or not steps[key].optimizer.hides_writes or number is None:
            return False
        return number in range(*steps[key].optimizer.sequence_numbers)

    def _mark(
        self,
        saved: Saved,
        expected: int | None,
        number: int | None,
        alone: bool,
        steps: dict[int, Step],
        blamed: tuple[Write, str] | None,
    ) -> None:
        kept = self._kept(saved.key)
        if kept is None:
            step = steps.get(saved.key)
            if step is not None and number is not None and 0 < step.optimizer.sequence_numbers[1] <= number:
                step = None  # the node is younger
            write, loss = blamed or (UNKNOWN_WRITE, LOST_WHILE_IDLE)
            if step is not None and (write is UNKNOWN_WRITE or write.step is not None):
                write = Write("step", step.place, step)
            self._saves.adopt(saved, saved.version if expected is None else expected, Damage(write, None, loss))
            return
        before_step = self._versions[saved.key][1]
        version = before_step if expected is None or not alone else expected
        copy = kept.copy.part(saved.tensor) if kept.copy is not None and version == before_step else None
        self._saves.adopt(saved, version, Damage(kept.write, copy, LOST_WHILE_IDLE if kept.copy else LOST_NO_ROOM))
        self._ledger.history.note_saved(kept)


def _last_steps(optimizers: Iterable[OptimizerInfo]) -> dict[int, Step]:
    steps = sorted((info.last_step for info in optimizers if info.last_step), key=lambda step: step.serial)
    by_storage = {}
    for step in steps:
        for position, parameter in enumerate(step.optimizer.parameters()):
            if position >= len(step.updated) or step.updated[position]:
                by_storage[storage_key(parameter)] = step
    return by_storage
