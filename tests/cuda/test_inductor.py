"""A model compiled to Triton kernels."""

import pytest
import torch
from loops import checked, close, rules, train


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
