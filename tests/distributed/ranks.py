"""Runs a script on two gloo ranks over loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import forks

HERE = Path(__file__).parent
HUNG_AFTER_SECONDS = 300


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _on_loopback():
    paths = [str(HERE.parent), *map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def python(arguments, folder):
    """Run Python in `folder`; returns the exit status and all output."""
    environment = {**os.environ, **_on_loopback()}
    environment.pop("MASTER_PORT", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=HUNG_AFTER_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its workers
            raise AssertionError(f"the ranks hung:\n{process.communicate()[0]}") from None
    return process.returncode, output


def torchrun(arguments, folder):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    return python([*launcher, f"--master_port={free_port()}", *arguments], folder)


def forked(arguments, folder, modules=(), environments=({},)):
    """Do what `python` does, in a fork for each of `environments`. The status is 0 only if each one's is."""
    results = forks.run_together(arguments, [{**_on_loopback(), **added} for added in environments], folder, modules)
    status = next((result.returncode for result in results if result.returncode), 0)
    return status, "".join(result.stdout + result.stderr for result in results)


def two_ranks(arguments, folder, modules=()):
    """Do what `torchrun` does with two forks, for a test that is not about how ranks start."""
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}
    job["MASTER_PORT"] = free_port()
    return forked(arguments, folder, modules, [{**job, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"])


def per_rank(folder, name):
    """The contents of NAME.rank0.json and NAME.rank1.json."""
    return [json.loads((folder / f"{name}.rank{rank}.json").read_text(encoding="utf-8")) for rank in (0, 1)]


def rules_per_rank(folder, name):
    return [[finding["rule"] for finding in report["findings"]] for report in per_rank(folder, name)]
