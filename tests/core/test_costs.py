"""What a checker costs, in calls and bytes, and what it leaves behind."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from loops import Gan, Net, checked, doubled, doubled_in_place, non_reentrant, outcomes, train
from support import needs_torch2
from torch import nn

from gradsafe_plugins import Checker
from gradsafe_plugins.saved.copies import NO_ROOM
from gradsafe_plugins.session.session import Session


def calls_made_by(program, size):
    """Of Python and C functions; resuming a generator counts too."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        program(size)
    finally:
        sys.setprofile(previous)
    return calls


def gradients_replaced_through_data(size):
    weights = [torch.ones(2, requires_grad=True) for _ in range(size)]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    torch.cat(weights).exp().sum().backward()
    for weight in weights:
        weight.grad.data = weight.grad.data / 2
    optimizer.step()


def rows_filled_after_earlier_ones_were_saved(size):
    weight, rows, products = torch.ones(3, requires_grad=True), torch.empty(size, 3), []
    for row in range(size):
        rows.data[row] = row
        products.append(weight * rows[row])
    torch.cat(products).sum().backward()


def graphs_kept_for_a_log(size):
    layer, log = nn.Linear(3, 3), []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(size):
        optimizer.zero_grad()
        log.append(layer(torch.ones(3)).tanh().sum())
        log[-1].backward(retain_graph=True)
        optimizer.step()


def unrolled_gradient_steps(size):
    weight, x = nn.Parameter(torch.ones(3)), torch.ones(3, requires_grad=True)
    for _ in range(size):
        point = x + 0
        x = x - torch.autograd.grad((point * weight).sin().sum(), point, create_graph=True)[0]
    x.sum().backward()


def writes_between_checkpoints(size):
    layer, h = nn.Linear(3, 3), torch.ones(1, 3, requires_grad=True)
    for _ in range(size):
        h = (non_reentrant(layer, h) + 1).tanh_()
    h.sum().backward()


@pytest.mark.parametrize(
    "program",
    [
        gradients_replaced_through_data,
        rows_filled_after_earlier_ones_were_saved,
        pytest.param(writes_between_checkpoints, marks=needs_torch2),
    ],
)
def test_calls_grow_linearly(program):
    with Checker(check_iters="all") as checker:
        for _ in range(4):  # the first iterations have costs of their own
            program(4)
        small, medium, large = (calls_made_by(program, size) for size in (50, 100, 200))
    assert outcomes(checker.report) == []
    assert 0 < large - medium < 2.3 * (medium - small)  # differences, since an iteration also has a fixed cost


@pytest.mark.parametrize("program", [graphs_kept_for_a_log, unrolled_gradient_steps])
def test_a_step_costs_no_more_while_earlier_graphs_live_on(program):
    """Live records are swept only as their number doubles, so the sizes lie several doublings apart."""
    with Checker(check_iters="all") as checker:
        _, small, medium, large = (calls_made_by(program, size) for size in (50, 50, 250, 1050))  # the first warms up
    assert outcomes(checker.report) == []
    assert 0 < (large - medium) / 800 < 1.15 * (medium - small) / 200


@needs_torch2
def test_a_step_does_not_go_through_the_checkpoints_of_kept_graphs():
    """Built-in operations on a set or dict are one call each, so this measures what they allocate."""
    layer, log, peaks = nn.Linear(3, 3), [], []
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def peak_of_a_step():
        tracemalloc.start()
        try:
            optimizer.zero_grad()
            layer(torch.ones(3)).sum().backward()
            optimizer.step()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    with Checker(check_iters=1):
        for count in (10, 3000):
            log += [non_reentrant(layer, torch.ones(3)) for _ in range(count)]
            peaks.append(min(peak_of_a_step() for _ in range(8)))
    assert peaks[1] < 1.5 * peaks[0]


ELEMENTS = 2**16
ROOM_FOR_ONE_COPY = 1.5 * ELEMENTS * 8 / 2**20


def gradient_after_many_saves(change):
    """Each of ten products saves one NumPy-backed tensor; `change` is given its array after each."""
    array = np.ones(ELEMENTS)
    factor, weight, loss = torch.from_numpy(array), torch.ones(ELEMENTS, dtype=torch.float64, requires_grad=True), 0
    for _ in range(10):
        loss = loss + (weight * factor).sum()
        change(array)
    array[:] = -1
    loss.backward()
    return weight.grad.unique().tolist()


def test_a_numpy_backed_tensor_is_copied_once_for_many_saves():
    gradient, report = checked(gradient_after_many_saves, lambda array: None, max_copy_mb=ROOM_FOR_ONE_COPY)
    assert gradient == [10]
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    assert NO_ROOM not in report.blind_spots


def test_differing_values_of_a_numpy_backed_tensor_get_their_own_copies():
    gradient, report = checked(gradient_after_many_saves, lambda array: np.add(array, 1, out=array))
    assert gradient == [sum(range(1, 11))]
    assert set(outcomes(report)) == {("saved-tensor-mutated", "repaired")}


def live_sessions():
    gc.collect()
    return sum(type(item) is Session for item in gc.get_objects())


@pytest.mark.parametrize("loop", ["correct", "early_step", "leaking"])
@pytest.mark.parametrize("check_iters", [2, "all"])
def test_a_finished_checker_keeps_neither_its_session_nor_the_model(loop, check_iters):
    Gan().run(("correct", 1))  # torch's late imports keep the frames that caused them
    before = live_sessions()
    with Checker(check_iters=check_iters) as checker:
        gan = Gan()
        gan.run((loop, 4))
    references = [weakref.ref(item) for item in (gan.critic, gan.critic[0].weight, gan.d_opt)]
    del gan
    assert live_sessions() <= before
    assert [reference() for reference in references] == [None] * 3
    assert checker.report.checked.steps > 0


def test_a_finding_pins_no_local_variable():
    with Checker() as checker:
        dataset, model = torch.zeros(4, 4), Net(doubled_in_place)
        reference = weakref.ref(dataset)
        for _ in range(3):
            model(torch.ones(4, 4)).sum().backward()
        del dataset
        gc.collect()
        is_freed = reference() is None
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]
    assert is_freed


def test_a_second_checker_does_not_scan_the_heap(monkeypatch):
    if hasattr(torch.optim.Optimizer.step, "hooked"):
        pytest.skip("after a torch.compile on torch 2.0 to 2.2, only a search finds the steps of schedulers")
    checked(train, doubled)
    scans = []
    for name in ("get_objects", "get_referrers", "collect"):
        monkeypatch.setattr(gc, name, lambda *args, name=name: scans.append(name) or [])
    _, report = checked(train, doubled, check_iters=2)
    assert scans == []
    assert report.checked.saved_tensors > 0
