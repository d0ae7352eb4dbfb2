"""Reads an Accelerator: the engine it trains with, and the models and optimizers it has prepared."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from gradsafe_plugins.adapter import name_optimizers, original_model
from gradsafe_plugins.checker import Checker

UNSUPPORTED_ENGINES = {"MEGATRON_LM": "Megatron-LM"}


def unsupported_engine(accelerator: Any) -> str | None:
    return UNSUPPORTED_ENGINES.get(accelerator.distributed_type.value)


def name_prepared(checker: Checker, accelerator: Any) -> None:
    # Accelerator.unwrap_model would do, but it rewires a compiled model as it goes.
    models = [original_model(model) for model in accelerator._models]
    for model in models:
        checker.name_module(model, type(model).__name__)
    name_optimizers(checker, [wrapper.optimizer for wrapper in accelerator._optimizers], models)


def show_skipped_clip(parameters: Sequence[Tensor], max_norm: float, *_: Any, **__: Any) -> None:
    """Newer Accelerate calls none of torch's clips where no parameter has gradient. Then that call changes nothing."""
    if all(parameter.grad is None for parameter in parameters):
        clip_grad_norm_(parameters, max_norm)
