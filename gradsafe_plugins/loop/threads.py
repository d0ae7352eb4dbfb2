"""Notices the threads that train where the checker cannot see them: before its hooks reach them, or after its end."""

from __future__ import annotations

import sys
import threading
import traceback

from gradsafe_plugins.loop.events import Backward
from gradsafe_plugins.loop.origins import Origins
from gradsafe_plugins.source.places import is_user_frame


class Threads:
    """Made on the thread that starts the checker."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._older = set(threading.enumerate()) - {threading.current_thread()}
        self._trainers: set[int] = set()

    def began_unseen(self, backward: Backward, is_watching: bool) -> bool:
        """Whether this is the first backward of an older thread, whose forward then ran without hooks.

        The graph itself is searched only at a call site's first backward, and that opens the window.
        """
        if backward.thread in self._trainers:
            return False
        is_first = not self._trainers
        self._trainers.add(backward.thread)
        is_unhooked = threading.current_thread() in self._older and backward.thread not in self._origins.saving_threads
        return is_unhooked and not (is_first and is_watching)

    def is_any_still_training(self) -> bool:
        """Whether another one that has run a backward is still in the program's code. An idle pool's is not."""
        frames = sys._current_frames()
        others = (frames[thread] for thread in self._trainers & frames.keys() - {threading.get_ident()})
        return any(is_user_frame(frame) for top in others for frame, _ in traceback.walk_stack(top))
