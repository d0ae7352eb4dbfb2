"""SafeAccelerator shows the parameters of the installed Accelerator, or of the wrapped subclass, and takes them."""

import inspect

import pytest
from adapters.accelerate_driver import reset_accelerate
from adapters.conformance import ITERATIONS, MutatingPyramid, rules

from gradsafe_plugins.settings import Settings

pytest.importorskip("accelerate.accelerator")

from accelerate import Accelerator

from gradsafe_plugins.accelerate import SafeAccelerator, wrap


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    reset_accelerate()


class Custom(Accelerator):
    def __init__(self, project, *, verbose=False, **options):
        super().__init__(cpu=True, **options)
        self.calls = []

    def backward(self, objective, weight=1.0):
        self.calls.append(weight)
        super().backward(objective * weight)

    def log(self, message, level="info"):
        return message, level

    def end_training(self, reason=None):
        return reason


def parameters(function):
    return list(inspect.signature(function).parameters.values())


def overridden():
    names = [name for name in vars(SafeAccelerator) if not name.startswith("_") and hasattr(Accelerator, name)]
    assert {"prepare", "prepare_model", "accumulate", "backward", "log", "end_training"} <= set(names)
    return names


@pytest.mark.parametrize("make", [lambda: Accelerator(cpu=True), lambda: Custom("demo")], ids=["plain", "subclass"])
def test_signatures_are_the_originals(make):
    stock, safe = make(), wrap(make())
    for name in overridden():
        assert inspect.signature(getattr(safe, name)) == inspect.signature(getattr(stock, name)), name
    for have, want in [(type(safe), type(stock)), (safe.__init__, stock.__init__)]:
        settings = [each for each in parameters(have) if each.name in Settings.names()]
        assert [each for each in parameters(have) if each not in settings] == parameters(want)
        assert [(each.name, each.kind, each.default) for each in settings] == [
            (name, inspect.Parameter.KEYWORD_ONLY, getattr(Settings, name)) for name in Settings.names()
        ]


def test_wrapping_a_subclass_leaves_other_signatures_alone():
    wrap(Custom("demo"))
    for name in overridden():
        assert inspect.signature(getattr(SafeAccelerator, name)) == inspect.signature(getattr(Accelerator, name))


def test_a_caller_that_filters_keywords_loses_none():
    def call(function, **options):
        return function(**{name: options[name] for name in inspect.signature(function).parameters if name in options})

    accelerator = call(SafeAccelerator, cpu=True, gradient_accumulation_steps=2, check_iters=3, unknown=1)
    assert (accelerator.gradient_accumulation_steps, accelerator.checker.settings.check_iters) == (2, 3)
    program = MutatingPyramid()
    with accelerator:
        model = call(accelerator.prepare_model, model=program, device_placement=False)
        optimizer = call(accelerator.prepare_optimizer, optimizer=program.make_optimizers()["main"])
        for batch in program.batches:
            with call(accelerator.accumulate, model=model):  # later releases take `*models`, and so get none
                call(accelerator.backward, loss=model(batch))
                optimizer.step()
                optimizer.zero_grad()
    assert rules(accelerator.report) == ["saved-tensor-mutated"]


def test_a_wrapped_subclass_takes_its_own_arguments():
    program, accelerator = MutatingPyramid(), wrap(Custom("demo"))
    model, optimizer = accelerator.prepare(program, program.make_optimizers()["main"])
    for batch in program.batches:
        optimizer.zero_grad()
        accelerator.backward(objective=model(batch), weight=0.5)
        accelerator.backward(model(batch), 2.0)
        optimizer.step()
    assert accelerator.log("text", "debug") == accelerator.log(message="text", level="debug") == ("text", "debug")
    assert accelerator.end_training(reason="done") == "done"
    assert (rules(accelerator.report), accelerator.calls) == (["saved-tensor-mutated"], [0.5, 2.0] * ITERATIONS)
