"""Writes that pass no wrapper and move no version. A checksum sees them, and the run stops."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import checked, identical, non_reentrant, outcomes, reentrant, rules, stop_of, train
from raw_writes import hidden_write, kernel
from support import TORCH, line_of, needs_script, needs_torch2
from torch import nn

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins._torch.tensors import storage_of
from gradsafe_plugins.session.window import SAMPLE_EVERY

GONE = "cannot intercept"


def test_a_write_by_nobody_known_names_the_save():
    def body(net, h):
        y = h.tanh()  # saved
        hidden_write(y, y * 2)
        return y

    finding = stop_of(body, "cpu", GONE)
    assert (finding.rule, finding.culprit, finding.stock_pytorch) == ("saved-tensor-mutated", None, "silent")
    assert [(site.line, site.operation) for site in finding.victims] == [(line_of(body, "# saved"), "TanhBackward0")]


def test_of_several_who_took_the_pointer_the_writer_is_named():
    def body(net, h):
        y = h.tanh()
        y.data_ptr()
        kernel(y, y * 2)
        y.data_ptr()
        return y

    assert stop_of(body, "cpu", GONE).culprit.line == line_of(kernel, "# launched")


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, writes):
        if writes:
            hidden_write(x, x * 2)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


overwriting = Overwriting.apply  # kept in a variable before any checker, as libraries do


def test_a_functions_forward_is_named_at_its_call():
    def body(net, h):
        y = h.tanh()
        return overwriting(y, False) + overwriting(y, False) * (
            overwriting(y, True)  # the writer
        )

    culprit = stop_of(body, "cpu", GONE).culprit
    assert (culprit.line, culprit.operation) == (line_of(body, "# the writer"), "Overwriting.forward")
    assert isinstance(vars(Overwriting)["forward"], staticmethod)


def test_a_function_that_left_its_input_alone_is_not_blamed():
    def body(net, h):
        y = h.tanh()
        z = overwriting(y, False)
        hidden_write(y, y * 2)
        return z

    assert stop_of(body, "cpu", GONE).culprit is None


class ReusesItsInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        hidden_write(x, 2 * x * grad)
        return ctx.saved_tensors[0].clone()


def test_a_functions_backward_is_named_if_another_node_saved_the_same_tensor():
    culprit = stop_of(lambda net, h: ReusesItsInput.apply(h.tanh()), "cpu", GONE).culprit
    assert (culprit.function, culprit.operation) == ("backward", "ReusesItsInput.backward")


def test_a_function_may_reuse_what_only_it_has_saved():
    got, report = checked(train, lambda net, h: ReusesItsInput.apply(h))
    assert identical(got, train(lambda net, h: ReusesItsInput.apply(h))) and rules(report) == []


@pytest.mark.parametrize("start, check_iters", [(0, 20), (4, 2)])
def test_a_copy_that_was_taken_too_late_is_not_used(start, check_iters):
    calls = []

    def body(net, h):
        calls.append(None)
        y = h.tanh()
        if len(calls) > start:
            kernel(y, y + 1)
            y.div_(2)
        return y

    with pytest.raises(GradSafeError, match=GONE) as raised:
        checked(train, body, check_iters=check_iters)
    assert len(calls) == start + 1
    assert {finding.outcome for finding in raised.value.report.findings} == {"stopped"}


@pytest.mark.parametrize("start", [0, 4])
def test_a_tensor_that_a_kernel_only_read_is_still_repaired(start):
    def body_with(double):
        calls = []

        def body(net, h):
            calls.append(None)
            y = h.tanh()
            y.data_ptr()
            return double(y, 2) if len(calls) > start else y

        return body

    got, report = checked(train, body_with(lambda y, factor: y.mul_(factor)), check_iters=2)
    assert identical(got, train(body_with(torch.mul)))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def undone(net, h):
    y = h.tanh()
    old = y.detach().clone()
    kernel(y, y * 2)
    kernel(y, old)
    return y


def rounded(write):
    def body(net, h):
        y = h.tanh()
        write(y, y * 3 / 3 * (1 + 2**-23))
        return y

    return body


@pytest.mark.parametrize("body", [undone, rounded(kernel), rounded(lambda y, values: y.data.copy_(values))])
def test_a_change_that_is_undone_or_only_rounds_is_no_fault(body):
    got, report = checked(train, body)
    assert identical(got, train(body)) and rules(report) == []


@pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_a_write_inside_a_checkpoint_is_seen(call):
    def block(x):
        y = x.tanh()
        kernel(y, y * 2)
        return y.sin()

    assert stop_of(lambda net, h: call(block, h), "cpu", GONE).culprit.line == line_of(kernel, "# launched")


def test_a_write_under_someone_elses_hooks_is_seen():
    def body(net, h):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            y = h.tanh()
        kernel(y, y * 2)
        return y

    stop_of(body, "cpu", GONE)


def test_weights_that_numpy_clips_are_seen():
    def body(net, h):
        view = net.table.detach().numpy()
        y = h @ net.table
        np.clip(view, -0.1, 0.1, out=view)
        return y

    stop_of(body, "cpu", GONE)


def test_weights_in_shared_memory_are_left_to_the_other_processes():
    def body(net, h):
        y = h @ net.table.share_memory_()
        hidden_write(net.table, net.table * 0.9)
        return y

    got, report = checked(train, body)
    assert identical(got, train(body)) and rules(report) == []
    assert "other processes" in report.blind_spots[0]


def test_an_ignored_writer_is_left_to_pytorch():
    def body(net, h):
        y = h.tanh()
        kernel(y, y * 2)
        return y

    got, report = checked(train, body, ignore=[f"saved-tensor-mutated:raw_writes.py:{line_of(kernel, '# launched')}"])
    assert identical(got, train(body)) and rules(report) == [] and report.blind_spots


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.jit.script(nn.BatchNorm1d(4)), marks=needs_script),
        lambda: nn.BatchNorm1d(4),
        lambda: nn.RReLU(),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()),
    ],
    ids=["scripted norm", "norm", "rrelu", "instance norm"],
)
def test_an_operation_may_fill_what_it_has_just_saved(make):
    def run():
        layer = make()
        return train(lambda net, h: layer(h) + layer(h * 2))

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


@needs_script
def test_a_scripted_norm_that_updates_what_an_eval_forward_saved_is_seen():
    scripted = torch.jit.script(nn.BatchNorm1d(4))

    def body(net, h):
        frozen = F.batch_norm(h, scripted.running_mean, scripted.running_var)
        return frozen + scripted(h * 5)

    stop_of(body, "cpu", GONE)


def test_a_retained_recurrent_graph_gives_no_finding():
    def run():
        torch.manual_seed(0)
        lstm = nn.LSTM(4, 8, 2)
        loss = lstm(torch.randn(5, 3, 4))[0].square().sum()
        return [
            grad for _ in range(2) for grad in torch.autograd.grad(loss, list(lstm.parameters()), retain_graph=True)
        ]

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


def test_a_write_that_begins_after_the_window_is_found_by_the_next_sample():
    calls = []

    def body(net, h):
        calls.append(None)
        y = h.tanh()  # saved
        if len(calls) > 10:
            hidden_write(y, y / 2)
        return y

    with pytest.raises(GradSafeError, match=GONE) as raised:
        checked(functools.partial(train, iterations=2 * SAMPLE_EVERY), body, check_iters=2)
    assert SAMPLE_EVERY <= len(calls) <= SAMPLE_EVERY + 3
    assert raised.value.report.findings[0].victims[0].line == line_of(body, "# saved")


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize("always_on, expected", [(True, 2), (False, 0)])
def test_after_the_window_single_iterations_are_summed(always_on, expected, is_marked, monkeypatch):
    from gradsafe_plugins.saved import checksums

    layer, summed, sums_of = nn.Linear(2, 2), set(), checksums.sums_of
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with Checker(check_iters=2, always_on=always_on) as checker:
        for iteration in range(2 * SAMPLE_EVERY + 10):
            monkeypatch.setattr(checksums, "sums_of", lambda x, at=iteration: summed.add(at) or sums_of(x))
            if is_marked:
                checker.mark_iteration()
            optimizer.zero_grad()
            layer(torch.ones(2)).tanh().sum().backward()
            optimizer.step()
    assert len(summed - {0, 1}) == expected


@pytest.mark.skipif(TORCH < (2, 4), reason="needs torch.library.custom_op")
def test_a_custom_operator_whose_schema_hides_its_write_is_named():
    @torch.library.custom_op("unseen_writes::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        hidden_write(x, x * 2)
        return x.clone()

    def body(net, h):
        y = h.tanh()
        return y + double(y.detach())  # the writer

    culprit = stop_of(body, "cpu", GONE).culprit
    assert culprit.line == line_of(body, "# the writer")
    # Torch 2.4 calls the operator through a Function that it generates, even where no input needs a gradient.
    generated = "GeneratedBackwardFor_unseen_writes_double_default.forward"
    assert culprit.operation == (generated if TORCH == (2, 4) else "unseen_writes.double.default")


def test_a_small_change_in_half_precision_is_not_clean_and_allows_no_repair():
    def body_with(finish):
        def body(net, h):
            y = h.repeat(4096, 1).bfloat16().sigmoid()
            hidden_write(y[:1], y[:1] * 0)
            return finish(y[:4].float().tanh())

        return body

    _, report = checked(train, body_with(torch.clone))
    assert rules(report) == [] and "perhaps only by rounding" in report.blind_spots[0]
    stop_of(body_with(lambda y: y.mul_(2)), "cpu", "perhaps only by rounding")


def test_the_first_late_repair_has_the_next_iteration_checked():
    calls = []

    def body(net, h):
        calls.append(None)
        y = h.tanh()
        if len(calls) > 4:
            hidden_write(y, y / 2)
            y.mul_(2)
        return y

    with pytest.raises(GradSafeError, match=f"{GONE}|C.. extension"):
        checked(functools.partial(train, iterations=12), body, check_iters=2)
    assert len(calls) <= 6


def through_dlpack(y):
    torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(y.detach())).mul_(0.5)


def through_its_storage(y):
    storage_of(y).fill_(0)


@pytest.mark.parametrize("write", [through_dlpack, through_its_storage])
def test_a_late_write_past_the_wrappers_spoils_no_repair(write):
    calls = []

    def body(net, h):
        calls.append(None)
        y = h.tanh()
        if len(calls) > 4:
            write(y)
            y.mul_(2)
        return y

    with pytest.raises(GradSafeError, match=GONE):
        checked(train, body, check_iters=2)
    assert len(calls) == 5


def halve_through_numpy_and_add(halves_from, adds_from):
    """The alias is older than every save."""
    torch.manual_seed(0)
    weight, x = nn.Parameter(torch.randn(4)), torch.randn(4)
    alias, optimizer = weight.detach().numpy(), torch.optim.SGD([weight], 0.1)
    for iteration in range(8):
        optimizer.zero_grad()
        loss = (weight * weight * x).sum()
        if iteration >= halves_from:
            alias *= 0.5
        if iteration >= adds_from:
            with torch.no_grad():
                weight.add_(1)
        loss.backward()
        optimizer.step()
    return weight.detach()


def test_a_late_write_through_an_old_numpy_alias_of_a_weight_spoils_no_repair():
    with pytest.raises(GradSafeError, match="NumPy or another process may have written"), Checker(check_iters=2):
        halve_through_numpy_and_add(5, 5)


def test_a_weight_with_a_numpy_alias_is_repaired_after_the_window_once_its_line_was_verified():
    with Checker(check_iters=2):
        repaired = halve_through_numpy_and_add(8, 0)
    torch.manual_seed(0)
    weight, x = torch.randn(4), torch.randn(4)
    for _ in range(8):
        weight = weight + 1 - 0.1 * 2 * weight * x
    assert torch.allclose(repaired, weight)


def test_the_sign_of_a_conjugate_is_summed_alike_in_and_outside_a_graph():
    def run():
        z = torch.tensor([1 + 2j, 3 - 1j], requires_grad=True)
        return torch.autograd.grad(z.conj().imag.sin().sum() + z.conj().exp().real.sum(), z, create_graph=True)

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []
