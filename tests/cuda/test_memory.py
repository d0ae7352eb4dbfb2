"""Pinned memory, and a GPU with no room for a copy."""

import contextlib

import pytest
import torch
from loops import checked, identical, outcomes, rules, train

MEGABYTE = 2**20


def pinned_factor(net, h):
    return (h.cpu() * torch.rand(4, 4).pin_memory()).to(h.device)


def offloaded_to_pinned_memory(net, h):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return net.inner(h)


@pytest.mark.parametrize("body", [pinned_factor, offloaded_to_pinned_memory])
def test_pinned_memory_is_not_copied_when_it_is_saved(body, device):
    got, report = checked(train, body, device, max_copy_mb=0)  # any copy would become a blind spot
    assert identical(got, train(body, device))
    assert (rules(report), report.blind_spots) == ([], [])


@contextlib.contextmanager
def little_room(device):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(device) + 32 * MEGABYTE
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(device)[1], device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@pytest.mark.own_process  # where no earlier test has left a large block half used
def test_a_copy_with_no_room_on_the_gpu_goes_to_the_host_and_comes_back(device):
    def gradient():
        weight, factor = torch.ones((), device=device, requires_grad=True), torch.ones(16 * MEGABYTE, device=device)
        loss = (weight * factor).sum()
        with little_room(device):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                factor.clone()
            factor.zero_()
        return torch.autograd.grad(loss, weight)[0].item()

    got, report = checked(gradient)
    assert got == 16 * MEGABYTE
    assert (outcomes(report), report.blind_spots) == ([("saved-tensor-mutated", "repaired")], [])


def test_a_logging_graph_that_waits_across_a_step_takes_no_memory_on_the_gpu(device):
    def held_after_a_step():
        weight = torch.ones(16 * MEGABYTE, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.sum().backward()
        logged = weight.square().sum()
        before = torch.cuda.memory_allocated(device)
        optimizer.step()
        return torch.cuda.memory_allocated(device) - before, logged.item()

    got, report = checked(held_after_a_step)
    assert got == held_after_a_step() and rules(report) == []
