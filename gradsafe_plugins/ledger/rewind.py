"""Puts old bytes back into storages while a reader runs, so that it sees the past by whatever way it looks."""

from __future__ import annotations

import contextlib
import threading
from typing import Iterable, Iterator

from torch import Tensor

from gradsafe_plugins._torch.devices import is_capturing, wait_for
from gradsafe_plugins._torch.tensors import (
    DATA,
    copy_untapped,
    describe,
    geometry,
    same_values,
    set_data,
    storage_key,
    unobserved,
)
from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.ledger.events import Read
from gradsafe_plugins.ledger.history import Change, View
from gradsafe_plugins.ledger.places import NOWHERE, Place
from gradsafe_plugins.ledger.running import Running
from gradsafe_plugins.ledger.saved import SavedTensors

_PATIENCE = 30.0  # seconds that a reader waits for those on other threads
_WRITE_LOST = "Python code in the graph writes to it again during backward, in a way that passes no tap"


class _RewoundStorage:
    """A storage that holds its old bytes, and the present ones that it must get back."""

    def __init__(self, change: Change, whole: Tensor, saves: SavedTensors) -> None:
        assert change.copy is not None
        old = change.copy.values
        self.change = change
        self._old, self._whole = old, whole[: len(old)]
        self._present = self._whole.clone()
        self._saves = saves
        self._verdicts = saves.before_rewind(change.storage_key)
        copy_untapped(self._whole, old)

    def differs(self, tensor: Tensor | None) -> bool:
        """Whether the past and the present differ in the elements of `tensor`, or in any."""
        if is_capturing():
            return False
        if tensor is None or tensor.dtype != self._whole.dtype or storage_key(tensor) != self.change.storage_key:
            return not same_values(self._whole, self._present)
        with unobserved():
            elements = tensor.shape, tensor.stride(), tensor.storage_offset()
            return not same_values(self._whole.as_strided(*elements), self._present.as_strided(*elements))

    def restore(self) -> bool:
        """Return False if that undoes an untapped write, as a quantization observer makes."""
        self._saves.after_rewind(self._verdicts)
        was_written = not is_capturing() and not same_values(self._whole, self._old)
        if was_written and same_values(self._old, self._present):
            return True  # the rewind changed nothing, so the write can stay
        copy_untapped(self._whole, self._present)
        return not was_written


class _RewoundTensor:
    """A tensor that stands for its old data. It gets the present back even if the reader moves it, as cuDNN does."""

    def __init__(self, change: Change, saves: SavedTensors) -> None:
        assert change.binding is not None
        self.change = change
        self._tensor, self._old = change.binding
        self._present = DATA.__get__(self._tensor)
        self._saves = saves
        self._was_rebound = not _same_data(self._old, self._present)
        self._verdicts = saves.before_rewind(change.storage_key) if self._was_rebound else []
        if self._was_rebound:
            set_data(self._tensor, self._old)

    def differs(self, tensor: Tensor | None) -> bool:
        return self._was_rebound and not is_capturing() and not same_values(self._old, self._present)

    def restore(self) -> bool:
        if not _same_data(DATA.__get__(self._tensor), self._present):
            set_data(self._tensor, self._present)
        self._saves.after_rewind(self._verdicts)
        return True


def _same_data(first: Tensor, second: Tensor) -> bool:
    return storage_key(first) == storage_key(second) and geometry(first) == geometry(second)


class Rewinder:
    """Shows one view at a time. Readers on several threads run together only if they want the same one."""

    def __init__(self, saves: SavedTensors, backwards: Running) -> None:
        self.shown: dict[int, _RewoundStorage | _RewoundTensor] = {}
        self._saves = saves
        self._backwards = backwards
        self._turn = threading.Condition()
        self._running: dict[int, View] = {}  # by thread
        self._paused: list[View] = []  # of readers that wait for a backward of their own
        self._lingers = False

    def let_linger(self, lingers: bool) -> None:
        """Keep a view in place after its reader, for the next. Only if every slot in those storages is hooked."""
        self._lingers = lingers

    def enter(self, view: View) -> View | None:
        """Return the view to hand to `leave`."""
        with self._turn:
            outer = self._running.pop(threading.get_ident(), None)
            try:
                self._take_turn(view)
            except BaseException:
                self.leave(outer)
                raise
            return outer

    def leave(self, outer: View | None) -> None:
        with self._turn:
            self._running.pop(threading.get_ident(), None)
            self._turn.notify_all()
            if outer is not None:
                self._take_turn(outer)
            elif not self._running and (self._paused or not self._lingers):
                self._show(self._paused[-1] if self._paused else {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a backward inside a reader, whose own readers may run on other threads."""
        with self._turn:
            view = self._running.pop(threading.get_ident(), None)
            if view is not None:
                self._paused.append(view)
                self._turn.notify_all()
        try:
            yield
        finally:
            if view is not None:
                with self._turn:
                    self._paused.remove(view)
                    self._take_turn(view)

    def finish(self) -> None:
        """A backward is over."""
        self._lingers = False
        if self.shown:
            with self._turn:
                if not self._running and not self._paused:
                    self._show({})

    def withdraw(self, key: int) -> bool:
        """Return this key to the present, since it is about to be written. Return whether a reader was using it."""
        with self._turn, unobserved():
            rewound = self.shown.pop(key, None)
            if rewound is not None:
                self._restore(rewound)
            return any([view.pop(key, None) for view in (*self._running.values(), *self._paused)])  # noqa: C419

    def refuse(self, keys: Iterable[int], place: Place, reason: str) -> None:
        """Stop the run if the past of one of these differs from its present, even where no use of it was seen."""
        for rewound in map(self.shown.get, keys):
            if rewound is not None and rewound.differs(None):
                self._stop(rewound.change, place, reason)
                return

    def _restore(self, rewound: _RewoundStorage | _RewoundTensor) -> None:
        if not rewound.restore():
            self._stop(rewound.change, NOWHERE, _WRITE_LOST)

    def _stop(self, change: Change, place: Place, reason: str) -> None:
        old = change.binding[1] if change.binding else change.copy.values if change.copy else None
        assert old is not None
        self._backwards.report(Read(place, 0, describe(old), change.write, change.storage_key, loss=reason))

    def _take_turn(self, view: View) -> None:
        if not self._turn.wait_for(lambda: all(other == view for other in self._running.values()), _PATIENCE):
            raise GradSafeError("gradsafe stopped the run: two threads of a backward need different old values at once")
        self._running[threading.get_ident()] = view
        self._show(view)

    def _show(self, view: View) -> None:
        shown = self.shown
        outdated = [key for key, rewound in shown.items() if view.get(key) is not rewound.change]
        wanted = {key: change for key, change in view.items() if key not in shown or key in outdated}
        if not outdated and not wanted:
            return
        # Kernels on other streams may be reading these storages.
        devices = {change.storage.device for change in (*wanted.values(), *(shown[key].change for key in outdated))}
        for device in devices:
            wait_for(device)
        with unobserved():
            for key in outdated:
                self._restore(shown[key])
                del shown[key]
            for key, change in wanted.items():
                self._rewind(key, change)
        for device in devices:
            wait_for(device)

    def _rewind(self, key: int, change: Change) -> None:
        if change.copy is None:
            self.shown[key] = _RewoundTensor(change, self._saves)
            return
        whole = change.storage.whole()
        if whole is not None and len(whole) >= len(change.copy.values):  # else freed, so that nobody can read it
            self.shown[key] = _RewoundStorage(change, whole, self._saves)
