"""What only Lightning 1 has."""

import csv

import pytest
import torch
from adapters.conformance import ITERATIONS, MutatingPyramid, Pyramid, assert_same_weights, rules
from adapters.lightning_driver import fit, module_class

from gradsafe_plugins.integrations.adapter import version_of

pl = pytest.importorskip("pytorch_lightning")

from gradsafe_plugins.lightning import GradSafeCallback  # noqa: E402

pytestmark = pytest.mark.skipif(version_of(pl) >= (2,), reason="needs Lightning 1")


@pytest.fixture(autouse=True)
def _in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_both_ways(module=None, **options):
    expected = Pyramid()
    fit(pl, expected, [], module, **options)
    for model, found in [(Pyramid, []), (MutatingPyramid, ["saved-tensor-mutated"])]:
        program, callback = model(), GradSafeCallback(check_iters=ITERATIONS + 2, strict=True)
        fit(pl, program, [callback], module, **options)
        assert rules(callback.report) == found
        assert_same_weights(program, expected)
    return expected


def test_a_schedule_of_accumulation():
    check_both_ways(accumulate_grad_batches={0: 3, 1: 1, 2: 2}, max_epochs=3)


def test_truncated_backpropagation_through_time():
    class Truncated(module_class(pl)):
        def __init__(self, program):
            super().__init__(program)
            self.truncated_bptt_steps = 3

        def tbptt_split_batch(self, batch, split_size):
            return batch.split(split_size)

        def training_step(self, batch, batch_idx, hiddens):
            loss = self.program(batch if hiddens is None else batch + hiddens)
            return {"loss": loss, "hiddens": loss.detach()}

    assert check_both_ways(Truncated).forwards == 2 * ITERATIONS


def test_the_count_reaches_each_of_several_loggers(tmp_path):
    loggers = [pl.loggers.CSVLogger(str(tmp_path), name=name) for name in "ab"]
    fit(pl, MutatingPyramid(), [GradSafeCallback()], logger=loggers)
    for logger in loggers:
        with open(f"{logger.log_dir}/metrics.csv", newline="") as file:
            assert [row["gradsafe/findings"] for row in csv.DictReader(file)] == ["1"]


def test_fairscales_fsdp_is_refused_under_this_releases_name():
    if version_of(pl) < (1, 6):
        real, single = pl.plugins.DDPFullyShardedPlugin, pl.plugins.SingleDevicePlugin
    else:
        real, single = pl.strategies.DDPFullyShardedStrategy, pl.strategies.SingleDeviceStrategy
    strategy = type(real.__name__, (single,), {})(torch.device("cpu"))  # the real one runs only on a GPU
    callback = GradSafeCallback()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(pl, MutatingPyramid(), [callback], strategy=strategy, accelerator=None)
    (blind_spot,) = callback.report.blind_spots
    assert blind_spot.startswith("FairScale's FSDP")
