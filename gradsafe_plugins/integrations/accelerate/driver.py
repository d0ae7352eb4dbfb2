"""An Accelerator: the engine it trains with, the models and optimizers it has prepared, and its batches."""

from __future__ import annotations

import weakref
from typing import Any, ContextManager, Sequence

from torch import Tensor
from torch.nn import Module
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import name_optimizers, original_model
from gradsafe_plugins.integrations.loop import LOOP, reads_framework

UNSUPPORTED_ENGINES = {"MEGATRON_LM": "Megatron-LM"}
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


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


@reads_framework
def prepare(prepared: object, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    if not any(isinstance(given, (Module, Optimizer)) for given in (*args, *kwargs.values())):
        return
    if accelerator not in _begun:
        _begun.add(accelerator)
        LOOP.begin_run(unsupported_engine(accelerator))
    name_prepared(LOOP, accelerator)


prepare_model = prepare_optimizer = prepare


def accumulate(block: ContextManager[Any], accelerator: Any, *_: Any, **__: Any) -> Any:
    # Until the block is entered, sync_gradients still describes the previous batch.
    return LOOP.batch(block, lambda: not accelerator.sync_gradients)


def _clip_grad_norm_dtensor_aware(norm: object, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    show_skipped_clip(*args, **kwargs)
