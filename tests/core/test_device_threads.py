"""On a device, backward runs on the engine's threads. They inherit hooks, and have none of the user's frames."""

import dataclasses
import gc

import pytest
import torch
from loops import (
    Gan,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    direct,
    doubled,
    doubled_in_place,
    identical,
    non_reentrant,
    outcomes,
    reentrant,
    rules,
    train,
)
from support import line_of, needs_torch2
from torch import nn

from gradsafe_plugins import Checker, GradSafeError

CHECKPOINTS = [reentrant, pytest.param(non_reentrant, marks=needs_torch2)]


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, h):
        return self.body(None, h)


def through(call, body):
    block = Block(body)
    return lambda net, h: call(block, h)


@pytest.fixture
def device_with_threads(device):
    if device.type == "cpu":
        pytest.skip("the CPU runs backward on the thread that calls it")
    return device


@pytest.mark.own_process  # torch 1 crashes if a thread of the engine's drops hooks that it only borrowed
def test_hooks_that_change_inside_a_recomputation_do_not_crash_the_process(device_with_threads):
    def offloaded(net, h):
        def block(x):
            with torch.autograd.graph.save_on_cpu():
                return net.inner(x)

        return reentrant(block, h)

    got, report = checked(train, through(reentrant, doubled_in_place), device_with_threads, 100, check_iters=2)
    assert close(got, train(doubled, device_with_threads, 100))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    got, report = checked(train, offloaded, device_with_threads, 100, check_iters="all")
    assert identical(got, train(offloaded, device_with_threads, 100)) and rules(report) == []


class SineByVjp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        _, pull_back = torch.func.vjp(torch.sin, *ctx.saved_tensors)
        return pull_back(grad)[0]


def vjp_in_a_backward(net, h):
    return SineByVjp.apply(h)


def grad_in_a_checkpoint(net, h):
    return reentrant(lambda x: net.inner(x) * torch.func.grad(lambda z: z.sin().sum())(x.detach()), h)


def grad_in_a_hook(net, h):
    h.register_hook(torch.func.grad(lambda z: z.pow(2).sum()))
    return h


def checkpoint_in_a_recomputation(net, h):
    return reentrant(lambda x: non_reentrant(net.inner, x.tanh()), h)


@needs_torch2
@pytest.mark.parametrize(
    "body", [vjp_in_a_backward, grad_in_a_checkpoint, grad_in_a_hook, checkpoint_in_a_recomputation]
)
def test_code_that_asks_about_hooks_works_inside_backward(body, device):
    got, report = checked(train, body, device)
    assert identical(got, train(body, device)) and rules(report) == []


@pytest.mark.parametrize("inner", CHECKPOINTS)
@pytest.mark.parametrize("outer", CHECKPOINTS)
def test_an_early_step_is_stopped_under_nested_checkpoints(outer, inner, device):
    assert_stops_before_a_wrong_step(Gan(device=device, judge=lambda critic, x: outer(lambda h: inner(critic, h), x)))


def live_objects_of_gradsafe():
    gc.collect()
    return sum(str(type(each).__module__).startswith("gradsafe_plugins") for each in gc.get_objects())


@pytest.mark.parametrize("check_iters", [2, "all"])
@pytest.mark.parametrize("fault", ["mutation", "early step"])
def test_a_recurring_repair_piles_up_no_objects(fault, check_iters, device):
    gan = Gan(device=device, judge=lambda critic, fake: critic(block(fake)))
    block = Block(doubled_in_place if fault == "mutation" else doubled)
    loop = "correct" if fault == "mutation" else "early_step"
    with Checker(check_iters=check_iters) as checker:
        gan.run((loop, 100))  # fills every history of bounded length
        before = live_objects_of_gradsafe()
        gan.run((loop, 100))
        after = live_objects_of_gradsafe()
    assert [finding.outcome for finding in checker.report.findings] == ["repaired"]
    assert after - before < 50  # dead records may be swept in batches, but one for each iteration is a leak


def gradient_penalty(net, h):
    seed = torch.ones_like(h)
    (slope,) = torch.autograd.grad(h.tanh(), h, seed, create_graph=True)  # saves the seed
    seed.zero_()
    return slope


def mutating(body):
    return lambda device: train(body, device)


def stepping_early(call):
    return lambda device: Gan(device=device, judge=call).run(("early_step", 4))


def report_of(program, device, settings):
    try:
        return checked(program, device, check_iters=2, **settings)[1]
    except GradSafeError as error:
        return error.report


PROGRAMS = [
    pytest.param(mutating(through(direct, doubled_in_place)), id="mutation"),
    pytest.param(mutating(through(reentrant, doubled_in_place)), id="mutation in a recomputation"),
    pytest.param(mutating(gradient_penalty), id="gradient penalty"),
    pytest.param(stepping_early(direct), id="early step"),
    pytest.param(stepping_early(reentrant), id="early step, reentrant"),
    pytest.param(stepping_early(non_reentrant), id="early step, non-reentrant", marks=needs_torch2),
]


@pytest.mark.parametrize(
    "settings",
    [{}, {"on_violation": "raise"}, {"on_violation": "anomaly"}, {"max_copy_mb": 0}],
    ids=["patch", "raise", "anomaly", "no room"],
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_report_is_the_same_as_on_the_cpu(program, settings, device_with_threads):
    def told(report):
        # The traceback is torch's own, and shows whichever thread ran the forward.
        return [{**dataclasses.asdict(each), "forward_traceback": None} for each in report.findings], report.blind_spots

    places = torch.device("cpu"), device_with_threads
    on_cpu, on_device = (told(report_of(program, place, settings)) for place in places)
    assert on_device == on_cpu
    assert len(on_device[0]) == 1


def test_a_tensor_saved_by_a_backward_is_placed_at_its_call(device):
    (finding,) = checked(train, gradient_penalty, device)[1].findings
    assert [victim.line for victim in finding.victims] == [line_of(gradient_penalty, "# saves the seed")]


def test_a_stop_inside_backward_uses_the_users_names(device):
    with pytest.raises(GradSafeError) as raised:
        checked(Gan(device=device).run, ("early_step", 1), max_copy_mb=0)
    (finding,) = raised.value.report.findings
    assert finding.optimizers == {"stepped": "d_opt"}
    assert finding.backward.line == line_of(Gan, "# needs the critic")
    assert finding.victims and all("critic" in victim.module for victim in finding.victims)
