"""A GradScaler refused the gradients of float16 parameters, and that ended the run."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from gradsafe_plugins.report.phrases import counted
from gradsafe_plugins.rules.cut_graphs import other_lines
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Fault, Faults, Rule, listed
from gradsafe_plugins.source.module_changes import lines_that_cast
from gradsafe_plugins.source.module_tree import ModuleTree
from gradsafe_plugins.source.scopes import Scope

_ADVICE = (
    "keep the trained parameters in float32, and leave the casting to `autocast`. Frozen parts may stay in float16, so "
    "cast only those, or cast the trained ones back before the optimizer is made. Or train in bfloat16, with no scaler"
)


class ScalerNeedsFloat32(Rule):
    """Explains the error from its traceback. It does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        refusal = refusal_in(error, "Attempting to unscale FP16 gradients", ValueError)
        optimizer = None if refusal is None else next(iter(refusal.variables(Optimizer)), None)
        if refusal is None or optimizer is None:
            return
        info, tree = self.gradients.info(optimizer), ModuleTree()
        halves = [id(item) for item in info.parameters() if item.grad is not None and item.grad.dtype == torch.float16]
        names = list(tree.groups([key for key in halves if key in tree.owners], self.loop.wiring.name_of))
        scopes = Scope.of_frames(refusal.passed)
        places = [line.place for line in lines_that_cast(set(halves), scopes)]
        subject = counted(len(halves), "float16 parameter") + (f" ({listed(names)})" if names else "")
        cause = "their dtype comes from this line" if places else "the source does not show the cast"
        yield Fault(
            self,
            next(iter(places), None),
            f"a GradScaler cannot unscale float16 gradients, and {{stepped}} trains {subject}: {cause}",
            _ADVICE,
            {"stepped": info},
            victims=other_lines(places),
            stops=True,
            stock_raises=True,
            origin=None if places else info.created,
        )
