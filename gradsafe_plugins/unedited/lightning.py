"""Lightning's Trainer, seen from its strategy, which is told of each batch as a callback is."""

from __future__ import annotations

from typing import Any

from gradsafe_plugins.frameworks.lightning import mark_batch, name_parts, unsupported_engine
from gradsafe_plugins.unedited.loop import LOOP, reads_framework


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
