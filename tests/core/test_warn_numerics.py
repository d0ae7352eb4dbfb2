"""Under `on_violation="warn"`, backward reads what it would read in a bare run, and raises what it would raise."""

import pytest
import torch
from loops import Gan, KeepsOnCtx, checked, doubled_in_place, identical, outcomes, train
from raw_writes import kernel
from support import TORCH
from torch.utils.checkpoint import CheckpointFunction

from gradsafe_plugins import Checker


def through_data(net, h):
    y = h.tanh()
    y.data.mul_(0.5)
    return y


def rebound(net, h):
    y = h @ net.table
    net.table.data = net.table.data * 0.9
    return y


def by_kernel(net, h):
    y = h.tanh()
    kernel(y, y / 2)
    return y


def on_ctx(net, h):
    y = KeepsOnCtx.apply(h, net.scale)
    net.scale.mul_(0.9)
    return y


def redrawn(net, h):
    return CheckpointFunction.apply(torch.nn.Dropout(), False, h).tanh()


def shared_gradient(net, h):
    y = net.inner(h)
    y.register_hook(lambda grad: grad.mul_(0.5))
    return h + y


SILENT = {
    **dict.fromkeys([through_data, rebound, by_kernel, on_ctx], "saved-tensor-mutated"),
    redrawn: "recomputation-differs",
    shared_gradient: "incoming-gradient-mutated",
}


@pytest.mark.parametrize("body", SILENT, ids=lambda body: body.__name__)
def test_a_silent_fault_is_reported_and_keeps_its_wrong_gradient(body):
    with Checker(on_violation="warn", check_iters=2) as checker:
        got = train(body)
        assert checker.phase == "idle"
    assert identical(got, train(body))
    assert outcomes(checker.report) == [(SILENT[body], "flagged")]


@pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step")
def test_a_fused_early_step_keeps_its_wrong_gradient():
    got, report = checked(Gan(torch.optim.Adam, fused=True).run, ("early_step", 5), on_violation="warn", check_iters=2)
    assert identical(got, Gan(torch.optim.Adam, fused=True).run(("early_step", 5)))
    assert outcomes(report) == [("step-before-backward", "flagged")]


def test_pytorchs_error_is_still_raised(device):
    with pytest.raises(RuntimeError) as bare:
        train(doubled_in_place, device)
    with pytest.raises(RuntimeError) as warned, Checker(on_violation="warn") as checker:
        train(doubled_in_place, device)
    assert warned.type is RuntimeError
    assert str(bare.value).split(": [")[0] in str(warned.value)
    assert "is at version 1; expected version 0 instead" in str(warned.value)
    assert outcomes(checker.report) == [("saved-tensor-mutated", "flagged")]
