"""The rule `stale-autocast-cache` finds a forward that uses autocast's cached cast of a weight from before a step."""

from __future__ import annotations

from typing import Iterator, NamedTuple
from weakref import WeakKeyDictionary

from gradsafe_plugins._torch.devices import is_inside_autocast
from gradsafe_plugins._torch.engine import Node, is_accumulator
from gradsafe_plugins._torch.sequence_numbers import next_number, number_of
from gradsafe_plugins.loop.events import OptimizerInfo
from gradsafe_plugins.loop.graph import children, leaf_of, nodes_in, roots_of
from gradsafe_plugins.rules.orders import position_of
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_CASTS = ("ToCopyBackward", "CopyBackwards")
_MESSAGE = "{stepped} steps inside an autocast block, so a later forward in that block uses casts of the old weights"
_ADVICE = (
    "keep only the forward and the loss inside `autocast`. If a framework opens the block, "
    "call `torch.clear_autocast_cache()` after the step"
)


class _StepInBlock(NamedTuple):
    """This describes an optimizer's last step, if that was inside an autocast block."""

    sequence_number: int  # the sequence number of the first node that was made after the step
    updated: set[int]  # the ids of the parameters
    since: int  # the serial of the first backward that the step applied


class StaleAutocastCache(Rule):
    """After a step inside an autocast block, this rule looks in the graph for a new node that reads an older cast."""

    def setup(self) -> None:
        self._steps: WeakKeyDictionary[OptimizerInfo, _StepInBlock] = WeakKeyDictionary()

    def before_step(self, step: Step, now: RunState) -> None:
        optimizer = step.optimizer
        if now.checks_fully and self.loop.origins.can_compare and is_inside_autocast():
            updated = {id(gradient.parameter) for gradient in optimizer.gradients if gradient.contributions}
            since = min((backward.serial for backward in optimizer.fresh_backwards()), default=0)
            self._steps[optimizer] = _StepInBlock(next_number(), updated, since)
        elif self._steps:
            self._steps.pop(optimizer, None)

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not self._steps or not now.checks_fully:
            return
        uses = list(_uses_of_casts(roots_of(backward.outputs)))
        for info, (first, updated, since) in list(self._steps.items()):
            stale = [node for node, cast, key in uses if key in updated and number_of(cast) < first <= number_of(node)]
            if stale and info.last_step is not None:
                read = self.loop.origins.read_at(stale[0])
                place, roles, victims = info.last_step.place, {"stepped": info}, [read] if read else []
                yield Fault(self, place, _MESSAGE, _ADVICE, roles, victims=victims, backward=backward, since=since)

    def corrected_order(self, fault: Fault, order: Order, names: dict[str, str]) -> Order:
        culprit = position_of("culprit", order)
        forward = next((entry for entry in order[culprit or 0 :] if entry.kind == "forward"), None)
        if culprit is None or forward is None:
            return []
        order[culprit].note, forward.note = "outside autocast", "in a new autocast block"
        return order


def _uses_of_casts(roots: list[Node]) -> Iterator[tuple[Node, Node, int]]:
    """Yield each node that reads a cast of a leaf, with the cast and the id of that leaf."""
    for node in nodes_in(roots):
        for cast in children(node):
            sources = children(cast) if type(cast).__name__.startswith(_CASTS) else ()
            yield from ((node, cast, id(leaf_of(source))) for source in sources if is_accumulator(source))
