"""Works out the patch from the repairs that were made."""

from __future__ import annotations

import weakref

from torch import nn

from gradsafe_plugins.ledger.events import Read
from gradsafe_plugins.ledger.places import module_of
from gradsafe_plugins.session.plan import Patch


class LastingPatch:
    """Grows with each new victim. `patch` is None until there is one."""

    def __init__(self) -> None:
        self.patch: Patch | None = None
        self._guards_steps = False
        self._kinds: set[type] = set()  # outlives the modules, which may be made anew for each call
        self._victims_vary = False  # as with task heads used in turn: the window may not have seen them all
        self._unscoped = False
        self._operations: set[str] = set()
        self._only_activations = True  # an alias of a longer-lived tensor may be older than the window
        self._first_seen: dict[object, int] = {}
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._placed: dict[object, bool] = {}  # by culprit: whether a victim's place is known
        self._extent: object = None

    def cover(self, reads: list[Read], iteration: int) -> None:
        for read in reads:
            self._cover(read, iteration)
        # Scoped hooks would miss a victim outside any module, and let a later one of a silent write through.
        everywhere = self._unscoped or not all(self._placed.values())
        operations = frozenset(self._operations) if self._only_activations else None
        extent = (
            operations,
            everywhere,
            self._guards_steps,
            len(self._kinds),
            -1 if self._victims_vary else len(self._modules),
        )
        if reads and extent != self._extent:
            self._extent = extent
            modules = None if self._victims_vary else frozenset(self._modules)
            self.patch = Patch(everywhere, self._guards_steps, frozenset(self._kinds), modules, operations)

    def _cover(self, read: Read, iteration: int) -> None:
        frames, module, culprit = read.place[0], module_of(read.place), read.culprit
        self._guards_steps |= read.write is not None and read.write.step is not None
        self._only_activations &= read.write is not None and read.write.to_activation
        self._operations.add(read.write.operation if read.write else "")
        self._placed[culprit] = self._placed.get(culprit, False) or bool(frames)
        if not read.stock_raises or (frames and module is None):
            self._unscoped = True
        elif module is not None and id(module) not in self._modules:
            self._victims_vary |= iteration > self._first_seen.setdefault(culprit, iteration)
            self._modules[id(module)] = module
            self._kinds.add(type(module))
        elif module is not None:
            self._first_seen.setdefault(culprit, iteration)
