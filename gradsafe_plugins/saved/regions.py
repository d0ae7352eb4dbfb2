"""This module wraps the graphs that torch.compile builds, since their writes call no wrapped function.

PyTorch calls the code that one such graph covers a compiled region. This module tells `writes.py` what each one writes.

NOTE [ Compiled regions ]

1. Each graph is read on its way from Dynamo to the backend. If it writes to an input, that write is made known before
   each call, and is then repaired like an eager one.
2. If it overwrites what it has saved itself, it is traced again so that its backward gets the earlier value
   (`_torch/retrace.py`). A hook on the region's backward node reports the fault.
3. If the partitioner saves an input that the graph overwrites, backward gets a copy (`_torch/partition.py`).
4. Any other graph is compiled once, unchanged. A repaired one is dropped from Dynamo's cache when the checker stops.

    @torch.compile
    def forward(x, queue):
        y = (x @ queue.clone()).tanh()    # inductor drops the clone, and saves `queue` itself
        queue.mul_(0.9)                   # 1 for what was saved before this call, 3 for the line above
        return y.add_(1)                  # 2

Of several writes to one storage, the first is named. A graph that overwrites what its own hook or `ctx` holds cannot be
repaired. After `.data = ...` in a graph, or under compiled autograd, the gradient is exact but there is no finding.
"""

from __future__ import annotations

import functools
from types import CodeType
from typing import Any, Callable, Sequence

from torch import Tensor

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins._torch import dynamo, graph_ops
from gradsafe_plugins._torch.compilers import is_traced
from gradsafe_plugins._torch.dynamo import Compilation
from gradsafe_plugins._torch.graph_ops import Kept
from gradsafe_plugins._torch.graphs import DATA_ATTRIBUTE, GraphNode, leaves, name_of, survey
from gradsafe_plugins._torch.sequence_numbers import next_number
from gradsafe_plugins._torch.tensors import storage_key
from gradsafe_plugins.errors import GradSafeError, our_code
from gradsafe_plugins.loop.events import Read, Write
from gradsafe_plugins.saved.region_repairs import Compiled, Fault, Repairer, Source, source_of_node, source_of_write
from gradsafe_plugins.saved.writes import Writes
from gradsafe_plugins.source.places import NOWHERE, Place, line_of

_EARLIER = "writes inside code that torch.compile had compiled before the checker started are not seen"
_UNREAD = "a torch.compile graph could not be read, so its writes are not seen"
_UNREPORTED = "under compiled autograd, an overwrite inside one torch.compile graph is repaired but not reported"
_UNTRACED = 'with on_violation="warn", silent overwrites inside one torch.compile graph are not looked for'
_KERNELS = "writes by a hand-written Triton kernel inside a torch.compile graph are not seen"

_live: list[RegionWrappers] = []  # a region outlives its checker, and serves the next one


class Region:
    """This stands in for a compiled graph that writes to its inputs, or that was repaired."""

    def __init__(self, code: CodeType, compiled: Compiled) -> None:
        self.code = code
        self.compiled = compiled
        self.inputs: dict[int, Source] = {}  # the first write to each input, by position
        self.statistics: dict[int, Source] = {}  # likewise, for running statistics
        self.attributes: list[tuple[Tensor, Source]] = []  # likewise, for an optimizer's weights, which are no inputs
        self.is_repaired = bool(compiled.faults or compiled.saved_inputs)

    def run(self, *args: Any) -> Any:
        return _live[-1].run(self, args) if _live and not is_traced() else self.compiled.run(*args)


class RegionWrappers:
    """This class learns what each compiled region writes, and where."""

    def __init__(self, writes: Writes, can_repair: bool, on_unrepairable: Callable[[list[Read]], None]) -> None:
        self.has_left_one_unchecked = False  # this torch could not trace some graph again
        self.loop = writes.loop
        self._can_repair = can_repair
        self._writes = writes
        self._saves = writes.saves
        self._on_unrepairable = on_unrepairable
        self._repaired: list[CodeType] = []

    @property
    def has_repairs(self) -> bool:
        return bool(self._repaired)

    def install(self, replacements: Replacements) -> None:
        if not dynamo.has_compiler():
            return
        if dynamo.has_unwatched_regions():
            self._saves.on_blind(_EARLIER)
        replacements.after_restoring(self._remove)
        dynamo.wrap_backends(replacements, self._compile)
        dynamo.show_methods_unwrapped(replacements)
        _live.append(self)

    def _remove(self) -> None:
        if self in _live:
            _live.remove(self)
        while self._repaired:
            dynamo.forget_compiled(self._repaired.pop())

    def _compile(self, compilation: Compilation) -> Callable[..., Any]:
        if compilation.is_backward:
            if self._repaired:
                self._saves.on_blind(_UNREPORTED)
            return compilation.run()
        try:
            found = survey(compilation.graph)
            sources = {write: source_of_write(write, compilation) for write in found.writes}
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
            stop = functools.partial(self._stop, compilation.code)
            ignores = functools.partial(self._ignores, compilation.code)
            repairer = Repairer(compilation, ignores, self._saves.on_blind, stop)
            is_left = compilation.is_piece or not (self._can_repair and self._saves.may_repair())
            compiled = Compiled(compilation.run()) if is_left else repairer.compile(found)
        except GradSafeError as error:
            return functools.partial(_raise, error)  # raised here, Dynamo would wrap it or fall back to eager
        if dynamo.is_uncompiled(compilation, compiled.run) and found.writes:
            by_node = {write.node: (write.targets, sources[write]) for write in found.writes if not write.statistics}
            around = functools.partial(_run_node, compilation.code, by_node)
            return functools.partial(_run_uncompiled, compiled.run, compilation.graph, around)
        region = Region(compilation.code, compiled)
        for position, write in found.inputs.items():
            (region.statistics if write.statistics else region.inputs)[position] = sources[write]
        region.attributes = [(tensor, sources[write]) for tensor, write in found.attributes]
        if region.is_repaired:
            self._repaired.append(compilation.code)
        return region.run if found.inputs or found.attributes or region.is_repaired else compiled.run

    def _ignores(self, code: CodeType, write: Write) -> bool:
        """Return whether a write is ignored. The next checker may differ, so such a graph is dropped at the end."""
        is_ignored = self.loop.is_ignored(write)
        if is_ignored:
            self._repaired.append(code)
        return is_ignored

    def _stop(self, code: CodeType, faults: list[Fault]) -> None:
        self._repaired.append(code)
        caller = self.loop.running.here()
        self._on_unrepairable([fault.read(caller) for fault in faults])

    def run(self, region: Region, args: Sequence[Any]) -> Any:
        with our_code():
            written = [(args[position], source) for position, source in region.inputs.items()]
            written += region.attributes
            written += [(args[at], source) for at, source in region.statistics.items() if self._may_be_read(args[at])]
            if written or region.is_repaired:
                caller = _outside(region.code, self.loop.running.here())
                writes = {source: source.write(caller) for source in {source for _, source in written}}
                targets = [(target, writes[source]) for target, source in written if isinstance(target, Tensor)]
        run = functools.partial(region.compiled.run, *args)
        if not region.is_repaired:
            return self._writes.run_compiled(targets, run) if written else run()

        kept: list[Kept] = []
        since, outer = next_number(), graph_ops.collect_kept(kept)
        try:
            result = self._writes.run_compiled(targets, run)
        finally:
            graph_ops.collect_kept(outer)
        with our_code():
            faults = [*region.compiled.faults, *_spoiled_inputs(region, args, kept)]
            changed = graph_ops.take_changed() | {each.number for each in kept}
            for node in dynamo.nodes_made(since, [result, args]):
                node.register_hook(functools.partial(_report, faults, changed, caller))
        return result

    def _may_be_read(self, statistic: Tensor) -> bool:
        """Return whether a backward may read this running statistic, as only that of a norm in eval mode does."""
        return self._saves.holds_other_than_statistics(storage_key(statistic))

    def run_write(self, code: CodeType, source: Source, targets: list[Any], run: Callable[[], Any]) -> Any:
        with our_code():
            write = source.write(_outside(code, self.loop.running.here()))
        return self._writes.run_compiled([(it, write) for it in leaves(targets) if isinstance(it, Tensor)], run)


def _run_uncompiled(run: Callable[..., Any], graph: Any, around: Callable[..., Any], *args: Any) -> Any:
    """Run a graph node by node. The wrappers would see its writes, but in generated code, not on a user's line."""
    return dynamo.run_by_node(graph, around, *args) if _live and not is_traced() else run(*args)


def _run_node(
    code: CodeType,
    writes: dict[GraphNode, tuple[list[GraphNode], Source]],
    node: GraphNode,
    values: dict[GraphNode, Any],
    run: Callable[[], Any],
) -> Any:
    if name_of(node) == DATA_ATTRIBUTE:
        return values[node.args[0]].data  # through our wrapper of `.data`
    if node not in writes or not _live:
        return run()
    targets, source = writes[node]
    return _live[-1].run_write(code, source, [values[target] for target in targets], run)


def _spoiled_inputs(region: Region, args: Sequence[Any], kept: list[Kept]) -> list[Fault]:
    """Return the compiler's own faults: it saved an input where the program saves a value made from it."""
    sources = {**region.inputs, **region.statistics} if kept else {}
    culprits = {storage_key(args[position]): source for position, source in sources.items()}
    culprits.update((storage_key(tensor), source) for tensor, source in region.attributes)
    known = {line_of(fault.culprit.place(NOWHERE)) for fault in region.compiled.faults}
    faults = []
    for each in kept:
        saved, culprit = region.compiled.saved_inputs[each.number], culprits.get(storage_key(each.live))
        if culprit is not None and line_of(culprit.place(NOWHERE)) not in known:
            victim = saved.spoiled_user(each)
            if victim is not None:
                details = Read(NOWHERE, 0, saved.tensor, copied_bytes=saved.size)
                faults.append(Fault(culprit, source_of_node(victim), details, each.number))
    return faults


def _report(faults: list[Fault], changed: set[int], caller: Place, *_: Any) -> None:
    """Report a region's faults after its backward, since the partitioner may put a comparison there."""
    if is_traced() or not _live:
        return
    with our_code():
        changed = changed | graph_ops.take_changed()
        for fault in faults:
            if fault.number is None or fault.number in changed:
                _live[-1].loop.running.report(read := fault.read(caller))
                read.operation = fault.details.operation or read.operation  # the traced node says more


def _outside(code: CodeType, place: Place) -> Place:
    """Drop the compiled frame. Its line is where the graph is called, and the graph's nodes know better."""
    frames = place[0]
    is_compiled = bool(frames) and frames[0][0].co_filename == code.co_filename and frames[0][0].co_name == code.co_name
    return frames[is_compiled:], place[1]


def _raise(error: GradSafeError, *_: Any) -> Any:
    raise error
