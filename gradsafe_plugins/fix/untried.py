"""Follows which lines of the program run, to find those that did not and could make a new holder of a tensor."""

from __future__ import annotations

import inspect
import os
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any, Iterator, Mapping, NamedTuple

from torch import Tensor, nn

from gradsafe_plugins._torch.modules import MODULE_CALL
from gradsafe_plugins._torch.tensors import WeakStorage, has_memory, storage_key
from gradsafe_plugins.fix.liveness import RESULT, chances_to_share, codes_in, mentions, names_read
from gradsafe_plugins.fix.scope import words_for
from gradsafe_plugins.fix.store import is_installed
from gradsafe_plugins.heap import is_exactly, locals_of
from gradsafe_plugins.ledger.places import is_user_frame

_HOOKS = (".register_forward_hook", ".register_forward_pre_hook")
_MAX_ITEMS = 64  # a longer list or dict is not looked into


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
        self._ran: dict[int, CodeType] = {}  # by id
        self._names: dict[int, set[str]] = {}  # by the id of a module or of a function's code
        sys.settrace(self._on_call)

    def holdings_of(self, key: int, frame: FrameType | None) -> set[Holding]:
        """The variables that hold this storage now, and those that did as a function began or returned."""
        found = set(self._passed[key][1]) if key in self._passed else set()
        while frame is not None:
            if frame.f_code.co_filename in self.lines:
                names = (name for name, tensor in _tensors_in(frame.f_locals) if storage_key(tensor) == key)
                found.update(Holding(frame.f_code, name, frame.f_lasti) for name in names)
            frame = frame.f_back
        return found

    def ways_to(self, key: int, frame: FrameType | None) -> set[str]:
        """The names of the running functions and modules that were handed this storage. Another call may hand them
        one that has other holders."""
        entered = {holding.code for holding in self._passed.get(key, (None, ()))[1] if holding.offset is None}
        names = set(_HOOKS)
        while frame is not None:
            if frame.f_code in entered and frame.f_code.co_name != "forward":
                names |= {frame.f_code.co_name, *self._names_of(frame.f_code)}
            elif frame.f_code is MODULE_CALL:
                variables = locals_of(frame)
                if any(storage_key(tensor) == key for _, tensor in _tensors_in(variables)):
                    names |= self._names_of(variables["self"])
            frame = frame.f_back
        return names

    def doubt_about(self, holdings: set[Holding], words: set[str]) -> str:
        """Ask when the run is over. No line that did not run may use one of the `words`."""
        codes = self._live_code()
        own = {code.co_name for code in codes if code.co_flags & inspect.CO_OPTIMIZED}
        chances = [
            (code, chance, "may return shared memory" if name == RESULT else f"may give `{name}` another holder")
            for code, name, offset in holdings
            for chance in chances_to_share(code, name, offset, own)
        ]
        chances += [
            (code, chance, f"may share the memory through `{word.lstrip('.')}`")
            for code in codes
            for word in words
            for chance in mentions(code, word)
        ]
        doubts = (
            f"{os.path.basename(code.co_filename)}:{line} may not have run, and {danger}"
            for code, (line, is_conditional), danger in chances
            if is_conditional or line not in self.lines[code.co_filename]
        )
        return min(doubts, default="")

    def sweep(self) -> None:
        self._passed = {key: entry for key, entry in self._passed.items() if not entry[0].is_gone()}

    def _names_of(self, callee: nn.Module | CodeType) -> set[str]:
        if id(callee) not in self._names:
            self._names[id(callee)] = words_for(lambda value: _is_edited_with(value, callee))
        return self._names[id(callee)]

    def _live_code(self) -> list[CodeType]:
        """All of the program's, but for functions and classes that did not run and that no live code names."""
        live = [code for code in self._ran.values() if code.co_name == "<module>"]
        units = [codes_in(inner) for code in live for inner in code.co_consts if isinstance(inner, CodeType)]
        ran = {number for number, code in self._ran.items() if code.co_flags & inspect.CO_OPTIMIZED}
        named = {"<lambda>"}
        for code in live:  # grows while it is read
            named |= names_read(code)
            for unit in units:
                if unit and (unit[0].co_name in named or not ran.isdisjoint(map(id, unit))):
                    live += unit
                    unit.clear()
            ran.clear()  # the first pass has taken those
        return live

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        file = frame.f_code.co_filename
        if file not in self.lines:
            if not is_user_frame(frame) or is_installed(file):
                return None
            self.lines[file] = set()
        self._ran[id(frame.f_code)] = frame.f_code
        # Not `locals_of`: it empties the frame's snapshot, from which Python sets the variables after a trace event.
        self._note_tensors(frame, frame.f_locals, None)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        self.lines[frame.f_code.co_filename].add(frame.f_lineno)
        if event == "return":
            self._note_tensors(frame, {**frame.f_locals, RESULT: argument}, frame.f_lasti)
        return self._on_event

    def _note_tensors(self, frame: FrameType, variables: Mapping[str, object], offset: int | None) -> None:
        for name, tensor in _tensors_in(variables):
            key = storage_key(tensor)
            if key not in self._passed:
                self._passed[key] = WeakStorage(tensor), set()
            self._passed[key][1].add(Holding(frame.f_code, name, offset))


def _is_edited_with(value: Any, callee: nn.Module | CodeType) -> bool:
    """Whether a call of `value` runs the same code, or gets its `inplace` flag from the same line."""
    if isinstance(callee, CodeType):
        function = value if type(value) is FunctionType else inspect.getattr_static(type(value), "__call__", None)
        return type(function) is FunctionType and function.__code__ is callee
    if type(value) is not type(callee) or not type(value).__module__.startswith("torch."):
        return type(value) is type(callee)
    flag = vars(callee).get("inplace")
    return value is callee or (not isinstance(flag, (bool, type(None))) and vars(value).get("inplace") is flag)


def _tensors_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each with the variable that holds it, by itself or in a tuple, list or dict."""
    for name, value in list(variables.items()):
        items = [value]
        if is_exactly(value, tuple, list, dict) and len(value) <= _MAX_ITEMS:
            items = list(value.values() if type(value) is dict else value)
        yield from ((name, item) for item in items if issubclass(type(item), Tensor) and has_memory(item))
