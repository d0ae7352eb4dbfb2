"""This module knows which backward each thread works for, so that saved/ can add its reads to the right one.

It also tells session/ of threads that train before gradsafe's hooks reach them, or after the checker has stopped.
"""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

from gradsafe_plugins._torch.engine import Node, current_node, on_engine_thread
from gradsafe_plugins.loop.events import Backward, Read
from gradsafe_plugins.loop.graph import MAX_NODES
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.source.places import Place, here, is_user_frame


class _Thread(threading.local):
    backward: Backward | None = None
    trains: bool | None = None  # True once this thread has run a backward or `zero_grad`; False if another thread does


class Running:
    """This class holds the backwards that are in progress."""

    def __init__(self) -> None:
        self.backwards: list[Backward] = []
        self.stepping: set[int] = set()  # the threads on which an optimizer is updating
        self.thread = _Thread()
        # Torch 1 cannot say which node is running, so each thread's reads wait here until their node has run.
        self._unattributed: dict[int, list[Read]] = {}

    def enter(self, backward: Backward) -> None:
        self.backwards.append(backward)
        self.thread.backward, self.thread.trains = backward, True

    def leave(self, backward: Backward) -> bool:
        """End a backward, and return whether it was still running."""
        self.thread.backward = None
        if backward not in self.backwards:
            return False
        self.backwards.remove(backward)
        self._unattributed.clear()
        return True

    def candidates(self) -> list[Backward]:
        """Return the backwards that this thread may be working for. An autograd engine thread may work for any."""
        own = self.thread.backward
        if own is not None and own in self.backwards:
            return [own]
        return self.backwards[:] if self.backwards and on_engine_thread() else []

    def current(self) -> Backward | None:
        own = self.thread.backward
        if own in self.backwards:
            return own
        candidates = self.backwards and self.candidates()
        return candidates[-1] if candidates else None

    def training_thread(self) -> int:
        """Return this thread, or the one for whose backward it works."""
        backward = self.current()
        return threading.get_ident() if backward is None else backward.thread

    def report(self, read: Read) -> None:
        """Add a read to the backward that this thread is working for."""
        for backward in self.candidates():
            backward.reads.append(read)
            if len(backward.reads) > MAX_NODES:
                return  # holding so long a chain of nodes could overflow the stack
        if current_node is not None:
            read.attribute_to(current_node())
        else:
            self._unattributed.setdefault(threading.get_ident(), []).append(read)

    def attribute_reads(self, node: Node) -> None:
        """Attribute this thread's latest reads to the node that has just run."""
        for read in self._unattributed.pop(threading.get_ident(), ()):
            read.attribute_to(node)

    def forbid_repairs(self, reason: str, key: int | None = None) -> None:
        """Record why no repair in this backward can be shown to be exact. `key` limits that to one storage."""
        for backward in self.candidates():
            backward.reasons_to_stop.setdefault(key, reason)

    def here(self, depth: int = MAX_STACK, frame: FrameType | None = None) -> Place:
        """Return the current place. On an autograd engine thread, append the frames of the `backward` call."""
        place = here(depth, frame)
        if self.backwards and self.thread.backward is None:
            backward = self.current()
            if backward is not None and backward.place is not None:
                return (place[0] + backward.place[0])[:depth], place[1] or backward.place[1]
        return place


class Threads:
    """This class notices training on other threads. It must be made on the thread that starts the checker."""

    def __init__(self, saving_threads: set[int]) -> None:
        self._saving_threads = saving_threads
        self._older = set(threading.enumerate()) - {threading.current_thread()}
        self._trainers: set[int] = set()

    def began_unseen(self, backward: Backward, is_watching: bool) -> bool:
        """Return whether this is the first backward of a thread older than the checker, whose forward had no hooks.

        `Proof` would notice that too, but it searches only the graph of each call site's first backward.
        """
        if backward.thread in self._trainers:
            return False
        is_first = not self._trainers
        self._trainers.add(backward.thread)
        is_unhooked = threading.current_thread() in self._older and backward.thread not in self._saving_threads
        return is_unhooked and not (is_first and is_watching)

    def is_any_still_training(self) -> bool:
        """Return whether another thread that has run a backward is still in the program's code, unlike an idle one."""
        frames = sys._current_frames()
        others = (frames[thread] for thread in self._trainers & frames.keys() - {threading.get_ident()})
        return any(is_user_frame(frame) for top in others for frame, _ in traceback.walk_stack(top))
