"""However a trial ends, the runner says how, and leaves nothing of it behind."""

import os
import tempfile

import pytest

from gradsafe_plugins.fix.containment import LANDLOCK, NAMESPACES, NOTHING
from gradsafe_plugins.fix.runner import Runner

every_way = pytest.mark.parametrize("way", [NAMESPACES, LANDLOCK, NOTHING])

FAULTY = """
    import os, torch
    os.remove("kept")
    h = torch.ones(3, requires_grad=True).sigmoid()
    h += 1
    h.sum().backward()
    """


@every_way
def test_a_spawned_trial_is_contained_and_names_the_real_file(own_machine, monkeypatch):
    own_machine.write("kept")
    script = own_machine.write("train.py", FAULTY)
    monkeypatch.setattr(tempfile, "tempdir", str(own_machine.temporary))
    with own_machine.unharmed(), Runner(fork=False) as runner:
        outcome = runner.run(own_machine.trial())
    assert not outcome.failure, outcome.output
    assert [(finding.culprit.file, finding.culprit.line) for finding in outcome.report.findings] == [(str(script), 5)]


@every_way
@pytest.mark.parametrize(
    "ending, seconds, failure",
    [
        ("pass", 600, ""),
        ("os._exit(3)", 600, "it exited with status 3"),
        ("os.kill(os.getpid(), 9)", 600, "it died of signal 9"),
        ("time.sleep(600)", 1, "it was still running after 1 s; --timeout allows more"),
    ],
)
def test_a_trial_takes_its_processes_with_it(own_machine, shared_runner, ending, seconds, failure):
    daemon = ["sh", "-c", "sleep 600; :", str(own_machine.top)]
    program = f"import os, subprocess, time\nsubprocess.Popen({daemon!r}, start_new_session=True)\n{ending}"
    own_machine.write("train.py", program)
    with own_machine.unharmed():
        assert shared_runner.run(own_machine.trial(seconds=seconds)).failure == failure


@pytest.mark.parametrize("way", [NOTHING])
def test_a_project_that_is_too_large_to_copy_is_refused(own_machine, shared_runner):
    own_machine.write("train.py", "")
    os.truncate(own_machine.write("data"), 3 * 10**9)  # takes no room
    assert "too much to copy" in shared_runner.run(own_machine.trial()).failure
