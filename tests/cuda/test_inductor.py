"""A model compiled to Triton kernels."""

import contextlib

import pytest
import torch
from loops import checked, close, mlp, rules, train

from gradsafe_plugins import Checker


@pytest.mark.own_process  # so that the checker starts before anything was compiled
def test_a_correct_compiled_model_is_untouched(device):
    @torch.compile(fullgraph=True)
    def body(net, h):
        out = net.inner(h)
        out += h
        return out.relu_()

    got, report = checked(train, body, device, check_iters=3)
    torch.compiler.reset()
    assert close(got, train(body, device)) and rules(report) == []


@pytest.mark.own_process
def test_overwrites_inside_a_region_are_repaired(device):
    @torch.compile(fullgraph=True)
    def body(net, h):
        out = (h @ net.scale.clone()).tanh()
        out += h
        net.scale.mul_(0.5)
        return out

    def right(net, h):
        out = (h @ net.scale).tanh() + h
        net.scale = net.scale * 0.5
        return out

    got, report = checked(train, body, device, check_iters=3)
    assert all(torch.allclose(a, b, 1e-4, 1e-5) for a, b in zip(got, train(right, device)))
    assert "__iadd__" in [finding.culprit.operation for finding in report.findings]


@pytest.mark.own_process
@pytest.mark.parametrize("is_recorded_first", [False, True])
def test_cuda_graphs_of_reduce_overhead_are_untouched(is_recorded_first, device):
    """A replay raises if an input outlives the point at which it died during the recording."""

    def run(under):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = mlp(4, 32, 32, 1).to(device)
        fast, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.SGD(model.parameters(), lr=0.1)

        def iterations(count):
            for _ in range(count):
                optimizer.zero_grad()
                fast(torch.randn(8, 4, device=device)).pow(2).mean().backward()
                optimizer.step()

        iterations(4 if is_recorded_first else 0)
        with under:
            iterations(8)
        return [weight.detach().clone() for weight in model.parameters()]

    checker = Checker(check_iters=4)
    assert close(run(checker), run(contextlib.nullcontext())) and rules(checker.report) == []
