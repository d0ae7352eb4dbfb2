"""This module undoes what having saved-tensor hooks on would change for a correct program. `tracker.py` installs it.

Under hooks, autograd unpacks new tensor objects, refuses `register_hooks`, and misses a changed `requires_grad`.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import saved_tensors
from gradsafe_plugins._torch.compilers import call_before, is_traced
from gradsafe_plugins._torch.engine import Node, current_node
from gradsafe_plugins._torch.tensors import (
    PLAIN_TYPES,
    base_of,
    dereference,
    memory_keys,
    meta_like,
    storage_key,
    version_of,
)
from gradsafe_plugins.loop.graph import fields_among, nodes_in
from gradsafe_plugins.saved.calls import Calls
from gradsafe_plugins.saved.other_hooks import compose
from gradsafe_plugins.saved.records import Saved
from gradsafe_plugins.saved.tensors import SavedTensors
from gradsafe_plugins.source.reach import storages_held

_HOLDS_TENSOR = "an autograd.Function may read another tensor through an attribute of the overwritten one"


def records_in(field: saved_tensors.Field, saves: SavedTensors) -> list[Saved]:
    return saves.collect(saved_tensors.Field.unpack, field, probing=True)[1]


def records_as_input(tensor: Tensor, saves: SavedTensors) -> list[Saved]:
    """Return the records of this very tensor, other than those of the node that made it."""
    records = [saved for saved in saves.records_in(storage_key(tensor)) if saved.is_record_of(tensor)]
    fields = saved_tensors.fields_of(tensor.grad_fn) if records and tensor.grad_fn is not None else ()
    outputs = [saved for field in fields if field.may_hold_outputs for saved in records_in(field, saves)]
    return [saved for saved in records if saved not in outputs]


class Originals:
    """This class hands Python code the tensors that it would get without our hooks."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._saves = calls.saves
        self._callbacks = calls.callbacks

    def install(self, replacements: Replacements) -> None:
        """Install the wrappers that must stay for as long as any graph may hold records."""
        saved_tensors.wrap_saved_tensors(replacements, self._hand_back_originals)
        replacements.wrap(saved_tensors.SAVED_TENSOR, "register_hooks", self._register_hooks)

    def install_while_recording(self, replacements: Replacements) -> None:
        saved_tensors.wrap_getters(replacements, self._hand_back_originals)
        call_before(replacements, Tensor, "detach_", self._before_detach)

    def follow_changed_flags(self, roots: list[Node]) -> None:
        """Hand back to PyTorch each saved weight whose `requires_grad` has changed. No hooks may be on meanwhile.

        A double backward goes by that flag as it is now, but under hooks as it was at the save.
        """
        for field in fields_among(nodes_in(roots)):
            for raw in field.raw:
                saved = self._record_in(raw)
                if saved is not None and saved.has_changed_flag() and saved.is_simple and not saved.has_moved:
                    saved_tensors.unhook(raw, saved.original)

    def _record_in(self, raw: Any) -> Saved | None:
        records = self._saves.collect(saved_tensors.unpack_alone, raw, probing=True)[1]
        return records[0] if records else None

    def _register_hooks(self, register: Callable[..., None], raw: Any, *theirs: Any) -> None:
        """Stand in for `SavedTensor.register_hooks`, which torch would refuse because our hooks packed the tensor."""
        is_pair = len(theirs) == 2 and all(map(callable, theirs))
        saved = self._record_in(raw) if is_pair else None
        if not is_pair or (saved is not None and saved.redirect is not None):
            register(raw, *theirs)  # torch refuses a second pair
            return
        hooks = compose(self._calls, (theirs[0], theirs[1]))
        pack, unpack = hooks.pack, hooks.unpack
        try:
            if saved is None:
                register(raw, pack, unpack)
                return
            version = version_of(saved.tensor)
            with torch.no_grad():
                entry = pack(saved.original if isinstance(saved.original, Tensor) else saved.tensor.detach())
            if version_of(saved.tensor) != version:
                raise RuntimeError(saved_tensors.PACK_WRITES_ERROR)
            saved.redirect, saved.tensor = functools.partial(unpack, entry), meta_like(saved.tensor)
            saved.version, saved.ignored_by_backward = version_of(saved.tensor), True
            saved.original = saved.checksum = None
            saved.set_damage(None)
        finally:
            hooks.close()

    def _before_detach(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.grad_fn is not None and base_of(tensor) is None:
            for saved in records_as_input(tensor, self._saves):
                if not saved.by_value:
                    saved.detached, saved.is_simple = True, False

    def _hand_back_originals(self, getter: Callable[[Node], Any], node: Node) -> Any:
        """Return a node's saved tensors as the objects that were saved, since Functions expect their attributes."""
        if is_traced() or self._saves.is_probing:
            return getter(node)
        found, records = self._saves.collect(getter, node)
        tensors: tuple[Any, ...] = found if isinstance(found, tuple) else (found,)
        backwards = self._callbacks.backwards
        if len(backwards) == 1 and not backwards[0].retains_graph and (current_node is None or current_node() is node):
            for saved in records:
                saved.is_used_up = True
        if suspect := self._saves.thread.suspect:
            suspect[1].append(self._saves.checksums.suspect([it for it in tensors if it is not None], suspect[0]))
        calls = self._callbacks.running and self._callbacks.thread.calls
        if calls and (calls[-1].callback.recomputes or calls[-1].checks is not None):
            self._calls.recomputations.note_unpacked(calls[-1], tensors)
        # Torch 2 skips the hooks for Python numbers, and other hooks hand out what they would without us.
        if len(records) != sum(item is not None for item in tensors) or any(saved.by_value for saved in records):
            return found
        records.reverse()
        restored = tuple([item if item is None else self._restored(item, records.pop(), node) for item in tensors])
        return restored if isinstance(found, tuple) else restored[0]

    def _restored(self, tensor: Tensor, saved: Saved, node: Node) -> Tensor:
        """Return the program's own object for an unpacked tensor, or else that tensor with the object's attributes."""
        original = saved.original
        if original is None:
            return tensor
        is_live = saved.is_simple or storage_key(tensor) == storage_key(saved.live)
        if type(original) is not dict:
            if is_live or saved.damage is None or saved.is_kept_by(node) or self._calls.loop.running.current() is None:
                return original  # type: ignore[no-any-return]
            self._hand_out_copy(tensor, original, saved)
            return tensor
        own = dereference(saved.own) if saved.own and is_live else None
        if own is not None and own.grad_fn is not node:  # autograd makes a node's outputs anew
            return own
        original = original if own is None else vars(own)
        if saved.kind is not Tensor and type(tensor) is Tensor:
            with torch.enable_grad():
                tensor = tensor.as_subclass(saved.kind)
        if original:
            vars(tensor).update({**original, **vars(tensor)})
        return tensor

    def _hand_out_copy(self, copy: Tensor, leaf: Tensor, saved: Saved) -> None:
        """Give a copy the leaf's attributes and its `.grad`. Any other change that is made to it would be lost."""
        assert saved.damage is not None
        copy.__dict__ = vars(leaf) if type(leaf) in PLAIN_TYPES else {**vars(leaf), **vars(copy)}
        others = [value for name, value in vars(copy).items() if "grad" not in name]  # leave out a `main_grad`
        held = storages_held(others)
        if held is None or held - set(memory_keys(copy)):
            self._calls.loop.running.forbid_repairs(_HOLDS_TENSOR)
        for call in self._callbacks.thread.calls[-1:] if saved.damage.copy and copy.is_leaf else ():
            if leaf.grad is not None and leaf.grad.shape == copy.shape:
                copy.grad = leaf.grad
            call.copies_of_leaves.append((copy, copy.grad, saved))
