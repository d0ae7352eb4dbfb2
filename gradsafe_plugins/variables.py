"""Walks from the variables of running frames to the objects that they lead to, with an expression for each."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Tuple

Named = Tuple[str, Any]

_DEPTH = 2  # reaches `self.model.generator`


def reachable(
    variables: Iterable[Named], members: Callable[[str, Any], Iterable[Named]], depth: int = _DEPTH
) -> Iterator[Named]:
    """Shortest expressions first. `members` gives those one step beyond an expression and its value."""
    level = [(name, value) for name, value in variables if isinstance(name, str) and not name.startswith("__")]
    yield from level
    for _ in range(depth):
        parents, level = level, []
        for member in (member for name, value in parents for member in members(name, value)):
            level.append(member)
            yield member
