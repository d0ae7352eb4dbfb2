"""What is known about one optimizer, and about the gradient of one of its parameters."""

from __future__ import annotations

import functools
import inspect
import operator
import threading
import types
import weakref
from collections import deque
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins._torch.sharding import DEEPSPEED, FSDP2, Sharding
from gradsafe_plugins.loop.events import Backward, Clip, Scale, Step, next_serial
from gradsafe_plugins.source.bytecode import attributes_used
from gradsafe_plugins.source.places import Place

MAX_CONTRIBUTIONS = 32
_MOST_SKIPS = 20  # this many halvings take a GradScaler's default scale below 1
_contributions = operator.attrgetter("contributions")


class Gradient:
    """This is one parameter's `.grad` as last seen. Its contributions are the backwards that have added to it."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.owners: list[OptimizerInfo] = []
        self.contributions: tuple[Backward, ...] = ()  # the oldest comes first, and a clear empties it
        self.discarded: tuple[Backward, ...] = ()  # these were cleared before any step applied them
        self.offered: Backward | None = None  # an autograd.grad over a stale graph, whose result may be assigned here
        self.updated: dict[OptimizerInfo, int] = {}  # when each owner last moved it, if a graph was waiting
        self.seen: weakref.ref[Tensor] | None = None  # it is only compared, since a dereference can crash torch 1.10
        self.version: int | None = None  # it is None if the next version is explained already
        self.touched = False  # since the last look, a write has changed it but kept some of its values
        self.replaced = False  # since the last look, a write has replaced all of its values
        self.is_edited = False  # the program has changed it since its last backward

    def fresh_for(self, optimizer: OptimizerInfo) -> tuple[Backward, ...]:
        return optimizer.fresh(self.contributions)

    def is_unapplied(self) -> bool:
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
        self.contributions = ()


@dataclass(eq=False)
class OptimizerInfo:
    """This is what is known about one optimizer. Gradient is fresh for it until one of its steps has used it."""

    optimizer: weakref.ref[Optimizer]
    kind: str
    number: int
    created: Place | None = None
    thread: int = field(default_factory=threading.get_ident)  # the thread that last used it
    gradients: list[Gradient] = field(default_factory=list)  # there is one for each parameter
    last_step: Step | None = None
    last_clear: Place | None = None
    cleared_at: int = 0  # this and the other fields that end in `_at` are serials
    used_at: int = 0  # gradient from before this serial is no longer fresh
    got_gradient: bool = False
    clips: deque[Clip] = field(default_factory=lambda: deque(maxlen=MAX_CONTRIBUTIONS))  # those on fresh gradient
    unscaled_at: int = 0
    scale: Scale | None = None  # the factor that unscaling took out
    runs_backward: bool = False  # its step calls backward itself, with no closure
    may_be_sharded: bool = True  # until its first step shows otherwise
    engine: weakref.ref[Module] | None = None  # the DeepSpeed engine whose `step` the program calls in its place
    sharding: Sharding | None = None
    sharded_parameters: int = -1  # how many parameters it had when `sharding` was found
    has_master_weights: bool = False  # DeepSpeed steps it on copies of its own, one group at a time
    hides_gradients: bool = False  # its engine fills `.grad` from elsewhere, so contributions say nothing
    _used_before: int = 0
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
        if not contributions or contributions[0].serial > self.used_at:
            return contributions
        return tuple(backward for backward in contributions if backward.serial > self.used_at)

    def distinct_contributions(self) -> set[tuple[Backward, ...]]:
        """Return each combination of backwards once, since most parameters have their gradient from the same."""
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
        """Return whether this count of backwards differs from the one at the last call."""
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
            gradient.discarded, gradient.offered = (), None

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
    own = [base for base in kind.__mro__ if base is not Optimizer]
    methods = [value for base in own for value in vars(base).values() if isinstance(value, types.FunctionType)]
    codes = [function.__code__ for function in map(inspect.unwrap, methods) if hasattr(function, "__code__")]
    uses = {use for code in codes for use in attributes_used(code)}
    return bool({("load", "grad"), ("load", "step")} & uses) and ("store", "grad") not in uses
