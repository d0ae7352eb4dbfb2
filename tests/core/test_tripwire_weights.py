"""Late faults on weights that are frozen, or that only an average moves."""

import functools

import pytest
import torch
from late_loops import LONG, START, run
from loops import checked, close, outcomes
from torch import nn


def polyak(average, weights):
    for kept, weight in zip(average, weights):
        kept.data.copy_(0.9 * kept + 0.1 * weight)


def polyak_foreach(average, weights):
    torch._foreach_add_([kept.data for kept in average], [weight.data for weight in weights], alpha=0.01)


@pytest.mark.parametrize("update", [polyak, polyak_foreach])
def test_a_moving_average_that_joins_the_loss_is_repaired(update, device):
    def body(protect, net, h, late):
        if not hasattr(net, "average"):
            net.average = [net.scale.clone() for _ in range(3)]
        y = h * protect(net.average[1]) if late else h
        update(net.average, [net.table] * 3)
        return y

    got, report = checked(run, functools.partial(body, lambda x: x), device, [LONG], LONG + 1, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [LONG], LONG + 1))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("layer", [nn.Linear, functools.partial(nn.Conv1d, kernel_size=1)], ids=["Linear", "Conv1d"])
def test_an_early_step_of_a_critic_that_was_frozen_for_the_forward_is_repaired(layer):
    def program(early):
        torch.manual_seed(0)
        generator, critic = layer(4, 4), layer(4, 4)
        g_opt, d_opt = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic))
        for iteration in range(START + 2):
            g_opt.zero_grad(), d_opt.zero_grad()
            fake = generator(torch.randn(2, 4, 4))
            critic(fake.detach()).pow(2).mean().backward()
            loss = critic.requires_grad_(False)(fake).pow(2).mean()
            critic.requires_grad_(True)
            for action in [d_opt.step, loss.backward][:: 1 if iteration in early else -1]:
                action()
            g_opt.step()
        return [*generator.parameters(), *critic.parameters()]

    got, report = checked(program, [START], check_iters=2)
    assert close(got, program([]))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="torch is too old")
def test_a_weight_whose_data_was_assigned_can_still_be_swapped():
    def body(net, h, late):
        if late:
            view = net.scale[0]  # a holder
            net.scale.data = net.scale.data * 2
            del view
            torch.utils.swap_tensors(net.scale, torch.ones(4, 4))
        return h * net.scale

    got, report = checked(run, body, "cpu", check_iters=2)
    assert close(got, run(body, "cpu")) and report.findings == []
