"""This module wraps the collectives of torch.distributed, and reaches the default process group.

saved/ listens for collectives that overwrite a saved tensor, and loop/replicas.py for those that average gradients by
hand. Every function of torch.distributed ends in a method of a process group, so those methods are what is wrapped.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch.distributed as dist
from torch import Tensor

from gradsafe_plugins._python.heap import family
from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import find
from gradsafe_plugins._torch.compilers import is_traced

FUNCTIONAL, FUNCTIONAL_RESULT = "torch.distributed._functional_collectives", "_maybe_wrap_tensor"
# A process group's methods are matched without their underscores. These write to their first argument.
_WRITING = ("allreduce", "allgather", "alltoall", "reduce", "gather", "scatter", "broadcast", "recv")
_OTHERS = ("send", "barrier", "monitoredbarrier")
_C10D = "torch.distributed.distributed_c10d"

_inherited: list[Any] = []  # the default groups of the processes that this one was forked from


class Collective(NamedTuple):
    """A collective is one call of a process group's method."""

    name: str
    arguments: tuple[Any, ...]  # the group comes first
    frame: FrameType | None  # the caller of the method

    def tensors(self) -> list[Tensor]:
        return list(_tensors_in(self.arguments))

    def written(self) -> list[Tensor]:
        return list(_tensors_in(self.arguments[1:2])) if self.name.replace("_", "").startswith(_WRITING) else []

    def caller(self) -> FrameType | None:
        """Return the frame that called the function of torch.distributed."""
        frame = self.frame
        while frame is not None and str(frame.f_globals.get("__name__")).endswith(
            ("_c10d", ".c10d_logger", "typing_extensions")
        ):
            frame = frame.f_back
        return frame


class Collectives:
    """This class keeps one set of wrappers for all listeners, which may come and go in any order."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[Collective], None]] = []
        self._wrappers = Replacements()

    def listen(self, replacements: Replacements, listener: Callable[[Collective], None]) -> None:
        """Call `listener` just before each collective, until `replacements` are restored."""
        replacements.after_restoring(lambda: self._serve([it for it in self._listeners if it is not listener]))
        self._serve([*self._listeners, listener])

    def _serve(self, listeners: list[Callable[[Collective], None]]) -> None:
        self._wrappers.restore()
        self._listeners, self._wrappers = listeners, Replacements()
        if not listeners or not dist.is_available():
            return
        bases = filter(None, (dist.ProcessGroup, find("torch._C._distributed_c10d", "Backend")))
        for kind in {kind for base in bases for kind in family(base)}:
            for name, value in list(vars(kind).items()):
                is_collective = name.replace("_", "").startswith((*_WRITING, *_OTHERS))
                if is_collective and callable(value) and not isinstance(value, staticmethod):
                    self._wrap(kind, name)
        # Functional collectives reach the group in C++, and then hand their result to this function.
        if hasattr(sys.modules.get(FUNCTIONAL), FUNCTIONAL_RESULT):
            self._wrap(sys.modules[FUNCTIONAL], FUNCTIONAL_RESULT)

    def _wrap(self, owner: Any, name: str) -> None:
        original, listeners, wrappers = getattr(owner, name), self._listeners, self._wrappers

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_traced() and wrappers.live:
                for listener in listeners:
                    listener(Collective(name, (self, *args, *kwargs.values()), sys._getframe().f_back))
            return original(self, *args, **kwargs)

        # This wrapper is written by hand because it must bear the method's name. Otherwise pybind takes it for the
        # override of a group that is written in Python, and calls it again.
        method.__code__ = method.__code__.replace(co_name=name)
        if skip_code := find("torch._dynamo.eval_frame", "skip_code"):
            skip_code(method.__code__)
        wrappers.replace(owner, name, method)


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def default_group() -> Any:
    """Return the default process group, or None. A forked child gets None, so as not to use its parent's sockets."""
    group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    return None if any(group is inherited for inherited in _inherited) else group


def disown_default_group() -> None:
    """Make `default_group` pass over the parent's group. Call this in a child that has just been forked."""
    _inherited.append(default_group())


def add_across_ranks(name: str, amount: int) -> int | None:
    """Add to a counter in the ranks' store, with no collective. Return it, or None if it cannot be reached."""
    get_store = find(_C10D, "_get_default_store")
    try:
        return int(get_store().add(f"gradsafe/{name}", amount)) if get_store else None
    except (RuntimeError, ValueError):
        return None


def wrap_default_group(replacements: Replacements, on_group: Callable[[], None]) -> None:
    """Call `on_group` just after the default group is made, and just before it is destroyed."""

    def update(original: Callable[[Any], None], group: Any) -> None:
        if group is None:
            on_group()
        original(group)
        if group is not None:
            on_group()

    if dist.is_available() and find(_C10D, "_update_default_pg"):
        replacements.wrap(dist.distributed_c10d, "_update_default_pg", update)
