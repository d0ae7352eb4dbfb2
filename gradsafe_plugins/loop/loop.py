"""Everything that is known about the training loop, in one object for the rules to read."""

from __future__ import annotations

from typing import Callable

from torch.nn import Module

from gradsafe_plugins._torch.collectives import Collectives
from gradsafe_plugins.loop.clips import Clips, Scaling
from gradsafe_plugins.loop.events import Write
from gradsafe_plugins.loop.gradients import Gradients
from gradsafe_plugins.loop.hand_updates import HandUpdates
from gradsafe_plugins.loop.origins import Origins
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.loop.shards import Shards
from gradsafe_plugins.loop.threads import Threads
from gradsafe_plugins.loop.wiring import Wiring


class Loop:
    """`is_ignored` says which writes are left to PyTorch, and `has_numbers` whether nodes show their age."""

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
        self.threads = Threads(self.origins)
        self.shards = Shards(self.running, is_ignored)
