"""A mask head sums pyramid levels with `+=`, over a ReLU output that backward needs. GradSafeHook repairs that.

    python examples/mmcv_pyramid.py            # names the `+=` and trains
    python examples/mmcv_pyramid.py --stock    # PyTorch's own error

Runs on MMEngine, the runner of mmdet 3.
"""

import sys
import tempfile

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

import gradsafe_plugins.mmcv_hooks  # noqa: F401  (registers the hook, as `custom_imports` does in a config)


class MaskHead(BaseModel):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()) for _ in range(3))
        self.predict = nn.Conv2d(8, 1, 1)
        self.losses = []

    def forward(self, images, masks, mode):
        total = self.levels[0](images)
        for depth in (1, 2):
            level = self.levels[depth](nn.functional.avg_pool2d(images, 2**depth))
            total += nn.functional.interpolate(level, scale_factor=2**depth)
        loss = nn.functional.binary_cross_entropy_with_logits(self.predict(total), masks)
        self.losses.append(loss.item())
        return {"loss": loss}


def main():
    torch.manual_seed(0)
    model = MaskHead()
    samples = [{"images": image, "masks": (image[:1] > 0).float()} for image in torch.randn(160, 3, 8, 8)]
    with tempfile.TemporaryDirectory() as work_dir:
        Runner(
            model,
            work_dir,
            train_dataloader=DataLoader(samples, batch_size=4),
            train_cfg={"by_epoch": True, "max_epochs": 1},
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}},
            custom_hooks=[] if "--stock" in sys.argv else [{"type": "GradSafeHook"}],
            randomness={"seed": 0},
            log_level="WARNING",
        ).train()
    print(f"loss: {model.losses[0]:.3f} -> {model.losses[-1]:.3f}")


if __name__ == "__main__":
    main()
