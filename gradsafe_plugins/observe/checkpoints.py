"""Activation checkpointing: a recomputation reads live weights that were never saved, so they count as saved."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradsafe_plugins.observe.compilers import is_traced
from gradsafe_plugins.observe.events import Backward, Write
from gradsafe_plugins.observe.hook_stack import Hooks, Layer
from gradsafe_plugins.observe.other_hooks import refuse_probe, stand_in
from gradsafe_plugins.observe.patches import Patches
from gradsafe_plugins.observe.saves import SAVE_DEPTH, Damage, Saved, SavedTensors
from gradsafe_plugins.observe.sites import Place, here, module_of
from gradsafe_plugins.observe.tensors import set_data, storage_key
from gradsafe_plugins.report.model import MAX_STACK

_LOST_ALIAS = "a checkpoint's recomputation reads it through a view, which cannot be given the old values"


class Region:
    """One checkpointed call, from its forward until it can no longer be recomputed."""

    def __init__(self, serial: int) -> None:
        self.place = here(SAVE_DEPTH)
        self.serial = serial
        self.reads: dict[int, weakref.ref[Tensor]] = {}  # by storage: what its operations asked to save
        self.overwritten: dict[int, tuple[Tensor, Saved]] = {}
        self.recomputed: dict[int, Saved] = {}
        self.size = 0


class _Thread(threading.local):
    unpacking: Region | None = None
    recomputing: tuple[Region, FrameType] | None = None  # and the frame that started it
    depth = 0  # of checkpointed calls and recomputations


class Checkpoints:
    def __init__(
        self,
        saves: SavedTensors,
        current_backward: Callable[[], Backward | None],
        parameter_in: Callable[[int], Tensor | None],
    ) -> None:
        self.regions: weakref.WeakSet[Region] = weakref.WeakSet()
        self.on_use: Callable[[], None] = lambda: None
        self.thread = _Thread()
        self._saves = saves
        self._current_backward = current_backward
        self._parameter_in = parameter_in

    def before_write(self, key: int, describe_write: Callable[[], Write], suspect: Tensor | None = None) -> None:
        """`suspect` is a tensor in that storage which a region may read without our knowing."""
        # A write inside a region is repeated by its recomputation. One inside a backward follows the last use.
        if self.thread.depth or self._current_backward() is not None:
            return
        kept: tuple[Tensor, Saved] | None = None
        for region in list(self.regions):
            if key in region.overwritten:
                continue
            tensor = self._parameter_in(key)
            if tensor is None and key in region.reads:
                tensor = region.reads[key]()
                if tensor is not None:
                    tensor._fix_weakref()  # type: ignore[attr-defined]
            if tensor is None or storage_key(tensor) != key:
                tensor = suspect
            if tensor is None:
                continue
            if kept is None:
                kept = tensor, self._saves.record(tensor, watch_numpy=False)
                kept[1].by_value = True
                self._saves.protect([kept[1]], describe_write())
                if kept[1].damage and kept[1].damage.write.operation == "data":
                    kept[1].damage.rebound = tensor
            region.overwritten[key] = kept

    def place_in_forward(self, depth: int = MAX_STACK) -> Place:
        """Here; in a recomputation, as if it had been called from where its checkpoint was."""
        if self.thread.recomputing is None:
            return here(depth)
        region, caller = self.thread.recomputing
        frames, module = here(depth, until=caller)
        return frames + region.place[0], module or region.place[1]

    def tap_reentrant(self, patches: Patches) -> None:
        function = torch.utils.checkpoint.CheckpointFunction
        original: Callable[..., Any] = function.forward

        def forward(ctx: Any, *args: Any) -> Any:
            if is_traced() or not patches.live:
                return original(ctx, *args)
            self.on_use()
            region = Region(self._saves.serial)
            with self._inside():
                outputs = original(ctx, *args)
            self.regions.add(region)
            ctx.run_function = self._replaying(region, ctx.run_function)
            return outputs

        patches.replace(function, "forward", staticmethod(forward))

    def _replaying(self, region: Region, run_function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            try:
                with self._recomputation(region, sys._getframe()):
                    return run_function(*args)
            finally:
                backward = self._current_backward()
                if backward is not None and not backward.retains_graph:
                    self.regions.discard(region)
                    region.overwritten.clear()

        return run

    def layer_for(self, theirs: Hooks) -> Layer | None:
        """Stand in for the hooks of a non-reentrant checkpoint; None if these are other hooks."""
        if self.thread.unpacking is not None:
            return self._recomputation_layer(self.thread.unpacking, theirs)
        if getattr(theirs[0], "__module__", None) == "torch.utils.checkpoint":
            return self._forward_layer(theirs)
        return None

    def _forward_layer(self, theirs: Hooks) -> Layer:
        self.on_use()
        saves, thread = self._saves, self.thread
        regions: list[Region] = []  # filled at the first save: an unwatched call should cost nothing

        def pack(tensor: Tensor) -> tuple[Any, Saved, Region, int]:
            if not regions:
                regions.append(Region(saves.serial))
                self.regions.add(regions[0])
            region = regions[0]
            region.reads[storage_key(tensor)] = weakref.ref(tensor if tensor._base is None else tensor._base)
            region.size += 1
            return theirs[0](tensor), saves.pack(stand_in(tensor)), region, region.size - 1

        def unpack(entry: tuple[Any, Saved, Region, int]) -> Any:
            packed, first, region, position = entry
            refuse_probe(saves)
            outer, thread.unpacking = thread.unpacking, region
            try:
                result = theirs[1](packed)
            finally:
                thread.unpacking = outer
            saved = region.recomputed.pop(position, first)
            saved.place, saved.serial = first.place, first.serial
            values = saves.unpack(saved)
            return result if values is saved.tensor else values

        inside = contextlib.ExitStack()
        inside.enter_context(self._inside())
        return Layer(theirs, (pack, unpack), inside.close)

    def _recomputation_layer(self, region: Region, theirs: Hooks) -> Layer:
        region.recomputed.clear()

        def pack(tensor: Tensor) -> Any:
            saved = self._saves.pack(tensor)
            saved.by_value = True
            region.recomputed[len(region.recomputed)] = saved
            return theirs[0](saved.tensor)

        caller = sys._getframe(1)
        while caller.f_back is not None and caller.f_code.co_name != "unpack":
            caller = caller.f_back
        running = contextlib.ExitStack()
        running.enter_context(self._recomputation(region, caller))
        return Layer(theirs, (pack, theirs[1]), running.close)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self.thread.depth += 1
        try:
            yield
        finally:
            self.thread.depth -= 1

    @contextlib.contextmanager
    def _recomputation(self, region: Region, caller: FrameType) -> Iterator[None]:
        """Give overwritten tensors their old values for the length of a recomputation."""
        saves, thread, thread_id = self._saves, self.thread, threading.get_ident()
        unread: dict[int, Saved] = {}  # by storage of the copy, and by id of the tensor
        live: dict[int, Saved] = {}  # by storage that now holds other values
        restore: list[tuple[Tensor, Tensor]] = []

        def watch(saved: Saved) -> None:
            if threading.get_ident() != thread_id:
                return
            saved.place = self.place_in_forward(SAVE_DEPTH)
            saved.serial = region.serial
            if restore:
                saved.original = None
            # A module's bias, and under autocast its weight, is read but not saved.
            owner = module_of(saved.place)
            used = [saved.key, *(map(id, owner._parameters.values()) if owner is not None else ())]
            for kept in {unread.pop(key) for key in used if key in unread}:
                kept.place, kept.serial = saved.place, region.serial
                saves.read(kept)
            damage = live[saved.key].damage if saved.key in live else None
            if damage is not None:
                saved.damage = Damage(damage.write, None, None, _LOST_ALIAS if damage.backup else damage.loss)

        unpacking, thread.unpacking = thread.unpacking, None
        recomputing, thread.recomputing = thread.recomputing, (region, caller)
        saves.watchers.append(watch)
        try:
            for key, (tensor, kept) in region.overwritten.items():
                if not saves.has_changed(kept) or not saves.wants_repair(kept):
                    continue
                old = saves.backup_values(kept.damage)
                live[key] = unread[id(tensor)] = kept
                if old is not None:
                    unread[storage_key(old)] = kept
                    restore.append((tensor, tensor.data))
                    set_data(tensor, old)
            with self._inside(), _verdicts_kept(live):
                yield
        finally:
            for tensor, current in restore:
                set_data(tensor, current)
            saves.watchers.remove(watch)
            thread.unpacking, thread.recomputing = unpacking, recomputing


@contextlib.contextmanager
def _verdicts_kept(live: dict[int, Saved]) -> Iterator[None]:
    """A tensor whose `.data` was assigned holds its old values just now, which must not pass for unchanged."""
    damages = [kept.damage for kept in live.values() if kept.damage and kept.damage.rebound is not None]
    rebound = [damage.rebound for damage in damages]
    for damage in damages:
        damage.rebound = torch.empty(0)
    try:
        yield
    finally:
        for damage, tensor in zip(damages, rebound):
            damage.rebound = tensor
