"""Torch refused to save an inference tensor for backward, and that ended the run."""

from __future__ import annotations

from torch import Tensor

from gradsafe_plugins.loop.events import Read
from gradsafe_plugins.rules.refusals import refusal_in
from gradsafe_plugins.rules.rule import Fault, Faults, Rule

_ADVICE = (
    "run the code that makes it under `torch.no_grad()` instead (in Lightning, `Trainer(inference_mode=False)`), "
    "or use a `.clone()` of it. If it is a cache that validation filled, fill it under `torch.inference_mode(False)`"
)


class InferenceTensorSaved(Rule):
    """Explains the error from its traceback. It does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        refusal = refusal_in(error, "Inference tensors cannot be saved for backward")
        if refusal is None:
            return
        suspect = refusal.suspect(Tensor.is_inference, telling=".")
        subject = suspect.called("a tensor")
        yield Fault(
            self,
            refusal.place,
            f"this line must save {subject} for backward, and that was made under `torch.inference_mode()`",
            _ADVICE,
            victims=[Read(refusal.place, 0, "")],
            stops=True,
            stock_raises=True,
            origin=suspect.origin,
        )
