"""NumPy writes to a tensor's memory past every wrapper, at any time."""

import numpy as np
import pytest
import torch
from loops import checked, identical, non_reentrant, outcomes, reentrant, rules, stop_of, train
from support import line_of, needs_torch2

from gradsafe_plugins.saved import tracker

CHECKPOINTS = pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])


@pytest.mark.parametrize("start", [0, 4])
def test_a_view_of_a_refilled_array_is_repaired_whenever_it_first_appears(start):
    def body_with(is_shared):
        points, calls = np.ones((4, 5), "f"), []

        def body(net, h):
            calls.append(None)
            if len(calls) > start:
                h = h * torch.from_numpy(points if is_shared else points.copy()).requires_grad_()[:, 1:]
                points[:] = len(calls)
            return h

        return body

    got, report = checked(train, body_with(True), check_iters=2)
    assert identical(got, train(body_with(False)))
    assert set(outcomes(report)) == {("saved-tensor-mutated", "repaired")}


class MemoryBank(torch.autograd.Function):
    """Its backward updates the bank, as in instance discrimination."""

    @staticmethod
    def forward(ctx, x, bank):
        ctx.save_for_backward(x, bank)
        return x @ bank

    @staticmethod
    def backward(ctx, grad):
        x, bank = ctx.saved_tensors
        result = grad @ bank.t()
        bank.lerp_(x, 0.5)
        return result, None


@pytest.mark.parametrize("check_iters", [2, "all"])
def test_a_function_may_update_a_saved_buffer_that_numpy_has_looked_at(check_iters):
    def body(net, h):
        net.scale.numpy().copy()
        return MemoryBank.apply(h, net.scale)

    got, report = checked(train, body, check_iters=check_iters)
    assert identical(got, train(body))
    assert rules(report) == []


@CHECKPOINTS
def test_a_write_to_an_array_that_a_checkpoint_closes_over_is_seen(call):
    def body(net, h):
        mask = np.ones((4, 4), "f")
        y = call(lambda x: x * torch.from_numpy(mask), h)
        mask[0] = 0
        return y.tanh()

    assert stop_of(body, "cpu", reason="other values").rule == "recomputation-differs"


@needs_torch2
def test_an_array_that_is_a_checkpoints_input_allows_a_repair():
    def body_with(double):
        def body(net, h):
            return double((non_reentrant(net.inner, torch.from_numpy(np.ones((4, 4), "f"))) + h).tanh(), 2)

        return body

    got, report = checked(train, body_with(lambda y, factor: y.mul_(factor)))
    assert identical(got, train(body_with(torch.mul)))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_a_write_by_one_of_numpys_functions_is_blamed_on_its_caller():
    def body(net, h):
        y = h.tanh()
        action = y.detach().numpy()
        np.clip(action, -0.1, 0.1, out=action)  # the writer
        return y

    (finding,) = checked(train, body)[1].findings
    assert finding.culprit.line == line_of(body, "# the writer")


@pytest.mark.parametrize("start", [0, 4])
def test_a_sparse_tensor_over_a_refilled_array_is_repaired(start):
    def body_with(is_shared):
        edges, calls = np.ones(3, "f"), []

        def body(net, h):
            calls.append(None)
            values = torch.from_numpy(edges if is_shared and len(calls) > start else edges.copy())
            adjacency = torch.sparse_coo_tensor(torch.tensor([[0, 1, 2], [1, 2, 0]]), values, (len(h), len(h)))
            h = torch.sparse.mm(adjacency, h)
            edges[:] = len(calls) / 4
            return h

        return body

    got, report = checked(train, body_with(True), check_iters=2)
    assert identical(got, train(body_with(False)))
    assert set(outcomes(report)) == {("saved-tensor-mutated", "repaired")}


@pytest.mark.parametrize("check_iters", [1, "all"])
def test_a_shared_array_is_found_where_the_layout_of_a_storage_is_unknown(check_iters, monkeypatch):
    monkeypatch.setattr(tracker, "resizable_flags", lambda: None)

    def body(net, h):
        factor = np.ones(4, "f")
        h = h * torch.from_numpy(factor)
        factor[:] = 3
        return h

    got, report = checked(train, body, check_iters=check_iters)
    assert identical(got, train(lambda net, h: h))
    assert set(outcomes(report)) == {("saved-tensor-mutated", "repaired")}
