"""This package connects gradsafe to mmcv and MMEngine. The adapters are in hook.py and optimizer_hook.py."""

METHODS = {
    "mmcv.runner.runner.Runner": ("call_hook", "run", "train"),  # mmcv 0.2
    "mmcv.runner.base_runner.BaseRunner": ("call_hook",),
    "mmcv.runner.epoch_based_runner.EpochBasedRunner": ("run", "train"),
    "mmcv.runner.iter_based_runner.IterBasedRunner": ("run", "train"),
    "mmengine.runner.runner.Runner": ("call_hook", "train"),
    "mmengine.runner._flexible_runner.FlexibleRunner": ("call_hook", "train"),
}
