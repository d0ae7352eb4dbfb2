"""SafeAccelerator and wrap() on the real Accelerator."""

import contextlib
import copy
import json
import pickle

import forks
import pytest
import torch
from adapters.accelerate_driver import finish, prepare, reset_accelerate, run_epoch, train
from adapters.conformance import (
    ITERATIONS,
    WINDOW,
    Conformance,
    EarlyStepGan,
    Gan,
    InterruptedPyramid,
    MutatingPyramid,
    Pyramid,
    assert_same_weights,
    rules,
)
from support import line_of, torch_state

from gradsafe_plugins import GradSafeError
from gradsafe_plugins.checker import active_checker

# A submodule, because the kit accelerate/ imports as an empty package.
pytest.importorskip("accelerate.accelerator")

from accelerate import Accelerator, DistributedType
from accelerate.tracking import GeneralTracker

from gradsafe_plugins.accelerate import SafeAccelerator, wrap


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    reset_accelerate()


class TestSafeAccelerator(Conformance):
    def attach(self, **settings):
        return SafeAccelerator(cpu=True, **settings)

    def train(self, program, adapter):
        train(adapter or Accelerator(cpu=True), program)

    def whole_run(self, adapter):
        return adapter


class Custom(Accelerator):
    backwards = 0

    def backward(self, loss, **kwargs):
        self.backwards += 1
        super().backward(loss, **kwargs)


def plain_loop(accelerator, model, optimizers, loader):
    for batch in loader:
        optimizers["main"].zero_grad()
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), 0.05)
        optimizers["main"].step()


def check_both_ways(loop=run_epoch, adjust=lambda accelerator: None, **options):
    """The healthy model is left alone, and the faulty one trains to the same weights."""

    def trained(accelerator, program):
        adjust(accelerator)
        loop(accelerator, *prepare(accelerator, program))
        finish(accelerator)
        return program

    expected = trained(Accelerator(cpu=True, **options), Pyramid())
    assert not torch.equal(expected.coarse.weight, Pyramid().coarse.weight)
    for model, check_iters, found in [
        (Pyramid, "all", []),
        (MutatingPyramid, "all", ["saved-tensor-mutated"]),
        (MutatingPyramid, WINDOW, ["saved-tensor-mutated"]),
    ]:
        accelerator = SafeAccelerator(cpu=True, check_iters=check_iters, **options)
        assert_same_weights(trained(accelerator, model()), expected)
        assert rules(accelerator.report) == found
        assert accelerator.report.checked.backwards > 0


def test_a_loop_without_accumulate():
    check_both_ways(plain_loop)


def test_accumulation():
    check_both_ways(gradient_accumulation_steps=2)


def test_accumulation_cut_short_by_the_end_of_a_prepared_loader():
    def two_epochs(accelerator, model, optimizers, loader):
        loader = accelerator.prepare(loader)
        for _ in range(2):
            run_epoch(accelerator, model, optimizers, loader)

    check_both_ways(two_epochs, gradient_accumulation_steps=3)


def test_bfloat16():
    check_both_ways(mixed_precision="bf16")


@pytest.mark.skipif(not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs a GradScaler for the CPU")
def test_a_gradient_scaler_that_skips_steps():
    scalers = []

    def with_scaler(accelerator):
        # Accelerate makes none on CPU. This scale overflows float32 at first.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)
        scalers.append(accelerator.scaler)

    def large_losses(accelerator, model, optimizers, loader):
        run_epoch(accelerator, model, optimizers, [loader.dataset[0] * 100, *loader])

    check_both_ways(large_losses, with_scaler)
    assert all(scaler.get_scale() < 2.0**127 for scaler in scalers)


def test_zero_grad_at_the_top_of_accumulate_is_flagged():
    def loop(accelerator):
        program = Pyramid()
        model, optimizers, loader = prepare(accelerator, program)
        for batch in loader:
            with accelerator.accumulate(model):
                optimizers["main"].zero_grad()  # discards
                accelerator.backward(model(batch))
                optimizers["main"].step()
        finish(accelerator)
        return program

    accelerator = SafeAccelerator(cpu=True, gradient_accumulation_steps=2)
    assert_same_weights(loop(accelerator), loop(Accelerator(cpu=True, gradient_accumulation_steps=2)))
    (finding,) = accelerator.report.findings
    assert (finding.rule, finding.culprit.line) == ("gradient-discarded", line_of(loop, "# discards"))

    without_accumulation = SafeAccelerator(cpu=True, gradient_accumulation_steps=1)
    loop(without_accumulation)
    assert without_accumulation.report.findings == []


def test_models_and_optimizers_prepared_one_by_one():
    expected = Gan()
    train(Accelerator(cpu=True), expected)
    program, accelerator = EarlyStepGan(), SafeAccelerator(cpu=True, check_iters=WINDOW)
    program.generator = accelerator.prepare_model(program.generator)
    program.critic = accelerator.prepare(program.critic)
    optimizers = {name: accelerator.prepare_optimizer(each) for name, each in program.make_optimizers().items()}
    for batch in program.batches:
        program.update(batch, optimizers, accelerator.backward)
    accelerator.end_training()
    assert_same_weights(program, expected)
    (finding,) = accelerator.report.findings
    assert (finding.rule, finding.optimizers["stepped"]) == ("step-before-backward", "SGD(Sequential) #2")


def test_wrap_after_prepare_changes_the_accelerator_in_place():
    accelerator = Custom(cpu=True)
    prepared = prepare(accelerator, MutatingPyramid())
    assert wrap(accelerator) is accelerator
    assert wrap(accelerator) is accelerator
    plain_loop(accelerator, *prepared)
    accelerator.end_training()
    assert (rules(accelerator.report), accelerator.backwards) == (["saved-tensor-mutated"], ITERATIONS)


def test_wrap_refuses_bad_input_and_changes_nothing():
    with pytest.raises(TypeError, match=r"takes an accelerate\.Accelerator"):
        wrap(Accelerator)
    with pytest.raises(ValueError, match="already checked"):
        wrap(SafeAccelerator(cpu=True), strict=True)
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match="check_iters"):
        wrap(accelerator, check_iters=0)
    assert type(accelerator) is Accelerator


@pytest.mark.parametrize("original", [Accelerator, Custom])
def test_a_running_accelerator_can_be_pickled(original):
    with wrap(original(cpu=True), check_iters=5) as accelerator:
        assert (copy.deepcopy(accelerator) is accelerator) == hasattr(Accelerator, "__deepcopy__")
        clone = pickle.loads(pickle.dumps(accelerator))
    assert (type(clone), clone.checker.active, clone.checker.settings.check_iters) == (type(accelerator), False, 5)


@pytest.mark.parametrize(("writes", "resumes"), [(True, False), (False, True)])
def test_saved_state_does_not_depend_on_gradsafe(tmp_path, writes, resumes):
    def half(checked, load):
        accelerator = (SafeAccelerator if checked else Accelerator)(cpu=True)
        program = MutatingPyramid() if checked else Pyramid()
        prepared = prepare(accelerator, program)
        if load:
            accelerator.load_state(str(tmp_path))
        run_epoch(accelerator, *prepared)
        accelerator.save_state(str(tmp_path))
        finish(accelerator)
        assert not any(b"gradsafe_plugins" in file.read_bytes() for file in tmp_path.iterdir())
        return program

    half(False, load=False)
    expected = half(False, load=True)
    half(writes, load=False)
    assert_same_weights(half(resumes, load=True), expected)


def test_trackers_get_the_count():
    class Recorder(GeneralTracker):
        name, requires_logging_directory, tracker = "recorder", False, None

        def log(self, values, step=None):
            logged.append((values, step))

    logged, values = [], {"loss": 1.0}
    accelerator = SafeAccelerator(cpu=True, log_with=Recorder())
    accelerator.init_trackers("project")
    run_epoch(accelerator, *prepare(accelerator, MutatingPyramid()))
    accelerator.log(values, step=7)
    accelerator.log(values=values, step=8)
    accelerator.end_training()
    assert logged == [({"loss": 1.0, "gradsafe/findings": 1}, step) for step in (7, 8)]
    assert values == {"loss": 1.0}


def test_a_with_block_cleans_up_after_any_exception():
    train(Accelerator(cpu=True), Pyramid())
    before = torch_state()
    with pytest.raises(KeyboardInterrupt), SafeAccelerator(cpu=True) as accelerator:
        plain_loop(accelerator, *prepare(accelerator, InterruptedPyramid(KeyboardInterrupt, 3)))
    assert (active_checker(), torch_state()) == (None, before)
    assert rules(accelerator.report) == ["saved-tensor-mutated"]


def test_a_stop_in_backward_cleans_up():
    accelerator = SafeAccelerator(cpu=True, on_violation="raise")
    with pytest.raises(GradSafeError):
        plain_loop(accelerator, *prepare(accelerator, MutatingPyramid()))
    assert active_checker() is None


@pytest.mark.parametrize("loop", [run_epoch, plain_loop])
@pytest.mark.parametrize("at_forward", [2, 6, ITERATIONS])
def test_a_loop_that_skips_a_failed_batch_stays_repaired(loop, at_forward):
    class HealthyTwin(InterruptedPyramid):
        def merge(self, total, level):
            return super().merge(total.clone(), level)

    def trained(accelerator, program):
        model, optimizers, loader = prepare(accelerator, program)
        for batch in loader:
            with contextlib.suppress(MemoryError):
                loop(accelerator, model, optimizers, [batch])
        finish(accelerator)
        return program

    expected = trained(Accelerator(cpu=True), HealthyTwin(MemoryError, at_forward))
    accelerator = SafeAccelerator(cpu=True, check_iters=WINDOW)
    assert_same_weights(trained(accelerator, InterruptedPyramid(MemoryError, at_forward)), expected)
    assert [(finding.rule, finding.iteration) for finding in accelerator.report.findings] == [
        ("saved-tensor-mutated", 0)
    ]


def test_a_run_that_never_ended_does_not_colour_the_next():
    first = SafeAccelerator(cpu=True)
    plain_loop(first, *prepare(first, MutatingPyramid()))
    second = SafeAccelerator(cpu=True)
    train(second, Pyramid())
    assert (rules(first.report), rules(second.report)) == (["saved-tensor-mutated"], [])
    assert active_checker() is None


def test_two_accelerators_in_one_loop():
    expected = Gan()
    train(Accelerator(cpu=True), expected)
    before = torch_state()
    program, first, second = EarlyStepGan(), SafeAccelerator(cpu=True), SafeAccelerator(cpu=True)
    optimizers = program.make_optimizers()
    _, optimizers["critic"] = first.prepare(program.critic, optimizers["critic"])
    _, optimizers["generator"] = second.prepare(program.generator, optimizers["generator"])
    for batch in program.batches:
        program.update(batch, optimizers, first.backward)
    second.end_training()
    first.end_training()
    assert_same_weights(program, expected)
    assert rules(first.report) == rules(second.report) == ["step-before-backward"]
    assert (active_checker(), torch_state()) == (None, before)


def test_preparing_for_evaluation_afterwards_keeps_the_report():
    program, accelerator = MutatingPyramid(), SafeAccelerator(cpu=True)
    train(accelerator, program)
    accelerator.prepare(torch.utils.data.DataLoader(program.batches))
    assert active_checker() is None
    accelerator.prepare(Pyramid())
    accelerator.end_training()
    assert rules(accelerator.report) == ["saved-tensor-mutated"]


def test_an_unsupported_engine_is_a_blind_spot_and_keeps_pytorchs_check():
    class OnMegatron(SafeAccelerator):
        distributed_type = DistributedType.MEGATRON_LM  # stands in: the real one needs a GPU

    program = MutatingPyramid()
    with OnMegatron(cpu=True) as accelerator, pytest.raises(RuntimeError, match="modified by an inplace operation"):
        program(program.batches[0]).backward()
    (blind_spot,) = accelerator.report.blind_spots
    assert blind_spot.startswith("Megatron-LM")


@pytest.mark.parametrize(("ending", "found"), [("", ["optimizer-never-steps"]), ("1 / 0", [])])
def test_a_script_without_end_training_reports_at_exit(tmp_path, ending, found):
    # A crash may have come before the first step was due, so then that rule is not decided.
    script = f"""
import torch
from gradsafe_plugins.accelerate import SafeAccelerator

accelerator = SafeAccelerator(cpu=True, report_path="report.json")
model = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(4):
    optimizer.zero_grad()
    accelerator.backward(model(torch.ones(2)).sum())
{ending}
"""
    result = forks.run("-c", script, cwd=tmp_path)
    assert result.returncode == bool(ending), result.stderr
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert (report["checked"]["backwards"], [finding["rule"] for finding in report["findings"]]) == (4, found)
