"""Reads what the checker needs from the runners of mmcv and MMEngine."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from gradsafe_plugins import adapter
from gradsafe_plugins._torch.sharding import inner_optimizer
from gradsafe_plugins.mmcv_hooks.run_guard import RunGuard

UNSUPPORTED_ENGINES = {"ColossalAIOptimWrapper": "Colossal-AI"}  # by the class of MMEngine's optimizer wrapper


def _is_mmengine(runner: Any) -> bool:
    return hasattr(runner, "message_hub")


def _train_loop(runner: Any) -> Any:
    # The public `train_loop` would build the training set, even in a run that only validates.
    loop = runner._train_loop
    return loop if hasattr(loop, "run") else None


def open_guard(runner: Any) -> RunGuard | None:
    """The guard of this run, made if need be. None if the runner is not set up to train."""
    guard = current_guard(runner)
    if guard is not None:
        return guard
    if not _is_mmengine(runner):
        # `run` is already under way when the first hook fires, so guard what it calls.
        return RunGuard(runner, ("train", "val", "call_hook", "batch_processor"), lambda: _has_trained_enough(runner))
    loop = _train_loop(runner)
    return RunGuard(loop, ("run",), lambda: True) if loop is not None else None


def current_guard(runner: Any) -> RunGuard | None:
    return RunGuard.on(_train_loop(runner) if _is_mmengine(runner) else runner)


def _has_trained_enough(runner: Any) -> bool:
    if runner.max_epochs is not None:
        return bool(runner.epoch >= runner.max_epochs)
    return runner.max_iters is not None and runner.iter >= runner.max_iters


def unsupported_engine(runner: Any) -> str | None:
    wrappers = _by_name(runner.optim_wrapper).values() if _is_mmengine(runner) else ()
    return adapter.engine_among(wrappers, UNSUPPORTED_ENGINES)


def bare_model(runner: Any) -> Any:
    """The model inside any wrapper, whose module paths are those of a checkpoint."""
    return adapter.bare_model(runner.model)


def named_optimizers(runner: Any) -> dict[str, Optimizer]:
    """The raw torch optimizers, under the names that the config gives them."""
    if _is_mmengine(runner):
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
    if _is_mmengine(runner):
        wrappers = _by_name(runner.optim_wrapper).values()
        return all(getattr(each, "_inner_count", 0) % getattr(each, "_accumulative_counts", 1) for each in wrappers)
    return any(runner.iter % getattr(hook, "cumulative_iters", 1) for hook in runner.hooks)
