"""GradSafeHook in MMEngine's real Runner."""

import itertools
import pathlib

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

pytest.importorskip("mmengine.runner")

from mmengine.evaluator import BaseMetric
from mmengine.hooks import EarlyStoppingHook, Hook
from mmengine.model import BaseModel
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner

from gradsafe_plugins.mmcv_hooks import GradSafeHook

run_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Runner, "_log_env", lambda runner, env_cfg: None)  # it starts compilers to ask their versions


class Model(BaseModel):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, batch, mode):
        return {"loss": self.program(batch)} if mode == "loss" else [0.0]

    def train_step(self, data, optim_wrapper):
        if not self.program.steps_itself:
            return super().train_step(data, optim_wrapper)
        self.program.update(data["batch"], dict(optim_wrapper.items()), torch.Tensor.backward)
        return {}


class ConstantMetric(BaseMetric):
    default_prefix = "val"

    def process(self, data_batch, data_samples):
        self.results.append(0.0)

    def compute_metrics(self, results):
        return {"loss": 1.0}


def make_runner(program, hooks, by_epoch=True, epochs=1, validate=False, wrapper_options=None, **options):
    wrappers = {
        name: OptimWrapper(optimizer, **(wrapper_options or {}))
        for name, optimizer in program.make_optimizers().items()
    }
    loader = DataLoader([{"batch": batch} for batch in program.batches], collate_fn=lambda batches: batches[0])
    if validate:
        options.update(val_dataloader=loader, val_evaluator=[ConstantMetric()], val_cfg={})
    options.setdefault("default_hooks", {"checkpoint": None})
    length = {"max_epochs": epochs} if by_epoch else {"max_iters": epochs * ITERATIONS}
    return Runner(
        Model(program),
        "work",
        train_dataloader=loader,
        train_cfg={"by_epoch": by_epoch, **length},
        optim_wrapper=OptimWrapperDict(**wrappers) if program.steps_itself else wrappers["main"],
        custom_hooks=hooks,
        randomness={"seed": 0},
        log_processor={"by_epoch": by_epoch},
        experiment_name=f"run{next(run_numbers)}",
        **options,
    )


def train(program, hooks, **options):
    make_runner(program, hooks, **options).train()
    return program


class TestEpochLoop(Conformance):
    by_epoch = True

    def attach(self, **settings):
        return GradSafeHook(**settings)

    def train(self, program, adapter):
        train(program, [adapter] if adapter else [], by_epoch=self.by_epoch)


class TestIterationLoop(TestEpochLoop):
    by_epoch = False


def test_the_hook_is_built_by_name_and_writes_to_the_runs_log():
    runner = make_runner(EarlyStepGan(), [{"type": "GradSafeHook", "check_iters": WINDOW, "priority": "HIGH"}])
    runner.train()
    (hook,) = (hook for hook in runner.hooks if isinstance(hook, GradSafeHook))
    assert hook.report.findings[0].optimizers["stepped"] == "critic"
    (log,) = pathlib.Path(runner.log_dir).glob("*.log")
    assert log.read_text(encoding="utf-8").count("[step-before-backward]") == 1


@pytest.mark.parametrize(("model", "expected_rules"), [(Pyramid, []), (MutatingPyramid, ["saved-tensor-mutated"])])
def test_accumulation_clipping_and_validation(model, expected_rules):
    def options():
        wrapper_options = {"accumulative_counts": 3, "clip_grad": {"max_norm": 0.05}}
        return {"epochs": 2, "validate": True, "wrapper_options": wrapper_options}

    expected = train(Pyramid(), [], **options())
    hook = GradSafeHook(check_iters=WINDOW)
    assert_same_weights(train(model(), [hook], **options()), expected)
    assert rules(hook.report) == expected_rules


def test_a_clear_inside_the_accumulation_window_is_flagged():
    class Clearing(Pyramid):
        def forward(self, batch):
            self.zero_grad()
            return super().forward(batch)

    hook = GradSafeHook()
    train(Clearing(), [hook], wrapper_options={"accumulative_counts": 2})
    assert rules(hook.report) == ["gradient-discarded"]


def test_an_unsupported_engine_is_a_blind_spot_and_keeps_pytorchs_check():
    class ColossalAIOptimWrapper(OptimWrapper):
        """Stands in by name: the real one needs a GPU."""

    def train_on_colossal(program):
        runner = make_runner(program, [hook])
        runner.optim_wrapper = ColossalAIOptimWrapper(runner.optim_wrapper.optimizer)
        runner.train()
        return pathlib.Path(runner.log_dir, f"{runner.timestamp}.log").read_text(encoding="utf-8")

    hook = GradSafeHook()
    assert train_on_colossal(Pyramid()).count("gradsafe: nothing was checked") == 1
    (blind_spot,) = hook.report.blind_spots
    assert blind_spot.startswith("Colossal-AI")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train_on_colossal(MutatingPyramid())

    train(MutatingPyramid(), [hook])
    assert (rules(hook.report), hook.report.blind_spots) == (["saved-tensor-mutated"], [])


def test_a_run_that_only_validates_starts_nothing():
    hook = GradSafeHook()
    runner = make_runner(Pyramid(), [hook], validate=True)
    runner.val()
    assert hook.report.checked.iterations == 0
    assert isinstance(runner._train_loop, dict)


def test_a_val_run_in_the_middle_of_training_keeps_the_report():
    class Validating(Hook):
        def after_train_epoch(self, runner):
            runner.val()

    hook = GradSafeHook(check_iters=WINDOW)
    train(MutatingPyramid(), [hook, Validating()], epochs=2, validate=True)
    assert [finding.iteration for finding in hook.report.findings] == [0]


def test_nothing_stays_after_an_early_stop():
    train(Pyramid(), [])
    before = torch_state()
    stopper = EarlyStoppingHook("val/loss", rule="less", patience=1)
    runner = make_runner(MutatingPyramid(), [GradSafeHook(), stopper], epochs=9, validate=True)
    runner.train()
    assert runner.epoch < 9
    assert (active_checker(), torch_state()) == (None, before)
    assert "run" not in vars(runner.train_loop)


@pytest.mark.parametrize("stage", ["before_train", "before_val_iter", "after_train"])
def test_nothing_stays_when_another_hook_fails(stage):
    def fail(hook, runner, **arguments):
        raise ZeroDivisionError

    train(Pyramid(), [])
    before = torch_state()
    with pytest.raises(ZeroDivisionError):
        train(MutatingPyramid(), [GradSafeHook(), type("Failing", (Hook,), {stage: fail})()], validate=True)
    assert (active_checker(), torch_state()) == (None, before)


@pytest.mark.filterwarnings("ignore:.*TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
@pytest.mark.parametrize("checked_first", [True, False])
def test_checkpoints_move_between_checked_and_stock_runs(checked_first, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # MMEngine's own checkpoints need it

    def trained(checked, **options):
        program = MutatingPyramid() if checked else Pyramid()
        program.head[0].p = 0.0  # a checkpoint holds no RNG state
        return train(program, [GradSafeHook(check_iters=WINDOW)] if checked else [], **options)

    expected = trained(False, epochs=2)
    trained(checked_first, default_hooks={})
    assert b"gradsafe" not in pathlib.Path("work/epoch_1.pth").read_bytes()
    assert_same_weights(trained(not checked_first, epochs=2, load_from="work/epoch_1.pth", resume=True), expected)
