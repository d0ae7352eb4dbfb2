"""After the window, a correct loop is left alone, and the tripwire copies little for it."""

import contextlib
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from late_loops import LONG, START, overwriting_an_output, run
from loops import checked, close, identical, rules, train
from torch import nn

from gradsafe_plugins import Checker
from gradsafe_plugins._torch.sequence_numbers import now
from gradsafe_plugins.saved.copies import Copies


def clamped_before_use(net, h):
    kept.append(net.table[0].detach())
    net.table.data.clamp_(-0.5, 0.5).mul_(1.1)
    return h @ net.table


def written_beside(net, h):
    rows = torch.ones(8, 4, device=h.device)
    y = h * rows[:4]
    rows.data[4:] = 2
    return y


def changed_and_restored(net, h):
    y = h * net.scale
    net.scale.data.neg_()
    net.scale.data.neg_()
    return y


def metric_in_a_graph(net, h):
    kept.append((h * net.scale).sum())
    net.scale.mul_(0.9)
    return h


class FillsItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        view = y[:2]
        y.data.copy_(x * 2)
        ctx.save_for_backward(y)
        del view
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


kept = []
HEALTHY = {
    "clamped before use": clamped_before_use,
    "written beside": written_beside,
    "changed and restored": changed_and_restored,
    "metric in a graph": metric_in_a_graph,
    "two batches through BatchNorm": lambda net, h: net.norm(h) + net.norm(h * 2),
    "a Function fills what it saves": lambda net, h: FillsItsOutput.apply(h),
    "dropout in place": lambda net, h: F.dropout(h + 1, inplace=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_correct_idiom_that_starts_late_is_left_alone(name, device):
    def body(net, h, late):
        del kept[:-1]
        return HEALTHY[name](net, h) if late else h

    got, report = checked(run, body, device, range(START, 99), START + LONG, check_iters=2)
    assert identical(got, run(body, device, range(START, 99), START + LONG))
    assert (report.findings, report.blind_spots) == ([], [])
    kept.clear()


@pytest.mark.parametrize("lead", range(-6, 7, 2))
def test_a_forward_on_another_thread_is_not_taken_for_an_older_one(lead, device):
    """Each thread numbers its own nodes. Here the worker's numbers keep close to those of the thread that writes."""

    def catch_up(date):
        while now() < date:
            torch.ones(1, requires_grad=True).neg()

    def program():
        weight = torch.ones(3, device=device, requires_grad=True)
        views, gradients = [], []
        with ThreadPoolExecutor(1) as worker, ThreadPoolExecutor(1) as trainer:

            def train_with_worker():
                with Checker(check_iters=2) as checker:
                    for iteration in range(12):
                        views.append(weight.detach()[:1])  # no count of holders is seen twice
                        catch_up(now() + 20)
                        weight.data.mul_(0.9)
                        worker.submit(catch_up, now() + lead).result()
                        loss = worker.submit(weight.sin).result() if iteration > 4 else weight.sin()
                        catch_up(now() + 10)
                        gradients.extend(torch.autograd.grad(loss.sum(), weight))
                return checker.report

            return trainer.submit(train_with_worker).result(), gradients

    report, gradients = program()
    assert close(gradients, [torch.full((3,), 0.9**step).cos() for step in range(1, 13)]) and report.findings == []


def test_a_function_that_fills_what_it_saves_stops_no_repair(device):
    def body(protect, net, h, late):
        y = protect(FillsItsOutput.apply(h).tanh())
        return y.mul_(2) if late else y

    got, _ = checked(run, functools.partial(body, lambda x: x), device, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device))


@contextlib.contextmanager
def counting_copies(monkeypatch):
    """Gives the size of each."""
    copies, take = [], Copies.take
    monkeypatch.setattr(Copies, "take", lambda *args, **how: copies.append(args[1].numel()) or take(*args, **how))
    yield copies


def test_a_usual_loop_copies_nothing(device, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1)).to(device)
    average = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())
    with counting_copies(monkeypatch) as copies, Checker(check_iters=2):
        for _ in range(8):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 4, device=device)).sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            for mean, parameter in zip(average, model.parameters()):
                mean.data.mul_(0.9).add_(parameter.data, alpha=0.1)
                parameter.data.clamp_(-1, 1)
    assert copies == []


def test_copies_stop_once_they_have_gone_unread_for_long(device, monkeypatch):
    counts = []

    def body(net, h, late):
        counts.append(len(copies))
        del kept[:]
        return metric_in_a_graph(net, h)

    with counting_copies(monkeypatch) as copies, Checker(check_iters=2):
        run(body, device, iterations=LONG + 5)
    kept.clear()
    assert counts[4] < counts[8] and counts[LONG] == counts[-1]


def test_a_long_evaluation_copies_a_held_tensor_only_once(device, monkeypatch):
    with Checker(check_iters=2):
        train(lambda net, h: h, device)
        state = torch.zeros(4, device=device)
        view = state[:2]
        with counting_copies(monkeypatch) as copies, torch.no_grad():
            for _ in range(200):
                state.mul_(0.5)
                state.add_(1)
    assert len(copies) == 2 and view.tolist() == [2, 2]


def test_a_simulation_with_no_backward_piles_up_no_copies(device, monkeypatch):
    with Checker(check_iters=2):
        train(lambda net, h: h, device)
        state, push = torch.zeros(2, 4, device=device), torch.ones(4, device=device, requires_grad=True)
        position, speed = state
        with counting_copies(monkeypatch) as copies:
            for _ in range(500):
                speed += (push * 2).detach()
                position += speed
    assert 0 < sum(copies) <= 4 * state.numel()


def test_a_write_by_positions_copies_only_those_rows(device, monkeypatch):
    with Checker(check_iters=2):
        train(lambda net, h: h, device)
        memory = torch.zeros(1000, 4, device=device)
        recent = memory[:10]
        with counting_copies(monkeypatch) as copies:
            memory[torch.tensor([1, 5], device=device)] = 1
            memory.index_copy_(0, torch.tensor([7], device=device), recent[1:2].clone())
    assert copies == [8, 4]


def test_nothing_is_kept_after_the_checker(device):
    def count():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    checked(run, overwriting_an_output(lambda y: y.neg_()), device, check_iters=2)
    before = count()
    report = checked(run, overwriting_an_output(lambda y: y.neg_()), device, [START + 4], check_iters=2)[1]
    assert rules(report) == ["saved-tensor-mutated"] and count() <= before
