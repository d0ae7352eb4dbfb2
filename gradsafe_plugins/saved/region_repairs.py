"""This module compiles a graph so that its backward reads what its forward used, and remembers the faults it repaired.

`regions.py` calls it for each graph that torch.compile builds. See NOTE [ Compiled regions ].
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, Callable

from torch import nn

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import dynamo
from gradsafe_plugins._torch.dynamo import Compilation
from gradsafe_plugins._torch.graphs import GraphNode, GraphWrite, Survey, stack_of
from gradsafe_plugins._torch.partition import SavedInput, wrap_partitioner
from gradsafe_plugins._torch.retrace import GraphFault, Retrace
from gradsafe_plugins.errors import IN_PLACE_ERROR
from gradsafe_plugins.loop.events import Read, Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.source.places import NOWHERE, Place, is_user_path

_UNCHECKED = "a torch.compile graph could not be compiled with copies, so its silent overwrites are not checked"
_BRANCHES = "writes inside the bodies of torch.cond and similar operators are not checked"
_IN_A_BRANCH = "the compiled code also writes inside torch.cond or a similar operator, which gradsafe cannot follow"
_UNSAVED = "the compiled code also overwrites a tensor that a hook or an autograd.Function holds without saving it"
_FAILED = "torch.compile fails on this code once a copy is made before the write"


@dataclass(frozen=True, eq=False)
class Source:
    """This holds the user's frames inside a compiled graph. The outer frames depend on who calls it."""

    frames: list[tuple[CodeType, int]]
    module: weakref.ref[nn.Module] | None = None
    operation: str = ""

    def place(self, caller: Place) -> Place:
        return (self.frames + caller[0])[:MAX_STACK], self.module

    def write(self, caller: Place) -> Write:
        return Write(self.operation, self.place(caller), compiled=True)


def source_of_node(node: GraphNode) -> Source:
    return Source([(_code(file, function), line) for file, line, function in stack_of(node) if is_user_path(file)])


def source_of_write(write: GraphWrite, compilation: Compilation) -> Source:
    module = compilation.module_of(write.node)
    operation = "data" if write.rebinds else write.operation
    return Source(source_of_node(write.node).frames, None if module is None else weakref.ref(module), operation)


@functools.lru_cache(maxsize=4096)
def _code(file: str, function: str) -> CodeType:
    return compile("", file, "exec").replace(co_name=function)


@dataclass(eq=False)
class Fault:
    """A fault is an overwrite inside a compiled graph. It keeps nothing of the graph alive."""

    culprit: Source
    victim: Source
    details: Read  # all that does not depend on the caller
    number: int | None = None  # set if it moves no version, and so counts only when the values differ

    def read(self, caller: Place) -> Read:
        place, write = self.victim.place(caller), self.culprit.write(caller)
        return replace(self.details, place=place, write=write, copy=id(self), versionless=self.number is not None)


@dataclass
class Compiled:
    """This holds what the backend returned, with the repairs in it."""

    run: Callable[..., Any]
    faults: list[Fault] = field(default_factory=list)
    saved_inputs: dict[int, SavedInput] = field(default_factory=dict)  # by number


@dataclass(eq=False)
class Repairer:
    """This class compiles one graph."""

    compilation: Compilation
    is_ignored: Callable[[Write], bool]
    on_blind: Callable[[str], None]
    on_unrepairable: Callable[[list[Fault]], None]
    found: list[GraphFault] = field(default_factory=list)  # by the latest attempt

    def compile(self, survey: Survey) -> Compiled:
        compiled = self._compile(survey)
        reason = _UNSAVED if survey.overwrites_unsaved else _IN_A_BRANCH if survey.writes_in_a_branch else ""
        for fault in compiled.faults:
            fault.details.loss = fault.details.loss or reason
        if survey.writes_in_a_branch:
            self.on_blind(_BRANCHES)
        return compiled

    def _compile(self, survey: Survey) -> Compiled:
        if survey.may_hide_a_fault:
            return self._retraced() or self._unchecked()
        try:
            if survey.may_save_a_written_input:
                return self._attempt(retraces=False)
            with dynamo.without_anomaly_warnings():
                return Compiled(self.compilation.run())
        except Exception as error:
            if IN_PLACE_ERROR in str(error):
                compiled = self._retraced()
                if compiled is not None and compiled.faults:  # PyTorch's error goes only if we know what it is about
                    return compiled
                raise
            if not survey.may_save_a_written_input or not dynamo.is_backend_failure(error):
                raise
        return self._unchecked()

    def _retraced(self) -> Compiled | None:
        try:
            return self._attempt(retraces=True)
        except Exception as error:
            if not dynamo.is_backend_failure(error):
                raise
        # A write that moves no version is not known to be a fault until it has run.
        faults = [fault for fault in self._faults() if fault.number is None]
        for fault in faults:
            fault.details.loss = fault.details.loss or _FAILED
        if faults:
            self.on_unrepairable(faults)
        return None

    def _unchecked(self) -> Compiled:
        """Compile the graph unchanged, since the failure may have been our doing. If it was not, it comes again."""
        compiled = Compiled(self.compilation.run())
        self.on_blind(_UNCHECKED)
        return compiled

    def _attempt(self, retraces: bool) -> Compiled:
        replacements, retrace = Replacements(), Retrace(self._ignores)
        saved_inputs: list[SavedInput] = []
        self.found = retrace.faults
        try:
            wrap_partitioner(replacements, saved_inputs.append)
            if retraces:
                retrace.install(replacements)
            with dynamo.without_cache(), dynamo.without_anomaly_warnings():
                run = self.compilation.run()
        finally:
            replacements.restore()
        return Compiled(run, self._faults(), {saved.number: saved for saved in saved_inputs})

    def _ignores(self, write: GraphWrite) -> bool:
        return self.is_ignored(source_of_write(write, self.compilation).write(NOWHERE))

    def _faults(self) -> list[Fault]:
        faults = []
        for found in self.found:
            read = Read(NOWHERE, 0, found.tensor, copied_bytes=found.size, loss=found.loss, operation=found.needed_by)
            read.stock_raises = found.stock_raises or bool(found.loss)
            culprit = source_of_write(found.write, self.compilation)
            faults.append(Fault(culprit, source_of_node(found.victim), read, found.number))
        return faults
