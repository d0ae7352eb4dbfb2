"""What must hold for torch.compile on every release that has it. tests/ecosystem goes further, on one release."""

import pytest
import torch
from loops import Gan, checked, close, identical, outcomes, rules, train
from region_faults import CORRECT, a_weight, after_checkpoint, cloned_queue, derived, in_checkpoint, residual
from support import TORCH, line_of
from torch import nn

from gradsafe_plugins import Checker
from gradsafe_plugins._torch import self_test

pytestmark = pytest.mark.skipif(TORCH < (2, 0), reason="needs torch.compile")
REPAIRED = [("saved-tensor-mutated", "repaired")]


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def decaying(net, h):
    net.scale.mul_(0.5)  # overwrites
    return h


@pytest.mark.parametrize("body", CORRECT)
def test_a_write_inside_a_region_is_named_and_repaired(body):
    if TORCH < (2, 1) and body in (a_weight, in_checkpoint, after_checkpoint):
        pytest.skip("torch 2.0 cannot compile this even once it is correct")
    got, report = checked(train, compiled(body), "cpu", 3, check_iters=2)
    assert close(got, train(CORRECT[body], "cpu", 3)) and report.blind_spots == []
    # The compiler alone decides whether these two are faults.
    if report.findings or body not in (derived, cloned_queue):
        assert outcomes(report) == REPAIRED and report.findings[0].culprit.line == line_of(body, "# culprit")


def test_a_region_that_overwrites_a_buffer_which_eager_code_saved():
    region = compiled(decaying)
    got, report = checked(train, lambda net, h: region(net, h * net.scale), check_iters=2)
    assert close(got, train(lambda net, h: decaying(net, h * net.scale.clone()))) and outcomes(report) == REPAIRED
    assert report.findings[0].culprit.line == line_of(decaying, "# overwrites")


@pytest.mark.parametrize("is_inside", [True, False])
def test_an_in_place_layer_in_a_region_is_repaired(is_inside):
    def run(in_place):
        layers = nn.Sequential(nn.Tanh() if is_inside else nn.Identity(), nn.ReLU(inplace=in_place))
        region = compiled(lambda h: layers(h) * 2)
        return train(lambda net, h: region(h if is_inside else h.tanh()))

    got, report = checked(run, True, check_iters=2)
    assert close(got, run(False)) and outcomes(report) == REPAIRED
    assert report.findings[0].culprit.line == line_of(run, "region = ")


def test_a_correct_region_is_left_alone():
    def run():
        return train(compiled(lambda net, h: net.norm(net.inner(h)).add_(h).relu_()))

    got, report = checked(run, check_iters=2)
    torch._dynamo.reset()
    assert identical(got, run()) and (rules(report), report.blind_spots) == ([], [])


@pytest.mark.own_process  # only the first torch.compile of a process unwraps each step
@pytest.mark.parametrize("is_compiled_first", [False, True])
def test_compiling_something_hides_no_step(is_compiled_first):
    def scheduled():
        gan = Gan(torch.optim.Adam)
        gan.schedule = torch.optim.lr_scheduler.StepLR(gan.d_opt, 10)
        return gan

    if is_compiled_first:
        compiled(doubles)
    gan = scheduled()
    with Checker(check_iters=2) as checker:
        compiled(doubles)
        got = gan.run(("early_step", 4))
    assert close(got, scheduled().run(("correct", 4)))
    assert outcomes(checker.report) == [("step-before-backward", "repaired")]
    assert (checker.report.checked.total_iterations, checker.report.checked.steps) == (4, 4)


def doubles(x):
    return x * 2


@pytest.mark.parametrize("capability", ["regions", "region_repairs"])
def test_a_lacking_seam_keeps_pytorchs_error_and_blinds_only_a_run_that_compiles(capability, monkeypatch):
    monkeypatch.setattr(self_test, "results", lambda: [self_test.Result("a seam", (capability,), "gone")])
    assert checked(train, lambda net, h: h.tanh())[1].blind_spots == []
    with pytest.raises(Exception, match="modified by an inplace operation") as raised:
        checked(train, compiled(residual))
    assert "gradsafe" not in str(raised.value)
    (spot,) = checked(train, compiled(lambda net, h: decaying(net, h @ net.scale.clone())))[1].blind_spots
    assert "failed the self-test of a seam" in spot
