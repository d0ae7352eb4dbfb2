"""Makes and runs each callback with all of the checks of NOTE [ Python code in a backward ]."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import Any, Callable, Iterable

from torch import Tensor

from gradsafe_plugins._torch.sums import rounding_of
from gradsafe_plugins._torch.tensors import identity_of, storage_key
from gradsafe_plugins.errors import our_code, raise_as_ours
from gradsafe_plugins.loop.events import Backward
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.saved.callbacks import Call, Callback, Callbacks, Kind
from gradsafe_plugins.saved.checksums import Comparison
from gradsafe_plugins.saved.held_state import MOVED, HeldState
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import Recomputations
from gradsafe_plugins.saved.recomputed_values import RecomputedValues
from gradsafe_plugins.saved.records import Checksum, Saved
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.source.places import Place


class Calls:
    """What the wrappers of Functions, gradient hooks and saved-tensor hooks share."""

    def __init__(
        self,
        saves: SavedTensors,
        callbacks: Callbacks,
        recomputations: Recomputations,
        pack_hook: PackHook,
        running: Running,
        values: RecomputedValues,
    ) -> None:
        self.values = values
        self.callbacks = callbacks
        self.recomputations = recomputations
        self.changed_state: tuple[int, str] | None = None  # the last one that the window saw, with its iteration
        self._saves = saves
        self._pack_hook = pack_hook
        self._running = running

    def add(self, kind: Kind, place: Place, roots: Iterable[Any] = (), recomputes: Any = None) -> Callback:
        """For a checkpoint, `recomputes` is the `ctx` or the function that holds what it needs."""
        self._pack_hook.note_forward()  # a callback may come before the first save
        callback = self.callbacks.add(kind, place, recomputes)
        if self._pack_hook.is_watching:
            callback.state = HeldState()
            if roots:
                callback.state.add(roots, with_sums=kind is Kind.HOOK)
        return callback

    def begin(
        self, callback: Callback, caller: FrameType | None, roots: Callable[[], Iterable[Any]], code: Any = None
    ) -> Call:
        """`roots` gives the objects that the callback starts with, and `code` is a Function's class."""
        try:
            call = self.callbacks.begin(callback, caller, roots, code)
            if callback.recomputes:
                self.recomputations.begin(call)
            if self.callbacks.log.latest > callback.serial or self.recomputations.has_shards():
                self._pack_hook.detailed_from = 0
            if callback.state is not None:
                self._compare_state(callback)
            return call
        except Exception as error:
            raise_as_ours(error)

    def _compare_state(self, callback: Callback) -> None:
        backward = self._running.current()
        if backward is None:
            return
        is_logged = functools.partial(self.callbacks.log.since, serial=callback.serial)
        if callback.state.has_moved(is_logged):
            self._note_change(callback, backward)
        compared = [Comparison(Checksum(old, callback.place), new) for old, new in callback.state.sums(is_logged)]
        if compared:
            backward.comparisons += compared
            backward.judges.append(functools.partial(self._judge_sums, callback, compared))

    def _judge_sums(self, callback: Callback, compared: list[Comparison], backward: Backward) -> None:
        if any(comparison.change > rounding_of(comparison.sums) for comparison in compared):
            self._note_change(callback, backward)

    def _note_change(self, callback: Callback, backward: Backward) -> None:
        self.changed_state = backward.iteration, f"{callback} {MOVED}"
        self._running.forbid_repairs(self.changed_state[1])
        if not callback.recomputes:  # a checkpoint's values are compared
            self.callbacks.on_blind(self.changed_state[1])

    def end(self, call: Call) -> None:
        try:
            try:
                if call.gradients:
                    self.values.end(call)
                if call.checks is not None and call.checks.uses is not None:
                    call.checks.uses.__exit__(None, None, None)
                if call.builds_graph or call.saves != self._saves.count:
                    call.builds_graph = True
                    self.recomputations.end(call)
            finally:
                self.callbacks.end(call)
        except Exception as error:
            raise_as_ours(error)

    def run_unpack(self, callback: Callback, unpack: Callable[[Any], Any], packed: Any, saved: Saved) -> Any:
        """Call someone else's unpack hook. `saved` answers for the tensor that they were given."""
        call = self.begin(callback, sys._getframe(), lambda: (packed, unpack))
        if saved.damage is not None and saved.damage.rebound is not None:
            call.answered = identity_of(saved.damage.rebound)
        elif saved.damage and saved.damage.copy and saved.original is not None:  # it may have got new data since
            call.answered = identity_of(saved.original) if isinstance(saved.original, Tensor) else saved.identity
        try:
            result = unpack(packed)
            if self.callbacks.log.latest > callback.serial and self.callbacks.backwards and isinstance(result, Tensor):
                with our_code():
                    if storage_key(result) != storage_key(saved.tensor):
                        self.recomputations.note_kept(call, [result])
            return result
        finally:
            self.end(call)
