"""This module finds the line that writes through a NumPy alias, by comparing the tensor with its copy after each line.

`tensors.py` and `writes.py` hand it the records that NumPy can reach, and session/ says which lines deserve the cost.
"""

from __future__ import annotations

import sys
import time
import weakref
from types import FrameType
from typing import Any

from gradsafe_plugins._torch.entry_points import EXPOSURE
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.source.places import NOWHERE, Line, Place, here, is_user_frame, line_of, user_frames

_SECONDS = 5.0  # the most that a whole run spends on comparing


class NumpyWrites:
    """This class runs the tracer. That is slow, so it does so only for tensors saved by a line given to `suspect`."""

    def __init__(self) -> None:
        self.suspects_all = False  # trace after every save that NumPy can reach
        self._suspects: set[Line | None] = set()
        self._known: dict[Line | None, Write] = {}  # the write that was found, by the line that saved the tensor
        self._watched: set[weakref.ref[Saved]] = set()
        self._frames: list[FrameType] = []
        self._position = NOWHERE
        self._seconds_left = _SECONDS
        self._tracer = self._trace

    def suspect(self, victim: Place) -> None:
        self._suspects.add(line_of(victim))

    def watch(self, saved: Saved) -> None:
        """Compare this record after each of the user's lines from now on, if its line is suspected and time is left."""
        victim = line_of(saved.place)
        if victim in self._known and saved.damage is not None and not saved.damage.write.certain:
            saved.damage.write = self._known[victim]
            return
        if not (self.suspects_all or victim in self._suspects) or self._seconds_left <= 0:
            return
        if sys.gettrace() is None:  # do not displace a debugger or a coverage tool
            self._position = here()
            for frame in user_frames():
                frame.f_trace = self._tracer
                self._frames.append(frame)
            sys.settrace(self._tracer)
        if sys.gettrace() is self._tracer:
            self._watched.add(weakref.ref(saved))

    def stop(self) -> None:
        self._watched = set()
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
        while self._frames:
            self._frames.pop().f_trace = None

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._watched or not is_user_frame(frame):
            return None
        started = time.perf_counter()
        for reference in list(self._watched):
            saved = reference()
            if saved is None or saved.damage is None or saved.damage.write.certain:
                self._watched.discard(reference)
            elif saved.has_changed():
                saved.damage.write = self._known[line_of(saved.place)] = Write(EXPOSURE, self._position, certain=False)
                self._watched.discard(reference)
        self._position = here(frame=frame.f_back if event == "return" else frame)
        self._seconds_left -= time.perf_counter() - started
        if not self._watched or self._seconds_left <= 0:
            self.stop()
            return None
        return self._tracer
