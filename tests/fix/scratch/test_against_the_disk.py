"""Random file operations give the same results and errors under the layer as on the disk."""

import subprocess
import sys
from pathlib import Path

from disk import files_in

from gradsafe_plugins.fix.scratch.folder import ScratchFolder

SCRIPT = Path(__file__).with_name("random_operations.py")
SAMPLES = 80


def test_random_operations_agree_and_leave_the_disk_alone(tmp_path):
    def run(action, *scratch):
        words = [sys.executable, SCRIPT, action, tmp_path.resolve(), "0", str(SAMPLES), *scratch]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()

    run("make")
    before = files_in(tmp_path)
    scratch = ScratchFolder()
    try:
        under_layer = run("run", scratch.path)
    finally:
        scratch.remove()
    assert files_in(tmp_path) == before

    on_disk = run("run")
    assert files_in(tmp_path) != before
    assert len(under_layer) == len(on_disk) > SAMPLES
    assert next(((ours, real) for ours, real in zip(under_layer, on_disk) if ours != real), None) is None
