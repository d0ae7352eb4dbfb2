import contextlib
import os
import select
import subprocess
import sys

import pytest

from gradsafe_plugins import cli
from gradsafe_plugins.cli import fix

PROGRAM = """\
# coding: latin-1
import sys, torch
assert sys.argv[1:] == ["--write", "é"]
net = torch.nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for it in range(5):
\tprint("the program's own output")
\ty = net(torch.randn(8, 4)).sigmoid()
\ty[:, 0] = 0  # café
\topt.zero_grad()
\ty.sum().backward()
\topt.step()
""".replace("\n", "\r\n").encode("latin-1")
EDITED = PROGRAM.replace(b"\ty[:, 0]", b"\ty = y.clone()\r\n\ty[:, 0]")
ARGUMENTS = ["--write", "é"]


@pytest.fixture
def command(project, monkeypatch, capfdbinary):
    monkeypatch.setattr(fix, "Runner", lambda: contextlib.nullcontext(project.runner))

    def run(*words):
        status = cli.main(["fix", *words, *ARGUMENTS])
        output, messages = capfdbinary.readouterr()
        return status, output, messages.decode()

    return run


def test_standard_output_is_a_diff_and_nothing_else(project):
    path = project.write("my train.py", PROGRAM)
    done = subprocess.run([sys.executable, "-m", "gradsafe_plugins", "fix", path.name, *ARGUMENTS], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"will be run several times" in done.stderr.splitlines()[0]
    assert done.stdout.startswith(b"--- a/my train.py")
    assert path.read_bytes() == PROGRAM
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=done.stdout, check=True)
    assert path.read_bytes() == EDITED


def test_write_follows_a_link_and_a_second_fix_finds_nothing(project, command):
    path = project.write("real.py", PROGRAM)
    link = project.folder / "train.py"
    link.symlink_to(path)
    assert command("--write", "train.py")[0] == 0
    assert (path.read_bytes(), link.is_symlink()) == (EDITED, True)
    status, output, messages = command("--write", "train.py")
    assert (status, output) == (0, b"")
    assert "nothing to fix in 5 iterations" in messages


def test_an_installed_file_gets_a_diff_but_no_write(project, command):
    path = project.write("site-packages/train.py", PROGRAM)
    status, output, messages = command("--write", str(path))
    assert (status, path.read_bytes()) == (1, PROGRAM)
    assert b"+\ty = y.clone()" in output
    assert "installed package" in messages


def test_a_file_saved_during_the_proof_gets_a_diff_but_no_write(project, command, monkeypatch):
    path = project.write("train.py", PROGRAM)
    run = project.runner.run

    def save_meanwhile(trial):
        if not trial.checked:
            path.write_bytes(PROGRAM + b"# mine\r\n")
        return run(trial)

    monkeypatch.setattr(project.runner, "run", save_meanwhile)
    status, output, messages = command("--write", "train.py")
    assert (status, path.read_bytes()) == (1, PROGRAM + b"# mine\r\n")
    assert b"+\ty = y.clone()" in output
    assert "changed while" in messages


def test_without_a_proof_the_advice_is_given_in_words(project, command):
    unseeded = PROGRAM.replace(b"net = ", b"torch.seed(); net = ")
    path = project.write("train.py", unseeded)
    status, output, messages = command("--write", "train.py")
    assert (status, output, path.read_bytes()) == (1, b"", unseeded)
    assert "help:" in messages
    assert "already differ" in messages


def test_a_crash_shows_the_programs_output_as_text(project, command):
    project.write("train.py", "print('\\x1b[2Jloading')\nraise OSError('no data set')")
    status, _, messages = command("train.py")
    assert status == 1
    assert "loading" in messages and "OSError: no data set" in messages
    assert "\x1b" not in messages


def test_termination_ends_the_trial_too(project):
    os.mkfifo("alive")
    project.write("train.py", "import time\npipe = open('alive', 'w')\ntime.sleep(600)")
    process = subprocess.Popen([sys.executable, "-m", "gradsafe_plugins", "fix", "train.py"], stderr=subprocess.PIPE)
    with open("alive") as pipe:  # opens once the trial runs, and ends once it is gone
        process.terminate()
        assert b"interrupted" in process.communicate(timeout=120)[1]
        assert select.select([pipe], [], [], 60)[0]
        assert pipe.read() == ""


@pytest.mark.parametrize("option", [["--max-runs", "0"], ["--timeout", "nan"], ["--check-iters", "all"]])
def test_bad_limits_are_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["fix", *option, "train.py"])
    assert f"{option[0]}: must be" in capsys.readouterr().err
