"""Compiled regions after the window, and what must not change the graphs that Dynamo cuts."""

import functools

import pytest
import torch
from late_loops import START, run
from loops import KeepsOnCtx, checked, close, identical, outcomes, train
from torch import relu_
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from gradsafe_plugins import Checker, GradSafeError

REPAIRED = [("saved-tensor-mutated", "repaired")]
compiled = functools.partial(torch.compile, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()
    counters.clear()


def scale_in_place(scale):
    scale.mul_(1.5)


def scale_through_data(scale):
    scale.data.mul_(1.5)


def assign_data(scale):
    scale.data = scale.data * 1.5


@pytest.mark.parametrize("write", [scale_in_place, scale_through_data, assign_data])
@pytest.mark.parametrize("late", [range(99), [START]], ids=["always", "once"])
def test_a_region_that_overwrites_an_eager_save_is_repaired(write, late):
    def body(protect, write, net, h, late):
        y = h * protect(net.scale)
        if late:
            write(net.scale)
        return y.tanh()

    got, report = checked(run, functools.partial(body, lambda x: x, compiled(write)), "cpu", late, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone, write), "cpu", late))
    assert outcomes(report) == REPAIRED
    assert report.findings[0].culprit.line == write.__code__.co_firstlineno + 1


@pytest.mark.parametrize("write", [scale_in_place, scale_through_data])
def test_a_late_eager_write_to_what_a_region_saved_is_repaired(write):
    def body(multiply, net, h, late):
        y = multiply(h, net.scale)
        if late:
            write(net.scale)
        return y

    got, report = checked(run, functools.partial(body, compiled(torch.mul)), "cpu", [START], check_iters=2)
    assert close(got, run(functools.partial(body, lambda h, scale: h * scale.clone()), "cpu", [START]))
    assert outcomes(report) == REPAIRED


def test_a_compiled_norm_that_overwrites_statistics_late_is_repaired():
    def body(protect, compile, net, h, late):
        statistics = net.norm.running_mean, net.norm.running_var
        y = torch.nn.functional.batch_norm(h, *map(protect, statistics)) if late else h
        return y + compile(net.norm)(h)

    got, report = checked(run, functools.partial(body, lambda x: x, compiled), "cpu", [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone, lambda norm: norm), "cpu", [START]))
    assert outcomes(report) == REPAIRED


def test_an_ignored_fault_inside_a_region_gets_stock_behaviour():
    def body(net, h):
        return h.tanh().mul_(2)

    with pytest.raises(Exception, match="modified by an inplace operation"), Checker(ignore=["saved-tensor-mutated"]):
        train(compiled(body))


def test_a_repair_inside_a_region_needs_no_patch():
    with Checker(check_iters=2) as checker:
        train(compiled(lambda net, h: h.tanh().mul_(2)))
        assert checker.phase == "idle"
    assert checker.report.findings[0].count == 6


def hooked(h, scale):
    h.register_hook(lambda grad: grad * scale)
    return h


def branching(h, scale):
    def branch(x):
        y = x.sigmoid()
        y.data.mul_(2)
        return y * 1

    return torch.cond(scale.sum() > 0, branch, lambda x: x * 1, (h,))


@pytest.mark.parametrize("use", [KeepsOnCtx.apply, hooked, branching], ids=["ctx", "hook", "cond"])
def test_no_repair_is_made_in_a_region_that_has_another_way_to_an_overwritten_tensor(use):
    def body(net, h):
        y = use(h + 1, net.scale) * net.scale
        net.scale.mul_(1.2)
        return y

    with pytest.raises(GradSafeError, match="the compiled code also"):
        checked(train, compiled(body, fullgraph=True))


def with_a_bound_method_across_a_break(net, h):
    net.scale.data.mul_(h.mean().abs().item())
    return h * net.scale


def with_an_imported_name(net, h):
    return relu_(h + 1)


def with_a_closure_across_a_break(net, h):
    def shift(x):
        return x + h

    torch._dynamo.graph_break()
    return shift(h.sin())


@pytest.mark.parametrize(
    "body", [with_a_bound_method_across_a_break, with_an_imported_name, with_a_closure_across_a_break]
)
def test_a_correct_program_is_cut_into_the_same_graphs(body):
    def program():
        torch._dynamo.reset()
        backend = CompileCounterWithBackend("aot_eager")
        region = torch.compile(body, backend=backend)
        if body is with_an_imported_name:
            region(None, torch.ones(4, 4, requires_grad=True) + 1)  # before any save has had the names wrapped
        return train(region, iterations=8), backend.frame_count

    (got, graphs), report = checked(program, check_iters=2)
    expected, expected_graphs = program()
    assert identical(got, expected) and graphs == expected_graphs and report.findings == []


def test_a_checkpoint_that_is_compiled_after_the_window_is_left_alone():
    def body(block, net, h, late):
        return block(net, h) if late else h

    def block(net, h):
        return torch.utils.checkpoint.checkpoint(net.inner, h, use_reentrant=False)

    got, report = checked(run, functools.partial(body, compiled(block)), "cpu", check_iters=2)
    torch._dynamo.reset()
    assert identical(got, run(functools.partial(body, compiled(block)), "cpu")) and report.findings == []
