"""A step applies gradient of a DDP model that no one has averaged across the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from gradsafe_plugins.loop.optimizers import Gradient
from gradsafe_plugins.loop.registration import full_name, largest_parts, parameters_held
from gradsafe_plugins.loop.replicas import Cause, Lapse, Replica
from gradsafe_plugins.report.phrases import location
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState, Step, listed
from gradsafe_plugins.source.places import frames_of, line_of

_MESSAGE = "{stepped}.step() applies gradient that was never averaged across the ranks, so each trains its own model: "
_HINT = "the ranks drift apart unless their weights are averaged later: {stepped} steps on this rank's own gradient"
_LOOK_EVERY = 7  # iterations, after the window
_LONGEST_SILENCE = 2  # iterations
_LONGEST_DRIFT = 200  # iterations; after so many, no one is about to average what the reducer lacks
_WRAP_AGAIN = "delete the wrapper and wrap the model again after the change"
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
    Cause.UNFROZEN: (
        "DDP averages only what needed gradient when it wrapped the model, and that leaves out {parts}",
        f"unfreeze before wrapping, or {_WRAP_AGAIN}. To hold a part still at first, wrap it unfrozen and give it a "
        "learning rate of 0, or freeze it only after wrapping with `find_unused_parameters=True`",
    ),
    Cause.ADDED: (
        "DDP averages only what `parameters()` gave when it wrapped the model, and that leaves out {parts}",
        f"add or replace layers before wrapping, or {_WRAP_AGAIN}. Keep them in an `nn.ModuleList`, "
        "not in a plain list",
    ),
    Cause.SILENT: (
        "DDP's reducer has stopped receiving the gradients of {parts}",
        f"a cast or a move of a wrapped model, even there and back, takes DDP's hooks off: avoid it, or {_WRAP_AGAIN}. "
        "If there was none, check that the last forward before each step calls the wrapper, outside `no_sync`",
    ),
}


@dataclass
class _Case:
    """The steps that one line has left unreduced."""

    replica: Replica
    cause: Cause
    fault: Fault
    iteration: int  # of the first
    is_proven: bool = False  # by a later step, before which the program's collectives were followed


class GradientNotSynced(Rule):
    """Decides at exit, since local SGD looks the same until it averages the weights.

    A step that mixes reduced with unreduced gradient is no local SGD, and is reported as soon as it is proven.
    """

    def setup(self) -> None:
        self._lapses: dict[int, tuple[Replica, Lapse]] = {}  # the latest, by id of the parameter
        self._reduced_at: dict[int, int] = {}  # the serial of the latest reduced backward, by id of the parameter
        self._cases: dict[object, _Case] = {}
        self._looked_at = 0  # an iteration

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not self.replicas.known or not (now.checks_fully or self.replicas.suspects):
            return ()
        self.replicas.after_backward()
        if not now.checks_fully:
            return ()
        received = {
            id(gradient.parameter)
            for optimizer in backward.receivers
            for gradient in optimizer.gradients
            if backward in gradient.contributions[-1:]
        }
        replicas = [replica for replica in list(self.replicas.known.values()) if replica.parameters & received]
        # A parameter may be in two wrappers, of which one is enough.
        reduced: set[int] = set()
        for replica in replicas:
            if replica.reduces(received):
                reduced |= replica.parameters
                replica.served.add(backward.identity)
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

    def before_step(self, step: Step, now: RunState) -> Faults:
        if not self.replicas.known and not self._lapses:
            return ()
        if abs(step.iteration - self._looked_at) >= _LOOK_EVERY:
            self._looked_at = step.iteration
        if not (now.checks_fully or self.replicas.suspects or step.iteration == self._looked_at):
            return ()
        applied: dict[Replica, tuple[Lapse, list[Gradient]]] = {}
        for gradient in step.optimizer.gradients if self._lapses and now.checks_fully else ():
            found = self._lapses.get(id(gradient.parameter))
            if found and not found[0].is_settled and found[1].backward in gradient.fresh_for(step.optimizer):
                applied.setdefault(found[0], (found[1], []))[1].append(gradient)
        applied = {**dict(self._out_of_reach(step)), **applied}
        return [fault for replica, what in applied.items() for fault in self._judge(step, replica, *what)]

    def _out_of_reach(self, step: Step) -> Iterator[tuple[Replica, tuple[Lapse, list[Gradient]]]]:
        """Find the stepped parameters that no working reducer has, whatever the forward was."""
        replicas = list(self.replicas.known.values())
        keys = {id(gradient.parameter) for gradient in step.optimizer.gradients}
        for replica in replicas:
            replica.listen(step.iteration)
            if step.iteration - replica.heard_at <= _LONGEST_SILENCE:
                keys -= replica.parameters
        # Gradient that was assigned by hand may have been averaged on its way.
        fresh = {key: self.gradients.by_parameter[key].fresh_for(step.optimizer) for key in keys}
        latest = {key: backwards[-1] for key, backwards in fresh.items() if backwards and backwards[-1].place}
        for replica in replicas if latest and step.optimizer.sharding is None else ():
            lost = replica.unregistered(set(latest).difference(*(other.parameters for other in replicas)))
            if replica.heard_at != step.iteration:  # one rank may train a probe in a loop of its own
                lost = {key for key in lost if latest[key].identity in replica.served}
            cause = Cause.UNFROZEN if lost <= replica.registration.names.keys() else Cause.ADDED
            if not lost and all(case.cause is Cause.SILENT for case in self._cases.values() if case.replica is replica):
                cause = Cause.SILENT
                lost = {key for key in latest.keys() & replica.parameters if _was_missed(latest[key], replica)}
            if lost and not replica.is_settled:
                gradients = [item for item in step.optimizer.gradients if id(item.parameter) in lost]
                culprit = None if cause is Cause.SILENT else replica.place
                yield replica, (Lapse(cause, culprit, latest[id(gradients[0].parameter)]), gradients)

    def _judge(self, step: Step, replica: Replica, lapse: Lapse, gradients: list[Gradient]) -> Faults:
        self.replicas.note_step(step)
        replica.measure(gradient.parameter for gradient in gradients)
        key = replica, line_of(lapse.culprit)
        if key not in self._cases:
            self._cases[key] = _Case(replica, lapse.cause, self._fault(step, replica, lapse, gradients), step.iteration)
        case = self._cases[key]
        if not replica.is_suspect:
            self.replicas.suspect(replica)
        elif self.replicas.may_have_exchanged_gradient(replica):
            self.replicas.settle(replica)
        elif step.iteration != case.iteration:
            case.is_proven = True
            is_old = lapse.cause in (Cause.UNFROZEN, Cause.ADDED) and step.iteration - case.iteration > _LONGEST_DRIFT
            is_mixed = lapse.cause is not Cause.SILENT and any(self._is_partly_reduced(it, step) for it in gradients)
            if is_old or is_mixed:
                self.replicas.settle(replica)
                yield case.fault

    def _is_partly_reduced(self, gradient: Gradient, step: Step) -> bool:
        serial = self._reduced_at.get(id(gradient.parameter))
        return any(contribution.serial == serial for contribution in gradient.fresh_for(step.optimizer))

    def _fault(self, step: Step, replica: Replica, lapse: Lapse, gradients: list[Gradient]) -> Fault:
        reason, advice = _WORDS[lapse.cause]
        wrapper = replica.wrapper()
        if wrapper is not None and "{parts}" in reason:
            keys, held = [id(gradient.parameter) for gradient in gradients], parameters_held(wrapper.module)
            names = {key: held.get(key, "a former parameter") for key in (*keys, *map(id, wrapper.module.parameters()))}
            parts = [full_name(wrapper.module, path, self.loop.wiring.name_of) for path in largest_parts(keys, names)]
            reason = reason.replace("{parts}", listed(parts))
        culprit = lapse.culprit if lapse.culprit and lapse.culprit[0] else step.place
        where = "".join(f" (see {location(frame)})" for frame in frames_of(culprit)[-1:])
        return Fault(
            self,
            culprit,
            _MESSAGE + reason,
            advice,
            {"stepped": step.optimizer},
            backward=lapse.backward,
            iteration=step.iteration,
            hint=_HINT + where,
        )

    def at_exit(self, now: RunState) -> Faults:
        return [case.fault for case in self._cases.values() if case.is_proven and not case.replica.is_settled]


def _was_missed(backward: Backward, replica: Replica) -> bool:
    """Whether the reducer has been silent through a backward of a kind that it was once prepared for."""
    return backward.identity in replica.served and backward.iteration - replica.heard_at > _LONGEST_SILENCE
