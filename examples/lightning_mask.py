"""Attention that masks its softmax with `*=`, under Lightning's automatic optimization.

python examples/lightning_mask.py            # names the line, and trains on with exact gradients
python examples/lightning_mask.py --stock    # PyTorch's own error
"""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradsafe_plugins.lightning import GradSafeCallback


class AttentionPool(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)
        self.head = nn.Linear(8, 1)

    def forward(self, tokens, mask):
        weights = self.score(tokens).softmax(dim=1)
        weights *= mask  # the fault: softmax needs its own output for backward
        return self.head((weights * tokens).sum(dim=1))

    def training_step(self, batch):
        tokens, mask, target = batch
        return nn.functional.mse_loss(self(tokens, mask), target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stock", action="store_true", help="train without gradsafe")
    callbacks = [] if parser.parse_args(arguments).stock else [GradSafeCallback()]

    torch.manual_seed(0)
    tokens, mask = torch.randn(800, 10, 8), (torch.rand(800, 10, 1) > 0.3).float()
    data = TensorDataset(tokens, mask, (tokens[..., :1] * mask).mean(dim=1))
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(AttentionPool(), DataLoader(data, batch_size=16))
    print(f"trained on {trainer.num_training_batches} batches")


if __name__ == "__main__":
    main()
