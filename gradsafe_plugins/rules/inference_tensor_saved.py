"""The rule `inference-tensor-saved` explains PyTorch's error "Inference tensors cannot be saved for backward"."""

from __future__ import annotations

from torch import Tensor

from gradsafe_plugins.loop.events import Read
from gradsafe_plugins.rules.rule import Faults, Rule
from gradsafe_plugins.rules.torch_errors import RaisedFault, find_error

_MESSAGE = "this line must save {} for backward, but that was made under `torch.inference_mode()`"
_ADVICE = (
    "run the code that makes it under `torch.no_grad()` instead (in Lightning, `Trainer(inference_mode=False)`), "
    "or use a `.clone()` of it. If it is a cache that validation filled, fill it under `torch.inference_mode(False)`"
)


class InferenceTensorSaved(Rule):
    """This rule reads the error's traceback, and does nothing while a run is healthy."""

    def at_error(self, error: BaseException) -> Faults:
        if raised := find_error(error, "Inference tensors cannot be saved for backward"):
            name, _, origin = raised.find_tensor(Tensor.is_inference, made_by=".")
            message, saved = _MESSAGE.format(name or "a tensor"), Read(raised.place, 0, "")
            yield RaisedFault(self, raised.place, message, _ADVICE, victims=[saved], origin=origin)
