"""What `pytest --gradsafe` adds to the CPU time of a test, and of a run."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from start_up import used

HERE = Path(__file__).parent
PYTEST = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-pgradsafe_plugins.pytest_plugin"]


def pytest(*words):
    """The seconds of each kind of test, and of the whole process."""
    before, environment = used(), {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [*PYTEST, "-pplugin_suite", *words]
    result = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1]), used() - before


def seconds(*flags):
    by_kind, _ = pytest(*flags, "plugin_suite.py")
    _, whole_run = pytest(*flags, "plugin_suite.py::test_forward[0]")
    return {**{name[len("test_") :].replace("_", " "): time for name, time in by_kind.items()}, "once a run": whole_run}


def columns(rounds):
    """For each kind of test, the median difference from the bare run of the same round."""
    runs = [(seconds(), seconds(), seconds("--gradsafe")) for _ in range(rounds)]
    return {
        kind: {
            row: f"{1000 * statistics.median(run[at][kind] - run[0][kind] for run in runs):+,.1f}"
            for at, row in ((1, "control"), (2, "plugin"))
        }
        for kind in runs[0][0]
    }
