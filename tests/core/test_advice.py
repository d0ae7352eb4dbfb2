"""The advice fits the loop: a target network, an ascent between two backwards, a critic, a team of agents."""

import pytest
import torch
from loops import Gan, checked, mlp


def advice_of(program, *args):
    (finding,) = [it for it in checked(program, *args)[1].findings if it.severity == "error"]
    return finding.advice


def load(target, online):
    target.load_state_dict(online.state_dict())


def blend(target, online):
    for old, new in zip(target.parameters(), online.parameters()):
        old.data.lerp_(new.data, 0.5)


def with_target(device, update, is_fed=False, is_optimized=True):
    online = mlp(3, 4, 3).to(device)
    target = mlp(3, 4, 3).to(device)
    optimizer = torch.optim.SGD(online.parameters(), lr=0.1) if is_optimized else None
    y = online(torch.randn(4, 3, device=device))
    loss = (y - target(y if is_fed else y.detach())).pow(2).mean()
    update(target, online)
    loss.backward()
    if optimizer:
        optimizer.step()


@pytest.mark.parametrize("update", [load, blend])
def test_a_target_network_needs_no_graph(update, device):
    advice = advice_of(with_target, device, update)
    assert "`torch.no_grad()`" in advice and "no optimizer loses any gradient" in advice and "clone" not in advice
    assert "get no gradient through it" in advice_of(with_target, device, update, True)
    assert "no_grad" not in advice_of(with_target, device, update, False, False)


def ascent(device, way):
    model, x = mlp(3, 4, 1).to(device), torch.randn(4, 3, device=device)
    up, down = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    first, second = model(x).pow(2).mean(), model(x).pow(2).mean()
    if way != "one backward":
        first.backward()
    if way == "step":
        up.step()
    else:
        with torch.no_grad():
            model[2].weight.clamp_(-0.01, 0.01) if way == "clipping" else model[2].weight.add_(0.1)
    down.zero_grad()
    second.backward()
    down.step()


@pytest.mark.parametrize("way", ["write", "step"])
def test_an_ascent_needs_a_new_forward(way, device):
    advice = advice_of(ascent, device, way)
    assert advice.startswith(f"run the forward again after this {way}") and "turns SAM into plain SGD" in advice


@pytest.mark.parametrize("is_replaced", [True, False])
def test_an_ascent_of_one_of_two_networks(is_replaced, device):
    def run():
        nets = mlp(3, 4, 3).to(device), mlp(3, 4, 1).to(device)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
        loss = nets[1](nets[0](torch.randn(4, 3, device=device))).pow(2).mean()
        loss.backward(retain_graph=True)
        with torch.no_grad():
            nets[1][2].weight.add_(nets[1][2].weight.grad)
        optimizers[is_replaced].zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()

    assert ("turns SAM into plain SGD" in advice_of(run)) == is_replaced


@pytest.mark.parametrize("way", ["one backward", "clipping"])
def test_other_writes_to_weights_are_no_ascent(way, device):
    assert "SAM" not in advice_of(ascent, device, way)


def test_a_loss_that_passes_through_the_critic_is_not_told_to_detach(device):
    advice = advice_of(Gan(device=device).run, ("early_step", 1))
    assert "run the forward again after the step" in advice and "updated weights" in advice and "detach" not in advice


def test_other_agents_outputs_are_to_be_detached(device):
    def run():
        agents = [mlp(3, 4, 1).to(device) for _ in range(2)]
        optimizers = [torch.optim.SGD(agent.parameters(), lr=0.1) for agent in agents]
        moves = sum(agent(torch.randn(4, 3, device=device)) for agent in agents)
        for optimizer in optimizers:
            optimizer.zero_grad()
            moves.pow(2).mean().backward(retain_graph=True)
            optimizer.step()

    assert "`.detach()` of that network's output; the other networks get the same gradient as before" in advice_of(run)
