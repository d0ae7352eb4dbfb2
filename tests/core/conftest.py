import gc

import pytest
from support import torch_state

# Each start of a checker searches all objects for optimizers. Frozen ones, here the libraries, are not searched.
gc.freeze()


@pytest.fixture(autouse=True)
def torch_is_left_as_found():
    before = torch_state()
    yield
    assert torch_state() == before
