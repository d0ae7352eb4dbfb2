"""Compares each recomputation with its forward, by checksums.

NOTE [ Comparing a recomputation ]

1. Of a non-reentrant checkpoint, what it saves is compared. Of any other, what it and its modules return. A Function
   is a checkpoint if its forward and its backward get their outputs from the same function, and call no module more.
2. The tensors are judged in the order of the forward, and the first one that differs is the finding.
3. A kernel with atomics differs in its last bits, which is no finding. A `topk` or a rounding can blow that up, so
   once a checkpoint has shown such noise, only a large difference counts, and none after an index that differs.
4. A kernel may leave part of its output unfilled. So where a Function takes part, a difference must reach the end.
5. What is neither a finding nor a match is a blind spot. A repair stands only beside recomputations that match, so
   they are compared in every iteration once something has been repaired.

    y = checkpoint(dropout, x, preserve_rng_state=False)    # 1. the mask is summed
    y.sum().backward()                                      # 2. the new mask has other sums, so the run stops
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from gradsafe_plugins._torch.engine import FUNCTION_NODE, EngineCall, current_node
from gradsafe_plugins._torch.saved_tensors import may_be_written_by, saves_workspace
from gradsafe_plugins._torch.sums import are_alike, noise_of, sums_of
from gradsafe_plugins._torch.tensors import describe_as, parameter_behind, storage_key, without_overrides
from gradsafe_plugins.loop.events import Backward, Difference, Read
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.saved.callbacks import Call, Callback, Callbacks, Kind
from gradsafe_plugins.saved.checksums import Checksums, Comparison
from gradsafe_plugins.saved.records import Checksum, Saved
from gradsafe_plugins.saved.returns import Returns
from gradsafe_plugins.source.places import Line, Place, line_of

_UNCOMPARED = '{} recomputes part of the graph, which was not compared in this iteration (check_iters="all" does that)'
_UNDECIDED = "{} recomputed values that differ from its forward's, perhaps harmlessly"
_LARGE = 0.3  # of the norm. Dropout of a tenth, drawn again, moves its output by 0.45.


class Forward:
    """What a checkpoint's forward has left to compare with."""

    def __init__(self, returns: Returns | None = None) -> None:
        self.checksums: list[Checksum | None] = []  # of what it saved, or of its outputs
        self.callees: list[object] = []  # that returned those outputs
        self.returns = returns


class RecomputedValues:
    """Collects the comparisons of each recomputation, and judges them once the engine has returned."""

    def __init__(
        self, checksums: Checksums, callbacks: Callbacks, running: Running, on_blind: Callable[[str], None]
    ) -> None:
        self.is_on = False
        self._callbacks = callbacks
        self._checksums = checksums
        self._running = running
        self._on_blind = on_blind
        self._noisy: set[Line | None] = set()  # the lines of checkpoints
        self._excused: set[Line | None] = set()  # those at which a recomputation may begin to differ
        self._hand_written: weakref.WeakSet[type] = weakref.WeakSet()  # Functions that are known to be checkpoints

    def follow(self, code: Any) -> Returns | None:
        return Returns(code) if self._checksums.is_on else None

    def note_forward_save(self, forward: Forward, tensor: Tensor, place: Place) -> None:
        with without_overrides():
            is_weight = parameter_behind(tensor) is not None
            is_buffer = not (is_weight or tensor.requires_grad)
        sums = sums_of(tensor)
        forward.checksums.append(Checksum(sums, place, 0, is_buffer, is_weight) if sums else None)

    def note_outputs(self, callback: Callback, result: Any, returns: Returns | None, place: Place) -> None:
        callback.forward = forward = Forward(returns)
        for output in result if isinstance(result, tuple) else (result,):
            is_tensor = isinstance(output, Tensor)
            sums = sums_of(output) if is_tensor else None
            forward.checksums.append(Checksum(sums, place) if sums else None)
            forward.callees.append(returns.callees.get(storage_key(output)) if returns and is_tensor else None)

    def begin(self, call: Call) -> None:
        """The callback is known to be a checkpoint."""
        backward = self._running.current()
        if call.callback.forward is None:
            self._running.forbid_repairs(_UNCOMPARED.format(call.callback))
        elif backward is not None and call.compared is None:
            call.compared = {}
            backward.judges.append(functools.partial(self._judge, call))

    def note_save(self, call: Call, position: int, tensor: Tensor, saved: Saved) -> None:
        checksums = call.callback.forward.checksums
        if position < len(checksums) and not saved.ignored_by_backward:
            sums = saved.checksum.sums if saved.checksum else sums_of(tensor)
            self._compare(call, position, checksums[position], sums)

    def note_unpack(self, call: Call, position: int, saved: Saved) -> None:
        """What no node reads does not matter."""
        comparison, node = call.compared.get(position), current_node() if current_node else None
        if comparison is not None and not saved.ignored_by_backward:
            is_scratch = node is not None and (saves_workspace(type(node)) or may_be_written_by(node, saved.tensor))
            if not (is_scratch and comparison.checksum.is_buffer):
                comparison.reader = type(node)

    def note_nested_backward(self, call: Call, nested: EngineCall) -> None:
        """An output is known by its gradient, which a checkpoint passes on as it is."""
        forward, returns = call.callback.forward, call.returns
        given = zip(nested.outputs, nested.gradients)
        outputs = {call.gradients.index(id(it)): output for output, it in given if id(it) in call.gradients}
        if returns is not None:
            returns.stop()
        if not outputs or not self._is_checkpoint(call, outputs):
            return
        self.begin(call)
        if forward is None or call.compared is None:
            return
        if returns is not None and forward.returns is not None:
            for key, checksum in forward.returns.outputs.items():
                self._compare(call, key, checksum, key in returns.outputs and returns.outputs[key].sums)
        for position, output in outputs.items():
            self._compare(call, position, forward.checksums[position], isinstance(output, Tensor) and sums_of(output))
        for comparison in call.compared.values():
            comparison.reader = FUNCTION_NODE

    def _is_checkpoint(self, call: Call, outputs: dict[int, Any]) -> bool:
        """A surrogate gradient also builds a graph in backward, and a reversible block runs its modules twice."""
        forward, returns = call.callback.forward, call.returns
        if call.callback.kind is Kind.CHECKPOINT or not (returns and forward and forward.returns):
            return call.callback.kind is Kind.CHECKPOINT or call.function in self._hand_written
        callees = [(forward.callees[at], returns.callees.get(storage_key(it))) for at, it in outputs.items()]
        calls = forward.returns.calls
        if all(old is not None and old == new for old, new in callees) and not any(
            returns.calls[module] > count for module, count in calls.items()
        ):
            self._hand_written.add(call.function)
            return True
        return False

    def _compare(self, call: Call, key: object, checksum: Checksum | None, sums: Any) -> None:
        backward = self._running.current()
        if checksum is not None and sums and backward is not None:
            call.compared[key] = comparison = Comparison(checksum, sums)
            backward.comparisons.append(comparison)

    def note_failure(self, call: Call, error: Exception, recomputed: dict[int, Saved]) -> None:
        """A non-reentrant recomputation has raised, or PyTorch has refused it. It names tensors only by position."""
        backward, callback = self._running.current(), call.callback
        comparisons = (call.compared or {}).values()
        first = next((it for it in comparisons if not are_alike(it.checksum.sums, it.sums)), None)
        if backward is not None and first is not None:
            backward.differences.append(self._difference(call, first))
        elif backward is not None and type(error).__name__ == "CheckpointError":
            position = re.search(r"position (\d+)", str(error))
            saved = recomputed.get(int(position[1])) if position else None
            read = Read(saved.place if saved else callback.place, callback.event, "", call.suspect)
            backward.differences.append(Difference(callback.place, read, "saved other tensors than its forward"))

    def _judge(self, call: Call, backward: Backward) -> None:
        comparisons = [comparison for comparison in call.compared.values() if comparison.reader is not None]
        call.is_reproduced = bool(comparisons) and not any(comparison.change for comparison in comparisons)
        first, is_certain = self._first_difference(comparisons, line_of(call.callback.place))
        difference = first and is_certain and _reaches_the_end(comparisons) and self._difference(call, first)
        if difference and call.callback.may_differ:  # only its first few recomputations show why
            self._excused.add(line_of(difference.first.place))
        if difference and line_of(difference.first.place) not in self._excused:
            backward.differences.append(difference)
        elif first is not None:
            self._on_blind(_UNDECIDED.format(call.callback))
            self._running.forbid_repairs(_UNDECIDED.format(call.callback))
        for reason in () if call.is_reproduced else call.doubts:
            self._running.forbid_repairs(reason)
        call.compared.clear()

    def _first_difference(self, comparisons: list[Comparison], line: Line | None) -> tuple[Comparison | None, bool]:
        """Also return whether noise cannot explain it."""
        changed = [comparison for comparison in comparisons if comparison.change]
        # The coarsest type bounds the noise of all, since autocast mixes them.
        noise = max(noise_of(comparison.sums) for comparison in comparisons) if changed else 0.0
        doubtful = None
        for comparison in changed:
            dtype = comparison.sums[0][0].dtype
            if not are_alike(comparison.checksum.sums, comparison.sums):
                return comparison, True
            if comparison.change <= noise:
                self._noisy.add(line)
            elif math.isnan(comparison.change):  # it lies otherwise in memory
                doubtful = doubtful or comparison
            elif line not in self._noisy or (dtype.is_floating_point and comparison.change > _LARGE):
                return comparison, True
            else:
                doubtful = doubtful or comparison
                if not dtype.is_floating_point and dtype != torch.bool:
                    break
        return doubtful, False

    def _difference(self, call: Call, first: Comparison) -> Difference:
        old, new = (describe_as(sums[0][0].dtype, sums[0][0].shape) for sums in (first.checksum.sums, first.sums))
        detail = "computed other values than its forward" if old == new else f"gave {new} where its forward gave {old}"
        read = first.read(call.suspect or self._callbacks.suspect_for(call), "")
        read.operation = None if first.reader is FUNCTION_NODE else read.operation
        return Difference(call.callback.place, read, detail)


def _reaches_the_end(comparisons: Sequence[Comparison]) -> bool:
    """Memory that a kernel has left unfilled differs too, but what is computed after it does not."""
    readers = [comparison.reader or object for comparison in comparisons]
    grouped = [at for at, reader in enumerate(readers) if "GroupedMm" in reader.__name__]
    if not grouped and not any(issubclass(reader, FUNCTION_NODE) for reader in readers):
        return True
    later = [
        comparison
        for comparison, reader in list(zip(comparisons, readers))[grouped[-1] + 1 if grouped else 0 :]
        if not (comparison.checksum.is_weight or (comparison.checksum.is_buffer and issubclass(reader, FUNCTION_NODE)))
    ]
    floats = [at for at, comparison in enumerate(later) if not comparison.checksum.is_buffer]
    tail = later[floats[-1] if floats else 0 :]
    return any(it.change for it in tail) or any(it.change and it.checksum.is_weight for it in comparisons)
