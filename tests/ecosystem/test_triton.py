"""Real Triton kernels, run by its interpreter unless the device is a GPU."""

import pytest
import torch
from loops import checked, close, identical, outcomes, rules, stop_of, train
from support import line_of

from gradsafe_plugins.saved.copies import Copies

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def put(address, values):
    tl.store(address, values)


@triton.jit
def scale(source, target, factor, copy, KEEPS_COPY: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    reading, writing = source + at, target + at
    values = tl.load(reading)
    if KEEPS_COPY:
        tl.store(copy + at, values)
    put(writing, values * factor)


@triton.jit
def double_by_table(table):
    target = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, 16)
    tl.store(target, tl.load(target) * 2)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        result = x if in_place else torch.empty_like(x)
        scale[(4,)](x, result, 2.0, x, KEEPS_COPY=False)  # launched
        return result

    @staticmethod
    def backward(ctx, grad):
        scale[(4,)](grad, grad, 2.0, grad, KEEPS_COPY=False)  # reuses the gradient
        return grad, None


@pytest.mark.parametrize("start", [0, 4])
def test_a_kernel_that_overwrites_a_saved_tensor_is_named_and_repaired(start, device):
    calls = []

    def body(net, h):
        calls.append(None)
        return Doubles.apply(h.tanh(), len(calls) > start)

    got, report = checked(train, body, device, check_iters=2)
    assert close(got, train(lambda net, h: h.tanh() * 2, device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    culprit = report.findings[0].culprit
    assert (culprit.line, culprit.operation) == (line_of(Doubles, "# launched"), "Triton kernel")


def test_a_kernel_that_only_reads_a_saved_tensor_costs_no_copy(monkeypatch, device):
    def body(net, h):
        return Doubles.apply(h.tanh(), False)

    monkeypatch.setattr(Copies, "take", lambda *_: pytest.fail("a tensor was copied"))
    got, report = checked(train, body, device, check_iters=2)
    assert identical(got, train(body, device)) and rules(report) == []


def test_a_kernel_that_fills_a_neighbour_costs_no_copy(monkeypatch, device):
    def body(net, h):
        both = torch.ones(8, 4, device=device)
        y = h * both[:4]
        scale[(4,)](h.detach(), both[4:], 2.0, None, False)
        return y

    monkeypatch.setattr(Copies, "take", lambda *_: pytest.fail("a tensor was copied"))
    assert rules(checked(train, body, device)[1]) == []


def test_a_write_through_a_table_of_pointers_is_seen_by_its_values(device):
    def body(net, h):
        y = h.tanh()
        double_by_table[(1,)](torch.tensor([y.data_ptr()], device=device))  # launched
        return y

    assert stop_of(body, device).culprit.line == line_of(body, "# launched")


def test_a_kernel_that_reuses_a_shared_gradient_is_named(device):
    finding = stop_of(lambda net, h: h + Doubles.apply(net.inner(h), False), device, "another branch")
    assert finding.culprit.line == line_of(Doubles, "# reuses the gradient")
