"""The default process group, and the store through which its ranks can talk with no collective."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as distributed

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find

_C10D = "torch.distributed.distributed_c10d"

_inherited: list[Any] = []


def default_group() -> Any:
    """Return the default group, or None. A forked child has none, since it must keep off its parent's sockets."""
    group = distributed.group.WORLD if distributed.is_available() and distributed.is_initialized() else None
    return None if any(group is inherited for inherited in _inherited) else group


def disown_default_group() -> None:
    """Make `default_group` pass over the parent's group. Call this in a child that has just been forked."""
    _inherited.append(default_group())


def add_across_ranks(name: str, amount: int) -> int | None:
    """Add to a counter in the ranks' store, with no collective. Return it, or None if it cannot be reached."""
    get_store = find(_C10D, "_get_default_store")
    try:
        return int(get_store().add(f"gradsafe/{name}", amount)) if get_store else None
    except (RuntimeError, ValueError):
        return None


def wrap_default_group(replacements: Replacements, on_group: Callable[[], None]) -> None:
    """Call `on_group` just after the default group is made, and just before it is destroyed."""

    def update(original: Callable[[Any], None], group: Any) -> None:
        if group is None:
            on_group()
        original(group)
        if group is not None:
            on_group()

    if distributed.is_available() and find(_C10D, "_update_default_pg"):
        replacements.wrap(distributed.distributed_c10d, "_update_default_pg", update)
