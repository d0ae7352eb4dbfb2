"""Compares each recomputation with its forward, by checksums.

NOTE [ Comparing a recomputation ]

1. Of a non-reentrant checkpoint, what it saves is compared; of any other, what it and the calls in it return. A
   Function is a checkpoint if its forward and its backward get their outputs from the same call. In any other Function
   that recomputes, only a call that gives other values for the same arguments counts.
2. The tensors are judged in the order of the forward, and the first one that differs is the finding.
3. A kernel with atomics differs in its last bits, which is no finding. A `topk` or a rounding can blow that up, so
   once a checkpoint has shown such noise, only a large difference counts, and none after an index or a shape differs.
4. A kernel may leave part of its output unfilled. Where that can be, a difference must reach the end.
5. What is neither a finding nor a match is a blind spot. A repair stands only beside recomputations that match, so
   they are compared in every iteration once something has been repaired.

    y = checkpoint(dropout, x, preserve_rng_state=False)    # 1. the mask is summed
    y.sum().backward()                                      # 2. the new mask has other sums, so the run stops
"""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import torch
from torch import Tensor

from gradsafe_plugins._torch.dynamo import COMPILED_NODE
from gradsafe_plugins._torch.engine import FUNCTION_NODE, EngineCall, current_node
from gradsafe_plugins._torch.saved_tensors import may_be_written_by, saves_workspace
from gradsafe_plugins._torch.sums import Sums, are_alike, sums_of
from gradsafe_plugins._torch.tensors import describe_as, parameter_behind, storage_key, without_overrides
from gradsafe_plugins.loop.events import Backward, Difference, Read
from gradsafe_plugins.loop.running import Running
from gradsafe_plugins.saved.callbacks import Call, Callback, Callbacks, Kind
from gradsafe_plugins.saved.checksums import Comparison
from gradsafe_plugins.saved.differences import Recomputed, judge_checkpoint, judge_other
from gradsafe_plugins.saved.records import Checksum, Saved
from gradsafe_plugins.saved.returns import Returns
from gradsafe_plugins.source.places import NOWHERE, Line, Place, line_of

_UNCOMPARED = '{} recomputes part of the graph, which was not compared in this iteration (check_iters="all" does that)'
_UNDECIDED = "{} recomputed values that differ from its forward's, perhaps only by rounding or in padding"
_OTHER_SHAPE = "gave {new} where its forward gave {old}"


class Forward:
    """What a checkpoint's forward has left to compare with."""

    def __init__(self, returns: Returns | None = None) -> None:
        self.checksums: list[Checksum | None] = []  # of what it saved, or of its outputs
        self.callees: list[object] = []  # that returned those outputs
        self.returns = returns


class RecomputedValues:
    """Collects the comparisons of each recomputation, and judges them once the engine has returned."""

    def __init__(self, callbacks: Callbacks, running: Running, on_blind: Callable[[str], None]) -> None:
        self.is_on = False
        self._callbacks = callbacks
        self._running = running
        self._on_blind = on_blind
        self._noisy: set[Line | None] = set()  # the lines of checkpoints
        self._excused: set[Line | None] = set()  # those at which a recomputation may begin to differ

    def note_forward_save(self, forward: Forward, tensor: Tensor, place: Place) -> None:
        with without_overrides():
            is_weight = parameter_behind(tensor) is not None
            is_buffer = not (is_weight or tensor.requires_grad)
        sums = sums_of(tensor)
        forward.checksums.append(Checksum(sums, place, 0, is_buffer, is_weight) if sums else None)

    def note_outputs(self, callback: Callback, result: Any, returns: Returns, place: Place) -> None:
        callback.forward = forward = Forward(returns)
        for output in result if isinstance(result, tuple) else (result,):
            is_tensor = isinstance(output, Tensor)
            sums = sums_of(output) if is_tensor else None
            forward.checksums.append(Checksum(sums, place) if sums else None)
            forward.callees.append(returns.callees.get(storage_key(output)) if is_tensor else None)

    def note_repacked(self, before: Sums, tensor: Tensor) -> None:
        """Someone else's hooks may compress a checkpoint's input, and hand back other values on purpose."""
        backward, comparison = self._running.current(), self._compare(Checksum(before, NOWHERE), sums_of(tensor))
        if backward is not None and comparison is not None:
            backward.repacked.append(comparison)

    def begin(self, call: Call) -> None:
        """A non-reentrant recomputation begins."""
        if self._can_compare(call):
            self._judge_later(call, functools.partial(_saved_in, call), is_checkpoint=True)

    def note_save(self, call: Call, position: int, tensor: Tensor, saved: Saved) -> None:
        checksums = call.callback.forward.checksums
        if position < len(checksums) and not saved.ignored_by_backward:
            sums = saved.checksum.sums if saved.checksum else sums_of(tensor)
            if comparison := self._compare(checksums[position], sums):
                call.compared[position] = comparison

    def note_unpack(self, call: Call, position: int, saved: Saved) -> None:
        """What no node reads does not matter."""
        comparison, node = call.compared.get(position), current_node() if current_node else None
        if comparison is not None and not saved.ignored_by_backward:
            is_scratch = node is not None and (saves_workspace(type(node)) or may_be_written_by(node, saved.tensor))
            if not (is_scratch and comparison.checksum.is_buffer):
                comparison.reader = type(node)

    def note_failure(self, call: Call, error: Exception, recomputed: dict[int, Saved]) -> None:
        """A non-reentrant recomputation has raised, or PyTorch has refused it. It names tensors only by position."""
        first = next((it for it in map(_recomputed, (call.compared or {}).values()) if it.mismatch), None)
        if first is None and type(error).__name__ == "CheckpointError":
            position = re.search(r"position (\d+)", str(error))
            saved = recomputed.get(int(position[1])) if position else None
            read = Read(saved.place if saved else call.callback.place, 0, "")
            first = Recomputed(read, mismatch="saved other tensors than its forward")
        backward = self._running.current()
        if first is not None and backward is not None:
            backward.differences.append(self._difference(call, first))

    def note_nested_backward(self, call: Call, nested: EngineCall) -> None:
        """An output is known by its gradient, which a checkpoint passes on as it is."""
        call.has_nested_backward = True
        outputs: dict[int, Any] = {}
        for identity in set(call.gradients):  # a sum hands one gradient to several
            positions = [at for at, received in enumerate(call.gradients) if received == identity]
            found = [output for output, it in zip(nested.outputs, nested.gradients) if id(it) == identity]
            outputs.update(zip(positions, found) if len(positions) == len(found) else ())
        if call.returns is None or call.compared is not None or not outputs or not _is_checkpoint(call, outputs):
            return
        call.returns.stop()
        forward, tensors = call.callback.forward, self._returned_in(call)
        for position, output in sorted(outputs.items()):
            if comparison := self._compare(forward.checksums[position], isinstance(output, Tensor) and sums_of(output)):
                tensors.append(_recomputed(comparison, is_at_end=True))
        self._judge_later(call, lambda: tensors, is_checkpoint=True)

    def end(self, call: Call) -> None:
        """The backward of a Function that recomputes has returned."""
        if call.returns is not None:
            call.returns.stop()
        if call.has_nested_backward and call.compared is None and self._can_compare(call):
            tensors = self._returned_in(call)
            self._judge_later(call, lambda: tensors, is_checkpoint=False)
        call.returns = None

    def _can_compare(self, call: Call) -> bool:
        forward = call.callback.forward
        if forward is None or (forward.returns and not (forward.returns.is_followed and call.returns.is_followed)):
            self._running.forbid_repairs(_UNCOMPARED.format(call.callback))
            return False
        return True

    def _returned_in(self, call: Call) -> list[Recomputed]:
        first, second = call.callback.forward.returns, call.returns
        has_other_module = any(it.is_trainable for key, it in second.outputs.items() if key[0] not in first.calls)
        call.callback.may_differ |= first.has_nested_tensors  # without gradients, a transformer drops its padding
        tensors = []
        for key, old in first.outputs.items():
            new, read = second.outputs.get(key), Read(old.place, 0, old.tensor)
            if new is None:  # a cache may have been filled meanwhile
                if old.is_trainable and has_other_module and key[0] not in second.calls:
                    tensors.append(Recomputed(read, mismatch="ran another module than its forward"))
            elif old.shapes != new.shapes:
                detail = _OTHER_SHAPE.format(old=old.tensor, new=new.tensor)
                tensors.append(Recomputed(read, mismatch=detail if old.tensor != new.tensor else "gave other shapes"))
            elif old.sums and (values := self._compare(Checksum(old.sums, old.place), new.sums)):
                before = Checksum(old.inputs, old.place) if old.inputs and old.options == new.options else None
                inputs, is_aside = self._compare(before, new.inputs), not new.requires_grad
                tensors.append(Recomputed(read, values, "", second.may_be_unfilled, False, is_aside, inputs))
        return tensors

    def _compare(self, checksum: Checksum | None, sums: Sums | bool | None) -> Comparison | None:
        backward = self._running.current()
        if not checksum or not isinstance(sums, list) or not sums or backward is None:
            return None
        backward.comparisons.append(comparison := Comparison(checksum, sums))
        return comparison

    def _judge_later(self, call: Call, tensors: Callable[[], list[Recomputed]], is_checkpoint: bool) -> None:
        backward = self._running.current()
        if backward is not None:
            call.compared, call.is_being_compared = {}, True
            backward.judges.append(functools.partial(self._judge, call, tensors, is_checkpoint))

    def _judge(
        self, call: Call, collect: Callable[[], list[Recomputed]], is_checkpoint: bool, backward: Backward
    ) -> None:
        tensors, line = collect(), line_of(call.callback.place)
        is_noisy, has_suspect = line in self._noisy, call.suspect is not None
        verdict = (
            judge_checkpoint(tensors, call.noise, is_noisy, has_suspect) if is_checkpoint else judge_other(tensors)
        )
        self._noisy.update([line] * verdict.is_noisy)
        call.is_reproduced = is_checkpoint and bool(tensors) and not any(tensor.change for tensor in tensors)
        call.is_being_compared = False
        call.compared.clear()
        difference = verdict.first and self._difference(call, verdict.first)
        is_excused = difference and (call.callback.may_differ or any(it.change for it in backward.repacked))
        if difference and is_excused:  # only its first few recomputations may show why
            self._excused.add(line_of(difference.first.place))
        if difference and line_of(difference.first.place) not in self._excused:
            backward.differences.append(difference)
        elif verdict.is_in_doubt:
            self._running.forbid_repairs(_UNDECIDED.format(call.callback))
            if is_checkpoint:
                self._on_blind(_UNDECIDED.format(call.callback))
        for reason in () if call.is_reproduced else call.doubts:
            self._running.forbid_repairs(reason)

    def _difference(self, call: Call, first: Recomputed) -> Difference:
        first.read.write = call.suspect or self._callbacks.suspect_for(call)
        return Difference(call.callback.place, first.read, first.mismatch or "computed other values than its forward")


def _is_checkpoint(call: Call, outputs: dict[int, Any]) -> bool:
    """A surrogate gradient also builds a graph in backward, and an implicit layer runs its modules more often."""
    forward, returns = call.callback.forward, call.returns
    callees = ((forward.callees[at], returns.callees.get(storage_key(it))) for at, it in outputs.items())
    return call.callback.kind is Kind.CHECKPOINT or (
        all(old is not None and old == new for old, new in callees)
        and all(returns.calls[key] in (0, count) for key, count in forward.returns.calls.items())
    )


def _recomputed(values: Comparison, may_be_unfilled: bool = False, is_at_end: bool = False) -> Recomputed:
    read = values.read(None, "")
    if are_alike(values.checksum.sums, values.sums):
        return Recomputed(read, values, "", may_be_unfilled, is_at_end)
    old = values.checksum.sums[0][0]
    return Recomputed(read, mismatch=_OTHER_SHAPE.format(old=describe_as(old.dtype, old.shape), new=read.tensor))


def _saved_in(call: Call) -> list[Recomputed]:
    """Only a Function or a grouped product leaves memory unfilled, and never that of a weight or a mask."""
    read = [it for it in call.compared.values() if it.reader is not None and not _may_be_statistic(it)]
    if not any(comparison.change for comparison in read):
        return [_recomputed(comparison) for comparison in read[:1]]
    by_function = [issubclass(comparison.reader, FUNCTION_NODE) for comparison in read]
    grouped = next((at for at, it in enumerate(read) if "GroupedMm" in it.reader.__name__), len(read))
    activations = [at for at, it in enumerate(read) if not (it.checksum.is_weight or it.checksum.is_buffer)]
    # The padding of a grouped product passes through the operations after it.
    last = activations[-1] if activations and grouped == len(read) else None
    tensors = []
    for at, comparison in enumerate(read):
        checksum, is_mask = comparison.checksum, comparison.sums[0][0].dtype == torch.bool
        is_filled = checksum.is_weight or is_mask or (checksum.is_buffer and not by_function[at])
        tensors.append(_recomputed(comparison, (at >= grouped or any(by_function)) and not is_filled, at == last))
    return tensors


def _may_be_statistic(comparison: Comparison) -> bool:
    """Compiled code saves the running statistics of a norm, which move twice."""
    is_compiled = comparison.reader is not None and comparison.reader.__name__ == COMPILED_NODE
    return is_compiled and comparison.checksum.is_buffer and len(comparison.sums[0][0].shape) == 1
