"""step-before-backward and stale-graph."""

import pytest
import torch
from loops import (
    Gan,
    OwnCheckpoint,
    assert_stops_before_a_wrong_step,
    checked,
    close,
    identical,
    mlp,
    non_reentrant,
    reentrant,
    rules,
)
from support import TORCH, line_of, needs_torch2
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker, GradSafeError


class ThroughData(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data.sub_(self.param_groups[0]["lr"] * p.grad)


def autocast_checkpoint(critic, fake):
    with torch.autocast(fake.device.type, dtype=torch.bfloat16):
        return checkpoint(critic, fake, use_reentrant=False).float()


VARIANTS = [
    pytest.param({}, id="sgd"),
    pytest.param({"optimizer": torch.optim.Adam}, id="adam"),
    pytest.param({"optimizer": ThroughData}, id="data"),
    pytest.param({"foreach": True}, id="foreach", marks=needs_torch2),
    pytest.param({"fused": True}, id="fused", marks=pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step")),
]


@pytest.mark.parametrize("check_iters", [2, "all"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_an_early_step_is_named_and_repaired(variant, check_iters, device):
    expected = Gan(device=device, **variant).run(("correct", 6))
    got, report = checked(Gan(device=device, **variant).run, ("early_step", 6), check_iters=check_iters)
    assert close(got, expected)
    (finding,) = report.findings
    assert (finding.rule, finding.count, finding.iteration) == ("step-before-backward", 6, 0)
    assert finding.culprit.line == line_of(Gan, "# too early")
    assert finding.backward.line == line_of(Gan, "# needs the critic")
    assert finding.optimizers == {"stepped": "d_opt"}


def test_a_step_taken_by_a_scheduler_before_the_checker_is_seen(device):
    gan = Gan(ThroughData, device)
    torch.optim.lr_scheduler.StepLR(gan.d_opt, 100)
    assert rules(checked(gan.run, ("early_step", 2))[1]) == ["step-before-backward"]


def test_the_corrected_order_moves_the_step_and_restricts_the_backward(device):
    (finding,) = checked(Gan(device=device).run, ("early_step", 3))[1].findings
    assert [(entry.kind, entry.role) for entry in finding.timeline[2:]] == [
        *[("forward", "saved"), ("backward", None), ("step", "overwritten"), ("backward", "needed"), ("step", None)]
    ]
    assert [(entry.kind, entry.optimizers) for entry in finding.corrected[3:]] == [
        *[("backward", ["d_opt"]), ("backward", ["g_opt"]), ("step", ["d_opt"]), ("step", ["g_opt"])]
    ]
    assert finding.corrected[4].note == "inputs=<parameters of g_opt>"


RECOMPUTATIONS = [
    reentrant,
    pytest.param(lambda critic, fake: critic[1:](OwnCheckpoint.apply(critic[0], fake)), id="by hand"),
    *(pytest.param(judge, marks=needs_torch2) for judge in (non_reentrant, autocast_checkpoint)),
]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, ThroughData])
@pytest.mark.parametrize("judge", RECOMPUTATIONS)
def test_an_early_step_before_a_recomputation_is_named_and_stopped(judge, optimizer, device):
    assert_stops_before_a_wrong_step(Gan(optimizer, device, judge))


def test_such_a_stop_comes_with_the_corrected_order(device):
    with pytest.raises(GradSafeError) as raised:
        checked(Gan(device=device, judge=reentrant).run, ("early_step", 1))
    (finding,) = raised.value.report.findings
    assert [entry.kind for entry in finding.corrected[-3:]] == ["backward", "backward", "step"]


def recurrent(device, retain_graph, detach_until=0):
    torch.manual_seed(0)
    cell = nn.RNNCell(2, 3).to(device)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    hidden = torch.zeros(1, 3, device=device)
    for iteration in range(8):
        hidden = cell(torch.randn(1, 2, device=device), hidden.detach() if iteration < detach_until else hidden)
        optimizer.zero_grad()
        hidden.sum().backward(retain_graph=retain_graph)  # culprit
        optimizer.step()


@pytest.mark.parametrize("policy", ["patch", "raise", "anomaly"])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_an_undetached_state_is_stopped_with_one_finding(retain_graph, policy, device):
    with pytest.raises(GradSafeError, match="detach") as raised:
        checked(recurrent, device, retain_graph, on_violation=policy)
    (finding,) = raised.value.report.findings
    # The first iteration's graph saved no weight, since its inputs need no gradient.
    assert (finding.rule, finding.outcome, finding.iteration) == ("stale-graph", "stopped", 1 + retain_graph)
    assert finding.culprit.line == line_of(recurrent, "# culprit")


def test_a_stale_graph_that_starts_after_the_window_is_still_called_one(device):
    with pytest.raises(GradSafeError) as raised:
        checked(recurrent, device, True, 5, check_iters=2)
    assert rules(raised.value.report) == ["stale-graph"]


def test_a_stale_graph_stops_before_the_step(device):
    model = mlp(2, 3, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(GradSafeError, match="stale-graph"), Checker():
        loss = model(torch.randn(4, 2, device=device)).pow(2).mean()
        for _ in range(2):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            before = model[0].weight.clone()
            optimizer.step()
    assert torch.equal(model[0].weight, before)


def test_a_graph_on_stashed_weights_may_outlive_a_step(device):
    def run():
        torch.manual_seed(0)
        weight = torch.randn(3, 3).to(device).requires_grad_()
        optimizer, in_flight = torch.optim.SGD([weight], lr=0.1), []
        for _ in range(5):
            stash = weight.clone()
            in_flight.append((stash @ stash).tanh().sum())
            if len(in_flight) > 1:
                optimizer.zero_grad()
                in_flight.pop(0).backward()
                optimizer.step()
        return [weight.detach()]

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


def test_a_stale_graph_is_stopped_when_gradients_are_assigned_by_hand(device):
    model = mlp(2, 3, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(GradSafeError) as raised, Checker():
        loss = model(torch.randn(4, 2, device=device)).pow(2).mean()
        for _ in range(2):
            for p, grad in zip(model.parameters(), torch.autograd.grad(loss, model.parameters(), retain_graph=True)):
                p.grad = grad
            optimizer.step()
    assert rules(raised.value.report) == ["stale-graph"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", ["clipped", "kept aside", "kept aside and zeroed", "kept over another backward"])
def test_a_stale_gradient_is_stopped_when_a_copy_of_it_is_assigned(way, count, device):
    model = mlp(2, 3, 1).to(device)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in ([model] if count == 1 else model[::2])]
    with pytest.raises(GradSafeError) as raised, Checker():
        loss = model(torch.randn(4, 2, device=device)).pow(2).mean()
        for _ in range(2):
            model.zero_grad()
            loss.backward(retain_graph=True)
            kept = [p.grad.clamp(-1, 1) for p in model.parameters()]
            if way != "clipped":
                model.zero_grad(set_to_none=way != "kept aside and zeroed")
            if way == "kept over another backward":
                model(torch.randn(4, 2, device=device)).sum().backward()
            for p, grad in zip(model.parameters(), kept):
                p.grad = grad
            for optimizer in optimizers:
                optimizer.step()
    assert rules(raised.value.report) == ["stale-graph"]


@pytest.mark.parametrize("fresh", ["none", "before", "after"])
@pytest.mark.parametrize("way", ["assigned", "copy_", "add_", "_foreach_add_"])
def test_a_gradient_that_is_stale_for_one_optimizer_is_stopped_when_it_is_put_back(way, fresh, device):
    model = mlp(2, 3, 1).to(device)
    first, last = (torch.optim.SGD(part.parameters(), lr=0.1) for part in model[::2])
    weights = list(model[2].parameters())

    def loss():
        return model(torch.randn(4, 2, device=device)).pow(2).mean()

    with pytest.raises(GradSafeError) as raised, Checker():
        old = loss()
        old.backward(retain_graph=True)
        last.step()
        model.zero_grad()
        old.backward()
        kept = [p.grad.clone() for p in weights]
        last.zero_grad(set_to_none=False)
        if fresh == "before":
            loss().backward()
        if way == "_foreach_add_":
            torch._foreach_add_([p.grad for p in weights], kept)
        else:
            for p, grad in zip(weights, kept):
                p.grad = grad if way == "assigned" else getattr(p.grad, way)(grad)
        if fresh == "after":
            loss().backward()
        last.step()
        first.step()
    assert "stale-graph" in rules(raised.value.report)


PUT_BACK = {
    "add_": lambda p, grad: p.grad.add_(grad),
    "keyword": lambda p, grad: p.grad.add_(other=grad),
    "average": lambda p, grad: p.grad.mul_(0.5).add_(grad),
    "lerp_": lambda p, grad: p.grad.lerp_(grad, 0.5),
    "addcmul_": lambda p, grad: p.grad.addcmul_(grad, torch.ones_like(grad)),
    "data": lambda p, grad: p.grad.data.add_(grad),
    "backward": lambda p, grad: p.backward(grad),
}


@pytest.mark.parametrize("between", ["nothing", "a backward", "a whole iteration"])
@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("way", PUT_BACK)
def test_a_stale_result_of_autograd_grad_is_stopped_when_it_is_added(way, shape, between, device):
    weight = torch.ones(shape, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def backward():
        optimizer.zero_grad()
        weight.pow(2).sum().backward()

    with pytest.raises(GradSafeError) as raised, Checker():
        old = weight.pow(3).sum()
        backward()
        optimizer.step()
        (stale,) = torch.autograd.grad(old, weight)
        if between == "a whole iteration":
            backward()
            optimizer.step()
        if between != "nothing":
            backward()
        PUT_BACK[way](weight, stale)
        optimizer.step()
    assert "stale-graph" in rules(raised.value.report)


@needs_torch2
def test_a_stale_gradient_is_stopped_when_it_is_scattered_back():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with pytest.raises(GradSafeError) as raised, Checker():
        old = weight.pow(3).sum()
        weight.pow(2).sum().backward()
        optimizer.step()
        (stale,) = torch.autograd.grad(old, weight)
        optimizer.zero_grad()
        weight.pow(2).sum().backward()
        weight.grad.scatter_reduce_(0, torch.arange(2), stale, "sum")
        optimizer.step()
    assert "stale-graph" in rules(raised.value.report)


def gan_that_edits(edit, loop, device):
    gan = Gan(device=device)
    step = gan.d_opt.step

    def edited_step():
        for p in gan.critic.parameters():
            edit(p)
        step()

    gan.d_opt.step = edited_step
    return gan.run((loop, 3))


HARMLESS_EDITS = {
    "clip": lambda p: p.grad.data.clamp_(min=-0.01, max=0.01),
    "mask": lambda p: p.grad.mul_((p.data > 0).float()),
    "fill": lambda p: p.grad.__setitem__(p.grad > 0.1, 0),
    "average": lambda p: p.grad.__itruediv__(2),
    "log": lambda p: p.grad.cpu().numpy(),
    "decay": lambda p: p.grad.add_(p.data, alpha=0.1),
}


@pytest.mark.parametrize("edit", HARMLESS_EDITS)
def test_a_critic_whose_fresh_gradient_is_edited_in_place_is_repaired(edit, device):
    got, report = checked(gan_that_edits, HARMLESS_EDITS[edit], "early_step", device)
    assert rules(report) == ["step-before-backward"]
    assert close(got, gan_that_edits(HARMLESS_EDITS[edit], "correct", device))


def test_a_critic_whose_gradient_may_be_the_stale_one_stops_and_the_early_step_is_still_named(device):
    with pytest.raises(GradSafeError, match="cannot tell whether the old values came back") as raised, Checker():
        gan_that_edits(lambda p: p.grad.add_(torch.randn_like(p)), "early_step", device)
    assert rules(raised.value.report) == ["step-before-backward", "stale-graph"]


def test_a_patch_does_not_hide_a_stale_graph_that_starts_later(device):
    gan = Gan(device=device)
    with pytest.raises(GradSafeError) as raised, Checker(check_iters=2) as checker:
        for iteration in range(8):
            zero_grad = gan.d_opt.zero_grad
            if iteration == 6:
                assert checker.phase == "patched"
                gan.d_opt.zero_grad = lambda: None  # the generator's leftovers now reach the critic's step
            gan.early_step()
            gan.d_opt.zero_grad = zero_grad
    assert "stale-graph" in rules(raised.value.report)


def test_one_optimizer_may_step_two_networks_in_turn(device):
    def run():
        gan = Gan(device=device)
        both = torch.optim.SGD([*gan.generator.parameters(), *gan.critic.parameters()], lr=0.1)
        for _ in range(4):
            fake = gan.generator(torch.randn(8, 3, device=device))
            for loss in (lambda: gan.critic(fake.detach()).mean(), lambda: -gan.critic(fake).mean()):  # noqa: B023
                both.zero_grad(set_to_none=True)
                loss().backward()
                both.step()
        return gan.run()

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


def test_a_closure_may_use_a_graph_built_just_before_its_step(device):
    def run():
        gan = Gan(device=device)
        for _ in range(4):
            fake = gan.generator(torch.randn(8, 3, device=device))

            def closure(fake=fake):
                gan.g_opt.zero_grad()
                (fake.pow(2).mean() + gan.generator(torch.ones(1, 3, device=device)).sum()).backward()

            gan.g_opt.step(closure)
        return gan.run()

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


def test_a_patch_holds_for_an_optimizer_that_is_handed_its_gradients(device):
    class Handed(ThroughData):
        def step(self, gradients):
            for p, gradient in zip(self.param_groups[0]["params"], gradients):
                p.data.sub_(0.2 * gradient)

    def run():
        gan = Gan(device=device)
        gan.d_opt = Handed(gan.critic.parameters(), 0.2)
        for _ in range(6):
            g_loss, d_loss = gan.losses()
            gan.d_opt.step(gradients=torch.autograd.grad(d_loss, gan.critic.parameters()))
            g_loss.backward(inputs=list(gan.generator.parameters()))
            gan.g_opt.step()
        return gan.run()

    got, report = checked(run, check_iters=2)
    assert close(got, Gan(device=device).run(("correct", 6)))
    assert rules(report) == ["step-before-backward"]
