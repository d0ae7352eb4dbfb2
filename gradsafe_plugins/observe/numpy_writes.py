"""Finds the line that writes through a NumPy alias, by comparing the tensor with its copy after every line."""

from __future__ import annotations

import sys
import time
import weakref
from types import FrameType
from typing import Any

from gradsafe_plugins.observe.events import Write
from gradsafe_plugins.observe.saves import NUMPY, Saved, SavedTensors
from gradsafe_plugins.observe.sites import NOWHERE, here, is_user_frame, line_of

_SECONDS = 5.0  # spent comparing, in a whole run


class NumpyWrites:
    """Tracing is dear, so it is aimed only at the lines whose saved tensors have been seen to change."""

    def __init__(self, saves: SavedTensors) -> None:
        self.suspects: set[tuple[str, int] | None] = set()
        self.suspect_all = False
        self._saves = saves
        self._known: dict[tuple[str, int] | None, Write] = {}
        self._watched: list[weakref.ref[Saved]] = []
        self._frames: list[FrameType] = []
        self._position = NOWHERE
        self._seconds_left = _SECONDS
        self._tracer = self._trace

    def watch(self, saved: Saved) -> None:
        victim = line_of(saved.place)
        if victim in self._known and saved.damage is not None and not saved.damage.write.certain:
            saved.damage.write = self._known[victim]
            return
        if not (self.suspect_all or victim in self.suspects) or self._seconds_left <= 0:
            return
        if sys.gettrace() is None:  # a debugger or coverage tool keeps its place
            self._position = here()
            frame: FrameType | None = sys._getframe()
            while frame is not None:
                if is_user_frame(frame):
                    frame.f_trace = self._tracer
                    self._frames.append(frame)
                frame = frame.f_back
            sys.settrace(self._tracer)
        if sys.gettrace() is self._tracer:
            self._watched.append(weakref.ref(saved))

    def stop(self) -> None:
        self._watched = []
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
                self._watched.remove(reference)
            elif self._saves.has_changed(saved):
                saved.damage.write = Write(NUMPY, self._position, certain=False)
                self._known[line_of(saved.place)] = saved.damage.write
                self._watched.remove(reference)
        self._position = here(frame=frame.f_back if event == "return" else frame)
        self._seconds_left -= time.perf_counter() - started
        if not self._watched or self._seconds_left <= 0:
            self.stop()
            return None
        return self._tracer
