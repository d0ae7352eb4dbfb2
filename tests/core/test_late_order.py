"""The ordering rules hold for the whole run, and a step that has worked may be empty on purpose."""

import ctypes

import pytest
import torch
from loops import Gan, checked, identical, rules
from support import line_of
from torch import nn

from gradsafe_plugins import Checker

LATE = 9


def loop(between, device, after=None, times=1, **settings):
    """`between` is called between each late backward and its step, and `after` once that step is done."""
    weights = [nn.Parameter(torch.ones(2, device=device)) for _ in range(2)]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    with Checker(check_iters=2, **settings) as checker:
        for iteration in range(LATE + times + 2):
            optimizer.zero_grad()
            first, second = optimizer.param_groups[0]["params"]
            (first * second).sum().backward()
            if LATE <= iteration < LATE + times and between:
                between(optimizer)
            optimizer.step()  # the step
            if LATE <= iteration < LATE + times and after:
                after(optimizer)
    return checker.report


def swap(*positions):
    def action(optimizer):
        parameters = optimizer.param_groups[0]["params"]
        for position in positions:
            parameters[position] = nn.Parameter(parameters[position].detach().clone())

    return action


def drop_gradients(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = None


def assign_by_hand(optimizer):
    optimizer.zero_grad()
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.ones_like(parameter)


CLEARS = {
    "cleared to none": lambda optimizer: optimizer.zero_grad(set_to_none=True),
    "cleared to zero": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "dropped": drop_gradients,
}


@pytest.mark.parametrize("name", CLEARS)
def test_a_gradient_that_is_cleared_before_four_steps_in_a_row_is_flagged(name, device):
    assert rules(loop(CLEARS[name], device, times=3, strict=True)) == []
    (finding,) = loop(CLEARS[name], device, times=4).findings
    assert (finding.rule, finding.outcome, finding.count) == ("step-without-gradient", "flagged", 1)
    assert finding.culprit.line == line_of(loop, "# the step") and "cleared" in finding.message


@pytest.mark.parametrize("positions", [(0, 1), (1,)], ids=["all", "one"])
def test_a_parameter_that_is_swapped_before_its_step_is_flagged_at_once(positions, device):
    (finding,) = loop(swap(*positions), device).findings
    assert (finding.rule, finding.outcome, finding.count) == ("step-without-gradient", "flagged", 1)
    assert finding.culprit.line == line_of(loop, "# the step") and "swapped" in finding.message


@pytest.mark.parametrize(
    ("between", "after"),
    [
        (None, swap(0, 1)),
        (assign_by_hand, None),
        (lambda optimizer: optimizer.param_groups[0]["params"].reverse(), None),
    ],
    ids=["swapped after the step", "assigned by hand", "reordered"],
)
def test_a_correct_late_change_is_not(between, after, device):
    assert rules(loop(between, device, after)) == []


def test_it_is_not_looked_for_without_always_on(device):
    assert rules(loop(drop_gradients, device, times=4, always_on=False)) == []


@pytest.mark.parametrize("check_iters", [2, "all"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_batches_may_be_skipped_once_the_step_has_worked(set_to_none, check_iters, device):
    def program():
        weight = torch.ones(2, device=device, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], lr=0.1)
        for has_signal in [True, False, True, *[False] * 8, True, False]:
            loss = weight.square().sum()
            if has_signal:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)
        return [weight]

    got, report = checked(program, check_iters=check_iters, strict=True)
    assert identical(got, program()) and rules(report) == []


@pytest.mark.parametrize("check_iters", [2, "all"])
def test_a_backward_may_be_replayed_without_python(check_iters):
    """A CUDA graph's replay refills the captured `.grad` and moves no version."""

    def program():
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for is_captured in (False, False, True):
            optimizer.zero_grad(set_to_none=True)
            weight.square().sum().backward()
            if not is_captured:
                optimizer.step()
        for _ in range(10):
            replayed = 2 * weight.detach()
            ctypes.memmove(weight.grad.data_ptr(), replayed.data_ptr(), 8)
            optimizer.step()
        return weight.tolist()

    got, report = checked(program, check_iters=check_iters, strict=True)
    assert got == pytest.approx([0.8**12] * 2) and rules(report) == []


def changing_at_step_60(gan, late_order):
    """Every order passes the same lines, so the change does not reopen the window."""
    for iteration in range(64):
        g_loss, d_loss = gan.losses()
        actions = {"g": g_loss.backward, "clear": gan.d_opt.zero_grad, "d": d_loss.backward}
        for name in ["g", "clear", "d"] if iteration < 60 else late_order:
            actions[name]()
        gan.d_opt.step()
        gan.g_opt.step()
    return gan.run()


def test_a_leak_that_starts_at_step_60_is_flagged(device):
    got, report = checked(changing_at_step_60, Gan(device=device), ["clear", "g", "d"])
    assert identical(got, changing_at_step_60(Gan(device=device), ["clear", "g", "d"]))
    assert [(f.rule, f.iteration) for f in report.findings] == [("gradient-leak", 60)]
    assert report.checked.iterations == 20


def test_a_clear_that_goes_missing_at_step_60_is_flagged(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with Checker() as checker:
        for iteration in range(64):
            if iteration < 60:
                optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    assert [(f.rule, f.iteration) for f in checker.report.findings] == [("missing-zero-grad", 60)]
