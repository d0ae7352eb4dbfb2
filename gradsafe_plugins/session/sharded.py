"""What happens around the steps and backwards of a run under FSDP or DeepSpeed."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from gradsafe_plugins._torch.dates import clock_of, date_of
from gradsafe_plugins._torch.holders import keys_in, tensor_in
from gradsafe_plugins._torch.sharding import FSDP2, sharding_of, stepping_engine
from gradsafe_plugins._torch.tensors import describe, without_overrides
from gradsafe_plugins.ledger.events import Backward, Read, Step, Write
from gradsafe_plugins.ledger.graph import nodes_in, nodes_toward, roots_of
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.places import NOWHERE
from gradsafe_plugins.ledger.records import LOST_SHARDED
from gradsafe_plugins.ledger.shards import Update
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.taps.announcer import SHARDED
from gradsafe_plugins.taps.stale_slots import slots_of

_NO_ORDER = "{engine} keeps gradients out of sight, so its optimizers' clears and steps are not checked against them"
_NOT_FOUND = "some sharded weights could not be found, so a step between their forward and backward is missed"
_OTHER_THREAD = "sharded weights were saved on one thread and changed on another, and nothing tells which came first"


class Sharded:
    """Tells the ledger of each step of sharded weights, and searches each graph for slots that predate one."""

    def __init__(self, ledger: Ledger, course: Course, reporter: Reporter) -> None:
        self._ledger = ledger
        self._shards = ledger.shards
        self._course = course
        self._reporter = reporter
        self._shards.has_dates = course.can.tripwire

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
        if self._ledger.running.current() is not None:
            # There is often one optimizer for each weight here, so no search is made for any.
            stepped = (item for item in info.parameters() if item.grad is not None)
            if self._shards.has_shards and self._shards.note_write(stepped, lambda: Write("step", step.place, step)):
                self._ledger.saves.note_step(step.serial)
        elif info.sharding is not None:
            self._shards.note_step(info, Write("step", step.place, step))
            if self._shards.has_shards:
                self._reporter.note_blind_spot(SHARDED)
            if not info.sharding.is_complete:
                self._ledger.history.unlogged_step = step.serial

    def search(self, backward: Backward, inputs: Sequence[Any]) -> None:
        """Hooked slots and readers answer for themselves, when they are read."""
        latest, course = self._shards.latest, self._course
        self._shards.before_backward()
        if latest is None or not (course.can.tripwire and course.plan.records):
            return
        roots = roots_of(backward.outputs)
        old = [node for node in nodes_in(roots) if date_of(node) < latest.date]
        if old and inputs:
            old = list(set(old).intersection(nodes_toward(roots, inputs)))
        with without_overrides():
            for field, slot in slots_of(old):
                identity, key = keys_in(slot)
                if key:
                    tensor = tensor_in(slot)
                    read = Read(NOWHERE, 0, describe(tensor))
                    if self._shards.judge(tensor, identity, read, functools.partial(self._is_later, field.node)):
                        read.attribute_to(field.node)
                        backward.reads.append(read)

    def _is_later(self, node: Any, update: Update) -> bool:
        if clock_of(node) != update.clock:
            self._ledger.running.doubt(_OTHER_THREAD)
            return False
        return date_of(node) < update.date

    def after_backward(self, backward: Backward) -> None:
        """Outside the window the timeline has neither of the events that a finding shows."""
        writes = (read.write for read in backward.reads if read.loss == LOST_SHARDED)
        steps = {write.step: None for write in writes if write and write.step}
        if steps and self._course.phase is not Phase.WATCHING and backward.place is not None:
            for step in steps:
                self._reporter.timeline.add("step", step.place, step.serial, [step.optimizer])
            self._reporter.timeline.add("backward", backward.place, backward.serial)
