"""The default process group, and the store through which its ranks can talk with no collective."""

from __future__ import annotations

from typing import Any, Callable

import torch.distributed as distributed

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find

_C10D = "torch.distributed.distributed_c10d"

_inherited: list[Any] = []


def default_group() -> Any:
    """None outside one. A forked child is not a rank of its parent's group, and must keep off its sockets."""
    group = distributed.group.WORLD if distributed.is_available() and distributed.is_initialized() else None
    return None if any(group is inherited for inherited in _inherited) else group


def disown_default_group() -> None:
    """In a child that has just been forked."""
    _inherited.append(default_group())


def add_across_ranks(name: str, amount: int) -> int | None:
    """Add to a counter that the ranks share, and return it. None if it cannot be reached."""
    get_store = find(_C10D, "_get_default_store")
    try:
        return int(get_store().add(f"gradsafe/{name}", amount)) if get_store else None
    except (RuntimeError, ValueError):
        return None


def wrap_default_group(replacements: Replacements, on_group: Callable[[], None]) -> None:
    """Call `on_group` just after the default group is made, and just before it is destroyed."""
    update = find(_C10D, "_update_default_pg") if distributed.is_available() else None
    if update is None:
        return

    def tapped_update(group: Any) -> None:
        if replacements.live and group is None:
            on_group()
        update(group)
        if replacements.live and group is not None:
            on_group()

    replacements.replace(distributed.distributed_c10d, "_update_default_pg", tapped_update)
