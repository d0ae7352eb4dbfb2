"""What happens around each optimizer step and each clear."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable

from torch import nn
from torch.optim import Optimizer

from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.lifecycle.monitor import Monitor
from gradsafe_plugins.observe.compilers import is_compiling
from gradsafe_plugins.observe.events import OptimizerInfo, Step, Write, next_serial
from gradsafe_plugins.observe.sites import Place, call_site, here
from gradsafe_plugins.observe.tensors import storage_key
from gradsafe_plugins.rules import (
    gradient_discarded,
    missing_zero_grad,
    non_finite_gradient,
    stale_graph,
    step_before_backward,
    step_without_gradient,
)


class _SkipStep(BaseException):
    """Leaves an optimizer's step from inside its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class _Thread(threading.local):
    step: Step | None = None
    scaled = False  # inside GradScaler.step


class Steps:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._instruments = monitor.instruments
        self._gradients = monitor.instruments.gradients
        self._thread = _Thread()

    def on_created(self, optimizer: Optimizer) -> None:
        with our_code():
            if id(optimizer) not in self._gradients.optimizers:
                self._gradients.info(optimizer, here())
                if not self._instruments.running:
                    self._monitor.reopen()

    def on_clear(self, cleared: Any) -> None:
        if self._thread.step is not None or self._instruments.running:
            return
        window = self._monitor.window
        if window.marked and not window.open:
            return  # a resting loop's clears serve only to count iterations
        try:
            place, identity = call_site(window.open)
            window.before_clear(identity)
            if window.open:
                self._note_clear(cleared, place)
        except Exception as error:
            raise_as_ours(error)

    def _note_clear(self, cleared: Any, place: Place) -> None:
        if isinstance(cleared, nn.Module):
            gradients = filter(None, map(self._gradients.of, cleared.parameters()))
            optimizers = list({owner: None for gradient in gradients for owner in gradient.owners})
        else:
            optimizers = list(filter(None, [self._gradients.behind(cleared)]))
        for info in optimizers:
            info.last_clear = place
        self._monitor.reporter.timeline.add("clear", place, self._monitor.new_event(), optimizers)

    def run_scaled(self, optimizer: Any, scaler_step: Callable[[], Any]) -> Any:
        info = self._gradients.behind(optimizer)
        before = info and info.last_step
        self._thread.scaled = True
        try:
            result = scaler_step()
        finally:
            self._thread.scaled = False
        if info is not None and info.last_step is before:
            # Skipped for an overflow: no update, but the gradient was put to its proper use.
            with our_code():
                info.last_step = info.last_step or Step(info, here(), 0, self._monitor.window.iteration)
                for gradient in info.gradients:
                    for share in gradient.fresh_for(info):
                        share.applied.add(info)
                    gradient.shares, gradient.discarded = (), ()
        return result

    def run(self, optimizer: Optimizer, real_step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_compiling():
            return real_step(*args, **kwargs)
        outer = self._thread.step
        if outer is not None:
            with our_code():
                self._nest(outer, self._gradients.info(optimizer))
            return real_step(*args, **kwargs)

        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        try:
            step, shape = self._begin(self._gradients.info(optimizer), callable(closure))
        except Exception as error:
            raise_as_ours(error)
        if self._monitor.at_rest and shape is not None and not step.has_closure:
            return self._run_unchecked(step, shape, real_step, args, kwargs)
        return self._run_checked(step, shape, real_step, args, kwargs)

    def _run_unchecked(
        self, step: Step, shape: object, real_step: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The way of nearly every step of a long run, so it makes few calls."""
        try:
            self._thread.step = step
            step.begin_update()
            result = real_step(*args, **kwargs)
        finally:
            self._thread.step = None
        step.end_update()
        self._monitor.last_step_serial = step.serial
        self._monitor.window.after_step(step.optimizer, shape)
        return result

    def _run_checked(
        self, step: Step, shape: object, real_step: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        with our_code():
            step.has_arguments = any(value is not None for value in (*args[1:], *kwargs.values()))
            proceed = step.has_closure or self._judge(step)
        if step.has_closure:
            judged = self._judged(step, args[1] if len(args) > 1 else kwargs["closure"])
            args, kwargs = (
                ((args[0], judged, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": judged})
            )
        result = None
        try:
            if proceed:
                with our_code():
                    self._enter_update(step, imminent=not step.has_closure)
                result = real_step(*args, **kwargs)
        except _SkipStep as skipped:
            result = skipped.loss
        finally:
            self._leave_update()
        with our_code():
            self._end(step, shape)
        return result

    def _judged(self, step: Step, closure: Callable[..., Any]) -> Callable[..., Any]:
        def judged(*args: Any, **kwargs: Any) -> Any:
            if self._thread.step is not step:  # the optimizer kept it, and calls it outside this step
                return closure(*args, **kwargs)
            self._leave_update()
            with our_code():
                self._monitor.new_event()
            loss = closure(*args, **kwargs)
            with our_code():
                if not self._judge(step):
                    raise _SkipStep(loss)
                self._enter_update(step, imminent=True)
            return loss

        with contextlib.suppress(AttributeError):
            functools.update_wrapper(judged, closure)
        return judged

    def _begin(self, info: OptimizerInfo, has_closure: bool) -> tuple[Step, object]:
        monitor, instruments, window = self._monitor, self._instruments, self._monitor.window
        place, identity = call_site(window.open)
        step = Step(info, place, 0, window.iteration, has_closure)
        if instruments.running and instruments.current_backward() is not None:
            return step, None
        window.before_step(info)
        if instruments.phase != "idle":
            instruments.numpy_writes.stop()
            monitor.settle()
        step.iteration = window.iteration
        # Counting the trainable parameters notices an unfrozen backbone or an added group.
        shape = identity, info.number, info.count_trainable()
        was_resting = not window.open or (window.reopenings and window.iteration <= window.opened_at)
        if window.is_new(shape) and monitor.reopen() and was_resting:
            changing = [parameter for parameter in info.parameters() if has_closure or parameter.grad is not None]
            write = Write("step", place, step)
            # Only where later saves are hooked does an unhooked slot show that it predates this step.
            if instruments.hooks.thread.on_top and instruments.saves.count and not monitor.is_ignored(write):
                instruments.adoption.keep_weights(changing, write)
        return step, shape

    def _judge(self, step: Step) -> bool:
        """Check the gradient that is about to be applied. Return whether the update may go ahead."""
        monitor, gradients, info = self._monitor, self._gradients, step.optimizer
        if not gradients.tracking:
            return True
        backward = self._instruments.current_backward()
        if backward is None:
            gradients.note_changes_by_hand(gradients.refresh([info]))
        else:
            gradients.credit(backward, gradients.refresh([info]))
        if monitor.watching and backward is None:
            monitor.reporter.timeline.add("step", step.place, next_serial(), [info])
        alarms = stale_graph.check(step) if monitor.saw_stale_gradient else []
        for alarm in alarms:
            if alarm.backward is not None and not monitor.reporter.ignores(alarm.rule, alarm.culprit):
                for read in alarm.backward.reads:
                    if read.write is not None and read.write.step is not None:
                        monitor.reporter.withdraw(step_before_backward.RULE, read.write.place)
        finite = True
        if monitor.watching:
            alarms += missing_zero_grad.check(step)
            alarms += step_without_gradient.check(step)
            alarms += gradient_discarded.check(step, monitor.window.accumulation_start)
            if monitor.settings.on_violation == "anomaly" and not self._thread.scaled:
                overflow = non_finite_gradient.check(step, monitor.last_backward, monitor.non_finite_source)
                if overflow is not None and not monitor.reporter.ignores(overflow.rule, overflow.culprit):
                    alarms.append(overflow)
                    finite = False
        for shares in info.distinct_shares():
            for share in info.fresh(shares):
                share.applied.add(info)
        if monitor.watching:
            alarms += monitor.leaks.check(step)
        monitor.judge(alarms)
        self._mark_used(step)
        return finite

    def _mark_used(self, step: Step) -> None:
        step.fresh_since = step.optimizer.judged_at
        step.optimizer.judged_at = next_serial()
        for gradient in step.optimizer.gradients:
            gradient.discarded, gradient.offered = (), None

    def _enter_update(self, step: Step, imminent: bool) -> None:
        """From here on the optimizer may write its parameters, by any means; before its closure, few do."""
        monitor, instruments, info = self._monitor, self._instruments, step.optimizer
        self._thread.step = step
        step.begin_update()
        if instruments.phase == "idle":
            return
        in_backward = instruments.current_backward() is not None
        if not in_backward:
            instruments.saves.sweep()
        write = instruments.writes.thread.step_write = Write("step", step.place, step)
        if instruments.saves.any_alive() or instruments.checkpoints.regions:
            monitor.graph_outlived_step |= not in_backward
            self._protect(info, step, write, imminent)
        else:
            instruments.writes.quiet = True
            monitor.graph_outlived_step = False
        if monitor.watching:
            step.versions = [(g.parameter, g.parameter._version) for g in info.gradients[:8] if g.shares]

    def _protect(self, info: OptimizerInfo, step: Step, write: Write, imminent: bool) -> None:
        instruments = self._instruments
        needs_grad = not info.is_home_made
        for gradient in self._gradients.refresh([info]):
            if needs_grad and gradient.parameter.grad is None:
                continue
            key = storage_key(gradient.parameter)
            step.storages.add(key)
            has_gradient = gradient.shares if self._gradients.tracking else gradient.parameter.grad is not None
            if imminent and has_gradient:
                gradient.updated[info] = step.serial
            instruments.saves.before_write(key, lambda: write)
            if instruments.checkpoints.regions:
                instruments.checkpoints.before_write(key, lambda: write)

    def _nest(self, outer: Step, info: OptimizerInfo) -> None:
        outer.ran_inner_step = True
        if info is outer.optimizer:
            return
        info.last_step = outer
        write = self._instruments.writes.thread.step_write
        if write is not None and not self._instruments.writes.quiet:
            self._protect(info, outer, write, imminent=False)

    def _leave_update(self) -> None:
        self._thread.step = self._instruments.writes.thread.step_write = None
        self._instruments.writes.quiet = False

    def _end(self, step: Step, shape: object) -> None:
        monitor, info = self._monitor, step.optimizer
        if self._instruments.phase == "off":
            return
        step.end_update()
        if step.versions:
            info.hides_writes = all(parameter._version == version for parameter, version in step.versions)
            step.versions = []
        if self._gradients.tracking:
            self._gradients.accept_versions(info.gradients)
            if not step.ran_inner_step and step.fresh_since is not None and _wraps_an_optimizer(info):
                info.judged_at = step.fresh_since  # it is still accumulating
        if monitor.watching:
            monitor.reporter.report.checked.steps += 1
        monitor.window.after_step(info, shape)
        if shape is not None:
            monitor.last_step_serial = step.serial
            monitor.new_event()
            monitor.reporter.tell_pending(monitor.window.iteration)
            monitor.settle(after_event=True)


def _wraps_an_optimizer(info: OptimizerInfo) -> bool:
    return any(isinstance(value, Optimizer) for value in vars(info.optimizer()).values())
