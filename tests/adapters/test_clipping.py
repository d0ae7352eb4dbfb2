"""Clips and scalers that a framework runs, and the ways in which a program gets them wrong beside it."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch
from adapters import accelerate_driver, lightning_driver
from adapters.conformance import Pyramid, rules
from support import TORCH, line_of
from torch.nn.utils import clip_grad_norm_

from gradsafe_plugins import Checker
from gradsafe_plugins.integrations.adapter import find_framework
from gradsafe_plugins.integrations.unedited.frameworks import attach_when_imported

pytestmark = pytest.mark.skipif(TORCH < (2, 3), reason="needs a GradScaler for the CPU")


@pytest.fixture(autouse=True)
def _tidy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # mmcv's runners sleep between epochs
    with mock.patch.dict(os.environ):
        yield
    if find_framework("accelerate"):
        accelerate_driver.reset_accelerate()


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0)


def kinds(entries):
    return [
        ("scaler " if entry.scaled else "") + entry.kind for entry in entries if entry.kind not in ("forward", "clear")
    ]


def clip(model):
    clip_grad_norm_(model.parameters(), 0.5)  # clips


class Uncleared(Pyramid):
    """Its optimizer does not clear, so a finding shows the framework's own order."""

    def make_optimizers(self):
        kind = type("Forgetful", (torch.optim.SGD,), {"zero_grad": lambda self, *args, **kwargs: None})
        return {"main": kind(self.parameters(), lr=0.01)}

    def zero_grad(self, *args, **kwargs):
        pass


def on_lightning(program, hook=None):
    pl = pytest.importorskip("lightning.pytorch")
    from gradsafe_plugins.lightning import GradSafeCallback

    hooks = {hook: lambda self, *args, **kwargs: clip(self)} if hook else {}
    module, callback = type("Hooked", (lightning_driver.module_class(pl),), hooks), GradSafeCallback()
    plugins = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler())]
    lightning_driver.fit(pl, program, [callback], module, plugins=plugins, gradient_clip_val=None if hook else 0.5)
    return callback.report


def on_accelerate(program, clips="by the accelerator"):
    pytest.importorskip("accelerate.accelerator")
    from gradsafe_plugins.accelerate import SafeAccelerator

    with SafeAccelerator(cpu=True) as accelerator:
        accelerator.scaler = scaler()  # Accelerate makes none on CPU
        model, optimizers, loader = accelerate_driver.prepare(accelerator, program)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                if clips == "by the accelerator":
                    accelerator.scaler.unscale_(optimizers["main"].optimizer)  # as it does under fp16
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                elif clips == "directly":
                    clip(model)
                optimizers["main"].step()
                if clips == "after the step":
                    clip(model)
                optimizers["main"].zero_grad()
    return accelerator.report


def on_transformers(program, event=None):
    transformers = pytest.importorskip("transformers")
    from gradsafe_plugins.accelerate import GradSafeTrainerCallback

    hooks = {event: lambda self, *args, **kwargs: clip(program)} if event else {}
    callbacks = [GradSafeTrainerCallback(), type("Hooked", (transformers.TrainerCallback,), hooks)()]
    trainer = accelerate_driver.make_trainer(program, callbacks, max_grad_norm=0 if event else 0.5)
    trainer.optimizer = program.make_optimizers()["main"]
    trainer.train()
    return callbacks[0].report


def on_mmengine(program, stage=None):
    pytest.importorskip("mmengine.runner")
    from adapters.test_mmengine import GradSafeHook, Runner, train
    from mmengine.hooks import Hook

    hooks = [GradSafeHook(), type("Hooked", (Hook,), {stage: lambda *args, **kwargs: clip(program)} if stage else {})()]
    with mock.patch.object(Runner, "_log_env"):
        train(program, hooks, wrapper_options={} if stage else {"clip_grad": {"max_norm": 0.5}})
    return hooks[0].report


def on_mmcv(program, stage=None):
    hooks = pytest.importorskip("mmcv.runner")
    from adapters.test_mmcv import make_runner, our_hook, run, safe

    with pytest.warns(Warning, match="GradScaler"):
        runner = make_runner(program, safe(grad_clip=None if stage else {"max_norm": 0.5}, loss_scale="dynamic"))
    our_hook(runner).loss_scaler = scaler()
    runner.register_hook(type("Hooked", (hooks.Hook,), {stage: lambda *args: clip(program)} if stage else {})(), "LOW")
    return our_hook(run(runner)).report


@pytest.mark.parametrize(
    ("train", "order"),
    [
        (on_lightning, ["backward", "unscale", "clip", "scaler step"]),
        (on_accelerate, ["backward", "unscale", "clip", "scaler step"]),
        (on_mmcv, ["backward", "unscale", "clip", "scaler step"]),
        (on_transformers, ["backward", "clip", "step"]),
        (on_mmengine, ["backward", "clip", "step"]),
    ],
)
def test_the_frameworks_own_clip_is_right_and_shows_in_a_timeline(train, order):
    assert rules(train(Pyramid())) == []
    with mock.patch.object(torch.nn.Module, "zero_grad"):
        (finding,) = train(Uncleared()).findings
    assert finding.rule == "missing-zero-grad"
    assert kinds(finding.timeline)[: len(order)] == kinds(finding.corrected)[: len(order)] == order


@pytest.mark.parametrize(
    ("train", "when", "rule"),
    [
        (on_lightning, "on_after_backward", "scaled-gradient-used"),
        (on_lightning, "on_train_batch_end", "clip-without-effect"),
        (on_lightning, "on_before_optimizer_step", None),
        (on_accelerate, "directly", "scaled-gradient-used"),
        (on_accelerate, "after the step", "clip-without-effect"),
        (on_transformers, "on_step_end", "clip-without-effect"),
        (on_transformers, "on_pre_optimizer_step", None),
        (on_mmengine, "after_train_iter", "clip-without-effect"),
        (on_mmcv, "after_train_iter", "clip-without-effect"),
    ],
)
def test_the_programs_own_clip(train, when, rule):
    found = [(finding.rule, finding.culprit.line) for finding in train(Pyramid(), when).findings]
    assert found == [(rule, line_of(clip, "# clips"))] * bool(rule)


def test_a_refusal_that_leaves_accumulate_counts_only_if_it_ends_the_run():
    pytest.importorskip("accelerate.accelerator")
    from gradsafe_plugins.accelerate import SafeAccelerator

    def refuse(accelerator):
        model, _, _ = accelerate_driver.prepare(accelerator, Pyramid())
        with accelerator.accumulate(model):
            model.coarse.weight.mul_(2)

    with SafeAccelerator(cpu=True) as catching, contextlib.suppress(RuntimeError):
        refuse(catching)
    with pytest.raises(RuntimeError, match="a leaf Variable"), SafeAccelerator(cpu=True) as failing:
        refuse(failing)
    assert (rules(catching.report), rules(failing.report)) == ([], ["inplace-refused"])


def under_accelerate(attachment, train):
    accelerate = pytest.importorskip("accelerate.accelerator")
    from gradsafe_plugins.accelerate import SafeAccelerator

    if attachment == "adapter":
        with SafeAccelerator(cpu=True) as accelerator:
            train(accelerator)
        return accelerator.report
    with attach_when_imported(lambda: True), Checker() as checker:
        train(accelerate.Accelerator(cpu=True))
    return checker.report


@pytest.mark.parametrize("attachment", ["adapter", "unedited"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("used up", "used up"), ("after the clear", "no new gradient"), ("compiled", None), ("", None)],
)
def test_accelerates_clip_counts_also_where_it_finds_no_gradient(attachment, fault, words):
    def train(accelerator):
        model = torch.nn.Linear(4, 1)
        trained = filter(lambda parameter: parameter.requires_grad, model.parameters())
        trained = trained if fault == "used up" else list(trained)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(trained, lr=0.1))

        def clip():
            accelerator.clip_grad_norm_(trained, 1.0)  # clips

        clip = torch.compile(clip, backend="eager", fullgraph=True) if fault == "compiled" else clip
        update = [optimizer.step, optimizer.zero_grad]
        for _ in range(3):
            accelerator.backward(model(torch.randn(8, 4)).square().mean())
            for action in [*update, clip] if fault == "after the clear" else [clip, *update]:
                action()

    found = [
        (item.rule, item.culprit.line, words in item.message) for item in under_accelerate(attachment, train).findings
    ]
    assert found == [("clip-without-effect", line_of(train, "# clips"), True)] * bool(words)
