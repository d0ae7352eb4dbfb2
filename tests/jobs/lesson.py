"""A small training whose fault is silent in stock PyTorch, so that a process that was missed shows in the weights."""

import json
from pathlib import Path

import torch
from torch import nn

HEADLINE = "error[saved-tensor-mutated]"


class Net(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.faulty = nn.Linear(4, 4), faulty

    def forward(self, batch):
        score = self.layer(batch).sigmoid()
        if not self.faulty:
            score = score.clone()
        score.data.mul_(2)
        return score.sum()


def batches(rank=0, count=30):
    """More than a window."""
    return torch.randn(count, 8, 4, generator=torch.Generator().manual_seed(rank))


def train(model, rank=0, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, batch in enumerate(batches(rank)):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        after_step(step)
    return model


def weights_of(model):
    return [parameter.tolist() for parameter in model.parameters()]


def save(model, name):
    Path(f"{name}.weights").write_text(json.dumps(weights_of(model)), encoding="utf-8")


def saved_in(folder):
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("*.weights")}


def train_alone(name):
    save(train(Net(faulty=True)), name)


def train_rank(rank, faulty, after_step=lambda step: None):
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    save(train(nn.parallel.DistributedDataParallel(Net(faulty)), rank, after_step), rank)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
