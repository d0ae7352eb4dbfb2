import contextlib
import os
import signal
import subprocess
import sys

import pytest
from disk import files_in

from gradsafe_plugins import cli
from gradsafe_plugins.cli import fix
from gradsafe_plugins.fix.files import unified_diff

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
EDITED = PROGRAM.replace(b".sigmoid()", b".sigmoid().clone()")
SHORTER = PROGRAM.replace(b"\ty[:, 0]", b"\ty = y.clone()\r\n\ty[:, 0]")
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
    with open("fix.diff", "wb") as output, open("fix.log", "wb") as messages:
        words = [sys.executable, "-m", "gradsafe_plugins", "fix", path.name, *ARGUMENTS]
        status = subprocess.call(words, stdout=output, stderr=messages)
    output, messages = ((project.folder / name).read_bytes() for name in ("fix.diff", "fix.log"))
    assert status == 0, messages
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
    assert (status, path.read_bytes(), link.is_symlink()) == (0, EDITED, True), messages
    status, output, messages = command("--write", "train.py")
    assert (status, output) == (0, b"")
    assert "nothing to fix in 5 iterations" in messages


def test_an_installed_file_gets_a_diff_but_no_write(project, command):
    path = project.write("site-packages/train.py", PROGRAM)
    status, output, messages = command("--write", str(path))
    assert (status, path.read_bytes()) == (1, PROGRAM)
    assert b".clone()" in output
    assert "installed package" in messages


def test_a_file_saved_during_the_runs_gets_a_diff_but_no_write(project, command, monkeypatch):
    path = project.write("train.py", PROGRAM)
    run = project.runner.run

    def save_meanwhile(trial):
        if not trial.checked:
            path.write_bytes(PROGRAM + b"# mine\r\n")
        return run(trial)

    monkeypatch.setattr(project.runner, "run", save_meanwhile)
    status, output, messages = command("--write", "train.py")
    assert (status, path.read_bytes()) == (1, PROGRAM + b"# mine\r\n")
    assert b".clone()" in output
    assert "changed while" in messages


def test_without_an_edit_the_advice_is_given_in_words(project, command):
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


def test_an_alternative_is_listed_with_its_assumption_and_can_be_picked(project, command):
    path = project.write("train.py", PROGRAM)
    status, output, messages = command("--write", "--pick", "9", "train.py")
    assert (status, output, path.read_bytes()) == (1, b"", PROGRAM)
    assert "  1. train.py:9: clone y before the write\n" in messages
    assert "It assumes that nothing else holds `y` and expects to see it change.\n" in messages
    assert "--pick 9 was given, but the runs found 1 alternative" in messages
    status, output, messages = command("--write", "--pick", "1", "train.py")
    assert (status, path.read_bytes()) == (0, SHORTER) and b"+\ty = y.clone()" in output
    assert "alternative 1 matched" in messages and "It assumes that" in messages and "edit is safe" not in messages


def own_diff(project, edited):
    path = project.write("train.py", PROGRAM)
    project.write("mine.diff", unified_diff({str(path): (PROGRAM, edited)}, str(project.folder)))
    return path


@pytest.mark.parametrize("is_applied", [False, True])
def test_check_accepts_a_right_edit(project, command, is_applied):
    path = own_diff(project, SHORTER)
    path.write_bytes(SHORTER if is_applied else PROGRAM)
    before = files_in(project.folder)
    status, output, messages = command("--check", "mine.diff", "train.py")
    assert (status, output, files_in(project.folder)) == (0, b"", before), messages
    assert "your edit matches the repaired run for 5 iterations" in messages


def test_check_says_how_far_off_a_pasted_fix_is(project, command):
    own_diff(project, PROGRAM.replace(b"y[:, 0] = 0", b"y.data[:, 0] = 0").replace(b"y.sum()", b"(y * 1.5).sum()"))
    status, _, messages = command("--check", "mine.diff", "train.py")
    assert status == 1 and "your edit does not match the repaired run" in messages
    assert "the gradient for opt was 50% off the repaired run's in iteration 0" in messages
    assert "with your edit, the program has the saved-tensor-mutated finding" in messages
    assert "leaves no fault" not in messages


def test_check_tells_an_edit_that_only_trains_differently_from_one_that_leaves_a_fault(project, command):
    own_diff(project, PROGRAM.replace(b"y[:, 0] = 0", b"y = y * 1.5"))
    status, _, messages = command("--check", "mine.diff", "train.py")
    assert status == 1 and "your edit leaves no fault, but trains differently" in messages


def test_check_shows_the_error_that_an_edit_leaves(project, command):
    own_diff(project, PROGRAM.replace(b"y[:, 0] = 0", b"y[:, :1] = 0"))
    status, _, messages = command("--check", "mine.diff", "train.py")
    assert status == 1 and "does not match the repaired run: it raised RuntimeError: one of the variables" in messages


@pytest.mark.parametrize(
    ("contents", "options", "reason"),
    [
        (None, [], "--check needs mine.diff: No such file"),
        (b"no diff at all", [], "cannot check mine.diff"),
        (b"--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-a\n+b\n", [], "it fits the files neither"),
        (b"", ["--write"], "neither --write nor --pick"),
    ],
)
def test_check_names_what_is_wrong_with_its_input(project, command, contents, options, reason):
    project.write("train.py", PROGRAM)
    if contents is not None:
        project.write("mine.diff", contents)
    status, _, messages = command("--check", "mine.diff", *options, "train.py")
    assert status == 2 and reason in messages


@pytest.mark.parametrize(
    "option", [["--max-runs", "0"], ["--timeout", "nan"], ["--check-iters", "all"], ["--pick", "0"]]
)
def test_bad_limits_are_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["fix", *option, "train.py"])
    assert f"{option[0]}: must be" in capsys.readouterr().err


def test_the_projects_ignore_list_applies(project, command):
    program = PROGRAM.replace(b"\topt.zero_grad()\r\n", b"")
    project.write("train.py", program)
    project.write("pyproject.toml", '[tool.gradsafe]\nignore = ["missing-zero-grad"]\nfail_on = "warning"\n')
    status, output, _ = command("train.py")
    assert status == 0 and b".clone()" in output
    status, output, messages = command("--no-config", "train.py")
    assert status == 1 and b".clone()" in output and "--ignore missing-zero-grad" in messages
