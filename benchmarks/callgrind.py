"""Counts the instructions of an iteration with Valgrind's callgrind. No other load on the machine changes a count."""

import gc
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from modes import BARE, MODES, from_one_place, quieten, warm_up
from workloads import WORKLOADS

ITERATIONS = 20


def ratios(workload, names):
    """For each of these modes, the text of its ratio to a bare run."""
    with tempfile.TemporaryDirectory() as folder:
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={folder}/out"]
        subprocess.run([*callgrind, sys.executable, __file__, workload, "bare", *names], check=True)
        dumps = [Path(folder, f"out.{number + 1}").read_text() for number in range(len(names) + 1)]
    bare, *counts = (int(re.search(r"^totals: (\d+)", dump, re.MULTILINE)[1]) for dump in dumps)
    return {name: f"{count / bare:.2f}" for name, count in zip(names, counts)}


def _count(build, mode):
    """Under callgrind. Leaves one dump."""
    torch.manual_seed(0)
    iterate = from_one_place(build(torch.device("cpu"), mode.fault))
    with mode.context() as checker:
        warm_up(iterate, mode, checker)
        for _ in range(ITERATIONS):  # until Python has specialised the bytecode
            iterate()
        gc.collect()
        _control("--instr=on")
        for _ in range(ITERATIONS):
            iterate()
        _control("--instr=off")
        _control("--dump")


def _control(option):
    subprocess.run(["callgrind_control", option, str(os.getpid())], check=True, capture_output=True)


if __name__ == "__main__":
    quieten()
    for name in sys.argv[2:]:
        _count(WORKLOADS[sys.argv[1]].build, MODES.get(name, BARE))
