"""Follows which lines of the program run, to find those that did not and could make a new holder of a tensor."""

from __future__ import annotations

import os
import sys
from types import CodeType, FrameType
from typing import Any, Iterator, NamedTuple

from torch import Tensor

from gradsafe_plugins._torch.tensors import WeakStorage, has_memory, storage_key
from gradsafe_plugins.fix.liveness import chances_to_share
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.ledger.places import is_user_frame


class Holding(NamedTuple):
    """A variable that held a tensor at one instruction."""

    code: CodeType
    name: str
    offset: int | None  # None: as an argument, when the function was called


class Coverage:
    """Traces this thread through the user's own files."""

    def __init__(self) -> None:
        self.lines: dict[str, set[int]] = {}  # that ran, by file
        self._passed: dict[int, tuple[WeakStorage, set[Holding]]] = {}  # by storage: the calls that it went through
        sys.settrace(self._on_call)

    def holdings_of(self, key: int, frame: FrameType | None) -> set[Holding]:
        """The variables that hold this storage now, and those that did as a function began or returned."""
        found = set(self._passed[key][1]) if key in self._passed else set()
        while frame is not None:
            if frame.f_code.co_filename in self.lines:
                names = (name for name, tensor in _tensors_in(frame) if storage_key(tensor) == key)
                found.update(Holding(frame.f_code, name, frame.f_lasti) for name in names)
            frame = frame.f_back
        return found

    def doubt_about(self, holdings: set[Holding]) -> str:
        """Ask when the run is over."""
        doubts = [
            f"{os.path.basename(code.co_filename)}:{line} may not have run, and may give `{name}` another holder"
            for code, name, offset in holdings
            for line, is_conditional in chances_to_share(code, name, offset)
            if is_conditional or line not in self.lines[code.co_filename]
        ]
        return min(doubts, default="")

    def sweep(self) -> None:
        self._passed = {key: entry for key, entry in self._passed.items() if not entry[0].is_gone()}

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if file not in self.lines:
            if not is_user_frame(frame) or is_installed(file):
                return None
            self.lines[file] = set()
        self._note_tensors(frame, None)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        self.lines[frame.f_code.co_filename].add(frame.f_lineno)
        if event == "return":
            self._note_tensors(frame, frame.f_lasti)
        return self._on_event

    def _note_tensors(self, frame: FrameType, offset: int | None) -> None:
        for name, tensor in _tensors_in(frame):
            key = storage_key(tensor)
            if key not in self._passed:
                self._passed[key] = WeakStorage(tensor), set()
            self._passed[key][1].add(Holding(frame.f_code, name, offset))


def _tensors_in(frame: FrameType) -> Iterator[tuple[str, Tensor]]:
    # Not `locals_of`: it empties the frame's snapshot, from which Python sets the variables after a trace event.
    return (item for item in list(frame.f_locals.items()) if issubclass(type(item[1]), Tensor) and has_memory(item[1]))
