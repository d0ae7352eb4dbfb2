"""The rule `gradient-not-synced` finds a step on gradient of a DDP model that was never averaged across the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from gradsafe_plugins.loop.events import Gradient
from gradsafe_plugins.loop.registration import full_name, largest_parts, parameters_held
from gradsafe_plugins.loop.replicas import Cause, Replica, Unreduced
from gradsafe_plugins.report.phrases import location
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step, listed
from gradsafe_plugins.source.places import frames_of, line_of

_MESSAGE = "{stepped}.step() applies gradient that was never averaged across the ranks, so each trains its own model: "
_HINT = "the ranks drift apart unless their weights are averaged later: {stepped} steps on this rank's own gradient"
_CHECK_EVERY = 7  # after the window, one iteration in this many is checked
_MAX_SILENCE = 2  # a working reducer may go this many iterations without gradient
_MAX_DRIFT = 200  # after this many iterations, the program is not going to average the parameters that DDP lacks
_WRAP_AGAIN = "delete the DDP object and wrap the model again after the change"
# Each cause has its text and its advice.
_TEXTS = {
    Cause.BYPASS: (
        "this forward bypasses DistributedDataParallel",
        "call the DDP object itself, not its `.module`, an unwrapped model or one of their methods; "
        "move any other method that the loss needs into the model's `forward`",
    ),
    Cause.NO_SYNC: (
        "the last forward before the step ran under `no_sync`",
        "run the forward of the last micro-batch, as well as its backward, outside `no_sync`",
    ),
    Cause.INSIDE_FORWARD: (
        "this backward runs inside DDP's forward, where DDP does not expect one",
        "in Lightning, call `self.manual_backward(loss)`, with syncing on for the last one before the step; "
        "elsewhere, return the loss and run its backward after the DDP model has returned",
    ),
    Cause.USED_UP: (
        "DDP averages only the first backward after a forward, and this is a later one",
        "add the losses and run one backward, or run each forward just before its own backward",
    ),
    Cause.UNFROZEN: (
        "DDP averages only what required grad when it wrapped the model, and that leaves out {parts}",
        f"unfreeze before wrapping, or {_WRAP_AGAIN}. To keep a part fixed at first, wrap it unfrozen and give it a "
        "learning rate of 0, or freeze it only after wrapping with `find_unused_parameters=True`",
    ),
    Cause.ADDED: (
        "DDP averages only what `parameters()` gave when it wrapped the model, and that leaves out {parts}",
        f"add or replace layers before wrapping, or {_WRAP_AGAIN}. Keep them in an `nn.ModuleList`, not a plain list",
    ),
    Cause.SILENT: (
        "DDP has stopped receiving the gradients of {parts}",
        f"casting or moving a wrapped model, even there and back, removes DDP's hooks: avoid it, or {_WRAP_AGAIN}. "
        "Otherwise, check that the last forward before each step calls the DDP object, outside `no_sync`",
    ),
}


@dataclass
class _Case:
    """A case stands for all the steps whose gradient went unaveraged because of one line."""

    replica: Replica
    cause: Cause
    fault: Fault  # the fault of the first of these steps
    is_proven: bool = False  # a later step did the same, and no collective in between could have averaged its gradient


class GradientNotSynced(Rule):
    """This rule decides at exit, since local SGD looks like this fault until it averages the weights.

    A step that mixes averaged with unaveraged gradient is no local SGD, and is reported as soon as it is proven.
    """

    def setup(self) -> None:
        self._lapses: dict[int, tuple[Replica, Unreduced]] = {}  # why DDP last missed each parameter, by its id
        self._reduced_at: dict[int, int] = {}  # by id of a parameter: the serial of the last backward that averaged it
        self._cases: dict[object, _Case] = {}
        self._checked_iteration = 0

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if self.replicas.known and (now.checks_fully or self.replicas.suspects):
            self.replicas.after_backward()
        if not (self.replicas.known and now.checks_fully):
            return
        gradients = (gradient for optimizer in backward.receivers for gradient in optimizer.gradients)
        received = {id(gradient.parameter) for gradient in gradients if backward in gradient.contributions[-1:]}
        replicas = [replica for replica in list(self.replicas.known.values()) if replica.parameters & received]
        reduced: set[int] = set()  # a parameter may be in two DDP models, and one reduction is enough
        for replica in replicas:
            if replica.reduces(received):
                reduced |= replica.parameters
                replica.served.add(backward.identity)
        for key in reduced:
            self._lapses.pop(key, None)  # a reduction also averages what earlier backwards have accumulated
            self._reduced_at[key] = backward.serial
        for replica in replicas:
            unreduced = (replica.parameters & received) - reduced
            if unreduced and not replica.is_settled and (lapse := replica.why_unreduced(backward)):
                self._lapses.update(dict.fromkeys(unreduced, (replica, lapse)))
            replica.forget_used_forwards()

    def before_step(self, step: Step, now: RunState) -> Faults:
        if not self.replicas.known and not self._lapses:
            return ()
        if abs(step.iteration - self._checked_iteration) >= _CHECK_EVERY:
            self._checked_iteration = step.iteration
        if not (now.checks_fully or self.replicas.suspects or step.iteration == self._checked_iteration):
            return ()
        applied: dict[Replica, tuple[Unreduced, list[Gradient]]] = {}
        for gradient in step.optimizer.gradients if self._lapses and now.checks_fully else ():
            found = self._lapses.get(id(gradient.parameter))
            if found and not found[0].is_settled and found[1].backward in gradient.fresh_for(step.optimizer):
                applied.setdefault(found[0], (found[1], []))[1].append(gradient)
        applied = {**dict(self._unknown_to_ddp(step)), **applied}
        return [fault for replica, what in applied.items() for fault in self._decide(step, replica, *what)]

    def _unknown_to_ddp(self, step: Step) -> Iterator[tuple[Replica, tuple[Unreduced, list[Gradient]]]]:
        """Yield the stepped parameters that no working reducer has. Their gradient is unaveraged after any forward."""
        replicas = list(self.replicas.known.values())
        keys = {id(gradient.parameter) for gradient in step.optimizer.gradients}
        for replica in replicas:
            replica.poll_reducer(step.iteration)
            if step.iteration - replica.reduced_in <= _MAX_SILENCE:
                keys -= replica.parameters
        # Gradient that was assigned by hand is left out, since the program may have averaged it.
        fresh = {key: self.gradients.by_parameter[key].fresh_for(step.optimizer) for key in keys}
        latest = {key: backwards[-1] for key, backwards in fresh.items() if backwards and backwards[-1].place}
        for replica in replicas if latest and step.optimizer.sharding is None else ():
            lost = replica.unregistered(set(latest).difference(*(other.parameters for other in replicas)))
            if replica.reduced_in != step.iteration:  # one rank may train a probe in a loop of its own
                lost = {key for key in lost if latest[key].identity in replica.served}
            cause = Cause.UNFROZEN if lost <= replica.registration.names.keys() else Cause.ADDED
            if not lost and all(case.cause is Cause.SILENT for case in self._cases.values() if case.replica is replica):
                cause = Cause.SILENT
                lost = {key for key in latest.keys() & replica.parameters if _was_missed(latest[key], replica)}
            if lost and not replica.is_settled:
                gradients = [item for item in step.optimizer.gradients if id(item.parameter) in lost]
                culprit = None if cause is Cause.SILENT else replica.place
                yield replica, (Unreduced(cause, culprit, latest[id(gradients[0].parameter)]), gradients)

    def _decide(self, step: Step, replica: Replica, lapse: Unreduced, gradients: list[Gradient]) -> Faults:
        """Take note of a step on unaveraged gradient, and yield its fault if that need not wait for the exit."""
        self.replicas.note_step(step)
        replica.measure(gradient.parameter for gradient in gradients)
        key = replica, line_of(lapse.culprit)
        if key not in self._cases:
            self._cases[key] = _Case(replica, lapse.cause, self._fault(step, replica, lapse, gradients))
        case = self._cases[key]
        if not replica.is_suspect:
            self.replicas.suspect(replica)
        elif self.replicas.may_have_exchanged_gradient(replica):
            self.replicas.settle(replica)
        elif age := step.iteration - (case.fault.iteration or 0):
            case.is_proven = True
            is_old = lapse.cause in (Cause.UNFROZEN, Cause.ADDED) and age > _MAX_DRIFT
            is_mixed = lapse.cause is not Cause.SILENT and any(self._is_partly_reduced(it, step) for it in gradients)
            if is_old or is_mixed:
                self.replicas.settle(replica)
                yield case.fault

    def _is_partly_reduced(self, gradient: Gradient, step: Step) -> bool:
        serial = self._reduced_at.get(id(gradient.parameter))
        return any(contribution.serial == serial for contribution in gradient.fresh_for(step.optimizer))

    def _fault(self, step: Step, replica: Replica, lapse: Unreduced, gradients: list[Gradient]) -> Fault:
        cause, advice = _TEXTS[lapse.cause]
        wrapper = replica.wrapper()
        if wrapper is not None and "{parts}" in cause:
            keys, held = [id(gradient.parameter) for gradient in gradients], parameters_held(wrapper.module)
            names = {key: held.get(key, "a former parameter") for key in (*keys, *map(id, wrapper.module.parameters()))}
            parts = [full_name(wrapper.module, path, self.loop.wiring.name_of) for path in largest_parts(keys, names)]
            cause = cause.replace("{parts}", listed(parts))
        place = lapse.culprit if lapse.culprit and lapse.culprit[0] else step.place
        hint = _HINT + "".join(f" (see {location(frame)})" for frame in frames_of(place)[-1:])
        message, roles = _MESSAGE + cause, {"stepped": step.optimizer}
        return Fault(self, place, message, advice, roles, backward=lapse.backward, iteration=step.iteration, hint=hint)

    def at_exit(self, now: RunState) -> Faults:
        return [case.fault for case in self._cases.values() if case.is_proven and not case.replica.is_settled]


def _was_missed(backward: Backward, replica: Replica) -> bool:
    """Return whether the reducer got nothing from this backward, although it once averaged one from the same line."""
    return backward.identity in replica.served and backward.iteration - replica.reduced_in > _MAX_SILENCE
