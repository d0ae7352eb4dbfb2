"""Copies on a device: their layout, their size, their failures, and what they wait for."""

import pytest
import second_device
import torch
from loops import (
    Gan,
    Net,
    assert_exact_or_stopped,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    direct,
    identical,
    non_reentrant,
    outcomes,
    reentrant,
    rules,
)
from support import TORCH, needs_torch2
from torch import nn

from gradsafe_plugins import Checker

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 MiB"
LARGE = 2**18  # elements
CHECKSUM = 512  # bytes at most, for a contiguous float32 tensor


def flatten_parameters(module):
    """As cuDNN does for an RNN: all weights move into one new buffer, with no Python call and no new version."""
    with torch.no_grad():
        buffer = torch.nn.utils.parameters_to_vector(module.parameters())
        parts = buffer.split([weight.numel() for weight in module.parameters()])
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)):
            for weight, part in zip(module.parameters(), parts):
                torch.Tensor.__base__.set_(weight, part.view_as(weight))


def flattening(call):
    """A judge whose critic flattens in each forward, and is called once more before the step."""

    def judge(critic, fake):
        def forward(x):
            flatten_parameters(critic)
            return critic(x)

        score = call(forward, fake)
        forward(fake.detach())
        return score

    return judge


@needs_torch2
@pytest.mark.parametrize("check_iters", [2, "all"])
def test_an_early_step_on_weights_in_one_buffer_is_repaired(check_iters, device):
    gan = Gan(device=device)
    flatten_parameters(gan.critic)
    got, report = checked(gan.run, ("early_step", 5), check_iters=check_iters)
    assert close(got, Gan(device=device).run(("correct", 5)))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@needs_torch2
def test_an_early_step_is_repaired_though_each_forward_moves_the_weights(device):
    def gan(judge):
        # Like cuDNN's RNN, these layers save the weights themselves, where Linear saves a view.
        return Gan(device=device, judge=judge).with_critic(nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4)))

    got, report = checked(gan(flattening(direct)).run, ("early_step", 5), check_iters=2)
    assert close(got, gan(None).run(("correct", 5)))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@needs_torch2
def test_an_early_step_on_moved_weights_whose_views_were_saved_is_never_wrong(device):
    expected = Gan(device=device).run(("correct", 5))
    assert_exact_or_stopped(lambda: Gan(device=device, judge=flattening(direct)).run(("early_step", 5)), expected)


@needs_torch2
@pytest.mark.parametrize("call", [reentrant, non_reentrant])
def test_an_early_step_is_stopped_though_each_recomputation_moves_the_weights(call, device):
    assert_stops_before_a_wrong_step(Gan(device=device, judge=flattening(call)))


@needs_torch2
@pytest.mark.parametrize("call", [direct, reentrant, non_reentrant])
def test_moving_the_weights_is_no_fault(call, device):
    got, report = checked(Gan(device=device, judge=flattening(call)).run, ("correct", 5))
    assert identical(got, Gan(device=device, judge=flattening(call)).run(("correct", 5))) and rules(report) == []


VIEWS = {
    "columns": lambda h: h[:, :4],
    "offset and step": lambda h: h[1:, 2::3],
    "transposed": lambda h: h[:, :4].t(),
    "expanded": lambda h: h[1:2].expand(3, 12),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_function_gets_the_strides_that_it_saved(view, device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            strides.append(x.stride())
            return 2 * x * grad

    strides, weight = [], torch.randn(4, 12, device=device, requires_grad=True)
    with Checker() as checker:
        h = weight * 1
        loss = Square.apply(VIEWS[view](h)).sum()
        h += 1
        got = torch.autograd.grad(loss, weight)
    assert strides == [VIEWS[view](weight).stride()]
    assert close(got, torch.autograd.grad(VIEWS[view](weight).pow(2).sum(), weight))
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]


def test_an_expanded_mask_is_copied_at_its_real_size(device):
    mask = torch.rand(32, 32, device=device)
    scores = torch.ones(8, 16, 32, 32, device=device, requires_grad=True)
    expected = mask.clone().expand_as(scores)
    with Checker(max_copy_mb=0.1) as checker:  # room for the mask's 4 kB, not for its expansion's 512 kB
        loss = (scores * mask.expand_as(scores)).sum()
        mask.zero_()
        loss.backward()
    assert identical([scores.grad], [expected])
    assert [finding.copied_bytes for finding in checker.report.findings] == [32 * 32 * 4]


def overwrite_while_allocations_fail(device, message):
    """Return a loss whose saved factor was overwritten. The write itself needs no memory."""
    factor = torch.ones(4, device=device)
    loss = (torch.ones(4, device=device, requires_grad=True) * factor).sum()
    with second_device.failing_allocations(message):
        factor.zero_()
    return loss


@pytest.mark.parametrize(
    "message", ["CUDA error: an illegal memory access was encountered", "CUDA error: device-side assert triggered"]
)
def test_a_device_error_that_surfaces_in_a_copy_passes_through_unchanged(message, host_device):
    with pytest.raises(RuntimeError) as raised, Checker() as checker:
        overwrite_while_allocations_fail(host_device, message)
    assert (type(raised.value), str(raised.value)) == (RuntimeError, message)
    assert rules(checker.report) == []


def test_a_small_copy_that_runs_out_of_memory_goes_to_the_host(host_device):
    with Checker() as checker:
        overwrite_while_allocations_fail(host_device, OUT_OF_MEMORY).backward()
    assert (outcomes(checker.report), checker.report.blind_spots) == ([("saved-tensor-mutated", "repaired")], [])


def logging_across_a_step(device):
    """The penalty is only logged, after the step and an evaluation that needs more memory than anything else."""
    weight = torch.ones(LARGE, device=device, requires_grad=True)
    optimizer, logged = torch.optim.SGD([weight], lr=0.5), []
    for _ in range(4):
        optimizer.zero_grad(set_to_none=True)
        penalty = weight.square().mean()
        weight.sum().backward()
        optimizer.step()
        torch.empty(4 * LARGE, device=device)
        logged.append(penalty.item())
    return logged


@pytest.mark.parametrize("check_iters", [1, "all"])
def test_a_logging_graph_that_waits_across_a_step_takes_none_of_the_programs_memory(check_iters, host_device):
    expected = logging_across_a_step(host_device)
    needed = second_device.peak_bytes(lambda: logging_across_a_step(host_device))
    with second_device.memory_cap(needed - 1), pytest.raises(RuntimeError, match="out of memory"):
        logging_across_a_step(host_device)
    with second_device.memory_cap(needed + CHECKSUM):
        got, report = checked(logging_across_a_step, host_device, check_iters=check_iters)
    assert got == expected
    assert (rules(report), report.blind_spots) == ([], [])


LARGE_VIEWS = {
    "whole": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.t(),
    "with gaps": lambda matrix: matrix[1:, ::2],
    "expanded": lambda matrix: matrix.expand(2, -1, -1),
}


@pytest.mark.parametrize("view", LARGE_VIEWS)
def test_a_large_copy_waits_on_the_host_until_its_line_is_known_to_be_at_fault(view, host_device):
    taken = []
    with Checker() as checker:
        for _ in range(2):
            matrix = torch.randn(512, LARGE // 512, device=host_device)
            factor = LARGE_VIEWS[view](matrix)
            weight, expected = torch.ones(factor.shape, device=host_device, requires_grad=True), factor.clone()
            loss = (weight * factor).sum()
            taken.append(second_device.peak_bytes(lambda: matrix.zero_()))  # noqa: B023
            loss.backward()
            assert identical([weight.grad], [expected])
    assert taken[0] == 0 < taken[1]
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("call", [direct, reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_a_healthy_loop_needs_memory_only_for_checksums_and_none_after_the_window(call, host_device):
    def peaks():
        net = Net(lambda net, h: call(net.inner, net.norm(call(net.inner, h)).relu_())).to(host_device)
        optimizer, batch = torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(LARGE // 4, 4, device=host_device)

        def iteration():
            net(batch).pow(2).mean().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

        return [second_device.peak_bytes(iteration) for _ in range(6)]

    bare, (got, _) = peaks(), checked(peaks, check_iters=3)
    assert max(got) <= max(bare) + 64 * CHECKSUM  # a copy of one activation would take 2,048 of them
    assert 0 < max(got[4:]) <= max(bare[4:])


@pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step")
def test_an_established_fused_early_step_waits_for_the_device_no_more(device):
    expected = Gan(torch.optim.Adam, device, fused=True).run(("correct", 7))
    gan = Gan(torch.optim.Adam, device, fused=True)
    with Checker(check_iters=2) as checker:
        for count in (4, 3):
            with torch.autograd.profiler.profile() as profile:
                got = gan.run(("early_step", count))
    called = {event.name for event in profile.function_events}
    assert "aten::tanh_backward" in called
    assert not called & {"aten::equal", "aten::any", "aten::all", "aten::is_nonzero"}
    assert close(got, expected) and outcomes(checker.report) == [("step-before-backward", "repaired")]


@needs_torch2
def test_backward_waits_for_a_copy_made_on_another_stream(host_device):
    weight, factor = torch.ones(4, device=host_device, requires_grad=True), torch.full((4,), 3.0, device=host_device)
    with Checker():
        loss = (weight * factor).sum()
        waits = second_device.stream_waits()
        with torch.Stream(host_device):
            factor.zero_()
        loss.backward()
        assert second_device.stream_waits() > waits
    assert weight.grad.tolist() == [3.0] * 4


@needs_torch2
def test_pinned_memory_is_not_copied_when_it_is_saved(host_device):
    batch, weight = torch.rand(4).pin_memory(), torch.ones(4, requires_grad=True)
    with Checker(max_copy_mb=0) as checker:  # any copy would become a blind spot
        (weight * batch).sum().backward()
    assert batch.is_pinned() and identical([weight.grad], [batch])
    assert (rules(checker.report), checker.report.blind_spots) == ([], [])
