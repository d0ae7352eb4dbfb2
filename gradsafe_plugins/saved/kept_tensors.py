"""Treats the tensors that an `autograd.Function` keeps on `ctx` as saved.

One counts if forward computed it or computed from it, and backward reads it. A tensor that forward only puts there,
such as the factor of a gradient reversal, may be meant to be filled in later.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator

import torch
from torch import Tensor

from gradsafe_plugins._python.heap import is_exactly
from gradsafe_plugins._torch.engine import MARKED_DIRTY, function_of
from gradsafe_plugins._torch.tensors import storage_key, without_overrides
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.saved.callbacks import Callback
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import KEPT
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.tensors import Overwritten, SavedTensors
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.ctx_uses import count_reads, reads_attribute


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Also those in a list, a tuple or a dictionary."""
    groups = (
        value.values() if type(value) is dict else value if is_exactly(value, list, tuple) else (value,)
        for value in values
    )
    return [item for group in groups for item in group if issubclass(type(item), Tensor)]


class KeptTensors:
    """Makes their records when forward has returned, and unpacks them for backward."""

    def __init__(self, saves: SavedTensors, pack_hook: PackHook, running: Running) -> None:
        self._saves = saves
        self._pack_hook = pack_hook
        self._running = running

    def record(self, callback: Callback, ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
        function, outputs = function_of(ctx), tensors_among([result])
        forward = code_of(function.forward)
        kept = [(name, value) for name, value in vars(ctx).items() if tensors_among([value])]
        kept = [(name, value) for name, value in kept if reads_attribute(function, name)]
        # Autograd is about to move the version of what was marked as dirty.
        dirty = set(map(storage_key, tensors_among([getattr(ctx, MARKED_DIRTY)]))) if kept else ()
        for name, tensor in [(name, tensor) for name, value in kept for tensor in tensors_among([value])]:
            with without_overrides():
                is_used = tensor.requires_grad or count_reads(forward, name, True)
                if not (is_used or _is_used(tensor, forward, inputs, outputs)):
                    continue
                if storage_key(tensor) in dirty or tensor.is_inference():
                    continue
                # An output is about to get the node as its `grad_fn`, and must not keep that alive.
                held = tensor.detach() if any(tensor is output for output in outputs) else tensor
            self._pack_hook.for_function_until += 1
            saved = self._pack_hook.pack_in_detail(held)
            saved.by_value = True
            callback.kept = (*callback.kept, (name, id(tensor), saved))

    @contextlib.contextmanager
    def restored(self, callback: Callback, ctx: Any) -> Iterator[list[tuple[Tensor, Any, Saved]]]:
        """While backward runs, `ctx` holds copies of what was overwritten. Yield those, as `Call.copies_of_leaves`."""
        backward, attributes = self._running.current(), vars(ctx)
        with our_code():
            replaced = {} if backward is None else self._replace(callback, ctx)
            if backward is not None and not backward.retains_graph:
                callback.kept = ()  # backward may delete an attribute to free its memory
        try:
            yield [(copy, None, saved) for _, copy, saved in replaced.values()]
        finally:
            attributes.update((name, it[0]) for name, it in replaced.items() if attributes.get(name) is it[1])

    def _replace(self, callback: Callback, ctx: Any) -> dict[str, tuple[Tensor, Tensor, Saved]]:
        attributes, replaced = vars(ctx), {}
        for name, identity, saved in callback.kept:
            live = attributes.get(name)
            copy = self._copy_for(saved, ctx) if identity in map(id, tensors_among([live])) else None
            if copy is not None and type(live) is Tensor and not vars(live) and not _needs_graph(live):
                replaced[name], attributes[name] = (live, copy, saved), copy
            elif copy is not None:
                self._running.forbid_repairs(f"{callback} {KEPT}", storage_key(saved.tensor))
        return replaced

    def _copy_for(self, saved: Saved, ctx: Any) -> Tensor | None:
        if saved.was_written_by(ctx):  # as a memory bank is
            return None
        with contextlib.suppress(Overwritten):  # the finding stops the run when the engine returns
            values = self._saves.collect(lambda _: self._saves.unpack(saved), ctx)[0]
            live = saved.tensor if saved.damage is None or saved.damage.rebound is None else saved.damage.rebound
            return None if storage_key(values) == storage_key(live) else values
        return None


def _is_used(tensor: Tensor, forward: Any, inputs: tuple[Any, ...], outputs: list[Tensor]) -> bool:
    """For a tensor that needs no gradient. Putting an input on `ctx` is one read of it."""
    names = forward.co_varnames[: forward.co_argcount] if forward else ()
    has_ctx = len(names) > len(inputs) or "ctx" in names
    used = [*outputs, *(item for item in tensors_among(inputs) if item.requires_grad)]
    used += tensors_among(
        it for name, it in zip(names[has_ctx:], inputs) if count_reads(forward, name, False) > has_ctx
    )
    return storage_key(tensor) in map(storage_key, used)


def _needs_graph(tensor: Tensor) -> bool:
    """A copy has neither the `.grad` of a leaf, nor the history that a double backward follows."""
    return tensor.requires_grad and (tensor.is_leaf or torch.is_grad_enabled())
