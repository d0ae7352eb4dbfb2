import pytest
import torch


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The GPU, whatever `--device` says, with kernels that repeat their results bit for bit."""
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} sees no CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    yield torch.device("cuda", 0)
    torch.cuda.synchronize()  # so that a kernel's error fails the test that launched it
