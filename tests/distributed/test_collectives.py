"""Real gloo collectives that overwrite a saved tensor, which moves no version."""

import pytest
import torch
from distributed.ranks import HERE, per_rank, two_ranks

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def test_each_collective_is_named_and_repaired_on_the_ranks_where_it_changes_the_values(tmp_path):
    status, output = two_ranks([HERE / "collectives_worker.py"], tmp_path)
    assert status == 0, output
    for rank, results in enumerate(per_rank(tmp_path, "collectives")):
        assert len(results) == 11
        for name, result in results.items():
            is_untouched = name == "correct" or (rank == 0 and name.startswith(("broadcast", "recv")))
            assert result == {"is_exact": True, "findings": [] if is_untouched else [["repaired", True]]}, (rank, name)
