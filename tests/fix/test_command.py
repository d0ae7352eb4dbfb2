import contextlib
import os
import select
import signal
import subprocess
import sys

import pytest
import torch
from disk import files_in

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
    project.runner.scratch.reset()
    project.runner.scratch.touched.clear()  # by earlier tests
    monkeypatch.setattr(fix, "Runner", lambda: contextlib.nullcontext(project.runner))

    def run(*words):
        status = cli.main(["fix", *words, *ARGUMENTS])
        output, messages = capfdbinary.readouterr()
        return status, output, messages.decode()

    return run


def test_standard_output_is_a_diff_and_nothing_else(project):
    path = project.write("my train.py", PROGRAM)
    with open("fix.diff", "wb") as output, open("fix.log", "wb") as messages:
        words = [sys.executable, "-m", "gradsafe_plugins", "fix", path.name, *ARGUMENTS]
        status = subprocess.call(words, stdout=output, stderr=messages)
    output, messages = ((project.folder / name).read_bytes() for name in ("fix.diff", "fix.log"))
    assert status == 0 and b"changed on the disk" not in messages, messages
    assert b"will be run several times" in messages.splitlines()[0]
    assert output.startswith(b"--- a/my train.py")
    assert path.read_bytes() == PROGRAM
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], input=output, check=True)
    assert path.read_bytes() == EDITED


def test_write_follows_a_link_and_a_second_fix_finds_nothing(project, command):
    path = project.write("real.py", PROGRAM)
    link = project.folder / "train.py"
    link.symlink_to(path)
    status, _, messages = command("--write", "train.py")
    assert status == 0 and "changed on the disk" not in messages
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


def test_termination_ends_the_trial_and_removes_its_files(project, tmp_path_factory):
    os.mkfifo("alive")
    program = "import os, time\nopen('log', 'w')\nos.system('echo > escaped')\n"
    project.write("train.py", program + "pipe = open('alive', 'w')\ntime.sleep(600)")
    temporary = tmp_path_factory.mktemp("temporary")
    words = [sys.executable, "-m", "gradsafe_plugins", "fix", "train.py"]
    process = subprocess.Popen(words, stderr=subprocess.PIPE, env={**os.environ, "TMPDIR": str(temporary)})
    with open("alive") as pipe:  # opens once the trial runs, and ends once it is gone
        assert list(temporary.glob("gradsafe-fix-*"))
        process.terminate()
        messages = process.communicate(timeout=120)[1]
        assert b"interrupted" in messages and b"created: escaped" in messages
        assert select.select([pipe], [], [], 60)[0]
        assert pipe.read() == ""
    assert not list(temporary.glob("gradsafe-fix-*"))
    assert sorted(os.listdir()) == ["alive", "escaped", "train.py"]


def test_termination_during_write_is_undone(project, command, monkeypatch):
    path = project.write("train.py", PROGRAM)
    replace = os.replace

    def replace_and_terminate(*paths):
        replace(*paths)
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(os, "replace", replace_and_terminate)
    status, _, messages = command("--write", "train.py")
    assert (status, path.read_bytes(), os.listdir()) == (130, PROGRAM, ["train.py"])
    assert messages.endswith("interrupted\n")


RESUMING = """\
import os, torch
net = torch.nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), 0.1)
if os.path.exists("last.pt"):
    net.load_state_dict(torch.load("last.pt"))
for it in range(5):
    h = net(torch.randn(8, 4)).sigmoid()
    h *= 2
    opt.zero_grad()
    h.sum().backward()
    opt.step()
    torch.save(net.state_dict(), "last.pt")
"""


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_script_that_resumes_gets_its_diff_and_keeps_its_checkpoint(project, command, has_checkpoint):
    project.write("train.py", RESUMING)
    if has_checkpoint:
        torch.save(torch.nn.Linear(4, 4).state_dict(), "last.pt")
    before = files_in(project.folder)
    status, output, messages = command("train.py")
    assert (status, files_in(project.folder)) == (0, before)
    assert b"-    h *= 2" in output and "changed on the disk" not in messages


def test_files_that_another_program_changed_are_named(project, command, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere").resolve()
    escape = f"""\
os.makedirs({str(elsewhere)!r}, exist_ok=True)
os.system("echo >> count; echo > {elsewhere}/log; find . -name 'old*' -delete")
torch.manual_seed(os.path.getsize("count"))
net = """
    project.write("train.py", RESUMING.replace("net = ", escape))
    project.write("data/old\x1b", "")
    status, _, messages = command("train.py")
    assert status == 1 and "already differ" in messages and "the likely reason" in messages
    assert "3 files changed" in messages and "\x1b" not in messages
    assert all(line in messages for line in ("created: count", f"changed: {elsewhere}/log", "deleted: data/old"))


@pytest.mark.parametrize("option", [["--max-runs", "0"], ["--timeout", "nan"], ["--check-iters", "all"]])
def test_bad_limits_are_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["fix", *option, "train.py"])
    assert f"{option[0]}: must be" in capsys.readouterr().err


def test_the_projects_ignore_list_applies(project, command):
    program = PROGRAM.replace(b"\topt.zero_grad()\r\n", b"")
    project.write("train.py", program)
    project.write("pyproject.toml", '[tool.gradsafe]\nignore = ["missing-zero-grad"]\nfail_on = "warning"\n')
    status, output, _ = command("train.py")
    assert status == 0 and b"+\ty = y.clone()" in output
    status, output, messages = command("--no-config", "train.py")
    assert (status, output) == (1, b"") and "--ignore missing-zero-grad" in messages
