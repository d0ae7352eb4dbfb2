"""This module gathers the package's parts in one object, which session/ makes and hands to saved/ and the rules."""

from __future__ import annotations

from typing import Callable

from torch.nn import Module

from gradsafe_plugins._torch.collectives import Collectives
from gradsafe_plugins.loop.clips import Clips, Scaling
from gradsafe_plugins.loop.events import Backward, Write
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.hand_updates import HandUpdates
from gradsafe_plugins.loop.origins import Origins
from gradsafe_plugins.loop.routes import Route
from gradsafe_plugins.loop.running import Running, Threads
from gradsafe_plugins.loop.shards import Shards
from gradsafe_plugins.loop.wiring import Wiring

_MAX_ROUTES = 256


class Loop:
    """A loop holds all that is known about one run's training.

    `is_ignored` says which writes are left to PyTorch, `has_numbers` whether nodes show their sequence numbers, and
    `name_of` what the program calls a module.
    """

    def __init__(
        self, is_ignored: Callable[[Write], bool], has_numbers: bool, name_of: Callable[[Module], str]
    ) -> None:
        self.is_ignored = is_ignored
        self.running = Running()
        self.collectives = Collectives()
        self.gradients = Gradients(self.running)
        self.clips = Clips(self.gradients)
        self.scaling = Scaling()
        self.origins = Origins(self.gradients, has_numbers)
        self.wiring = Wiring(self.gradients, name_of)
        self.hand_updates = HandUpdates(self.gradients)
        self.threads = Threads(self.origins.saving_threads)
        self.shards = Shards(self.running, is_ignored)
        self._routes: dict[object, Route] = {}

    def route_of(self, backward: Backward) -> Route:
        """Return a running backward's `Route`. Its graph is walked once for each call site and set of optimizers."""
        key = backward.identity, *backward.receivers
        if key not in self._routes:
            if len(self._routes) > _MAX_ROUTES:
                self._routes.clear()
            self._routes[key] = Route(backward, self.gradients, self.origins)
        return self._routes[key]
