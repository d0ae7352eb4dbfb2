"""What a script with no adapter gets under `gradsafe run`: its framework's iterations, accumulation and names."""

import argparse
import importlib
import inspect
import os
import time
from unittest import mock

import pytest
import torch
from adapters import accelerate_driver, lightning_driver
from adapters.conformance import (
    ITERATIONS,
    EarlyStepGan,
    Gan,
    MutatingPyramid,
    Pyramid,
    assert_same_weights,
    rules,
)

from gradsafe_plugins import Checker
from gradsafe_plugins.integrations.adapter import find_framework
from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported

ACCUMULATION = 4


@pytest.fixture(autouse=True)
def _tidy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # mmcv's runners sleep between epochs
    with mock.patch.dict(os.environ):
        yield
    if find_framework("accelerate"):
        accelerate_driver.reset_accelerate()


def unedited(train, *arguments, **settings):
    """As `gradsafe run` does it."""
    with attach_when_imported(lambda: True), Checker(**settings) as checker:
        train(*arguments)
    return checker.report


def on_lightning(namespace):
    def train(program, accumulation):
        pl = importlib.import_module(namespace)
        trainer = lightning_driver.fit(pl, program, [], accumulate_grad_batches=accumulation)
        assert not [callback for callback in trainer.callbacks if "gradsafe" in type(callback).__module__]

    return train


def on_fabric(program, accumulation):
    fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(program, program.make_optimizers()["main"])
    for index, batch in enumerate(program.batches, 1):
        with fabric.no_backward_sync(model, enabled=index % accumulation > 0):
            fabric.backward(model(batch))
        if index % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()


def on_accelerate(program, accumulation):
    accelerator = pytest.importorskip("accelerate.accelerator").Accelerator
    accelerate_driver.train(accelerator(cpu=True, gradient_accumulation_steps=accumulation), program)


def on_transformers(program, accumulation):
    pytest.importorskip("transformers")
    accelerate_driver.make_trainer(program, [], gradient_accumulation_steps=accumulation).train()


def on_mmengine(program, accumulation):
    pytest.importorskip("mmengine.runner")
    from adapters.test_mmengine import Runner, train

    with mock.patch.object(Runner, "_log_env"):  # it starts compilers to ask their versions
        train(program, [], wrapper_options={"accumulative_counts": accumulation})


def on_mmcv(program, accumulation):
    hooks = pytest.importorskip("mmcv.runner")
    from adapters.test_mmcv import make_runner, run

    if accumulation > 1 and not hasattr(hooks, "GradientCumulativeOptimizerHook"):
        pytest.skip("this mmcv has no hook that accumulates")
    hook = hooks.GradientCumulativeOptimizerHook(accumulation) if accumulation > 1 else hooks.OptimizerHook()
    run(make_runner(program, None if program.steps_itself else hook))


DRIVERS = {
    **{namespace: on_lightning(namespace) for namespace in lightning_driver.NAMESPACES},
    **{train.__name__: train for train in (on_fabric, on_accelerate, on_transformers, on_mmengine, on_mmcv)},
}
every_framework = pytest.mark.parametrize("train", DRIVERS.values(), ids=DRIVERS)


class Clearing(Pyramid):
    def forward(self, batch):
        self.zero_grad()
        return super().forward(batch)


@every_framework
@pytest.mark.parametrize("accumulation", [1, ACCUMULATION])
def test_each_batch_is_an_iteration_and_the_repair_is_exact(train, accumulation):
    expected, program = Pyramid(), MutatingPyramid()
    torch.manual_seed(1)
    train(expected, accumulation)
    torch.manual_seed(1)
    report = unedited(train, program, accumulation)
    assert_same_weights(program, expected)
    assert (rules(report), report.blind_spots, report.checked.iterations) == (["saved-tensor-mutated"], [], ITERATIONS)
    assert report.findings[0].culprit.module in ("MutatingPyramid", "Driven.program", "Model.program")


@every_framework
def test_a_clear_inside_the_accumulation_is_flagged(train):
    (finding,) = unedited(train, Clearing(), ACCUMULATION).findings
    # At the first step and with each batch counted, which takes the framework's own accumulation.
    assert (finding.rule, finding.iteration, finding.count) == ("gradient-discarded", ACCUMULATION - 1, 2)


@pytest.mark.parametrize("name", [*lightning_driver.NAMESPACES, "on_accelerate"])
def test_an_optimizer_goes_by_the_programs_name_for_its_wrapper(name):
    expected, program = Gan(), EarlyStepGan()
    DRIVERS[name](expected, 1)
    (finding,) = unedited(DRIVERS[name], program, 1).findings
    assert finding.optimizers["stepped"] == ("optimizers['critic']" if name == "on_accelerate" else "optimizers[1]")
    assert_same_weights(program, expected)


@pytest.mark.parametrize("namespace", lightning_driver.NAMESPACES)
def test_an_optimizer_with_no_variable_goes_by_its_module(namespace):
    (finding,) = unedited(DRIVERS[namespace], Clearing(), ACCUMULATION).findings
    assert finding.optimizers == {"stepped": "SGD(Driven)"}


def plain_loop(program):
    optimizer = program.make_optimizers()["main"]
    for batch in program.batches:
        optimizer.zero_grad()
        program(batch).backward()
        optimizer.step()


@every_framework
def test_a_plain_loop_afterwards_has_its_iterations_counted(train):
    def both():
        train(Pyramid(), 1)
        plain_loop(Pyramid())

    assert unedited(both).checked.total_iterations >= 2 * ITERATIONS - 1  # its first may pass for the last marked one


class FailingInSecondBatch(Pyramid):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def merge(self, total, level):
        if self.forwards == 2:
            raise self.error
        return super().merge(total, level)


@every_framework
@pytest.mark.parametrize("accumulation", [1, ACCUMULATION])
def test_a_batch_that_raises_does_not_last_into_the_next_loop(train, accumulation):
    def both():
        with pytest.raises(MemoryError):
            train(FailingInSecondBatch(MemoryError), accumulation)
        plain_loop(Pyramid())

    report = unedited(both)
    assert (rules(report), report.blind_spots) == ([], [])
    assert report.checked.total_iterations >= ITERATIONS


def test_a_trainer_that_starts_again_with_a_smaller_batch_discards_nothing_of_its_new_run():
    pytest.importorskip("transformers")
    options = {"auto_find_batch_size": True, "gradient_accumulation_steps": ACCUMULATION}
    program = FailingInSecondBatch(RuntimeError("CUDA out of memory."))
    trainer = accelerate_driver.make_trainer(program, [], **options)
    trainer.args.per_device_train_batch_size = trainer._train_batch_size = 2
    report = unedited(trainer.train)
    assert (rules(report), program.forwards) == ([], 2 + ITERATIONS)


def test_a_wrapped_method_shows_its_own_arguments():
    runner = pytest.importorskip("mmcv.runner")
    kind = getattr(runner, "EpochBasedRunner", None) or runner.Runner
    stock = [inspect.getfullargspec(method) for method in (kind.run, kind.call_hook)]
    with attach_when_imported(lambda: True):
        assert [inspect.getfullargspec(method) for method in (kind.run, kind.call_hook)] == stock


def test_a_trainer_told_to_stop_within_an_accumulation_leaves_no_batch_open():
    class Stop(pytest.importorskip("transformers").TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    def both():
        accelerate_driver.make_trainer(Pyramid(), [Stop()], gradient_accumulation_steps=ACCUMULATION).train()
        plain_loop(Pyramid())

    assert unedited(both).checked.total_iterations >= ITERATIONS


@pytest.mark.parametrize("namespace", lightning_driver.NAMESPACES)
def test_the_programs_own_adapter_marks_alone(namespace):
    from gradsafe_plugins.lightning import GradSafeCallback

    pl = importlib.import_module(namespace)
    report = unedited(lightning_driver.fit, pl, Pyramid(), [GradSafeCallback()], check_iters=6)
    assert report.checked.iterations == 6


def test_a_gan_that_skips_the_critics_sync_under_fabric_is_no_accumulation():
    def train(program):
        fabric = pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu")
        optimizers = program.make_optimizers()
        generator, generator_optimizer = fabric.setup(program.generator, optimizers["generator"])
        critic, critic_optimizer = fabric.setup(program.critic, optimizers["critic"])
        for batch in program.batches:
            generator_optimizer.zero_grad()
            with fabric.no_backward_sync(critic):
                fabric.backward(critic(generator(batch)).mean())
            generator_optimizer.step()
            critic_optimizer.zero_grad()
            fabric.backward(critic(batch).mean())
            critic_optimizer.step()

    assert rules(unedited(train, Gan())) == []


def test_accumulate_still_serves_as_a_decorator():
    def train():
        accelerator = pytest.importorskip("accelerate.accelerator").Accelerator(cpu=True)
        model, optimizers, loader = accelerate_driver.prepare(accelerator, Pyramid())

        @accelerator.accumulate(model)
        def step(batch):
            accelerator.backward(model(batch))
            optimizers["main"].step()
            optimizers["main"].zero_grad()

        for batch in loader:
            step(batch)

    assert unedited(train).checked.iterations == ITERATIONS


def test_a_loop_that_cannot_be_read_goes_on_as_a_blind_spot():
    runner = pytest.importorskip("mmcv.runner")
    kind = getattr(runner, "BaseRunner", None) or runner.Runner
    stranger = type("Stranger", (argparse.Namespace,), {"__hash__": object.__hash__})(_hooks=[])
    (spot,) = unedited(lambda: kind.call_hook(stranger, "before_train_iter")).blind_spots
    assert "could not be read" in spot
