"""The pack hook makes the record of each saved tensor. See NOTE [ How an overwritten tensor is repaired ].

It runs for every saved tensor of the whole run, so its usual path calls no Python function and keeps only the
innermost frame. It takes the detailed path, which finds the user's frames, in the first iterations (`check_iters`) and
wherever other code has asked to hear of saves (`watch`, `expect_forward`).
"""

from __future__ import annotations

import functools
import threading
from sys import _getframe
from threading import get_ident
from types import FrameType
from typing import Any, Callable, Sequence
from weakref import ref

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch.engine import sequence_number
from gradsafe_plugins._torch.hooks import ERRORS_LOSE_THEIR_TYPE, Pair, Probe
from gradsafe_plugins._torch.sequence_numbers import next_number
from gradsafe_plugins._torch.sums import noise_of
from gradsafe_plugins._torch.tensors import (
    identity_of,
    may_be_numpy,
    memory_keys,
    meta_like,
    parameter_behind,
    storage_address,
    version_of,
    without_overrides,
)
from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.saved.callbacks import Callbacks
from gradsafe_plugins.saved.recomputations import Recomputations
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH, Place, here

_NO_ATTRIBUTES: dict[str, Any] = {}  # stands in for an empty `__dict__`, whose later items might leak the node
_SWEEP_EVERY = 2**16  # saves, for a program that builds graphs and runs no backward


class PackHook:
    """This class holds the pack hook. After `expect_forward`, each save calls `on_forward` until that returns True."""

    def __init__(self, callbacks: Callbacks, recomputations: Recomputations, on_forward: Callable[[], bool]) -> None:
        self.pair: Pair = self.pack, callbacks.saves.unpack
        self.is_watching = False  # this iteration is checked closely; see `watch_closely`
        self.resizable: Any = None  # see `resizable_flags`
        self.for_function_until = 0  # saves up to this count come from the last `ctx.save_for_backward`
        self.function = 0  # the id of that `ctx`
        self.norms: dict[int, Sequence[Any]] = {}  # the arguments of `batch_norm`, by the id of the frame that calls it
        self._saves = callbacks.saves
        self._callbacks = callbacks
        self._recomputations = recomputations
        self._origins = callbacks.loop.origins
        self._on_forward = on_forward
        self._expects_forward = False
        self._watchers: dict[Callable[[Saved], None], int] = {}  # the value is the thread that it watches
        self.detailed_from = 0  # the count of saves from which the detailed path is taken
        self._first_save = threading.RLock()
        self._last: tuple[object, Place] = None, NOWHERE  # the last operation that saved, and its place
        self._interrupted = False

    def watch_closely(self, replacements: Replacements) -> None:
        """Find the user's frames for every save, and log its operation, until `replacements` are restored."""
        self._origins.waiting.clear()  # not when the hooks come off, since errors are explained after that
        replacements.replace(self, "is_watching", True)
        self.detailed_from = 0

    def expect_forward(self) -> None:
        self._expects_forward, self.detailed_from = True, 0

    def after_event(self) -> None:
        """Expect the next forward, and raise a Ctrl-C that came during a save on torch 1."""
        self.expect_forward()
        if self._interrupted:
            self._interrupted = False
            raise KeyboardInterrupt

    def watch(self, watcher: Callable[[Saved], None]) -> None:
        """Show `watcher` each record that this thread makes."""
        self._watchers[watcher], self.detailed_from = get_ident(), 0

    def unwatch(self, watcher: Callable[[Saved], None]) -> None:
        self._watchers.pop(watcher, None)

    def watch_until_restored(self, replacements: Replacements, watcher: Callable[[Saved], None]) -> None:
        replacements.after_restoring(lambda: self.unwatch(watcher))
        self.watch(watcher)

    def pack(self, tensor: Tensor, depth: int = 1) -> Any:
        """Return the record. The frame that saves lies `depth` calls up."""
        saves, kind = self._saves, type(tensor)
        try:
            try:
                frame: FrameType | None = _getframe(depth)
            except ValueError:  # no Python frame is running, as on a device's thread
                frame = None
            if saves.count >= self.detailed_from or frame is None or (kind is not Tensor and kind is not Parameter):
                return tensor.answer(self.pair) if type(tensor) is Probe else self.pack_in_detail(tensor, frame)
            saved = Saved()
            saved.version = version_of(tensor)
            saved.serial = saves.serial
            saved.code = frame.f_code
            saved.instruction = frame.f_lasti
            saves.count += 1
            keys = saves.new_keys
            if kind is Parameter:
                saved.tensor = saved.original = tensor
                saved.required_grad = tensor.requires_grad
            elif not tensor.is_leaf:
                saved.tensor, keys = tensor.detach(), saves.new_alias_keys
                saved.original = tensor.__dict__ or _NO_ATTRIBUTES
                saved.identity = identity_of(tensor)
                if saves.count <= self.for_function_until:
                    self._keep_object(saved, tensor)
            else:
                saved.tensor = saved.original = tensor
                norm = self.norms.get(id(frame))
                if norm and (tensor is norm[3] or tensor is norm[4]):
                    saved.ignored_by_backward = True
                elif norm and tensor is not norm[0] and tensor is not norm[1] and tensor is not norm[2]:
                    return saved  # the batch's own mean or variance, which the program cannot overwrite
                elif saves.count <= self.for_function_until:  # most often a temporary of the Function's forward
                    saved.tensor, keys = tensor.detach(), saves.new_alias_keys
            saves.new.append(ref(saved))
            try:
                keys.add(key := storage_address(tensor))
            except RuntimeError:  # it is sparse
                saves.index_new()
                key = 0
            if kind is Tensor and not (key and self.resizable and self.resizable[key]):
                self._copy_if_numpy(saved, tensor, frame)
            return saved
        except Exception as error:
            raise_as_ours(error)
        except KeyboardInterrupt:
            if not ERRORS_LOSE_THEIR_TYPE:
                raise
            self._interrupted = True  # raise it later: torch 1 makes it a RuntimeError, which many loops catch and skip
            return self.pack(tensor)

    def pack_in_detail(self, tensor: Tensor, frame: FrameType | None = None, keep: bool = True) -> Saved:
        """Return the record, with the user's frames if needed. Without `keep`, it holds no memory of the tensor."""
        saves, callbacks, kind = self._saves, self._callbacks, type(tensor)
        before, is_reachable, is_watching = self._last, keep, self.is_watching
        place = self._place(frame) if is_watching or self._watchers or frame is None else None
        if not keep:
            saved = self._record(meta_like(tensor), place, frame)
            saved.original = None
        elif kind is Tensor or kind is Parameter:
            saved = self._record(tensor, place, frame)
            if self.norms and (norm := self.norms.get(id(frame))):
                if tensor is norm[3] or tensor is norm[4]:
                    saved.ignored_by_backward = True
                is_reachable = tensor is norm[0] or tensor is norm[1] or tensor is norm[2]  # not the batch's statistics
            saves.new.append(ref(saved))
            try:
                saves.new_keys.add(key := storage_address(tensor))
            except RuntimeError:  # it is sparse
                saves.new_keys.update(memory_keys(tensor))
                key = 0
            if kind is Tensor and not (key and self.resizable and self.resizable[key]):
                self._copy_if_numpy(saved, tensor, frame)
        else:
            with without_overrides():
                saved = self._record(tensor, place, frame)
                saved.kind, saved.tensor = kind, tensor.detach()
                saves.index_parts(saved)
        if is_reachable and saves.checksums.is_on:
            saves.checksums.take(saved)
        if is_watching and place is not None and (self._last is not before or callbacks.backwards):
            number = sequence_number() or next_number()
            self._origins.waiting.append((number, get_ident(), place, saved.serial, ref(saved)))
        if not callbacks.backwards:
            self._origins.saving_threads.add(get_ident())
        if callbacks.running and (calls := callbacks.thread.calls):
            if saved.checksum is not None:
                calls[-1].noise = max(calls[-1].noise, noise_of(saved.checksum.sums))
            if self._recomputations.needs_saves():  # no lambda below: it would slow down every save
                self._recomputations.note_save(calls[-1], tensor, functools.partial(self._place, frame, place))
        if self._expects_forward or self._watchers or not self.is_watching:
            self._tell_watchers(saved)
        return saved

    def _copy_if_numpy(self, saved: Saved, tensor: Tensor, frame: FrameType | None) -> None:
        if not saved.ignored_by_backward and may_be_numpy(tensor):
            saved.known_place = self._place(frame, saved.known_place)
            self._saves.copy_exposed(saved)

    def _place(self, frame: FrameType | None, known: Place | None = None) -> Place:
        """Return the user's frames. That is the slowest part of a save, so the saves of one operation share them."""
        if known:
            return known
        if self._callbacks.running or self._callbacks.backwards or frame is None:
            return self._callbacks.place(SAVE_DEPTH, frame)
        operation, last = (sequence_number(), id(frame), frame.f_lasti), self._last
        if operation != last[0] or not operation[0]:
            last = self._last = operation, here(SAVE_DEPTH, frame)
        return last[1]

    def _record(self, tensor: Tensor, place: Place | None, frame: FrameType | None) -> Saved:
        saved = Saved()
        if place is None and frame is not None:
            saved.code, saved.instruction = frame.f_code, frame.f_lasti
        if tensor.is_leaf:
            saved.tensor = saved.original = tensor
            saved.required_grad = tensor.requires_grad
        else:
            saved.tensor, saved.identity = tensor.detach(), identity_of(tensor)
            saved.original = vars(tensor) or _NO_ATTRIBUTES
            self._keep_object(saved, tensor)
        saved.version, saved.serial, saved.known_place = version_of(tensor), self._saves.serial, place
        saved.is_weight = parameter_behind(tensor) is not None
        self._saves.count += 1
        return saved

    def _keep_object(self, saved: Saved, tensor: Tensor) -> None:
        """Remember the user's object, since a Function expects its inputs back, with any attributes they get later."""
        saved.own = ref(tensor)
        if self._saves.count <= self.for_function_until and id(tensor.grad_fn) != self.function:
            saved.original = tensor.__dict__

    def note_forward(self) -> None:
        """Call `on_forward` if it is waiting to hear that a graph is being built."""
        if self._expects_forward:
            with self._first_save:  # other threads wait here until every write is wrapped
                if self._expects_forward and self._on_forward():
                    self._expects_forward = False

    def _tell_watchers(self, saved: Saved) -> None:
        self.note_forward()
        for watcher, thread in list(self._watchers.items()):
            if thread == get_ident():
                watcher(saved)
        if 0 < self.detailed_from < self._saves.count:
            self._saves.sweep()
        is_wanted = self.is_watching or self._expects_forward or self._watchers or self._recomputations.needs_saves()
        self.detailed_from = 0 if is_wanted else self._saves.count + _SWEEP_EVERY
