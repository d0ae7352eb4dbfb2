"""Copies are ordered against every stream that touches them, and nothing waits for the GPU after the window."""

import contextlib

import pytest
import torch
from loops import Gan, close, identical, outcomes, rules

from gradsafe_plugins import Checker

# Forward, write and backward each name a stream; 0 is the default one.
PLACEMENTS = [(0, 1, 0), (1, 0, 1), (1, 0, 0), (0, 0, 1), (1, 2, 0)]


def stall(*_):
    """Hold the current stream up, so that any stream that fails to wait for it runs ahead."""
    torch.cuda._sleep(100_000_000)


def streams(*numbers):
    pool = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    return [pool[number] for number in numbers]


@pytest.mark.parametrize("size", [2**12, 2**20], ids=["copied on the GPU", "copied to the host"])
@pytest.mark.parametrize("slow_backward", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_a_write_on_any_stream_is_repaired_and_kept(placement, slow_backward, size, device):
    forward, write, backward = streams(*placement)
    weight = torch.ones(size, device=device, requires_grad=True)
    # Several rounds: the first one's allocations and kernel loads wait for the GPU, which hides a race.
    expected = [torch.rand(size, device=device) + 1 for _ in range(4)]
    factors, got = [values.clone() for values in expected], []
    with Checker(check_iters=2) as checker:
        for factor in factors:
            torch.cuda.synchronize()
            with torch.cuda.stream(forward):
                product = weight * factor
                loss = product.sum()
            if slow_backward:
                product.register_hook(stall)
            write.wait_stream(forward)
            backward.wait_stream(forward)
            with torch.cuda.stream(write):
                stall()
                factor.zero_()
            with torch.cuda.stream(backward):
                got += torch.autograd.grad(loss, weight)
            with torch.cuda.stream(write):
                torch.full_like(factor, -1.0)  # takes over the copy's memory, if that was freed too soon
    torch.cuda.synchronize()
    assert identical(got, expected)
    assert not torch.stack(factors).any()
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("placement", [(0, 1), (1, 0)], ids=str)
def test_an_early_step_on_another_stream_is_repaired(placement, device):
    expected = Gan(device=device).run(("correct", 4))
    compute, update = streams(*placement)
    gan = Gan(device=device)
    torch.cuda.synchronize()
    with Checker(check_iters=2) as checker, torch.cuda.stream(compute):
        for _ in range(4):
            g_loss, d_loss = gan.losses()
            d_loss.backward()
            update.wait_stream(compute)
            with torch.cuda.stream(update):
                stall()
                gan.d_opt.step()
            # The stalled step has yet to read these, so the next backward must neither add to them nor reuse them.
            in_use = [weight.grad for weight in gan.critic.parameters()]
            gan.d_opt.zero_grad(set_to_none=True)
            g_loss.backward()
            gan.g_opt.step()
            torch.cuda.synchronize()
            in_use.clear()
    assert close(gan.run(), expected)
    assert outcomes(checker.report) == [("step-before-backward", "repaired")]


@contextlib.contextmanager
def waiting_forbidden(device):
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch.ones(1, device=device).item()
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_after_the_window_a_healthy_loop_never_waits_for_the_gpu(options, device):
    gan = Gan(torch.optim.Adam, device, **options)
    with Checker(check_iters=3) as checker:
        gan.run(("correct", 5))
        with waiting_forbidden(device):
            gan.run(("correct", 6))
    assert rules(checker.report) == [] and checker.report.checked.saved_tensors > 0


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_lasting_repair_never_waits_for_the_gpu(options, device):
    gan = Gan(torch.optim.Adam, device, **options)
    with Checker(check_iters=2) as checker:
        gan.run(("early_step", 4))
        with waiting_forbidden(device):
            gan.run(("early_step", 3))
    assert outcomes(checker.report) == [("step-before-backward", "repaired")]
