"""What must stay on after the window so that the known faults go on being repaired."""

from __future__ import annotations

import weakref

from torch import nn

from gradsafe_plugins.observe.events import Read
from gradsafe_plugins.observe.gradients import GRADIENT_OPERATIONS
from gradsafe_plugins.observe.sites import module_of


class LastingPatch:
    """Hooks inside the victims' modules, and taps on the operations that overwrote them."""

    def __init__(self) -> None:
        self.operations: set[str] = set()
        self.guards_steps = False
        self.uses_checkpoints = False
        self.kinds: set[type[nn.Module]] = set()  # outlives the modules, which may be made anew for each call
        self.victims_vary = False  # as with task heads used in turn: the window may not have seen them all
        self._first_seen: dict[object, int] = {}
        self._unscoped = False
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._placed: dict[object, bool] = {}  # by culprit: whether a victim's place is known

    @property
    def needed(self) -> bool:
        return bool(self._placed)

    @property
    def modules(self) -> list[nn.Module] | None:
        """None: every instance of `kinds`."""
        return None if self.victims_vary else list(self._modules.values())

    @property
    def everywhere(self) -> bool:
        """Whether hooks scoped to modules would miss a victim, or let a later one through in silence."""
        return self._unscoped or self.uses_checkpoints or not all(self._placed.values())

    def cover(self, read: Read, culprit: object, iteration: int) -> bool:
        """Return whether the patch grew."""
        assert read.write is not None
        before = self._extent()
        self.operations.update(read.operations)
        if read.write.step is not None and not self.guards_steps:
            self.guards_steps = True
            self.operations |= GRADIENT_OPERATIONS  # stale-graph must know what was cleared
        frames, module = read.place[0], module_of(read.place)
        self._placed[culprit] = self._placed.get(culprit, False) or bool(frames)
        if not read.stock_raises or (frames and module is None):
            self._unscoped = True
        elif module is not None:
            first_seen = self._first_seen.setdefault(culprit, iteration)
            self.victims_vary |= iteration > first_seen and id(module) not in self._modules
            self._modules[id(module)] = module
            self.kinds.add(type(module))
        return self._extent() != before

    def _extent(self) -> tuple[int, ...]:
        return len(self.operations), len(self.kinds), self.victims_vary, self.needed, self.everywhere
