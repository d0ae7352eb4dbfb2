"""CUDA graphs: a capture forbids waiting for the GPU, and a replay runs no Python."""

import pytest
import torch
from loops import Gan, assert_exact_or_stopped, checked, doubled, doubled_in_place, identical, mlp, rules

# A capture that fails leaves the process's streams and generator unusable.
pytestmark = pytest.mark.own_process
each_policy = pytest.mark.parametrize("policy", ["patch", "raise", "anomaly"])


def replayed(gan, warm_up, captured):
    """Return the weights after three eager iterations and four replays. The loops are named by their methods."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gan.run((warm_up, 3))
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        getattr(gan, captured)()
    for _ in range(4):
        graph.replay()
    torch.cuda.synchronize()
    return gan.run()


def mentions_graphs(report):
    return any("CUDA graph" in spot for spot in report.blind_spots)


@each_policy
def test_a_correct_captured_step_is_untouched(policy, device):
    expected = replayed(Gan(device=device), "correct", "correct")
    got, report = checked(replayed, Gan(device=device), "correct", "correct", on_violation=policy)
    assert identical(got, expected) and rules(report) == []
    assert mentions_graphs(report)


def test_a_correct_step_captured_after_the_window_is_untouched(device):
    expected = replayed(Gan(device=device), "correct", "correct")
    got, report = checked(replayed, Gan(device=device), "correct", "correct", check_iters=2)
    assert identical(got, expected) and rules(report) == []


@each_policy
def test_a_graphed_callable_is_untouched(policy, device):
    def run():
        torch.manual_seed(0)
        model = torch.cuda.make_graphed_callables(mlp(4, 8, 1).to(device), (torch.randn(8, 4, device=device),))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(8, 4, device=device)).pow(2).mean().backward()
            optimizer.step()
        return [weight.detach().clone() for weight in model.parameters()]

    expected = run()
    got, report = checked(run, on_violation=policy)
    assert identical(got, expected) and rules(report) == []
    assert mentions_graphs(report)


@pytest.mark.parametrize("known", [True, False], ids=["known from the warm-up", "new in the capture"])
def test_a_captured_write_is_exact_on_replay_or_stopped(known, device):
    def judge(critic, fake):
        body = doubled_in_place if known or torch.cuda.is_current_stream_capturing() else doubled
        return critic(body(None, fake))

    expected = replayed(
        Gan(device=device, judge=lambda critic, fake: critic(doubled(None, fake))), "correct", "correct"
    )
    assert_exact_or_stopped(lambda: replayed(Gan(device=device, judge=judge), "correct", "correct"), expected)


@pytest.mark.parametrize(("warm_up", "fused"), [("early_step", False), ("correct", False), ("correct", True)])
def test_a_captured_early_step_is_exact_on_replay_or_stopped(warm_up, fused, device):
    expected = replayed(Gan(device=device, fused=fused), "correct", "correct")
    assert_exact_or_stopped(lambda: replayed(Gan(device=device, fused=fused), warm_up, "early_step"), expected)
