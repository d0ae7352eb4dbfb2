"""What a job costs a process that never trains, as the CPU time of starting it."""

import os
import resource
import statistics
import subprocess
import sys

from gradsafe_plugins import Settings
from gradsafe_plugins.follow import children
from gradsafe_plugins.job import Job

LOADER = """
import resource, torch
used = lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
before = used()
list(torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="spawn"))
print(used() - before)
"""
COMMANDS = {
    "Python alone": ["-c", "pass"],
    "spawned DataLoader worker": ["-c", LOADER],
    "launcher": ["-m", "torch.distributed.run", "--help"],
    "any other that imports torch": ["-c", "import torch"],
}


def used():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def seconds(arguments, environment):
    before = used()
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return float(result.stdout) if LOADER in arguments else used() - before


def columns(rounds):
    """For each kind of process, the median ratio to its bare start in the same round, and the seconds that it adds."""
    job, inside = Job.open(Settings()), dict(os.environ)
    children.hand_on(job.ticket, inside)
    found = {}
    for label, arguments in COMMANDS.items():
        times = [[seconds(arguments, each) for each in (os.environ, os.environ, inside)] for _ in range(rounds)]
        found[label] = {
            row: f"{statistics.median(it[at] / it[0] for it in times):.2f} "
            f"({statistics.median(it[at] - it[0] for it in times):+.2f} s)"
            for at, row in ((1, "control"), (2, "job"))
        }
    job.close()
    return found
