"""The features that a random program may use, and which of them this torch has on a device."""

import torch
import torch.utils.checkpoint

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])

CHECKPOINTS = ("reentrant", "non-reentrant", "selective", "hand-written")
CALLBACKS = (*CHECKPOINTS, "ctx", "function", "tensor-hook", "node-hook", "saved-hooks", "thread")
OTHERS = ("create-graph", "autocast", "modules", "unwrapped", "rebinding", "metadata", "pointer", "differing")
# These run a backward of their own, which supports neither `inputs=` nor `torch.autograd.grad`.
NESTED_BACKWARD = frozenset({"reentrant", "hand-written"})


def available_on(device):
    built_in = device.type in ("cpu", "cuda")
    conditional = {
        "non-reentrant": TORCH >= (2, 1),
        "selective": hasattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts"),
        "autocast": built_in,
        "foreach": TORCH >= (2, 0),
        "fused": built_in and TORCH >= (2, 4),
        "pointer": device.type == "cpu",
        "numpy": device.type == "cpu",
    }
    return frozenset(name for name in (*CALLBACKS, *OTHERS, *conditional) if conditional.get(name, True))
