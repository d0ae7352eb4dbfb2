"""Several machines that share a folder, each with its own `gradsafe exec`."""

import os
import subprocess
import sys

import pytest
import torch
from distributed.ranks import HUNG_AFTER_SECONDS, free_port
from jobs.lesson import HEADLINE

from gradsafe_plugins.report.job_files import read_job

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")

ELASTIC = """
    import os, sys, torch
    from pathlib import Path
    from jobs.lesson import Net, train

    rank, fails = int(os.environ["RANK"]), sys.argv[1:] == ["fails"] and not os.path.exists("failed")
    store = Path(f"store-{fails}").absolute().as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train(torch.nn.parallel.DistributedDataParallel(Net(faulty=fails and rank == 1)), rank)
    Path("failed").touch()
    torch.distributed.barrier()
    os._exit(1) if fails else torch.distributed.destroy_process_group()
"""


def on_two_machines(folder, *arguments):
    """Return the last line that each prints."""
    for store in folder.glob("store-*"):  # an earlier job's would give the ranks addresses that are gone
        store.unlink()
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1", *rendezvous]
    command = [sys.executable, "-m", "gradsafe_plugins", "exec", "--report", "r.json", *torchrun]
    agents = [
        subprocess.Popen(
            [*command, f"--rdzv-conf=is_host={machine == 0}", "train.py", *arguments],
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        for machine in range(2)
    ]
    try:
        outputs = [agent.communicate(timeout=HUNG_AFTER_SECONDS)[1] for agent in agents]
    finally:
        for agent in agents:
            agent.kill()
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    return [output.splitlines()[-1] for output in outputs]


def test_two_agents_keep_the_finding_from_before_a_restart(write, gradsafe, tmp_path):
    write("train.py", ELASTIC)
    lines = on_two_machines(tmp_path, "fails")
    assert not any("no report from" in line for line in lines)
    reports = read_job(str(tmp_path / "r.json")).values()
    assert sorted((report.rank, report.ended) for report in reports) == [(0, False), (0, True), (1, False), (1, True)]
    merged = gradsafe("report", "r.json", "--fail-on", "error")
    assert (merged.returncode, merged.stdout.count(HEADLINE)) == (1, 2)  # the finding, and the gate's reason

    # The next job is not held to account for that one.
    assert all(line.endswith("in 1 of 2 ranks; clean") for line in on_two_machines(tmp_path))
    merged = gradsafe("report", "r.json", "--fail-on", "error")
    assert merged.returncode == 0 and merged.stdout.endswith("; clean\n")


@pytest.mark.preloaded
def test_a_requeued_job_keeps_its_first_attempt(write, gradsafe, tmp_path):
    write("train.py", "import os\nfrom jobs.lesson import *\ntrain(Net(os.environ['SLURM_RESTART_COUNT'] == '0'))")
    for count in "01":
        assert gradsafe("run", "--report", "r.json", "train.py", env={"SLURM_RESTART_COUNT": count}).returncode == 0
    assert sorted(path.name for path in tmp_path.glob("r.*")) == ["r.attempt1.json", "r.json"]
    assert HEADLINE in gradsafe("report", "r.json").stdout


def test_a_rank_of_this_machine_that_never_trains_is_missed(write, gradsafe):
    write("train.py", "import os\nfrom jobs.lesson import *\nif os.environ['RANK'] == '2': train(Net(False))")
    script = f"RANK=2 {sys.executable} train.py; RANK=3 {sys.executable} train.py"
    result = gradsafe("exec", "sh", "-c", script, env={"WORLD_SIZE": "4"})
    assert result.stderr.endswith("in 1 of 4 ranks; no findings; 1 blind spot (no report from 1 of 4 ranks)\n")


@pytest.mark.parametrize(("flags", "shown"), [("", HEADLINE), ("-E", "a Python was started with -I, -E or -S")])
def test_a_stage_that_replaces_pythonpath_is_checked_or_a_blind_spot(flags, shown, write, gradsafe):
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    write("train.py", f"import sys\nsys.path += {paths}\nfrom jobs.lesson import *\ntrain(Net(True))\nprint(sys.path)")
    result = gradsafe("exec", "--fail-on", "error", "sh", "-c", f"PYTHONPATH=. {sys.executable} {flags} train.py")
    assert result.returncode == 1 and shown in result.stderr and "boot" not in result.stdout
