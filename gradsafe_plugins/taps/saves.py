"""The pack hook: it records each saved tensor, and where in the program it was saved."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from threading import get_ident
from types import FrameType
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._torch.dates import now
from gradsafe_plugins._torch.engine import sequence_number
from gradsafe_plugins._torch.hooks import ERRORS_LOSE_THEIR_TYPE, Pair, Probe
from gradsafe_plugins._torch.tensors import stand_in
from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.origins import Operation
from gradsafe_plugins.ledger.places import NOWHERE, SAVE_DEPTH, Place, here
from gradsafe_plugins.ledger.records import Saved
from gradsafe_plugins.ledger.saved import EXPOSED
from gradsafe_plugins.taps.numpy_writes import NumpyWrites


class SaveTap:
    """Our own pair of hooks.

    `on_forward` is called at the first save after `expect_forward`, and returns whether it is satisfied.
    `on_side_door` is called whenever the program reads `.data` or makes a reader.
    """

    def __init__(
        self,
        ledger: Ledger,
        numpy_writes: NumpyWrites,
        on_forward: Callable[[], bool],
        on_side_door: Callable[[], None],
    ) -> None:
        self.pair: Pair = self.pack, ledger.saves.unpack
        self._record = ledger.saves.record
        self._backwards = ledger.running.backwards
        self._readings = ledger.readings
        self._numpy_writes = numpy_writes
        self._on_forward = on_forward
        self.note_side_door = on_side_door
        self._expects_forward = False
        self._first_save = threading.RLock()
        self._watchers: dict[Callable[[Saved], None], int] = {}  # each with its thread
        self._last: tuple[object, Place] = None, NOWHERE
        self._interrupted = False
        self._origins: deque[Operation] | None = None

    def log_operations(self, log: deque[Operation] | None) -> None:
        self._origins = log

    def expect_forward(self, expected: bool) -> None:
        self._expects_forward = expected

    def after_event(self, expects_forward: bool) -> None:
        """Also raises a Ctrl-C that came during a save."""
        self._expects_forward = expects_forward
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def watch(self, watcher: Callable[[Saved], None]) -> None:
        """Show it each record that this thread makes."""
        self._watchers[watcher] = get_ident()

    def unwatch(self, watcher: Callable[[Saved], None]) -> None:
        self._watchers.pop(watcher, None)

    def pack(self, tensor: Tensor, keep: bool = True) -> Any:
        """Return the record. Without `keep` it holds none of the tensor's memory."""
        if type(tensor) is Probe:
            return tensor.answer(self.pair)
        try:
            frame: FrameType | None = sys._getframe(1)  # going by way of this frame would make an object of it
        except ValueError:  # on a device's thread
            frame = None
        try:
            # One operation often saves several tensors, and finding its place is the dearest part of a save.
            operation = sequence_number(), id(frame), frame and frame.f_lasti
            last = before = self._last
            if self._backwards:
                last = None, self._readings.place(SAVE_DEPTH, frame)
            elif operation != last[0] or not operation[0]:
                last = self._last = operation, here(SAVE_DEPTH, frame)
            saved = self._record(tensor if keep else stand_in(tensor), last[1])
            if self._origins is not None and last is not before:
                self._origins.append((operation[0] or now(), get_ident(), last[1], saved.serial, weakref.ref(saved)))
            if self._expects_forward or self._watchers or self._backwards or not saved.is_simple:
                self._announce(tensor, saved)
            return saved
        except Exception as error:
            raise_as_ours(error)
        except KeyboardInterrupt:
            if not ERRORS_LOSE_THEIR_TYPE:
                raise
            self._interrupted = True  # many loops catch a RuntimeError to skip a batch
            return self.pack(tensor, keep)

    def place_of_reader(self) -> Place:
        """Also has the writes tapped, since a reader may come before the first save."""
        self._note_forward()
        self.note_side_door()
        return self._readings.place(SAVE_DEPTH)

    def _note_forward(self) -> None:
        """A graph is being built."""
        if self._expects_forward:
            with self._first_save:  # DataParallel's other threads wait here until every write is tapped
                if self._expects_forward and self._on_forward():
                    self._expects_forward = False

    def _announce(self, tensor: Tensor, saved: Saved) -> None:
        self._note_forward()
        for watcher, thread in list(self._watchers.items()):
            if thread == get_ident():
                watcher(saved)
        if self._readings.active:
            self._readings.note_save(tensor, saved)
        if saved.damage is not None and saved.damage.write is EXPOSED:
            self._numpy_writes.watch(saved)
