"""Pinned memory, and a GPU with no room for a copy."""

import contextlib

import pytest
import torch
from loops import checked, identical, outcomes, rules, train

from gradsafe_plugins import Checker, GradSafeError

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
def test_a_copy_that_runs_out_of_memory_stops_only_a_backward_that_needs_it(device):
    def overwritten_loss():
        factor = torch.ones(64 * MEGABYTE, device=device)
        loss = (torch.ones((), device=device, requires_grad=True) * factor).sum()
        with little_room(device):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                factor.clone()
            factor.zero_()
        return loss

    assert rules(checked(overwritten_loss)[1]) == []
    with pytest.raises(GradSafeError) as raised, Checker():
        overwritten_loss().backward()
    assert outcomes(raised.value.report) == [("saved-tensor-mutated", "stopped")]
    assert "bug in gradsafe" not in str(raised.value)
