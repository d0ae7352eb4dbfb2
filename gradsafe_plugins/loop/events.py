"""This module defines what the rules get to see: the events of a run, and the optimizers that take part in them.

session/ makes a `Backward`, `Clip` or `Step` for each call, and saved/ adds each `Write` and `Read`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import threading
import types
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins._torch.engine import Node, forward_traceback
from gradsafe_plugins._torch.entry_points import HIDDEN_UPDATES
from gradsafe_plugins._torch.saved_tensors import is_training_norm
from gradsafe_plugins._torch.sharding import DEEPSPEED, FSDP2, Sharding
from gradsafe_plugins.source.bytecode import attributes_used
from gradsafe_plugins.source.cells import with_cells_named
from gradsafe_plugins.source.places import Place, line_of

# A *serial* is an event's number in the order of all events. A saved tensor carries that of the last event before it.
next_serial: Callable[[], int] = itertools.count(1).__next__
MAX_CONTRIBUTIONS = 32  # how many backwards are remembered for each `.grad`
_MOST_SKIPS = 20  # this many halvings take a GradScaler's default scale below 1
_contributions = operator.attrgetter("contributions")


@dataclass(eq=False)
class Step:
    """A step is one call of an optimizer's `step`, together with any that are nested in it."""

    optimizer: OptimizerInfo
    place: Place
    iteration: int
    identity: tuple[object, ...] = ()  # a key that is equal for all calls from one call site
    has_closure: bool = False
    has_arguments: bool = False
    is_scaled: bool = False  # GradScaler.step made the call; on an overflow, a fused optimizer changes nothing
    has_swapped: bool = False  # a parameter was replaced after it had got its gradient
    serial: int = 0  # 0 until the update begins, and for a step that a GradScaler skipped
    storages: set[int] = field(default_factory=set)  # the updated parameters' storages, if a graph awaited backward
    closure_ran_backward: bool = False  # Lightning's manual optimization passes a closure that does nothing


@dataclass(eq=False)
class Clip:
    """A clip is one call of `clip_grad_norm_`, `clip_grad_value_` or a similar function."""

    place: Place
    identity: object  # a key that is equal for all calls from one call site
    serial: int
    limit: float | None  # the maximum norm or value; None if that is a tensor, since reading it would sync
    owners: dict[OptimizerInfo, None] = field(default_factory=dict)  # the optimizers of its parameters
    # `covers`, `shapes` and `is_trainable` are filled in only for a clip that found no gradient to clip.
    covers: frozenset[int] = frozenset()  # the ids of its parameters
    shapes: tuple[torch.Size, ...] = ()  # the sorted shapes of its parameters
    is_trainable: bool = False  # one of its parameters requires grad
    is_used_up: bool = False  # it was given the same exhausted iterator as in its last call


class Scale(NamedTuple):
    """This is a GradScaler's factor, as far as it is known without waiting for the device."""

    value: float
    was_read: bool  # the program called `get_scale`, and may correct for it; if not, `value` is the initial scale


@dataclass(eq=False)
class Write:
    """A write is a change to a tensor's memory, or an operation that makes an unseen change possible."""

    operation: str
    place: Place | None  # None while the line is unknown
    step: Step | None = None  # the optimizer step that made the write, if any
    certain: bool = True  # False if the memory may not have changed, as when NumPy or a scripted call is given it
    to_activation: bool = False  # the tensor that was written is an intermediate result of this graph
    compiled: bool = False  # the write ran under torch.compile

    @property
    def statistics(self) -> bool:
        """Return whether this is a norm's update of its running statistics."""
        return self.operation in HIDDEN_UPDATES


UNKNOWN_WRITE = Write("", None)
LOST_UNHOOKED = "it was saved while gradsafe's hooks were off, so its original values are gone"


@dataclass(eq=False)
class Read:
    """A `Read` says that a backward needed a saved tensor which was overwritten, or saved before an optimizer step."""

    place: Place  # where the forward saved the tensor
    serial: int  # the serial of the last event before the tensor was saved
    tensor: str  # the tensor's dtype and shape, as text
    write: Write | None = None  # the write that overwrote the tensor, or None if it is intact
    key: int = 0  # the `storage_key` of the tensor
    storage: object = None  # a weak reference to the storage, which keeps `key` from being reused
    copy: int | None = None  # identifies the copy that the backward got instead of the overwritten tensor
    copied_bytes: int = 0
    copy_may_be_late: bool = False  # the copy may have been made after a write through NumPy
    stock_raises: bool = False  # PyTorch alone would have raised an error
    versionless: bool = False  # the write moved no version counter
    stop_reason: str = ""  # why the read cannot be repaired; empty if it can
    node: Node = None  # the autograd node that needed the tensor; set only while the backward runs
    operation: str | None = None  # the name of that node's class
    forward_traceback: str | None = None

    @property
    def line_key(self) -> object:
        """Return a key for the line that overwrote the tensor or, while that is unknown, for the line that saved it."""
        return (self.write and line_of(self.write.place)) or (None, line_of(self.place))

    def attribute_to(self, node: Node) -> None:
        """Record which autograd node made this read."""
        self.node = node
        if node is not None:
            self.operation = type(node).__name__
            if torch.is_anomaly_enabled():
                self.forward_traceback = with_cells_named(forward_traceback(node))

    def refuse_repair(self, reason: str) -> None:
        if self.write is not None and not self.stop_reason:
            self.stop_reason = reason


class Difference(NamedTuple):
    """A difference says that a checkpoint's recomputation did not reproduce its forward."""

    checkpoint: Place
    first: Read  # the first tensor that differs, with the write that is known to have caused it
    detail: str


@dataclass(eq=False)
class Backward:
    """This is one call of the autograd engine, with those nested in it, or else an assignment to `.grad` by hand."""

    place: Place | None  # None for an assignment by hand
    serial: int
    iteration: int = 0
    identity: object = None  # a key that is equal for all calls from one call site
    accumulates: bool = True  # True if it adds to `.grad`, and False for autograd.grad
    retains_graph: bool = False
    creates_graph: bool = False
    outputs: Sequence[Any] = ()  # the tensors that are differentiated; kept only while the backward runs
    has_inputs: bool = False  # it was restricted with `inputs=`
    thread: int = field(default_factory=threading.get_ident)
    reads: list[Read] = field(default_factory=list)
    # Each value says why a repair might not be exact. Its key is the storage that it concerns, or None for all of them.
    reasons_to_stop: dict[int | None, str] = field(default_factory=dict)
    comparisons: list[Any] = field(default_factory=list)  # checksums to compare when the engine has returned
    unpacked: list[Any] = field(default_factory=list)  # the members of `comparisons` that are about a saved tensor
    repacked: list[Any] = field(default_factory=list)  # the members about a tensor that passed another library's hooks
    final_checks: list[Callable[[Backward], None]] = field(default_factory=list)  # they judge the other comparisons
    differences: list[Difference] = field(default_factory=list)
    spoiled_gradients: list[Read] = field(default_factory=list)  # gradients overwritten before their node read them
    has_lost_values: bool = False  # it read an overwritten tensor of which there is no usable copy
    failure: str = ""  # the text of the error that ended it
    failed_roots: list[Node] = field(default_factory=list)  # the roots of the nested backward that raised that error
    non_finite_source: Read | None = None  # the first node that produced NaN or infinity, in anomaly mode
    receivers: dict[OptimizerInfo, None] = field(default_factory=dict)  # the optimizers whose parameters got gradient
    applied: set[OptimizerInfo] = field(default_factory=set)  # the optimizers that have stepped on that gradient
    # By the id of each parameter that was stepped after the forward: a read on the path to it, and its optimizers.
    stale: dict[int, tuple[Read, set[OptimizerInfo]]] = field(default_factory=dict)

    @property
    def faulty_reads(self) -> list[Read]:
        return [read for read in self.reads if read.write is not None]

    def drop_unread_statistics(self) -> None:
        """Drop the reads of running statistics by training norms, whose backward and double backward ignore them."""
        self.reads[:] = [
            read for read in self.reads if not (read.write and read.write.statistics and is_training_norm(read.node))
        ]

    def refuse_unsafe_repairs(self) -> None:
        """Give each read of an overwritten tensor the first of `reasons_to_stop` that concerns it."""
        for read in self.faulty_reads if self.reasons_to_stop else ():
            step = read.write and read.write.step
            for key, reason in self.reasons_to_stop.items():
                if key is None or key == read.key or (step and key in step.storages):
                    read.refuse_repair(reason)

    def let_go_of_graph(self) -> None:
        """Drop every reference to the graph, since events are remembered for a long time."""
        for read in self.reads:
            read.node = None
        self.outputs = ()
        for held in (self.failed_roots, self.comparisons, self.unpacked, self.repacked, self.final_checks):
            held.clear()


class Gradient:
    """This is one parameter's `.grad` as last seen. Its contributions are the backwards that have added to it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.owners: list[OptimizerInfo] = []  # the optimizers that hold the parameter
        self.contributions: tuple[Backward, ...] = ()  # oldest first; `zero_grad` empties it
        self.discarded: tuple[Backward, ...] = ()  # the contributions that were cleared before any step applied them
        # The latest backward over a stale graph whose result the program may have kept, as PCGrad does over a clear.
        self.last_stale: Backward | None = None
        self.may_hold_stale = False  # since that backward and the last clear, the program has put values into `.grad`
        self.updated: dict[OptimizerInfo, int] = {}  # each owner's last step (a serial) while a graph awaited backward
        self.seen: weakref.ref[Tensor] | None = None  # the last `.grad`; never called, as that can crash torch 1.10
        self.version: int | None = None  # the last version of `.grad`; None accepts any, as after a clip or a step
        self.touched = False  # since `.grad` was last examined, a write has changed it but kept some of its values
        self.replaced = False  # since `.grad` was last examined, a write has replaced all of its values
        self.is_edited = False  # the program has changed it since its last backward

    def fresh_for(self, optimizer: OptimizerInfo) -> tuple[Backward, ...]:
        return optimizer.fresh(self.contributions)

    def is_unapplied(self) -> bool:
        """Return whether no optimizer has stepped since the newest backward added to this gradient."""
        if not self.contributions:
            return False
        newest = self.contributions[-1].serial
        for owner in self.owners:  # noqa: SIM110  (this runs for each parameter of each step)
            if newest < owner.used_at:
                return False
        return True

    def clear(self) -> None:
        if self.is_unapplied():
            self.discarded = (*self.discarded, *self.contributions)[-MAX_CONTRIBUTIONS:]
            for backward in self.contributions:
                if id(self.parameter) in backward.stale:
                    self.last_stale = backward
        self.contributions, self.may_hold_stale = (), False


@dataclass(eq=False)
class OptimizerInfo:
    """This is what is known about one optimizer. Gradient is fresh for it until one of its steps has used it."""

    optimizer: weakref.ref[Optimizer]
    kind: str  # the name of its class
    number: int  # optimizers are numbered from 1, in the order in which they were first seen
    created: Place | None = None
    thread: int = field(default_factory=threading.get_ident)  # the thread that last used it
    gradients: list[Gradient] = field(default_factory=list)  # one for each parameter
    last_step: Step | None = None
    last_clear: Place | None = None
    cleared_at: int = 0  # the serial of its last `zero_grad`; every field that ends in `_at` is a serial
    used_at: int = 0  # gradient from before this serial has been applied, and so is no longer fresh
    got_gradient: bool = False
    clips: deque[Clip] = field(default_factory=lambda: deque(maxlen=MAX_CONTRIBUTIONS))  # the latest that had an effect
    unscaled_at: int = 0
    scale: Scale | None = None  # the factor that unscaling took out
    runs_backward: bool = False  # its step calls backward itself, with no closure
    may_be_sharded: bool = True  # True until its first step shows that it is not
    engine: weakref.ref[Module] | None = None  # the DeepSpeed engine whose `step` the program calls in its place
    sharding: Sharding | None = None
    sharded_parameters: int = -1  # how many parameters it had when `sharding` was found
    has_master_weights: bool = False  # DeepSpeed steps it on copies of its own, one group at a time
    hides_gradients: bool = False  # FSDP1 or DeepSpeed fills `.grad` itself, so contributions say nothing
    _used_before: int = 0  # the previous value of `used_at`
    _skips: int = 0  # steps in a row that a GradScaler has skipped
    _last_parameters: list[Tensor] = field(default_factory=list)
    _backwards_stepped: int = -1

    @property
    def is_home_made(self) -> bool:
        """Return whether it is not one of torch's optimizers, and so may change a parameter that has no `.grad`."""
        return not type(self.optimizer()).__module__.startswith("torch.optim.")

    @property
    def may_hide_writes(self) -> bool:
        """Return whether its step may change a parameter without moving its version."""
        groups = getattr(self.optimizer(), "param_groups", ())
        return self.is_home_made or any(group.get("fused") for group in groups)

    @property
    def wraps_another(self) -> bool:
        return any(isinstance(value, Optimizer) for value in vars(self.optimizer()).values())

    @property
    def may_need_no_gradient(self) -> bool:
        """Return whether its code never reads a `.grad` that it was given, as with a moving average."""
        kind: type = type(self.optimizer())
        return self.is_home_made and not self.got_gradient and not _takes_gradients(kind)

    def fresh(self, contributions: tuple[Backward, ...]) -> tuple[Backward, ...]:
        """Return the contributions that no step of this optimizer has applied yet."""
        if not contributions or contributions[0].serial > self.used_at:
            return contributions
        return tuple(backward for backward in contributions if backward.serial > self.used_at)

    def distinct_contributions(self) -> set[tuple[Backward, ...]]:
        """Return each parameter's contributions, without duplicates. Most parameters have the same ones."""
        return set(map(_contributions, self.gradients))

    def fresh_backwards(self) -> set[Backward]:
        """Return the backwards whose gradient its next step applies."""
        return {backward for mix in self.distinct_contributions() for backward in self.fresh(mix)}

    def has_assigned_gradient(self) -> bool:
        """Return whether its next step applies any gradient that was assigned by hand."""
        return any(backward.place is None for backward in self.fresh_backwards())

    def parameters(self) -> list[Tensor]:
        parameters: list[Tensor] = []
        for group in getattr(self.optimizer(), "param_groups", ()):
            parameters += group["params"]
        return parameters

    def note_sharding(self, sharding: Sharding | None, parameters: int, engine: Module | None) -> None:
        self.engine = None if engine is None else weakref.ref(engine)
        self.sharding, self.sharded_parameters, self.may_be_sharded = sharding, parameters, sharding is not None
        self.has_master_weights = sharding is not None and sharding.engine == DEEPSPEED
        self.hides_gradients = sharding is not None and sharding.engine != FSDP2

    def let_go_of_parameters(self) -> None:
        """Drop the parameters of an optimizer that is gone, since events still refer to this object."""
        self._last_parameters = []

    def is_first_step_after(self, backwards: int) -> bool:
        """Return whether a backward has run since the last call of this method. `backwards` is their count so far."""
        before, self._backwards_stepped = self._backwards_stepped, backwards
        return before != backwards

    def has_swapped(self, parameters: list[Tensor]) -> bool:
        """Return whether one of these parameters has, since the last step, replaced one that got the gradient."""
        before, self._last_parameters = self._last_parameters, parameters
        if len(before) != len(parameters) or all(map(operator.is_, before, parameters)):
            return False
        kept = set(map(id, parameters))
        replaced = (old for old, new in zip(before, parameters) if new.requires_grad and new.grad is None)
        return any(id(old) not in kept and old.grad is not None and not is_all_zero(old.grad) for old in replaced)

    def note_clear(self, place: Place) -> None:
        self.last_clear, self.cleared_at, self.thread = place, next_serial(), threading.get_ident()

    def mark_applied(self) -> None:
        for backward in self.fresh_backwards():
            backward.applied.add(self)

    def mark_used(self) -> None:
        self._used_before, self.used_at = self.used_at, next_serial()
        for gradient in self.gradients:
            gradient.discarded = ()

    def keep_accumulating(self) -> None:
        """Make the gradient fresh again, after a wrapping optimizer's step that did not step the one inside."""
        self.used_at = self._used_before

    def note_skipped(self, step: Step) -> None:
        """Record a step that a GradScaler skipped for an overflow, which counts as a proper use of the gradient."""
        self.last_step, self._skips = self.last_step or step, self._skips + 1
        self.mark_applied()
        for gradient in self.gradients:
            gradient.contributions, gradient.discarded = (), ()

    @property
    def is_only_skipped(self) -> bool:
        """Return whether a GradScaler has skipped all of its steps, or more in a row than finding a scale takes."""
        return self._skips >= _MOST_SKIPS or (self.last_step is not None and not self.last_step.serial)

    def note_step(self, step: Step, thread: int) -> None:
        self.last_step, self.thread, self._skips = step, thread, 0


@functools.lru_cache(maxsize=64)
def _takes_gradients(kind: type) -> bool:
    """Return whether an optimizer class reads `.grad` or calls a `step`, and never assigns `.grad` itself."""
    own = [base for base in kind.__mro__ if base is not Optimizer]
    methods = [value for base in own for value in vars(base).values() if isinstance(value, types.FunctionType)]
    codes = [function.__code__ for function in map(inspect.unwrap, methods) if hasattr(function, "__code__")]
    uses = {use for code in codes for use in attributes_used(code)}
    return bool({("load", "grad"), ("load", "step")} & uses) and ("store", "grad") not in uses
