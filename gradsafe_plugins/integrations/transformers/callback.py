"""The callback for transformers.Trainer."""

from __future__ import annotations

import inspect
import logging
from typing import Any

from gradsafe_plugins._python.heap import locals_of
from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.accelerate.driver import name_prepared, unsupported_engine
from gradsafe_plugins.integrations.adapter import FINDINGS_METRIC, Adapter, CallGuard, require_framework, start_checking

require_framework(
    "transformers", minimum=(4, 40), adapter="GradSafeTrainerCallback", install='pip install "transformers>=4.40"'
)

from transformers import Trainer, TrainerCallback  # noqa: E402

# What Trainer's loop calls after on_train_begin; each version has some of these.
LOOP_METHODS = ("_run_epoch", "_finalize_training", "get_batch_samples", "training_step", "_maybe_log_save_evaluate")


class GradSafeTrainerCallback(Adapter, TrainerCallback):
    """Checks each `Trainer.train`. Takes gradsafe's settings as keywords, and keeps no state in checkpoints."""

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
        start_checking(self.checker, logging.getLogger("transformers.gradsafe"), engine)
        if self.checker.active and trainer:
            # Trainer's loop tells no callback of an exception.
            guard = self._guard = CallGuard(self._stop)
            for name in LOOP_METHODS:
                guard.wrap(trainer, name)
            guard.wrap(trainer.optimizer, "step")
            guard.wrap(trainer.callback_handler, "call_event")
            guard.replacements.replace(
                vars(trainer.callback_handler), "on_log", self._with_count(trainer.callback_handler)
            )
            name_prepared(self.checker, trainer.accelerator)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch = state.global_step * args.gradient_accumulation_steps
        if self.checker.active:
            self.checker.mark_iteration(self._batch)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batch += 1
        if self.checker.active:
            self.checker.mark_iteration(self._batch, accumulating=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop()

    def _stop(self, error: BaseException | None = None) -> None:
        if self._guard is not None:
            self._guard.replacements.restore()
            self._guard = None
        self.checker.stop(error)

    def _with_count(self, handler: Any) -> Any:
        """Our own on_log would come after the trackers'. Trainer.log would put the count into checkpoints."""
        on_log = handler.on_log

        def with_count(args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
            # Not on a copy: `logs` may be the metrics that Trainer returns, and callbacks may add to them.
            logs[FINDINGS_METRIC] = len(self.report.findings)
            try:
                return on_log(args, state, control, logs, **kwargs)
            finally:
                logs.pop(FINDINGS_METRIC, None)

        return with_count


def _calling_trainer() -> Any:
    """Callbacks are not handed their Trainer, but it is on the stack. None if another loop fires the events."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(locals_of(frame).get("self"), Trainer):
        frame = frame.f_back
    return locals_of(frame)["self"] if frame else None
