"""Finds whatever in a running program can still see a tensor's memory."""

from __future__ import annotations

import gc
import os
import sys
import weakref
from types import CellType, FrameType, FunctionType, GeneratorType
from typing import Any, Iterator

from torch import Tensor

from gradsafe_plugins._torch.engine import FUNCTION_NODE
from gradsafe_plugins._torch.holders import OWN_STORAGE_USES, OWN_USES, storage_uses_of, uses_of
from gradsafe_plugins._torch.tensors import (
    WeakStorage,
    base_of,
    identity_of,
    is_resizable,
    may_be_numpy,
    storage_key,
    storage_of,
    unobserved,
)
from gradsafe_plugins.fix.liveness import has_loaded_twice, may_read
from gradsafe_plugins.heap import hides_its_variables, is_exactly, locals_of

# A call's arguments lie in these on their way down the stack. They see nothing unless something else holds them.
_CARRIERS = (tuple, list, dict, CellType, FunctionType)
_MAX_CARRIERS = 8  # inside one another


class Memory:
    """The memory of an ordinary tensor, followed without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        with unobserved():
            self.key, self.dtype = storage_key(tensor), tensor.dtype
            self._storage = WeakStorage(tensor)
            self._tensors = [weakref.ref(item) for item in (tensor, base_of(tensor)) if item is not None]
            self._may_be_numpy = not is_resizable(storage_of(tensor)) and may_be_numpy(tensor)

    def viewer(self, frame: FrameType, result: object = None, is_settled: bool = False, searches: bool = True) -> str:
        """What can read it once `frame` goes on with `result`, in words; empty if nothing can.

        `is_settled`: that frame has no operand waiting. Without `searches`, the heap is not searched for lists and
        attributes. No saved tensor may hold the memory.
        """
        if self._may_be_numpy:
            return "a NumPy array"
        if self._storage.is_gone():
            return ""
        with unobserved():
            if any(map(self.holds, _inside(result))):
                return "the result"
            variables = _Variables(frame, is_settled, self)
            if variables.viewer:
                return variables.viewer
            known = self._with_bases(variables.spent)
            if self._has_others(known):
                return "another tensor"
        return variables.holder_of(known) if searches else ""

    def holds(self, value: object) -> bool:
        return issubclass(type(value), Tensor) and storage_key(value) == self.key  # type: ignore[arg-type]

    def _with_bases(self, spent: list[Tensor]) -> tuple[Tensor, ...]:
        tensors = [*spent, *(reference() for reference in self._tensors)]
        spent.clear()  # the search of the heap would find this list
        tensors += [base_of(tensor) for tensor in tensors if tensor is not None]
        return tuple({id(tensor): tensor for tensor in tensors if tensor is not None and self.holds(tensor)}.values())

    def _has_others(self, known: tuple[Tensor, ...]) -> bool:
        """Whether more tensors than these use the storage, or torch itself holds one, as it does a `.grad`."""
        whole = self._storage.whole()
        if whole is None:
            return False
        storage = storage_of(whole)
        if storage_uses_of(identity_of(storage)) - OWN_STORAGE_USES > len(known):
            return True
        return any(uses_of(tensor) > OWN_USES + sum(base_of(view) is tensor for view in known) for tensor in known)


class _Variables:
    """Those of a frame and all its callers, split into the ones that may be read again and the spent ones."""

    def __init__(self, innermost: FrameType, is_settled: bool, memory: Memory) -> None:
        self.viewer = ""
        self.spent: list[Tensor] = []  # tensors in the memory that only spent variables are known to hold
        self._places = {id(frame) for frame in _frames(sys._getframe())}  # ids, which the search does not find
        self._variables: dict[int, list[tuple[FrameType, str]]] = {}  # by the id of the value
        for frame in _frames(innermost):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                self._places.add(id(frame.f_globals))  # any other module's variables can be imported
            for name, value in (dict(frame.f_locals) if hides_its_variables(frame) else locals_of(frame)).items():
                self._variables.setdefault(id(value), []).append((frame, name))
                if not memory.holds(value):
                    continue
                self.spent.append(value)
                if may_read(frame, name) or (has_loaded_twice(frame, name) and not (is_settled and frame is innermost)):
                    self.viewer = self.viewer or _variable(frame, name)

    def holder_of(self, objects: tuple[Any, ...]) -> str:
        """Follows references backwards, so a large data set costs one pass in C rather than a walk in Python."""
        seen = {id(objects), *map(id, objects)}
        for _ in range(_MAX_CARRIERS):
            objects = tuple(item for item in gc.get_referrers(*objects) if not (id(item) in seen or self._ends(item)))
            seen.update([id(objects), *map(id, objects)])
            viewer = next(filter(None, map(self._as_viewer, objects)), "")
            if viewer or not objects:
                return viewer
        return "a nest of containers"

    def _ends(self, holder: object) -> bool:
        """A running frame's variables are judged by name, and a Function's `ctx` is read only by its backward."""
        frame = holder.gi_frame if type(holder) is GeneratorType else holder
        if type(frame) is FrameType and frame.f_code.co_filename == __file__:
            return True
        return id(frame) in self._places or issubclass(type(holder), FUNCTION_NODE)

    def _as_viewer(self, holder: object) -> str:
        for frame, name in self._variables.get(id(holder), ()):
            if may_read(frame, name):
                return _variable(frame, name)
        return "" if is_exactly(holder, *_CARRIERS) else f"an object of class {type(holder).__name__}"


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _inside(value: object) -> Iterator[object]:
    yield value
    if issubclass(type(value), (tuple, list, dict)):
        for item in gc.get_referents(value):
            yield from _inside(item)


def _variable(frame: FrameType, name: str) -> str:
    return f"`{name}` at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
