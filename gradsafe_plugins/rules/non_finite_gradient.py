"""A gradient holds NaN or infinity, and no GradScaler is there to skip the step."""

from __future__ import annotations

from typing import Any, Iterable

import torch
from torch import Tensor

from gradsafe_plugins.observe.events import Backward, Read, Step
from gradsafe_plugins.observe.tensors import values_of
from gradsafe_plugins.rules.alarm import Alarm

RULE = "non-finite-gradient"
NAN_ERROR = "returned nan values"


def all_finite(tensors: Iterable[Any]) -> bool:
    """Waits for the device once."""
    with torch.no_grad():
        flags = [values_of(item).isfinite().all() for item in tensors if isinstance(item, Tensor) and not item.is_meta]
        return not flags or bool(torch.stack([flag.to(flags[0].device) for flag in flags]).all())


def check(step: Step, backward: Backward | None, source: Read | None) -> Alarm | None:
    if all_finite(gradient.parameter.grad for gradient in step.optimizer.gradients):
        return None
    found = alarm(backward, source)
    found.culprit = found.culprit or step.place
    return found


def alarm(backward: Backward | None, source: Read | None) -> Alarm:
    """`source` is the first node that produced such a value, known once anomaly mode is on."""
    return Alarm(
        RULE,
        backward.place if backward else None,
        "a gradient holds NaN or infinity" + (f", first produced by {source.operation}" if source else ""),
        "look for sqrt, log or a division at zero, and for non-finite inputs. The first such step is skipped and "
        "anomaly mode is switched on, to show the forward operation when it happens again",
        backward=backward,
        forward_traceback=source.forward_traceback if source else None,
    )
