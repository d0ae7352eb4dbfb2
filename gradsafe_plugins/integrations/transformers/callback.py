"""This is the adapter for transformers.Trainer, which users import from `gradsafe_plugins.accelerate`."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from gradsafe_plugins._python.heap import locals_of
from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.accelerate.driver import name_prepared, unsupported_engine
from gradsafe_plugins.integrations.adapter import FINDINGS_METRIC, Adapter, CallGuard, require_framework
from gradsafe_plugins.integrations.transformers.driver import mark_batch

require_framework("transformers", (4, 40), adapter="GradSafeTrainerCallback")

from transformers import Trainer, TrainerCallback  # noqa: E402

# Trainer's loop calls these after on_train_begin; each version has some of them.
_LOOP_METHODS = ("_run_epoch", "_finalize_training", "get_batch_samples", "training_step", "_maybe_log_save_evaluate")


class GradSafeTrainerCallback(Adapter, TrainerCallback):
    """This callback checks each `Trainer.train`. It keeps no state in checkpoints.

    Args:
        **settings: The keywords of `Checker`, such as `check_iters` and `on_violation`.

    Example:
        >>> callback = GradSafeTrainerCallback(check_iters=50)
        >>> Trainer(model, args, train_dataset=dataset, callbacks=[callback]).train()
        >>> print(callback.report)
    """

    def __init__(self, **settings: Any) -> None:
        self.checker = Checker(**settings)
        self._guard: CallGuard | None = None
        self._batch = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()
        trainer = _calling_trainer()
        engine = unsupported_engine(trainer.accelerator) if trainer else None
        if self._start_checker(logging.getLogger("transformers.gradsafe"), engine) and trainer:
            self._guard = CallGuard(self._stop)  # Trainer's loop tells no callback of an exception
            self._guard.guard(trainer, *_LOOP_METHODS)
            self._guard.guard(trainer.optimizer, "step")
            self._guard.guard(trainer.callback_handler, "call_event")
            self._guard.wrap(trainer.callback_handler, "on_log", self._log_with_count)
            name_prepared(self.checker, trainer.accelerator)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch = mark_batch(self.checker, "on_step_begin", args, state, self._batch)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch = mark_batch(self.checker, "on_substep_end", args, state, self._batch)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self, error: BaseException | None = None) -> None:
        if self._guard is not None:
            self._guard.restore()
            self._guard = None
        self.checker.stop(error)

    def _log_with_count(self, on_log: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        """Add the count of findings to `logs`. An `on_log` would miss the trackers, and Trainer.log would save it."""
        # Change `logs` itself, not a copy: it may be the metrics that Trainer returns, and callbacks may add to it.
        logs[FINDINGS_METRIC] = len(self.report.findings)
        try:
            return on_log(args, state, control, logs, **kwargs)
        finally:
            logs.pop(FINDINGS_METRIC, None)


def _calling_trainer() -> Any:
    """Return the Trainer on the stack, since callbacks are not handed it, or None if another loop fires the events."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(locals_of(frame).get("self"), Trainer):
        frame = frame.f_back
    return locals_of(frame)["self"] if frame else None
