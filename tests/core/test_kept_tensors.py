"""Tensors that a Function keeps on `ctx` count as saved."""

import gc
import weakref

import pytest
import torch
from loops import (
    Gan,
    KeepsOnCtx,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    identical,
    outcomes,
    rules,
    stop_of,
    train,
)
from raw_writes import kernel
from support import line_of, needs_torch2
from torch import nn

from gradsafe_plugins import Checker

REPAIRED = [("saved-tensor-mutated", "repaired")]


class KeepsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.sigmoid()
        ctx.out = out.detach()
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.out * (1 - ctx.out)


class KeepsInSetup(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.out = output.detach()

    backward = KeepsOutput.backward


class KeepsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.x.cos()


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("function", [KeepsOutput, pytest.param(KeepsInSetup, marks=needs_torch2)])
def test_an_overwritten_output_is_repaired(function, start, device):
    apply, calls = function.apply, []

    def body(net, h):
        calls.append(None)
        y = apply(h)
        return y.add_(h) if len(calls) > start else y + h  # the writer

    got, report = checked(train, body, device, check_iters=2)
    assert close(got, train(lambda net, h: h.sigmoid() + h, device))
    assert outcomes(report) == REPAIRED and report.findings[0].culprit.line == line_of(body, "# the writer")
    assert not any(type(value).__module__.startswith("gradsafe") for value in vars(function).values())


def test_an_overwritten_input_is_repaired(device):
    got, report = checked(train, lambda net, h: KeepsInput.apply(h) + h.mul_(2), device)
    assert close(got, train(lambda net, h: h.sin() + h * 2, device)) and outcomes(report) == REPAIRED


def test_a_refilled_buffer_that_forward_used_is_repaired(device):
    def body_with(scaled):
        def body(net, h):
            y = scaled(h, net.scale)
            net.scale.mul_(0.9)
            return y

        return body

    got, report = checked(train, body_with(KeepsOnCtx.apply), device)
    assert close(got, train(body_with(lambda h, scale: h * scale.clone()), device)) and outcomes(report) == REPAIRED


def test_a_kernels_write_is_seen():
    def body(net, h):
        y = KeepsOutput.apply(h)
        kernel(y, y * 2)
        return y

    assert stop_of(body, "cpu").culprit.line == line_of(kernel, "# launched")


def test_a_copy_cannot_stand_in_where_a_double_backward_needs_the_history(device):
    def body(net, h):
        (slope,) = torch.autograd.grad((KeepsInput.apply(h) + h.mul_(2)).sum(), net.first.weight, create_graph=True)
        return slope

    stop_of(body, device, "another way than as a saved tensor")


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.factor, None


class KeepsForShape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x.sum(0, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.x.shape) + torch.zeros_like(ctx.x)


class FillsLater(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.out = torch.empty_like(x)
        kernel(ctx.out, x.exp())
        return ctx.out.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.out.mul_(grad)


class Bank(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bank):
        ctx.bank = bank
        ctx.save_for_backward(x)
        return x @ bank

    @staticmethod
    def backward(ctx, grad):
        result = grad @ ctx.bank.t()
        ctx.bank.lerp_(ctx.saved_tensors[0], 0.1)
        return result, None


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.out = x.exp_().detach()
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.out


def factor_filled_later(net, h):
    factor = torch.zeros(())
    y = Reversal.apply(h, factor)
    factor.fill_(0.5)
    return y


CORRECT = {
    "a factor that is filled later": factor_filled_later,
    "kept for its shape": lambda net, h: (KeepsForShape.apply(h) + h.mul_(2)).tanh(),
    "filled after it is kept": lambda net, h: FillsLater.apply(h),
    "a bank that two calls update": lambda net, h: (Bank.apply(h, net.scale) + Bank.apply(-h, net.scale).sin()).tanh(),
    "marked as dirty": lambda net, h: Dirty.apply(h),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_use_is_left_alone(name):
    got, report = checked(train, CORRECT[name], check_iters=3)
    assert identical(got, train(CORRECT[name])) and rules(report) == []


def test_a_tensor_that_backward_deletes_is_freed_at_once():
    class Frees(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = x.cos()
            return x * ctx.factor

        @staticmethod
        def backward(ctx, grad):
            grad, reference = grad * ctx.factor, weakref.ref(ctx.factor)
            del ctx.factor
            alive.append(reference() is not None)
            return grad

    alive = []
    gc.disable()
    try:
        with Checker():
            Frees.apply(torch.ones(3, requires_grad=True)).sum().backward()
    finally:
        gc.enable()
    assert alive == [False]


class KeepsModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.layer.weight, grad.T @ ctx.saved_tensors[0], None


@needs_torch2
def test_an_early_step_on_a_module_that_is_kept_stops_the_run(device):
    gan = Gan(device=device, judge=lambda critic, fake: KeepsModule.apply(fake, critic.weight, critic))
    assert_stops_before_a_wrong_step(gan.with_critic(nn.Linear(4, 1)))


def slope_of(ctx):
    return ctx.x.cos()


class ReadsInHelper(KeepsInput):
    @staticmethod
    def backward(ctx, grad):
        return grad * slope_of(ctx)


def test_a_helper_of_backward_gets_the_copy_too(device):
    got, report = checked(train, lambda net, h: ReadsInHelper.apply(h) + h.mul_(2), device)
    assert close(got, train(lambda net, h: h.sin() + h * 2, device)) and outcomes(report) == REPAIRED
