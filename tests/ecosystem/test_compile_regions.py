"""Overwrites in and around compiled regions, each against a correct program that runs eagerly."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from loops import Gan, checked, close, identical, outcomes, rules, train
from support import line_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker, GradSafeError

REPAIRED = [("saved-tensor-mutated", "repaired")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()
    counters.clear()


def compiled(body, backend="aot_eager", **options):
    return torch.compile(body, backend=backend, **{"fullgraph": True, **options})


def agree(got, expected):
    """Inductor rounds differently."""
    return len(got) == len(expected) and all(torch.allclose(a, b, 1e-4, 1e-6) for a, b in zip(got, expected))


def residual(net, h):
    out = h.tanh()  # victim
    out += h  # culprit
    return out


def residual_right(net, h):
    return h.tanh() + h


def through_data(net, h):
    out = h.tanh()  # victim
    out.data.mul_(3)  # culprit
    return out


def through_data_right(net, h):
    out = h.tanh()
    return out + 2 * out.detach()


def into_a_view(net, h):
    out = h.sigmoid()  # victim
    out.t()[1:3] = 0  # culprit
    return out


def into_a_view_right(net, h):
    return h.sigmoid() * torch.tensor([1.0, 0, 0, 1])


def by_itself(net, h):
    out = h + 1
    out *= out  # victim, # culprit
    return out


def by_itself_right(net, h):
    return (h + 1) ** 2


def by_flag(net, h):
    out = h.tanh()  # victim
    return F.leaky_relu(out, 0.1, True)  # culprit


def by_flag_right(net, h):
    return F.leaky_relu(h.tanh(), 0.1)


def a_buffer(net, h):
    out = h @ net.scale  # victim
    net.scale.lerp_(h.detach(), 0.3)  # culprit
    return out


def a_buffer_right(net, h):
    out = h @ net.scale
    net.scale = net.scale.lerp(h.detach(), 0.3)
    return out


def a_weight(net, h):
    out = h @ net.table  # victim
    net.table.data.mul_(0.5)  # culprit
    return out


def a_weight_right(net, h):
    out = h @ net.table.clone()
    net.table.data.mul_(0.5)
    return out


def statistics(net, h):
    mean, variance = net.norm.running_mean, net.norm.running_var
    out = F.batch_norm(h, mean, variance)  # victim
    return out + F.batch_norm(h, mean, variance, training=True, momentum=0.5)  # culprit


def statistics_right(net, h):
    mean, variance = net.norm.running_mean, net.norm.running_var
    return F.batch_norm(h, mean.clone(), variance.clone()) + F.batch_norm(h, mean, variance, None, None, True, 0.5)


def in_checkpoint(net, h):
    def block(h):
        out = net.inner(h).tanh()  # victim
        out += h  # culprit
        return out

    return checkpoint(block, h, use_reentrant=False)


def in_checkpoint_right(net, h):
    return net.inner(h).tanh() + h


def after_checkpoint(net, h):
    out = checkpoint(lambda h: (h @ net.scale).sin(), h, use_reentrant=False)  # victim
    net.scale.mul_(0.9)  # culprit
    return out


def after_checkpoint_right(net, h):
    out = (h @ net.scale).sin()
    net.scale = net.scale * 0.9
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def after_function(net, h):
    x = h + 1
    out = Square.apply(x)  # victim
    x *= 3  # culprit
    return (out + x) / 8


def after_function_right(net, h):
    return ((h + 1) ** 2 + 3 * (h + 1)) / 8


def cloned_queue(net, h):
    out = h @ net.scale.clone().detach()  # victim
    net.scale[:2] = h[:2].detach()  # culprit
    return out


def cloned_queue_right(net, h):
    out = h @ net.scale
    net.scale = torch.cat([h[:2].detach(), net.scale[2:]])
    return out


def derived(net, h):
    out = h * (net.scale * 2)  # victim
    net.scale.mul_(0.5)  # culprit
    return out


def derived_right(net, h):
    out = h * (net.scale * 2)
    net.scale = net.scale * 0.5
    return out


def assert_repaired(body, function, iterations=4, **settings):
    got, report = checked(train, function, "cpu", iterations, check_iters=2, **settings)
    assert agree(got, train(globals()[f"{body.__name__}_right"], iterations=iterations))
    assert outcomes(report) == REPAIRED
    (finding,) = report.findings
    assert (finding.culprit.file, finding.culprit.line) == (__file__, line_of(body, "# culprit"))
    assert finding.count == iterations
    assert "clone" not in finding.advice
    return finding


@pytest.mark.parametrize(
    "body, backend, operation, stock",
    [
        (residual, "aot_eager", "__iadd__", "raises"),
        (through_data, "aot_eager", "mul_", "silent"),
        (into_a_view, "aot_eager", "__setitem__", "raises"),
        (by_itself, "aot_eager", "__imul__", "raises"),
        (by_flag, "aot_eager", "leaky_relu_", "raises"),
        (a_buffer, "aot_eager", "lerp_", "raises"),
        (a_weight, "aot_eager", "mul_", "silent"),
        (statistics, "aot_eager", "batch_norm", "silent"),
        (in_checkpoint, "aot_eager", "__iadd__", "raises"),
        (after_checkpoint, "aot_eager", "mul_", "raises"),
        (after_function, "aot_eager", "__imul__", "silent"),
        (residual, "inductor", "__iadd__", "raises"),
        (a_weight, "inductor", "mul_", "silent"),
        (cloned_queue, "inductor", "__setitem__", "silent"),
    ],
)
def test_a_fault_inside_one_graph_is_named_and_repaired(body, backend, operation, stock):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        finding = assert_repaired(body, compiled(body, backend))
    assert (finding.culprit.operation, finding.stock_pytorch) == (operation, stock)
    assert [victim.line for victim in finding.victims][:1] == [line_of(body, "# victim")]
    assert [frame.function for frame in finding.culprit.stack].count(body.__name__) == 1
    assert counters["stats"]["unique_graphs"] == 1
    assert not [warning for warning in caught if "Error detected" in str(warning.message)]
