"""A step that has no gradient is noticed at any iteration."""

import pytest
import torch
from loops import rules
from support import line_of
from torch import nn

from gradsafe_plugins import Checker

LATE = 9


def loop(between, device, after=None, **settings):
    """`between` is called between the late backward and its step, and `after` once that step is done."""
    weights = [nn.Parameter(torch.ones(2, device=device)) for _ in range(2)]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    with Checker(check_iters=2, **settings) as checker:
        for iteration in range(LATE + 3):
            optimizer.zero_grad()
            first, second = optimizer.param_groups[0]["params"]
            (first * second).sum().backward()
            if iteration == LATE and between:
                between(optimizer)
            optimizer.step()  # the step
            if iteration == LATE and after:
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


FAULTS = {
    "cleared to none": lambda optimizer: optimizer.zero_grad(set_to_none=True),
    "cleared to zero": lambda optimizer: optimizer.zero_grad(set_to_none=False),
    "dropped": drop_gradients,
    "all swapped": swap(0, 1),
    "one swapped": swap(1),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_late_step_without_gradient_is_flagged(name, device):
    (finding,) = loop(FAULTS[name], device).findings
    assert (finding.rule, finding.outcome, finding.count) == ("step-without-gradient", "flagged", 1)
    assert finding.culprit.line == line_of(loop, "# the step")
    assert ("swapped" in finding.message) == ("swapped" in name)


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
    assert rules(loop(drop_gradients, device, always_on=False)) == []
