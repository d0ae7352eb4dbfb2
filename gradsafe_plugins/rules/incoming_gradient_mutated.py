"""The rule `incoming-gradient-mutated` finds a write to a gradient that another branch of the graph also receives."""

from __future__ import annotations

from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState

_MESSAGE = "a gradient was overwritten during backward, while another branch of the graph was waiting for it"
_ADVICE = (
    "the backward of a sum passes the same tensor to both of its inputs, so write the result to a new tensor, or "
    "clone the gradient first. Fused layers often have an option for that, such as `in_place=False`"
)


class IncomingGradientMutated(Rule):
    """This rule reports each line that saved/shared_gradients.py has seen writing to such a gradient."""

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        for read in {read.line_key: read for read in backward.spoiled_gradients}.values():
            place, name = (read.write.place, read.write.operation or None) if read.write else (None, None)
            yield Fault(self, place, _MESSAGE, _ADVICE, operation=name, victims=[read], backward=backward, stops=True)
