"""This driver tells a checker of the batches of transformers' Trainer. Accelerate's driver gives the names."""

from __future__ import annotations

import weakref
from typing import Any

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.driver import JOB_CHECKER, after_method, end_batch_afterwards


def mark_batch(checker: Checker, event: str, args: Any, state: Any, last: int) -> int:
    """Mark the batch that follows "on_step_begin" or "on_substep_end", and return its index, given the `last` one."""
    index = state.global_step * args.gradient_accumulation_steps if event == "on_step_begin" else last + 1
    checker.mark_iteration(index, accumulating=event != "on_step_begin")
    return int(index)


_batches: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # the last index, by callback handler


@after_method
def call_event(result: object, handler: Any, event: str, args: Any, state: Any, *_: Any, **__: Any) -> None:
    if event == "on_train_begin":
        JOB_CHECKER.begin_run()
    elif event == "on_step_begin" or (event == "on_substep_end" and handler in _batches):
        _batches[handler] = mark_batch(JOB_CHECKER, event, args, state, _batches.get(handler, 0))
    elif event == "on_step_end":
        JOB_CHECKER.end_batch()


train = end_batch_afterwards
