"""This module compares each recomputation with its forward, by checksums. The wrappers of checkpoints call it.

NOTE [ Comparing a recomputation ]

1. A non-reentrant checkpoint is compared by what it saves, and any other by what it and the calls in it return. A
   Function is a checkpoint if its forward and its backward get their outputs from the same call. In any other Function
   that recomputes, only a call that gives other values for the same arguments counts.
2. The tensors are judged in the order of the forward, and the first one that differs is the finding.
3. A kernel with atomics differs in its last bits, which is no finding. A `topk` or a rounding can blow that up, so
   once a checkpoint has shown such noise, only a large difference counts, and none after an index or a shape differs.
4. A kernel may leave part of its output unfilled. Where that is possible, a difference counts only if the last
   tensor differs too.
5. What is neither a finding nor a match is a blind spot. A repair is kept only if all recomputations match, so
   they are compared in every iteration once something has been repaired.

A Function's forward saves nothing, so what its calls return is taken from Python's profiler hook. A hook on modules or
a function mode would change what PyTorch runs.

    y = checkpoint(dropout, x, preserve_rng_state=False)    # 1. the mask is summed
    y.sum().backward()                                      # 2. the new mask has other sums, so the run stops
"""

from __future__ import annotations

import functools
import math
import re
import sys
import threading
from collections import Counter
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple, Sequence, Sized

import torch
from torch import Tensor
from torch.nn import functional

from gradsafe_plugins._torch.dynamo import COMPILED_NODE
from gradsafe_plugins._torch.engine import FUNCTION_NODE, EngineCall, current_node
from gradsafe_plugins._torch.modules import MODULE_CALL, own_parameters
from gradsafe_plugins._torch.saved_tensors import may_be_written_by, saves_workspace
from gradsafe_plugins._torch.sums import NEGLIGIBLE, Sums, are_alike, noise_of, sums_of
from gradsafe_plugins._torch.tensors import describe, describe_as, parameter_behind, storage_key, without_overrides
from gradsafe_plugins.errors import raise_as_ours
from gradsafe_plugins.loop.events import Backward, Difference, Read
from gradsafe_plugins.saved.callbacks import Call, Callback, Callbacks, Kind
from gradsafe_plugins.saved.checksums import Comparison
from gradsafe_plugins.saved.records import Checksum, Saved, tensors_among
from gradsafe_plugins.source.places import NOWHERE, SAVE_DEPTH, Line, Place, here, is_own_frame, is_user_frame, line_of

_UNCOMPARED = '{} recomputes part of the graph, which was not compared in this iteration (check_iters="all" does that)'
_UNDECIDED = "{} recomputed values that differ from its forward's, perhaps only by rounding or in padding"
_OTHER_SHAPE = "gave {new} where its forward gave {old}"
_LARGE = 0.3  # a fraction of the norm. Dropout of a tenth, drawn again, moves its output by 0.45.
_COARSE = 0.01  # with such noise, as in half precision, scores tie so often that indices differ before anything else
_UNFILLING = ("empty", "new_empty", "_grouped_mm", "apply")  # what these return may be partly unfilled


class Recomputed(NamedTuple):
    """This is one tensor of a recomputation, with a comparison of its values or a `mismatch` that needs none."""

    read: Read
    values: Comparison | None = None
    mismatch: str = ""  # set if it has another shape, or comes from another module
    may_be_unfilled: bool = False
    is_at_end: bool = False  # it is an output or the last activation, which unfilled memory does not reach
    is_aside: bool = False  # it needs no gradient, and may be only for a log
    inputs: Comparison | None = None  # compares the arguments of the call that returned it

    @property
    def change(self) -> float:
        return math.inf if self.values is None else self.values.change


class Forward:
    """This holds the checksums of a checkpoint's forward, with which its recomputation is compared."""

    def __init__(self, returns: Returns | None = None) -> None:
        self.checksums: list[Checksum | None] = []  # one for each tensor that it saved, or for each output
        self.callees: list[object] = []  # the calls that returned those outputs
        self.returns = returns


class RecomputedValues:
    """This class collects the comparisons of each recomputation, and judges them once the engine has returned."""

    def __init__(self, callbacks: Callbacks) -> None:
        self.is_on = False
        self._callbacks = callbacks
        self._running = callbacks.loop.running
        self._noisy: set[Line | None] = set()  # the lines of the checkpoints that have shown noise
        self._excused: set[Line | None] = set()  # the lines at which a recomputation may begin to differ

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
        """Compare what someone else's hooks hand back, since they may compress a checkpoint's input on purpose."""
        backward, comparison = self._running.current(), self._compare(Checksum(before, NOWHERE), sums_of(tensor))
        if backward is not None and comparison is not None:
            backward.repacked.append(comparison)

    def begin(self, call: Call) -> None:
        """Start comparing a non-reentrant recomputation."""
        if self._can_compare(call):
            self._judge_later(call, functools.partial(_saved_in, call), is_checkpoint=True)

    def note_save(self, call: Call, position: int, tensor: Tensor, saved: Saved) -> None:
        checksums = call.callback.forward.checksums
        if position < len(checksums) and not saved.ignored_by_backward:
            sums = saved.checksum.sums if saved.checksum else sums_of(tensor)
            if comparison := self._compare(checksums[position], sums):
                call.compared[position] = comparison

    def note_unpack(self, call: Call, position: int, saved: Saved) -> None:
        """Note which node reads a recomputed tensor. One that no node reads does not matter."""
        comparison, node = call.compared.get(position), current_node() if current_node else None
        if comparison is not None and not saved.ignored_by_backward:
            is_scratch = node is not None and (saves_workspace(type(node)) or may_be_written_by(node, saved.tensor))
            if not (is_scratch and comparison.checksum.is_buffer):
                comparison.node_type = type(node)

    def note_failure(self, call: Call, error: Exception, recomputed: dict[int, Saved]) -> None:
        """Explain why a non-reentrant recomputation raised, or was refused. PyTorch names only a tensor's position."""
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
        """Compare the recomputed outputs. Each is matched to its position by its gradient, which is passed on as is."""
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
        """Finish comparing a Function that recomputes, once its backward has returned."""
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
        """Pair what each call returned in the forward with what it returned in the recomputation."""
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
            backward.final_checks.append(functools.partial(self._judge, call, tensors, is_checkpoint))

    def _judge(self, call: Call, find: Callable[[], list[Recomputed]], is_checkpoint: bool, backward: Backward) -> None:
        """Report the first tensor that differs in a recomputation, or forbid repairs if the comparison is unclear."""
        tensors = find()
        first, is_undecided = self._first_in_checkpoint(call, tensors) if is_checkpoint else _first_in_other(tensors)
        call.is_reproduced = is_checkpoint and bool(tensors) and not any(tensor.change for tensor in tensors)
        call.is_being_compared = False
        call.compared.clear()
        difference = first and self._difference(call, first)
        if difference and (call.callback.may_differ or any(it.change for it in backward.repacked)):
            self._excused.add(line_of(difference.first.place))  # for good: later runs may not show the cause
        if difference and line_of(difference.first.place) not in self._excused:
            backward.differences.append(difference)
        elif is_undecided:
            self._running.forbid_repairs(_UNDECIDED.format(call.callback))
            if is_checkpoint:
                self._callbacks.saves.on_blind(_UNDECIDED.format(call.callback))
        for reason in () if call.is_reproduced else call.reasons_to_stop:
            self._running.forbid_repairs(reason)

    def _first_in_checkpoint(self, call: Call, tensors: Sequence[Recomputed]) -> tuple[Recomputed | None, bool]:
        """Return the first tensor that differs by more than noise, and whether the values fail to match at all."""
        changed, line = [tensor for tensor in tensors if tensor.change], line_of(call.callback.place)
        # The coarsest type bounds the noise of all, since autocast mixes them.
        values = [tensor.values for tensor in tensors if changed and tensor.values]
        noise = max([call.noise, *(noise_of(it.checksum.sums + it.sums) for it in values)])
        reaches_the_end = any(tensor.is_at_end for tensor in changed)
        if any(tensor.is_at_end for tensor in tensors) and not reaches_the_end:
            changed = [tensor for tensor in changed if not (tensor.is_aside or math.isnan(tensor.change))]
        for tensor in changed:
            dtype = tensor.values.sums[0][0].dtype if tensor.values else torch.long
            is_index = not dtype.is_floating_point and dtype != torch.bool
            # A norm magnifies the noise in its input.
            if tensor.change <= noise or (tensor.inputs is not None and 0 < tensor.inputs.change <= noise):
                self._noisy.add(line)
            is_noisy = line in self._noisy
            if not tensor.change > noise or (tensor.may_be_unfilled and not reaches_the_end):
                continue
            if tensor.values and is_index and noise > _COARSE and call.suspect is None:
                break
            if is_noisy and tensor.inputs and tensor.inputs.change > _LARGE:  # other indices selected these inputs
                break
            if not is_noisy or (dtype.is_floating_point and tensor.change > _LARGE):
                return tensor, True
            if is_index:
                break
        # Even a tiny change in an output is no match: behind LayerScale, a new dropout mask moves only the last bits.
        has_output = any(it.is_at_end and it.values is not None and it.values.node_type is None for it in changed)
        return None, has_output or not all(tensor.change <= NEGLIGIBLE for tensor in changed)

    def _difference(self, call: Call, first: Recomputed) -> Difference:
        first.read.write = call.suspect or self._callbacks.suspect_for(call)
        return Difference(call.callback.place, first.read, first.mismatch or "computed other values than its forward")


def _first_in_other(tensors: Sequence[Recomputed]) -> tuple[Recomputed | None, bool]:
    """Judge a Function that may run its modules on other inputs in backward, as a reversible or implicit layer does."""
    for tensor in tensors:
        is_comparable = tensor.values and tensor.inputs is not None and tensor.inputs.change <= NEGLIGIBLE
        if is_comparable and tensor.change > _LARGE and not (tensor.may_be_unfilled or tensor.is_aside):
            return tensor, True
    return None, not all(tensor.change <= NEGLIGIBLE for tensor in tensors)


def _is_checkpoint(call: Call, outputs: dict[int, Any]) -> bool:
    """Tell a checkpoint from a surrogate gradient or an implicit layer, which also build a graph in backward."""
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
    """Return the tensors that a non-reentrant recomputation saved, as far as a node has read them."""
    read = [it for it in call.compared.values() if it.node_type is not None and not _may_be_statistic(it)]
    if not any(comparison.change for comparison in read):
        return [_recomputed(comparison) for comparison in read[:1]]
    # Only a Function or a grouped product leaves memory unfilled, and never that of a weight or a mask.
    by_function = [issubclass(comparison.node_type, FUNCTION_NODE) for comparison in read]
    grouped = next((at for at, it in enumerate(read) if "GroupedMm" in it.node_type.__name__), len(read))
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
    """Return whether compiled code may have saved this as a norm's running statistic, which moves twice."""
    is_compiled = comparison.node_type is not None and comparison.node_type.__name__ == COMPILED_NODE
    return is_compiled and comparison.checksum.is_buffer and len(comparison.sums[0][0].shape) == 1


class Returned(NamedTuple):
    """This describes the result of one call. The program's own functions get no sums, only shapes."""

    place: Place
    shapes: tuple[object, ...]
    tensor: str = ""  # the type and shape of the first tensor
    sums: Sums | None = None  # the sums of that tensor
    requires_grad: bool = False
    inputs: Sums | None = None  # the sums of all its tensor arguments
    options: object = None  # its other arguments
    is_trainable: bool = False  # it is a module with trainable parameters of its own


class _Thread(threading.local):
    following: tuple[Returns, ...] = ()


_thread = _Thread()


class Returns:
    """This class collects what modules, `torch.nn.functional` and the program's functions return, until `stop`."""

    def __init__(self, code: CodeType | None, running: Sized) -> None:
        self.running, self.depth = running, len(running)  # the callbacks that a backward is running on this thread
        self.outputs: dict[tuple[object, int], Returned] = {}  # by a module's id or a call site, and a call's number
        self.calls: Counter[object] = Counter()
        self.callees: dict[int, object] = {}  # by the key of a storage: the function that returned it to `code`
        self.may_be_unfilled = self.has_nested_tensors = False
        self.code = code
        self.is_followed = sys.getprofile() in (None, _on_event)  # do not displace a profiler
        if self.is_followed:
            _thread.following += (self,)
            sys.setprofile(_on_event)

    def stop(self) -> None:
        _thread.following = tuple(returns for returns in _thread.following if returns is not self)
        if not _thread.following and sys.getprofile() is _on_event:
            sys.setprofile(None)


def _on_event(frame: FrameType, event: str, result: Any) -> None:
    """Handle an event of Python's profiler: a call that returns tensors, or one that may leave memory unfilled."""
    if event == "return":
        if result is not None and (issubclass(type(result), (Tensor, tuple)) or type(result) in (list, dict)):
            try:
                _on_return(frame, result)
            except Exception as error:
                raise_as_ours(error)
    elif event == "c_call" and result.__name__.startswith(_UNFILLING) and not is_own_frame(frame):
        for returns in _thread.following:
            returns.may_be_unfilled = True


def _on_return(frame: FrameType, result: Any) -> None:
    code, caller = frame.f_code, frame.f_back
    is_module = code is MODULE_CALL
    if caller is None or not (is_module or is_user_frame(caller)):
        return
    tensors = tensors_among([result])
    # Leave out another checkpoint that recomputes, as an outer one does when a Function asks for its saved tensors.
    following = [returns for returns in _thread.following if len(returns.running) <= returns.depth]
    if not (tensors and following):
        return
    with without_overrides():
        is_nested = any(getattr(tensor, "is_nested", False) for tensor in tensors)
    for returns in following:
        returns.has_nested_tensors |= is_nested and not torch.is_grad_enabled()
        if caller.f_code is returns.code:
            callee = code, type(frame.f_locals.get("self")), _arguments_of(frame)[1]
            returns.callees.update((storage_key(tensor), callee) for tensor in tensors)
    is_summed = is_module or frame.f_globals is vars(functional)
    if is_nested or not (is_summed or is_user_frame(frame)):
        return
    module: Any = frame.f_locals["self"] if is_module else None
    with without_overrides():
        place = here(SAVE_DEPTH, frame if is_summed else caller)
        returned = Returned(place, tuple(tensor.shape for tensor in tensors), describe(tensors[0]))
        if is_summed:
            given, options = _arguments_of(frame)
            inputs = [part for tensor in given for part in sums_of(tensor) or ()]
            is_trainable = is_module and any(weight.requires_grad for weight in own_parameters(module))
            details = sums_of(tensors[0]), tensors[0].requires_grad, inputs, options, is_trainable
            returned = Returned(place, returned.shapes, returned.tensor, *details)
    key = id(module) if is_module else (code, caller.f_code, caller.f_lasti)
    for returns in following:
        returns.calls[key] += 1
        returns.outputs[key, returns.calls[key]] = returned


def _arguments_of(frame: FrameType) -> tuple[list[Tensor], object]:
    """Return a call's tensor arguments, and its numbers, flags and strings."""
    code, variables = frame.f_code, frame.f_locals
    names = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], "args", "input", "kwargs")
    groups = [variables.get(name) for name in dict.fromkeys(names)]
    groups = [it.values() if type(it) is dict else it if type(it) is tuple else [it] for it in groups]
    values = [value for group in groups for value in group or ()]
    return tensors_among(values), [value for value in values if type(value) in (bool, int, float, str)]
