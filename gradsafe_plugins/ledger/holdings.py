"""What the waiting readers hold between them, which tells a step's or a backward's own scratch from their inputs."""

from __future__ import annotations

from gradsafe_plugins.ledger.history import History, Kind
from gradsafe_plugins.ledger.reach import Reach, joint_reach


class WaitingHoldings:
    """Searched once for each step or backward that asks."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._event = 0
        self._by_hooks = self._by_others = Reach([])

    def includes(self, key: int, event: int) -> bool:
        """Of what hooks hold only weights count, since hooks pass statistics to each other."""
        if event != self._event:
            readers = self._history.readers()
            self._by_hooks = joint_reach(root for item in readers if item.kind is Kind.HOOK for root in item.roots())
            self._by_others = joint_reach(
                root for item in readers if item.kind is not Kind.HOOK for root in item.roots()
            )
            self._event = event
        return self._by_hooks.with_history(key) or bool(self._by_others.among({key: None}))
