"""The programs that the benchmarks time. Each returns a function that runs one iteration.

With `fault`, a workload overwrites a saved tensor or steps too early; without, it is the same program fixed by hand.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn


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


def deep_mlp(device, fault, layers=50):
    stack = [layer for _ in range(layers) for layer in (nn.Linear(32, 32), nn.ReLU(inplace=True))]
    stack.insert(2, Halve(fault))
    return _supervised(nn.Sequential(*stack), torch.randn(16, 32), device)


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
    "ResNet-18": resnet18,
    "transformer": transformer,
    "GAN": gan,
    "GAN, `inputs=`": functools.partial(gan, restricted=True),
    "deep MLP": deep_mlp,
}
