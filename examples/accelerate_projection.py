"""Projected gradient descent that projects the weights too soon: after forward, before backward.

Each row of the classifier is kept on the unit sphere: the gradient is projected onto its tangent plane, which is
harmless, and the weights are projected back after they drift. That write goes through `.data`, so PyTorch says
nothing and computes the gradient from weights that forward never used.

    python examples/accelerate_projection.py            # names the line, and trains on with exact gradients
    python examples/accelerate_projection.py --stock    # no error, and a different loss
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradsafe_plugins.accelerate import SafeAccelerator


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="train without gradsafe")
    accelerator = Accelerator(cpu=True) if parser.parse_args(arguments).stock else SafeAccelerator(cpu=True)

    torch.manual_seed(0)
    points = torch.randn(800, 8)
    loader = DataLoader(TensorDataset(points, points[:, :4].argmax(dim=1)), batch_size=16)
    classifier = nn.Linear(16, 4, bias=False)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), classifier)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    weight = classifier.weight
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs), labels)
        weight.data.div_(weight.data.norm(dim=1, keepdim=True))  # the fault: it belongs after the step
        accelerator.backward(loss)
        weight.grad -= (weight.grad * weight.data).sum(dim=1, keepdim=True) * weight.data
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print(f"trained on {len(loader)} batches, last loss {loss.item():.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
