"""The check that follows every core test is worth only as much as it can see."""

import torch
from loops import doubled, train
from support import torch_state

from gradsafe_plugins import Checker


def test_it_sees_each_kind_of_wrapper():
    with Checker():
        train(doubled, iterations=1)
        wrappers = set(torch_state()["wrappers"])
    assert wrappers >= {
        "torch.__class__",
        "torch.nn.functional.__class__",
        "ExpBackward0._saved_result",
        "SavedTensor.register_hooks",
        "_HookMixin._register_hook",
        "Variable._execution_engine",
        "SGD.step",
        *(["torch.utils.swap_tensors"] if hasattr(torch.utils, "swap_tensors") else []),
    }


def test_it_sees_none_without_a_checker():
    assert torch_state()["wrappers"] == []
