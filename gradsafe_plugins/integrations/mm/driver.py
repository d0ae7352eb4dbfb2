"""This driver tells a checker of the batches and names of a runner of mmcv or MMEngine."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

from gradsafe_plugins._torch.sharding import inner_optimizer
from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.driver import (
    JOB_CHECKER,
    after_method,
    bare_model,
    end_batch_afterwards,
    engine_among,
)

_begun: weakref.WeakSet[Any] = weakref.WeakSet()  # the runners for which `JOB_CHECKER.begin_run` was called


def is_mmengine(runner: Any) -> bool:
    return hasattr(runner, "message_hub")


def unsupported_engine(runner: Any) -> str | None:
    wrappers = _optimizers_of(runner).values() if is_mmengine(runner) else ()
    return engine_among(wrappers, {"ColossalAIOptimWrapper": "Colossal-AI"})


def name_parts(checker: Checker, runner: Any) -> None:
    """Name the model after its class, and each optimizer by its key in the config."""
    model = bare_model(runner.model)  # without DDP, module paths match the keys in a checkpoint
    checker.name_module(model, type(model).__name__)
    for name, wrapper in _optimizers_of(runner).items():
        optimizer = inner_optimizer(getattr(wrapper, "optimizer", None) if is_mmengine(runner) else wrapper)
        if isinstance(optimizer, Optimizer):  # a custom wrapper may hold an optimizer of its own kind
            checker.name_optimizer(optimizer, name)


def mark_batch(checker: Checker, runner: Any) -> None:
    """Mark the coming batch. It accumulates if it adds to the gradients of earlier ones, for every optimizer."""
    if is_mmengine(runner):
        wrappers = _optimizers_of(runner).values()
        adds = all(getattr(each, "_inner_count", 0) % getattr(each, "_accumulative_counts", 1) for each in wrappers)
    else:
        adds = any(runner.iter % getattr(hook, "cumulative_iters", 1) for hook in runner.hooks)
    checker.mark_iteration(runner.iter, accumulating=adds)


def _optimizers_of(runner: Any) -> dict[str, Any]:
    """Return mmcv's optimizers, or MMEngine's optimizer wrappers, by name."""
    one_or_many = runner.optim_wrapper if is_mmengine(runner) else runner.optimizer
    if hasattr(one_or_many, "items"):
        return dict(one_or_many.items())
    return {} if one_or_many is None else {"optimizer": one_or_many}


@after_method
def call_hook(result: object, runner: Any, fn_name: str, **_: Any) -> None:
    if fn_name == "before_train_iter":
        # This waits for the first batch: a hook may replace the parameters at before_run, which validation fires too.
        if runner not in _begun:
            _begun.add(runner)
            JOB_CHECKER.begin_run(unsupported_engine(runner))
            name_parts(JOB_CHECKER, runner)
        mark_batch(JOB_CHECKER, runner)
    elif fn_name == "after_train_iter":
        JOB_CHECKER.end_batch()


run = train = end_batch_afterwards
