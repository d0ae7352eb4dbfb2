"""Compiles a region so that its backward reads what its forward used, and remembers which faults that repaired."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any, Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import dynamo
from gradsafe_plugins._torch.dynamo import Compilation
from gradsafe_plugins._torch.graphs import GraphWrite, Survey
from gradsafe_plugins._torch.partition import SavedInput, wrap_partitioner
from gradsafe_plugins._torch.retrace import GraphFault, Retrace
from gradsafe_plugins.errors import IN_PLACE_ERROR
from gradsafe_plugins.loop.events import Read, Write
from gradsafe_plugins.saved.region_sites import Source, source_of_node, source_of_write
from gradsafe_plugins.source.places import NOWHERE, Place

_UNCHECKED = "a torch.compile region could not be compiled with copies, so its silent overwrites are not checked"
_BRANCHES = "writes inside the bodies of torch.cond and its kin are not checked"
_IN_A_BRANCH = "the region also writes inside the body of a torch.cond or its kin, which cannot be followed"
_UNSAVED = "the region also overwrites a tensor that a hook or an autograd.Function holds without saving it"
_FAILED = "the region does not compile with a copy before the write"


@dataclass(eq=False)
class Fault:
    """An overwrite inside a region. It keeps nothing of the graph alive."""

    culprit: Source
    victim: Source
    tensor: str
    size: int
    needed_by: str | None = None
    number: int | None = None  # set if it moves no version, and so counts only when the values differ
    loss: str = ""
    stock_raises: bool = False

    def read(self, caller: Place) -> Read:
        return Read(
            self.victim.place(caller),
            0,
            self.tensor,
            self.culprit.write(caller),
            copy=id(self),
            copied_bytes=self.size,
            stock_raises=self.stock_raises,
            versionless=self.number is not None,
            loss=self.loss,
            operation=self.needed_by,
        )


@dataclass
class Compiled:
    """What the backend returned, with the repairs in it."""

    run: Callable[..., Any]
    faults: list[Fault] = field(default_factory=list)
    saved_inputs: dict[int, SavedInput] = field(default_factory=dict)  # by number


class Repairer:
    """Compiles one graph. See NOTE [ Compiled regions ]."""

    def __init__(
        self,
        compilation: Compilation,
        is_ignored: Callable[[Write], bool],
        on_blind: Callable[[str], None],
        on_unrepairable: Callable[[list[Fault]], None],
    ) -> None:
        self._compilation = compilation
        self._is_ignored = is_ignored
        self._on_blind = on_blind
        self._on_unrepairable = on_unrepairable
        self._source = functools.lru_cache(maxsize=None)(functools.partial(source_of_write, compilation=compilation))
        self._found: list[GraphFault] = []

    def compile(self, survey: Survey) -> Compiled:
        compiled = self._compile(survey)
        reason = _UNSAVED if survey.overwrites_unsaved else _IN_A_BRANCH if survey.writes_in_a_branch else ""
        for fault in compiled.faults:
            fault.loss = fault.loss or reason
        if survey.writes_in_a_branch:
            self._on_blind(_BRANCHES)
        return compiled

    def _compile(self, survey: Survey) -> Compiled:
        if survey.may_hide_a_fault:
            return self._retraced() or self._unchecked()
        try:
            if survey.may_save_a_written_input:
                return self._attempt(retraces=False)
            with dynamo.without_anomaly_warnings():
                return Compiled(self._compilation.run())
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
        self._stop_if_at_fault()
        return None

    def _unchecked(self) -> Compiled:
        """The failure may have been our doing. If it was not, it now comes again."""
        compiled = Compiled(self._compilation.run())
        self._on_blind(_UNCHECKED)
        return compiled

    def _attempt(self, retraces: bool) -> Compiled:
        replacements, retrace = Replacements(), Retrace(self._ignores)
        saved_inputs: list[SavedInput] = []
        self._found = retrace.faults
        try:
            wrap_partitioner(replacements, saved_inputs.append)
            if retraces:
                retrace.install(replacements)
            with dynamo.without_cache(), dynamo.without_anomaly_warnings():
                run = self._compilation.run()
        finally:
            replacements.restore()
        return Compiled(run, self._faults(), {saved.number: saved for saved in saved_inputs})

    def _ignores(self, write: GraphWrite) -> bool:
        return self._is_ignored(self._source(write).write(NOWHERE))

    def _faults(self) -> list[Fault]:
        return [
            Fault(
                self._source(found.write),
                source_of_node(found.victim),
                found.tensor,
                found.size,
                found.needed_by,
                found.number,
                found.loss,
                found.stock_raises or bool(found.loss),
            )
            for found in self._found
        ]

    def _stop_if_at_fault(self) -> None:
        """A write that moves no version is not known to be a fault until it has run."""
        faults = [fault for fault in self._faults() if fault.number is None]
        for fault in faults:
            fault.loss = fault.loss or _FAILED
        if faults:
            self._on_unrepairable(faults)
