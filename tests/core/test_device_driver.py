"""Starting a checker leaves the choice of a GPU, and of the process that uses it, to the program."""

import os

import pytest
import torch

FORKS = """
    import os, torch, torch.utils.checkpoint
    from gradsafe_plugins import Checker

    default = getattr(torch.utils.checkpoint, "DefaultDeviceType", None)
    before = default and default._default_device_type
    with Checker():
        {}
        if os.fork() == 0:
            print(torch.cuda._is_in_bad_fork(), before == (default and default._default_device_type), flush=True)
            os._exit(0)
        os.wait()
    """

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or not hasattr(os, "fork"), reason="needs fork and a CUDA build of torch, but no GPU"
)


def test_a_child_that_is_forked_later_may_use_cuda(write, python):
    assert python(write("forks.py", FORKS.format("pass"))).stdout.split() == ["False", "True"]


@pytest.mark.skipif(torch.__version__.startswith("1."), reason="torch 1 marks a child only after a GPU was used")
@pytest.mark.preloaded
def test_a_started_driver_would_be_noticed(write, python):
    assert python(write("forks.py", FORKS.format("torch.cuda.is_available()"))).stdout.split()[0] == "True"
