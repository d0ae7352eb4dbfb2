"""Correct programs whose operators are carried out in Python, below autograd."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from late_loops import START, run
from loops import checked, close, identical, outcomes
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

each_phase = pytest.mark.parametrize("check_iters", [2, "all"], ids=["after the window", "watching"])
ACTIVATIONS = {
    "relu_": torch.relu_,
    "exp_ on a view": lambda h: h[:].exp_(),
    "rrelu, which fills what it has saved": functools.partial(F.rrelu, training=True),
}


def assert_left_alone(body, check_iters):
    got, report = checked(run, body, "cpu", check_iters=check_iters)
    assert identical(got, run(body, "cpu")) and report.findings == []


@each_phase
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_operator_under_a_dispatch_mode_is_no_write_to_its_own_saves(name, check_iters):
    def body(net, h, late):
        with FlopCounterMode(display=False) if late else contextlib.nullcontext():
            return ACTIVATIONS[name](h + 0.1)

    assert_left_alone(body, check_iters)


@each_phase
def test_a_fault_under_a_dispatch_mode_is_repaired(check_iters):
    def body(protect, net, h, late):
        with FlopCounterMode(display=False):
            y = protect(h.tanh())
            return torch.ops.aten.mul_(y, 2) if late else y

    got, report = checked(run, functools.partial(body, lambda x: x), "cpu", check_iters=check_iters)
    assert close(got, run(functools.partial(body, torch.clone), "cpu"))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@each_phase
def test_a_write_to_a_wrapper_reaches_a_part_that_was_saved(check_iters):
    def body(protect, net, h, late):
        pair = TwoTensor(net.scale.clone(), net.scale.clone())
        y = h * protect(pair.a)
        if late:
            pair.mul_(2)
        return y

    got, report = checked(run, functools.partial(body, lambda x: x), "cpu", [START], check_iters=check_iters)
    assert close(got, run(functools.partial(body, torch.clone), "cpu", [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@each_phase
def test_an_activation_in_place_on_a_nested_tensor_is_no_write_to_the_offsets(check_iters):
    def body(net, h, late):
        nested = torch.nested.nested_tensor_from_jagged(h, torch.tensor([0, 1, 4]))
        return net.inner[0](nested).relu_().values()

    assert_left_alone(body, check_iters)


@each_phase
def test_selective_checkpointing_with_an_activation_in_place(check_iters):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def body(net, h, late):
        block = lambda x: net.inner(x).sin().relu_()  # noqa: E731
        return checkpoint(block, h, use_reentrant=False, context_fn=contexts)

    assert_left_alone(body, check_iters)


def test_a_thread_whose_first_write_is_inside_a_kernel():
    @torch.library.custom_op("gradsafe_tests::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        counts[0].add_(1)
        return x.clone()

    counts = torch.zeros(2, 2).unbind()

    def body(net, h, late):
        with ThreadPoolExecutor(1) as pool:
            return h + pool.submit(count, net.scale).result()

    assert_left_alone(body, 2)


@each_phase
def test_a_checkpoint_on_fake_tensors(check_iters):
    def body(net, h, late):
        with FakeTensorMode():
            checkpoint(torch.tanh, torch.ones(2, requires_grad=True), use_reentrant=False)
        return h

    assert_left_alone(body, check_iters)
