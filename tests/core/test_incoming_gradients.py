"""A Function or a hook that overwrites the gradient that it receives is at fault only if another node has it too."""

import pytest
import torch
from loops import checked, close, direct, identical, non_reentrant, reentrant, rules, stop_of, train
from raw_writes import hidden_write, kernel
from support import line_of, needs_torch2

from gradsafe_plugins import GradSafeError

RULE, WAITING = "incoming-gradient-mutated", "another branch"


def in_place(grad):
    grad.mul_(2)  # wrapped


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, write):
        ctx.write = write
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.write(grad)
        return grad, None


def doubles(x):
    return Doubles.apply(x, in_place)


@pytest.mark.parametrize("call", [direct, reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_a_write_to_what_the_skip_path_waits_for_is_named(call, device):
    finding = stop_of(lambda net, h: call(lambda x: x + doubles(net.inner(x)), h), device, WAITING)
    assert (finding.rule, finding.culprit.line) == (RULE, line_of(in_place, "# wrapped"))
    assert finding.victims[0].function == "doubles"


def test_a_kernels_write_is_named():
    finding = stop_of(
        lambda net, h: h + Doubles.apply(net.inner(h), lambda grad: kernel(grad, grad * 2)), "cpu", WAITING
    )
    assert finding.culprit.line == line_of(kernel, "# launched")


def test_a_write_from_cpp_is_blamed_on_the_backward():
    def body(net, h):
        return h + Doubles.apply(net.inner(h), lambda grad: hidden_write(grad, grad * 2))

    assert stop_of(body, "cpu", WAITING).culprit.operation == "Doubles.backward"


def hooked(x):
    x.register_hook(in_place)
    return x


FAULTY = {
    "a hook": lambda net, h: h + hooked(net.inner(h)),
    "through views": lambda net, h: h + doubles(net.inner(h).view(2, 8)).view(4, 4),
    "through another sum": lambda net, h: h.sin() + (doubles(net.inner(h)) + 1),
    "at the end of a checkpoint": lambda net, h: h + reentrant(lambda x: doubles(net.inner(x)), h),
}


@pytest.mark.parametrize("name", FAULTY)
def test_other_ways_to_share_a_gradient(name, device):
    assert stop_of(FAULTY[name], device, WAITING).rule == RULE


def test_a_residual_that_is_added_later_in_the_window_is_seen(device):
    calls = []

    def body(net, h):
        calls.append(None)
        return doubles(net.inner(h)) if len(calls) < 5 else (h + doubles(net.inner(h))).tanh()

    with pytest.raises(GradSafeError, match=WAITING):
        checked(train, body, device)


def other_branch_has_run(double, net, h):
    return double(h) + h.sin()


def other_branch_has_added(double, net, h):
    y, side = double(net.inner(h)), h.sin()
    return (h + y).cos() * side


CORRECT = {
    "no other branch": lambda double, net, h: net.inner(double(h)),
    "a layer comes between": lambda double, net, h: h + net.inner(double(h)),
    "the other branch has run": other_branch_has_run,
    "the other branch has added its share": other_branch_has_added,
    "two halves of one tensor": lambda double, net, h: torch.cat([h.sin()[:, :2], double(h[:, 2:])], 1),
    "the sum broadcasts": lambda double, net, h: h + double(net.inner(h)[:1]),
    "a leaf takes its share at once": lambda double, net, h: net.table + double(h),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_gradient_that_nothing_else_waits_for_may_be_overwritten(name, device):
    def body_with(double):
        return lambda net, h: CORRECT[name](double, net, h)

    got, report = checked(train, body_with(doubles), device)
    assert rules(report) == [] and identical(got, train(body_with(doubles), device))
    assert close(got, train(body_with(lambda x: x * 2), device))  # so it really is correct


def test_a_branch_that_the_backward_leaves_out_does_not_count():
    def run():
        a, b = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
        return torch.autograd.grad((a.sin() + doubles(b)).exp().sum(), b)

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_hook_on_a_leaf_is_checked_too(is_shared, device):
    def body(net, h):
        if net.table.grad is None and not vars(net).setdefault("is_hooked", False):
            net.is_hooked = net.table.register_hook(in_place)
        return (h + (net.table if is_shared else net.table * 1)).tanh()

    if is_shared:
        assert stop_of(body, device, WAITING).culprit.line == line_of(in_place, "# wrapped")
    else:
        assert rules(checked(train, body, device)[1]) == []


def test_it_is_checked_beside_a_repair_after_the_window(device):
    calls = []

    def body(net, h):
        calls.append(None)
        return (h + doubles(net.inner(h))).tanh().mul_(2) if len(calls) > 4 else h

    with pytest.raises(GradSafeError, match=WAITING):
        checked(train, body, device, check_iters=2)
    assert len(calls) == 5


def test_batched_gradients_pass():
    def run():
        return [torch.autograd.functional.jacobian(lambda h: h + Doubles.apply(h, id), torch.ones(3), vectorize=True)]

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []
