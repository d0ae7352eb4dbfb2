"""What happens around the steps of a run under FSDP or DeepSpeed."""

from __future__ import annotations

from gradsafe_plugins._torch.sharding import FSDP2, sharding_of, stepping_engine
from gradsafe_plugins.loop.events import Step, Write
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.saved.writes import SHARDED
from gradsafe_plugins.session.reporter import Reporter

_NO_ORDER = "{engine} keeps gradients outside `.grad`, so the order of zero_grad, backward and step was not checked"
_NOT_FOUND = "some sharded weights could not be found, so a step between their forward and backward would be missed"


class Sharded:
    """Notes each step of sharded weights."""

    def __init__(self, loop: Loop, saves: SavedTensors, reporter: Reporter) -> None:
        self.unknown_step = 0  # the serial of the last one whose weights were not all found
        self._loop = loop
        self._shards = loop.shards
        self._saves = saves
        self._reporter = reporter

    def meet(self, info: OptimizerInfo) -> None:
        """At the optimizer's first step, and at each step of one that is sharded."""
        parameters, optimizer = info.parameters(), info.optimizer()
        if optimizer is None or info.has_master_weights or len(parameters) == info.sharded_parameters:
            return
        sharding = sharding_of(optimizer, parameters)
        info.note_sharding(sharding, len(parameters), stepping_engine())
        if sharding is None:
            return
        self._shards.follow(info, sharding)
        if not sharding.is_complete:
            self._reporter.note_blind_spot(_NOT_FOUND)
        if sharding.engine != FSDP2:
            self._reporter.note_blind_spot(_NO_ORDER.format(engine=sharding.engine))

    def note_update(self, step: Step, info: OptimizerInfo) -> None:
        """`info`, which is the step's optimizer or one inside it, is about to change its weights."""
        if self._loop.running.current() is not None:
            # There is often one optimizer for each weight here, so no search is made for any.
            stepped = (item for item in info.parameters() if item.grad is not None)
            if self._shards.has_shards and self._shards.note_write(stepped, lambda: Write("step", step.place, step)):
                self._saves.note_step(step.serial)
        elif info.sharding is not None:
            self._shards.note_step(info, Write("step", step.place, step))
            if self._shards.has_shards:
                self._reporter.note_blind_spot(SHARDED)
            if not info.sharding.is_complete:
                self.unknown_step = step.serial
