"""The hooks in the real runners of whichever mmcv is installed: 0.2.16 or 1.x."""

import copy
import inspect
import logging
import pickle
import time

import pytest
import torch
from adapters.conformance import (
    ITERATIONS,
    WINDOW,
    Conformance,
    EarlyStepGan,
    MutatingPyramid,
    Pyramid,
    assert_same_weights,
    rules,
)
from support import torch_state
from torch.utils.data import DataLoader

from gradsafe_plugins.checker import active_checker

mmcv_runner = pytest.importorskip("mmcv.runner")

from gradsafe_plugins.mmcv_hooks import GradSafeHook, SafeOptimizerHook, install, uninstall  # noqa: E402

HAS_REGISTRY = hasattr(mmcv_runner, "HOOKS")
needs_mmcv_1 = pytest.mark.skipif(not HAS_REGISTRY, reason="needs mmcv 1.x")
ACCUMULATES = hasattr(mmcv_runner, "GradientCumulativeOptimizerHook")
needs_accumulation = pytest.mark.skipif(not ACCUMULATES, reason="this mmcv has no hook that accumulates")
# The fp16 hook of the first 1.3 releases halves the model and steps a copy of it. Later ones use torch's GradScaler.
HAS_MASTER_WEIGHTS = hasattr(getattr(mmcv_runner, "Fp16OptimizerHook", None), "copy_params_to_fp16") and not hasattr(
    mmcv_runner.hooks.optimizer, "GradScaler"
)
LOGGER = logging.getLogger("test_mmcv")
CLIP = {"max_norm": 0.05, "norm_type": 2}


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the runners sleep between epochs
    monkeypatch.chdir(tmp_path)
    if not HAS_REGISTRY:
        install()
    yield
    uninstall()


def make_runner(program, optimizer_config, by_epoch=True, checkpoints=False):
    optimizers = program.make_optimizers()

    def process(model, batch, train_mode):
        if program.steps_itself:
            program.update(batch, optimizers, torch.Tensor.backward)
            return {}
        return {"loss": model(batch), "num_samples": len(batch)}

    if HAS_REGISTRY:
        program.train_step = lambda batch, optimizer: process(program, batch, True)
        program.val_step = lambda batch, optimizer=None: process(program, batch, False)
        kind = mmcv_runner.EpochBasedRunner if by_epoch else mmcv_runner.IterBasedRunner
        optimizer = optimizers if program.steps_itself else optimizers["main"]
        runner = kind(program, optimizer=optimizer, work_dir="work", logger=LOGGER, meta={})
    else:
        runner = mmcv_runner.Runner(program, process, next(iter(optimizers.values())), "work", logger=LOGGER)
        if optimizer_config is None:
            optimizer_config = mmcv_runner.Hook()  # None would install the default
    runner.register_training_hooks({"policy": "fixed"}, optimizer_config, {"interval": 1 if checkpoints else -1})
    return runner


def run(runner, epochs=1, workflow=(("train", 1),)):
    loader = DataLoader(runner.model.batches, batch_size=None)
    length = epochs * ITERATIONS if type(runner).__name__ == "IterBasedRunner" else epochs
    runner._max_epochs, runner._max_iters = (None, length) if length != epochs else (length, None)
    runner.run([loader] * len(workflow), list(workflow), *([] if HAS_REGISTRY else [epochs]))
    return runner


def safe(**options):
    return {"type": "SafeOptimizerHook", **options}


def our_hook(runner):
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, (SafeOptimizerHook, GradSafeHook)))
    return hook


class FromConfig:
    """Stands for the hook that the runner will build from its config."""

    def __init__(self, settings):
        SafeOptimizerHook(**settings)
        self.settings = settings
        self.runner = None

    @property
    def report(self):
        return our_hook(self.runner).report


class TestEpochRunner(Conformance):
    by_epoch = True

    def attach(self, **settings):
        return FromConfig(settings)

    def train(self, program, adapter):
        optimizer_config = None if program.steps_itself else safe(**adapter.settings) if adapter else {}
        runner = make_runner(program, optimizer_config, self.by_epoch)
        if adapter:
            adapter.runner = runner
            if program.steps_itself and HAS_REGISTRY:
                runner.register_hook_from_cfg({"type": "GradSafeHook", **adapter.settings})
            elif program.steps_itself:
                runner.register_hook(GradSafeHook(**adapter.settings))
        run(runner)


@needs_mmcv_1
class TestIterationRunner(TestEpochRunner):
    by_epoch = False


def test_clipping_and_its_log_match_the_stock_hook():
    stock = run(make_runner(Pyramid(), {"grad_clip": CLIP}))
    checked = run(make_runner(MutatingPyramid(), safe(grad_clip=CLIP, check_iters=WINDOW)))
    assert_same_weights(checked.model, stock.model)
    assert not torch.equal(stock.model.coarse.weight, run(make_runner(Pyramid(), {})).model.coarse.weight)
    assert isinstance(our_hook(checked), mmcv_runner.OptimizerHook)
    if HAS_REGISTRY:
        assert len(stock.log_buffer.val_history["grad_norm"]) == ITERATIONS
        assert checked.log_buffer.val_history["grad_norm"] == stock.log_buffer.val_history["grad_norm"]


def scale_on_cpu(runner):
    """mmcv asks for a CUDA scaler, which switches itself off without a GPU. This one overflows at first."""
    for hook in runner.hooks:
        if hasattr(hook, "loss_scaler"):
            hook.loss_scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    runner.model.head.register_forward_hook(lambda module, inputs, output: output * 4)
    return runner


@needs_accumulation
@pytest.mark.filterwarnings("ignore:.*GradScaler")
@pytest.mark.parametrize("by_epoch", [True, False])
@pytest.mark.parametrize("model", [Pyramid, MutatingPyramid])
@pytest.mark.parametrize(
    ("stock_hook", "options"),
    [
        ("GradientCumulativeOptimizerHook", {"cumulative_iters": 3}),
        ("Fp16OptimizerHook", {"loss_scale": "dynamic"}),
        ("GradientCumulativeFp16OptimizerHook", {"cumulative_iters": 2, "loss_scale": "dynamic"}),
    ],
)
def test_accumulation_and_loss_scaling_match_the_stock_hooks(stock_hook, options, model, by_epoch):
    if "loss_scale" in options and not hasattr(getattr(torch, "amp", None), "GradScaler"):
        pytest.skip("needs a GradScaler for the CPU")
    options = {"grad_clip": CLIP, **options}
    stock = run(scale_on_cpu(make_runner(Pyramid(), {"type": stock_hook, **options}, by_epoch)), epochs=2)
    checked = run(scale_on_cpu(make_runner(model(), safe(check_iters=WINDOW, **options), by_epoch)), epochs=2)
    assert_same_weights(checked.model, stock.model)
    assert not torch.equal(checked.model.coarse.weight, Pyramid().coarse.weight)
    assert rules(our_hook(checked).report) == ([] if model is Pyramid else ["saved-tensor-mutated"])
    assert checked.meta.get("fp16") == stock.meta.get("fp16")
    if "loss_scale" in options:
        assert checked.meta["fp16"]["loss_scaler"]["scale"] < 2.0**127


@pytest.mark.skipif(not HAS_MASTER_WEIGHTS, reason="needs the fp16 hook of mmcv 1.3.0")
@pytest.mark.parametrize("check_iters", [WINDOW, "all"])
@pytest.mark.parametrize("model", [Pyramid, MutatingPyramid])
def test_master_weights_match_the_stock_hook(model, check_iters):
    def trained(program, optimizer_config):
        program.half = program.bfloat16  # the CPU has no float16 kernels
        program.batches = [batch.bfloat16() for batch in program.batches]
        program.batches[1] *= 2.0**50  # overflows, so that its step is skipped
        options = {"loss_scale": "dynamic", "distributed": False, "grad_clip": CLIP}
        return run(make_runner(program, {**optimizer_config, **options}))

    stock = trained(Pyramid(), {"type": "Fp16OptimizerHook"})
    checked = trained(model(), safe(check_iters=check_iters))
    assert_same_weights(checked.model, stock.model)
    assert not torch.equal(checked.model.coarse.weight, Pyramid().bfloat16().coarse.weight)
    assert our_hook(checked).loss_scaler.loss_scale == 2.0**31
    assert rules(our_hook(checked).report) == ([] if model is Pyramid else ["saved-tensor-mutated"])


@needs_mmcv_1
@pytest.mark.skipif(HAS_MASTER_WEIGHTS, reason="this mmcv keeps no scaler in the runner's meta")
@pytest.mark.filterwarnings("ignore:.*GradScaler")
def test_loss_scaling_works_in_a_runner_without_meta():
    runner = make_runner(Pyramid(), safe(loss_scale=512.0))
    runner.meta = None
    assert "loss_scaler" in run(runner).meta["fp16"]


@needs_accumulation
def test_a_clear_inside_the_accumulation_window_is_flagged():
    class Clearing(Pyramid):
        def forward(self, batch):
            self.zero_grad()
            return super().forward(batch)

    assert rules(our_hook(run(make_runner(Clearing(), safe(cumulative_iters=2)))).report) == ["gradient-discarded"]


def test_detect_anomalous_params_still_logs(caplog):
    if "detect_anomalous_params" not in inspect.signature(mmcv_runner.OptimizerHook).parameters:
        pytest.skip("this mmcv has no detect_anomalous_params")
    program = Pyramid()
    program.unused = torch.nn.Parameter(torch.ones(1))
    run(make_runner(program, safe(detect_anomalous_params=True)))
    assert "unused with shape" in caplog.text


@needs_mmcv_1
def test_none_switches_an_inherited_option_off():
    assert type(SafeOptimizerHook(cumulative_iters=None, loss_scale=None)) is SafeOptimizerHook


@pytest.mark.skipif(ACCUMULATES, reason="this mmcv has a hook that accumulates")
def test_accumulation_is_refused_where_mmcv_has_none():
    with pytest.raises(ValueError, match="cumulative_iters only where mmcv has GradientCumulativeOptimizerHook"):
        SafeOptimizerHook(cumulative_iters=2)


@pytest.mark.parametrize("hook", [SafeOptimizerHook, GradSafeHook])
def test_a_misspelt_argument_is_named(hook):
    with pytest.raises(TypeError, match="check_iter"):
        hook(check_iter=3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda hook: pickle.loads(pickle.dumps(hook))])
def test_a_hook_can_be_sent_to_a_spawned_process(clone):
    options = {"grad_clip": CLIP, **({"cumulative_iters": 2} if ACCUMULATES else {})}
    expected = run(make_runner(MutatingPyramid(), SafeOptimizerHook(**options)))
    cloned = run(make_runner(MutatingPyramid(), clone(SafeOptimizerHook(**options))))
    assert_same_weights(cloned.model, expected.model)
    assert rules(our_hook(cloned).report) == ["saved-tensor-mutated"]


def test_findings_go_to_the_runners_logger_with_module_paths(caplog):
    runner = run(make_runner(MutatingPyramid(), safe()))
    logged = [record.getMessage() for record in caplog.records if record.name == LOGGER.name]
    assert sum("total += level" in message for message in logged) == 1
    assert our_hook(runner).report.findings[0].victims[0].module == "MutatingPyramid.fine.1"


@needs_mmcv_1
def test_optimizers_have_their_names_from_the_config():
    runner = make_runner(EarlyStepGan(), None)
    runner.register_hook(GradSafeHook())
    assert our_hook(run(runner)).report.findings[0].optimizers["stepped"] == "critic"


def test_patches_last_across_epochs_and_validation():
    # The last train phase overshoots, so mmcv 0.2 leaves without calling after_run.
    schedule = {"epochs": 3, "workflow": [("train", 2), ("val", 1)]}
    stock = run(make_runner(Pyramid(), {}), **schedule)
    before = torch_state()
    runner = make_runner(MutatingPyramid(), safe(check_iters=WINDOW))
    attributes = dict(vars(runner))
    run(runner, **schedule)
    assert_same_weights(runner.model, stock.model)
    assert rules(our_hook(runner).report) == ["saved-tensor-mutated"]
    assert (active_checker(), torch_state()) == (None, before)
    assert {name: value for name, value in vars(runner).items() if callable(value)} == {
        name: value for name, value in attributes.items() if callable(value)
    }


@pytest.mark.parametrize("by_epoch", [True, pytest.param(False, marks=needs_mmcv_1)])
@pytest.mark.parametrize("stage", ["before_run", "after_train_iter", "before_val_iter", "after_epoch", "after_run"])
def test_nothing_stays_when_another_hook_fails(stage, by_epoch):
    def fail(hook, runner):
        raise ZeroDivisionError

    run(make_runner(Pyramid(), {}))
    before = torch_state()
    runner = make_runner(MutatingPyramid(), safe(), by_epoch)
    runner.register_hook(type("Failing", (mmcv_runner.Hook,), {stage: fail})(), "LOW")
    with pytest.raises(ZeroDivisionError):
        run(runner, epochs=2, workflow=[("train", 1), ("val", 1)])
    assert (active_checker(), torch_state()) == (None, before)


def test_both_hooks_on_one_runner_check_once():
    runner = make_runner(MutatingPyramid(), safe(check_iters=WINDOW))
    second = GradSafeHook(check_iters=WINDOW)
    runner.register_hook(second)
    run(runner)
    assert (rules(second.report), second.report.checked.iterations) == (["saved-tensor-mutated"], WINDOW)
    assert active_checker() is None
    assert "train" not in vars(runner)


@pytest.mark.parametrize("checked_first", [True, False])
def test_checkpoints_move_between_checked_and_stock_runs(checked_first):
    def runner_for(checked):
        program = MutatingPyramid() if checked else Pyramid()
        program.head[0].p = 0.0  # a checkpoint holds no RNG state
        return make_runner(program, safe(check_iters=WINDOW) if checked else {}, checkpoints=True)

    expected = run(runner_for(False), epochs=2)
    run(runner_for(checked_first))
    with open("work/epoch_1.pth", "rb") as checkpoint:
        assert b"gradsafe" not in checkpoint.read()
    resumed = runner_for(not checked_first)
    resumed.resume("work/epoch_1.pth", map_location="cpu")
    assert_same_weights(run(resumed, epochs=2).model, expected.model)
    if not checked_first:
        assert our_hook(resumed).report.findings[0].iteration == ITERATIONS
