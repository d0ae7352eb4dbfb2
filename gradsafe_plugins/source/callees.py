"""This module tells from a frame's bytecode whether the value that it is loading is about to be called.

The wrappers in saved/ use it to hand out a wrapper only for a call, so that `torch.tanh` keeps its identity elsewhere.
"""

from __future__ import annotations

import dis
import enum
import sys
from types import CodeType

from gradsafe_plugins.source.bytecode import nested_code, variables_loaded

_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD", "CALL_FUNCTION_EX")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME")
_COMBINING = ("BUILD_", "BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_LONGEST_CALL = 2000  # instructions


class Use(enum.Enum):
    """A value is loaded to be called, to be called with `out=`, or for something else."""

    OTHER = enum.auto()
    CALL = enum.auto()
    CALL_WITH_OUT = enum.auto()  # or with `**options`, which may hold it


class Bytecode:
    """This class follows values through the instructions of one function, and remembers the answers."""

    def __init__(self, code: CodeType) -> None:
        self._code = code  # this reference also keeps the id, which is the cache's key, from being reused
        self._steps = list(dis.get_instructions(code))
        self._positions = {step.offset: position for position, step in enumerate(self._steps)}
        self._uses_getattr = "getattr" in code.co_names
        self._uses: dict[int, Use] = {}

    def use_at(self, offset: int) -> Use:
        """Return what the value that the instruction at this offset loads is used for."""
        use = self._uses.get(offset)
        if use is None:
            self._uses[offset] = Use.OTHER  # ends the recursion if variables are assigned to each other
            use = self._uses[offset] = self._follow(offset)
        return use

    def uses_of(self, name: str) -> list[Use]:
        """Return what each load of this global is for, also in nested functions."""
        loads = [step for step in self._steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == name]
        inner = [use for code in nested_code(self._code) for use in bytecode_of(code).uses_of(name)]
        return [*(self.use_at(step.offset) for step in loads), *inner]

    def _follow(self, offset: int) -> Use:
        """Count the values on the stack above the loaded one, until a call takes just those or the value is used."""
        steps, position = self._steps, self._positions.get(offset)
        while position is not None and steps[position].opname == "EXTENDED_ARG":
            position += 1
        if position is None:
            return Use.OTHER
        first = steps[position]
        if not (first.opname in _LOADS or variables_loaded(first) or (first.opname in _CALLS and self._uses_getattr)):
            return Use.OTHER
        position += 2 if steps[position].opname == "PRECALL" else 1
        above = 0
        for _ in range(_LONGEST_CALL):
            step = steps[position]
            if step.opname in _CALLS and not (step.opname == "CALL" and sys.version_info[:2] == (3, 11)):
                if above <= _values_taken(step):
                    return self._kind_of_call(position) if 0 < above == _values_taken(step) else Use.OTHER
            elif 0 <= above < step.opname.count("STORE_FAST"):  # from Python 3.13, one instruction may store two
                return self._use_of_variable(step.argval if isinstance(step.argval, str) else step.argval[above])
            elif step.opname in _ENDS or (not above and step.opname in ("LOAD_ATTR", "LOAD_METHOD")):
                return Use.OTHER
            above = _after_shuffle(step, above)
            jumps = step.opname in ("JUMP_FORWARD", "JUMP_ABSOLUTE") or step.opname == "FOR_ITER"
            # From Python 3.13 a NULL follows what is to be called, after any branches that choose it have met.
            if above or step.opname != "PUSH_NULL" or sys.version_info < (3, 13):
                above += dis.stack_effect(step.opcode, step.arg, jump=jumps)
            # An instruction that combines values has consumed the loaded one too, if nothing is left above it.
            if above < step.opname.startswith(_COMBINING) or position + 1 == len(steps):
                return Use.OTHER
            position = self._positions[step.argval] if jumps else position + 1
        return Use.OTHER

    def _use_of_variable(self, name: str) -> Use:
        loads = [step for step in self._steps if name in variables_loaded(step)]
        # Of two variables that one instruction loads, only the second can be the one that is called.
        uses = {Use.OTHER if name in variables_loaded(step)[:-1] else self.use_at(step.offset) for step in loads}
        return Use.OTHER if not uses or Use.OTHER in uses else max(uses, key=lambda use: use.value)

    def _kind_of_call(self, position: int) -> Use:
        call, before = self._steps[position], self._steps[position - 1]
        if call.opname == "CALL_FUNCTION_EX":
            return Use.CALL_WITH_OUT
        if before.opname == "KW_NAMES":
            names = self._code.co_consts[before.arg or 0]
        else:
            names = before.argval if call.opname.endswith("_KW") else ()
        return Use.CALL_WITH_OUT if isinstance(names, tuple) and "out" in names else Use.CALL


def _after_shuffle(step: dis.Instruction, above: int) -> int:
    """Return how many values lie above the loaded one, once `a, b = x, y` or the like has reordered them."""
    if step.opname == "SWAP":
        return {0: step.argval - 1, step.argval - 1: 0}.get(above, above)  # type: ignore[no-any-return]
    count = step.argval if step.opname == "ROT_N" else _ROTATIONS.get(step.opname, 0)
    return (above - 1) % count if above < count else above


def _values_taken(call: dis.Instruction) -> int:
    """Return how many values a call takes from the stack, above the function."""
    if call.opname == "CALL_FUNCTION_EX":
        return 2 if call.arg is None else 1 + (call.arg & 1)
    return (call.arg or 0) + call.opname.endswith("_KW")


_known: dict[int, Bytecode] = {}
_MAX_KNOWN = 128  # instructions take much memory, and callers cache their own answers


def bytecode_of(code: CodeType) -> Bytecode:
    found = _known.get(id(code))
    if found is None:
        if len(_known) > _MAX_KNOWN:
            _known.clear()
        found = _known[id(code)] = Bytecode(code)
    return found
