"""What happens around each optimizer step and each clear."""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any, Callable

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins._torch.compilers import is_compiling
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.closures import Closure
from gradsafe_plugins.loop.events import Step, Write, next_serial
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.saved.hook_stack import HOOK_STACK
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.plan import Phase
from gradsafe_plugins.session.policy import Policy
from gradsafe_plugins.session.reporter import Reporter
from gradsafe_plugins.session.sharded import Sharded
from gradsafe_plugins.session.window import Window
from gradsafe_plugins.source.places import Place, call_site, here

_requires_grad = operator.attrgetter("requires_grad")
_OWN_FRAMES = 2  # around a step or a clear


class _SkipStep(BaseException):
    """Leaves an optimizer's step from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _Thread(threading.local):
    step: Step | None = None  # that is updating
    write: Write | None = None  # of that step, unless it is unchecked
    ran_inner_step = False
    scaled = False  # inside GradScaler.step


class Steps:
    """The handlers of the wrappers on optimizers."""

    def __init__(self, loop: Loop, window: Window, course: Course, policy: Policy, reporter: Reporter) -> None:
        self._loop = loop
        self._gradients = loop.gradients
        self._running = loop.running
        self._window = window
        self._course = course
        self._engine = course.engine
        self._writes = course.engine.writes
        self._policy = policy
        self._reporter = reporter
        self._thread = _Thread()
        self.sharded = Sharded(loop, course.engine.saves, reporter)

    @property
    def is_updating(self) -> bool:
        return self._thread.step is not None

    def on_created(self, optimizer: Optimizer) -> None:
        with our_code(), self._course.lock:
            if id(optimizer) not in self._gradients.optimizers:
                self._gradients.info(optimizer, here())
                self._window.disband()
                if self._running.current() is None:
                    self._course.reopen()

    def on_clear(self, cleared: Any) -> None:
        window = self._window
        if self._thread.step is not None or (self._running.backwards and self._running.current() is not None):
            return
        if self._course.rests and window.counts_without_site():
            return  # a resting loop's clears serve only to count iterations
        try:
            self._running.thread.trains = True
            HOOK_STACK.sync()
            place, identity = call_site(window.open, _OWN_FRAMES)
            window.before_clear(identity, id(cleared), self._gradients.optimizers.get(id(cleared)))
            if not self._course.rests:
                with self._course.lock:
                    self._note_clear(cleared, place)
        except Exception as error:
            raise_as_ours(error)

    def _note_clear(self, cleared: Any, place: Place) -> None:
        if isinstance(cleared, nn.Module):
            gradients = filter(None, map(self._gradients.of, cleared.parameters()))
            optimizers = list({owner: None for gradient in gradients for owner in gradient.owners})
        else:
            optimizers = list(filter(None, [self._gradients.meet(cleared)]))
        for info in optimizers:
            info.note_clear(place)
        self._reporter.timeline.add("clear", place, self._course.new_event(), optimizers)

    def run_scaled(self, scaler: Any, scaler_step: Callable[[], Any], optimizer: Any) -> Any:
        info = self._gradients.meet(optimizer)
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
                if not self._course.rests:
                    self._reporter.timeline.add("step", skipped.place, next_serial(), [info], scaled=True)
        return result

    def run(self, optimizer: Optimizer, real_step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return real_step(*args, **kwargs)
        if self._thread.step is not None:
            with our_code(), self._course.lock:
                self._nest(self._thread.step, self._gradients.info(optimizer))
            return real_step(*args, **kwargs)
        try:
            with self._course.lock:
                has_arguments = (len(args) > 1 or bool(kwargs)) and any(
                    value is not None for value in (*args[1:], *kwargs.values())
                )
                closure = Closure.among(real_step, args, kwargs) if has_arguments else None
                info = self._gradients.info(optimizer)
                if info.may_be_sharded and self._running.current() is None:
                    self.sharded.meet(info)
                step, shape = self._begin(info, closure is not None, has_arguments)
        except Exception as error:
            raise_as_ours(error)
        if info.has_master_weights:
            return self._run_on_master_weights(step, shape, functools.partial(real_step, *args, **kwargs))
        if closure is not None:
            args, kwargs = closure.run_through(functools.partial(self._run_closure, step))
        return self._run_checked(step, shape, functools.partial(real_step, *args, **kwargs))

    def after_backward(self) -> None:
        """An optimizer that runs its own backward may write its parameters next."""
        step = self._thread.step
        if step is not None:
            step.optimizer.runs_backward = True
            if self._thread.write is not None:
                self._guard(step.optimizer, self._thread.write, imminent=False)

    def _run_on_master_weights(self, step: Step, shape: object, real_step: Callable[[], Any]) -> Any:
        """No graph holds them, and DeepSpeed sets their gradients, so there is nothing to guard or check."""
        info = step.optimizer
        try:
            with our_code(), self._course.lock:
                self._thread.step, self._thread.ran_inner_step = step, False
                step.serial = next_serial()
                self.sharded.note_update(step, info)
                self._writes.enter_step(None, quiet=True)
                if not self._course.rests and shape is not None:
                    self._reporter.timeline.add("step", step.place, step.serial, [info])
            result = real_step()
        finally:
            self._leave_update()
        self._finish(step, shape)
        return result

    def _run_checked(self, step: Step, shape: object, real_step: Callable[[], Any]) -> Any:
        result = None
        self._thread.ran_inner_step = False
        try:
            with our_code(), self._course.lock:
                proceeds = step.has_closure or self._may_update(step)
                if proceeds:
                    self._enter_update(step, imminent=not step.has_closure)
            if proceeds:
                result = real_step()
        except _SkipStep as skipped:
            result = skipped.loss
        finally:
            self._leave_update()
        self._finish(step, shape)
        return result

    def _run_closure(self, step: Step, closure: Callable[[], Any]) -> Any:
        if self._thread.step is not step:  # the optimizer kept it, and calls it outside this step
            return closure()
        self._leave_update()
        with our_code():
            self._course.new_event()
        loss = closure()
        with our_code(), self._course.lock:
            if not self._may_update(step):
                raise _SkipStep(loss)
            self._enter_update(step, imminent=True)
        return loss

    def _begin(self, info: OptimizerInfo, has_closure: bool, has_arguments: bool) -> tuple[Step, object]:
        """Also return what tells this kind of step from others; None inside a backward, or for a further group."""
        course, window = self._course, self._window
        place, identity = call_site(window.open, _OWN_FRAMES + 1)
        is_further_group = info.has_master_weights and not info.is_first_step_after(self._gradients.backwards)
        if is_further_group and info.last_step is not None and info.last_step.place == place:
            place = info.last_step.place  # the timeline knows a step by this object
        if is_further_group or (self._running.backwards and self._running.current() is not None):
            return Step(info, place, window.iteration, identity, has_closure, has_arguments), None
        self._count(info, identity)
        if not course.rests:
            HOOK_STACK.sync()
            self._engine.numpy_writes.stop()
            if course.settled_at != window.iteration:
                course.settle()
        # Counting the trainable parameters notices an unfrozen backbone or an added group.
        parameters = info.parameters()
        shape = identity, info.number, sum(map(_requires_grad, parameters))
        has_swapped = not (course.rests or has_closure or info.hides_gradients) and info.has_swapped(parameters)
        if window.is_new(shape):
            course.reopen()
        flags = has_closure, has_arguments, self._thread.scaled, has_swapped
        return Step(info, place, window.iteration, identity, *flags), shape

    def _count(self, info: OptimizerInfo, identity: object) -> None:
        if self._window.before_step(info, identity, self._gradients.optimizers):
            self._reporter.count_iteration(self._window.iteration, self._course.plan)
            if self._course.phase is Phase.WATCHING:
                self._reporter.count_watched(self._window.iteration)

    def _may_update(self, step: Step) -> bool:
        """Check the gradient that is about to be applied."""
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
        proceeds = info.hides_gradients or self._policy.before_step(step, self._course.run_state(self._thread.scaled))
        info.mark_used()
        return proceeds

    def _enter_update(self, step: Step, imminent: bool) -> None:
        """From here on the optimizer may write its parameters, by any means; before its closure, few do."""
        self._thread.step = step
        self._running.stepping.add(threading.get_ident())
        step.serial = next_serial()
        if imminent:
            self.sharded.note_update(step, step.optimizer)
        if self._course.rests:
            return
        if self._writes.graph_waits() and self._running.current() is None:
            self._engine.sweep()
        self._thread.write = Write("step", step.place, step, certain=imminent)
        self._guard(step.optimizer, self._thread.write, imminent)

    def _guard(self, info: OptimizerInfo, write: Write, imminent: bool) -> None:
        assert write.step is not None
        graph_waits = self._writes.graph_waits()
        if graph_waits:
            self._writes.before_step(self._gradients.note_update(write.step, info, imminent), write)
        # Torch's optimizers write only their parameters and their state. An idle run does not follow that state.
        is_known = self._course.phase is Phase.IDLE and not (info.is_home_made or write.step.optimizer.is_home_made)
        self._writes.enter_step(write, quiet=is_known or not graph_waits)

    def _nest(self, outer: Step, info: OptimizerInfo) -> None:
        self._thread.ran_inner_step = True
        if info is not outer.optimizer:
            if info.may_be_sharded and self._running.current() is None and outer.optimizer.sharding is None:
                self.sharded.meet(info)
                self.sharded.note_update(outer, info)
            info.note_step(outer, self._running.training_thread())
            if self._thread.write is not None:
                self._guard(info, self._thread.write, imminent=False)

    def _leave_update(self) -> None:
        thread = self._thread
        thread.step = thread.write = None
        self._running.stepping.discard(threading.get_ident())
        self._writes.leave_step()

    def _finish(self, step: Step, shape: object) -> None:
        with our_code(), self._course.lock:
            self._end(step, shape)
        self._reporter.keep_current()

    def _end(self, step: Step, shape: object) -> None:
        course, info = self._course, step.optimizer
        if course.phase is Phase.OFF:
            return
        backward = self._running.current()
        info.note_step(step, threading.get_ident() if backward is None else backward.thread)
        if backward is None:
            self._engine.saves.note_step(step.serial)
            if self._loop.wiring.unmoved:
                self._loop.wiring.follow(info)
        if self._gradients.tracking:
            self._gradients.accept_versions(info.gradients)
            if not self._thread.ran_inner_step and info.wraps_another:
                info.keep_accumulating()
        if shape is None and info.has_master_weights:
            return
        if course.phase is Phase.WATCHING:
            self._reporter.count_step()
        self._window.after_step(info, shape)
        if shape is not None:
            course.new_event()
            self._reporter.tell_swallowed()
            self._reporter.tell_pending(self._window.iteration)
            course.settle(after_event=True)
