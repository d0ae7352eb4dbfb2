import pytest
from support import torch_state


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    before = torch_state()
    yield
    assert torch_state() == before
