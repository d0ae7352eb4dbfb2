"""A thread that starts under a checker is checked. An older one has no hooks until it trains."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from late_loops import START, overwriting_a_copy, overwriting_an_output, run
from loops import Gan, checked, close, doubled, doubled_in_place, identical, outcomes, rules, train
from support import hooks_are_on

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins._torch.tensors import storage_address
from gradsafe_plugins.saved.records import LiveRecords, Saved


def on_worker(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture
def on_older_worker():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()
        pool.submit(hooks_are_on).result()  # only its own next save can take a thread's hooks off


@pytest.fixture(params=["new", "older"])
def run_elsewhere(request, on_older_worker):
    return on_worker if request.param == "new" else on_older_worker


def halve(tensor):
    tensor.data.mul_(0.5)


def rebind(tensor):
    tensor.data = tensor.detach() * 0.5


def test_correct_training_on_a_thread_is_untouched(run_elsewhere, device):
    phases = ("generator_alone", 6), ("correct", 4)
    got, report = checked(run_elsewhere, lambda: Gan(device=device).run(*phases), check_iters=2)
    assert identical(got, Gan(device=device).run(*phases))
    assert (rules(report), report.blind_spots) == ([], []) and report.checked.saved_tensors > 0


def test_a_write_on_a_thread_is_repaired(run_elsewhere, device):
    got, report = checked(run_elsewhere, train, doubled_in_place, device, check_iters=2)
    assert close(got, train(doubled, device))
    assert [(f.outcome, f.iteration, f.count) for f in report.findings] == [("repaired", 0, 6)]


def test_a_late_silent_write_on_a_thread_is_repaired(run_elsewhere, device):
    got, report = checked(run_elsewhere, run, overwriting_an_output(halve), device, [START], check_iters=2)
    assert close(got, run(overwriting_a_copy(halve), device, [START]))
    assert [(f.outcome, f.iteration) for f in report.findings] == [("repaired", START)]


@pytest.mark.parametrize(("loop", "rule"), [("early_step", "step-before-backward"), ("leaking", "gradient-leak")])
def test_the_order_is_checked_on_a_thread(loop, rule, run_elsewhere, device):
    assert rules(checked(run_elsewhere, Gan(device=device).run, (loop, 4))[1]) == [rule]


def test_threads_that_train_at_once_are_each_repaired(device):
    def gradient(double, start):
        weight = torch.full((3,), start, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            double(weight.tanh()).sum().backward()
            optimizer.step()
        return weight.detach()

    def program(double):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda start: gradient(double, start / 8), range(8)))

    got, report = checked(program, lambda y: y.mul_(2))
    assert close(got, program(lambda y: y * 2)) and outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_a_thread_that_outlives_the_checker_gets_pytorchs_check_back(device):
    with ThreadPoolExecutor(1) as pool:
        with Checker():
            pool.submit(train, doubled, device).result()
        with pytest.raises(RuntimeError, match="modified by an inplace operation") as raised:
            pool.submit(train, doubled_in_place, device).result()
        assert not isinstance(raised.value, GradSafeError) and not pool.submit(hooks_are_on).result()


class ThroughData(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(0.2 * weight.grad)


def split_gan(run_elsewhere, device):
    return Gan(ThroughData, device, lambda critic, fake: critic[2](run_elsewhere(critic[:2], fake)))


def test_a_silent_step_over_what_a_new_thread_saved_is_repaired(device):
    got, report = checked(split_gan(on_worker, device).run, ("early_step", 4), check_iters=2)
    assert close(got, Gan(device=device).run(("correct", 4)))
    assert outcomes(report) == [("step-before-backward", "repaired")]


def test_a_silent_step_over_what_an_older_thread_saved_stops_the_repair(on_older_worker, device):
    with pytest.raises(GradSafeError, match="started before gradsafe"):
        checked(split_gan(on_older_worker, device).run, ("early_step", 2))


@pytest.mark.parametrize("write", [halve, rebind])
def test_a_silent_write_to_what_a_new_thread_saved_is_repaired(write, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with Checker() as checker:
        hidden = weight + 1
        wave = on_worker(torch.sin, hidden)
        write(hidden)
        wave.sum().backward()
    assert close([weight.grad], [(weight + 1).cos()])
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("write", [halve, rebind])
def test_a_silent_write_to_an_older_threads_graph_stops_the_repair(write, on_older_worker, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="started before gradsafe"), Checker():
        hidden = weight + 1
        wave = on_older_worker(torch.sin, hidden)
        write(hidden)  # before gradsafe has seen a save, and so before it has wrapped any write
        wave.tanh().mul_(2).sum().backward()


def test_a_silent_step_while_only_an_older_threads_graph_waits_stops_the_repair(on_older_worker, device):
    class ThroughData(torch.optim.Optimizer):
        def step(self):
            halve(self.param_groups[0]["params"][0])

    weight = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="started before gradsafe"), Checker():
        optimizer = ThroughData([weight], {})
        weight.exp().sum().backward()
        wave = on_older_worker(torch.sin, weight)
        optimizer.step()
        wave.tanh().mul_(2).sum().backward()


def test_a_numpy_write_to_what_both_threads_saved_stops_the_repair(on_older_worker):
    array, weight = numpy.ones(3, dtype="float32"), torch.ones(3, requires_grad=True)
    with pytest.raises(GradSafeError, match="started before gradsafe"), Checker():
        shared = torch.from_numpy(array)
        loss = (weight * shared + on_older_worker(torch.mul, weight, shared)).sum()
        array += 1
        loss.backward()


def test_a_repair_is_made_in_a_graph_that_a_new_thread_began(device):
    def gradient(double):
        weight, average = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
        for _ in range(3):
            wave = on_worker(torch.sin, weight)
            halve(average)
            double(wave.tanh()).sum().backward()
        return [weight.grad]

    got, report = checked(gradient, lambda y: y.mul_(2))

    assert close(got, gradient(lambda y: y * 2))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def forward_during_another_threads_backward(forward):
    weight, results = torch.ones(3, requires_grad=True), []
    weight.register_hook(lambda grad: results.append(forward()))
    weight.exp().sum().backward()
    return results[0]


@pytest.fixture
def on_actor():
    """Yield a function that starts a thread, and returns the way to run something on it."""
    with ThreadPoolExecutor(1) as pool:

        def start():
            pool.submit(int).result()
            return lambda function, *args: pool.submit(function, *args).result()

        yield start
        pool.submit(hooks_are_on).result()


def test_a_thread_that_only_acts_loses_the_hooks_until_it_trains(on_actor):
    """Torch raises in a thread whose pack hook is running while another steps the weight that it saves."""
    with Checker() as checker:
        run_there = on_actor()
        assert run_there(hooks_are_on)
        forward_during_another_threads_backward(lambda: run_there(hooks_are_on))
        assert not run_there(hooks_are_on) and hooks_are_on()
        run_there(train, doubled)
        assert forward_during_another_threads_backward(lambda: run_there(hooks_are_on)) and run_there(hooks_are_on)
    assert rules(checker.report) == []
    assert ["another one trained" in spot for spot in checker.report.blind_spots] == [True]


def test_a_thread_that_acts_during_a_step_loses_the_hooks(on_actor):
    class Waiting(torch.optim.Optimizer):
        def step(self):
            run_there(hooks_are_on)

    weight = torch.ones(3, requires_grad=True)
    with Checker():
        run_there, optimizer = on_actor(), Waiting([weight], {})
        weight.exp().sum().backward()
        optimizer.step()
        assert not run_there(hooks_are_on)


def test_an_actors_graph_forbids_a_repair_and_the_learners_own_does_not(on_actor):
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(GradSafeError, match="could not see what part"), Checker():
        run_there = on_actor()
        forward_during_another_threads_backward(lambda: run_there(hooks_are_on))
        repaired = train(doubled_in_place)
        run_there(torch.sin, weight).tanh().mul_(2).sum().backward()
    assert close(repaired, train(doubled))


def test_a_thread_that_has_cleared_a_module_keeps_the_hooks(on_actor):
    with Checker() as checker:
        run_there = on_actor()
        run_there(torch.nn.Linear(2, 2).zero_grad)
        forward_during_another_threads_backward(lambda: run_there(hooks_are_on))
        assert run_there(hooks_are_on)
    assert checker.report.blind_spots == []


@pytest.mark.parametrize("work", [lambda batch: batch.div_(255), lambda batch: batch.numpy()])
def test_a_thread_that_loads_data_reads_no_gradient(work):
    """Reading a `.grad` while another thread sets it to None can crash the process."""
    readers = set()

    class Watched(torch.nn.Parameter):
        @property
        def grad(self):
            readers.add(threading.get_ident())
            return super().grad

    weight = Watched(torch.ones(3))
    with Checker():
        optimizer = torch.optim.SGD([weight], lr=0.1)
        weight.exp().sum().backward()
        on_worker(work, torch.ones(3))
        optimizer.step()
    assert readers == {threading.get_ident()}


@pytest.mark.parametrize("clears_first", [False, True])
@pytest.mark.parametrize("check_iters", [2, 20])
def test_an_older_thread_that_takes_over_a_loop_is_a_blind_spot(check_iters, clears_first, on_older_worker):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def iterate(depth=4):  # so deep that both threads have the same call site
        if depth:
            return iterate(depth - 1)
        if clears_first:
            optimizer.zero_grad()
        weight.exp().sum().backward()
        optimizer.step()
        return optimizer.zero_grad()

    with Checker(check_iters=check_iters) as checker:
        for _ in range(5):
            iterate()
        on_older_worker(iterate)
    assert ["started before" in spot for spot in checker.report.blind_spots] == [True] * (not clears_first)


def test_a_thread_that_trains_on_after_the_checker_is_a_blind_spot():
    has_trained, may_end = threading.Event(), threading.Event()

    def train():
        torch.ones(3, requires_grad=True).exp().sum().backward()
        has_trained.set()
        may_end.wait()

    thread = threading.Thread(target=train)
    with Checker() as checker:
        thread.start()
        has_trained.wait()
    may_end.set()
    thread.join()
    assert ["still running" in spot for spot in checker.report.blind_spots] == [True]


def test_a_record_is_found_while_another_thread_is_indexing_it(monkeypatch):
    records, saved = LiveRecords(), Saved()
    saved.tensor = saved.original = torch.ones(2)
    key, index = storage_address(saved.tensor), records._index_new
    paused, resume = threading.Event(), threading.Event()

    def pause_once_the_keys_are_gone():
        if not records.new and not paused.is_set():  # the training thread saves a tensor just now
            index()
            records.new.append(weakref.ref(saved))
            records.new_keys.clear()
            paused.set()
            resume.wait(0.5)
        index()

    monkeypatch.setattr(records, "_index_new", pause_once_the_keys_are_gone)
    other = threading.Thread(target=records.index_new)
    other.start()
    paused.wait()
    is_found = records.may_hold(key)
    resume.set()
    other.join()
    assert is_found
