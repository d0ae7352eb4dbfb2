import pytest
import torch
from support import torch_state

from gradsafe_plugins._torch.compilers import has_compiled_code


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    if has_compiled_code():  # by an earlier test. The checker sees less of a recomputation in such a process.
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    before = torch_state()
    yield
    assert torch_state() == before
