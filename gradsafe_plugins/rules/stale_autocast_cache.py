"""A forward reads autocast's cached cast of a weight that has since been stepped."""

from __future__ import annotations

import weakref
from typing import Iterator, NamedTuple

from gradsafe_plugins._torch import sequence_numbers
from gradsafe_plugins._torch.devices import is_inside_autocast
from gradsafe_plugins._torch.engine import Node, is_accumulator
from gradsafe_plugins.loop.graph import children, leaf_of, nodes_in, roots_of
from gradsafe_plugins.loop.optimizers import OptimizerInfo
from gradsafe_plugins.rules.orders import position_of, without_roles
from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Order, Rule, RunState, Step

_CASTS = ("ToCopyBackward", "CopyBackwards")


class _StepInBlock(NamedTuple):
    """An optimizer's last step, if it was inside an autocast block."""

    sequence_number: int  # of the first node made after it
    updated: set[int]  # ids of the parameters
    since: int  # the serial of its first backward


class StaleAutocastCache(Rule):
    """After a step inside an autocast block, looks in the graph for a new node that reads an older cast."""

    def setup(self) -> None:
        self._steps: weakref.WeakKeyDictionary[OptimizerInfo, _StepInBlock] = weakref.WeakKeyDictionary()

    def before_step(self, step: Step, now: RunState) -> Faults:
        optimizer = step.optimizer
        if now.checks_fully and self.loop.origins.can_compare and is_inside_autocast():
            updated = {id(gradient.parameter) for gradient in optimizer.gradients if gradient.contributions}
            since = min((backward.serial for backward in optimizer.fresh_backwards()), default=0)
            self._steps[optimizer] = _StepInBlock(sequence_numbers.next_number(), updated, since)
        elif self._steps:
            self._steps.pop(optimizer, None)
        return ()

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not self._steps or not now.checks_fully:
            return
        uses = list(_uses_of_casts(roots_of(backward.outputs)))
        for optimizer, (first, updated, since) in list(self._steps.items()):
            stale = (
                user
                for user, cast, weight in uses
                if weight in updated and sequence_numbers.number_of(cast) < first <= sequence_numbers.number_of(user)
            )
            user, step = next(stale, None), optimizer.last_step
            if user is not None and step is not None:
                yield Fault(
                    self,
                    step.place,
                    "{stepped} steps inside an autocast block, and a later forward in that block still reads "
                    "the casts of its old weights",
                    "keep only the forward and the loss inside `autocast`. Where a framework owns the block, "
                    "call `torch.clear_autocast_cache()` after the step",
                    {"stepped": optimizer},
                    victims=list(filter(None, [self.loop.origins.read_at(user)])),
                    backward=backward,
                    since=since,
                )

    def corrected_order(self, fault: Fault, actual: Order, names: dict[str, str]) -> Order:
        order, culprit = without_roles(actual), position_of("culprit", actual)
        forward = next((entry for entry in order[culprit or 0 :] if entry.kind == "forward"), None)
        if culprit is None or forward is None:
            return []
        order[culprit].note, forward.note = "outside autocast", "in a new autocast block"
        return order


def _uses_of_casts(roots: list[Node]) -> Iterator[tuple[Node, Node, int]]:
    """Each node that reads a cast of a leaf, with the cast and the id of that leaf."""
    for node in nodes_in(roots):
        for cast in children(node):
            sources = children(cast) if type(cast).__name__.startswith(_CASTS) else ()
            yield from ((node, cast, id(leaf_of(source))) for source in sources if is_accumulator(source))
