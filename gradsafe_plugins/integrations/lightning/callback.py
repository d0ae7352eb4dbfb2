"""The Lightning callback.

Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`, each with a Callback class of its own.
"""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, Sequence

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations.adapter import (
    FINDINGS_METRIC,
    CallGuard,
    FrameworkError,
    find_framework,
    start_checking,
    version_of,
)
from gradsafe_plugins.integrations.lightning.driver import logging_step_of, mark_batch, name_parts, unsupported_engine
from gradsafe_plugins.integrations.lightning.spawn import Mailbox
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.settings import Settings

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
OLDEST = (1, 5)


def callback_classes() -> tuple[type, ...]:
    """The Callback class of every usable namespace, newest first. An old or broken one is passed over."""
    usable = []
    found = "it is not installed"
    package = "lightning"
    import_error = None
    for name in NAMESPACES:
        try:
            namespace = find_framework(name)
        except Exception as error:
            import_error = error
            continue
        if namespace is None:
            continue
        if version_of(namespace) >= OLDEST:
            usable.append(namespace)
        else:
            found = f"{name} {getattr(namespace, '__version__', 'of an unknown version')} is installed"
            package = name.partition(".")[0].replace("_", "-")
    if usable:
        return tuple(dict.fromkeys(each.Callback for each in sorted(usable, key=version_of, reverse=True)))
    if import_error:
        raise import_error
    oldest = ".".join(map(str, OLDEST))
    needs = f"Lightning {oldest} or later"
    raise FrameworkError("gradsafe_plugins.lightning", needs, found, f'pip install "{package}>={oldest}"')


def logger_of(trainer: object) -> logging.Logger:
    """A child of the logger that this Trainer's namespace writes to."""
    legacy = any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__)
    return logging.getLogger("pytorch_lightning.gradsafe" if legacy else "lightning.pytorch.gradsafe")


def metric_loggers_of(trainer: Any) -> list[Any]:
    """Lightning 1.5 has at most one, which stands for all that the Trainer was given."""
    if hasattr(trainer, "loggers"):
        return list(trainer.loggers)
    return [] if trainer.logger is None else [trainer.logger]


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Each Trainer and each LightningCLI insists on the Callback class of its own namespace.
    Callback = type("Callback", callback_classes(), {})


class GradSafeCallback(Callback):
    """Checks each `Trainer.fit` for overwritten saved tensors and for steps in the wrong order.

    It keeps no state in checkpoints: a resumed run, like a second `fit`, is watched afresh.

    Args:
        check_iters: How many batches to watch, or "all".
        on_violation: What to do about an error: "patch", "anomaly", "raise" or "warn".
        strict: Whether warnings stop the run too.
        ignore: Findings to silence, each a rule's name or "rule:path[:line]".
        report_path: Where to write the report as JSON.
        max_copy_mb: The most memory that copies of saved tensors may take.
        always_on: Whether the batches after the watched ones are checked too.
        baseline: An earlier report. Its findings are repaired, shown as known, and stop nothing.
    """

    # LightningCLI builds its options from this signature, so the settings are spelled out.
    def __init__(
        self,
        *,
        check_iters: int | str = Settings.check_iters,
        on_violation: str = Settings.on_violation,
        strict: bool = Settings.strict,
        ignore: Sequence[str] | str = (),
        report_path: str | os.PathLike[str] | None = Settings.report_path,
        max_copy_mb: float = Settings.max_copy_mb,
        always_on: bool = Settings.always_on,
        baseline: str | os.PathLike[str] | None = Settings.baseline,
    ) -> None:
        self.checker = Checker(check_iters, on_violation, strict, ignore, report_path, max_copy_mb, always_on, baseline)
        self._mailbox = Mailbox()
        self._logged_count: int | None = None

    @property
    def report(self) -> Report:
        """The findings of the current or the latest `fit`. After `ddp_spawn`, those of rank 0."""
        return self._mailbox.report or self.checker.report

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.checker.stop()  # still running if another callback's on_exception raised before ours was called
        self._mailbox.report = self._logged_count = None
        start_checking(self.checker, logger_of(trainer), unsupported_engine(trainer))
        if self.checker.active:
            name_parts(self.checker, trainer, pl_module)
            if self._mailbox.is_in_worker:  # Lightning calls on_exception only in the parent
                CallGuard(self._on_error_in_worker).wrap(trainer.fit_loop, "advance")

    def _on_error_in_worker(self, error: BaseException) -> None:
        if not isinstance(error, StopIteration):  # with which Lightning ends its loop
            self.checker.stop(error)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.checker.active:
            mark_batch(self.checker, trainer, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self.checker.active:
            self._log_count(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.checker.active:
            self.checker.stop()
            self._log_count(trainer)  # some rules are decided at exit
        self._mailbox.send_home(self.checker.report, trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.checker.stop(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.checker.stop()  # the Tuner leaves `fit` with neither on_train_end nor on_exception

    # With 2.x installed under the other name, the inherited versions of these two would refuse 1.9's extra argument.
    def on_before_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_predict_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _log_count(self, trainer: Trainer) -> None:
        # Not through pl_module.log: that makes a tensor at every batch, and drops values between logging steps.
        count = len(self.checker.report.findings)
        if count != self._logged_count:
            self._logged_count = count
            for logger in metric_loggers_of(trainer):
                logger.log_metrics({FINDINGS_METRIC: count}, step=logging_step_of(trainer))
