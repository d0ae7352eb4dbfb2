"""A backward runs through a graph that is freed, or that predates the weights which it is about to update."""

from __future__ import annotations

from gradsafe_plugins.observe.events import Backward, OptimizerInfo, Read, Step
from gradsafe_plugins.observe.gradients import Gradients
from gradsafe_plugins.observe.graph import Node, leaf_of, roots_of, walk
from gradsafe_plugins.rules.alarm import Alarm

RULE = "stale-graph"
FREED_ERROR = "backward through the graph a second time"

_ADVICE = (
    "detach what is carried from one iteration to the next (`hidden = hidden.detach()`, `total += loss.item()`), "
    "or run the forward again after each step"
)
_IF_PASSING = (
    ". If this backward is meant for another optimizer only, restrict it with `inputs=`, or clear {stepped} after it"
)


def freed(backward: Backward) -> Alarm:
    return Alarm(
        RULE,
        backward.place,
        "this backward reached a graph that an earlier backward has freed",
        _ADVICE + ". `retain_graph=True` is the cure only if no step lies between the two backwards",
        backward=backward,
        since=backward.serial,
        stops=True,
        stock_raises=True,
    )


def find_stale_parameters(backward: Backward, gradients: Gradients) -> None:
    """Note each parameter that has been stepped since a node on the way to it saved its tensors."""
    seen: set[Node] = set()
    for read in sorted((read for read in backward.reads if read.node is not None), key=lambda read: read.serial):
        for node in walk([read.node], seen):
            leaf = leaf_of(node)
            gradient = None if leaf is None else gradients.of(leaf)
            if gradient is not None:
                since = {info for info, serial in gradient.updated.items() if read.serial < serial < backward.serial}
                if since:
                    backward.stale[id(leaf)] = read, since


def check(step: Step) -> list[Alarm]:
    optimizer = step.optimizer
    found: dict[Backward, list[Read]] = {}
    for gradient in optimizer.gradients:
        shares = gradient.fresh_for(optimizer)
        if gradient.offered is not None and shares and shares[-1].place is None:
            shares = (gradient.offered,)
        for backward in shares:
            if backward.stale:
                read, optimizers = backward.stale.get(id(gradient.parameter), (None, ()))
                if read is not None and optimizer in optimizers:
                    found.setdefault(backward, []).append(read)
    return [alarm(optimizer, backward, reads) for backward, reads in found.items()]


def foregone(backward: Backward) -> Alarm | None:
    """The verdict without waiting for the step, where the gradient can be meant for no other optimizer."""
    stale_for = {info for _, optimizers in backward.stale.values() for info in optimizers}
    if not backward.receivers or not stale_for.issuperset(backward.receivers):
        return None
    return alarm(next(iter(backward.receivers)), backward, [read for read, _ in backward.stale.values()])


def behind_lost_weights(backward: Backward, gradients: Gradients) -> Alarm | None:
    """The verdict on a backward that could not finish: all that it leads to belongs to the optimizer that stepped."""
    reads = [read for read in backward.reads if read.loss and read.write and read.write.step]
    stepped = {read.write.step.optimizer for read in reads if read.write and read.write.step}
    if len(stepped) != 1:
        return None
    leaves = (leaf_of(node) for node in walk(roots_of(backward.outputs)))
    reached = (gradients.of(leaf) for leaf in leaves if leaf is not None)
    if {owner for gradient in reached if gradient for owner in gradient.owners} != stepped:
        return None
    return alarm(stepped.pop(), backward, reads)


def alarm(optimizer: OptimizerInfo, backward: Backward, reads: list[Read]) -> Alarm:
    return Alarm(
        RULE,
        backward.place,
        "{stepped} was about to step on gradient from a graph that was built before its last step",
        _ADVICE + ", and drop `retain_graph=True`" + (_IF_PASSING if len(backward.receivers) > 1 else ""),
        {"stepped": optimizer},
        victims=reads,
        backward=backward,
        since=min(read.serial for read in reads),
        stops=True,
        stock_raises=any(read.stock_raises for read in backward.reads),
    )
