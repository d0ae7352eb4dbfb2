"""What happens around each clip and each call of a GradScaler."""

from __future__ import annotations

import numbers
import sys
import threading
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import clipping, sequence_numbers
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.events import Clip, next_serial
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.session.course import Course
from gradsafe_plugins.session.steps import Steps
from gradsafe_plugins.session.timeline import Timeline
from gradsafe_plugins.source.places import call_site, here, is_user_frame


class _Thread(threading.local):
    is_inside = False  # a clip or a scaler's step, which call other wrapped functions


class Clipping:
    """The handlers of the wrappers on clips and scalers. These stay for good, or compiled code would recompile."""

    def __init__(self, loop: Loop, course: Course, steps: Steps, timeline: Timeline) -> None:
        self._gradients = loop.gradients
        self._running = loop.running
        self._clips = loop.clips
        self._scaling = loop.scaling
        self._course = course
        self._lock = course.lock
        self._steps = steps
        self._writes = course.engine.writes
        self._timeline = timeline
        self._thread = _Thread()

    def install(self, replacements: Replacements) -> None:
        clipping.wrap_clips(replacements, self._clip)
        for handler in (self.scale, self.get_scale, self.unscale_, self.step):
            clipping.wrap_scaler(replacements, handler.__name__, handler)

    def scale(self, scaler: Any, run: Callable[[], Any]) -> Any:
        before = sequence_numbers.next_number()
        scaled = run()
        self._scaling.note_scaled(scaler, range(before, sequence_numbers.next_number()))
        return scaled

    def get_scale(self, scaler: Any, run: Callable[[], Any]) -> Any:
        value, caller = run(), sys._getframe(2)
        if is_user_frame(caller):  # not for a checkpoint of the scaler's state
            self._scaling.note_read(scaler, value)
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
        """Goes by the parameters, since `optimizer` may be a wrapper, or have the same ones as another."""
        self._gradients.meet(optimizer)
        self._gradients.refresh()
        parameters = (item for group in getattr(optimizer, "param_groups", ()) for item in group["params"])
        known = filter(None, map(self._gradients.of, parameters))
        owners = list({owner: None for gradient in known for owner in gradient.owners})
        self._scaling.note_unscaled(scaler, owners)
        return owners

    def _clip(self, given: Any, parameters: list[Any], limit: Any, run: Callable[[], Any]) -> Any:
        if not self._is_an_event() or not all(isinstance(item, Tensor) for item in parameters):
            return run()
        with our_code(), self._lock:
            number = float(limit) if isinstance(limit, numbers.Real) else None
            clip = Clip(*call_site(whole_stack=self._course.plan.details, own_frames=1), next_serial(), number)
            known = self._clips.note(clip, given, parameters)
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
        """Only while gradients are followed, and not as part of another."""
        if not self._gradients.tracking:
            return False
        return not (self._thread.is_inside or self._steps.is_updating) and self._running.current() is None

    def _run_inside(self, run: Callable[[], Any]) -> Any:
        before, self._thread.is_inside = self._thread.is_inside, True
        try:
            return run()
        finally:
            self._thread.is_inside = before
