"""A GAN that steps its discriminator between the generator's forward and backward.

python examples/lightning_gan.py            # names the step, and trains on with exact gradients
python examples/lightning_gan.py --stock    # PyTorch's own error
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from gradsafe_plugins.lightning import GradSafeCallback


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = mlp(8, 2)
        self.discriminator = mlp(2, 1)

    def training_step(self, real):
        generator_optimizer, discriminator_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 8))
        discriminator_loss = (softplus(-self.discriminator(real)) + softplus(self.discriminator(fake.detach()))).mean()
        generator_loss = softplus(-self.discriminator(fake)).mean()

        discriminator_optimizer.zero_grad()
        self.manual_backward(discriminator_loss)
        discriminator_optimizer.step()  # the fault: generator_loss still needs the old weights

        generator_optimizer.zero_grad()
        self.manual_backward(generator_loss)
        generator_optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters(), lr=1e-3) for network in (self.generator, self.discriminator)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="train without gradsafe")
    callbacks = [] if parser.parse_args(arguments).stock else [GradSafeCallback()]

    torch.manual_seed(0)
    points = torch.randn(1600, 2) * 0.3 + 1
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(Gan(), DataLoader(points, batch_size=32))
    print(f"trained on {trainer.num_training_batches} batches")


if __name__ == "__main__":
    main()
