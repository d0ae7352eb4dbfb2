"""Lightning's Trainer. The handlers follow its strategy, which is told of each batch as a callback is."""

from __future__ import annotations

from typing import Any

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import engine_among, name_optimizers
from gradsafe_plugins.integrations.loop import LOOP, reads_framework

UNSUPPORTED_STRATEGIES = {
    "ColossalAIStrategy": "Colossal-AI",
    "DDPFullyShardedStrategy": "FairScale's FSDP",
    "DDPFullyShardedPlugin": "FairScale's FSDP",  # its name in Lightning 1.5
}


def strategy_of(trainer: Any) -> Any:
    """Lightning 1.5 calls it a training type plugin."""
    return trainer.strategy if hasattr(trainer, "strategy") else trainer.training_type_plugin


def logging_step_of(trainer: Any) -> int:
    """From Lightning 1.6.5 metrics go by batches, while `global_step` counts the steps of all optimizers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def unsupported_engine(trainer: Any) -> str | None:
    return engine_among([strategy_of(trainer)], UNSUPPORTED_STRATEGIES)


def name_parts(checker: Checker, trainer: Any, module: Any) -> None:
    checker.name_module(module, type(module).__name__)
    name_optimizers(checker, trainer.optimizers, [module])


def mark_batch(checker: Checker, trainer: Any, batch_idx: int) -> None:
    accumulating = batch_idx % (trainer.accumulate_grad_batches or 1) != 0  # Lightning clears by this same rule
    checker.mark_iteration(trainer.fit_loop.epoch_loop.total_batch_idx, accumulating=accumulating)


@reads_framework
def on_train_start(result: object, strategy: Any) -> None:
    module = strategy.lightning_module
    LOOP.begin_run(unsupported_engine(module.trainer))
    name_parts(LOOP, module.trainer, module)


@reads_framework
def on_train_batch_start(result: object, strategy: Any, batch: object, batch_idx: int, *_: Any, **__: Any) -> None:
    mark_batch(LOOP, strategy.lightning_module.trainer, batch_idx)


def on_train_end(result: object, strategy: Any) -> None:
    LOOP.end_marks()


teardown = on_train_end  # also after an exception, except in Lightning 1.5
