"""This module registers each callback, and runs it with the checks of NOTE [ Python code in a backward ].

The wrappers of Functions, gradient hooks and saved-tensor hooks call it. In iterations that are checked closely, it
also notices a write that gradsafe could not intercept, if it reached a tensor that a callback holds.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Iterable

from torch import Tensor, nn

from gradsafe_plugins._torch.sums import Sums, rounding_of, sums_of
from gradsafe_plugins._torch.tensors import storage_key, version_of, without_overrides
from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.loop.events import Backward
from gradsafe_plugins.loop.loop import Loop
from gradsafe_plugins.saved.callbacks import Call, Callback, Callbacks, Kind, Roots
from gradsafe_plugins.saved.checksums import Comparison
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import Recomputations
from gradsafe_plugins.saved.recomputed_values import RecomputedValues
from gradsafe_plugins.saved.records import Checksum
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.source.places import Place
from gradsafe_plugins.source.reach import held_closely

_MOVED = "may read a tensor that was modified by code that gradsafe cannot intercept"


class _HeldState:
    """This remembers the versions of the tensors that one callback holds, and for a hook their sums."""

    def __init__(self) -> None:
        self.versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by storage
        self.dirty: set[int] = set()  # the storages given to `ctx.mark_dirty`, whose version autograd itself raises
        self.sums: list[tuple[Callable[[], Tensor | None], Sums]] = []

    def add(self, objects: Iterable[Any], with_sums: bool = False) -> None:
        with without_overrides():
            for tensor in held_closely(objects)[0]:
                is_weight = isinstance(tensor, nn.Parameter)  # `swap_tensors` refuses one that has a weak reference
                if not is_weight and not tensor.is_inference():
                    self.versions[storage_key(tensor)] = weakref.ref(tensor), version_of(tensor)
                if sums := with_sums and sums_of(tensor):
                    self.sums.append(([tensor].pop if is_weight else weakref.ref(tensor), sums))


@dataclass(eq=False)
class Calls:
    """This class begins and ends each callback. Wrappers also reach the other parts of the package through it."""

    loop: Loop
    saves: SavedTensors
    callbacks: Callbacks
    recomputations: Recomputations
    values: RecomputedValues
    pack_hook: PackHook
    knows_checkpoints: bool  # the self-test has recognized the checkpoints of this torch
    has_met_hooks: bool = False  # the program has pushed saved-tensor hooks of its own
    changed_state: tuple[int, str] | None = None  # iteration and message of the last `_note_change`

    def add(self, kind: Kind, place: Place, roots: Iterable[Any] = (), recomputes: Any = None) -> Callback:
        """Make a callback. For a checkpoint, `recomputes` is the `ctx` or the function that holds what it needs."""
        self.pack_hook.note_forward()  # a callback may come before the first save
        callback = self.callbacks.add(kind, place, recomputes)
        if self.pack_hook.is_watching:
            callback.state = _HeldState()
            if roots:
                callback.state.add(roots, with_sums=kind is Kind.HOOK)
        return callback

    def begin(self, callback: Callback, caller: FrameType | None, roots: Roots, code: Any = None) -> Call:
        """Start a call, with the arguments of `Callbacks.begin`."""
        try:
            call = self.callbacks.begin(callback, caller, roots, code)
            if callback.recomputes:
                self.recomputations.begin(call)
            if self.callbacks.log.latest > callback.serial or self.loop.shards.latest is not None:
                self.pack_hook.detailed_from = 0
            if callback.state is not None and (backward := self.loop.running.current()):
                self._compare_state(callback, callback.state, backward)
            return call
        except Exception as error:
            raise_as_ours(error)

    def _compare_state(self, callback: Callback, state: _HeldState, backward: Backward) -> None:
        """Look for changes since the forward, in the tensors that a callback holds, that no logged write explains."""
        is_logged = functools.partial(self.callbacks.log.since, serial=callback.serial)
        with without_overrides():
            for key, (reference, version) in state.versions.items():
                tensor = reference()
                if tensor is not None and version_of(tensor) != version and not (key in state.dirty or is_logged(key)):
                    self._note_change(callback, backward)
        compared = []
        while state.sums:
            get, old = state.sums.pop()
            tensor = get()
            if new := tensor is not None and not is_logged(storage_key(tensor)) and sums_of(tensor):
                compared.append(Comparison(Checksum(old, callback.place), new))
        if compared:
            backward.comparisons += compared
            backward.final_checks.append(functools.partial(self._judge_sums, callback, compared))

    def _judge_sums(self, callback: Callback, compared: list[Comparison], backward: Backward) -> None:
        if any(comparison.change > rounding_of(comparison.sums) for comparison in compared):
            self._note_change(callback, backward)

    def _note_change(self, callback: Callback, backward: Backward) -> None:
        """Forbid repairs, since a tensor that this callback holds was changed by an unseen write."""
        self.changed_state = backward.iteration, f"{callback} {_MOVED}"
        self.loop.running.forbid_repairs(self.changed_state[1])
        if not callback.recomputes:  # for a checkpoint, `recomputed_values.py` finds out whether it mattered
            self.saves.on_blind(self.changed_state[1])

    def end(self, call: Call) -> None:
        try:
            try:
                if call.gradients:
                    self.values.end(call)
                if call.checks is not None and call.checks.uses is not None:
                    call.checks.uses.__exit__(None, None, None)
                if call.builds_graph or call.saves != self.saves.count:
                    call.builds_graph = True
                    self.recomputations.end(call)
            finally:
                self.callbacks.end(call)
        except Exception as error:
            raise_as_ours(error)
