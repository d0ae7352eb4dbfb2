"""Shows, from inside a run, that an edit parts no two holders of one memory.

Comparing results covers only the iterations that ran: a table that misses its updates may not be read for an epoch.
So the edit is run once more with the probes of `probes.py`, which call this.
"""

from __future__ import annotations

import builtins
import gc
import numbers
import os
import sys
import time
from types import FrameType
from typing import Any, Callable, NamedTuple, TypeVar

import torch
from torch import Tensor

from gradsafe_plugins._torch.compilers import run_unscripted
from gradsafe_plugins._torch.tensors import has_memory, same_values, unobserved, version_of
from gradsafe_plugins.fix.occasional_copies import OccasionalCopies
from gradsafe_plugins.fix.trial import AUDIT, Audited
from gradsafe_plugins.fix.untried import Coverage, Holding
from gradsafe_plugins.fix.viewers import Memory
from gradsafe_plugins.heap import locals_of
from gradsafe_plugins.ledger.places import call_site
from gradsafe_plugins.replacements import Replacements
from gradsafe_plugins.taps.loose_saves import LooseSaves

T = TypeVar("T")

_SEARCH_SECONDS = 20  # after which the heap is searched only at call sites that are new


class _Loan(NamedTuple):
    """A clone that is made for one call. If that only reads it, it does not matter who sees the original."""

    viewer: str  # of the original
    holdings: set[Holding]
    words: set[str]
    memory: Memory
    alias: Tensor
    values: Tensor
    version: int


class Audit:
    """What the probes call. `refute` is given the reason why the edit is unsafe, and ends the run."""

    def __init__(self, refute: Callable[[str], None], in_backward: Callable[[], bool]) -> None:
        self.no = _Flag()
        self._refute = refute
        self._in_backward = in_backward
        self._process = os.getpid()
        self._saves = LooseSaves(Replacements())
        self._copies = OccasionalCopies(Replacements())
        self._spared: list[Memory] = []
        self._loans: list[tuple[int, _Loan]] = []  # each with the depth of its frame
        self._searched: set[object] = set()
        self._seconds = 0.0
        setattr(builtins, AUDIT, self)
        run_unscripted()
        # Searches pass over frozen objects. Those that exist by now are not the program's.
        gc.freeze()
        gc.freeze = lambda: None
        self._coverage = Coverage()
        self._holdings: set[Holding] = set()  # of the tensors that the edit takes to have no other holder
        self._words: set[str] = set()  # by which other code could reach them, or the edited line
        self.result = Audited(lines=self._coverage.lines)

    def before_backward(self) -> None:
        self._saves.sweep()
        self._copies.sweep()
        self._coverage.sweep()
        if self._spared or self._loans:
            self._refute("it could not be followed to the end of its statement")

    def last_doubt(self) -> str:
        """Why the edit may be unsafe although no probe saw it fail; empty if it is not."""
        sys.settrace(None)
        return self._coverage.doubt_about(self._holdings, self._words)

    def spare(self, tensor: T, attribute: str = "") -> T:
        """The unedited program writes to this tensor, and the edited one does not. It may lie in an `attribute`."""
        if self._follows(tensor):
            assert isinstance(tensor, Tensor)
            if tensor.requires_grad and not torch.is_grad_enabled():
                self._refute("with gradients off, the new tensor would lose the graph of the old one")
            memory, frame = Memory(tensor), sys._getframe(1)
            self._spared.append(memory)
            self._holdings |= self._coverage.holdings_of(memory.key, frame)
            self._words |= self._coverage.ways_to(memory.key, frame)
            if attribute:
                # A state dict holds aliases of the buffers. For a norm layer's statistics there is no other edit.
                self._words |= {f".{attribute}", *([] if attribute.startswith("running_") else [".state_dict"])}
        return tensor

    def alike(self, result: T) -> T:
        """An in-place operation keeps its tensor's dtype, where promotion or autocast may give this one another."""
        if self._spared and isinstance(result, Tensor) and all(result.dtype != old.dtype for old in self._spared):
            self._refute(f"the result would be {result.dtype} instead of {self._spared[-1].dtype}")
        return result

    def first(self, value: T, _: object) -> T:
        return value

    def check(self, result: Any = None) -> Any:
        """The statement that spared tensors is over, but for returning `result`."""
        self._check_spared(sys._getframe(1), result, is_settled=True)
        return result

    def spare_argument(self, frame: FrameType) -> None:
        """This function is told not to work in place."""
        arguments = map(locals_of(frame).get, frame.f_code.co_varnames[: frame.f_code.co_argcount])
        tensor = next((value for value in arguments if isinstance(value, Tensor)), None)
        del arguments
        if tensor is not None and frame.f_back is not None:
            self.spare(tensor)
            self._check_spared(frame.f_back, None, is_settled=False)

    def copy(self, tensor: Tensor) -> Tensor:
        """Clone an operand of an operator, which only reads it."""
        self._follows(tensor, is_needed=False)
        return tensor.clone()

    def clone(self, tensor: Tensor, is_lent: bool) -> Tensor:
        """`is_lent`: a call takes the clone, and `returned` follows it."""
        clone, frame = tensor.clone(), sys._getframe(1)
        if not self._follows(tensor):
            return clone
        original = Memory(tensor)
        viewer = self._viewer(original, frame, None, is_settled=False)
        holdings = self._coverage.holdings_of(original.key, frame)
        if is_lent:
            with unobserved():
                words, alias = self._coverage.ways_to(original.key, frame), clone.detach()
                loan = _Loan(viewer, holdings, words, Memory(clone), alias, clone.clone(), version_of(clone))
            self._loans.append((_depth(frame), loan))
        elif viewer:
            self._refute(f"{viewer} would be left with other memory than the clone")
        else:
            self._holdings |= holdings
        return clone

    def returned(self, result: T) -> T:
        """The call that took clones is over."""
        frame = sys._getframe(1)
        depth = _depth(frame)
        while self._loans and self._loans[-1][0] >= depth:
            viewer, holdings, words, memory, alias, values, version = self._loans.pop()[1]
            is_written = version_of(alias) != version or not same_values(alias, values)
            del alias
            if is_written and viewer:
                self._refute(f"the clone would get a write that {viewer} should see")
            keeper = is_written or self._viewer(memory, frame, result, is_settled=True)
            if keeper and viewer:
                self._refute(f"{keeper} would keep the clone, and miss what is written to the original")
            if keeper:
                self._holdings |= holdings
                self._words |= words
        return result

    def _check_spared(self, frame: FrameType, result: object, is_settled: bool) -> None:
        while self._spared:
            viewer = self._viewer(self._spared.pop(), frame, result, is_settled)
            if viewer:
                self._refute(f"{viewer} would no longer see the write")

    def _follows(self, value: object, is_needed: bool = True) -> bool:
        """A recomputation only repeats what its forward did, and a data loader's worker has no graph."""
        if self._in_backward() or os.getpid() != self._process or isinstance(value, numbers.Number):
            return False
        self.result.probes += 1
        if not isinstance(value, Tensor) or not (has_memory(value) or not value.numel()):
            if is_needed:
                self._refute(f"the holders of this {type(value).__name__} cannot be followed")
            return False
        self.result.largest_copy = max(self.result.largest_copy, value.numel() * value.element_size())
        return value.numel() > 0

    def _viewer(self, memory: Memory, frame: FrameType, result: object, is_settled: bool) -> str:
        if maker := self._copies.maker_of(memory.key):
            return f"the input of `{maker}`, which it does not always copy,"
        self._saves.release(memory.key)
        site, started = call_site(whole_stack=False, own_frames=1)[1], time.monotonic()
        viewer = memory.viewer(frame, result, is_settled, self._seconds < _SEARCH_SECONDS or site not in self._searched)
        self._searched.add(site)
        self._seconds += time.monotonic() - started
        return viewer


class _Flag:
    """Stands for `inplace=False`, and so learns of each call that asks for it."""

    def __bool__(self) -> bool:
        getattr(builtins, AUDIT).spare_argument(sys._getframe(1))
        return False


def _depth(frame: FrameType | None) -> int:
    depth = 0
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    return depth
