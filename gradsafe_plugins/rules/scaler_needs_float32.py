"""The rule `scaler-needs-float32` explains a GradScaler's error "Attempting to unscale FP16 gradients"."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from gradsafe_plugins.report.phrases import counted
from gradsafe_plugins.rules.cut_graphs import other_lines
from gradsafe_plugins.rules.rule import Faults, Rule, listed
from gradsafe_plugins.rules.torch_errors import RaisedFault, find_error
from gradsafe_plugins.source.module_changes import lines_that_cast
from gradsafe_plugins.source.module_tree import ModuleTree

_ADVICE = (
    "keep the trained parameters in float32, and leave the casting to `autocast`. Frozen parts may stay in float16, so "
    "cast only those, or cast the trained ones back before the optimizer is made. Or train in bfloat16, with no scaler"
)


class ScalerNeedsFloat32(Rule):
    """This rule reads the error's traceback, and does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        raised = find_error(error, "Attempting to unscale FP16 gradients", ValueError)
        if raised is None or not (optimizers := raised.variables(Optimizer)):
            return
        info, tree = self.gradients.info(optimizers[0]), ModuleTree()
        halves = [id(item) for item in info.parameters() if item.grad is not None and item.grad.dtype == torch.float16]
        names = list(tree.groups([key for key in halves if key in tree.owners], self.loop.wiring.name_of))
        places = [line.place for line in lines_that_cast(set(halves), raised.scopes())]
        subject = counted(len(halves), "float16 parameter") + (f" ({listed(names)})" if names else "")
        cause = "their dtype comes from this line" if places else "gradsafe found no line that casts them"
        message = f"a GradScaler cannot unscale float16 gradients, and {{stepped}} trains {subject}: {cause}"
        cast, origin = (places[0], None) if places else (None, info.created)
        yield RaisedFault(self, cast, message, _ADVICE, {"stepped": info}, victims=other_lines(places), origin=origin)
