"""The programs that the benchmarks time. Each returns a function that runs one iteration.

With `fault`, a workload overwrites a saved tensor or steps too early; without, it is the same program fixed by hand.
"""

import copy
import functools
import importlib
from typing import Callable, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Workload(NamedTuple):
    label: str
    build: Callable
    has_fault: bool = True
    preload: Optional[Callable] = None  # slow imports, done once before the modes' processes are forked


class Halve(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, x):
        if self.in_place:
            x *= 0.5
            return x
        return x * 0.5


def _supervised(model, inputs, device, optimizers=1):
    model, inputs = model.to(device), inputs.to(device)
    parameters = list(model.parameters())
    steppers = [torch.optim.SGD(parameters[start::optimizers], lr=1e-4) for start in range(optimizers)]

    def iterate():
        for optimizer in steppers:
            optimizer.zero_grad()
        model(inputs).pow(2).mean().backward()
        for optimizer in steppers:
            optimizer.step()

    return iterate


def resnet18(device, fault):
    from torchvision import models

    model = models.resnet18(num_classes=10)
    model.layer2.append(Halve(fault))
    return _supervised(model, torch.randn(8, 3, 64, 64), device)


def transformer(device, fault):
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(4)]
    return _supervised(nn.Sequential(*blocks, nn.Tanh(), Halve(fault)), torch.randn(8, 64, 256), device)


def _mlp(fault, layers):
    stack = [layer for _ in range(layers) for layer in (nn.Linear(32, 32), nn.ReLU(inplace=True))]
    stack.insert(2, Halve(fault))
    return nn.Sequential(*stack)


def deep_mlp(device, fault, layers=50):
    return _supervised(_mlp(fault, layers), torch.randn(16, 32), device)


def ema(device, fault):
    """The deep MLP, with a moving average of its weights kept through `.data`."""
    model = _mlp(fault, 50).to(device)
    pairs = list(zip(copy.deepcopy(model).requires_grad_(False).parameters(), model.parameters()))
    train = _supervised(model, torch.randn(16, 32), device)

    def iterate():
        train()
        for average, weight in pairs:
            average.data.mul_(0.999).add_(weight.data, alpha=0.001)

    return iterate


def compiled(device, fault):
    torch.compiler.reset()  # or a second model in this process would reuse what the first compiled
    return _supervised(torch.compile(_mlp(False, 8)), torch.randn(16, 32), device)


def _load_inductor():
    torch.compile(lambda x: x.relu() + 1)(torch.zeros(32))


class _Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def checkpoints(device, fault):
    return _supervised(_Checkpointed(*(_mlp(False, 5) for _ in range(10))), torch.randn(16, 32), device)


def gan(device, fault, restricted=False):
    """`restricted`: the fix by hand also skips the gradient that the generator's loss leaves in the critic."""
    up = [layer for pair in ((128, 128), (128, 64)) for layer in (nn.ConvTranspose2d(*pair, 4, 2, 1), nn.ReLU(True))]
    down = [layer for pair in ((3, 64), (64, 128)) for layer in (nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2, True))]
    generator = nn.Sequential(*up, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh()).to(device)
    critic = nn.Sequential(*down, nn.Conv2d(128, 1, 8)).to(device)
    g_opt, d_opt = (torch.optim.Adam(net.parameters(), lr=1e-5) for net in (generator, critic))
    noise, real = torch.randn(16, 128, 4, 4, device=device), torch.randn(16, 3, 32, 32, device=device)

    def iterate():
        g_opt.zero_grad()
        d_opt.zero_grad()
        fake = generator(noise)
        d_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        g_loss = F.softplus(-critic(fake)).mean()
        if fault:
            d_loss.backward()
            d_opt.step()
            g_loss.backward()
        elif restricted:
            d_loss.backward()
            g_loss.backward(inputs=list(generator.parameters()))
            d_opt.step()
        else:
            g_loss.backward()
            d_opt.zero_grad()
            d_loss.backward()
            d_opt.step()
        g_opt.step()

    return iterate


class _Bag(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.items = nn.ParameterList(nn.Parameter(torch.randn(4)) for _ in range(size))

    def forward(self, x):
        return torch.stack(list(self.items)) * x


def many_parameters(device, fault, size):
    return _supervised(_Bag(size), torch.randn(4), device)


def many_optimizers(device, fault, size):
    return _supervised(_Bag(size), torch.randn(4), device, optimizers=size)


class _Recurrence(nn.Module):
    def __init__(self, steps, in_place):
        super().__init__()
        self.cell, self.steps, self.in_place = nn.Linear(4, 4), steps, in_place

    def forward(self, x):
        states = x.new_zeros(self.steps + 1, 4)
        for t in range(self.steps):
            states[t + 1] = self.cell(states[t] if self.in_place else states[t].clone()).tanh() + x
        return states


def buffer_loop(device, fault, steps):
    return _supervised(_Recurrence(steps, fault), torch.randn(4), device)


WORKLOADS = {
    "resnet": Workload("ResNet-18", resnet18, preload=functools.partial(importlib.import_module, "torchvision")),
    "transformer": Workload("transformer", transformer),
    "gan": Workload("GAN", gan),
    "gan-inputs": Workload("GAN, `inputs=`", functools.partial(gan, restricted=True)),
    "mlp": Workload("deep MLP", deep_mlp),
    "ema": Workload("deep MLP, EMA", ema),
    "writes": Workload("write loop", functools.partial(buffer_loop, steps=200)),
    "checkpoints": Workload("checkpoints", checkpoints, has_fault=False),
    "compiled": Workload("compiled", compiled, has_fault=False, preload=_load_inductor),
}
