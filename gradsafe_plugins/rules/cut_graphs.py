"""This module holds what `loss-without-graph` and `input-not-in-graph` share. A cut is a line that ends a graph."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence

from torch import Tensor

from gradsafe_plugins.loop.events import Read
from gradsafe_plugins.loop.graph import leaf_of, nodes_in, roots_of
from gradsafe_plugins.source.cutting_calls import Cause
from gradsafe_plugins.source.graph_cuts import Cut
from gradsafe_plugins.source.places import Place, line_of

_MAX_OTHERS = 3
_COMBINE = "Combine several tensors with `torch.stack` or `sum`"
# Each kind of cut has its cause and its advice.
CUT_TEXTS = {
    Cause.DETACH: (
        "this line detaches a tensor from its graph",
        "pass on the tensor itself, and keep `detach()` and `.data` for values that are logged or used as targets",
    ),
    Cause.DATA_WRITE: (
        "this line copies values into a tensor, which autograd does not record",
        "make a new tensor instead, as in `w = w - lr * grad`. To run a module on such weights, "
        "use `torch.func.functional_call`",
    ),
    Cause.NUMBER: (
        "this line turns a tensor into Python numbers, which have no graph",
        f"keep it a tensor all the way to the loss, and take numbers only for logging. {_COMBINE}",
    ),
    Cause.NEW_TENSOR: (
        "this line makes a new tensor from the values alone",
        f"pass on the tensor itself, and use `.to(...)` to change its dtype or device. {_COMBINE}",
    ),
    Cause.NUMPY: (
        "this line hands the values to NumPy, which autograd cannot follow",
        "compute this part with torch's operations, or write an `autograd.Function` with a backward for it",
    ),
    Cause.DISCRETE: (
        "this line gives indices, integers or booleans, which have no gradient",
        "pass the scores themselves to the loss: `cross_entropy` and `binary_cross_entropy_with_logits` take logits. "
        "If a hard choice is needed, use `gumbel_softmax(..., hard=True)` or a straight-through estimator",
    ),
    Cause.SAMPLE: (
        "this line draws a sample, which has no gradient",
        "use `rsample()` where the distribution has it. Otherwise, weight the sample's `log_prob` by its reward",
    ),
    Cause.GRADIENT: (
        "this line takes a gradient that has no graph of its own",
        "compute it with `torch.autograd.grad(..., create_graph=True)`, so that it can be differentiated again",
    ),
    Cause.COPY: (
        "this line makes a copy that is not connected to the original",
        "use the original, or run the module on its tensors with `torch.func.functional_call`",
    ),
    Cause.NO_GRAD: (
        "this line disables gradients for the forward",
        "move the trained part of the forward and the loss out of it, or put them under `with torch.enable_grad():`",
    ),
}


def cuts_to_report(cuts: Sequence[Cut]) -> list[Cut]:
    """Return the cuts that may be mistakes. A detached target is never one, even if no other cut is found."""
    return [cut for cut in cuts if cut.cause in CUT_TEXTS and not cut.seems_meant]


def leading_to(sources: Iterable[Tensor]) -> Callable[[Tensor], bool]:
    """Return a test of whether a backward from a tensor reaches one of these sources."""
    wanted = [source for source in sources if source.requires_grad]
    leaves, nodes = set(map(id, wanted)), set(roots_of(wanted))

    def leads(tensor: Tensor) -> bool:
        behind = nodes_in(roots_of([tensor]))
        return id(tensor) in leaves or any(node in nodes or id(leaf_of(node)) in leaves for node in behind)

    return leads


def other_lines(places: Sequence[Place | None]) -> list[Read]:
    """Return the lines after the first as `Fault.victims`, so that a finding shows them below its main line."""
    others = {line_of(place): place for place in places if place and line_of(place) != line_of(places[0])}
    return [Read(place, 0, "") for place in list(others.values())[:_MAX_OTHERS]]
