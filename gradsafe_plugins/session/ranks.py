"""This process's place in its process group, and whether the other ranks run gradsafe too."""

from __future__ import annotations

import os
import weakref
from typing import Any, Callable

import torch.distributed as distributed

from gradsafe_plugins._torch.process_groups import add_across_ranks, default_group
from gradsafe_plugins.report.model import Report


class Ranks:
    """Each rank signs a roll in the group's store. All is remembered, since the group may go before the last report."""

    def __init__(self) -> None:
        self.missing = 0  # ranks that have not signed
        self._rank: int | None = None
        self.size: int | None = None
        self._signed: Callable[[], Any] = lambda: None  # the group
        self._is_reachable = True
        self._events = 0

    @property
    def rank(self) -> int | None:
        """None for a process that trains alone."""
        if self._rank is None:
            rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
            if default_group() is not None:
                rank, size = str(distributed.get_rank()), str(distributed.get_world_size())
            if rank.isdecimal() and size.isdecimal() and int(size) > 1:
                self._rank, self.size = int(rank), int(size)
        return self._rank

    def enter_in(self, report: Report) -> None:
        """Not for each step: a process that trains alone looks for its rank anew each time."""
        report.rank, report.world_size = self.rank, self.size

    def call_roll(self) -> None:
        """Sign, and count the others. Asks the store nothing once all have signed."""
        group = default_group()
        has_signed = self._signed() is group
        if group is None or self.rank is None or (has_signed and not (self.missing and self._is_reachable)):
            return
        rank, size = distributed.get_rank(), distributed.get_world_size()
        # A store can outlive a rank, as at an elastic restart, and the rank must still count once.
        is_first = not has_signed and add_across_ranks(f"roll/{size}/{rank}", 1) == 1
        signed = add_across_ranks(f"roll/{size}", int(is_first))
        self._signed, self._is_reachable = weakref.ref(group), signed is not None
        self.missing = max(0, size - (signed or 1))

    def call_roll_now_and_then(self) -> None:
        """Ever more rarely, for a rank that may never come."""
        self._events += 1
        if not self._events & (self._events - 1):
            self.call_roll()

    def is_first_to(self, subject: str) -> bool:
        return self.rank is None or default_group() is None or (add_across_ranks(subject, 1) or 1) == 1
