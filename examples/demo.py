"""A small feature-pyramid network learns to segment discs in noise. It has one in-place fault.

python examples/demo.py          crashes in backward, and PyTorch does not say which line is to blame
gradsafe run examples/demo.py    names the line, and trains with exact gradients
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

SIZE = 32


def conv_block(inputs, outputs, stride=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU(inplace=True)
    )


class ResidualStage(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.enter = conv_block(inputs, outputs, stride)
        self.residual = nn.Sequential(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.GroupNorm(4, outputs))

    def forward(self, x):
        x = self.enter(x)
        out = self.residual(x)
        out += x  # harmless: GroupNorm does not save its output
        return F.relu(out, inplace=True)


class PyramidHead(nn.Module):
    """Sums the levels of the pyramid at the finest resolution."""

    def __init__(self, widths, width=16):
        super().__init__()
        self.levels = nn.ModuleList(conv_block(inputs, width) for inputs in widths)
        self.classify = nn.Conv2d(width, 1, 1)

    def forward(self, features):
        total = self.levels[0](features[0])
        for level, feature in zip(self.levels[1:], features[1:]):
            total += F.interpolate(level(feature), size=total.shape[-2:])
        return self.classify(total)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([ResidualStage(1, 8, 1), ResidualStage(8, 16, 2), ResidualStage(16, 32, 2)])
        self.head = PyramidHead([8, 16, 32])

    def forward(self, x):
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return self.head(features)


def noisy_discs(count):
    """Images, and the masks of their discs."""
    x, y, radius = torch.rand(3, count, 1, 1, 1)
    axis = torch.linspace(0, 1, SIZE)
    masks = ((axis - x) ** 2 + (axis[:, None] - y) ** 2 < (0.15 + 0.2 * radius) ** 2).float()
    return masks + 0.7 * torch.randn_like(masks), masks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    model = Segmenter()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        images, masks = noisy_discs(8)
        optimizer.zero_grad()
        logits = model(images)
        loss = F.binary_cross_entropy_with_logits(logits, masks)
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step == steps - 1:
            found, wanted = logits > 0, masks.bool()
            overlap = (found & wanted).sum() / (found | wanted).sum()
            print(f"step {step:3}  loss {loss.item():.6f}  IoU {overlap.item():.2f}", flush=True)


if __name__ == "__main__":
    main()
