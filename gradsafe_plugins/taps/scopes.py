"""Turns our saved-tensor hooks on inside the calls of chosen modules."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Collection

from torch import nn

from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.modules import scoped_call
from gradsafe_plugins.heap import instances_of
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.hook_stack import HookStack


def scope_modules(
    replacements: Replacements, hooks: HookStack, kinds: Collection[type[nn.Module]], chosen: Collection[int] | None
) -> None:
    """Hook the calls of the modules with these ids, or of all of these classes, and of later copies of them.

    The tap is on the class, which pickle skips.
    """
    # Any instance of the user's own class runs the faulty line; of torch's classes, only the instances that were seen.
    torch_kinds = {kind for kind in kinds if kind.__module__.startswith("torch.")}
    existing = instances_of(nn.Module) if torch_kinds and chosen is not None else []
    others: dict[int, object] = {}
    for module in existing:
        if type(module) in torch_kinds and id(module) not in (chosen or ()):
            others[id(module)] = weakref.ref(module, functools.partial(others.pop, id(module)))

    def tap(kind: Any) -> None:
        own = vars(kind).get("__call__")
        parent: Any = next(base for base in kind.__mro__[1:] if "__call__" in vars(base))
        plain = kind if own is None else None

        def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(module) is plain and (is_traced() or id(module) in others):
                return parent.__call__(module, *args, **kwargs)
            call = super(kind, module).__call__ if own is None else own.__get__(module)
            if is_traced() or id(module) in others or not replacements.live:
                return call(*args, **kwargs)
            return hooks.call(call, *args, **kwargs)

        replacements.replace(kind, "__call__", scoped_call(kind, others, call_module))

    for kind in kinds:
        tap(kind)
