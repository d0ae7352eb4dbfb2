"""Saved-tensor hooks under which a graph can be made to let go of a tensor's memory."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from torch import Tensor

from gradsafe_plugins._torch.hooks import NESTS, Stack, hooks_are_allowed, tap_stack
from gradsafe_plugins._torch.tensors import is_ordinary, set_data, storage_key, unobserved
from gradsafe_plugins.replacements import Replacements


class LooseSaves:
    """Has each slot of this thread hold an alias of ours. It checks nothing, and is not for use with a checker."""

    def __init__(self, replacements: Replacements) -> None:
        self._aliases: dict[int, weakref.WeakValueDictionary[int, Tensor]] = {}  # by storage, then by id
        self._stack = Stack()
        self._above = 0  # pairs of the program's own
        self._is_aside = False
        self._push_ours()
        tap_stack(replacements, push=self._on_push, pop=self._on_pop, disable=self._on_disable, enable=self._on_enable)

    def release(self, key: int) -> None:
        """Give the slots that hold this storage a copy."""
        with unobserved():
            for alias in list(self._aliases.pop(key, {}).values()):
                set_data(alias, alias.clone())

    def sweep(self) -> None:
        self._aliases = {key: aliases for key, aliases in self._aliases.items() if aliases}

    def _alias(self, tensor: Tensor) -> Tensor:
        with unobserved():
            alias = tensor.detach()
            if is_ordinary(alias):
                self._aliases.setdefault(storage_key(alias), weakref.WeakValueDictionary())[id(alias)] = alias
            return tensor if tensor.is_leaf and tensor.requires_grad else alias  # a weight may carry attributes

    def _push_ours(self) -> None:
        self._stack.push(self._alias, lambda alias: alias)

    def _on_push(self, push: Callable[..., None], pack: Callable[[Tensor], Any], unpack: Any) -> None:
        if not NESTS and not self._above:
            self._stack.pop()
        push(lambda tensor: pack(self._alias(tensor)), unpack)
        self._above += 1

    def _on_pop(self, pop: Callable[[], None]) -> None:
        pop()
        self._above -= 1
        if not NESTS and not self._above:
            self._push_ours()

    def _on_disable(self, disable: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """As `torch.func` does."""
        if hooks_are_allowed() and not self._above:
            self._stack.pop()
            self._is_aside = True
        disable(*args, **kwargs)

    def _on_enable(self, enable: Callable[[], None]) -> None:
        enable()
        if self._is_aside:
            self._is_aside = False
            self._push_ours()
