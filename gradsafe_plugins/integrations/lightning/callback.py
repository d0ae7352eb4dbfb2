"""This is the adapter for Lightning's Trainer, which users import from `gradsafe_plugins.lightning`.

Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`, each with a Callback class of its own.
"""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, Sequence

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.integrations import adapter
from gradsafe_plugins.integrations.driver import name_parts
from gradsafe_plugins.integrations.lightning.driver import mark_batch, unsupported_engine
from gradsafe_plugins.integrations.lightning.spawn import Mailbox
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.settings import Settings


def _callback_classes() -> tuple[type, ...]:
    """Return the Callback class of each of the two packages, newest first. An old or broken package is skipped."""
    namespaces, errors = adapter.find_frameworks("lightning.pytorch", "pytorch_lightning")
    newest_first = sorted(namespaces.values(), key=adapter.version_of, reverse=True)
    if usable := [each.Callback for each in newest_first if adapter.version_of(each) >= (1, 5)]:
        return tuple(dict.fromkeys(usable))
    if errors:
        raise errors.popitem()[1]
    found, package = "it is not installed", "lightning"
    for name, namespace in namespaces.items():
        found = f"{name} {getattr(namespace, '__version__', 'of an unknown version')} is installed"
        package = name.partition(".")[0].replace("_", "-")
    install = f'pip install "{package}>=1.5"'
    raise adapter.FrameworkError("gradsafe_plugins.lightning", "Lightning 1.5 or later", found, install)


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Trainer and LightningCLI accept only the Callback class of their own package, so derive from both.
    Callback = type("Callback", _callback_classes(), {})


class GradSafeCallback(adapter.Adapter, Callback):
    """This callback checks each `Trainer.fit` for overwritten saved tensors and for steps in the wrong order.

    It keeps no state in checkpoints, so a resumed run, like a second `fit`, is checked afresh.

    Args:
        check_iters: How many of the first batches get every check, or "all".
        on_violation: What to do about an error: "patch" (repair it), "anomaly", "raise" or "warn".
        strict: Whether warnings stop the run too.
        ignore: Findings to silence, each a rule's name or "rule:path[:line]".
        report_path: Where to write the report as JSON.
        max_copy_mb: The most memory that copies of saved tensors may take.
        always_on: Whether lighter checks go on after the first `check_iters` batches.
        baseline: An earlier report. Its findings are repaired, shown as known, and stop nothing.

    Example:
        >>> callback = GradSafeCallback(check_iters=50)
        >>> Trainer(callbacks=[callback]).fit(model, loader)
        >>> print(callback.report)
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
        """Return the findings of the current or the latest `fit`. After `ddp_spawn`, they are those of rank 0."""
        return self._mailbox.report or self.checker.report

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.checker.stop()  # still running if another callback's on_exception raised before ours was called
        self._mailbox.report = self._logged_count = None
        is_old_name = any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__)
        logger = logging.getLogger("pytorch_lightning.gradsafe" if is_old_name else "lightning.pytorch.gradsafe")
        if self._start_checker(logger, unsupported_engine(trainer)):
            name_parts(self.checker, [pl_module], trainer.optimizers)
            if self._mailbox.is_in_worker:  # Lightning calls on_exception only in the parent
                adapter.CallGuard(self._on_error_in_worker).guard(trainer.fit_loop, "advance")

    def _on_error_in_worker(self, error: BaseException) -> None:
        if not isinstance(error, StopIteration):  # Lightning raises StopIteration to end its loop normally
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

    # If the other package is Lightning 2.x, its versions of these two hooks would refuse Lightning 1.9's extra
    # argument.
    def on_before_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_predict_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _log_count(self, trainer: Any) -> None:
        # Avoid pl_module.log, which makes a tensor at every batch and drops values between logging steps.
        count = len(self.checker.report.findings)
        if count != self._logged_count:
            self._logged_count = count
            # From Lightning 1.6.5, metrics are logged by batch, while `global_step` counts the steps of all optimizers.
            step = int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))
            for logger in trainer.loggers if hasattr(trainer, "loggers") else [trainer.logger]:  # Lightning 1.5
                if logger is not None:
                    logger.log_metrics({adapter.FINDINGS_METRIC: count}, step=step)
