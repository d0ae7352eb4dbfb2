"""A second fault that the tripwire cannot repair stops a run in which anything else is repaired."""

import functools
import threading

import pytest
import torch
from late_loops import LONG, START, run
from loops import KeepsOnCtx, checked, close, outcomes
from support import TORCH
from torch import nn

from gradsafe_plugins import GradSafeError


class Faulty(nn.Module):
    def forward(self, h):
        y = h.sigmoid()
        y *= 2
        return y


def by_a_hook(net, h, late):
    scale = net.scale.clone()
    y = h * scale + 1
    if late:
        y.register_hook(lambda grad: (scale.data.mul_(3), None)[1])
    return y


def by_a_thread(net, h, late):
    scale = net.scale.clone()
    y = h * scale
    if late:
        thread = threading.Thread(target=lambda: scale.data.mul_(3))
        thread.start()
        thread.join()
    return y


def to_a_sparse_tensor(net, h, late):
    matrix = net.scale.to_sparse()
    y = torch.sparse.mm(matrix, h)
    if late:
        matrix._values().data.mul_(3)
    return y


def through_a_kept_alias(net, h, late):
    if not hasattr(net, "alias"):
        net.alias = net.scale.data
    y = h * net.scale if late else h
    net.alias.mul_(0.99)
    return y


FIRST_FAULTS = {"eager": Faulty}
if TORCH >= (2, 4):
    FIRST_FAULTS["compiled"] = lambda: torch.compile(Faulty(), backend="aot_eager")
PAIRS = [(second, kind) for second in (by_a_hook, by_a_thread, to_a_sparse_tensor) for kind in FIRST_FAULTS]
# Beside this one, an eager patch keeps hooks on everywhere.
PAIRS += [(through_a_kept_alias, "compiled")] * ("compiled" in FIRST_FAULTS)


@pytest.mark.parametrize(("second", "kind"), PAIRS)
def test_a_lasting_repair_does_not_go_on_beside_a_silent_write(second, kind):
    first = FIRST_FAULTS[kind]()

    def body(net, h, late):
        return first(second(net, h * 1, late))

    _, report = checked(functools.partial(run, body, "cpu", [], START), check_iters=2)
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(run, body, "cpu", [LONG], LONG + 1, check_iters=2)


def test_a_doubt_reaches_the_repair_of_an_iteration_that_a_new_call_site_has_split(device):
    def program():
        weights = [torch.ones(2, device=device, requires_grad=True) for _ in range(2)]
        first, second = (torch.optim.SGD([weight], lr=0.1) for weight in weights)
        for iteration in range(START + 1):
            y, scale = weights[0].tanh(), torch.ones(2, device=device)
            losses = y.sum(), KeepsOnCtx.apply(weights[1], scale).sum()
            if iteration == START:
                y.detach().mul_(2), scale.mul_(2)
                losses[0].backward()
                first.step()
                losses[1].backward()
            else:
                sum(losses).backward()
                first.step()
            second.step()
            weights[0].grad = weights[1].grad = None

    with pytest.raises(GradSafeError, match="may read a tensor"):
        checked(program, check_iters=2)


@pytest.mark.parametrize("kind", FIRST_FAULTS)
def test_a_hook_that_has_always_clipped_through_data_stops_no_repair(kind):
    def body(first, net, h, late):
        y = h * net.scale
        y.register_hook(lambda grad: (grad.data.clamp_(-0.01, 0.01), None)[1])
        return first(y)

    got, report = checked(run, functools.partial(body, FIRST_FAULTS[kind]()), "cpu", check_iters=2)
    assert close(got, run(functools.partial(body, lambda y: y.sigmoid() * 2), "cpu"))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
