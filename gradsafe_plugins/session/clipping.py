"""This module runs each gradient clip and each call of a GradScaler, and notes them in loop/ for the rules."""

from __future__ import annotations

import numbers
import sys
import threading
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import clipping, sequence_numbers
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Clip, OptimizerInfo, next_serial
from gradsafe_plugins.session.controller import Controller
from gradsafe_plugins.session.steps import Steps
from gradsafe_plugins.source.places import call_site, here, is_user_frame


class _Thread(threading.local):
    is_inside = False  # a clip or a scaler's step is running, and may call other wrapped functions


class Clipping:
    """This class handles clips and scalers. Its public handlers are named after the scaler's methods that they wrap."""

    def __init__(self, controller: Controller, steps: Steps) -> None:
        self._controller, self._steps, self._thread = controller, steps, _Thread()
        self._loop, self._gradients = controller.loop, controller.loop.gradients
        self._lock, self._writes = controller.lock, controller.tracker.writes
        self._timeline = controller.reporter.timeline

    def install(self, replacements: Replacements) -> None:
        clipping.wrap_clips(replacements, self._clip)
        for handler in (self.scale, self.get_scale, self.unscale_, self.step):
            clipping.wrap_scaler(replacements, handler.__name__, handler)

    def scale(self, scaler: Any, run: Callable[[], Any]) -> Any:
        before = sequence_numbers.next_number()
        scaled = run()
        self._loop.scaling.note_scaled(scaler, range(before, sequence_numbers.next_number()))
        return scaled

    def get_scale(self, scaler: Any, run: Callable[[], Any]) -> Any:
        value, caller = run(), sys._getframe(3)  # above the two frames of `wrap_scaler`
        if is_user_frame(caller):  # `GradScaler.state_dict` calls it too
            self._loop.scaling.note_read(scaler, value)
        return value

    def unscale_(self, scaler: Any, run: Callable[[], Any], optimizer: Any) -> Any:
        if self._is_an_event():
            with our_code(), self._lock:
                self._timeline.add("unscale", here(), next_serial(), self._unscale(scaler, optimizer))
        return run()

    def step(self, scaler: Any, run: Callable[[], Any], optimizer: Any) -> Any:
        if self._is_an_event() and not clipping.has_unscaled(scaler, optimizer):
            with our_code(), self._lock:
                self._unscale(scaler, optimizer)
        return self._run_inside(run)

    def _unscale(self, scaler: Any, optimizer: Any) -> list[OptimizerInfo]:
        """Record an unscale for all that own `optimizer`'s parameters, since it may be a wrapper or share them."""
        self._gradients.unwrap(optimizer)
        self._gradients.refresh()
        parameters = (item for group in getattr(optimizer, "param_groups", ()) for item in group["params"])
        owners = self._steps.optimizers_of(parameters)
        self._loop.scaling.note_unscaled(scaler, owners)
        return owners

    def _clip(self, given: Any, parameters: list[Any], limit: Any, run: Callable[[], Any]) -> Any:
        if not self._is_an_event() or not all(isinstance(item, Tensor) for item in parameters):
            return run()
        with our_code(), self._lock:
            number = float(limit) if isinstance(limit, numbers.Real) else None
            clip = Clip(*call_site(whole_stack=self._controller.plan.details, own_frames=1), next_serial(), number)
            known = self._loop.clips.note(clip, given, parameters)
            self._timeline.add("clip", clip.place, clip.serial, clip.owners)
        if not self._writes.graph_waits():
            self._writes.enter_step(None, quiet=True)
        try:
            result = self._run_inside(run)
        finally:
            self._writes.leave_step()
        with our_code(), self._lock:
            self._gradients.accept_versions(known)
        return result

    def _is_an_event(self) -> bool:
        """Return whether to record this call: gradients are tracked, and it is not inside a clip, step or backward."""
        if not self._gradients.tracking:
            return False
        return not (self._thread.is_inside or self._steps.is_updating) and self._loop.running.current() is None

    def _run_inside(self, run: Callable[[], Any]) -> Any:
        before, self._thread.is_inside = self._thread.is_inside, True
        try:
            return run()
        finally:
            self._thread.is_inside = before
