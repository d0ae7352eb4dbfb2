"""The rule `saved-tensor-mutated` reports a write to a tensor that autograd has saved and a backward then reads."""

from __future__ import annotations

import functools
import re

from torch import Tensor
from torch.nn import Parameter

from gradsafe_plugins._torch.dynamo import COMPILED_NODE
from gradsafe_plugins._torch.entry_points import COLLECTIVE, POINTER, TRITON
from gradsafe_plugins._torch.tensors import describe, storage_key
from gradsafe_plugins.loop.events import LOST_UNHOOKED, Backward, Read, Write
from gradsafe_plugins.loop.graph import children, leaf_of, leaves_in, roots_of
from gradsafe_plugins.rules.overwrites import SAM_ADVICE, reads_by_line, reason_to_stop, with_reads
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, RunState
from gradsafe_plugins.source.places import Line, line_of, source_of

_SYMBOLS = dict(add="+", sub="-", mul="*", div="/", truediv="/", floordiv="//", mod="%", pow="**")  # noqa: C408
_ADVICE = {
    "data": "use a copy (`.clone()`) in the forward pass, or assign `.data` after backward",
    "numpy": "clone the tensor where it is saved, so that backward keeps values that NumPy cannot reach",
    "buffer broadcast": "pass `broadcast_buffers=False` to DDP, or run one forward per backward",
    "embedding_renorm_": "`max_norm` rewrites the weight at each lookup: use `weight.clone()` in the earlier operation",
}
_UNKNOWN_WRITER = (
    "clone the tensor where it is used. The write comes between the two lines above, from code that gradsafe cannot "
    "intercept, such as a C++ extension, NumPy, or an in-place function that was stored in a variable"
)
_IF_UNHOOKED = (
    "to have the write named and repaired, leave `always_on` at True, and start gradsafe before the forward pass "
    "and before the thread that runs it"
)
_IF_KERNEL = "give this code a clone of the tensor, or have it write to a new one"
_OTHER_FORMS = {
    "__setitem__": "`x = x.clone()` before the write",
    "out=": "dropping `out=` and keeping the result",
    "TorchScript": "making the write inside the scripted code out-of-place",
}
# An edit that takes the write away runs without an error, and changes the network if something else holds the tensor.
_KEEPS_THE_WRITE = "clone the tensor where it is saved, which keeps the write"
_ONLY_IF_UNSHARED = "is right only if nothing else sees this tensor, such as the caller, a view or a list"
_NO_COPY = (
    "A copy made inside compiled code does not protect a saved tensor: "
    "the compiler may drop it, or make it again in backward from the overwritten values"
)
_IF_TARGET = (
    "these weights are in no optimizer. If they are a target network's or a teacher's, run its forward under "
    "`torch.no_grad()`: its output is then a constant, and {}. If it needs gradient, write to them after backward"
)
_NOTHING_LOST = "no optimizer loses any gradient"
_CUTS_TRAINED = "the trained layers before it get no gradient through it"
_MAX_LINES = 256


class SavedTensorMutated(Rule):
    """This rule only reports and advises: saved/tensors.py finds the write, and gives backward the old values."""

    def setup(self) -> None:
        self._for_weights: dict[object, str] = {}  # the advice for each line, so that its graph is walked only once

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        for write, reads in reads_by_line(backward, by_steps=False):
            saver = f"{reads[0].operation} saved" if reads[0].operation else "was saved for backward"
            is_compiled = write.compiled or any(read.operation == COMPILED_NODE for read in reads)
            line = reads[0].line_key
            if line not in self._for_weights and len(self._for_weights) < _MAX_LINES:
                self._for_weights[line] = self._advice_for_weights(write, reads, backward)
            usual = _advice(write.operation, reads[0].versionless, line_of(write.place), is_compiled)
            advice = _IF_UNHOOKED if reason_to_stop(reads) == LOST_UNHOOKED else self._for_weights.get(line) or usual
            message = f"a tensor that {saver} was overwritten before backward read it"
            fault = Fault(self, write.place, message, advice, operation=write.operation or None, backward=backward)
            yield with_reads(fault, reads)

    def _advice_for_weights(self, write: Write, reads: list[Read], backward: Backward) -> str:
        """Return the advice for a target network's update or a SAM step, where a clone would be wrong, or else ""."""
        weights = _overwritten_weights(write, reads)
        if not weights or write.operation == "embedding_renorm_" or "clamp" in write.operation:
            return ""
        owners = {owner for gradient in self.gradients.all_of(weights) for owner in gradient.owners}
        reached = self.loop.origins.trainers(roots_of(backward.outputs))
        if not owners:
            feeds_it = self.loop.origins.trainers([read.node for read in reads if read.node is not None])
            return _IF_TARGET.format(_CUTS_TRAINED if feeds_it else _NOTHING_LOST) if reached else ""
        last_step = max(owner.used_at for owner in owners)
        earlier = [
            other
            for _, other in list(self.loop.origins.recent)
            if other.serial > last_step
            and other.identity != backward.identity  # backwards from the same line are batches of an accumulation
            and not (other.accumulates and owners.isdisjoint(other.receivers))
        ]
        # A loss that also reaches other optimizers is meant for these weights if it replaces their gradient.
        kept = {other for gradient in self.gradients.all_of(weights) for other in gradient.contributions}
        is_ascent = any(reached <= owners or (other.accumulates and other not in kept) for other in earlier)
        return SAM_ADVICE.format("write") if is_ascent else ""


def _overwritten_weights(write: Write, reads: list[Read]) -> list[Tensor]:
    nodes = [read.node for read in reads if read.node is not None]
    keys = {read.key for read in reads}
    weights = [leaf for leaf in leaves_in(nodes) if storage_key(leaf) in keys]
    if write.operation == "data":  # the weight has another storage by now
        inputs = (leaf_of(child) for node in nodes for child in children(node))
        weights += [leaf for leaf in inputs if leaf is not None and describe(leaf) in {read.tensor for read in reads}]
    return [weight for weight in weights if isinstance(weight, Parameter)]


@functools.lru_cache(maxsize=256)
def _advice(operation: str, versionless: bool, line: Line | None, is_compiled: bool) -> str:
    """Return the advice for this kind of write. `versionless` means that it left the version counter as it was."""
    if "_norm" in operation and not operation.endswith("_"):
        return "this call updates running statistics that an eval-mode call saved: run it first, or after backward"
    if operation in (COLLECTIVE, TRITON, POINTER) or ("." in operation and operation != "torch.ops"):
        return _IF_KERNEL
    is_hidden = versionless and operation not in _OTHER_FORMS
    if is_compiled and operation != "buffer broadcast":
        has_no_form = is_hidden or operation in ("", "__setitem__", *_ADVICE)
        form = "binding the name to a new tensor" if has_no_form else _out_of_place(operation, line)
        return f"make the write after backward; {form} {_ONLY_IF_UNSHARED}. {_NO_COPY}"
    if operation in _ADVICE:
        return _ADVICE[operation]
    if not operation:
        return _UNKNOWN_WRITER
    if is_hidden:
        return f"{_KEEPS_THE_WRITE}, or write after backward. `.data` only hides the write from PyTorch"
    return (
        f"{_KEEPS_THE_WRITE}; {_out_of_place(operation, line)} {_ONLY_IF_UNSHARED}. "
        "`gradsafe fix` checks such edits and prints the diff"
    )


def _out_of_place(operation: str, line: Line | None) -> str:
    if operation in _OTHER_FORMS:
        return _OTHER_FORMS[operation]
    operator = re.fullmatch(r"__i(\w+)__", operation)
    if not operator or operator.group(1) not in _SYMBOLS:
        return f"the out-of-place form of `{operation}` (for a layer, `inplace=False`)"
    symbol = _SYMBOLS[operator.group(1)]
    source = source_of(*line) if line else ""
    target = re.match(rf"\s*([\w.]+)\s*{re.escape(symbol)}=", source)
    name = target.group(1) if target else "x"
    return f"`{name} = {name} {symbol} ...`"
