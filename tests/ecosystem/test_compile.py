"""torch.compile under the checker: still compiled, no loop of recompiles, same numbers."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from loops import Gan, Net, checked, close, identical, rules, train
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def in_place(net, h):
    h = F.dropout(net.norm(net.inner(h)), 0.0, inplace=True)
    h += net.scale.data
    h[0] = 0
    return torch.relu_(h).clone().mul_(2)


def with_checkpoint(net, h):
    return checkpoint(net.inner, h, use_reentrant=False)


def with_transform(net, h):
    return h * torch.func.grad(lambda x: x.sin().sum())(h.detach())


def with_graph_break(net, h):
    h = net.inner(h).relu_()
    torch._dynamo.graph_break()
    return h.tanh()


def test_a_write_beside_a_compiled_transform_is_repaired():
    def body(net, h):
        h = with_transform(net, h) * net.scale
        net.scale.data.mul_(0.5)
        return h

    def correct(net, h):
        h = with_transform(net, h) * net.scale.clone()
        net.scale.data.mul_(0.5)
        return h

    got, report = checked(train, torch.compile(body, backend="aot_eager", fullgraph=True))
    assert close(got, train(correct)) and rules(report) == ["saved-tensor-mutated"]


@pytest.mark.parametrize("body", [in_place, with_checkpoint, with_transform, with_graph_break])
def test_a_compiled_model_is_untouched(body):
    def run():
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("aot_eager")
        gradients = train(torch.compile(body, backend=counter, fullgraph=body is not with_graph_break), iterations=8)
        return gradients, counter.frame_count

    expected, graphs = run()
    (got, graphs_checked), report = checked(run, check_iters=3)
    assert identical(got, expected) and rules(report) == []
    assert graphs_checked == graphs


def test_a_write_after_a_compiled_region_is_repaired():
    compiled = torch.compile(lambda h: h.tanh(), backend="aot_eager")
    got, report = checked(train, lambda net, h: compiled(h).mul_(2), check_iters=2)
    assert close(got, train(lambda net, h: h.tanh() * 2))
    assert rules(report) == ["saved-tensor-mutated"]


def test_an_early_step_of_a_compiled_critic_is_repaired():
    gan = Gan()
    gan.critic = torch.compile(gan.critic, backend="aot_eager")
    got, report = checked(gan.run, ("early_step", 5), check_iters=2)
    assert close(got, Gan().run(("correct", 5)))
    assert rules(report) == ["step-before-backward"]


def test_a_compiled_optimizer_step_is_no_fault():
    def run():
        gan = Gan(torch.optim.Adam)
        gan.g_opt.step = torch.compile(gan.g_opt.step, backend="eager")
        return gan.run(("correct", 5))

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


def test_a_patched_model_can_be_compiled():
    def body(net, h):
        return h.tanh().mul_(2)

    with Checker(check_iters=2) as checker:
        train(body)
        assert checker.phase == "patched"
        model, x = Net(lambda net, h: h.sin()), torch.randn(2, 4)
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


FIRST_USE = """
import torch
from gradsafe_plugins import Checker

def f(x):
    y = torch.relu_(x * 2).clone().add_(1)
    y[0] = 0
    return y.sum()

x = torch.randn(3, requires_grad=True)
with Checker():
    f(x).backward()
    torch.compile(f, backend="aot_eager", fullgraph=True)(x).backward()
torch._dynamo.reset()
torch.compile(f, backend="aot_eager", fullgraph=True)(x).backward()
print(torch.equal(x.grad[1:], 6.0 * (x[1:] > 0)))
"""


def test_the_compiler_may_be_first_used_while_torch_is_wrapped():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True).strip() == "True"
