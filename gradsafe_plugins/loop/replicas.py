"""This module follows each model that DDP wraps, for the rule gradient-not-synced.

It knows which backwards the reducer averaged, and whether the program exchanges weights or gradients by hand.
"""

from __future__ import annotations

import enum
import functools
import sys
import traceback
import weakref
from collections import deque
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Iterable, NamedTuple

from torch import Tensor
from torch.nn import Module

from gradsafe_plugins._python.heap import locals_of
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import ddp
from gradsafe_plugins._torch.collectives import Collective, Collectives
from gradsafe_plugins._torch.modules import uncompiled
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.registration import Registration, parameters_held
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.source.places import Place, here, module_of

_MAX_FORWARDS = 64
_MOST_LOGGED_NUMBERS = 32  # if collectives carry more from a backward to its step, it may be compressed gradient
_MOST_LOGGED_BYTES = 256  # pickled metrics and counts are smaller than this


class Cause(enum.Enum):
    """A cause says why the reducer did not average a gradient."""

    BYPASS = enum.auto()  # the forward did not go through the DDP wrapper
    NO_SYNC = enum.auto()  # the forward ran under `no_sync`
    INSIDE_FORWARD = enum.auto()  # the backward ran inside the DDP wrapper's forward
    USED_UP = enum.auto()  # an earlier backward had used up the forward's reduction
    UNFROZEN = enum.auto()  # the parameter needed no gradient when the reducer was made
    ADDED = enum.auto()  # the parameter was added to the model after the reducer was made
    SILENT = enum.auto()  # the reducer takes no gradient any more


class Unreduced(NamedTuple):
    """This describes a backward that added this rank's gradient to a DDP model without averaging it across ranks."""

    cause: Cause
    culprit: Place | None
    backward: Backward


@dataclass(eq=False)
class _Forward:
    """This is one forward of a replica. The first tensor that it saved shows which backward belongs to it."""

    cause: Cause  # the cause to give if its backward goes unreduced
    place: Place
    module: int  # the id of the module that saved first
    saved: weakref.ref[Any] | None = None  # the first saved tensor
    is_new: bool = True  # no backward has reached the replica since this forward
    was_used: bool = False  # a backward has freed `saved`


class Replica:
    """A replica is this rank's copy of a model under DDP. It keeps neither the model nor the DDP wrapper alive."""

    def __init__(self, wrapper: ddp.Wrapper, place: Place | None, on_gone: Callable[[object], object]) -> None:
        self.wrapper = weakref.ref(wrapper, on_gone)
        self.place = place  # where it was wrapped, unless that was before the checker started
        self.registration = Registration(wrapper)
        self.modules = set(map(id, wrapper.modules()))
        self.parameters = set(self.registration.keys)
        self.served: set[object] = set()  # the call sites of the backwards for which the reducer was prepared
        self.awaited: set[int] = set()  # the parameters whose next gradient the reducer will take
        self.forwards: deque[_Forward] = deque(maxlen=_MAX_FORWARDS)
        self.is_suspect = False  # a step has applied unreduced gradient, so the program's collectives are followed
        self.is_settled = False  # its fault has been reported, or the program syncs the ranks by hand
        self.counted = 0  # how many collectives the process group had run when the last backward ended
        self.reduced_in = 0  # the iteration in which the reducer was last found to have taken gradient
        self._ready_times: list[int] = []
        self._is_in_model: dict[int, bool] = {}  # whether each stepped parameter that the reducer lacks is the model's
        self._largest = 0  # the most elements in any trained parameter
        self._matrices: set[tuple[int, ...]] = set()  # the shapes of the trained matrices, also flattened

    def poll_reducer(self, iteration: int) -> None:
        """Record this iteration if the reducer has taken gradient since the last call."""
        wrapper = self.wrapper()
        times = [] if wrapper is None else ddp.ready_times(wrapper)
        if times != self._ready_times:
            self._ready_times, self.reduced_in = times, iteration

    def unregistered(self, keys: set[int]) -> set[int]:
        """Return the ids of the model's parameters that DDP neither has nor ignores. Each is looked up once."""
        wrapper, keys = self.wrapper(), keys - self.parameters
        if wrapper is not None and not keys <= self._is_in_model.keys():
            names = parameters_held(wrapper.module)
            ignored = {name.lstrip(".") for name in wrapper.parameters_to_ignore}
            self._is_in_model.update({key: key in names and names[key] not in ignored for key in keys})
        return {key for key in keys if self._is_in_model.get(key)}

    def measure(self, parameters: Iterable[Tensor]) -> None:
        """Learn the sizes of the parameters that are trained."""
        for parameter in parameters:
            self._largest = max(self._largest, parameter.numel())
            if parameter.dim() > 1 and parameter.numel() > 1:
                self._matrices |= {tuple(parameter.shape), (parameter.numel(),)}

    def may_travel_in(self, tensor: Tensor) -> bool:
        """Return whether a tensor could hold weights or gradients. They are often copied, so only its size tells."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.numel() >= max(self._largest, _MOST_LOGGED_BYTES)
        return tensor.numel() >= self._largest or tuple(tensor.shape) in self._matrices

    def reduces(self, received: set[int]) -> bool:
        """Return whether the reducer averaged the backward that has just reached these parameters."""
        was_awaited = not self.awaited.isdisjoint(received)
        # With a static graph it counts each parameter's gradients, and may wait for those of any later backward.
        if not getattr(self.wrapper(), "static_graph", False):
            self.awaited -= received
        return was_awaited

    def why_unreduced(self, backward: Backward) -> Unreduced | None:
        """Say why a backward was not reduced. Return None for a penalty on the weights, which all ranks agree on."""
        wrapper = self.wrapper()
        used = [item for item in self.forwards if item.was_used] or [item for item in self.forwards if item.is_new]
        if not used or wrapper is None or not ddp.reduces_when_prepared(wrapper):
            return None
        forward = next((item for item in reversed(used) if item.cause is not Cause.USED_UP), used[-1])
        if forward.cause is Cause.BYPASS:
            return Unreduced(Cause.BYPASS, forward.place, backward)
        if any(owner is wrapper and call.f_code.co_name == "forward" for call, owner in _running_methods(self)):
            return Unreduced(Cause.INSIDE_FORWARD, backward.place, backward)
        return Unreduced(forward.cause, forward.place if forward.cause is Cause.NO_SYNC else backward.place, backward)

    def collectives_so_far(self) -> int:
        wrapper = self.wrapper()
        return 0 if wrapper is None else ddp.collectives_so_far(wrapper)

    def forget_used_forwards(self) -> None:
        waiting = [item for item in self.forwards if item.saved is not None and item.saved() is not None]
        self.forwards = deque(waiting, _MAX_FORWARDS)
        for forward in waiting:
            forward.is_new = False


class Replicas:
    """This class holds the replicas that have other ranks, and calls `on_change` when other wrappers are needed."""

    def __init__(self, running: Running) -> None:
        self.known: dict[int, Replica] = {}  # by id of the wrapper
        self.suspects: list[Replica] = []  # replicas that stepped on unreduced gradient; kept after DDP is freed
        self.on_change: Callable[[], None] = lambda: None
        self._running = running
        self._calls = 0  # how many collectives were called since the last backward ended
        self._numbers = 0  # how many elements collectives have carried since the last backward began
        self._numbers_in_backward = 0
        self._is_in_step: Callable[[], bool] = lambda: False  # whether a step on unreduced gradient is running

    def add(self, wrapper: ddp.Wrapper, is_new: bool = True) -> None:
        key = id(wrapper)
        if key not in self.known and wrapper.process_group.size() > 1:
            self.known[key] = Replica(wrapper, here() if is_new else None, lambda _: self.known.pop(key, None))
            self.on_change()

    def failures(self, pattern: str) -> list[tuple[ddp.Wrapper, list[int]]]:
        return ddp.failures(pattern, [replica.wrapper() for replica in list(self.known.values())])

    def registration_of(self, wrapper: ddp.Wrapper) -> Registration:
        """Return a wrapper's parameters. One with no other ranks is not followed, but raises the same errors."""
        replica = self.known.get(id(wrapper))
        return Registration(wrapper) if replica is None else replica.registration

    def begin_window(self) -> None:
        for replica in list(self.known.values()):
            replica.awaited = set()
            replica.forwards.clear()

    def note_prepared(self, reducer: object) -> None:
        """Record that DDP has prepared this reducer for a backward."""
        for replica in list(self.known.values()):
            if getattr(replica.wrapper(), "reducer", None) is reducer:
                replica.awaited = set(replica.parameters)

    def note_save(self, saved: Any) -> None:
        """Detect a replica's forward from a saved tensor. The stack is read only for the module that saved first."""
        running = module_of(saved.place)
        module = id(running if running is None else uncompiled(running))
        for replica in () if self._running.backwards else list(self.known.values()):
            last = replica.forwards[-1] if replica.forwards else None
            is_first = last is None or not last.is_new
            if replica.is_settled:
                continue
            if module in replica.modules:
                if is_first or (last is not None and last.module == module):
                    self._note_forward(replica, module, saved)
            elif running is None and is_first and _is_in_method_on_data(replica):
                self._note_forward(replica, module, saved)

    def _note_forward(self, replica: Replica, module: int, saved: Any) -> None:
        wrapper = replica.wrapper()
        calls = _running_methods(replica)
        if wrapper is None or not calls:
            return
        cause = Cause.BYPASS
        if any(owner is wrapper for _, owner in calls):
            cause = Cause.USED_UP if wrapper.require_backward_grad_sync else Cause.NO_SYNC
        forward = _Forward(cause, here(frame=calls[-1][0].f_back), module)
        backwards, noted = self._running.backwards, weakref.ref(forward)

        def on_freed(_: object) -> None:
            item = noted()
            if item is not None:
                item.was_used = bool(backwards)

        forward.saved = weakref.ref(saved, on_freed)
        replica.forwards.append(forward)

    def note_collective(self, collective: Collective) -> None:
        tensors = [] if ddp.is_routine(collective) else collective.tensors()
        numbers = max((tensor.numel() for tensor in tensors), default=0)
        self._calls += 1
        self._numbers += numbers
        if self._running.backwards:
            self._numbers_in_backward += numbers
        is_much = self._numbers > _MOST_LOGGED_NUMBERS and self._is_in_step()
        for replica in self.suspects:
            if is_much or any(map(replica.may_travel_in, tensors)):
                self.settle(replica)

    def note_step(self, step: Step) -> None:
        """Record that a step is about to apply unreduced gradient, which its optimizer may yet exchange."""
        previous = step.optimizer.last_step
        self._is_in_step = lambda: step.optimizer.last_step is previous

    def after_backward(self) -> None:
        self._calls, self._numbers, self._numbers_in_backward = 0, self._numbers_in_backward, 0
        for replica in self.suspects:
            replica.counted = replica.collectives_so_far()

    def may_have_exchanged_gradient(self, replica: Replica) -> bool:
        """Return whether gradient may have been sent since the last backward began, in small pieces or unseen."""
        return replica.collectives_so_far() - replica.counted > self._calls or self._numbers > _MOST_LOGGED_NUMBERS

    def suspect(self, replica: Replica) -> None:
        """Start to follow the program's collectives, which may show that it syncs this replica by hand."""
        replica.is_suspect, replica.counted = True, replica.collectives_so_far()
        self.suspects = [*self.suspects, replica]
        self.on_change()

    def settle(self, replica: Replica) -> None:
        """Stop checking this replica."""
        replica.is_settled = True
        self.suspects = [other for other in self.suspects if other is not replica]
        self.on_change()


def _running_methods(replica: Replica) -> list[tuple[FrameType, object]]:
    """Return the running methods of a replica's modules, innermost first, each with its `self`."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            owner: Any = locals_of(frame).get("self")
            if issubclass(type(owner), Module) and id(owner := uncompiled(owner)) in replica.modules:
                found.append((frame, owner))
    return found


def _is_in_method_on_data(replica: Replica) -> bool:
    """Return whether a method of the model is running on an input tensor. Without one, it is a weight penalty."""
    for frame, _ in _running_methods(replica)[-1:]:
        arguments = map(locals_of(frame).get, frame.f_code.co_varnames[1 : frame.f_code.co_argcount])
        return any(issubclass(type(it), Tensor) and id(it) not in replica.registration.names for it in arguments)
    return False


class ReductionWrappers:
    """This class wraps DDP's reducers and the program's collectives, each only while `Replicas` needs them."""

    def __init__(
        self,
        replicas: Replicas,
        collectives: Collectives,
        watch_saves: Callable[[Replacements, Callable[[Any], None]], None],
    ) -> None:
        self._replicas = replicas
        self._collectives = collectives
        self._watch_saves = watch_saves
        self._run, self._window = Replacements(), Replacements()  # each is live while the run, or the window, lasts
        self._run.live = self._window.live = False
        self._installed: dict[Callable[[Replacements], None], Replacements] = {}
        replicas.on_change = self._switch

    def install(self, replacements: Replacements) -> None:
        """Notice DDP wrappers for the whole run. One may be made at any time, and local SGD may average late."""
        replacements.after_restoring(self._switch)
        self._run = replacements
        ddp.wrap_set_up(replacements, functools.partial(_run_as_our_code, self._replicas.add))
        for wrapper in ddp.existing_wrappers():
            self._replicas.add(wrapper, is_new=False)

    def install_while_watching(self, replacements: Replacements) -> None:
        replacements.after_restoring(self._switch)
        self._replicas.begin_window()
        self._window = replacements
        self._switch()

    def _switch(self) -> None:
        wanted: dict[Callable[[Replacements], None], object] = {
            self._follow_forwards: self._run.live and self._window.live and self._replicas.known,
            self._follow_collectives: self._run.live and self._replicas.suspects,
        }
        for install, is_wanted in wanted.items():
            installed = self._installed.get(install)
            if is_wanted and installed is None:
                install(self._installed.setdefault(install, Replacements()))
            elif installed is not None and not is_wanted:
                installed.restore()
                self._installed.pop(install, None)

    def _follow_forwards(self, replacements: Replacements) -> None:
        self._watch_saves(replacements, self._replicas.note_save)
        ddp.wrap_reducers(replacements, functools.partial(_run_as_our_code, self._replicas.note_prepared))

    def _follow_collectives(self, replacements: Replacements) -> None:
        self._collectives.listen(replacements, functools.partial(_run_as_our_code, self._replicas.note_collective))


def _run_as_our_code(handler: Callable[[Any], None], argument: Any) -> None:
    with our_code():
        handler(argument)
