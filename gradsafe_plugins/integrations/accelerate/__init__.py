"""This package connects gradsafe to Accelerate. The adapter is in accelerator.py."""

TRACEABLE = "_clip_grad_norm_dtensor_aware"  # torch.compile can trace this method, and must not trace into the driver

METHODS = {
    "accelerate.accelerator.Accelerator": ("prepare", "prepare_model", "prepare_optimizer", "accumulate", TRACEABLE),
}
