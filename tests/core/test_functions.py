"""What an `autograd.Function` gets from `ctx.saved_tensors`, and what it may do with that."""

import gc
import weakref

import pytest
import torch
from loops import stop_of
from support import TORCH, needs_torch2

from gradsafe_plugins import Checker, GradSafeError


def function(backward):
    """Return a product of two tensors whose backward is `backward(grad, x, factor)`."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x, factor)
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors), None

    return Product.apply


def test_a_function_is_handed_the_copy_of_a_stepped_weight(device):
    x, weight = torch.ones(2, device=device, requires_grad=True), torch.nn.Parameter(torch.full((2,), 3.0).to(device))
    optimizer = torch.optim.SGD([weight], lr=1)
    with Checker() as checker:
        loss = function(lambda grad, x, factor: grad * factor)(x, weight).sum()
        weight.sum().backward()
        optimizer.step()
        (gradient,) = torch.autograd.grad(loss, x)
    assert gradient.tolist() == [3, 3]
    assert [finding.outcome for finding in checker.report.findings] == ["repaired"]


def test_an_update_that_would_be_lost_in_a_copy_stops_the_run(device):
    def update_the_bank(grad, x, bank):
        result = grad * bank
        bank.add_(x)
        return result

    x, bank = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    with pytest.raises(GradSafeError, match="handed a copy"), Checker():
        loss = function(update_the_bank)(x, bank).sum()
        bank.mul_(2)
        loss.backward()


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_updated_weight_that_is_an_attribute_of_a_saved_one_stops_the_run(by_hand, device):
    x = torch.ones(2, device=device, requires_grad=True)
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    weight.scale = torch.nn.Parameter(torch.ones(2, device=device))
    optimizer = torch.optim.SGD([weight, weight.scale], lr=0.5)
    with pytest.raises(GradSafeError, match="through an attribute"), Checker():
        loss = function(lambda grad, x, factor: grad * factor * factor.scale)(x, weight).sum()
        (weight * weight.scale).sum().backward()
        if by_hand:
            torch._foreach_mul_([weight.detach(), weight.scale.detach()], 0.5)
        else:
            optimizer.step()
        torch.autograd.grad(loss, x)


class InOneBuffer(torch.autograd.Function):
    """A reversible block, which overwrites its input and gets it back in backward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x.data.mul_(weight), weight)
        return x.data

    @staticmethod
    def backward(ctx, grad):
        buffer, weight = ctx.saved_tensors
        return grad * weight, grad * buffer.data.div_(weight)


def test_a_function_may_change_a_buffer_that_its_other_calls_saved(device):
    weights = [torch.full((2,), value, device=device, requires_grad=True) for value in (2.0, 4.0, 8.0)]
    with Checker() as checker:
        x = torch.ones(2, device=device)
        for weight in weights:
            x = InOneBuffer.apply(x, weight)
        x.sum().backward()
    assert [weight.grad.tolist() for weight in weights] == [[32, 32], [16, 16], [8, 8]]
    assert not checker.report.findings


@pytest.mark.parametrize("check_iters", [1, "all"])
def test_a_function_sees_an_attribute_that_its_input_got_later(check_iters):
    x, apply = torch.ones(2, requires_grad=True), function(lambda grad, saved, factor: grad * saved.gain)

    def forward():
        hidden = x + 1
        result = apply(hidden, x.detach())
        hidden.gain = 0.5
        return result

    with Checker(check_iters=check_iters):
        for _ in range(6):
            forward().sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_backward_that_reuses_its_saved_tensor_is_copied_only_if_it_may_run_again(retain_graph, monkeypatch, capsys):
    monkeypatch.setenv("GRADSAFE_DEBUG", "1")
    x = torch.ones(2, requires_grad=True)
    with Checker():
        y = function(lambda grad, x, factor: factor.mul_(grad))(x, torch.full((2,), 3.0))
        y.sum().backward(retain_graph=retain_graph)
    assert x.grad.tolist() == [3, 3]
    assert ("debug: copied" in capsys.readouterr().err) == retain_graph


@needs_torch2
@pytest.mark.parametrize("check_iters", [1, "all"])
def test_a_function_gets_the_very_object_that_was_its_input(check_iters):
    x, same = torch.ones(2, requires_grad=True), []
    apply = function(lambda grad, saved, factor: same.append(saved is hidden) or grad)
    with Checker(check_iters=check_iters):
        for _ in range(5):
            hidden = x + 1
            apply(x.exp(), x.detach())
            apply(hidden, x.detach()).sum().backward()
    assert same == [True] * 5


@pytest.mark.parametrize("check_iters", [1, "all"])
def test_an_attribute_of_a_saved_output_does_not_leak_its_graph(check_iters):
    weight, inputs = torch.ones(2, requires_grad=True), []
    with Checker(check_iters=check_iters):
        for _ in range(5):
            weight.exp().sum().backward()
            x = torch.ones(2)
            inputs.append(weakref.ref(x))
            probabilities = (weight * x).softmax(0)
            probabilities.entropy = (probabilities * 2).sum()
        del x, probabilities
        gc.collect()
        assert [reference() is None for reference in inputs] == [True] * 5


@pytest.mark.skipif(TORCH < (2, 4), reason="needs torch.library.custom_op")
def test_a_stepped_weight_on_the_ctx_of_a_custom_operator_stops_the_run():
    @torch.library.custom_op("gradsafe_tests::scale", mutates_args=())
    def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x * weight

    def keep(ctx, inputs, output):
        ctx.weight = inputs[1]

    scale.register_autograd(lambda ctx, grad: (grad * ctx.weight, None), setup_context=keep)
    x, weight = torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    with pytest.raises(GradSafeError, match="step-before-backward"), Checker():
        loss = scale(x, weight).sum()
        weight.sum().backward()
        optimizer.step()
        torch.autograd.grad(loss, x)


def test_a_pack_hook_that_writes_is_refused_as_in_stock():
    with Checker(), pytest.raises(RuntimeError, match="modifying its input in place"):
        y = torch.ones(2, requires_grad=True).exp()
        y.grad_fn._raw_saved_result.register_hooks(lambda tensor: tensor.add_(1), lambda packed: packed)


@needs_torch2
def test_hooks_cannot_be_disabled_under_the_programs_own_and_work_again_afterwards():
    graph, x = torch.autograd.graph, torch.zeros(2, requires_grad=True)
    with Checker():
        with graph.saved_tensors_hooks(lambda tensor: tensor, lambda packed: packed):  # noqa: SIM117
            with pytest.raises(RuntimeError, match="no hooks"), graph.disable_saved_tensors_hooks("no hooks"):
                pass
        x.exp().add_(1).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_a_function_that_overwrites_what_its_earlier_call_saved_forbids_a_repair(device):
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, membrane):
            membrane.data.add_(x)
            ctx.save_for_backward(membrane)
            return (membrane > 0).float()

        @staticmethod
        def backward(ctx, grad):
            return grad / (1 + ctx.saved_tensors[0].abs()), None

    def body(net, h):
        membrane = torch.zeros_like(h)
        return (Spike.apply(h, membrane) + Spike.apply(h, membrane)).tanh().mul_(2)

    stop_of(body, device, reason="overwritten a tensor that it had saved")
