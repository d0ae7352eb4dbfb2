"""A step has no fresh gradient, from a backward or assigned by hand."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradsafe_plugins._torch.devices import is_all_zero
from gradsafe_plugins.loop.optimizers import Gradient, OptimizerInfo
from gradsafe_plugins.report.model import TimelineEntry
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_LEAST_CLEARED = 4  # steps in a row
_NOTHING_FRESH = "{stepped}.step() has no fresh gradient"
_KEEP_ORDER = (
    "keep the order: clear, backward, step. If the order is right, "
    "the loss does not depend on {stepped}'s parameters: look for a `detach()` or a replaced layer"
)
_MAX_UNFED = 64
_NEVER = "{stepped} steps, but none of its parameters ever gets gradient"
_FIND_THEM = (
    "the loss does not depend on the parameters that {stepped} holds. Make it from the model that runs, after the "
    "last copy or replaced layer, and look for a `detach()` or `no_grad` between those parameters and the loss"
)
_UNFREEZE = "nothing trains: call `requires_grad_(True)` on the parameters that should"
_SWAPPED = "{stepped}.step() has no gradient for a parameter that was swapped in: the one that it replaced got it"
_SWAP_LATER = "replace parameters after the step, and in the model as well as in {stepped}"


@dataclass
class _Unfed:
    """The steps of an optimizer that has had no gradient so far. It may be waiting for a warm-up to end."""

    first: Step
    last: Step
    is_frozen: bool = False


class StepWithoutGradient(Rule):
    """Looks for a fresh contribution, unless the optimizer has other ways to its update."""

    def setup(self) -> None:
        # By optimizer and line, once that has applied gradient: in how many steps in a row it was cleared too early.
        self._cleared: dict[object, int] = {}
        self._unfed: dict[int, _Unfed] = {}  # by the id of the first parameter, which a later optimizer may take over
        self._last_backward = 0  # the serial of one that accumulates
        self._has_trained = False

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if backward.accumulates:
            self._last_backward = backward.serial
        if backward.receivers:
            self._has_trained = True
            for info in backward.receivers if self._unfed else ():
                self._unfed.pop(_key(info), None)
        return ()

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
                if self._cleared[line] < _LEAST_CLEARED:
                    return
            if _may_do_without(step):
                return
            if any(_is_fresh_by_hand(gradient, step) for gradient in optimizer.gradients):
                self._cleared.setdefault(line, 0)
                return
            message, advice = _NOTHING_FRESH + (": it was cleared after backward" if cleared else ""), _KEEP_ORDER
        if _may_do_without(step):
            return
        unfed = self._unfed.pop(_key(optimizer), None)
        began = unfed.first.iteration if unfed else None
        yield Fault(
            self, step.place, message, advice, {"stepped": optimizer}, since=optimizer.used_at + 1, iteration=began
        )

    def _waits(self, step: Step) -> bool:
        """Return whether the verdict on a step of an optimizer that no backward has reached is left for the exit."""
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
            self._unfed.pop(key, None)
            return False
        if key in self._unfed or (waits and len(self._unfed) < _MAX_UNFED):
            unfed = self._unfed.setdefault(key, _Unfed(step, step))
            unfed.last, unfed.is_frozen = step, is_frozen
        return waits

    def _is_early(self, step: Step) -> bool:
        """The first batches may get a dummy loss, and steps with no forward only quiet or advance a scheduler."""
        last = step.optimizer.last_step
        if self._last_backward > step.optimizer.used_at:
            return last is None or step.iteration < _LEAST_CLEARED
        return last is None or not self.loop.origins.has_saved_since(last.serial)

    def at_exit(self, now: RunState) -> Faults:
        for unfed in self._unfed.values():
            step = unfed.last
            # Later steps were not checked; or one part is frozen on purpose, while the rest trains.
            if step.optimizer.last_step is step and not (unfed.is_frozen and self._has_trained):
                yield Fault(
                    self,
                    step.place,
                    _NEVER + ": they are all frozen" * unfed.is_frozen,
                    _UNFREEZE if unfed.is_frozen else _FIND_THEM,
                    {"stepped": step.optimizer},
                    origin=step.optimizer.created,
                    iteration=unfed.first.iteration,
                    hint="{stepped} steps, but none of its parameters has had gradient so far",
                )

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        """Clear before the backwards, or add the missing one. No order cures a backward that misses the weights."""
        name, order, step = names["stepped"], without_roles(actual), position_of("culprit", actual)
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
            order.insert(own[0], replace(clear, note="moved here"))
        return order


def _key(optimizer: OptimizerInfo) -> int:
    return id(optimizer.gradients[0].parameter if optimizer.gradients else optimizer)


def _has_backward_gradient(optimizer: OptimizerInfo) -> bool:
    fresh = (optimizer.fresh(gradient.contributions) for gradient in optimizer.gradients)
    return any(backward.place is not None for contributions in fresh for backward in contributions)


def _may_do_without(step: Step) -> bool:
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
    grad = gradient.parameter.grad
    if grad is None:
        return False
    if gradient.fresh_for(step.optimizer) and not gradient.discarded:
        return True
    # Zeros assigned over a backward's gradient are a clear; values in a cleared tensor came by a way we cannot see.
    return (not gradient.contributions or bool(gradient.fresh_for(step.optimizer))) and not is_all_zero(grad)
