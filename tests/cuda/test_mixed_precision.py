"""Autocast and GradScaler."""

import pytest
import torch
from loops import (
    Gan,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    doubled,
    doubled_in_place,
    identical,
    non_reentrant,
    outcomes,
    reentrant,
    rules,
    train,
)

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
fused_or_not = pytest.mark.parametrize("fused", [False, True])


def autocast(dtype, function):
    def run(module, x):
        with torch.autocast(x.device.type, dtype):
            return function(module, x).float()

    return run


def after_a_cast(dtype, body):
    def run(net, h):
        h = net.inner(h)
        assert h.dtype == dtype
        return net.inner(body(net, h))

    return autocast(dtype, run)


@each_dtype
def test_a_correct_program_under_autocast_is_untouched(dtype, device):
    got, report = checked(train, after_a_cast(dtype, doubled), device)
    assert identical(got, train(after_a_cast(dtype, doubled), device)) and rules(report) == []


@each_dtype
def test_a_write_under_autocast_is_repaired(dtype, device):
    got, report = checked(train, after_a_cast(dtype, doubled_in_place), device, check_iters=2)
    assert identical(got, train(after_a_cast(dtype, doubled), device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@each_dtype
@pytest.mark.parametrize("call", [reentrant, non_reentrant])
def test_a_recomputation_that_casts_stepped_weights_is_stopped(call, dtype, device):
    assert_stops_before_a_wrong_step(Gan(device=device, judge=autocast(dtype, call)))


def scaled_gan(device, fused, early, overflows):
    """Return the final weights. The critic's gradient overflows in the iterations listed."""
    gan, scaler = Gan(torch.optim.Adam, device, fused=fused), torch.amp.GradScaler(device.type, init_scale=2.0**16)
    for iteration in range(7):
        g_loss, d_loss = gan.losses()
        g_loss, d_loss = scaler.scale(g_loss), scaler.scale(d_loss * (1e38 if iteration in overflows else 1.0))
        if not early:
            g_loss.backward()
            gan.d_opt.zero_grad()
        d_loss.backward()
        scaler.step(gan.d_opt)
        if early:
            g_loss.backward()
        scaler.step(gan.g_opt)
        scaler.update()
    assert scaler.get_scale() == 2.0 ** (16 - len(overflows))
    return gan.run()


@fused_or_not
@pytest.mark.parametrize("policy", ["patch", "raise", "anomaly"])
def test_a_correct_loop_with_overflows_is_untouched(policy, fused, device):
    got, report = checked(scaled_gan, device, fused, False, (0, 3), on_violation=policy)
    assert identical(got, scaled_gan(device, fused, False, (0, 3))) and rules(report) == []


@fused_or_not
@pytest.mark.parametrize("check_iters", [2, "all"])
@pytest.mark.parametrize("overflows", [(), (0, 4)], ids=str)
def test_an_early_step_through_the_scaler_is_repaired(overflows, check_iters, fused, device):
    got, report = checked(scaled_gan, device, fused, True, overflows, check_iters=check_iters)
    assert close(got, scaled_gan(device, fused, False, overflows))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@fused_or_not
def test_an_early_step_that_overflows_throughout_the_window_is_repaired(fused, device):
    got, report = checked(scaled_gan, device, fused, True, (0, 1, 2), check_iters=2)
    assert close(got, scaled_gan(device, fused, False, (0, 1, 2)))
    assert outcomes(report) == [("step-before-backward", "repaired")]
