"""The parts of the ledger together, and what each kind of write means for them."""

from __future__ import annotations

import threading
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.engine import sequence_number_of
from gradsafe_plugins._torch.entry_points import is_batch_counter
from gradsafe_plugins._torch.tensors import (
    DATA,
    WeakStorage,
    base_of,
    has_memory,
    identity_of,
    parameter_behind,
    parts_of,
    storage_key,
    unobserved,
    version_of,
    whole_storage,
)
from gradsafe_plugins.ledger.aliases import AliasWrites
from gradsafe_plugins.ledger.clips import Clips, Scaling
from gradsafe_plugins.ledger.copies import Copies, Copy
from gradsafe_plugins.ledger.events import Backward, Step, Write, next_serial
from gradsafe_plugins.ledger.gradients import Gradients
from gradsafe_plugins.ledger.history import Change, History
from gradsafe_plugins.ledger.holdings import WaitingHoldings
from gradsafe_plugins.ledger.neighbours import Neighbours
from gradsafe_plugins.ledger.optimizers import OptimizerInfo
from gradsafe_plugins.ledger.origins import Origins
from gradsafe_plugins.ledger.reach import Explorer
from gradsafe_plugins.ledger.readings import Readings
from gradsafe_plugins.ledger.records import Saved
from gradsafe_plugins.ledger.running import Running
from gradsafe_plugins.ledger.saved import NO_OVERWRITES, Overwrites, SavedTensors
from gradsafe_plugins.ledger.shards import Shards
from gradsafe_plugins.ledger.suspects import Suspects
from gradsafe_plugins.ledger.trust import Habits
from gradsafe_plugins.ledger.wiring import Wiring


class Ledger:
    """All that is known about one run. Taps write to it, and rules read it."""

    def __init__(
        self,
        max_copy_mb: Callable[[], float],
        is_ignored: Callable[[Write], bool],
        on_blind: Callable[[str], None],
        has_dates: bool,
        name_of: Callable[[torch.nn.Module], str],
    ) -> None:
        self.running = Running()
        self.history = History()
        self.gradients = Gradients(self.running)
        self.clips = Clips(self.gradients)
        self.scaling = Scaling()
        self.origins = Origins(self.gradients, has_dates)
        self.wiring = Wiring(self.gradients, name_of)
        self.copies = Copies(max_copy_mb, on_blind)
        self.shards = Shards(self.running, is_ignored)
        self.saves = SavedTensors(self.copies, self.running, self.shards, is_ignored)
        self.readings = Readings(self.history, self.saves, self.copies, self.running, is_ignored)
        self.graph_outlived_step = False
        self.aliases = AliasWrites()
        self.neighbours = Neighbours()
        self.suspects = Suspects(self.copies)
        self.habits = Habits()
        self._holdings = WaitingHoldings(self.history)
        self.is_ignored = is_ignored

    def sweep(self) -> bool:
        """Forget what has been freed, and return whether a graph is waiting."""
        graph_waits = self.saves.sweep() or bool(self.history.waiting)
        self.history.sweep()
        if self.neighbours.index.references:
            self.neighbours.index.sweep()
        self.aliases.sweep(graph_waits)
        return graph_waits

    def forget_tensor(self, tensor: Tensor) -> None:
        """`swap_tensors` refuses a tensor that anything refers to."""
        self.gradients.forget_tensor(tensor)
        self.suspects.forget_tensor(tensor)

    def graph_waits(self) -> bool:
        """As of the last sweep."""
        return self.saves.any_alive() or bool(self.history.waiting)

    def has_work(self) -> bool:
        """A quick test of whether a sweep, or anything else, could find something."""
        saves, history = self.saves, self.history
        has_records = saves.intact.references or saves.damaged.references or saves.statistics.references
        return bool(has_records or history.waiting or history.changes or self.suspects.entries)

    def is_at_rest(self) -> bool:
        """Whether no graph is waiting."""
        return not (self.graph_waits() and self.sweep())

    def before_backward(self) -> Overwrites:
        """Settle what is at fault, before the backward frees the records that show it."""
        if self.history.changes:
            self.history.find_faults(self.saves.is_damaged, self.is_ignored)
        overwrites = self.saves.overwritten() if self.saves.damaged.references else NO_OVERWRITES
        if self.history.waiting or overwrites.all:
            self.readings.before_backward(overwrites)
        return overwrites

    def concerns(self, key: int) -> bool:
        """A quick test of whether a write to this storage may matter."""
        saves = self.saves
        return bool(
            key in saves.intact.references
            or key in saves.damaged.references
            or key in saves.statistics.references
            or self.history.waiting
        )

    def concerns_inside(self, step: Step, target: Tensor, key: int) -> bool:
        """A step's parameters are guarded already, but it may also write a model whose master weights it lists."""
        if self.saves.holds(key) or self.readings.active:
            return True
        if key in step.storages or not self.history.waiting or self.running.current() is not None:
            return False
        return parameter_behind(target) is not None or self._holdings.includes(key, step.serial)

    def before_rebind(self, tensor: Tensor, value: Tensor, records: list[Saved], describe: Callable[[], Write]) -> None:
        """`tensor.data = value` is about to run, and stock PyTorch would read the new data for `records`."""
        key = storage_key(tensor)
        if self.readings.active or self.readings.rewinder.shown:
            self.readings.note_rebind(tensor, describe)
        is_moved = (tensor.device, tensor.dtype) != (value.device, value.dtype)  # offloaded or cast, not overwritten
        logs = self.history.waiting and (records or (not is_moved and self._may_be_an_input(tensor, key)))
        if logs or records:
            write = describe()
            if records or self.history.was_asked_for(key):
                self.history.note_write_to_used()
            if logs:
                self._log_rebind(tensor, write, bool(records))
            self.neighbours.before_write(key, write, None)
            self.saves.before_rebind(records, tensor, write)

    def before_write(
        self,
        target: Tensor,
        key: int,
        describe: Callable[[], Write],
        statistics: bool = False,
        rebinds: bool = False,
        rebases: bool = False,
    ) -> list[Saved]:
        """Return the records that it reaches. `rebinds`: it changes shape or storage. `rebases`: autograd notes it."""
        saves, readings = self.saves, self.readings
        if self.history.waiting:
            self.history.check_kept(key)
        if readings.active or readings.rewinder.shown:
            readings.note_write(target, key, describe)
        hits_saved = self._may_be_saved(key) or key in saves.statistics.references
        logs = bool(self.history.waiting) and (hits_saved or self._may_be_an_input(target, key))
        if not hits_saved and not logs:
            return []
        write = describe()
        if write.certain and not statistics and (hits_saved or self.history.was_asked_for(key)):
            self.history.note_write_to_used()
        whole = None
        if logs and (write.certain or hits_saved or self._is_parameter(target, key)):
            # BatchNorm saves its statistics in training too, but does not read them.
            is_suspect = hits_saved and not (statistics and not saves.holds_other_than_statistics(key))
            whole = self._log_write(target, key, write, is_suspect, statistics)
            if rebinds:
                self._log_rebind(target, write, is_suspect)
            if rebases:
                self.history.note_rebase(key)
        if self.neighbours.index.references:
            self.neighbours.before_write(key, write, None)
        victims = saves.before_write(key, write, whole, statistics)
        if victims and write.step is None and not rebinds:
            self.neighbours.spare(key, victims, [target])
        if readings.active:
            readings.after_protecting(key, write, victims)
        return victims

    def before_unsure_writes(self, targets: list[Tensor], write: Write) -> Callable[[], None]:
        """Log a write to each. The function that is returned takes back those whose version has not moved."""
        logged = []
        for target in targets if self.history.waiting else ():
            key = storage_key(target)
            self.history.check_kept(key)
            if not target.is_inference() and (self.saves.holds(key) or self._may_be_an_input(target, key)):
                earlier = self.history.latest
                self._log_write(target, key, write, self.saves.holds(key))
                if self.history.latest != earlier:
                    logged.append((target, version_of(target), key, self.history.changes[key][-1]))

        def retract() -> None:
            for target, version, key, change in logged:
                if version_of(target) == version:
                    self.history.retract(key, change)

        return retract

    def before_step(self, info: OptimizerInfo, write: Write, imminent: bool) -> bool:
        """The optimizer may write its parameters by any means, tapped or not. Return whether a graph is waiting."""
        assert write.step is not None
        is_waiting = self.graph_waits()
        if self.running.current() is None:
            self.graph_outlived_step = is_waiting
        if is_waiting:
            self._guard_parameters(self.gradients.note_update(write.step, info, imminent), write)
        elif self.aliases.expects_unhooked and info.may_hide_writes:
            for parameter in info.parameters():
                self.aliases.note(parameter, graph_waits=False)
        return is_waiting

    def after_step(self, step: Step, logged: bool) -> None:
        """`logged`: in the history, if a reader was waiting."""
        backward = self.running.current() if self.running.backwards else None
        step.optimizer.note_step(step, threading.get_ident() if backward is None else backward.thread)
        if backward is None:
            self.saves.note_step(step.serial)
        if not logged:
            self.history.unlogged_step = step.serial
        if self.wiring.unmoved and backward is None:
            self.wiring.follow(step.optimizer)

    def _guard_parameters(self, parameters: list[Tensor], write: Write) -> None:
        saves, history = self.saves, self.history
        targets = {storage_key(part): part for item in parameters for part in (item, *parts_of(item))}
        identities = {identity_of(parameter): parameter for parameter in parameters}
        # cuDNN moves the weights of an RNN without a tap, and their old storage shares the version counter.
        former = {key for identity, key, _ in list(saves.parameters) if identity in identities} - targets.keys()
        assert write.step is not None
        write.step.storages.update(targets, former)
        if self.readings.active or self.readings.rewinder.shown:
            for key in (*targets, *identities):
                self.readings.before_write(key)
        if write.step.optimizer.may_hide_writes and write.certain:
            for target in targets.values():
                self.aliases.note(target, graph_waits=True)
        copies = self._log_step(targets, identities, former, write) if history.waiting else {}
        for key in (*targets, *former):
            self.neighbours.before_write(key, write, parameters)
            victims = saves.before_write(key, write, copies.get(key))
            if victims and key in targets:
                self.neighbours.spare(key, victims, parameters)

    def _log_step(
        self, targets: dict[int, Tensor], identities: dict[int, Tensor], former: set[int], write: Write
    ) -> dict[int, Copy | None]:
        for key in (*targets, *former):
            self.history.check_kept(key)
        hits_saved = any(map(self._may_be_saved, (*targets, *former)))
        if self.running.current() is not None and not hits_saved:
            wanted: set[int] = set()  # a step inside backward follows the last use
        elif hits_saved:
            wanted = set(targets)
        else:
            explorer = Explorer()
            wanted = {key for reader in self.history.readers() for key in explorer.reach(reader.roots()).among(targets)}
        copies = {
            key: self._log_write(target, key, write, self._may_be_saved(key), copied=key in wanted)
            for key, target in targets.items()
        }
        for parameter in identities.values():
            if storage_key(parameter) in wanted:
                self._log_rebind(parameter, write, hit_saved=False)
        for key in former:
            for saved in self.saves.records_in(key)[:1]:
                self._log_write(saved.tensor, key, write, hit_saved=True, copied=False)
        return copies

    def _may_be_saved(self, key: int) -> bool:
        """In a record, or in an unhooked slot that the tripwire will look for."""
        return self.saves.holds(key) or key in self.suspects.entries

    def _may_be_an_input(self, target: Tensor, key: int) -> bool:
        """Whether a reader's forward may have used an unsaved tensor."""
        backward = self._backward_at_work()
        if backward is not None:
            # A hook may update weights by hand. A recomputation only repeats the writes of its forward.
            reading = self.readings.current
            if (reading is not None and reading.reader.recomputes) or not self._holdings.includes(key, backward.serial):
                return False
        return not (self.gradients.is_gradient(key) or is_batch_counter(target))

    def _backward_at_work(self) -> Backward | None:
        """The running one, unless it is recomputing a forward that has readers."""
        backward = self.running.current()
        reading = backward and self.readings.current
        return None if reading and self.history.newest_reader > reading.began else backward

    def _log_write(
        self,
        target: Tensor,
        key: int,
        write: Write,
        hit_saved: bool,
        statistics: bool = False,
        copied: bool | None = None,
    ) -> Copy | None:
        """Return the copy of the whole storage, if one was made."""
        history = self.history
        inside = history.open_readers()
        if inside and not statistics:
            inside = history.yet_to_use(key, inside)
        if not history.is_news(key, inside, hit_saved, write) or not has_memory(target):
            return None
        of_parameter = write.step is not None or self._is_parameter(target, key)
        if copied is None:
            is_worth_it = of_parameter or (not (statistics and inside) and self._is_worth_copying(target, key, inside))
            copied = hit_saved or (is_worth_it and self._backward_at_work() is None)
        with unobserved():
            copy = self.copies.take(whole_storage(target), spare=True) if copied else None
        had_no_room = copied and copy is None and not statistics
        details = {"copy": copy, "statistics": statistics, "had_no_room": had_no_room}
        history.add(key, self._change(target, write, inside, hit_saved, of_parameter, **details))
        return copy

    def _log_rebind(self, tensor: Tensor, write: Write, hit_saved: bool) -> None:
        """`tensor` is about to stand for other data."""
        history, key = self.history, identity_of(tensor)
        inside = history.open_readers()
        if not history.waiting or not history.is_news(key, inside, hit_saved, write) or not has_memory(tensor):
            return
        of_parameter = write.step is not None or parameter_behind(tensor) is not None
        binding = None
        if hit_saved or of_parameter or self._is_worth_copying(tensor, storage_key(tensor), inside):
            with unobserved():
                binding = tensor, DATA.__get__(tensor)
        elif write.operation != "data":
            return  # the entry for its storage says enough
        history.add(key, self._change(tensor, write, inside, hit_saved, of_parameter, binding=binding))

    def _change(
        self, tensor: Tensor, write: Write, inside: frozenset[int], hit_saved: bool, of_parameter: bool, **details: Any
    ) -> Change:
        at_fault = hit_saved and self.running.current() is not None and not self.is_ignored(write)
        return Change(
            next_serial(),
            write,
            WeakStorage(tensor),
            storage_key(tensor),
            inside,
            hit_saved=hit_saved,
            of_parameter=of_parameter,
            at_fault=at_fault,
            is_proven=at_fault,
            **details,
        )

    def _is_parameter(self, target: Tensor, key: int) -> bool:
        if target.grad_fn is not None and torch.is_grad_enabled():
            return False
        return parameter_behind(target) is not None or self.gradients.holds_parameter(key)

    def _is_worth_copying(self, target: Tensor, key: int, inside: frozenset[int]) -> bool:
        """Of a tensor that nothing has saved. Copying every activation would undo what a checkpoint is for."""
        history = self.history
        if history.was_asked_for(key):
            return True
        if inside:
            return False
        base = base_of(target)
        node = (target if base is None else base).grad_fn
        if node is None:
            return not target.is_inference()
        checkpoint = history.newest_checkpoint() if history.newest_checkpoint else None
        number = sequence_number_of(node)
        return checkpoint is not None and number is not None and number + 1 < checkpoint.sequence_number

    def forget_storage(self, key: int, follow: Tensor | None = None) -> bool:
        if self.readings.rewinder.shown:
            self.readings.before_write(key)
        self.history.forget(key)
        return self.saves.forget_storage(key, follow)
