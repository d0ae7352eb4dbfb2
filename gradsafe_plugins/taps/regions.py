"""Taps on the graphs that torch.compile builds, whose writes pass no other tap."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor

from gradsafe_plugins.ledger.events import Read, Write
from gradsafe_plugins.ledger.ledger import Ledger
from gradsafe_plugins.replacements import Replacements


class RegionTaps:
    """Learns what each compiled region writes, and where."""

    def __init__(
        self,
        ledger: Ledger,
        run_announced: Callable[[Sequence[tuple[Tensor, Write]], Callable[[], Any]], Any],
        on_blind: Callable[[str], None],
        on_unrepairable: Callable[[list[Read]], None],
    ) -> None:
        self._ledger = ledger
        self._run_announced = run_announced
        self._on_blind = on_blind
        self._on_unrepairable = on_unrepairable

    def install(self, replacements: Replacements) -> None:
        pass
