"""DDP and FSDP2 in the runners of mmcv 1.x and MMEngine, on two gloo processes. This file is also their script."""

import json
import logging
import os
import pathlib
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

SETUPS = [(framework, parallel) for framework in ("mmcv", "mmengine") for parallel in ("ddp", "fsdp2")]
FAULTY_RANKS = {"healthy": (), "one": (1,), "both": (0, 1)}


class Net(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        torch.manual_seed(0)
        self.fine, self.coarse, self.head = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 2)
        self.faulty = faulty

    def forward(self, batch, mode="loss"):
        total = self.fine(batch).relu()
        if self.faulty:
            total += self.coarse(batch)
        else:
            total = total + self.coarse(batch)
        return {"loss": self.head(total).pow(2).mean()}

    def train_step(self, data, optimizer=None, optim_wrapper=None):
        outputs = self(**data)
        if optim_wrapper is not None:
            optim_wrapper.update_params(outputs["loss"])
        return outputs

    # MMEngine's DDP wrapper runs its own train_step, through these two.
    def data_preprocessor(self, data, training):
        return data

    def parse_losses(self, losses):
        return losses["loss"], losses


def train_in_mmcv(model, use_ddp, loader, settings, name):
    from mmcv.parallel import MMDistributedDataParallel
    from mmcv.runner import EpochBasedRunner

    model = MMDistributedDataParallel(model) if use_ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    runner = EpochBasedRunner(model, optimizer=optimizer, logger=logging.getLogger(name), max_epochs=1)
    runner.register_optimizer_hook({"type": "SafeOptimizerHook", **settings} if settings else {})
    runner.run([loader], [("train", 1)])


def train_in_mmengine(model, use_ddp, loader, settings, name):
    from mmengine.model import MMDistributedDataParallel
    from mmengine.runner import Runner

    Runner._log_env = lambda runner, env_cfg: None  # it starts compilers to ask their versions
    Runner(
        MMDistributedDataParallel(module=model) if use_ddp else model,
        "work",
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9}},
        default_hooks={"checkpoint": None},
        custom_hooks=[{"type": "GradSafeHook", **settings}] if settings else [],
        log_level="WARNING",
        experiment_name=name,
    ).train()


def run_rank(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    import gradsafe_plugins.mmcv_hooks  # noqa: F401

    time.sleep = lambda seconds: None
    dist.init_process_group("gloo", init_method=pathlib.Path("store").absolute().as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    batches = torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(rank))
    loader = DataLoader([{"batch": batch} for batch in batches], collate_fn=lambda batches: batches[0])
    for framework, parallel in SETUPS:
        for faults in ("stock", *FAULTY_RANKS):
            name = f"{framework}-{parallel}-{faults}"
            model = Net(faulty=rank in FAULTY_RANKS.get(faults, ()))
            if parallel == "fsdp2":
                fully_shard(model.head, mesh=mesh)
                fully_shard(model, mesh=mesh)
            settings = {} if faults == "stock" else {"check_iters": 2, "report_path": f"{name}.json"}
            train = train_in_mmcv if framework == "mmcv" else train_in_mmengine
            train(model, parallel == "ddp", loader, settings, name)
            whole = [each.full_tensor() if parallel == "fsdp2" else each for each in model.parameters()]
            torch.save(nn.utils.parameters_to_vector(whole).detach(), f"{name}.rank{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    pytest.importorskip("mmcv.runner.epoch_based_runner")
    pytest.importorskip("mmengine.runner")
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    folder = tmp_path_factory.mktemp("ranks")
    import forks  # not at the top, since the ranks run this file without tests/ on their path

    environments = [{"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"} for rank in "01"]
    ranks = forks.run_together([__file__], environments, folder, forks.OPEN_MMLAB)
    console = "".join(rank.stdout + rank.stderr for rank in ranks)
    (folder / "console.txt").write_text(console, encoding="utf-8")
    assert [rank.returncode for rank in ranks] == [0, 0], console[-4000:]
    return folder


@pytest.mark.parametrize("faults", FAULTY_RANKS)
@pytest.mark.parametrize(("framework", "parallel"), SETUPS)
def test_ranks_end_with_the_correct_weights_and_their_own_reports(results, framework, parallel, faults):
    expected = torch.load(results / f"{framework}-{parallel}-stock.rank0.pt")
    assert not torch.equal(expected, nn.utils.parameters_to_vector(Net(False).parameters()))
    for rank in (0, 1):
        stem = f"{framework}-{parallel}-{faults}.rank{rank}"
        assert torch.equal(torch.load(results / f"{stem}.pt"), expected)
        findings = json.loads((results / f"{stem}.json").read_text(encoding="utf-8"))["findings"]
        culprits = [finding["culprit"]["source"].strip() for finding in findings]
        assert culprits == (["total += self.coarse(batch)"] if rank in FAULTY_RANKS[faults] else [])


def test_the_console_shows_each_runs_finding_once(results):
    faulty_runs = len(SETUPS) * sum(map(bool, FAULTY_RANKS.values()))
    assert (results / "console.txt").read_text(encoding="utf-8").count("[saved-tensor-mutated]") == faulty_runs


if __name__ == "__main__":
    run_rank(int(os.environ["RANK"]))
