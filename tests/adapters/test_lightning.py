"""GradSafeCallback on the real Trainer, in each namespace that is installed."""

import csv
import importlib
import logging
import signal
import sys

import pytest
import torch
from adapters.conformance import (
    ITERATIONS,
    WINDOW,
    Conformance,
    EarlyStepGan,
    Gan,
    MutatingPyramid,
    Pyramid,
    assert_at,
    assert_same_weights,
    rules,
)
from adapters.lightning_driver import NAMESPACES, fit, loader, module_class, trainer
from support import torch_state

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.checker import active_checker
from gradsafe_plugins.integrations.adapter import version_of

if not NAMESPACES:
    pytest.skip("Lightning is not installed", allow_module_level=True)

from gradsafe_plugins.lightning import GradSafeCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(params=NAMESPACES)
def pl(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGINT)
    yield importlib.import_module(request.param)
    signal.signal(signal.SIGINT, handler)  # after Ctrl-C, Lightning leaves it ignored


class TestLightning(Conformance):
    @pytest.fixture(autouse=True)
    def _namespace(self, pl):
        self.pl = pl

    def attach(self, **settings):
        return GradSafeCallback(**settings)

    def train(self, program, adapter):
        fit(self.pl, program, [adapter] if adapter else [])


def check_both_ways(pl, module=None, options=dict):
    """The healthy model is left alone, and the faulty one trains to the same weights. `options` makes Trainer's."""
    expected = Pyramid()
    fit(pl, expected, [], module, **options())
    assert not torch.equal(expected.coarse.weight, Pyramid().coarse.weight)
    for model, check_iters, found in [
        (Pyramid, "all", []),
        (MutatingPyramid, "all", ["saved-tensor-mutated"]),
        (MutatingPyramid, WINDOW, ["saved-tensor-mutated"]),
    ]:
        program, callback = model(), GradSafeCallback(check_iters=check_iters)
        fit(pl, program, [callback], module, **options())
        assert rules(callback.report) == found
        assert callback.report.checked.backwards > 0
        assert_same_weights(program, expected)
        assert active_checker() is None


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3, "max_epochs": 2},
        {"gradient_clip_val": 0.05},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"val_check_interval": 3, "limit_val_batches": 2, "num_sanity_val_steps": 1},
        {"detect_anomaly": True},
    ],
    ids=["accumulation", "clip-norm", "clip-value", "validation-in-mid-epoch", "detect-anomaly"],
)
def test_trainer_options(pl, options):
    check_both_ways(pl, options=lambda: options)


def test_validation_inside_an_accumulation_window(pl):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 3, "limit_val_batches": 2}
    if version_of(pl) >= (2, 1):
        check_both_ways(pl, options=lambda: options)
    else:  # it clears the gradients before every validation, and so does lose a batch
        callback = GradSafeCallback()
        fit(pl, Pyramid(), [callback], **options)
        assert rules(callback.report) == ["gradient-discarded"]


def test_bfloat16(pl):
    check_both_ways(pl, options=lambda: {"precision": "bf16-mixed" if version_of(pl) >= (2,) else "bf16"})


def test_a_gradient_scaler_that_skips_steps(pl):
    if version_of(pl) < (2, 1):
        pytest.skip("this Lightning scales gradients only on CUDA")
    scalers = []

    def options():
        scalers.append(torch.amp.GradScaler("cpu", init_scale=2.0**19))
        return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scalers[-1])]}

    check_both_ways(pl, options=options)
    assert all(scaler.get_scale() < 2.0**19 for scaler in scalers)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_batches_that_return_no_loss(pl, accumulate):
    class Skipping(module_class(pl)):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (1, 4, 5) else loss

    check_both_ways(pl, Skipping, lambda: {"accumulate_grad_batches": accumulate})


def test_epochs_cut_short(pl):
    class Short(module_class(pl)):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    check_both_ways(pl, Short, lambda: {"max_epochs": 3, "accumulate_grad_batches": 2})


def test_an_early_stop(pl):
    class Stopping(module_class(pl)):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.should_stop = batch_idx == 4

    check_both_ways(pl, Stopping)


def test_an_optimizer_with_several_closure_calls(pl):
    class WithLbfgs(module_class(pl)):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    check_both_ways(pl, WithLbfgs)


def test_toggled_optimizers_are_healthy(pl):
    class Toggling(module_class(pl)):
        def training_step(self, batch, batch_idx):
            for index, optimizer in enumerate(self.optimizers()):
                self.toggle_optimizer(optimizer, *([index] if version_of(pl) < (2,) else []))
                self.manual_backward(self.program.losses(batch)[1 - index])
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(index if version_of(pl) < (2,) else optimizer)

    expected, program, callback = Gan(), Gan(), GradSafeCallback(strict=True)
    fit(pl, expected, [], Toggling)
    fit(pl, program, [callback], Toggling)
    assert_same_weights(program, expected)
    assert (callback.report.findings, callback.report.checked.steps) == ([], 2 * ITERATIONS)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_optimizer_loop_of_lightning_1_is_healthy(pl, accumulate):
    if version_of(pl) >= (2,):
        pytest.skip("Lightning 2 has no optimizer_idx")

    class Indexed(module_class(pl)):
        def __init__(self, program):
            super().__init__(program)
            self.automatic_optimization = True

        def training_step(self, batch, batch_idx, optimizer_idx):
            return self.program.losses(batch)[1 - optimizer_idx]

    expected, program, callback = Gan(), Gan(), GradSafeCallback(strict=True)
    fit(pl, expected, [], Indexed, accumulate_grad_batches=accumulate)
    fit(pl, program, [callback], Indexed, accumulate_grad_batches=accumulate)
    assert_same_weights(program, expected)
    assert (callback.report.findings, callback.report.checked.steps) == ([], 2 * ITERATIONS // accumulate)


def test_a_clear_inside_the_accumulation_window_is_flagged(pl):
    class Clearing(module_class(pl)):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            return super().training_step(batch, batch_idx)

    callback = GradSafeCallback()
    fit(pl, Pyramid(), [callback], Clearing, accumulate_grad_batches=2)
    (finding,) = callback.report.findings
    assert (finding.rule, finding.culprit.source.strip()) == ("gradient-discarded", "self.zero_grad()")


def test_findings_name_the_optimizer_and_the_module(pl):
    callback = GradSafeCallback()
    fit(pl, EarlyStepGan(), [callback])
    (finding,) = callback.report.findings
    assert finding.optimizers["stepped"] == "SGD(program.critic)"
    assert finding.victims[0].module.startswith("Driven.program.critic.")


@pytest.mark.parametrize(("writes", "resumes"), [(True, False), (False, True), (True, True)])
def test_checkpoints_do_not_depend_on_gradsafe(pl, tmp_path, writes, resumes):
    def two_halves(first_checked, second_checked):
        first = fit(pl, *((MutatingPyramid(), [GradSafeCallback()]) if first_checked else (Pyramid(), [])))
        first.save_checkpoint(tmp_path / "half.ckpt")
        assert b"gradsafe_plugins" not in (tmp_path / "half.ckpt").read_bytes()
        program, callbacks = (
            (MutatingPyramid(), [GradSafeCallback(check_iters=2)]) if second_checked else (Pyramid(), [])
        )
        second = trainer(pl, callbacks, max_epochs=2)
        second.fit(module_class(pl)(program), loader(program), ckpt_path=str(tmp_path / "half.ckpt"))
        assert program.forwards == ITERATIONS
        return program, callbacks

    program, callbacks = two_halves(writes, resumes)
    assert_same_weights(program, two_halves(False, False)[0])
    for callback in callbacks:
        first = ITERATIONS if version_of(pl) >= (1, 6) else 0  # 1.5 keeps no count of batches in a checkpoint
        assert [finding.iteration for finding in callback.report.findings] == [first]
        assert callback.report.checked.iterations == 2


def test_a_second_fit_gets_a_fresh_report(pl):
    callback = GradSafeCallback()
    fit(pl, MutatingPyramid(), [callback])
    first = callback.report
    fit(pl, Pyramid(), [callback])
    assert (rules(first), rules(callback.report)) == (["saved-tensor-mutated"], [])
    assert callback.report.checked.iterations == ITERATIONS


def test_validating_and_predicting_after_fit_keep_the_report(pl):
    program, callback = MutatingPyramid(), GradSafeCallback()
    fitted = fit(pl, program, [callback], limit_val_batches=1)
    fitted.validate(fitted.lightning_module, loader(program), verbose=False)
    batches = torch.utils.data.DataLoader(program.batches)  # Lightning 1.5 predicts only with a batch sampler
    assert len(fitted.predict(fitted.lightning_module, batches)) == ITERATIONS
    assert rules(callback.report) == ["saved-tensor-mutated"]


def test_the_count_reaches_the_trainers_logger(pl, tmp_path):
    class FaultyLater(MutatingPyramid):
        def merge(self, total, level):
            return super().merge(total, level) if self.forwards > 2 else total + level

    logger = pl.loggers.CSVLogger(str(tmp_path))
    fit(pl, FaultyLater(), [GradSafeCallback()], logger=logger)
    with open(f"{logger.log_dir}/metrics.csv", newline="") as file:
        rows = [(int(row["step"]), int(row["gradsafe/findings"])) for row in csv.DictReader(file)]
    assert rows == [(0, 0), (2, 1)]


def test_the_count_lies_on_the_axis_of_lightnings_own_metrics(pl, tmp_path):
    class TwoOptimizers(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.weights = torch.nn.ParameterList(torch.nn.Parameter(torch.ones(2)) for _ in range(2))

        def configure_optimizers(self):
            return [torch.optim.SGD([weight], lr=0.1) for weight in self.weights]

        def training_step(self, batch, index):
            for weight, optimizer in zip(self.weights, self.optimizers()):
                optimizer.zero_grad()
                h = weight.tanh()
                self.manual_backward((h.mul_(2) if index >= 3 else h).sum())
                optimizer.step()
            self.log("batch", float(index))

    logger = pl.loggers.CSVLogger(str(tmp_path))
    trainer(pl, [GradSafeCallback()], logger=logger, log_every_n_steps=1).fit(TwoOptimizers(), loader(Pyramid()))
    with open(f"{logger.log_dir}/metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    (found,) = [row["step"] for row in rows if row["gradsafe/findings"] == "1"]
    assert [row["step"] for row in rows if row["batch"] == "3.0"] == [found]


def test_findings_go_to_lightnings_log(pl, caplog):
    lightning_log = logging.getLogger(pl.__name__)
    lightning_log.addHandler(caplog.handler)
    try:
        fit(pl, MutatingPyramid(), [GradSafeCallback()])
    finally:
        lightning_log.removeHandler(caplog.handler)
    assert any(
        record.name == f"{pl.__name__}.gradsafe" and "total += level" in record.getMessage()
        for record in caplog.records
    )


def test_the_callback_may_be_passed_bare(pl):
    callback = GradSafeCallback()
    fit(pl, MutatingPyramid(), callback)
    assert_at(callback.report.findings[0].culprit, MutatingPyramid.merge, "# overwrites")


@pytest.mark.parametrize("on_violation", ["patch", "anomaly"])
def test_a_failure_in_another_callback_leaves_nothing(pl, on_violation):
    class Failing(pl.Callback):
        def on_train_end(self, trainer, pl_module):
            raise ZeroDivisionError

    fit(pl, Pyramid(), [])
    before = torch_state()
    with pytest.raises(ZeroDivisionError):
        fit(pl, Pyramid(), [Failing(), GradSafeCallback(on_violation=on_violation)], detect_anomaly=True)
    assert (active_checker(), torch_state(), torch.is_anomaly_enabled()) == (None, before, False)


def test_lightning_cli_reads_the_kits_config(pl, request, monkeypatch):
    pytest.importorskip("jsonargparse")
    if version_of(pl) < (2,):
        pytest.skip("Lightning 1's CLI needs an older jsonargparse")
    program = MutatingPyramid()

    class Configured(module_class(pl)):
        def __init__(self):
            super().__init__(program)

        def train_dataloader(self):
            return loader(program)

    monkeypatch.setattr(sys, "argv", ["train.py"])
    config = request.config.rootpath / "lightning" / "gradsafe.yaml"
    arguments = ["fit", "--trainer.callbacks=LearningRateMonitor", f"--config={config}", "--trainer.max_epochs=1"]
    arguments += ["--trainer.accelerator=cpu", "--trainer.callbacks.check_iters=all"]
    cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI(Configured, args=arguments)
    (callback,) = [each for each in cli.trainer.callbacks if isinstance(each, GradSafeCallback)]
    assert any(isinstance(each, pl.callbacks.LearningRateMonitor) for each in cli.trainer.callbacks)
    assert "class_path: gradsafe_plugins.lightning.GradSafeCallback" in cli.parser.dump(cli.config)
    assert (rules(callback.report), callback.checker.settings.check_iters) == (["saved-tensor-mutated"], "all")


def test_an_unsupported_strategy_is_a_blind_spot_and_keeps_pytorchs_check(pl):
    if version_of(pl) < (1, 8):
        pytest.skip("Lightning has a strategy for Colossal-AI from 1.8")

    class ColossalAIStrategy(pl.strategies.SingleDeviceStrategy):
        """Stands in by name: the real one needs a GPU."""

    callback = GradSafeCallback()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(pl, MutatingPyramid(), [callback], strategy=ColossalAIStrategy(), accelerator="auto")
    (blind_spot,) = callback.report.blind_spots
    assert blind_spot.startswith("Colossal-AI")


def test_a_second_fit_inside_an_outer_checker(pl):
    expected, program, callback = Pyramid(), MutatingPyramid(), GradSafeCallback(check_iters=WINDOW)
    torch.manual_seed(0)
    fit(pl, expected, [])
    with Checker() as outer:
        fit(pl, Pyramid(), [])
        torch.manual_seed(0)
        fit(pl, program, [callback])
    assert_same_weights(program, expected)
    assert rules(outer.report) == rules(callback.report) == ["saved-tensor-mutated"]


def test_the_anomaly_policy_leaves_the_trainers_own_anomaly_mode_off_afterwards(pl):
    with pytest.raises(GradSafeError):
        fit(pl, MutatingPyramid(), [GradSafeCallback(on_violation="anomaly")], detect_anomaly=True)
    left_on = torch.is_anomaly_enabled()
    torch.set_anomaly_enabled(False)
    assert not left_on
