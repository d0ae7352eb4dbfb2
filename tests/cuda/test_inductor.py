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
    assert any("torch.compile" in spot for spot in report.blind_spots)
