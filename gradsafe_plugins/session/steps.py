"""This module runs each optimizer step and `zero_grad`: it has the rules check them, and guards the saved weights."""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any, Callable, Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsafe_plugins._torch.compilers import is_compiling
from gradsafe_plugins._torch.sharding import FSDP2, sharding_of, stepping_engine
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.closures import Closure
from gradsafe_plugins.loop.events import OptimizerInfo, Step, Write, next_serial
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.saved.writes import SHARDED
from gradsafe_plugins.session.controller import Controller
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.source.places import call_site, here

_requires_grad = operator.attrgetter("requires_grad")
_OWN_FRAMES = 2  # how many of gradsafe's frames lie between the program and a method of `Steps`
_NO_ORDER = "{engine} keeps gradients outside `.grad`, so the order of zero_grad, backward and step was not checked"
_SHARDS_NOT_FOUND = (
    "some sharded weights could not be found, so a step between their forward and backward may be missed"
)


class _SkipStep(BaseException):
    """This exception leaves an optimizer's step from inside its closure. Its argument is the closure's loss."""


class _Thread(threading.local):
    step: Step | None = None  # the step that is updating its parameters
    write: Write | None = None  # that step as a `Write`, unless iterations are only counted
    ran_inner_step = False
    scaled = False  # GradScaler.step is running


class Steps:
    """This class handles optimizers' calls. session.py wraps `step` with `run`, and `zero_grad` with `on_clear`."""

    def __init__(self, controller: Controller) -> None:
        self.unknown_step = 0  # the serial of the last step whose sharded weights were not all found
        self._controller, self._thread = controller, _Thread()
        self._window, self._policy, self._reporter = controller.window, controller.policy, controller.reporter
        self._loop, self._running, self._gradients = controller.loop, controller.loop.running, controller.loop.gradients
        self._tracker, self._writes = controller.tracker, controller.tracker.writes

    @property
    def is_updating(self) -> bool:
        return self._thread.step is not None

    def optimizers_of(self, parameters: Iterable[Tensor]) -> list[OptimizerInfo]:
        gradients = filter(None, map(self._gradients.of, parameters))
        return list({owner: None for gradient in gradients for owner in gradient.owners})

    def on_created(self, optimizer: Optimizer) -> None:
        with our_code(), self._controller.lock:
            if id(optimizer) not in self._gradients.optimizers:
                self._gradients.info(optimizer, here())
                self._window.forget_peers()
                if self._running.current() is None:
                    self._controller.reopen()

    def on_clear(self, cleared: Any) -> None:
        """Record a `zero_grad` of an optimizer or a module."""
        window = self._window
        if self._thread.step is not None or (self._running.backwards and self._running.current() is not None):
            return
        if self._controller.only_counts and window.counts_without_site():
            return  # with nothing checked, a `zero_grad` serves only to count iterations
        try:
            self._running.thread.trains = True
            HOOK_STACK.sync()
            place, identity = call_site(window.open, _OWN_FRAMES)
            window.before_clear(identity, id(cleared), self._gradients.optimizers.get(id(cleared)))
            if self._controller.only_counts:
                return
            with self._controller.lock:
                if isinstance(cleared, nn.Module):
                    optimizers = self.optimizers_of(cleared.parameters())
                else:
                    optimizers = list(filter(None, [self._gradients.unwrap(cleared)]))
                for info in optimizers:
                    info.note_clear(place)
                self._reporter.timeline.add("clear", place, self._controller.new_event(), optimizers)
        except Exception as error:
            raise_as_ours(error)

    def run_scaled(self, scaler: Any, scaler_step: Callable[[], Any], optimizer: Any) -> Any:
        """Run `GradScaler.step`, and count a step that it skips as an iteration too."""
        info = self._gradients.unwrap(optimizer)
        before = info and info.last_step
        self._thread.scaled = True
        try:
            result = scaler_step()
        finally:
            self._thread.scaled = False
        if info is not None and info.last_step is before:
            with our_code():
                place, identity = call_site(True, 1)
                self._count(info, identity)
                self._window.note_skipped(info)
                skipped = Step(info, place, self._window.iteration)
                info.note_skipped(skipped)
                if not self._controller.only_counts:
                    self._reporter.timeline.add("step", skipped.place, next_serial(), [info], scaled=True)
        return result

    def run(self, optimizer: Optimizer, real_step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return real_step(*args, **kwargs)
        if self._thread.step is not None:
            with our_code(), self._controller.lock:
                self._nest(self._thread.step, self._gradients.info(optimizer))
            return real_step(*args, **kwargs)
        try:
            with self._controller.lock:
                has_arguments = (len(args) > 1 or bool(kwargs)) and any(
                    value is not None for value in (*args[1:], *kwargs.values())
                )
                closure = Closure.among(real_step, args, kwargs) if has_arguments else None
                info = self._gradients.info(optimizer)
                if info.may_be_sharded and self._running.current() is None:
                    self._find_shards(info)
                step, shape = self._begin(info, closure is not None, has_arguments)
        except Exception as error:
            raise_as_ours(error)
        if closure is not None and not info.has_master_weights:
            args, kwargs = closure.run_through(functools.partial(self._run_closure, step))
        self._thread.ran_inner_step = False
        try:
            with our_code(), self._controller.lock:
                proceeds = info.has_master_weights or step.has_closure or self._may_update(step)
                if info.has_master_weights:
                    self._enter_master_update(step, shape)
                elif proceeds:
                    self._enter_update(step, imminent=not step.has_closure)
            result = real_step(*args, **kwargs) if proceeds else None
        except _SkipStep as skipped:
            result = skipped.args[0]
        finally:
            self._leave_update()
        with our_code(), self._controller.lock:
            self._end(step, shape)
        self._reporter.keep_current()
        return result

    def after_backward(self) -> None:
        """Guard the parameters again if an optimizer has run its own backward, since it may write them next."""
        step = self._thread.step
        if step is not None:
            step.optimizer.runs_backward = True
            if self._thread.write is not None:
                self._guard(step.optimizer, self._thread.write, imminent=False)

    def _run_closure(self, step: Step, closure: Callable[[], Any]) -> Any:
        if self._thread.step is not step:  # the optimizer kept it, and calls it outside this step
            return closure()
        self._leave_update()
        with our_code():
            self._controller.new_event()
        backwards = self._gradients.backwards
        loss = closure()
        step.closure_ran_backward |= self._gradients.backwards > backwards
        with our_code(), self._controller.lock:
            if not self._may_update(step):
                raise _SkipStep(loss)
            self._enter_update(step, imminent=True)
        return loss

    def _begin(self, info: OptimizerInfo, has_closure: bool, has_arguments: bool) -> tuple[Step, object]:
        """Return a new `Step` and its key for `Window.is_new`: None in a backward, or for DeepSpeed's later groups."""
        controller, window = self._controller, self._window
        place, identity = call_site(window.open, _OWN_FRAMES + 1)
        is_further_group = info.has_master_weights and not info.is_first_step_after(self._gradients.backwards)
        if is_further_group and info.last_step is not None and info.last_step.place == place:
            place = info.last_step.place  # the timeline recognises a step by the identity of its place
        if is_further_group or (self._running.backwards and self._running.current() is not None):
            return Step(info, place, window.iteration, identity, has_closure, has_arguments), None
        self._count(info, identity)
        if not controller.only_counts:
            HOOK_STACK.sync()
            self._tracker.numpy_writes.stop()
            if controller.phase_updated_at != window.iteration:
                controller.update_phase()
        # Counting the trainable parameters notices an unfrozen backbone or an added group.
        parameters = info.parameters()
        shape = identity, info.number, sum(map(_requires_grad, parameters))
        has_swapped = not (controller.only_counts or has_closure or info.hides_gradients) and info.has_swapped(
            parameters
        )
        if window.is_new(shape):
            controller.reopen()
        flags = has_closure, has_arguments, self._thread.scaled, has_swapped
        return Step(info, place, window.iteration, identity, *flags), shape

    def _count(self, info: OptimizerInfo, identity: object) -> None:
        if self._window.before_step(info, identity, self._gradients.optimizers):
            self._reporter.counts.count_iteration(self._window.iteration, self._controller.plan)
            if self._controller.phase is Phase.WATCHING:
                self._reporter.counts.count_watched(self._window.iteration)

    def _may_update(self, step: Step) -> bool:
        """Have the rules check the gradient that is about to be applied, and return whether the step may go ahead."""
        gradients, info = self._gradients, step.optimizer
        if not gradients.tracking:
            return True
        backward = self._running.current()
        if backward is not None:
            gradients.credit(backward, gradients.refresh([info]))
        else:
            gradients.note_changes_by_hand(gradients.refresh([info]))
            self._reporter.timeline.add("step", step.place, next_serial(), [info], step.is_scaled)
        info.mark_applied()
        proceeds = info.hides_gradients or self._policy.before_step(
            step, self._controller.run_state(self._thread.scaled)
        )
        info.mark_used()
        return proceeds

    def _enter_update(self, step: Step, imminent: bool) -> None:
        """Prepare for the optimizer to write its parameters. The write is `imminent` unless a closure runs first."""
        self._thread.step = step
        self._running.stepping.add(threading.get_ident())
        step.serial = next_serial()
        if imminent:
            self._note_sharded_update(step, step.optimizer)
        if self._controller.only_counts:
            return
        if self._writes.graph_waits() and self._running.current() is None:
            self._tracker.sweep()
        self._thread.write = Write("step", step.place, step, certain=imminent)
        self._guard(step.optimizer, self._thread.write, imminent)

    def _enter_master_update(self, step: Step, shape: object) -> None:
        """Prepare for a step of DeepSpeed's master weights. No graph holds them, and it sets their gradients itself."""
        self._thread.step, step.serial = step, next_serial()
        self._note_sharded_update(step, step.optimizer)
        self._writes.enter_step(None, quiet=True)
        if not self._controller.only_counts and shape is not None:
            self._reporter.timeline.add("step", step.place, step.serial, [step.optimizer])

    def _guard(self, info: OptimizerInfo, write: Write, imminent: bool) -> None:
        """Copy the saved parameters that this step may overwrite, and attribute the writes that follow to the step."""
        assert write.step is not None
        graph_waits = self._writes.graph_waits()
        if graph_waits:
            self._writes.before_step(self._gradients.note_update(write.step, info, imminent), write)
        # Torch's optimizers write only their parameters and their state. After the window that state is not followed.
        is_known = self._controller.phase is Phase.IDLE and not (info.is_home_made or write.step.optimizer.is_home_made)
        self._writes.enter_step(write, quiet=is_known or not graph_waits)

    def _nest(self, outer: Step, info: OptimizerInfo) -> None:
        """Count a step that runs inside another optimizer's step as a part of that one."""
        self._thread.ran_inner_step = True
        if info is not outer.optimizer:
            if info.may_be_sharded and self._running.current() is None and outer.optimizer.sharding is None:
                self._find_shards(info)
                self._note_sharded_update(outer, info)
            info.note_step(outer, self._running.training_thread())
            if self._thread.write is not None:
                self._guard(info, self._thread.write, imminent=False)

    def _find_shards(self, info: OptimizerInfo) -> None:
        """Find the weights that FSDP or DeepSpeed has sharded, at a first step and whenever their number changes."""
        parameters, optimizer = info.parameters(), info.optimizer()
        if optimizer is None or info.has_master_weights or len(parameters) == info.sharded_parameters:
            return
        sharding = sharding_of(optimizer, parameters)
        info.note_sharding(sharding, len(parameters), stepping_engine())
        if sharding is not None:
            self._loop.shards.follow(info, sharding)
            if not sharding.is_complete:
                self._reporter.note_blind_spot(_SHARDS_NOT_FOUND)
            if sharding.engine != FSDP2:
                self._reporter.note_blind_spot(_NO_ORDER.format(engine=sharding.engine))

    def _note_sharded_update(self, step: Step, info: OptimizerInfo) -> None:
        """Note that the step's optimizer, or one inside it, is about to change weights that may be sharded."""
        shards = self._loop.shards
        if self._running.current() is not None:
            # A step inside backward often has one optimizer for each weight, so `_find_shards` would be too slow.
            stepped = (item for item in info.parameters() if item.grad is not None)
            if shards.has_shards and shards.note_write(stepped, lambda: Write("step", step.place, step)):
                self._tracker.saves.note_step(step.serial)
        elif info.sharding is not None:
            shards.note_step(info, Write("step", step.place, step))
            if shards.has_shards:
                self._reporter.note_blind_spot(SHARDED)
            if not info.sharding.is_complete:
                self.unknown_step = step.serial

    def _leave_update(self) -> None:
        thread = self._thread
        thread.step = thread.write = None
        self._running.stepping.discard(threading.get_ident())
        self._writes.leave_step()

    def _end(self, step: Step, shape: object) -> None:
        controller, info = self._controller, step.optimizer
        if controller.phase is Phase.OFF:
            return
        backward = self._running.current()
        info.note_step(step, threading.get_ident() if backward is None else backward.thread)
        if backward is None:
            self._tracker.saves.note_step(step.serial)
            if self._loop.wiring.unmoved:
                self._loop.wiring.follow(info)
        if self._gradients.tracking:
            self._gradients.accept_versions(info.gradients)
            if not self._thread.ran_inner_step and info.wraps_another:
                info.keep_accumulating()
        if shape is None and info.has_master_weights:
            return
        if controller.phase is Phase.WATCHING:
            self._reporter.report.checked.steps += 1
        self._window.after_step(info, shape)
        if shape is not None:
            controller.new_event()
            self._reporter.tell_caught()
            self._reporter.tell_pending(self._window.iteration)
            controller.update_phase(after_event=True)
