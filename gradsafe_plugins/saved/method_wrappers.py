"""The wrappers that stand in for torch's writing methods. One set serves checker after checker.

To make them anew would be most of what a short checker costs, and pytest starts one for each test.
"""

from __future__ import annotations

import functools
import operator
import sys
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

from gradsafe_plugins._torch import entry_points
from gradsafe_plugins._torch.compilers import in_dynamo
from gradsafe_plugins._torch.entry_points import EntryPoint
from gradsafe_plugins.loop.gradients import CLEARING_OPERATIONS
from gradsafe_plugins.source.callees import Use, bytecode_of


class _Method:
    """A tensor gets the wrapper. The class gives torch's own method, except to code that is about to call it.

    A `__torch_function__` compares the function that it is given with `Tensor.add_`, whenever that was looked up.
    """

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.__wrapped__, self._wrapper, self._bind = original, wrapper, wrapper.__get__

    def __get__(self, tensor: Any, kind: object = None) -> Any:
        if tensor is not None:
            return self._bind(tensor)
        caller = sys._getframe().f_back
        is_called = caller is not None and bytecode_of(caller.f_code).use_at(caller.f_lasti) is not Use.OTHER
        return self._wrapper if is_called else self.__wrapped__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Dynamo asks this to learn whether a subclass overrides the method."""
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class Listener(NamedTuple):
    """The parts of a running checker that a wrapper asks."""

    thread: Any
    saves: Any
    gradients: Any
    writes: Any
    prepare: Callable[..., Callable[[], object] | None]  # announces a write, and returns what must be called after it


_AT_REST = SimpleNamespace(quiet_at=0, count=0, tracking=False)
NOBODY = Listener(_AT_REST, _AT_REST, _AT_REST, _AT_REST, lambda *write: None)


class Wrappers:
    """They pass every call through until `serve` names a listener."""

    def __init__(self, originals: list[Any]) -> None:
        self.originals = originals
        # Variables that all the wrappers share, since a write cannot afford to look up attributes.
        thread, saves, gradients, writes, prepare = NOBODY

        def serve(listener: Listener) -> None:
            nonlocal thread, saves, gradients, writes, prepare
            thread, saves, gradients, writes, prepare = listener

        def wrap(original: Callable[..., Any], entry: EntryPoint) -> Any:
            may_clear = entry.operation in CLEARING_OPERATIONS
            writes_first, is_operator, is_norm = entry.writes_first, entry.is_operator, entry.operation == "batch_norm"
            is_pointer = entry.operation == entry_points.POINTER

            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if in_dynamo():
                    return original(*args, **kwargs)
                if thread.quiet_at == saves.count and not (may_clear and gradients.tracking):
                    finish = None
                elif writes_first:
                    finish = None if writes.passes(entry, args, kwargs) else prepare(entry, args, kwargs)
                elif is_pointer:
                    finish = writes.before_pointer(args[0])
                elif is_norm:
                    finish = writes.passes_norm(args, id(sys._getframe())) or prepare(entry, args, kwargs)
                else:
                    finish = None if is_operator and entry_points.only_reads(args[0]) else prepare(entry, args, kwargs)
                try:
                    return original(*args, **kwargs)  # one line for all cases: jit.trace compares source lines
                finally:
                    if finish is not None:
                        finish()

            return functools.update_wrapper(wrapper, original)

        self.serve, self.wrap = serve, wrap
        self.methods = []
        for (owner, name, entry), original in zip(entry_points.methods(), originals):
            wrapper = wrap(original, entry)
            wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"  # for pickle
            self.methods.append((owner, name, wrapper if entry.is_operator else _Method(original, wrapper)))


_latest: list[Wrappers] = []  # one, or none


def wrappers() -> Wrappers:
    """A new set if someone has changed a method. Theirs may call one of the old set, which must stay at rest."""
    originals = [getattr(owner, name) for owner, name, _ in entry_points.methods()]
    if not _latest or not all(map(operator.is_, originals, _latest[0].originals)):
        _latest[:] = [Wrappers(originals)]
    return _latest[0]
