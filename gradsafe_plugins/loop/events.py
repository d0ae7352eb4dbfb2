"""This module defines what the rules get to see: the events of a run, and the optimizers that take part in them.

session/ makes a `Backward`, `Clip` or `Step` for each call, and saved/ adds each `Write` and `Read`.
"""

from __future__ import annotations

import itertools
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

import torch

from gradsafe_plugins._torch.engine import Node, forward_traceback
from gradsafe_plugins._torch.entry_points import HIDDEN_UPDATES
from gradsafe_plugins._torch.saved_tensors import is_training_norm
from gradsafe_plugins.source.cells import with_cells_named
from gradsafe_plugins.source.places import Place, line_of

if TYPE_CHECKING:
    from gradsafe_plugins.loop.optimizers import OptimizerInfo

# This numbers all events in order. A saved tensor carries the serial of the last event before it.
next_serial: Callable[[], int] = itertools.count(1).__next__


@dataclass(eq=False)
class Step:
    """A step is one call of an optimizer's `step`, together with any that are nested in it."""

    optimizer: OptimizerInfo
    place: Place
    iteration: int
    identity: tuple[object, ...] = ()  # it is equal for calls from one place
    has_closure: bool = False
    has_arguments: bool = False
    is_scaled: bool = False  # a GradScaler made the call; on an overflow, a fused optimizer then changes nothing
    has_swapped: bool = False  # a parameter was replaced after it had got its gradient
    serial: int = 0  # it is taken when the update begins
    storages: set[int] = field(default_factory=set)  # those of the updated parameters, if a graph was waiting


@dataclass(eq=False)
class Clip:
    """A clip is one call of `clip_grad_norm_` or its like."""

    place: Place
    identity: object  # it is equal for calls from one place
    serial: int
    limit: float | None  # it is None if it was given as a tensor, which is not read
    owners: dict[OptimizerInfo, None] = field(default_factory=dict)  # the optimizers of its parameters
    covers: frozenset[int] = frozenset()  # the ids of its parameters; these three are set if none had fresh gradient
    shapes: tuple[torch.Size, ...] = ()  # the sorted shapes of its parameters
    is_trainable: bool = False  # one of its parameters requires grad
    is_used_up: bool = False  # it was given the same empty iterator again


class Scale(NamedTuple):
    """This is a GradScaler's factor, as far as it is known without waiting for the device."""

    value: float
    was_read: bool  # the program called `get_scale`, and may allow for it; otherwise `value` is the initial one


@dataclass(eq=False)
class Write:
    """A write is a change to a tensor's memory, or an operation that makes an unseen change possible."""

    operation: str
    place: Place | None  # it is None while the line is unknown
    step: Step | None = None
    certain: bool = True  # it is False if the memory only became writable, as by NumPy or a scripted call
    to_activation: bool = False  # its target was computed in this graph
    compiled: bool = False  # code under torch.compile made it

    @property
    def statistics(self) -> bool:
        """Return whether this is a norm's update of its running statistics."""
        return self.operation in HIDDEN_UPDATES


UNKNOWN_WRITE = Write("", None)
LOST_UNHOOKED = "it was saved while gradsafe's hooks were off, so its original values are gone"


@dataclass(eq=False)
class Read:
    """A read says that a backward needed a tensor which was overwritten, or which is older than a step."""

    place: Place  # where forward used it
    serial: int  # the last event before it was saved
    tensor: str  # its dtype and shape
    write: Write | None = None  # it is None if the tensor is intact
    key: int = 0  # the key of its storage
    storage: object = None  # a weak reference that keeps the key from being reused
    copy: int | None = None  # this identifies the copy that backward got in its place
    copied_bytes: int = 0
    copy_may_be_late: bool = False  # the copy may have been made after a write through NumPy
    stock_raises: bool = False  # PyTorch alone would have raised an error
    versionless: bool = False  # the write moved no version counter
    loss: str = ""  # why it cannot be repaired
    node: Node = None  # the node that needed it, while the backward runs
    operation: str | None = None
    forward_traceback: str | None = None

    @property
    def culprit(self) -> object:
        """Return a key for the line that overwrote the tensor or, while that is unknown, for the line that saved it."""
        return (self.write and line_of(self.write.place)) or (None, line_of(self.place))

    def attribute_to(self, node: Node) -> None:
        self.node = node
        if node is not None:
            self.operation = type(node).__name__
            if torch.is_anomaly_enabled():
                self.forward_traceback = with_cells_named(forward_traceback(node))

    def refuse_repair(self, reason: str) -> None:
        if self.write is not None and not self.loss:
            self.loss = reason


class Difference(NamedTuple):
    """A difference says that a checkpoint's recomputation did not reproduce its forward."""

    checkpoint: Place
    first: Read  # the first tensor that differs, with the write that is known to have caused it
    detail: str


@dataclass(eq=False)
class Backward:
    """This is one call of the autograd engine, with those nested in it. With no place, `.grad` was set by hand."""

    place: Place | None
    serial: int
    iteration: int = 0
    identity: object = None  # it is equal for calls from one place
    accumulates: bool = True  # it is False for autograd.grad
    retains_graph: bool = False
    creates_graph: bool = False
    outputs: Sequence[Any] = ()  # they are kept only while it runs
    has_inputs: bool = False  # it was restricted with `inputs=`
    thread: int = field(default_factory=threading.get_ident)
    reads: list[Read] = field(default_factory=list)
    # These say why a repair might not be exact: of one storage under its key, or of any under None.
    reasons_to_stop: dict[int | None, str] = field(default_factory=dict)
    comparisons: list[Any] = field(default_factory=list)  # checksums to compare when the engine has returned
    unpacked: list[Any] = field(default_factory=list)  # the comparisons that are about a saved tensor
    repacked: list[Any] = field(default_factory=list)  # those about a tensor that passed someone else's hooks
    judges: list[Callable[[Backward], None]] = field(default_factory=list)  # they interpret the other comparisons
    differences: list[Difference] = field(default_factory=list)
    spoiled_gradients: list[Read] = field(default_factory=list)  # they were overwritten while a node awaited them
    has_lost_values: bool = False  # a write has reached what it read, and no copy could stand in
    failure: str = ""  # the text of the error that ended it
    failed_roots: list[Node] = field(default_factory=list)  # the roots of the nested backward that raised it
    non_finite_source: Read | None = None  # the first node that produced NaN or infinity, in anomaly mode
    receivers: dict[OptimizerInfo, None] = field(default_factory=dict)  # the optimizers whose parameters got gradient
    applied: set[OptimizerInfo] = field(default_factory=set)  # the optimizers that have stepped on that gradient
    # For the id of each parameter that was stepped after the forward: a read on the way to it, and who stepped it.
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
        for read in self.faulty_reads if self.reasons_to_stop else ():
            step = read.write and read.write.step
            for key, reason in self.reasons_to_stop.items():
                if key is None or key == read.key or (step and key in step.storages):
                    read.refuse_repair(reason)

    def note_nested_failure(self, roots: list[Node]) -> None:
        self.failed_roots = self.failed_roots or roots

    def let_go_of_graph(self) -> None:
        """Drop every reference to the graph, since events are remembered for a long time."""
        for read in self.reads:
            read.node = None
        self.outputs = ()
        for held in (self.failed_roots, self.comparisons, self.unpacked, self.repacked, self.judges):
            held.clear()
