"""This module wraps the graphs that torch.compile builds, since their writes call no wrapped function.

PyTorch calls the code that one such graph covers a compiled region. This module tells `writes.py` what each one writes.

NOTE [ Compiled regions ]

1. Each graph is read on its way from Dynamo to the backend. If it writes to an input, `writes.py` is told before
   each call, and the write is repaired like an eager one.
2. If it overwrites what it has saved itself, it is traced again so that its backward gets the earlier value
   (`_torch/graph_repairs.py`). A hook on the region's backward node reports the fault.
3. If the partitioner saves an input that the graph overwrites, backward gets a copy (`_torch/graph_repairs.py`).
4. Any other graph is compiled once, unchanged. A repaired one is dropped from Dynamo's cache when the checker stops.

    @torch.compile
    def forward(x, queue):
        y = (x @ queue.clone()).tanh()    # inductor drops the clone, and saves `queue` itself
        queue.mul_(0.9)                   # rule 1 for what was saved before this call, rule 3 for the line above
        return y.add_(1)                  # rule 2

Of several writes to one storage, the first is named. A graph that overwrites what its own hook or `ctx` holds cannot be
repaired. After `.data = ...` in a graph, or under compiled autograd, the gradient is exact but there is no finding.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any, Callable, Dict, List, Sequence, Tuple

from torch import Tensor, nn

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import dynamo, graph_repairs
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.dynamo import Compilation
from gradsafe_plugins._torch.graph_repairs import GraphFault, Kept, Retrace, SavedInput, wrap_partitioner
from gradsafe_plugins._torch.graphs import (
    DATA_ATTRIBUTE,
    GraphNode,
    GraphSummary,
    GraphWrite,
    leaves,
    name_of,
    stack_of,
    summarize,
)
from gradsafe_plugins._torch.sequence_numbers import next_number
from gradsafe_plugins._torch.tensors import storage_key
from gradsafe_plugins.errors import IN_PLACE_ERROR, GradSafeError, our_code
from gradsafe_plugins.loop.events import Read, Write
from gradsafe_plugins.report.model import MAX_STACK
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.places import NOWHERE, Place, is_user_path, line_of

_EARLIER = "writes inside code that torch.compile had compiled before the checker started are not seen"
_UNREAD = "a torch.compile graph could not be read, so its writes are not seen"
_UNREPORTED = "under compiled autograd, an overwrite inside one torch.compile graph is repaired but not reported"
_UNTRACED = 'with on_violation="warn", silent overwrites inside one torch.compile graph are not looked for'
_KERNELS = "writes by a hand-written Triton kernel inside a torch.compile graph are not seen"
_UNCHECKED = "a torch.compile graph could not be compiled with copies, so its silent overwrites are not checked"
_BRANCHES = "writes inside the bodies of torch.cond and similar operators are not checked"
_IN_A_BRANCH = "the compiled code also writes inside torch.cond or a similar operator, which gradsafe cannot follow"
_UNSAVED = "the compiled code also overwrites a tensor that a hook or an autograd.Function holds without saving it"
_FAILED = "torch.compile fails on this code once a copy is made before the write"

_NodeWrites = Dict[GraphNode, Tuple[List[GraphNode], "Source"]]  # the targets of each node that writes
_live: list[RegionWrappers] = []  # the running checker's, looked up at each call: a region outlives its checker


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


def _source_of_node(node: GraphNode) -> Source:
    return Source([(_code(file, function), line) for file, line, function in stack_of(node) if is_user_path(file)])


def _source_of_write(write: GraphWrite, compilation: Compilation) -> Source:
    module = compilation.module_of(write.node)
    operation = "data" if write.rebinds else write.operation
    return Source(_source_of_node(write.node).frames, None if module is None else weakref.ref(module), operation)


@functools.lru_cache(maxsize=4096)
def _code(file: str, function: str) -> CodeType:
    return compile("", file, "exec").replace(co_name=function)


@dataclass(eq=False)
class Fault:
    """A fault is an overwrite inside a compiled graph. It keeps nothing of the graph alive."""

    culprit: Source
    victim: Source
    details: Read  # the parts of the finding that do not depend on the caller
    number: int | None = None  # if the write moves no version, its number in `graph_repairs`; values must differ

    def read(self, caller: Place) -> Read:
        place, write = self.victim.place(caller), self.culprit.write(caller)
        return replace(self.details, place=place, write=write, copy=id(self), versionless=self.number is not None)


@dataclass(eq=False)
class Region:
    """This holds what the backend made of one graph, with the repairs in it and the writes that it makes."""

    code: CodeType
    compiled: Callable[..., Any]
    faults: list[Fault] = field(default_factory=list)
    saved_inputs: dict[int, SavedInput] = field(default_factory=dict)  # by `SavedInput.number`
    inputs: dict[int, Source] = field(default_factory=dict)  # the first write to each input, by position
    statistics: dict[int, Source] = field(default_factory=dict)  # likewise, for running statistics
    attributes: Sequence[tuple[Tensor, Source]] = ()  # likewise, for an optimizer's weights, which are no inputs
    is_repaired: bool = False

    def run(self, *args: Any) -> Any:
        return _live[-1].run(self, args) if _live and not is_traced() else self.compiled(*args)


class RegionWrappers:
    """This class learns what each compiled region writes, and where."""

    def __init__(self, writes: Writes, can_repair: bool, on_unrepairable: Callable[[list[Read]], None]) -> None:
        self.has_left_one_unchecked = False  # a graph needed tracing again, which this torch does not allow
        self.loop = writes.loop
        self.writes = writes
        self.on_unrepairable = on_unrepairable
        self.repaired: list[CodeType] = []  # the functions whose compiled code must not outlive this checker
        self._can_repair = can_repair
        self._saves = writes.saves

    def install(self, replacements: Replacements) -> None:
        if not dynamo.has_compiler():
            return
        if dynamo.has_unchecked_code():
            self._saves.on_blind(_EARLIER)
        replacements.after_restoring(self._remove)
        dynamo.wrap_backends(replacements, self._compile)
        dynamo.show_methods_unwrapped(replacements)
        _live.append(self)

    def _remove(self) -> None:
        if self in _live:
            _live.remove(self)
        while self.repaired:
            dynamo.forget_compiled(self.repaired.pop())

    def _compile(self, compilation: Compilation) -> Callable[..., Any]:
        """Compile one graph, with repairs if it needs them, and return what Dynamo is to call in its place."""
        if compilation.is_backward:
            if self.repaired:
                self._saves.on_blind(_UNREPORTED)
            return compilation.run()
        try:
            found = summarize(compilation.graph)
            sources = {write: _source_of_write(write, compilation) for write in found.writes}
        except Exception:
            self._saves.on_blind(_UNREAD)
            return compilation.run()
        if found.may_hide_a_fault or found.may_save_a_written_input:
            self.has_left_one_unchecked |= not self._can_repair
            if not self._saves.may_repair():
                self._saves.on_blind(_UNTRACED)
        if found.has_own_kernels:
            self._saves.on_blind(_KERNELS)
        try:
            compiler = _Compiler(self, compilation)
            is_left = compilation.is_piece or not (self._can_repair and self._saves.may_repair())
            region = compiler.unchanged() if is_left else compiler.compile(found)
        except GradSafeError as error:
            return functools.partial(_raise, error)  # raised here, Dynamo would wrap it or fall back to eager
        if dynamo.is_uncompiled(compilation, region.compiled) and found.writes:
            by_node = {write.node: (write.targets, sources[write]) for write in found.writes if not write.statistics}
            around = functools.partial(_run_node, compilation.code, by_node)
            return functools.partial(_run_uncompiled, region.compiled, compilation.graph, around)
        for position, write in found.inputs.items():
            (region.statistics if write.statistics else region.inputs)[position] = sources[write]
        region.attributes = [(tensor, sources[write]) for tensor, write in found.attributes]
        if region.is_repaired:
            self.repaired.append(compilation.code)
        return region.run if found.inputs or found.attributes or region.is_repaired else region.compiled

    def run(self, region: Region, args: Sequence[Any]) -> Any:
        """Run a compiled region: copy what its writes will reach, and have its backward report the faults inside it."""
        with our_code():
            written = [(args[position], source) for position, source in region.inputs.items()]
            written += region.attributes
            written += [(args[at], source) for at, source in region.statistics.items() if self._may_be_read(args[at])]
            if written or region.is_repaired:
                caller = _outside(region.code, self.loop.running.here())
                writes = {source: source.write(caller) for source in {source for _, source in written}}
                targets = [(target, writes[source]) for target, source in written if isinstance(target, Tensor)]
        run = functools.partial(region.compiled, *args)
        if not region.is_repaired:
            return self.writes.run_compiled(targets, run) if written else run()

        kept: list[Kept] = []
        since, outer = next_number(), graph_repairs.collect_kept(kept)
        try:
            result = self.writes.run_compiled(targets, run)
        finally:
            graph_repairs.collect_kept(outer)
        with our_code():
            faults = [*region.faults, *_spoiled_inputs(region, args, kept)]
            changed = graph_repairs.take_changed() | {each.number for each in kept}
            for node in dynamo.nodes_made(since, [result, args]):
                node.register_hook(functools.partial(_report, faults, changed, caller))
        return result

    def _may_be_read(self, statistic: Tensor) -> bool:
        """Return whether a backward may read this running statistic, as only that of a norm in eval mode does."""
        return self._saves.holds_other_than_statistics(storage_key(statistic))


@dataclass(eq=False)
class _Compiler:
    """This class compiles one graph so that its backward reads what its forward used."""

    owner: RegionWrappers
    compilation: Compilation
    found: list[GraphFault] = field(default_factory=list)  # the faults that the latest `_attempt` found

    def unchanged(self) -> Region:
        return Region(self.compilation.code, self.compilation.run())

    def compile(self, graph: GraphSummary) -> Region:
        region = self._compile(graph)
        reason = _UNSAVED if graph.overwrites_unsaved else _IN_A_BRANCH if graph.writes_in_a_branch else ""
        for fault in region.faults:
            fault.details.stop_reason = fault.details.stop_reason or reason
        if graph.writes_in_a_branch:
            self.owner.writes.saves.on_blind(_BRANCHES)
        return region

    def _compile(self, graph: GraphSummary) -> Region:
        if graph.may_hide_a_fault:
            return self._retraced() or self._unchecked()
        try:
            if graph.may_save_a_written_input:
                return self._attempt(retraces=False)
            with dynamo.without_anomaly_warnings():
                return self.unchanged()
        except Exception as error:
            if IN_PLACE_ERROR in str(error):
                region = self._retraced()
                if region is not None and region.faults:  # suppress PyTorch's error only if we found its cause
                    return region
                raise
            if not graph.may_save_a_written_input or not dynamo.is_backend_failure(error):
                raise
        return self._unchecked()

    def _retraced(self) -> Region | None:
        """Compile with repairs. If the backend fails, report the faults that are certain, and return None."""
        try:
            return self._attempt(retraces=True)
        except Exception as error:
            if not dynamo.is_backend_failure(error):
                raise
        # A write that moves no version is not known to be a fault until it has run.
        faults = [fault for fault in self._faults() if fault.number is None]
        for fault in faults:
            fault.details.stop_reason = fault.details.stop_reason or _FAILED
        if faults:
            self.owner.repaired.append(self.compilation.code)
            caller = self.owner.loop.running.here()
            self.owner.on_unrepairable([fault.read(caller) for fault in faults])
        return None

    def _unchecked(self) -> Region:
        """Compile the graph unchanged, since our repairs may have caused the failure. If not, it fails again."""
        region = self.unchanged()
        self.owner.writes.saves.on_blind(_UNCHECKED)
        return region

    def _attempt(self, retraces: bool) -> Region:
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
        faults, by_number = self._faults(), {saved.number: saved for saved in saved_inputs}
        return Region(self.compilation.code, run, faults, by_number, is_repaired=bool(faults or by_number))

    def _ignores(self, write: GraphWrite) -> bool:
        is_ignored = self.owner.loop.is_ignored(_source_of_write(write, self.compilation).write(NOWHERE))
        if is_ignored:  # the next checker may not ignore it
            self.owner.repaired.append(self.compilation.code)
        return is_ignored

    def _faults(self) -> list[Fault]:
        faults = []
        for found in self.found:
            read = Read(NOWHERE, 0, found.tensor, copied_bytes=found.size, operation=found.needed_by)
            read.stop_reason, read.stock_raises = found.stop_reason, found.stock_raises or bool(found.stop_reason)
            culprit = _source_of_write(found.write, self.compilation)
            faults.append(Fault(culprit, _source_of_node(found.victim), read, found.number))
        return faults


def _run_uncompiled(run: Callable[..., Any], graph: Any, around: Callable[..., Any], *args: Any) -> Any:
    """Run a graph node by node. The wrappers would see its writes, but in generated code, not on a user's line."""
    return dynamo.run_by_node(graph, around, *args) if _live and not is_traced() else run(*args)


def _run_node(code: CodeType, writes: _NodeWrites, node: GraphNode, values: Any, run: Callable[[], Any]) -> Any:
    if name_of(node) == DATA_ATTRIBUTE:
        return values[node.args[0]].data  # through our wrapper of `.data`
    if node not in writes or not _live:
        return run()
    (nodes, source), owner = writes[node], _live[-1]
    with our_code():
        write = source.write(_outside(code, owner.loop.running.here()))
    targets = leaves([values[target] for target in nodes])
    return owner.writes.run_compiled([(target, write) for target in targets if isinstance(target, Tensor)], run)


def _spoiled_inputs(region: Region, args: Sequence[Any], kept: list[Kept]) -> list[Fault]:
    """Return the faults that the compiler made, by saving an overwritten input in place of a value derived from it."""
    sources = {**region.inputs, **region.statistics} if kept else {}
    culprits = {storage_key(args[position]): source for position, source in sources.items()}
    culprits.update((storage_key(tensor), source) for tensor, source in region.attributes)
    known = {line_of(fault.culprit.place(NOWHERE)) for fault in region.faults}
    faults = []
    for each in kept:
        saved, culprit = region.saved_inputs[each.number], culprits.get(storage_key(each.live))
        if culprit is not None and line_of(culprit.place(NOWHERE)) not in known:
            victim = saved.spoiled_user(each)
            if victim is not None:
                details = Read(NOWHERE, 0, saved.tensor, copied_bytes=saved.size)
                faults.append(Fault(culprit, _source_of_node(victim), details, each.number))
    return faults


def _report(faults: list[Fault], changed: set[int], caller: Place, *_: Any) -> None:
    """Report a region's faults after its backward, since the partitioner may put a comparison there."""
    if is_traced() or not _live:
        return
    with our_code():
        changed = changed | graph_repairs.take_changed()
        for fault in faults:
            if fault.number is None or fault.number in changed:
                _live[-1].loop.running.report(read := fault.read(caller))
                read.operation = fault.details.operation or read.operation  # the traced node says more


def _outside(code: CodeType, place: Place) -> Place:
    """Return a place without the frame of the compiled function, since the graph's nodes have more exact lines."""
    frames = place[0]
    is_compiled = bool(frames) and frames[0][0].co_filename == code.co_filename and frames[0][0].co_name == code.co_name
    return frames[is_compiled:], place[1]


def _raise(error: GradSafeError, *_: Any) -> Any:
    raise error
