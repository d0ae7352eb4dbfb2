"""A checkpoint's recomputation gives other values or shapes than its forward."""

from __future__ import annotations

from gradsafe_plugins.rules.rule import Backward, Fault, Faults, Rule, RunState
from gradsafe_plugins.source.places import line_of

_ADVICE = (
    "a checkpointed function runs twice, and must compute the same both times. Keep `preserve_rng_state=True`, "
    "switch caches off (`use_cache=False`), and switch adapters or `eval()` only after backward"
)
_IF_WRITTEN = "a checkpointed function runs twice, so make this write after backward, or outside the checkpoint"


class RecomputationDiffers(Rule):
    """Reports each checkpoint, or each write that makes one differ."""

    def after_backward(self, backward: Backward, now: RunState) -> Faults:
        if not backward.differences or backward.has_lost_values:  # that finding names the cause
            return
        firsts = {line_of(it.first.write.place if it.first.write else it.checkpoint): it for it in backward.differences}
        reported = {read.culprit for read in backward.faulty_reads}
        for checkpoint, first, detail in (difference for line, difference in firsts.items() if line not in reported):
            yield Fault(
                self,
                first.write.place if first.write else checkpoint,
                f"the recomputation of a checkpoint {detail}, so the gradient is not that of the loss",
                _IF_WRITTEN if first.write else _ADVICE,
                operation=first.write.operation if first.write else None,
                victims=[first],
                backward=backward,
                stops=True,
                stock_raises=bool(backward.failure),
            )
