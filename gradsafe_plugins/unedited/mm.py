"""The runners of mmcv and MMEngine."""

from __future__ import annotations

import weakref
from typing import Any

from gradsafe_plugins.frameworks.mm import is_accumulating, name_parts, unsupported_engine
from gradsafe_plugins.unedited.loop import LOOP, reads_framework

_begun: weakref.WeakSet[Any] = weakref.WeakSet()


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
