"""The rule `recomputation-differs` finds a checkpoint whose recomputation does not reproduce its forward."""

from __future__ import annotations

from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState
from gradsafe_plugins.source.places import line_of

_ADVICE = (
    "a checkpointed function runs twice, and must compute the same both times. Keep `preserve_rng_state=True`, "
    "switch caches off (`use_cache=False`), and switch adapters or `eval()` only after backward"
)
_IF_WRITTEN = "a checkpointed function runs twice, so make this write after backward, or outside the checkpoint"


class RecomputationDiffers(Rule):
    """This rule reports the write that made a recomputation differ, or the checkpoint if no write was seen."""

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not backward.differences or backward.has_lost_values:  # an unrepaired write has its own finding
            return
        firsts = {line_of(it.first.write.place if it.first.write else it.checkpoint): it for it in backward.differences}
        reported = {read.line_key for read in backward.faulty_reads}
        for checkpoint, first, detail in (difference for line, difference in firsts.items() if line not in reported):
            message = f"the recomputation of a checkpoint {detail}, so the gradient does not belong to the loss"
            fault = Fault(self, checkpoint, message, _ADVICE, victims=[first], backward=backward, stops=True)
            fault.stock_raises = bool(backward.failure)
            if first.write:
                fault.culprit, fault.operation, fault.advice = first.write.place, first.write.operation, _IF_WRITTEN
            yield fault
