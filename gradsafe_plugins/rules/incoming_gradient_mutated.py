"""A Function's backward or a hook overwrites a gradient that another branch of the graph also receives."""

from __future__ import annotations

from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState


class IncomingGradientMutated(Rule):
    """Reports each line that does."""

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        for read in {read.culprit: read for read in backward.spoiled_gradients}.values():
            yield Fault(
                self,
                read.write.place if read.write else None,
                "a gradient was overwritten during backward, while another branch of the graph was waiting for it",
                "a sum hands the same tensor to both of its inputs, so write the result to a new tensor, or clone the "
                "gradient first. Fused layers often have an option for that, such as `in_place=False`",
                operation=(read.write.operation if read.write else "") or None,
                victims=[read],
                backward=backward,
                stops=True,
            )
