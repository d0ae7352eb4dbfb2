"""Notices a backward through a forward that the checker did not see."""

from __future__ import annotations

import threading

from gradsafe_plugins._torch import dates
from gradsafe_plugins._torch.engine import Node, is_accumulator
from gradsafe_plugins._torch.slots import has_slots
from gradsafe_plugins.ledger.graph import nodes_in

_EARLIER = "a forward pass ran before the checker started; only PyTorch's own check applied there"
_OTHER_THREAD = "a forward pass ran on a thread that gradsafe does not hook; only PyTorch's own check applied there"


class UnwatchedForwards:
    """Make it on the checker's thread, as the checker starts."""

    def __init__(self, has_dates: bool) -> None:
        self._has_dates = has_dates
        self._thread, self._started = threading.get_ident(), dates.now()
        self._is_first = True

    def blind_spot(self, roots: list[Node], has_saves: bool) -> str:
        """Empty if there is none. Once something has been saved, only the first backward is worth a walk."""
        is_first, self._is_first = self._is_first, False
        may_be_on_thread = bool(roots) and not has_saves and threading.active_count() > 1
        if not self._has_dates or threading.get_ident() != self._thread:
            return _OTHER_THREAD if may_be_on_thread else ""
        nodes = [node for node in nodes_in(roots) if not is_accumulator(node)] if is_first or not has_saves else []
        own = [node for node in nodes if dates.clock_of(node) == dates.own_clock()]
        if any(dates.date_of(node) < self._started and has_slots(type(node)) for node in own):
            return _EARLIER
        return _OTHER_THREAD if may_be_on_thread and len(own) < len(nodes) else ""
