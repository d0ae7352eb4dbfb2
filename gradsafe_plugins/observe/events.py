"""What the observers tell the rules."""

from __future__ import annotations

import itertools
import operator
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, Collection, Protocol, Sequence

from torch import Tensor
from torch.optim import Optimizer

from gradsafe_plugins.observe.sites import Place
from gradsafe_plugins.observe.tensors import sequence_number

if TYPE_CHECKING:
    from gradsafe_plugins.observe.gradients import Gradient

_requires_grad = operator.attrgetter("requires_grad")
_shares = operator.attrgetter("shares")

# Orders all events. A saved tensor carries the serial of the last event before it.
next_serial: Callable[[], int] = itertools.count(1).__next__


@dataclass(eq=False)
class OptimizerInfo:
    optimizer: weakref.ref[Optimizer]
    kind: str
    number: int
    created: Place | None = None
    name: str | None = None
    gradients: list[Gradient] = field(default_factory=list)  # one a parameter
    last_step: Step | None = None
    last_clear: Place | None = None
    judged_at: int = 0  # gradient from before this serial is no longer fresh
    got_gradient: bool = False
    hides_writes: bool = False  # its step moves no version counter
    sequence_numbers: tuple[int, int] = (0, 0)  # autograd's node counter at its last two steps

    @property
    def is_home_made(self) -> bool:
        """Torch's own optimizers touch no parameter that has no `.grad`; others may."""
        return not type(self.optimizer()).__module__.startswith("torch.optim.")

    def fresh(self, shares: tuple[Backward, ...]) -> tuple[Backward, ...]:
        if not shares or shares[0].serial > self.judged_at:
            return shares
        return tuple(share for share in shares if share.serial > self.judged_at)

    def distinct_shares(self) -> set[tuple[Backward, ...]]:
        """Most parameters have their gradient from the same backwards, so the rules look at each mix once."""
        return set(map(_shares, self.gradients))

    def count_trainable(self) -> int:
        count = 0
        for group in getattr(self.optimizer(), "param_groups", ()):
            count += sum(map(_requires_grad, group["params"]))
        return count

    def parameters(self) -> list[Tensor]:
        parameters: list[Tensor] = []
        for group in getattr(self.optimizer(), "param_groups", ()):
            parameters += group["params"]
        return parameters


@dataclass(eq=False)
class Step:
    optimizer: OptimizerInfo
    place: Place
    serial: int
    iteration: int
    has_closure: bool = False
    has_arguments: bool = False
    ran_inner_step: bool = False
    storages: set[int] = field(default_factory=set)  # of the parameters it updated, if a graph was waiting
    updated: list[bool] = field(default_factory=list)  # for each parameter, where `hides_writes`
    versions: list[tuple[Tensor, int]] = field(default_factory=list)  # of a few parameters, before the update
    fresh_since: int | None = None  # the optimizer's `judged_at` before this step

    def begin_update(self) -> None:
        self.serial = next_serial()
        if self.optimizer.hides_writes:
            self.updated = [parameter.grad is not None for parameter in self.optimizer.parameters()]

    def end_update(self) -> None:
        info = self.optimizer
        info.last_step = self
        info.sequence_numbers = info.sequence_numbers[1], sequence_number()


@dataclass(eq=False)
class Write:
    operation: str
    place: Place | None  # None while the writer is unknown
    step: Step | None = None
    certain: bool = True  # False where the memory only became writable: a NumPy alias, a scripted call


@dataclass(eq=False)
class Read:
    """A backward needed a saved tensor that was overwritten, or is older than a step."""

    place: Place
    serial: int
    tensor: str
    write: Write | None = None  # None if intact
    operations: Collection[str] = ()  # of every write up to that one
    copy: object = None  # identifies the copy that stood in; None if the values are lost
    copied_bytes: int = 0
    stock_raises: bool = False
    versionless: bool = False
    loss: str = ""  # why there is no copy
    node: Any = None  # the autograd node, while the backward runs
    operation: str | None = None
    forward_traceback: str | None = None


@dataclass(eq=False)
class Backward:
    """One call of the autograd engine, with those nested in it. Without a place: gradient assigned by hand."""

    place: Place | None
    serial: int
    iteration: int = 0
    identity: object = None
    accumulates: bool = True  # False for autograd.grad
    retains_graph: bool = False
    reads: list[Read] = field(default_factory=list)
    recomputed: set[int] = field(default_factory=set)  # storages saved by a recomputation that we do not manage
    receivers: dict[OptimizerInfo, None] = field(default_factory=dict)  # an ordered set
    applied: set[OptimizerInfo] = field(default_factory=set)
    stale: dict[int, tuple[Read, set[OptimizerInfo]]] = field(default_factory=dict)  # by id of the parameter
    passes: dict[OptimizerInfo, set[OptimizerInfo]] = field(default_factory=dict)  # through the key, to the values
    outputs: Sequence[Any] = ()  # while it runs
    error: BaseException | None = None  # raised by us from inside the engine


class Copy(Protocol):
    tensor: Tensor
    size: int


class Copier(Protocol):
    def take(self, tensor: Tensor) -> Copy | None:
        """Return None if there is no room."""

    def before_read(self, copy: Any) -> None:
        """Order the copy before work on the current stream."""
