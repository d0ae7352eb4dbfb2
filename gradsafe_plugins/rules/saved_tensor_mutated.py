"""A tensor saved for backward is overwritten, and a backward then reads it."""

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
from gradsafe_plugins.rules.overwrites import SHARPNESS, by_culprit, loss_among, with_loss
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, RunState
from gradsafe_plugins.source.places import Line, line_of, source_of

_SYMBOLS = dict(add="+", sub="-", mul="*", div="/", truediv="/", floordiv="//", mod="%", pow="**")  # noqa: C408
_ADVICE = {
    "data": "use a copy (`.clone()`) in the forward pass, or assign `.data` after backward",
    "numpy": "clone the tensor where it is saved, so that backward keeps values that NumPy cannot reach",
    "buffer broadcast": "pass `broadcast_buffers=False` to DistributedDataParallel, or run one forward a backward",
    "embedding_renorm_": "`max_norm` rewrites the weight at each lookup: use `weight.clone()` in the earlier operation",
}
_UNKNOWN_WRITER = (
    "clone the tensor where it is used. The writer is one that gradsafe cannot intercept, such as a C++ extension, "
    "a NumPy alias or a function that was put in a variable; look between the two lines above"
)
_IF_UNHOOKED = (
    "to have the write named and repaired, leave `always_on` at True, and start the checker before the forward pass "
    "and before the thread that runs it"
)
_IF_KERNEL = "hand this code a clone of the tensor, or have it write to a new one"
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
    "`torch.no_grad()`: its output is then a constant, and {}. If they need gradient, write to them after backward"
)
_NOTHING_LOST = "no optimizer loses any gradient"
_CUTS_TRAINED = "the trained weights that feed it lose their gradient through it, which writing after backward keeps"
_MAX_CULPRITS = 256


class SavedTensorMutated(Rule):
    """Reports each line, other than a step, whose write a backward met."""

    def setup(self) -> None:
        self._for_weights: dict[object, str] = {}  # by culprit, so that a repaired run walks the graph only once

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        for write, reads in by_culprit(backward, steps=False):
            needer = f"{reads[0].operation} saved" if reads[0].operation else "was saved for backward"
            is_compiled = write.compiled or any(read.operation == COMPILED_NODE for read in reads)
            culprit = reads[0].culprit
            if culprit not in self._for_weights and len(self._for_weights) < _MAX_CULPRITS:
                self._for_weights[culprit] = self._advice_for_weights(write, reads, backward)
            usual = _advice(write.operation, reads[0].versionless, line_of(write.place), is_compiled)
            advice = self._for_weights.get(culprit) or usual
            yield Fault(
                self,
                write.place,
                with_loss(f"a tensor that {needer} was overwritten before backward read it", reads),
                _IF_UNHOOKED if loss_among(reads) == LOST_UNHOOKED else advice,
                operation=write.operation or None,
                victims=reads,
                backward=backward,
                stops=bool(loss_among(reads)),
                stock_raises=any(read.stock_raises for read in reads),
            )

    def _advice_for_weights(self, write: Write, reads: list[Read], backward: Backward) -> str:
        """For a target network's update and for an ascent between two backwards, where a clone is not what is meant."""
        weights = _overwritten_weights(write, reads)
        if not weights or write.operation == "embedding_renorm_" or "clamp" in write.operation:
            return ""
        owners = {owner for gradient in self.gradients.all_of(weights) for owner in gradient.owners}
        reached = self.loop.origins.trainers(roots_of(backward.outputs))
        if not owners:
            is_fed = self.loop.origins.trainers([read.node for read in reads if read.node is not None])
            return _IF_TARGET.format(_CUTS_TRAINED if is_fed else _NOTHING_LOST) if reached else ""
        last_step = max(owner.used_at for owner in owners)
        earlier = [
            other
            for _, other in list(self.loop.origins.recent)
            if other.serial > last_step
            and other.identity != backward.identity  # those would be the batches of an accumulation
            and not (other.accumulates and owners.isdisjoint(other.receivers))
        ]
        # A loss that also reaches other optimizers is meant for these weights if it replaces their gradient.
        kept = {other for gradient in self.gradients.all_of(weights) for other in gradient.contributions}
        is_ascent = any(reached <= owners or (other.accumulates and other not in kept) for other in earlier)
        return SHARPNESS.format("write") if is_ascent else ""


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
        return f"{_KEEPS_THE_WRITE}, or write after backward. A write through `.data` is hidden, not harmless"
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
