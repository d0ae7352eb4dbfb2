"""Undoes what having saved-tensor hooks on would change for a correct program."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch import slots
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.engine import FUNCTION_NODE, Node, function_of
from gradsafe_plugins._torch.tensors import base_of, identity_of, stand_in, storage_key
from gradsafe_plugins.errors import our_code
from gradsafe_plugins.ledger.graph import fields_in
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.ledger.records import Saved
from gradsafe_plugins.ledger.saved import SavedTensors
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.layers import Layers

_COPY_OF_LEAF = "an autograd.Function would be handed a copy of a weight, and may accumulate into its `.grad`"


def records_in(field: slots.Field, saves: SavedTensors) -> list[Saved]:
    with saves.collecting(probing=True) as records, contextlib.suppress(RuntimeError):
        field.unpack()
    return records


def own_outputs(tensor: Tensor, saves: SavedTensors) -> list[Saved]:
    """The records that the node which made `tensor` keeps."""
    fields = () if tensor.grad_fn is None else slots.fields_of(tensor.grad_fn)
    return [saved for field in fields if field.may_hold_outputs for saved in records_in(field, saves)]


class SlotTaps:
    """Under hooks, a slot hands out new objects, takes no hooks of its own, and forgets later changes to its tensor."""

    def __init__(self, ledger: Ledger, layers: Layers) -> None:
        self._ledger = ledger
        self._saves = ledger.saves
        self._layers = layers

    def install(self, replacements: Replacements) -> None:
        """What a graph needs for as long as it may have records."""
        slots.tap_saved_tensors(replacements, self._hand_back_originals)
        original = slots.SLOT.register_hooks

        def register_hooks(slot: Any, pack_hook: Any, unpack_hook: Any) -> None:
            if not replacements.live or not callable(pack_hook) or not callable(unpack_hook):
                original(slot, pack_hook, unpack_hook)
            else:
                self._register_hooks(original, slot, pack_hook, unpack_hook)

        replacements.replace(slots.SLOT, "register_hooks", register_hooks)

    def install_while_recording(self, replacements: Replacements) -> None:
        slots.tap_getters(replacements, self._hand_back_originals)
        original = Tensor.detach_

        @functools.wraps(original)
        def detach_(tensor: Tensor) -> Tensor:
            if not is_traced() and replacements.live:
                with our_code():
                    self._before_detach(tensor)
            return original(tensor)

        replacements.replace(Tensor, "detach_", detach_)

    def follow_changed_flags(self, roots: list[Node]) -> None:
        """A double backward goes by a saved weight's `requires_grad` as it is now; under hooks, as it was.

        Such slots go back to PyTorch. No hooks may be on during this call.
        """
        for field in fields_in(roots):
            for slot in field.slots:
                saved = self._record_in(slot)
                weight = saved and saved.original
                if not (saved and saved.is_simple and not saved.has_moved and isinstance(weight, Tensor)):
                    continue
                if (identity_of(weight), saved.key, not weight.requires_grad) in self._saves.parameters:
                    slots.unhook(slot, weight)

    def _record_in(self, slot: Any) -> Saved | None:
        with self._saves.collecting(probing=True) as records, contextlib.suppress(RuntimeError):
            slots.unpack_alone(slot)
        return records[0] if records else None

    def _register_hooks(self, register: Callable[..., None], slot: Any, *theirs: Any) -> None:
        saved = None if self._saves.probing else self._record_in(slot)
        if self._saves.probing or (saved is not None and saved.redirect is not None):
            register(slot, *theirs)  # our own, or a second pair, which torch refuses
            return
        layer = self._layers.over((theirs[0], theirs[1]))
        try:
            if saved is None:
                register(slot, *layer.ours)
                return
            with torch.no_grad():
                entry = layer.pack(saved.original if isinstance(saved.original, Tensor) else saved.tensor.detach())
            saved.redirect_to(functools.partial(layer.unpack, entry), stand_in(saved.tensor))
        finally:
            layer.close()

    def _before_detach(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.grad_fn is not None and base_of(tensor) is None:
            records = self._saves.records_in(storage_key(tensor))
            records = [saved for saved in records if saved.identity == identity_of(tensor) and not saved.by_value]
            outputs = own_outputs(tensor, self._saves) if records else []
            for saved in records:
                if saved not in outputs:
                    saved.mark_detached()

    def _hand_back_originals(self, getter: Callable[[Node], Any], node: Node) -> Any:
        """Custom Functions and memory counters expect their own tensors, with their attributes."""
        if self._saves.probing:
            return getter(node)
        with self._saves.collecting() as records:
            found = getter(node)
        tensors = found if isinstance(found, tuple) else (found,)
        self._ledger.readings.note_unpacked(tensors)
        # Torch 2 skips the hooks for Python numbers, and other hooks hand out what they would without us.
        if len(records) != sum(item is not None for item in tensors) or any(saved.by_value for saved in records):
            return found
        paired = iter(records)
        restored = tuple([item if item is None else self._restored(item, next(paired), node) for item in tensors])
        return restored if isinstance(found, tuple) else restored[0]

    def _restored(self, tensor: Tensor, saved: Saved, node: Node) -> Tensor:
        original = attributes = saved.original
        if original is None:
            return tensor
        if isinstance(original, Tensor):
            if saved.damage is None or self._ledger.running.current() is None:
                return original
            if original.requires_grad and self._ledger.readings.shows_as_saved(saved):
                return original
            if original.requires_grad and _is_users(node):
                self._ledger.running.doubt(_COPY_OF_LEAF, saved.key)
            attributes = vars(original)
        elif saved.kind is not Tensor and type(tensor) is Tensor:
            with torch.enable_grad():
                tensor = tensor.as_subclass(saved.kind)
        vars(tensor).update({**attributes, **vars(tensor)})
        return tensor


def _is_users(node: Node) -> bool:
    return isinstance(node, FUNCTION_NODE) and not function_of(node).__module__.startswith("torch.")
