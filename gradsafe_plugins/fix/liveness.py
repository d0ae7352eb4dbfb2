"""What a function may do with a variable, on any path through its bytecode, whether or not a run has taken it."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
import re
from types import CodeType, FrameType
from typing import Callable, Collection, Iterable, Iterator

from gradsafe_plugins.heap import variable_names

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|GLOBAL|DEREF|CLASSDEREF|CLOSURE|FROM_DICT)")
_ALWAYS_JUMPS = re.compile(r"JUMP(_FORWARD|_ABSOLUTE|_BACKWARD.*)?$")
_LEAVES = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_READ_BY_NAME = frozenset({"locals", "vars", "globals", "eval", "exec", "f_locals"})
_DESCRIPTIONS = frozenset({"shape", "size", "dim", "ndim", "dtype", "device"})  # say nothing of a tensor's values
_NEW_MEMORY = frozenset({"clone", "item", "tolist", "sum", "mean", "std", "norm", "min", "max", "abs", "any", "all"})
_SAME_MEMORY = frozenset(
    {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "t", "transpose", "permute", "narrow", "select"}
    | {"expand", "expand_as", "detach", "contiguous", "to", "type", "type_as", "float", "cpu", "cuda", "from_numpy"}
    | {"as_tensor", "get", "pop", "getattr", "next"}
)
_ENDS_STATEMENT = ("STORE_", "POP_TOP")
_ENDS = (*_ENDS_STATEMENT, *_LEAVES)

RESULT = "return"  # stands for a variable, where a function returned the tensor


def may_read(frame: FrameType, name: str) -> bool:
    """Whether the value that the variable has now can be read after the running instruction."""
    flow = _flow_of(frame.f_code)
    return flow.may_read(flow.index_at(frame.f_lasti), name)


def has_loaded_twice(frame: FrameType, name: str) -> bool:
    """As in `x + block(x)`, where the first `x` waits, out of any variable's sight, for the call to return."""
    flow = _flow_of(frame.f_code)
    return flow.loads_in_statement(flow.index_at(frame.f_lasti), name) > 1


def chances_to_share(code: CodeType, name: str, offset: int | None, own: Collection[str]) -> Iterator[tuple[int, bool]]:
    """The lines at which the value that a variable has at `offset` may have been given to, or taken from, another.

    With no offset, it is the value of an argument. Each line comes with whether only a part of it may have run.
    `own` names the program's functions, which may return any tensor.
    """
    flow = _flow_of(code)
    if name == RESULT:
        yield from (flow.line_of(at) for at in flow.returns() if flow.may_be_old(at, own))
        return
    uses = flow.uses_after_entry(name) if offset is None else flow.uses_before(flow.index_at(offset), name)
    yield from (flow.line_of(at) for at in uses if flow.may_share(at, name, own))
    for inner in codes_in(code)[1:]:
        if name in (inner.co_names if code.co_name == "<module>" else inner.co_freevars):
            yield from _flow_of(inner).uses_of(name, ("LOAD_GLOBAL", "LOAD_DEREF"))


def mentions(code: CodeType, word: str) -> Iterator[tuple[int, bool]]:
    """The lines that could take hold of `name`, however it is reached, or of the attribute `.name`."""
    name = word.lstrip(".")
    if name in (*code.co_names, *variable_names(code)):
        yield from _flow_of(code).uses_of(name, ("LOAD_",) if name == word else ("LOAD_ATTR", "LOAD_METHOD"))


def names_read(code: CodeType) -> set[str]:
    steps = dis.get_instructions(code)
    return {step.argval for step in steps if step.opcode in dis.hasname and step.opname.startswith("LOAD_")}


def codes_in(code: CodeType) -> list[CodeType]:
    """It, and the functions and classes that it defines at any depth."""
    return [code, *(deep for inner in code.co_consts if isinstance(inner, CodeType) for deep in codes_in(inner))]


class _Flow:
    """The instructions of one function, and the ways from each to the next."""

    def __init__(self, code: CodeType) -> None:
        self._steps = list(dis.get_instructions(code))
        self._offsets = [step.offset for step in self._steps]
        self._accesses = [_accesses(step, after) for step, after in zip(self._steps, [*self._steps[1:], None])]
        self._line_starts = {self.index_at(offset): line for offset, line in dis.findlinestarts(code) if line}
        self._reads_anything = not _READ_BY_NAME.isdisjoint(code.co_names)
        self._always_read = set(_globals_read_inside(code)) if code.co_name == "<module>" else set()
        self._usual = set(self._reached([0]))
        # Ranges of offsets with their handlers. Python has a table of them from 3.11 on, and instructions before.
        self._guarded = [tuple(entry[:3]) for entry in getattr(dis.Bytecode(code), "exception_entries", ())]
        self._guarded += [(step.offset, step.argval, step.argval) for step in self._steps if _sets_handler(step)]
        self._answers: dict[tuple[int, str], bool] = {}

    def index_at(self, offset: int) -> int:
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def may_read(self, at: int, name: str) -> bool:
        if (at, name) not in self._answers:
            reached = set(self._reached(self._successors(at), name))
            first_uses = (self._first_use(later, name) for later in (*reached, *self._handlers({at, *reached})))
            self._answers[at, name] = self._reads_anything or name in self._always_read or "LOAD" in first_uses
        return self._answers[at, name]

    def loads_in_statement(self, at: int, name: str) -> int:
        count = 0
        for step, accesses in zip(self._steps[at::-1], self._accesses[at::-1]):
            count += accesses.count(("LOAD", name))
            if step.opname.startswith(_ENDS_STATEMENT):
                break
        return count

    def uses_after_entry(self, name: str) -> list[int]:
        reached = _closure([0], lambda at: [] if ("STORE", name) in self._accesses[at] else self._successors(at))
        return [at for at in reached if ("LOAD", name) in self._accesses[at]]

    def uses_before(self, end: int, name: str) -> list[int]:
        """The assignments that may have given the variable its value, and the reads since, but for this statement's."""
        predecessors: dict[int, list[int]] = {}
        for at in range(len(self._steps)):
            for successor in self._successors(at):
                predecessors.setdefault(successor, []).append(at)
        reached = _closure([end], lambda at: [] if ("STORE", name) in self._accesses[at] else predecessors.get(at, []))
        return [at for at in reached if self._first_use(at, name) and self._end_of(at) != self._end_of(end)]

    def uses_of(self, name: str, loads: tuple[str, ...]) -> Iterator[tuple[int, bool]]:
        for at, (step, following) in enumerate(zip(self._steps, self._steps[1:])):
            is_load = step.opname.startswith(loads) and step.opname != "LOAD_CONST" and step.argval == name
            if is_load and _attribute_read_by(following) not in _NEW_MEMORY | _DESCRIPTIONS:
                yield self.line_of(at)

    def returns(self) -> list[int]:
        return [at for at, step in enumerate(self._steps) if step.opname == "RETURN_VALUE" and at in self._usual]

    def may_be_old(self, at: int, own: Collection[str]) -> bool:
        """Whether what is assigned or returned here may be memory that was there before. A layer's result is not."""
        made = self._steps[at - 1]
        if self._steps[at].is_jump_target:  # `a if c else b`
            return self._steps[at].opname.startswith("STORE_") or made.opname != "LOAD_CONST"
        if made.opname.startswith("CALL"):
            statement = itertools.takewhile(lambda step: not step.opname.startswith(_ENDS), self._steps[at - 1 :: -1])
            return any(step.argval in _SAME_MEMORY or step.argval in own for step in statement if _is_named(step))
        is_new = made.opname.startswith(("BINARY_", "INPLACE_")) or made.opname == "LOAD_CONST"
        return not is_new or made.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or made.argrepr == "[]"

    def may_share(self, at: int, name: str, own: Collection[str]) -> bool:
        """`x = f(x)` is judged by its assignment."""
        if ("STORE", name) in self._accesses[at]:
            return self.may_be_old(at, own)
        following = self._steps[at + 1]
        if following.opname.startswith(("RETURN_", "BINARY_OP")) or _attribute_read_by(following) in _NEW_MEMORY:
            return False
        return ("STORE", name) not in self._accesses[self._end_of(at)]

    def line_of(self, at: int) -> tuple[int, bool]:
        """Also whether a condition comes before it on that line."""
        start = max((start for start in self._line_starts if start <= at), default=0)
        return self._line_starts.get(start, 0), any("JUMP" in step.opname for step in self._steps[start:at])

    def _end_of(self, at: int) -> int:
        """The last instruction of its statement."""
        return next((end for end in range(at, len(self._steps)) if self._steps[end].opname.startswith(_ENDS)), at)

    def _first_use(self, at: int, name: str | None) -> str:
        return next((kind for kind, used in self._accesses[at] if used == name), "")

    def _reached(self, starts: Iterable[int], until_use_of: str | None = None) -> Iterator[int]:
        """Without an exception."""
        return _closure(starts, lambda at: [] if self._first_use(at, until_use_of) else self._successors(at))

    def _handlers(self, raising: set[int]) -> Iterator[int]:
        """Only their own instructions: every `with` could swallow an exception, and go on with a stale variable."""
        offsets = [self._offsets[at] for at in raising]
        targets = (target for start, end, target in self._guarded if any(start <= offset < end for offset in offsets))
        reached = _closure(map(self.index_at, targets), lambda at: [] if at in self._usual else self._successors(at))
        return (at for at in reached if at not in self._usual)

    def _successors(self, at: int) -> list[int]:
        step = self._steps[at]
        ends = step.opname in _LEAVES or _ALWAYS_JUMPS.match(step.opname) or at + 1 == len(self._steps)
        jumps = step.opcode in (*dis.hasjrel, *dis.hasjabs) and not _sets_handler(step)
        return ([] if ends else [at + 1]) + ([self.index_at(step.argval)] if jumps else [])


_flow_of = functools.lru_cache(maxsize=512)(_Flow)


def _closure(starts: Iterable[int], neighbours: Callable[[int], list[int]]) -> Iterator[int]:
    pending, seen = list(starts), set()
    while pending:
        at = pending.pop()
        if at not in seen:
            seen.add(at)
            yield at
            pending += neighbours(at)


def _is_named(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasname or step.opcode in dis.hasfree


def _sets_handler(step: dis.Instruction) -> bool:
    return step.opname.startswith("SETUP_") and step.opcode in dis.hasjrel


def _attribute_read_by(step: dis.Instruction | None) -> str:
    return step.argval if step and step.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""


def _accesses(step: dis.Instruction, following: dis.Instruction | None) -> list[tuple[str, str]]:
    """Each as LOAD, STORE or DELETE with the name. Newer Pythons make two in one instruction."""
    found = list(zip(_ACCESS.findall(step.opname), step.argval if type(step.argval) is tuple else [step.argval]))
    is_described = _attribute_read_by(following) in _DESCRIPTIONS
    return found[:-1] if is_described and found and found[-1][0] == "LOAD" else found


def _globals_read_inside(code: CodeType) -> Iterator[str]:
    for inner in codes_in(code)[1:]:
        yield from (step.argval for step in dis.get_instructions(inner) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
