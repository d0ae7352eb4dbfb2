"""A small GAN in a plain loop. Its critic steps between the generator's forward and backward.

python examples/gan.py          crashes in backward
gradsafe run examples/gan.py    names the step, and trains on
gradsafe fix examples/gan.py    prints the edits that remove the fault
"""

import torch
from torch import nn
from torch.nn.functional import softplus

torch.manual_seed(0)
generator, critic = nn.Linear(8, 2), nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
generator_opt = torch.optim.SGD(generator.parameters(), lr=0.1)
critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)

for _ in range(10):
    real, fake = torch.randn(32, 2) + 1, generator(torch.randn(32, 8))
    critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()
    generator_loss = softplus(-critic(fake)).mean()

    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()

    generator_opt.zero_grad()
    generator_loss.backward()
    generator_opt.step()
