"""GradSafeTrainerCallback on the real transformers.Trainer, and the conformance suite through it."""

import os
import pickle
from unittest import mock

import pytest
import torch
from adapters.accelerate_driver import make_trainer, reset_accelerate
from adapters.conformance import (
    ITERATIONS,
    WINDOW,
    Conformance,
    MutatingPyramid,
    Pyramid,
    assert_same_weights,
    rules,
)
from support import line_of, torch_state

from gradsafe_plugins import GradSafeError
from gradsafe_plugins.checker import active_checker

pytest.importorskip("accelerate.accelerator")
transformers = pytest.importorskip("transformers")


from gradsafe_plugins.accelerate import GradSafeTrainerCallback  # noqa: E402


@pytest.fixture(autouse=True)
def _fresh_accelerate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # transformers 4 leaves its mixed precision there
        yield
    reset_accelerate()


class TestTrainer(Conformance):
    def attach(self, **settings):
        return GradSafeTrainerCallback(**settings)

    def train(self, program, adapter):
        if not program.steps_itself:
            make_trainer(program, [adapter] if adapter else []).train()
            return
        # Trainer has one optimizer. As in its GAN recipes, training_step takes over; Trainer's own finds no gradient.
        optimizers = program.make_optimizers()
        trainer = make_trainer(program, [adapter] if adapter else [], max_grad_norm=0)
        idle = torch.nn.Parameter(torch.zeros(1))
        trainer.optimizer = torch.optim.SGD([idle], lr=0.1)

        def training_step(model, inputs, *args):
            program.update(inputs["batch"], optimizers, trainer.accelerator.backward)
            trainer.optimizer.zero_grad()
            idle.sum().backward()
            return torch.zeros(())

        trainer.training_step = training_step
        # Trainer clears the whole model after each step, which would hide the program's own order.
        program.zero_grad = lambda: None
        trainer.train()


@pytest.mark.parametrize("arguments", [{"gradient_accumulation_steps": 2}, {"gradient_accumulation_steps": 3}])
def test_accumulation(arguments):
    expected = Pyramid()
    make_trainer(expected, [], num_train_epochs=2, **arguments).train()
    for model, check_iters, found in [(Pyramid, "all", []), (MutatingPyramid, WINDOW, ["saved-tensor-mutated"])]:
        program, callback = model(), GradSafeTrainerCallback(check_iters=check_iters)
        make_trainer(program, [callback], num_train_epochs=2, **arguments).train()
        assert_same_weights(program, expected)
        assert rules(callback.report) == found


def test_a_clear_inside_the_accumulation_window_is_flagged():
    class Clearing(Pyramid):
        def forward(self, batch):
            self.zero_grad()
            return super().forward(batch)

    callback = GradSafeTrainerCallback()
    make_trainer(Clearing(), [callback], gradient_accumulation_steps=2).train()
    assert rules(callback.report) == ["gradient-discarded"]


def test_a_backward_after_a_fused_step_is_silent_in_pytorch_and_stopped_here():
    def train(callbacks, optimizer):
        trainer = make_trainer(Pyramid(), callbacks, optim=optimizer)

        def training_step(model, inputs, *args):
            first, second = model(inputs["batch"]), model(-inputs["batch"])
            first.backward()
            trainer.optimizer.step()
            model.zero_grad()
            second.backward()  # reads new weights
            return first.detach()

        trainer.training_step = training_step
        return trainer.train()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        train([], "adamw_torch")
    assert train([], "adamw_torch_fused").global_step == ITERATIONS
    with pytest.raises(GradSafeError) as stopped:
        train([GradSafeTrainerCallback()], "adamw_torch_fused")
    (finding,) = stopped.value.report.findings
    assert (finding.rule, finding.stock_pytorch) == ("stale-graph", "silent")
    assert finding.culprit.line == line_of(train, "# reads new weights")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_is_left_alone(checkpointing):
    def trained(callbacks):
        torch.manual_seed(0)
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
        if checkpointing:
            model.gradient_checkpointing_enable()
        options = {"use_cpu": True, "bf16": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        arguments = transformers.TrainingArguments("out", **options, **batches)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (12, 8))]
        transformers.Trainer(model=model, args=arguments, train_dataset=data, callbacks=callbacks).train()
        return model

    callback = GradSafeTrainerCallback(strict=True)
    assert_same_weights(trained([callback]), trained([]))
    assert (callback.report.findings, callback.report.checked.steps) == ([], 3)


def test_trackers_get_the_count_and_the_trainers_own_records_do_not():
    class Tracker(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logged.append((state.global_step, logs["gradsafe/findings"]))

    class FaultyLater(MutatingPyramid):
        def merge(self, total, level):
            return super().merge(total, level) if self.forwards > 4 else total + level

    logged = []
    trainer = make_trainer(FaultyLater(), [Tracker(), GradSafeTrainerCallback()], logging_steps=3)
    metrics = trainer.train().metrics
    assert logged == [(3, 0), (6, 1), (ITERATIONS, 1)]
    assert not any("gradsafe/findings" in record for record in [metrics, *trainer.state.log_history])


@pytest.mark.parametrize(("writes", "resumes"), [(True, False), (False, True)])
def test_checkpoints_do_not_depend_on_gradsafe(tmp_path, monkeypatch, writes, resumes):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # transformers 4 cannot load its RNG state otherwise

    def run(checked, checkpoint=None):
        program, callbacks = (MutatingPyramid(), [GradSafeTrainerCallback()]) if checked else (Pyramid(), [])
        options = {"save_strategy": "steps", "save_steps": 4, "restore_callback_states_from_checkpoint": True}
        make_trainer(program, callbacks, **options).train(checkpoint)
        return program

    run(False)
    expected = run(False, "out/checkpoint-4")
    run(writes)
    assert not any(b"GradSafe" in file.read_bytes() for file in (tmp_path / "out/checkpoint-4").iterdir())
    resumed = run(resumes, "out/checkpoint-4")
    assert resumed.forwards == ITERATIONS - 4
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("where", ["on_epoch_begin", "on_step_end", "on_log", "on_train_end", "data", "optimizer"])
def test_nothing_stays_wherever_training_fails(where):
    def fail(*args, **kwargs):
        if active_checker():
            raise ZeroDivisionError

    class Breakable(torch.optim.SGD):
        def step(self, closure=None):
            return fail() if where == "optimizer" else super().step(closure)

    program = MutatingPyramid()
    optimizer = Breakable(program.parameters(), lr=0.1)
    make_trainer(Pyramid(), []).train()
    before = torch_state()
    trainer = make_trainer(program, [type("Failing", (transformers.TrainerCallback,), {where: fail})])
    trainer.optimizer = optimizer
    trainer.add_callback(GradSafeTrainerCallback)
    if where == "data":
        trainer.data_collator = fail
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (active_checker(), torch_state()) == (None, before)
    assert "training_step" not in vars(trainer)
    assert not {"call_event", "on_log"} & set(vars(trainer.callback_handler))


def test_the_callback_can_be_pickled_in_mid_run():
    clones = []

    class Pickling(transformers.TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            clones.append(pickle.loads(pickle.dumps(callback)))

    callback = GradSafeTrainerCallback(check_iters=5)
    make_trainer(MutatingPyramid(), [callback, Pickling()]).train()
    assert [(clone.checker.active, clone.checker.settings.check_iters) for clone in clones] == [(False, 5)]
