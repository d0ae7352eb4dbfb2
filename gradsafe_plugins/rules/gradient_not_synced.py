"""A step applies gradient of a DDP model that no one has averaged across the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

from gradsafe_plugins.loop.events import Backward, Step
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import Gradient
from gradsafe_plugins.loop.replicas import Cause, Lapse, Replica, Replicas
from gradsafe_plugins.report.phrases import location
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule
from gradsafe_plugins.source.places import frames_of, line_of

_MESSAGE = "{stepped}.step() applies gradient that was never averaged across the ranks, so each trains its own model: "
_HINT = "the ranks drift apart unless their weights are averaged later: {stepped} steps on this rank's own gradient"
_WORDS = {
    Cause.BYPASS: (
        "this forward bypasses the DistributedDataParallel wrapper",
        "call the wrapper itself, not its `.module`, an unwrapped model or one of their methods; "
        "move any other method that the loss needs into the model's `forward`",
    ),
    Cause.NO_SYNC: (
        "the last forward before the step ran under `no_sync`",
        "run the forward of the last micro-batch, as well as its backward, outside `no_sync`",
    ),
    Cause.INSIDE_FORWARD: (
        "this backward runs inside the wrapper's forward, where DDP does not expect one",
        "in Lightning, call `self.manual_backward(loss)`, with syncing on for the last one before the step; "
        "elsewhere, return the loss and run its backward after the wrapper's call",
    ),
    Cause.USED_UP: (
        "DDP reduces only the first backward after a forward, and this is a later one",
        "add the losses and run one backward, or run each forward just before its own backward",
    ),
}


@dataclass
class _Case:
    """The steps that one line has left unreduced."""

    replica: Replica
    alarm: Alarm
    first: Step
    is_proven: bool = False  # by a later step, before which the program's collectives were followed


class GradientNotSynced(Rule):
    """Decides at exit, since local SGD looks the same until it averages the weights.

    A step that mixes reduced with unreduced gradient is no local SGD, and is reported as soon as it is proven.
    """

    name = "gradient-not-synced"

    def __init__(self, loop: Loop, replicas: Replicas) -> None:
        super().__init__(loop, replicas)
        self._lapses: dict[int, tuple[Replica, Lapse]] = {}  # the latest, by id of the parameter
        self._reduced_at: dict[int, int] = {}  # the serial of the latest reduced backward, by id of the parameter
        self._cases: dict[object, _Case] = {}

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        if not self.replicas.known or not now.is_watching:
            return ()
        self.replicas.after_backward()
        received = {
            id(gradient.parameter)
            for optimizer in backward.receivers
            for gradient in optimizer.gradients
            if backward in gradient.contributions[-1:]
        }
        replicas = [replica for replica in list(self.replicas.known.values()) if replica.parameters & received]
        # A parameter may be in two wrappers, of which one is enough.
        reduced = {key for replica in replicas if replica.reduces(received) for key in replica.parameters}
        for key in reduced:
            self._lapses.pop(key, None)  # a reduction takes in what earlier backwards have accumulated
            self._reduced_at[key] = backward.serial
        for replica in replicas:
            unreduced = (replica.parameters & received) - reduced
            lapse = replica.blame(backward) if unreduced and not replica.is_settled else None
            if lapse is not None:
                self._lapses.update(dict.fromkeys(unreduced, (replica, lapse)))
            replica.forget_used_forwards()
        return ()

    def before_step(self, step: Step, now: Moment) -> Iterable[Alarm]:
        if not self._lapses or not now.is_watching:
            return ()
        applied: dict[Replica, tuple[Lapse, list[Gradient]]] = {}
        for gradient in step.optimizer.gradients:
            found = self._lapses.get(id(gradient.parameter))
            if found and not found[0].is_settled and found[1].backward in gradient.fresh_for(step.optimizer):
                applied.setdefault(found[0], (found[1], []))[1].append(gradient)
        return [alarm for replica, what in applied.items() for alarm in self._judge(step, replica, *what)]

    def _judge(self, step: Step, replica: Replica, lapse: Lapse, gradients: list[Gradient]) -> Iterable[Alarm]:
        self.replicas.note_step(step)
        replica.measure(gradient.parameter for gradient in gradients)
        key = replica, line_of(lapse.culprit)
        case = self._cases.get(key) or self._cases.setdefault(key, _Case(replica, self._alarm(step, lapse), step))
        if not replica.is_suspect:
            self.replicas.suspect(replica)
        elif self.replicas.may_have_exchanged_gradient(replica):
            self.replicas.settle(replica)
        elif step is not case.first:
            case.is_proven = True
            if any(self._is_partly_reduced(gradient, step) for gradient in gradients):
                self.replicas.settle(replica)
                yield case.alarm

    def _is_partly_reduced(self, gradient: Gradient, step: Step) -> bool:
        serial = self._reduced_at.get(id(gradient.parameter))
        return any(contribution.serial == serial for contribution in gradient.fresh_for(step.optimizer))

    def _alarm(self, step: Step, lapse: Lapse) -> Alarm:
        reason, advice = _WORDS[lapse.cause]
        culprit = lapse.culprit if lapse.culprit and lapse.culprit[0] else step.place
        where = "".join(f" (see {location(frame)})" for frame in frames_of(culprit)[-1:])
        return Alarm(
            self,
            culprit,
            _MESSAGE + reason,
            advice,
            {"stepped": step.optimizer},
            backward=lapse.backward,
            iteration=step.iteration,
            hint=_HINT + where,
        )

    def at_exit(self, now: Moment) -> Iterable[Alarm]:
        return [case.alarm for case in self._cases.values() if case.is_proven and not case.replica.is_settled]
