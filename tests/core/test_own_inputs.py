"""A reentrant checkpoint that overwrites its own input recomputes from the wrong values, and PyTorch says nothing."""

import pytest
import torch
from fuzz.parts import Recompute
from loops import checked, identical, reentrant, rules, train
from support import TORCH
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import GradSafeError

REENTRANT = {"use_reentrant": True} if TORCH >= (1, 11) else {}


def through_data(x):
    x.data.mul_(0.5)


def through_a_view(x):
    x.detach()[0].add_(1)


def by_assignment(x):
    x.data = x.data * 0.5


def before_use(write):
    def block(x):
        write(x)
        return x.sin()

    return block


def after_use(write):
    def block(x):
        y = (x + 1).sin()
        write(x)
        return y

    return block


def nested(block, h):
    return reentrant(lambda x: reentrant(block, x + 0), h)


@pytest.mark.parametrize("call", [reentrant, nested])
@pytest.mark.parametrize("order", [before_use, after_use])
@pytest.mark.parametrize("write", [through_data, through_a_view, by_assignment])
def test_a_write_that_changes_the_input_again_is_named_and_stopped(write, order, call, device):
    with pytest.raises(GradSafeError, match="writes to it again") as stop:
        checked(train, lambda net, h: call(order(write), h), device)
    assert f"test_own_inputs.py:{write.__code__.co_firstlineno + 1}" in str(stop.value)


def test_an_input_that_a_hand_written_checkpoint_keeps_on_ctx_counts_too(device):
    def block(x, kept):
        through_data(kept)
        return x * kept.sin()

    with pytest.raises(GradSafeError, match="writes to it again") as stop:
        checked(train, lambda net, h: Recompute.apply(block, h, h + 1), device)
    assert f"test_own_inputs.py:{through_data.__code__.co_firstlineno + 1}" in str(stop.value)


def test_a_write_to_another_tensor_does_not_hide_it(device):
    def body(net, h):
        def block(x):
            y = (x + net.scale).sin()
            through_data(x)
            return y

        y = reentrant(block, h)
        net.scale.add_(0.5)
        return y

    with pytest.raises(GradSafeError, match="writes to it again"):
        checked(train, body, device)


def test_hooks_that_offload_the_input_do_not_hide_it(device):
    def body(net, h):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            return reentrant(before_use(through_data), h)

    with pytest.raises(GradSafeError, match="writes to it again"):
        checked(train, body, device)


def test_a_hook_that_holds_what_was_made_from_the_input_counts_as_a_use(device):
    def block(x):
        through_data(x)
        y, factor = x + 0, x.detach() + 1
        if y.requires_grad:
            y.register_hook(lambda grad: grad * factor)
        return y

    with pytest.raises(GradSafeError, match="writes to it again"):
        checked(train, lambda net, h: reentrant(block, h), device)


def test_a_block_whose_gradient_does_not_depend_on_its_input_is_left_alone(device):
    def body(net, h):
        def block(x):
            through_data(x)
            return x @ net.scale

        return reentrant(block, h)

    got, report = checked(train, body, device)
    assert identical(got, train(body, device))
    assert not rules(report)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "bfloat16", "float64", "complex64"])
def test_normalizing_is_left_alone_in_any_type(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")

    def block(x):
        values = x.data.to(torch.complex64 if x.is_complex() else torch.float32)
        x.data.copy_(values / values.norm())
        return x.abs().sin() if x.is_complex() else x.float().sin()

    def body(net, h):
        return reentrant(block, h.to(getattr(torch, name)))

    got, report = checked(train, body)
    assert identical(got, train(body))
    assert not rules(report)


def clamp(x):
    x.data.clamp_(-0.1, 0.1)


def binarize(x):
    x.data = x.data.sign()


def normalize(x):
    x.data.div_(x.data.norm(dim=-1, keepdim=True))


def there_and_back(x):
    x.data.add_(0.3)
    x.data.sub_(0.3)


@pytest.mark.parametrize("write", [clamp, binarize, normalize, there_and_back])
def test_a_write_whose_repeat_changes_no_more_than_rounding_is_left_alone(write, device):
    def body(net, h):
        return reentrant(before_use(write), h)

    got, report = checked(train, body, device)
    assert identical(got, train(body, device))
    assert not rules(report)


def test_a_counter_that_is_passed_as_an_argument_is_left_alone(device):
    def block(x, calls):
        calls.add_(1)
        return x.sin()

    def body(net, h):
        return checkpoint(block, h, torch.zeros((), device=device), **REENTRANT)

    got, report = checked(train, body, device)
    assert identical(got, train(body, device))
    assert not rules(report)


def test_an_input_that_only_the_recomputation_refills_is_left_alone(device):
    def body(net, h):
        kept = h.detach().clone()

        def block(x):
            if torch.is_grad_enabled():
                x.data.copy_(kept)
            y = x.sin()
            if not torch.is_grad_enabled():
                x.data.zero_()
            return y

        return reentrant(block, h)

    got, report = checked(train, body, device)
    assert identical(got, train(lambda net, h: h.sin(), device))
    assert not rules(report)


def test_an_ignored_line_is_left_to_pytorch(device):
    def body(net, h):
        return reentrant(before_use(through_data), h)

    got, report = checked(train, body, device, ignore=["saved-tensor-mutated"])
    assert identical(got, train(body, device))
    assert not rules(report)
