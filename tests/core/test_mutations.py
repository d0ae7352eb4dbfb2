"""Every way to overwrite a saved tensor is named and repaired, in the window and after it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import checked, close, identical, outcomes, rules, stop_of, train
from support import TORCH, line_of, needs_torch2
from torch import nn, relu_
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker, GradSafeError


def set_rows(y):
    y[1:3] = 0.5


def set_by_mask(y):
    y[y > 0] = 0.5


def add_in_place(y):
    y += 1


def square_in_place(y):
    y *= y.sum()


def scale(y: torch.Tensor) -> torch.Tensor:
    return y.mul_(3)


scripted_scale = torch.jit.script(scale) if hasattr(torch.jit, "script") else None


WRITES = {
    "operator": add_in_place,
    "operator with own sum": square_in_place,
    "method": lambda y: y.clamp_(min=0),
    "function": lambda y: torch.sigmoid_(y),
    "function imported early": lambda y: relu_(y),
    "functional": lambda y: F.leaky_relu(y, inplace=True),
    "dropout": lambda y: F.dropout(y, inplace=True),
    "slice": set_rows,
    "mask": set_by_mask,
    "offset view": lambda y: y[2:, 1:].mul_(3),
    "detached alias": lambda y: y.detach().zero_(),
    "out": lambda y: torch.mul(y.detach(), 2, out=y.detach()),
    "foreach": lambda y: torch._foreach_mul_([y.detach()], 2.0),
    "transpose": lambda y: y.t_(),
    "data": lambda y: y.data.mul_(0.1),
    "init": lambda y: nn.init.ones_(y),
    **({"script": lambda y: scripted_scale(y)} if scripted_scale else {}),
    **({"torch.ops": lambda y: torch.ops.aten.mul_.Scalar(y, 2)} if TORCH >= (2, 1) else {}),
}


@pytest.mark.parametrize("name", WRITES)
def test_write_is_named_and_repaired(name, device):
    write = WRITES[name]

    def body(copy):
        def run(net, h):
            y = copy(h.tanh())  # saved
            write(y)
            return y

        return run

    got, report = checked(train, body(lambda y: y), device, check_iters=2)
    assert close(got, train(body(torch.clone), device))
    (finding,) = report.findings
    assert (finding.rule, finding.outcome, finding.iteration, finding.count) == (
        "saved-tensor-mutated",
        "repaired",
        0,
        6,
    )
    assert finding.culprit.line == write.__code__.co_firstlineno + (write.__name__ != "<lambda>")
    assert [victim.line for victim in finding.victims] == [line_of(body, "# saved")]
    assert (finding.victims[0].operation, finding.victims[0].tensor) == ("TanhBackward0", "float32[4, 4]")
    assert finding.copied_bytes == 64
    versionless = name == "data" or (name == "foreach" and device.type != "cpu" and TORCH < (2, 1))
    assert (finding.stock_pytorch == "silent") == versionless


def own_operand(net, h, fixed):
    if fixed:
        return h * h
    h *= h  # culprit
    return h


def rebound_buffer(net, h, fixed):
    y = h @ (net.scale.clone() if fixed else net.scale)
    net.scale.data = net.scale * 0.9  # culprit
    return y


def statistics(net, h, fixed):
    y = net.norm.eval()(h)
    if fixed:
        net.norm.running_mean, net.norm.running_var = net.norm.running_mean.clone(), net.norm.running_var.clone()
    return y + net.norm.train()(3 * h + 1)  # culprit


def max_norm(net, h, fixed):
    y = h @ (net.table.clone() if fixed else net.table)
    return y + F.embedding(torch.arange(4, device=h.device), net.table, max_norm=0.5)  # culprit


def numpy_source(net, h, fixed):
    array = np.ones((4, 4), dtype=np.float32)
    y = h * torch.from_numpy(array.copy() if fixed else array).to(h.device)
    array *= 5  # culprit
    return y


def numpy_view(net, h, fixed):
    y = h.tanh().clone() if fixed else h.tanh()
    array = y.detach().numpy()
    array[0] = 0  # culprit
    return y


def preallocated(net, h, fixed):
    states = h.new_zeros(4, 4, 4)
    for t in range(3):
        previous = states[t].clone() if fixed else states[t]
        states[t + 1] = net.inner(previous) + h  # culprit
    return states[3]


def during_backward(net, h, fixed):
    scale = torch.full_like(h, 2.0)
    y = h * (scale.clone() if fixed else scale) + 1

    def hook(grad):
        scale.zero_()  # culprit

    y.register_hook(hook)
    return y


def second_order(net, h, fixed):
    y = h.tanh()
    z = y.clone() if fixed else y
    z.mul_(2)  # culprit
    (slope,) = torch.autograd.grad(z.sum(), h, create_graph=True)
    return z + slope


def reentrant_weight(net, h):
    y = checkpoint(net.inner, h, **({"use_reentrant": True} if TORCH >= (2, 0) else {}))
    net.inner[0].weight.data.mul_(0.9)  # culprit
    return y


def under_user_hooks(net, h, fixed):
    with torch.autograd.graph.save_on_cpu():
        y = h.tanh()
    y = y.clone() if fixed else y
    y *= 3  # culprit
    return y


def inside_checkpoint(net, h, fixed):
    def block(x):
        gate = x.sigmoid().clone() if fixed else x.sigmoid()
        gate += 1  # culprit
        return net.inner(gate)

    return checkpoint(block, h, use_reentrant=False)


def activation_closed_over(net, h):
    gate = net.table.sigmoid()
    y = checkpoint(lambda x: net.inner(x * gate), h, use_reentrant=False)
    gate *= 2  # culprit
    return y


def read_in_and_outside_a_checkpoint(net, h):
    y = checkpoint(lambda x: net.inner(x + net.scale), h, **({"use_reentrant": True} if TORCH >= (2, 0) else {}))
    y = y * net.scale
    net.scale.mul_(0.5)  # culprit
    return y


def mask_closed_over(net, h):
    mask = torch.rand_like(h)
    y = checkpoint(lambda x: net.inner(x * mask), h, use_reentrant=False)
    mask.fill_(1)  # culprit
    return y


@pytest.mark.parametrize(
    "program",
    [
        reentrant_weight,
        read_in_and_outside_a_checkpoint,
        *(pytest.param(program, marks=needs_torch2) for program in (activation_closed_over, mask_closed_over)),
    ],
)
def test_a_write_to_what_a_recomputation_reads_is_named_and_stopped(program, device):
    assert stop_of(program, device).culprit.line == line_of(program, "# culprit")


PROGRAMS = [
    *(own_operand, rebound_buffer, statistics, max_norm, numpy_source, numpy_view, preallocated, during_backward),
    *(second_order, under_user_hooks),
    pytest.param(inside_checkpoint, marks=needs_torch2),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_hidden_write_is_named_and_repaired(program, device):
    if device.type != "cpu" and program in (numpy_source, numpy_view, under_user_hooks):
        pytest.skip("the CPU holds a copy of a device's tensor, so nothing saved is overwritten")
    got, report = checked(train, lambda net, h: program(net, h, False), device, check_iters=2)
    assert close(got, train(lambda net, h: program(net, h, True), device))
    assert [(f.rule, f.culprit.line, f.iteration) for f in report.findings] == [
        ("saved-tensor-mutated", line_of(program, "# culprit"), 0)
    ]


def two_faults(net, h):
    a, b = h.tanh(), h.sigmoid()
    a += 1  # first
    b *= 2  # second
    return a + b


def test_raise_reports_every_fault_of_the_backward(device):
    with pytest.raises(GradSafeError) as raised:
        checked(train, two_faults, device, on_violation="raise")
    findings = raised.value.report.findings
    assert {f.culprit.line for f in findings} == {line_of(two_faults, "# first"), line_of(two_faults, "# second")}
    assert {f.outcome for f in findings} == {"stopped"}
    assert "a += 1" in str(raised.value) and "b *= 2" in str(raised.value)


def test_raise_names_a_numpy_writer_at_once():
    with pytest.raises(GradSafeError) as raised:
        checked(train, lambda net, h: numpy_source(net, h, False), on_violation="raise")
    assert raised.value.report.findings[0].culprit.line == line_of(numpy_source, "# culprit")


def test_a_write_that_gradsafe_cannot_intercept_stops_the_run(device):
    def body(net, h):
        return torch.Tensor.__base__.mul_(h.tanh(), 2)

    with pytest.raises(GradSafeError, match="cannot intercept") as raised:
        checked(train, body, device)
    (finding,) = raised.value.report.findings
    assert (finding.culprit, finding.outcome, finding.victims[0].tensor) == (None, "stopped", "float32[4, 4]")
    assert raised.value.report.checked.backwards == 1


def test_past_the_cap_only_a_read_stops_the_run(device):
    def unread(net, h):
        h.tanh().add_(1)
        return h

    assert rules(checked(train, unread, device, max_copy_mb=0)[1]) == []
    with pytest.raises(GradSafeError, match="max_copy_mb"):
        checked(train, two_faults, device, max_copy_mb=0)


def test_a_harmless_write_is_not_blamed_for_a_later_one(device):
    def body(net, h):
        y = h.tanh()
        y.data.mul_(1)
        y.data.mul_(2)  # culprit
        return y

    assert [f.culprit.line for f in checked(train, body, device)[1].findings] == [line_of(body, "# culprit")]


def test_a_patch_also_guards_a_write_that_was_harmless_in_the_window(device):
    def body(copy):
        limits = iter([9, 9, 9, 9, 0, 0])

        def run(net, h):
            y = copy(h.tanh())
            y.data.clamp_(max=next(limits))
            return y.mul_(2)

        return run

    assert close(checked(train, body(lambda y: y), device, check_iters=2)[0], train(body(torch.clone), device))


def test_a_backward_that_overwrites_its_copy_gets_the_true_values_again(device):
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].data.mul_(2) * grad

    weight = torch.tensor([3.0], device=device, requires_grad=True)
    with Checker():
        x = weight * 1
        y = Greedy.apply(x)
        x.zero_()
        slopes = [torch.autograd.grad(y, weight, retain_graph=True)[0].item() for _ in range(2)]
    assert slopes == [6.0, 6.0]


def test_ignoring_a_mutation_gives_stock_behaviour(device):
    def versionless(net, h):
        y = h.tanh()
        y.data.mul_(2)
        return y

    got, report = checked(train, versionless, device, ignore=["saved-tensor-mutated"])
    assert close(got, train(versionless, device)) and rules(report) == []
    first = f"saved-tensor-mutated:core/test_mutations.py:{line_of(two_faults, '# first')}"
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as raised:
        checked(train, two_faults, device, ignore=[first])
    assert not isinstance(raised.value, GradSafeError)
    assert len(checked(train, two_faults, device, ignore=["saved-tensor-mutated:other.py"])[1].findings) == 2


def test_a_fused_observer_that_rewrites_its_scale_is_repaired():
    def body_with(keep):
        quantize = torch.quantization.FusedMovingAvgObsFakeQuantize()
        return lambda net, h: quantize(h) * keep(quantize.scale) + quantize(h * 3)

    got, report = checked(train, body_with(lambda scale: scale))
    assert identical(got, train(body_with(torch.clone)))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
