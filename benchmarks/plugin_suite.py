"""Many small tests of each kind, for plugin_cost.py. As a plugin, it also records the CPU time of each."""

import collections
import functools
import json
import statistics
import time

import pytest
import torch
from torch import nn

many = pytest.mark.parametrize("case", range(200))
model, batch = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)), torch.ones(4, 8)
seconds = collections.defaultdict(list)


@functools.lru_cache(maxsize=None)
def compiled():
    return torch.compile(model, backend="aot_eager")


@many
def test_empty(case):
    pass


@many
def test_forward(case):
    model(batch)


@many
def test_optimizer_and_forward(case):
    torch.optim.SGD(model.parameters(), 0.1)
    model(batch)


@many
def test_compiled_forward(case):
    compiled()(batch)


@many
def test_backward(case):
    model(batch).sum().backward()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    start = time.process_time()
    yield
    seconds[item.originalname].append(time.process_time() - start)


def pytest_unconfigure():
    """Means, so that garbage collection counts. The first of a kind fills caches."""
    print(json.dumps({name: statistics.mean(times[1:] or times) for name, times in seconds.items()}))
