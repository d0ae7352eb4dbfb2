"""The wrappers that stand in for torch's writing methods. One set serves checker after checker.

To make them anew would be most of what a short checker costs, and pytest starts one for each test.
"""

from __future__ import annotations

import functools
import operator
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple, Optional, Tuple

from torch.overrides import has_torch_function

from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import in_dynamo
from gradsafe_plugins._torch.entry_points import EntryPoint
from gradsafe_plugins.ledger.gradients import CLEARING_OPERATIONS

Method = Optional[Tuple[type, str]]  # its class and name; None for a function


class Listener(NamedTuple):
    """The parts of a running checker that a wrapper asks."""

    thread: Any
    saves: Any
    gradients: Any
    is_unheld: Callable[..., bool]
    prepare: Callable[..., Callable[[], None] | None]  # announces a write, and returns what must be called after it


_AT_REST = SimpleNamespace(quiet_at=0, count=0, tracking=False)
NOBODY = Listener(_AT_REST, _AT_REST, _AT_REST, lambda *call: True, lambda *write: None)


class Wrappers:
    """They pass every call through until `serve` names a listener."""

    def __init__(self, originals: list[Any]) -> None:
        self.originals = originals
        # Variables that all the wrappers share, since a write cannot afford to look up attributes.
        thread, saves, gradients, is_unheld, prepare = NOBODY

        def serve(listener: Listener) -> None:
            nonlocal thread, saves, gradients, is_unheld, prepare
            thread, saves, gradients, is_unheld, prepare = listener

        def wrap(original: Callable[..., Any], entry: EntryPoint, method: Method = None) -> Any:
            may_clear = entry.operation in CLEARING_OPERATIONS
            own_test = None if entry.writes_first else entry.writes_nothing
            may_be_overridden = method is not None and entry.writes_first

            def tap(*args: Any, **kwargs: Any) -> Any:
                if in_dynamo():
                    return original(*args, **kwargs)
                # The commonest writes by far: a step's, and an activation function's on a tensor that nothing holds.
                is_quiet = thread.quiet_at == saves.count and not (may_clear and gradients.tracking)
                is_harmless = is_quiet or (own_test or is_unheld)(args, kwargs)
                passes = is_harmless and not (may_be_overridden and has_torch_function(args))
                finish = None if passes else prepare(original, entry, method, is_quiet, args, kwargs)
                try:
                    return original(*args, **kwargs)  # one line for all cases: jit.trace compares source lines
                finally:
                    if finish is not None:
                        finish()

            return functools.update_wrapper(tap, original)

        self.serve, self.wrap = serve, wrap
        self.methods = []
        for (owner, name, entry), original in zip(entry_points.methods(), originals):
            tap = wrap(original, entry, (owner, name))
            tap.__module__, tap.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"  # where pickle finds it
            self.methods.append((owner, name, entry, tap))


_latest: list[Wrappers] = []  # one, or none


def wrappers() -> Wrappers:
    """A new set if someone has changed a method. Theirs may call one of the old set, which must stay at rest."""
    originals = [getattr(owner, name) for owner, name, _ in entry_points.methods()]
    if not _latest or not all(map(operator.is_, originals, _latest[0].originals)):
        _latest[:] = [Wrappers(originals)]
    return _latest[0]
