"""Remembers the results of calls that made a new tensor this time, and at other times return their input's memory.

Dropout does so in `eval()` mode, and `contiguous` for a last batch of one. Then a write reaches the input.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import Tensor
from torch.nn import functional

from gradsafe_plugins._torch.tensors import WeakStorage, has_memory, storage_key
from gradsafe_plugins.replacements import Replacements

_CALLS = {
    functional: ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
    Tensor: ("contiguous", "reshape", "reshape_as", "flatten"),
}


class OccasionalCopies:
    """Taps those calls."""

    def __init__(self, replacements: Replacements) -> None:
        self._makers: dict[int, tuple[WeakStorage, str]] = {}  # by storage
        for owner, names in _CALLS.items():
            for name in (name for name in names if hasattr(owner, name)):
                replacements.replace(owner, name, self._tap(name, getattr(owner, name)))

    def maker_of(self, key: int) -> str:
        """Empty if no such call made this storage."""
        return self._makers[key][1] if key in self._makers else ""

    def sweep(self) -> None:
        self._makers = {key: entry for key, entry in self._makers.items() if not entry[0].is_gone()}

    def _tap(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def tap(*args: Any, **kwargs: Any) -> Any:
            # One expression: a variable that is read after the call would count as a holder.
            return self._note(name, _key_of(args[0] if args else kwargs.get("input")), original(*args, **kwargs))

        return tap

    def _note(self, name: str, given: int | None, result: Any) -> Any:
        key = _key_of(result)
        if key is not None and key != given:
            self._makers[key] = WeakStorage(result), name
        return result


def _key_of(value: object) -> int | None:
    return storage_key(value) if isinstance(value, Tensor) and has_memory(value) else None
