"""`gradsafe exec` stands between a shell and a command, and neither should be able to tell."""

import os
import signal
import subprocess
import sys
import time
import venv

import pytest

from gradsafe_plugins.job.process import ignores_environment
from gradsafe_plugins.report.storage import read_report

NOTHING_CHECKED = "gradsafe: nothing was checked, because no backward ran while checking was on\n"
EXEC = [sys.executable, "-m", "gradsafe_plugins", "exec"]

# Counts the signals that it gets before a line comes on its standard input.
LISTENER = """
import os, signal, sys
got = []
def hear(number, frame):
    got.append(number)
    os.write(1, b"heard\\n")
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, hear)
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(40 + len(got)))
os.write(1, b"ready\\n")
sys.stdin.readline()
"""


def start(tmp_path, *command, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([*EXEC, *command], cwd=tmp_path, start_new_session=True, text=True, **pipes, **options)


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 0", 0), ("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -KILL $$", -signal.SIGKILL)],
)
def test_the_status_passes_through_and_nothing_is_left(script, status, gradsafe, tmp_path):
    result = gradsafe("exec", "sh", "-c", script)
    assert (result.returncode, result.stderr) == (status, NOTHING_CHECKED)
    assert list((tmp_path / "tmp").iterdir()) == []


def test_arguments_stay_text(gradsafe):
    words = ["--strict", "a b", "$(echo x)", "--", "", "é;", "-h"]
    assert gradsafe("exec", "--", "printf", "[%s]", *words).stdout == "".join(f"[{word}]" for word in words)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_arrives_once(send, number, tmp_path):
    with start(tmp_path, sys.executable, "-c", LISTENER) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, number)
        assert job.stdout.readline() == "heard\n"
        time.sleep(0.5)  # for a second one, if it comes
        job.send_signal(signal.SIGUSR2)
        assert job.wait(60) == 41
        assert job.stderr.read() == NOTHING_CHECKED


def test_an_ignored_signal_stays_ignored(tmp_path):
    ignore = lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)  # noqa: E731
    with start(tmp_path, "sh", "-c", "kill -HUP $$; echo alive", preexec_fn=ignore) as job:
        assert job.communicate(timeout=60)[0] == "alive\n"


def test_killing_gradsafe_ends_the_command(tmp_path):
    with start(tmp_path, sys.executable, "-uc", "import time; print('ready'); time.sleep(600)") as job:
        assert job.stdout.readline() == "ready\n"
        job.kill()
        assert job.communicate(timeout=60) == (
            "",
            "",
        )  # the pipes close only when every process that holds them has gone
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name what to run"),
        (["no-such-launcher"], "cannot run 'no-such-launcher': No such file"),
        (["train.py"], "gradsafe run train.py"),
        (["--check-iters", "0", "true"], "a positive whole number"),
        (["--report", "go.sh", "sh", "go.sh"], "would overwrite a program"),
    ],
)
def test_bad_input_fails_before_the_command_starts(words, message, write, gradsafe, tmp_path):
    write("train.py", "print('started')")
    write("go.sh", "echo started")
    result = gradsafe("exec", *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("has_own", [False, True])
def test_a_python_starts_as_it_would_and_loads_little(has_own, write, python, gradsafe, tmp_path):
    if has_own:
        write("site é/sitecustomize.py", "print('the user\\'s own')")
    write(
        "probe.py",
        """
        import sys
        print(sys.path, getattr(sys.modules.get("sitecustomize"), "__file__", None))
        print({"torch", "gradsafe_plugins.job.folder", "gradsafe_plugins.report"} & set(sys.modules))
        """,
    )
    environment = {"PYTHONPATH": str(tmp_path / "site é")}
    bare, ours = python("probe.py", env=environment), gradsafe("exec", sys.executable, "probe.py", env=environment)
    assert ours.stdout == "the user's own\n" * has_own + bare.stdout  # the first is gradsafe's own start
    assert ("the user's own" in bare.stdout) == has_own
    assert ours.stderr == NOTHING_CHECKED


def test_an_error_in_the_users_sitecustomize_is_shown(write, gradsafe, tmp_path):
    write("site/sitecustomize.py", "import absent_module")
    command = f"PYTHONPATH=$PYTHONPATH:site {sys.executable} -c 'import sys; print(sorted(sys.modules))'"
    result = gradsafe("exec", "sh", "-c", command)
    assert "absent_module" in result.stderr
    assert "gradsafe_plugins.job.process" in result.stdout


def test_a_python_without_gradsafe_runs_in_silence_and_is_a_blind_spot_if_it_imports_torch(write, gradsafe, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write("torch.py", "")
    other = tmp_path / "bare/bin/python"
    result = gradsafe("exec", other, "-c", "print('hello')")
    assert (result.stdout, result.stderr) == ("hello\n", NOTHING_CHECKED)
    result = gradsafe("exec", "--report", "r.json", other, "-c", "import torch")
    (spot,) = read_report(tmp_path / "r.json").blind_spots
    assert "without gradsafe" in spot and spot.replace(".../python", str(other)) in result.stderr


def test_an_isolated_python_is_a_blind_spot(write, gradsafe):
    write("child.py", "")
    write("train.py", "import subprocess, sys; subprocess.run([sys.executable, '-I', 'child.py'])")
    assert "started with -I" in gradsafe("run", "train.py").stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("python -I a.py", True),
        ("/bin/python3.9 -uE -m a", True),
        ("python -Im a", True),
        ("python -W ignore -S a.py", True),
        ("python a.py -I", False),
        ("python -m a -E", False),
        ("python -Wignore::ImportWarning -X Importtime Eval.py", False),
        ("python -I -c pass", False),
        ("grep -E a", False),
    ],
)
def test_which_commands_ignore_the_environment(words, expected):
    assert ignores_environment(words.split()) is expected


def test_a_command_inside_a_job_joins_it(write, gradsafe, tmp_path):
    write("probe.py", "import json, os; print(json.loads(os.environ['GRADSAFE_JOB'])['settings'])")
    inner = [*EXEC, "--check-iters", "3", "--strict", *EXEC[:-1], "run", "--no-always-on", "probe.py"]
    result = gradsafe("exec", "--check-iters", "5", *inner)
    assert all(text in result.stdout for text in ("'check_iters': 5", "'strict': True", "'always_on': False"))
    assert result.stderr == NOTHING_CHECKED
