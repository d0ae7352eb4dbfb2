"""SSD's L2Norm divides in place, and its backward needs the input. One hook in mmcv's runner repairs that.

    python examples/mmcv_l2norm.py            # names the `/=` and trains
    python examples/mmcv_l2norm.py --stock    # PyTorch's own error

Runs on mmcv 1.x and on mmcv 0.2.16.
"""

import logging
import sys
import tempfile

import mmcv.runner
import torch
from torch import nn

import gradsafe_plugins.mmcv_hooks


class L2Norm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.full((1, channels, 1, 1), 4.0))

    def forward(self, x):
        norm = x.pow(2).sum(dim=1, keepdim=True).add(1e-6).sqrt()
        x /= norm
        return self.scale * x


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Conv2d(3, 8, 3, padding=1)
        self.l2norm = L2Norm(8)
        self.head = nn.Conv2d(8, 1, 1)

    def forward(self, images):
        return self.head(self.l2norm(self.trunk(images)))


def process_batch(model, images, train_mode):
    loss = nn.functional.mse_loss(model(images), images[:, :1].sign())
    return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": len(images)}


def main():
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    torch.manual_seed(0)
    model, batches = Detector(), list(torch.randn(40, 4, 3, 8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    optimizer_config = {"grad_clip": {"max_norm": 35}}
    if "--stock" not in sys.argv:
        optimizer_config["type"] = "SafeOptimizerHook"
        gradsafe_plugins.mmcv_hooks.install()  # only mmcv 0.2 needs this

    runner_class = getattr(mmcv.runner, "EpochBasedRunner", mmcv.runner.Runner)
    with tempfile.TemporaryDirectory() as work_dir:
        runner = runner_class(model, process_batch, optimizer, work_dir, logger=logging.getLogger("example"))
        runner.register_training_hooks({"policy": "fixed"}, optimizer_config)
        runner.run([batches], [("train", 1)], 1)

    losses = runner.log_buffer.val_history["loss"]
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
