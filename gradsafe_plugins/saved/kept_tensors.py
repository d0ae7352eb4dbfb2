"""This module treats the tensors that an `autograd.Function` keeps on `ctx` as saved, for `callback_wrappers.py`.

Such a tensor counts if forward computed it or computed from it, and backward reads it. One that forward only
puts there, such as the factor of a gradient reversal, may be meant to be filled in later.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor

from gradsafe_plugins._torch.engine import MARKED_DIRTY, function_of
from gradsafe_plugins._torch.tensors import storage_key, without_overrides
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.saved.callbacks import Callback
from gradsafe_plugins.saved.pack_hook import PackHook
from gradsafe_plugins.saved.recomputations import KEPT
from gradsafe_plugins.saved.records import Saved, tensors_among
from gradsafe_plugins.saved.tensors import Overwritten, SavedTensors
from gradsafe_plugins.source.bytecode import code_of
from gradsafe_plugins.source.ctx_uses import count_reads, reads_attribute


def record_kept(pack_hook: PackHook, callback: Callback, ctx: Any, inputs: tuple[Any, ...], result: Any) -> None:
    """Make a record of each tensor on `ctx` that counts as saved. Call this once forward has returned."""
    function, outputs = function_of(ctx), tensors_among([result])
    forward = code_of(function.forward)
    kept = [(name, tensor) for name, value in vars(ctx).items() for tensor in tensors_among([value])]
    is_read = {name: reads_attribute(function, name) for name in dict(kept)}
    # Autograd is about to move the version of what was marked as dirty.
    dirty = set(map(storage_key, tensors_among([getattr(ctx, MARKED_DIRTY)]))) if any(is_read.values()) else ()
    for name, tensor in kept:
        with without_overrides():
            if not is_read[name] or storage_key(tensor) in dirty or tensor.is_inference():
                continue
            is_used = tensor.requires_grad or count_reads(forward, name, True)
            if not (is_used or _is_used(tensor, forward, inputs, outputs)):
                continue
            # An output is about to get the node as its `grad_fn`, and must not keep that alive.
            held = tensor.detach() if any(tensor is output for output in outputs) else tensor
        pack_hook.for_function_until += 1
        saved = pack_hook.pack_in_detail(held)
        saved.by_value = True
        callback.kept = (*callback.kept, (name, id(tensor), saved))


@contextlib.contextmanager
def with_copies(saves: SavedTensors, callback: Callback, ctx: Any) -> Iterator[list[tuple[Tensor, Any, Saved]]]:
    """Put copies of what was overwritten on `ctx` while backward runs. Yield them, as `Call.copies_of_leaves`."""
    backward, attributes = saves.loop.running.current(), vars(ctx)
    with our_code():
        replaced = {} if backward is None else _replace(saves, callback, ctx)
        if backward is not None and not backward.retains_graph:
            callback.kept = ()  # backward may delete an attribute to free its memory
    try:
        yield [(copy, None, saved) for _, copy, saved in replaced.values()]
    finally:
        attributes.update((name, it[0]) for name, it in replaced.items() if attributes.get(name) is it[1])


def _replace(saves: SavedTensors, callback: Callback, ctx: Any) -> dict[str, tuple[Tensor, Tensor, Saved]]:
    attributes, replaced = vars(ctx), {}
    for name, identity, saved in callback.kept:
        live = attributes.get(name)
        copy = _copy_for(saves, saved, ctx) if identity in map(id, tensors_among([live])) else None
        if copy is not None and type(live) is Tensor and not vars(live) and not _needs_graph(live):
            replaced[name], attributes[name] = (live, copy, saved), copy
        elif copy is not None:
            saves.loop.running.forbid_repairs(f"{callback} {KEPT}", storage_key(saved.tensor))
    return replaced


def _copy_for(saves: SavedTensors, saved: Saved, ctx: Any) -> Tensor | None:
    """Unpack a record, and return its copy if it was overwritten and can be repaired. Otherwise return None."""
    if not saved.was_written_by(ctx):  # a Function may write to its own memory bank
        with contextlib.suppress(Overwritten):  # the finding stops the run when the engine returns
            values: Tensor = saves.collect(lambda _: saves.unpack(saved), ctx)[0]
            return None if storage_key(values) == storage_key(saved.live) else values
    return None


def _is_used(tensor: Tensor, forward: Any, inputs: tuple[Any, ...], outputs: list[Tensor]) -> bool:
    """Return whether forward returned this tensor or computed from it. Merely putting it on `ctx` does not count."""
    names = forward.co_varnames[: forward.co_argcount] if forward else ()
    has_ctx = len(names) > len(inputs) or "ctx" in names
    used = [*outputs, *(item for item in tensors_among(inputs) if item.requires_grad)]
    used += tensors_among(
        it for name, it in zip(names[has_ctx:], inputs) if count_reads(forward, name, False) > has_ctx
    )
    return storage_key(tensor) in map(storage_key, used)


def _needs_graph(tensor: Tensor) -> bool:
    """Return whether backward may need what a copy lacks: a leaf's `.grad`, or history for a double backward."""
    return tensor.requires_grad and (tensor.is_leaf or torch.is_grad_enabled())
