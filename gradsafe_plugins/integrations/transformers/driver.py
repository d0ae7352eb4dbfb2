"""The Trainer of transformers, seen from the handler of its callbacks. Its Accelerator gives the names."""

from __future__ import annotations

import weakref
from typing import Any

from gradsafe_plugins.integrations.loop import LOOP, reads_framework

_batches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by handler


@reads_framework
def call_event(result: object, handler: Any, event: str, args: Any, state: Any, *_: Any, **__: Any) -> None:
    if event == "on_train_begin":
        LOOP.begin_run()
    elif event == "on_step_begin":
        _batches[handler] = state.global_step * args.gradient_accumulation_steps
        LOOP.mark_iteration(_batches[handler])
    elif event == "on_substep_end" and handler in _batches:
        _batches[handler] += 1
        LOOP.mark_iteration(_batches[handler], accumulating=True)
    elif event == "on_step_end":
        LOOP.end_marks()
