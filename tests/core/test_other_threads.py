"""A repair in a graph of which a thread without our hooks has built a part."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from loops import Gan, checked, close, non_reentrant, outcomes
from support import needs_torch2

from gradsafe_plugins import Checker, GradSafeError


def on_worker(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture(params=["new threads", "an older pool"])
def run_elsewhere(request):
    if request.param == "new threads":
        yield on_worker
        return
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


def halve(tensor):
    tensor.data.mul_(0.5)


def rebind(tensor):
    tensor.data = tensor.detach() * 0.5


def test_a_silent_step_over_what_another_thread_saved_stops_the_repair(device):
    def judge(critic, fake):
        return critic[2](on_worker(critic[:2], fake))

    class ThroughData(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data.sub_(0.2 * weight.grad)

    with pytest.raises(GradSafeError, match="another thread"):
        checked(Gan(ThroughData, device, judge).run, ("early_step", 2))


@pytest.mark.parametrize("first_fault", [0, 1])
@pytest.mark.parametrize("write", [halve, rebind])
@pytest.mark.parametrize("writer", ["worker", "main"])
def test_a_silent_write_before_any_watched_save_stops_the_repair(writer, write, first_fault, run_elsewhere, device):
    weight, finished = torch.ones(3, device=device, requires_grad=True), 0
    with pytest.raises(GradSafeError, match="another thread"), Checker():
        for iteration in range(3):
            hidden = weight + 1
            wave = run_elsewhere(torch.sin, hidden)
            if iteration >= first_fault:
                write(hidden) if writer == "main" else run_elsewhere(write, hidden)
            wave.tanh().mul_(2).sum().backward()
            finished += 1
    assert finished == first_fault


def test_a_silent_step_while_only_another_threads_graph_waits_stops_the_repair(run_elsewhere, device):
    class ThroughData(torch.optim.Optimizer):
        def step(self):
            halve(self.param_groups[0]["params"][0])

    weight = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="another thread"), Checker():
        optimizer = ThroughData([weight], {})
        weight.exp().sum().backward()
        wave = run_elsewhere(torch.sin, weight)
        optimizer.step()
        wave.tanh().mul_(2).sum().backward()


def test_a_numpy_write_to_what_both_threads_saved_stops_the_repair(run_elsewhere):
    array, weight = numpy.ones(3, dtype="float32"), torch.ones(3, requires_grad=True)
    with pytest.raises(GradSafeError, match="another thread"), Checker():
        shared = torch.from_numpy(array)
        loss = (weight * shared + run_elsewhere(torch.mul, weight, shared)).sum()
        array += 1
        loss.backward()


@needs_torch2
def test_a_silent_write_to_what_another_thread_saved_stops_the_repair_of_a_recomputation(device):
    weight, bias = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
    with pytest.raises(GradSafeError, match="another thread"), Checker():
        hidden = weight + 1
        loss = non_reentrant(lambda x: (x + 1) * bias, on_worker(torch.sin, hidden)).sum()
        halve(hidden)
        halve(bias)
        loss.backward()


def test_a_repair_is_made_where_nothing_that_the_other_thread_saved_was_written(run_elsewhere, device):
    def gradient(double):
        weight, average = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
        for _ in range(3):
            wave = run_elsewhere(torch.sin, weight)
            halve(average)
            double(wave.tanh()).sum().backward()
        return [weight.grad]

    got, report = checked(gradient, lambda y: y.mul_(2))

    assert close(got, gradient(lambda y: y * 2))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
