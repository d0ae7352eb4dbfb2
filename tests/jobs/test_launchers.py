"""Unedited scripts on two gloo ranks, started in each of the usual ways."""

import os
import signal
import subprocess
import sys

import forks
import pytest
import torch
from distributed.ranks import HUNG_AFTER_SECONDS, free_port, two_ranks
from jobs.lesson import HEADLINE, saved_in

from gradsafe_plugins.integrations.adapter import find_framework
from gradsafe_plugins.report.storage import read_report

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

# Each takes "faulty" or "corrected", and then what rank 1 does at its 25th step, if anything.
PROLOGUE = """
import os, sys, torch
from jobs.lesson import Net, batches, save, train_rank

FAULTY = sys.argv[1] == "faulty"

def after_step(rank, step):
    if step == 10:  # a forked worker, as in mmdet's evaluation, must keep off the rank's store
        worker = torch.multiprocessing.get_context("fork").Process(target=os.getpid)
        worker.start()
        worker.join()
        store = torch.distributed.distributed_c10d._get_default_store()
        assert store.add(f"gradsafe/roll/2/{rank}", 0) == ("GRADSAFE_JOB" in os.environ)
    if (rank, step) == (1, 24) and sys.argv[2:] == ["killed"]:
        os.kill(os.getpid(), 9)
    if (rank, step) == (1, 24) and sys.argv[2:] == ["stopped"]:
        Net(faulty=True)(batches()[0]).backward()

def work(rank):
    train_rank(rank, FAULTY, lambda step: after_step(rank, step))
"""
SCRIPTS = {
    "spawn": "if __name__ == '__main__':\n    torch.multiprocessing.spawn(work, nprocs=2)",
    "torchrun": "work(int(os.environ['RANK']))",
    "lightning": """
import pytorch_lightning as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(FAULTY)

    def training_step(self, batch, index):
        after_step(self.global_rank, index)
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

module = Module()
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(module, torch.utils.data.DataLoader(batches(count=60)))
save(module, trainer.global_rank)
""",
    "accelerate": """
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
assert accelerator.num_processes == 2
model = Net(FAULTY)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01))
for step, batch in enumerate(batches(accelerator.process_index)):
    with accelerator.accumulate(model):
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
    after_step(accelerator.process_index, step)
save(model, accelerator.process_index)
torch.distributed.barrier()
""",
}
FRAMEWORKS = {"lightning": "pytorch_lightning", "accelerate": "accelerate"}


@pytest.fixture
def launch(tmp_path, request):
    """Returns the folder, the exit status and the output. With `options` None, two forks run without gradsafe."""

    def launch(launcher, options, *arguments):
        if launcher in FRAMEWORKS and not find_framework(FRAMEWORKS[launcher]):
            pytest.skip(f"{launcher} is not installed")
        folder = tmp_path / arguments[0]
        folder.mkdir()
        script = SCRIPTS["torchrun" if options is None and launcher == "spawn" else launcher]
        (folder / "train.py").write_text(PROLOGUE + script, encoding="utf-8")
        if options is None:
            modules = forks.TRAINERS if launcher in FRAMEWORKS else ()
            return (folder, *two_ranks(["train.py", *arguments], folder, modules))
        installed = os.path.dirname(sys.executable)
        config = request.config.rootpath / "accelerate/two_processes.yaml"
        command = {
            "torchrun": [f"{installed}/torchrun", "--nproc_per_node=2", f"--master_port={free_port()}"],
            "accelerate": [f"{installed}/accelerate", "launch", f"--config_file={config}"],
        }.get(launcher, [])
        command += [f"--main_process_port={free_port()}"] * (launcher == "accelerate")
        command = [f"{installed}/gradsafe", "exec" if command else "run", "--report", "r.json", *options, *command]
        return (folder, *finish(start([*command, "train.py", *arguments], folder)))

    return launch


def start(command, folder, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return subprocess.Popen(command, cwd=folder, env={**os.environ, **environment}, start_new_session=True, **pipes)


def finish(process):
    """The pipe closes only when every process of the job has gone."""
    try:
        output, _ = process.communicate(timeout=HUNG_AFTER_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise AssertionError("a process of the job hung") from None
    return process.returncode, output


def reports_in(folder):
    return {path.name: read_report(path) for path in sorted(folder.glob("*.json"))}


@pytest.mark.parametrize("launcher", SCRIPTS)
def test_a_faulty_script_ends_with_the_corrected_ones_weights(launcher, launch):
    expected, status, output = launch(launcher, None, "corrected")
    assert status == 0, output
    folder, status, output = launch(launcher, [], "faulty")

    assert status == 0, output
    assert sorted(saved_in(folder)) == ["0", "1"]
    assert saved_in(folder) == saved_in(expected)
    assert (output.count(HEADLINE), output.count("gradients are exact")) == (1, 1), output
    verdicts = [line for line in output.splitlines() if line.startswith("gradsafe") and "go on" not in line]
    assert len(verdicts) == 1 and verdicts[0].endswith("in 2 processes; 1 error (1 repaired)"), output
    reports = reports_in(folder)
    assert list(reports) == ["r.rank0.json", "r.rank1.json"]
    assert [(it.ended, it.blind_spots, it.findings[0].count) for it in reports.values()] == [(True, [], 30)] * 2


@pytest.mark.parametrize("launcher", SCRIPTS)
@pytest.mark.parametrize("fate", ["stopped", "killed"])
def test_the_end_of_one_rank_ends_the_job_and_leaves_every_report(launcher, fate, launch):
    folder, status, output = launch(launcher, ["--on-violation", "raise"], "corrected", fate)
    assert status != 0 and "clean" not in output, output
    reports = reports_in(folder)
    assert list(reports) == ["r.rank0.json", "r.rank1.json"]
    assert all(report.checked.total_iterations >= (24 if report.ended else 1) for report in reports.values())
    second = reports["r.rank1.json"]
    assert [finding.outcome for finding in second.findings] == ["stopped"] * (fate == "stopped")
    assert fate == "stopped" or second.ended is False


@pytest.mark.parametrize(
    ("words", "gets_a_checker"),
    [
        ([os.path.join(os.path.dirname(sys.executable), "torchrun"), "--help"], False),
        ([sys.executable, "-m", "torch.distributed.launch", "--help"], False),
        ([sys.executable, "-c", "import torch"], True),
    ],
)
def test_a_launcher_gets_no_checker(words, gets_a_checker, gradsafe):
    imports = gradsafe("exec", *words, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert ("gradsafe_plugins.session.session" in imports) == gets_a_checker


@pytest.mark.preloaded
def test_ranks_sign_the_roll_of_each_group_that_they_make(write, gradsafe, tmp_path):
    write(
        "train.py",
        PROLOGUE
        + """
def trials(rank):
    for trial in range(6):
        os.makedirs(f"{trial}", exist_ok=True)
        os.chdir(f"{trial}")
        train_rank(rank, faulty=False)
        os.chdir("..")

torch.multiprocessing.start_processes(trials, nprocs=2, start_method="fork")
""",
    )
    result = gradsafe("run", "train.py", "corrected")
    assert result.stderr.endswith("in 2 processes; clean\n"), result.stderr


@pytest.mark.parametrize("script", ["faulty", "corrected"])
def test_beside_a_rank_without_gradsafe_nothing_is_exact_or_clean(script, write, gradsafe, tmp_path):
    write("train.py", PROLOGUE + SCRIPTS["torchrun"])
    checked = [sys.executable, "-m", "gradsafe_plugins", "run", "--report", "r.json"]
    commands = enumerate([checked, [sys.executable]])
    ranks = [start([*command, "train.py", script], tmp_path, RANK=str(rank)) for rank, command in commands]
    (status, output), _ = map(finish, ranks)

    assert status == 0, output
    for text in (output, gradsafe("report", "r.json").stdout):
        assert "1 of 2 ranks ran without gradsafe" in text
        assert "exact" not in text.replace(str(tmp_path), "") and "clean" not in text.replace(str(tmp_path), "")
        assert text.count(HEADLINE) == (script == "faulty")
