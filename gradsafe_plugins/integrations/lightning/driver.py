"""This driver tells a checker of the batches and names of Lightning's Trainer, and of Fabric.

For an unedited script it listens to the Trainer's strategy, which is told of each batch as a callback is. Fabric has no
adapter, and knows of a batch only where the program wraps it in `no_backward_sync`.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, ContextManager

from torch.nn import Module

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.driver import (
    JOB_CHECKER,
    after_method,
    end_batch_afterwards,
    engine_among,
    name_parts,
    original_model,
)

_UNSUPPORTED_STRATEGIES = {
    "ColossalAIStrategy": "Colossal-AI",
    "DDPFullyShardedStrategy": "FairScale's FSDP",
    "DDPFullyShardedPlugin": "FairScale's FSDP",  # its name in Lightning 1.5
}


def strategy_of(trainer: Any) -> Any:
    """Return the strategy, which Lightning 1.5 calls a training type plugin."""
    return trainer.strategy if hasattr(trainer, "strategy") else trainer.training_type_plugin


def unsupported_engine(trainer: Any) -> str | None:
    return engine_among([strategy_of(trainer)], _UNSUPPORTED_STRATEGIES)


def mark_batch(checker: Checker, trainer: Any, batch_idx: int) -> None:
    accumulating = batch_idx % (trainer.accumulate_grad_batches or 1) != 0  # Lightning clears by this same rule
    checker.mark_iteration(trainer.fit_loop.epoch_loop.total_batch_idx, accumulating=accumulating)


@after_method
def on_train_start(result: object, strategy: Any) -> None:
    module = strategy.lightning_module
    JOB_CHECKER.begin_run(unsupported_engine(module.trainer))
    name_parts(JOB_CHECKER, [module], module.trainer.optimizers)


@after_method
def on_train_batch_start(result: object, strategy: Any, batch: object, batch_idx: int, *_: Any, **__: Any) -> None:
    mark_batch(JOB_CHECKER, strategy.lightning_module.trainer, batch_idx)


on_train_end = teardown = start_training = end_batch_afterwards


@dataclass
class _FabricState:
    """A _FabricState is what the driver remembers about one Fabric object."""

    models: weakref.WeakSet[Module] = field(default_factory=weakref.WeakSet)
    unsynced_at: int | None = None  # `JOB_CHECKER.steps` at the start of the last batch, if that skipped its sync


_fabrics: weakref.WeakKeyDictionary[Any, _FabricState] = weakref.WeakKeyDictionary()


def _state_of(fabric: Any) -> _FabricState:
    if fabric not in _fabrics:
        _fabrics[fabric] = _FabricState()
        JOB_CHECKER.begin_run()
    return _fabrics[fabric]


@after_method
def setup(prepared: Any, fabric: Any, *_: Any, **__: Any) -> None:
    models = _state_of(fabric).models
    parts = prepared if isinstance(prepared, tuple) else (prepared,)
    models.update(original_model(part.module) for part in parts if isinstance(part, Module))
    name_parts(JOB_CHECKER, list(models), [part.optimizer for part in parts if hasattr(part, "param_groups")])


setup_module = setup_optimizers = setup


@after_method
def no_backward_sync(block: ContextManager[Any], fabric: Any, module: object, enabled: bool = True) -> Any:
    state = _state_of(fabric)

    def is_accumulating() -> bool:
        # A GAN also skips the sync of a gradient that it will throw away, but it steps before its next block.
        adds = state.unsynced_at == JOB_CHECKER.steps
        state.unsynced_at = JOB_CHECKER.steps if enabled else None
        return adds

    return JOB_CHECKER.batch(block, is_accumulating)
