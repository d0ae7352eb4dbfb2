"""The runners of mmcv and MMEngine: their engine, their optimizers, and where a batch stands in the accumulation."""

from __future__ import annotations

import weakref
from typing import Any

from torch.optim import Optimizer

from gradsafe_plugins._torch.sharding import inner_optimizer
from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations import adapter
from gradsafe_plugins.integrations.loop import LOOP, reads_framework

UNSUPPORTED_ENGINES = {"ColossalAIOptimWrapper": "Colossal-AI"}  # by the class of MMEngine's optimizer wrapper
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


def is_mmengine(runner: Any) -> bool:
    return hasattr(runner, "message_hub")


def unsupported_engine(runner: Any) -> str | None:
    wrappers = _by_name(runner.optim_wrapper).values() if is_mmengine(runner) else ()
    return adapter.engine_among(wrappers, UNSUPPORTED_ENGINES)


def name_parts(checker: Checker, runner: Any) -> None:
    model = adapter.bare_model(runner.model)  # whose module paths are those of a checkpoint
    checker.name_module(model, type(model).__name__)
    for name, optimizer in _named_optimizers(runner).items():
        checker.name_optimizer(optimizer, name)


def _named_optimizers(runner: Any) -> dict[str, Optimizer]:
    """The raw torch optimizers, under the names that the config gives them."""
    if is_mmengine(runner):
        found = {name: getattr(wrapper, "optimizer", None) for name, wrapper in _by_name(runner.optim_wrapper).items()}
    else:
        found = _by_name(runner.optimizer)
    found = {name: inner_optimizer(optimizer) for name, optimizer in found.items()}
    # A custom wrapper may hold an optimizer of its own kind.
    return {name: optimizer for name, optimizer in found.items() if isinstance(optimizer, Optimizer)}


def _by_name(one_or_many: Any) -> dict[str, Any]:
    if hasattr(one_or_many, "items"):
        return dict(one_or_many.items())
    return {} if one_or_many is None else {"optimizer": one_or_many}


def is_accumulating(runner: Any) -> bool:
    """Whether the coming batch adds to the gradients of earlier ones, for every optimizer."""
    if is_mmengine(runner):
        wrappers = _by_name(runner.optim_wrapper).values()
        return all(getattr(each, "_inner_count", 0) % getattr(each, "_accumulative_counts", 1) for each in wrappers)
    return any(runner.iter % getattr(hook, "cumulative_iters", 1) for hook in runner.hooks)


@reads_framework
def call_hook(result: object, runner: Any, fn_name: str, **_: Any) -> None:
    if fn_name == "before_train_iter":
        # Not at before_run: a hook may replace the model's parameters there, and validation fires it too.
        if runner not in _begun:
            _begun.add(runner)
            LOOP.begin_run(unsupported_engine(runner))
            name_parts(LOOP, runner)
        LOOP.mark_iteration(runner.iter, is_accumulating(runner))
    elif fn_name == "after_train_iter":
        LOOP.end_marks()
