"""A tensor saved for backward is overwritten, and a backward then reads it."""

from __future__ import annotations

import functools
import re
from typing import Iterable

from gradsafe_plugins._torch.dynamo import COMPILED_NODE
from gradsafe_plugins.ledger.events import Backward
from gradsafe_plugins.ledger.places import Line, line_of, source_of
from gradsafe_plugins.rules.overwrites import by_culprit, loss_among, with_hint, with_loss
from gradsafe_plugins.rules.rule import Alarm, Moment, Rule

_SYMBOLS = dict(add="+", sub="-", mul="*", div="/", truediv="/", floordiv="//", mod="%", pow="**")  # noqa: C408
_ADVICE = {
    "__setitem__": "assign into a copy (`x = x.clone()` first), or clone the tensor where it is used",
    "out=": "drop `out=` and keep the result, so that each call gets a tensor of its own",
    "data": "use a copy (`.clone()`) in the forward pass, or assign `.data` after backward",
    "numpy": "give torch a copy of the array (`torch.tensor(array)`), or give NumPy a copy of the tensor",
    "TorchScript": "make the in-place operation inside the scripted code out-of-place",
    "buffer broadcast": "pass `broadcast_buffers=False` to DistributedDataParallel, or run one forward a backward",
    "embedding_renorm_": "`max_norm` rewrites the weight at each lookup: use `weight.clone()` in the earlier operation",
}
_UNKNOWN_WRITER = (
    "clone the tensor where it is used. The writer is one that gradsafe cannot tap, such as a C++ extension, "
    "compiled code or a function that was put in a variable; look between the two lines above"
)
_WITHOUT_CLONE = ("out=", "TorchScript", "buffer broadcast")  # their advice also holds for compiled code
_NO_COPY = (
    "A copy made inside compiled code does not protect a saved tensor: "
    "the compiler may drop it, or make it again in backward from the overwritten values"
)


class SavedTensorMutated(Rule):
    """Reports each line, other than a step, whose write a backward met."""

    name = "saved-tensor-mutated"

    def after_backward(self, backward: Backward, now: Moment) -> Iterable[Alarm]:
        for write, reads in by_culprit(backward, steps=False):
            needer = f"{reads[0].operation} saved" if reads[0].operation else "was saved for backward"
            is_compiled = write.compiled or any(read.operation == COMPILED_NODE for read in reads)
            advice = _advice(write.operation, reads[0].versionless, line_of(write.place), is_compiled)
            yield Alarm(
                self,
                write.place,
                with_loss(f"a tensor that {needer} was overwritten before backward read it", reads),
                with_hint(advice, write, reads, backward),
                operation=write.operation or None,
                victims=reads,
                backward=backward,
                stops=bool(loss_among(reads)),
                stock_raises=any(read.stock_raises for read in reads),
            )


@functools.lru_cache(maxsize=256)
def _advice(operation: str, versionless: bool, line: Line | None, is_compiled: bool) -> str:
    if "_norm" in operation and not operation.endswith("_"):
        return "this call updates running statistics that an eval-mode call saved: run it first, or after backward"
    if is_compiled and operation not in _WITHOUT_CLONE:
        has_no_form = versionless or not operation or operation in _ADVICE
        first = "make the write after backward, or bind the name to a new tensor instead of writing"
        return f"{first if has_no_form else _out_of_place(operation, line) + ', or write after backward'}. {_NO_COPY}"
    if operation in _ADVICE:
        return _ADVICE[operation]
    if not operation:
        return _UNKNOWN_WRITER
    if versionless:
        return "a write through `.data` is hidden from autograd, not harmless: write to a `.clone()`, or after backward"
    return (
        f"{_out_of_place(operation, line)}. If other code relies on seeing this write, clone the tensor where it is "
        "saved instead; `gradsafe fix` checks such edits and prints the diff"
    )


def _out_of_place(operation: str, line: Line | None) -> str:
    operator = re.fullmatch(r"__i(\w+)__", operation)
    if not operator or operator.group(1) not in _SYMBOLS:
        return f"try the out-of-place form of `{operation}` (for a layer, `inplace=False`)"
    symbol = _SYMBOLS[operator.group(1)]
    source = source_of(*line) if line else ""
    target = re.match(rf"\s*([\w.]+)\s*{re.escape(symbol)}=", source)
    name = target.group(1) if target else "x"
    return f"try `{name} = {name} {symbol} ...`"


RULE = SavedTensorMutated
