"""The rule `step-without-gradient` finds a step that has no new gradient, from a backward or assigned by hand."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins.loop.events import Gradient, OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import MOVED, position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_MIN_CLEARED_STEPS = 4  # a line that has applied gradient before is reported after this many cleared steps in a row
_DUMMY_ITERATIONS = 4  # in this many iterations at the start of a run, the loss may be a dummy
_MAX_WAITING = 64
_NOTHING_NEW = "{stepped}.step() has no new gradient"
_KEEP_ORDER = (
    "call `zero_grad()`, `backward()` and `step()` in that order. If you do, "
    "the loss does not depend on {stepped}'s parameters: look for a `detach()` or a replaced layer"
)
_NEVER = "{stepped} steps, but none of its parameters ever gets gradient"
_FIND_THEM = (
    "the loss does not depend on the parameters that {stepped} holds. Create it from the model that runs, after the "
    "last copy or replaced layer, and look for a `detach()` or `no_grad` between those parameters and the loss"
)
_HINT = "{stepped} steps, but none of its parameters has had gradient so far"
_UNFREEZE = "nothing trains: call `requires_grad_(True)` on the parameters that should"
_SWAPPED = "{stepped}.step() has no gradient for a swapped-in parameter: it went to the one that was replaced"
_SWAP_LATER = "replace parameters after the step, and in the model as well as in {stepped}"


@dataclass
class _Waiting:
    """This holds the first and last step of an optimizer that has had no gradient yet, perhaps during a warm-up."""

    first: Step
    last: Step
    is_frozen: bool = False


class StepWithoutGradient(Rule):
    """This rule expects new gradient at each step, unless the optimizer has another way to compute its update."""

    def setup(self) -> None:
        # For each optimizer and line that has applied gradient, this counts the steps in a row that found it cleared.
        self._cleared: dict[object, int] = {}
        self._waiting: dict[int, _Waiting] = {}  # by id of the first parameter, which a later optimizer may take over
        self._last_backward = 0  # the serial of the last backward that added to `.grad`
        self._has_trained = False

    def after_backward(self, backward: Backward, now: RunState) -> None:
        if backward.accumulates:
            self._last_backward = backward.serial
        if backward.receivers:
            self._has_trained = True
            for info in backward.receivers if self._waiting else ():
                self._waiting.pop(_key(info), None)

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        if step.has_swapped:
            message, advice = _SWAPPED, _SWAP_LATER
        elif not optimizer.got_gradient and self._waits(step):
            return
        else:
            line = optimizer.number, step.identity
            if _has_backward_gradient(optimizer):
                self._cleared[line] = 0
                return
            cleared = any(gradient.discarded for gradient in optimizer.gradients)
            if line in self._cleared:
                # It may skip a batch on purpose, or replay a CUDA graph. Only repeated clears are a fault.
                is_lost = cleared and not optimizer.has_assigned_gradient()
                self._cleared[line] = self._cleared[line] + 1 if is_lost else 0
                if self._cleared[line] < _MIN_CLEARED_STEPS:
                    return
            if _may_do_without(step):
                return
            if any(_is_fresh_by_hand(gradient, step) for gradient in optimizer.gradients):
                self._cleared.setdefault(line, 0)
                return
            message, advice = _NOTHING_NEW + (": it was cleared after backward" if cleared else ""), _KEEP_ORDER
        if _may_do_without(step):
            return
        waiting = self._waiting.pop(_key(optimizer), None)
        began = waiting.first.iteration if waiting else None
        roles, since = {"stepped": optimizer}, optimizer.used_at + 1
        yield Fault(self, step.place, message, advice, roles, since=since, iteration=began)

    def _waits(self, step: Step) -> bool:
        """Return whether to decide only at exit about this step of an optimizer that no backward has reached yet."""
        optimizer, key = step.optimizer, _key(step.optimizer)
        line = optimizer.number, step.identity
        if line in self._cleared:
            return False
        is_frozen = not any(parameter.requires_grad for parameter in optimizer.parameters())
        if step.has_closure or is_frozen:
            waits = self._last_backward > optimizer.used_at and not optimizer.may_need_no_gradient
        else:
            waits = (self._is_early(step) or len(self.gradients.optimizers) > 1) and not _may_do_without(step)
        if waits and not is_frozen and any(_is_fresh_by_hand(gradient, step) for gradient in optimizer.gradients):
            self._cleared[line] = 0
            self._waiting.pop(key, None)
            return False
        if key in self._waiting or (waits and len(self._waiting) < _MAX_WAITING):
            waiting = self._waiting.setdefault(key, _Waiting(step, step))
            waiting.last, waiting.is_frozen = step, is_frozen
        return waits

    def _is_early(self, step: Step) -> bool:
        """Return whether this step may follow a dummy loss, or has no forward and may only serve a scheduler."""
        last = step.optimizer.last_step
        if self._last_backward > step.optimizer.used_at:
            return last is None or step.iteration < _DUMMY_ITERATIONS
        return last is None or not self.loop.origins.has_saved_since(last.serial)

    def at_exit(self, now: RunState) -> Faults:
        for waiting in self._waiting.values():
            step, info, began = waiting.last, waiting.last.optimizer, waiting.first.iteration
            # Stay quiet if later steps were not checked, or if one part is frozen on purpose while the rest trains.
            if info.last_step is step and not (waiting.is_frozen and self._has_trained):
                texts = (_NEVER + ": they are all frozen", _UNFREEZE) if waiting.is_frozen else (_NEVER, _FIND_THEM)
                roles = {"stepped": info}
                yield Fault(self, step.place, *texts, roles, origin=info.created, iteration=began, hint=_HINT)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        """Move `zero_grad` before the backwards, or add a missing backward. Return [] if neither would help."""
        name, step = names["stepped"], position_of("culprit", order)
        if step is None:
            return []
        backwards = [at for at, entry in enumerate(order[:step]) if entry.kind == "backward"]
        if not backwards:
            return [*order[:step], TimelineEntry("backward", None, [name]), *order[step:]]
        own = [at for at in backwards if name in order[at].optimizers]
        clears = [at for at, entry in enumerate(order[:step]) if entry.kind == "clear" and entry.optimizers == [name]]
        if not own or not clears or clears[-1] < own[-1]:
            return []
        clear = order.pop(clears[-1])
        if not any(at < own[-1] for at in clears):  # otherwise that earlier clear is enough
            order.insert(own[0], replace(clear, note=MOVED))
        return order


def _key(optimizer: OptimizerInfo) -> int:
    return id(optimizer.gradients[0].parameter if optimizer.gradients else optimizer)


def _has_backward_gradient(optimizer: OptimizerInfo) -> bool:
    fresh = (optimizer.fresh(gradient.contributions) for gradient in optimizer.gradients)
    return any(backward.place is not None for contributions in fresh for backward in contributions)


def _may_do_without(step: Step) -> bool:
    """Return whether this step may be right although `.grad` holds nothing new."""
    optimizer = step.optimizer
    # A closure that runs no backward skips its batch, or serves an optimizer that needs no gradient.
    if step.has_closure or not any(parameter.requires_grad for parameter in optimizer.parameters()):
        return True
    if not optimizer.is_home_made:
        return False
    # It may be handed its gradients, or run a backward itself, which only its first step will show.
    may_get_its_own = step.has_arguments or optimizer.runs_backward or optimizer.last_step is None
    return may_get_its_own or optimizer.may_need_no_gradient


def _is_fresh_by_hand(gradient: Gradient, step: Step) -> bool:
    """Return whether `.grad` holds new values that came from no backward."""
    grad = gradient.parameter.grad
    if grad is None:
        return False
    if gradient.fresh_for(step.optimizer) and not gradient.discarded:
        return True
    # Zeros assigned over a backward's gradient are a clear. Other values in a cleared tensor were written unseen.
    return (not gradient.contributions or bool(gradient.fresh_for(step.optimizer))) and not is_all_zero(grad)
