"""SyncBatchNorm on two ranks that share the GPU, and FSDP as Lightning and Accelerate set it up on one."""

import json
import sys
from pathlib import Path

import pytest
import torch

from gradsafe_plugins.integrations.adapter import find_framework
from gradsafe_plugins.report.job_files import read_job

PROLOGUE = """
import json, os, sys, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Sequential(nn.Linear(4, 8), norm(8)), nn.Linear(8, 1)

    def forward(self, x):
        h = self.first(x).tanh()
        return self.last(h.mul_(2) if "faulty" in sys.argv else h * 2).square().mean()

RANK = int(os.environ["RANK"])
batches = torch.randn(8, 16, 4, generator=torch.Generator().manual_seed(RANK))
losses = []

def train(model, optimizer, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch.to(DEVICE))
        backward(loss)
        optimizer.step()
        losses.append(loss.item())
"""
PROGRAMS = {
    "SyncBatchNorm": """
torch.distributed.init_process_group("gloo")  # NCCL refuses two ranks on one GPU
model = nn.parallel.DistributedDataParallel(Net(nn.SyncBatchNorm).to(DEVICE))
train(model, torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "accelerate": """
from accelerate import Accelerator, FullyShardedDataParallelPlugin

os.environ["ACCELERATE_USE_FSDP"] = "true"
accelerator, model = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(use_orig_params=True)), Net()
assert accelerator.distributed_type == "FSDP"
train(*accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1)), accelerator.backward)
""",
    "pytorch_lightning": """
import pytorch_lightning as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, index):
        loss = self.net(batch)
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
pl.Trainer(accelerator="cuda", devices=1, strategy="fsdp", max_epochs=1, **quiet).fit(Module(), list(batches))
""",
}
EPILOGUE = "\nwith open(f'losses{RANK}.json', 'w') as file:\n    json.dump(losses, file)\n"


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_untouched_when_correct_and_repaired_when_not(name, device, write, python, tmp_path):
    if name != "SyncBatchNorm" and not find_framework(name):
        pytest.skip(f"{name} is not installed")
    write("train.py", f"DEVICE = {str(device)!r}{PROLOGUE}{PROGRAMS[name]}{EPILOGUE}")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={2 if name == 'SyncBatchNorm' else 1}",
    ]
    checked = ["-m", "gradsafe_plugins", "exec", "--check-iters=3", "--report=r.json", sys.executable]

    def losses(*words):
        result = python(*words, env={"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
        assert result.returncode == 0, result.stderr
        return json.loads(Path(tmp_path, "losses0.json").read_text())

    def outcomes():
        reports = read_job(str(tmp_path / "r.json")).values()
        return {(finding.rule, finding.outcome) for report in reports for finding in report.findings}

    expected = losses(*torchrun, "train.py")
    assert len(expected) == 8
    assert (losses(*checked, *torchrun, "train.py"), outcomes()) == (expected, set())
    assert losses(*checked, *torchrun, "train.py", "faulty") == pytest.approx(expected, rel=1e-5)
    assert outcomes() == {("saved-tensor-mutated", "repaired")}
