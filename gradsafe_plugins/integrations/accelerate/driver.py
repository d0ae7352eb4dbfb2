"""This driver tells a checker of the models and optimizers that an Accelerator has prepared, and of its batches."""

from __future__ import annotations

import weakref
from typing import Any, ContextManager, Sequence

from torch import Tensor
from torch.nn import Module
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.driver import JOB_CHECKER, after_method, name_parts, original_model

_begun: weakref.WeakSet[Any] = weakref.WeakSet()  # the accelerators for which `JOB_CHECKER.begin_run` was called


def unsupported_engine(accelerator: Any) -> str | None:
    return "Megatron-LM" if accelerator.distributed_type.value == "MEGATRON_LM" else None


def has_model_or_optimizer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(given, (Module, Optimizer)) for given in (*args, *kwargs.values()))


def name_prepared(checker: Checker, accelerator: Any) -> None:
    # Accelerator.unwrap_model is not used, because it modifies a compiled model while unwrapping it.
    models = [original_model(model) for model in accelerator._models]
    name_parts(checker, models, [wrapper.optimizer for wrapper in accelerator._optimizers])


def is_accumulating(accelerator: Any) -> bool:
    """Return whether the next batch adds to earlier gradients. Call this before `accumulate` sets `sync_gradients`."""
    return not accelerator.sync_gradients


def show_skipped_clip(parameters: Sequence[Tensor], max_norm: float, *_: Any, **__: Any) -> None:
    """Newer Accelerate skips a clip if every `.grad` is None. Make that harmless call, so that the checker sees it."""
    if all(parameter.grad is None for parameter in parameters):
        clip_grad_norm_(parameters, max_norm)


@after_method
def prepare(prepared: object, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    if has_model_or_optimizer(args, kwargs):
        if accelerator not in _begun:
            _begun.add(accelerator)
            JOB_CHECKER.begin_run(unsupported_engine(accelerator))
        name_prepared(JOB_CHECKER, accelerator)


prepare_model = prepare_optimizer = prepare


@after_method
def accumulate(block: ContextManager[Any], accelerator: Any, *_: Any, **__: Any) -> Any:
    return JOB_CHECKER.batch(block, lambda: is_accumulating(accelerator))


@after_method
def _clip_grad_norm_dtensor_aware(norm: object, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    show_skipped_clip(*args, **kwargs)
