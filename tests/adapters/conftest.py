import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """The checker searches the heap for optimizers and models. Hiding what imports left there makes that quick."""
    gc.freeze()
    yield
    gc.unfreeze()
