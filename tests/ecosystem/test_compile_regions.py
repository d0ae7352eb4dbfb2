"""Overwrites in and around compiled regions, each against a correct program that runs eagerly."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from loops import Gan, checked, close, identical, outcomes, rules, train
from region_faults import (
    CORRECT,
    a_buffer,
    a_buffer_right,
    a_weight,
    after_checkpoint,
    after_function,
    by_flag,
    by_itself,
    cloned_queue,
    cloned_queue_right,
    derived,
    in_checkpoint,
    into_a_view,
    residual,
    residual_right,
    statistics,
    through_data,
)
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
    counters.clear()
    yield
    torch._dynamo.reset()
    counters.clear()


def compiled(body, backend="aot_eager", **options):
    return torch.compile(body, backend=backend, **{"fullgraph": True, **options})


def agree(got, expected):
    """Inductor rounds differently."""
    return len(got) == len(expected) and all(torch.allclose(a, b, 1e-4, 1e-6) for a, b in zip(got, expected))


def assert_repaired(body, function, iterations=4, **settings):
    got, report = checked(train, function, "cpu", iterations, check_iters=2, **settings)
    assert agree(got, train(CORRECT.get(body, residual_right), iterations=iterations))
    assert outcomes(report) == REPAIRED
    (finding,) = report.findings
    assert (finding.culprit.file, finding.culprit.line) == (body.__code__.co_filename, line_of(body, "# culprit"))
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


@pytest.mark.parametrize("body", [residual, a_buffer])
def test_with_dynamic_shapes(body):
    assert_repaired(body, compiled(body, dynamic=True))


@pytest.mark.parametrize("body", [residual, through_data, by_itself])
def test_the_eager_backend_also_names_the_line(body):
    assert_repaired(body, compiled(body, "eager"))


def test_a_value_that_the_compiler_would_recompute_from_a_written_input():
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_repaired(derived, compiled(derived))


def test_a_cached_compilation_does_not_cross_between_stock_and_repaired():
    def stock():
        torch._dynamo.reset()
        return train(compiled(cloned_queue, "inductor"), iterations=4)

    before = stock()
    torch._dynamo.reset()
    assert_repaired(cloned_queue, compiled(cloned_queue, "inductor"))
    assert identical(stock(), before)
    assert not agree(before, train(cloned_queue_right, iterations=4))


def after_break(net, h):
    out = h.tanh()
    torch._dynamo.graph_break()
    shift = h * 1
    out += shift  # culprit
    return out


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_write_after_a_graph_break(backend):
    finding = assert_repaired(after_break, compiled(after_break, backend, fullgraph=False))
    assert (finding.culprit.operation, finding.culprit.function) == ("__iadd__", "after_break")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_region_that_overwrites_an_eager_save_serves_a_later_checker_too(backend):
    def update(scale, h):
        scale.lerp_(h, 0.3)  # culprit

    def body(net, h):
        out = h @ net.scale
        region(net.scale, h.detach())
        return out

    region = compiled(update, backend)
    for _ in range(2):
        got, report = checked(train, body, check_iters=2)
        assert agree(got, train(a_buffer_right)) and outcomes(report) == REPAIRED
        assert report.findings[0].culprit.line == line_of(update, "# culprit")
        assert not [spot for spot in report.blind_spots if "before the checker" in spot]
    assert counters["stats"]["unique_graphs"] == 1


def test_two_faults_in_nested_modules():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.squash = nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True))

        def forward(self, h):
            out = self.squash(h)  # first
            out -= h  # second
            return out

    block = Block()
    got, report = checked(train, compiled(lambda net, h: block(h)))
    assert close(got, train(lambda net, h: h.tanh().relu() - h))
    culprits = {finding.culprit.line: finding.culprit.module_class for finding in report.findings}
    assert culprits.keys() == {line_of(Block, "# first"), line_of(Block, "# second")}
    assert culprits[line_of(Block, "# first")].endswith(".ReLU")


def test_a_repair_ends_with_its_checker():
    region = compiled(residual)
    assert_repaired(residual, region)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), pytest.warns(UserWarning):
        train(region)
    assert_repaired(residual, region)


@pytest.mark.parametrize("policy", ["raise", "anomaly"])
def test_a_stop_on_request(policy):
    with pytest.raises(GradSafeError, match="out \\+= h"):
        checked(train, compiled(residual), on_violation=policy)


def test_a_write_that_the_graph_hides_is_named_and_stopped():
    @torch.compiler.allow_in_graph
    def double(tensor):
        return tensor.mul_(2)

    def body(net, h):
        out = h.tanh()
        return double(out)  # culprit

    with pytest.raises(GradSafeError) as stop:
        checked(train, compiled(body))
    (finding,) = stop.value.report.findings
    assert (finding.outcome, finding.culprit.line) == ("stopped", line_of(body, "# culprit"))


def test_a_compiled_step_that_comes_too_early():
    gan = Gan()
    gan.d_opt.step = torch.compile(gan.d_opt.step, backend="aot_eager")
    got, report = checked(gan.run, ("early_step", 4), check_iters=2)
    assert close(got, Gan().run(("correct", 4)))
    assert [finding.culprit.line for finding in report.findings] == [line_of(Gan, "# too early")]


class Wide(nn.Module):
    """Each layer fills one of DDP's buckets, so the graph is split between the save and the write."""

    def __init__(self, is_faulty):
        super().__init__()
        self.is_faulty = is_faulty
        self.layers = nn.ModuleList(nn.Linear(600, 600) for _ in range(3))

    def forward(self, x):
        out = self.layers[0](x).tanh()
        shift = self.layers[2](self.layers[1](x))
        if self.is_faulty:
            out.data.mul_(3)  # culprit
        return (out if self.is_faulty else out + 2 * out.detach()) + shift


def test_a_graph_that_ddp_splits(tmp_path):
    def run(is_faulty):
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(Wide(is_faulty), bucket_cap_mb=1)
        forward = compiled(model, fullgraph=False) if is_faulty else model
        forward(torch.randn(2, 600)).sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (got, report), expected = checked(run, True), run(False)
    finally:
        torch.distributed.destroy_process_group()
    assert counters["aot_autograd"]["total"] > 1
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(got, expected)) and outcomes(report) == REPAIRED
    assert report.findings[0].culprit.line == line_of(Wide, "# culprit")


def test_a_repair_that_compiled_autograd_hides_is_a_blind_spot():
    def run():
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            return train(compiled(residual), iterations=3)

    got, report = checked(run, check_iters=2)
    assert close(got, train(residual_right, iterations=3))
    assert report.blind_spots and all("compiled autograd" in spot for spot in report.blind_spots)
    assert report.checked.unchecked_iterations == 1


def test_a_region_from_before_the_checker_is_a_blind_spot():
    region = compiled(residual_right)
    train(region, iterations=1)
    assert any("before the checker started" in spot for spot in checked(train, region)[1].blind_spots)


def norms_and_averages(net, h):
    out = torch.relu_(net.norm(h)) + net.norm(h * 2)
    net.scale.data.mul_(0.9).add_(net.table.data, alpha=0.1)
    return F.dropout(out @ net.table, 0.2)


def beside_the_save(net, h):
    out = h * net.scale[:1]
    net.scale.data[1:] += 1
    return out


def the_same_values(net, h):
    out = h.tanh()
    out.data.clamp_(-1, 1)
    return out


def cache_then_use(net, h):
    net.scale[1] = h[0].detach()
    return h @ net.scale


def norm_in_checkpoint(net, h):
    return checkpoint(lambda h: net.norm(net.inner(h).relu_()), h, use_reentrant=False) + net.norm.running_var


def before_a_break(net, h):
    out = h.tanh()
    torch._dynamo.graph_break()
    net.scale.lerp_(out.detach(), 0.1)
    return out * 2


@pytest.mark.parametrize(
    "body, backend",
    [
        (norms_and_averages, "aot_eager"),
        (beside_the_save, "aot_eager"),
        (the_same_values, "aot_eager"),
        (cache_then_use, "aot_eager"),
        (norm_in_checkpoint, "aot_eager"),
        (before_a_break, "aot_eager"),
        (cloned_queue, "eager"),
        (norms_and_averages, "inductor"),
        (cache_then_use, "inductor"),
    ],
)
def test_a_correct_region_is_left_alone(body, backend):
    def run():
        torch._dynamo.reset()
        counter = CompileCounterWithBackend(backend)
        region = compiled(body, counter, fullgraph=False)
        # The second optimizer reopens the window.
        return train(region, iterations=4) + train(region, iterations=3), counter.frame_count

    expected, graphs = run()
    with Checker(check_iters=2) as checker:
        got, graphs_checked = run()
    assert identical(got, expected) and rules(checker.report) == []
    assert graphs_checked == graphs
