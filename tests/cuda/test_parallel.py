"""DataParallel's threads and DDP's buckets, both on one GPU."""

import pytest
import torch
import torch.distributed as dist
from loops import Gan, Net, checked, close, doubled, doubled_in_place, identical, outcomes, rules
from torch import nn


def two_replicas(module):
    return nn.DataParallel(module, device_ids=[0, 0])


def train_wrapped(wrap, body, device):
    """Return the final weights."""
    torch.manual_seed(0)
    model = wrap(Net(body).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(8, 4, device=device)).pow(2).mean().backward()
        optimizer.step()
    return [weight.detach().clone() for weight in model.parameters()]


def test_a_correct_data_parallel_model_is_untouched(device):
    got, report = checked(train_wrapped, two_replicas, doubled, device)
    assert identical(got, train_wrapped(two_replicas, doubled, device))
    assert (rules(report), report.blind_spots) == ([], [])


@pytest.mark.parametrize("check_iters", [2, "all"])
def test_a_write_in_each_replica_is_repaired(check_iters, device):
    got, report = checked(train_wrapped, two_replicas, doubled_in_place, device, check_iters=check_iters)
    assert close(got, train_wrapped(two_replicas, doubled, device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("check_iters", [2, "all"])
def test_an_early_step_on_a_replicated_critic_is_repaired(check_iters, device):
    def judge(critic, fake):
        return two_replicas(critic)(fake)

    got, report = checked(Gan(device=device, judge=judge).run, ("early_step", 5), check_iters=check_iters)
    assert close(got, Gan(device=device, judge=judge).run(("correct", 5)))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@pytest.mark.own_process
@pytest.mark.skipif(not dist.is_available() or not dist.is_nccl_available(), reason="this torch has no NCCL")
@pytest.mark.parametrize("bucket_views", [False, True])
def test_ddp_over_nccl_is_untouched_when_correct_and_repaired_when_not(bucket_views, device, tmp_path, monkeypatch):
    def wrap(module):
        return nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=True, gradient_as_bucket_view=bucket_views
        )

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        expected = train_wrapped(wrap, doubled, device)
        untouched, clean = checked(train_wrapped, wrap, doubled, device)
        repaired, report = checked(train_wrapped, wrap, doubled_in_place, device, check_iters=2)
    finally:
        dist.destroy_process_group()
    assert identical(untouched, expected) and rules(clean) == []
    assert close(repaired, expected) and outcomes(report) == [("saved-tensor-mutated", "repaired")]
