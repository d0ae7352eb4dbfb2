"""A plain Accelerator."""

from __future__ import annotations

import weakref
from typing import Any, ContextManager

from torch.nn import Module
from torch.optim import Optimizer

from gradsafe_plugins.frameworks.accelerate import name_prepared, show_skipped_clip, unsupported_engine
from gradsafe_plugins.unedited.loop import LOOP, reads_framework

_begun: weakref.WeakSet[Any] = weakref.WeakSet()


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
