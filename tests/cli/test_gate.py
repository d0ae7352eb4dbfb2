"""`--fail-on`, `--baseline` and pyproject.toml, on `run` and `exec`."""

import argparse
import sys

import pytest

from gradsafe_plugins import Settings
from gradsafe_plugins.cli import main, options
from gradsafe_plugins.explanations import explanation_of
from gradsafe_plugins.job.config import add_settings, project_settings
from gradsafe_plugins.report.storage import read_report

FAULTY = explanation_of("saved-tensor-mutated").wrong
EMPTY_REPORT = '{"schema": 1, "findings": []}'
NOTHING_CHECKED = "gradsafe: failed (fail on error), because nothing was checked\n"


@pytest.fixture(autouse=True)
def in_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.preloaded
def test_a_fault_fails_the_finished_run_until_the_baseline_lists_it(write, gradsafe, tmp_path):
    write("train.py", FAULTY + "print('finished')")
    first = gradsafe("run", "--fail-on", "error", "--report", "baseline.json", "train.py")
    assert (first.returncode, first.stdout.split()[-1]) == (1, "finished")
    summary, reason, place = first.stderr.splitlines()[-3:]
    assert summary.endswith("1 error (1 repaired)")
    assert reason == "gradsafe: failed (fail on error), because of 1 finding:"
    assert place.startswith("  error[saved-tensor-mutated] at train.py:")

    write("pyproject.toml", '[tool.gradsafe]\nfail_on = "warning"\nbaseline = "baseline.json"\non_violation = "raise"')
    second = gradsafe("exec", "--report", "new.json", "sh", "-c", f"cd / && {sys.executable} {tmp_path}/train.py")
    assert second.returncode == 0, second.stderr
    assert second.stderr.endswith("1 error (1 repaired), 1 known from the baseline\n")
    assert [finding.known for finding in read_report("new.json").findings] == [True]


def test_a_command_inside_a_job_answers_for_its_own_processes(write, gradsafe):
    write("train.py", FAULTY)
    inner = f"{sys.executable} -m gradsafe_plugins"
    script = f"{inner} run --fail-on error train.py; echo status $?; {inner} exec --fail-on error true; echo status $?"
    result = gradsafe("exec", "--fail-on", "error", "sh", "-c", script)
    assert (result.returncode, result.stdout.count("status 1")) == (1, 2)
    assert result.stderr.count("because of 1 finding") == 2 and result.stderr.count(NOTHING_CHECKED) == 1


@pytest.mark.preloaded
def test_a_program_that_restarts_itself_or_skips_its_exit_handlers_still_meets_the_gate(write, gradsafe):
    write("quit.py", "import os\nos._exit(0)")
    write("train.py", FAULTY + "import os, sys\nos.execlp(sys.executable, sys.executable, 'quit.py')")
    result = gradsafe("run", "--fail-on", "error", "train.py")
    assert result.returncode == 1 and "because of 1 finding" in result.stderr
    assert result.stderr.count("overwritten before backward") == 1


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 1), ("os._exit(7)", 7), ("sys.exit(256)", 1)])
def test_the_gate_holds_however_the_program_ends(ending, status, write, gradsafe):
    write("idle.py", f"import os, pickle, sys\npickle.dumps(os._exit)\n{ending}")
    result = gradsafe("run", "--fail-on", "error", "idle.py")
    assert (result.returncode, result.stderr.endswith(NOTHING_CHECKED)) == (status, status == 1)


@pytest.mark.parametrize("command", [["run"], ["exec", sys.executable]])
def test_nothing_checked_fails_and_a_programs_own_status_is_kept(command, write, gradsafe):
    write("idle.py", "import sys\nsys.exit(int(sys.argv[1]))")
    gated = [command[0], "--fail-on", "error", *command[1:], "idle.py"]
    result = gradsafe(*gated, 0)
    assert result.returncode == 1 and result.stderr.endswith(NOTHING_CHECKED)
    assert gradsafe(*gated, 7).returncode == 7
    assert gradsafe(*command, "idle.py", 0).returncode == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--baseline cut.json", "the baseline cannot be used: cannot read the report 'cut.json': it is damaged"),
        ("--baseline none.json", "No such file"),
        ("--baseline b.json --report ./b.json", "make a new baseline with --no-baseline"),
        ("--baseline r.rank0.json --report r.json", "would replace the baseline"),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused_before_the_program_starts(flags, cause, write, gradsafe):
    write("train.py", "print('started')")
    write("cut.json", EMPTY_REPORT[:-2])
    write("b.json", EMPTY_REPORT)
    write("r.rank0.json", EMPTY_REPORT)
    result = gradsafe("run", *flags.split(), "train.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def chosen(flags):
    parser = argparse.ArgumentParser()
    add_settings(parser)
    return options.chosen_values(parser.parse_args(flags.split()))


def test_flags_win_also_with_the_default_value(write):
    table = {
        "check_iters": 5,
        "on_violation": "raise",
        "strict": True,
        "always_on": False,
        "max_copy_mb": 1,
        "fail_on": "error",
    }
    lines = [f"{key} = {value!r}".lower() for key, value in table.items()]
    write("pyproject.toml", "\n".join(["[tool.gradsafe]", *lines, 'baseline = "/b"', 'ignore = ["stale-graph"]']))
    assert chosen("") == {**table, "baseline": "/b", "ignore": ("stale-graph",)}
    flags = "--check-iters 20 --on-violation patch --no-strict --always-on --max-copy-mb 2048 --fail-on never"
    assert chosen(f"{flags} --no-baseline --ignore gradient-leak") == {
        **{name: getattr(Settings(), name) for name in Settings.names() if name != "report_path"},
        "fail_on": "never",
        "ignore": ("stale-graph", "gradient-leak"),
    }
    assert chosen("--no-config") == {"fail_on": "never", "ignore": ()}


def test_paths_start_at_the_nearest_file_with_the_table(write, tmp_path):
    ignore = ["stale-graph:models/net.py:3", "stale-graph:mmdet/models", "gradient-leak"]
    text = f"[tool.gradsafe]\nreport_path = 'out/r.json'\nbaseline = 'b.json'\nignore = {ignore}\n"
    write("pyproject.toml", text.replace("\n", "\r\n").encode("utf-8-sig"))
    write("models/net.py", "")
    write("models/pyproject.toml", "[project]\ndependencies = ['gradsafe-plugins']")
    assert project_settings("models") == {
        "report_path": str(tmp_path / "out/r.json"),
        "baseline": str(tmp_path / "b.json"),
        "ignore": (f"stale-graph:{tmp_path}/models/net.py:3", *ignore[1:]),
    }
    write("other/.git", "")
    assert project_settings("other") == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tool.gradsafe]\nfail-on = 'error'", "unknown key 'fail-on'; the keys are check_iters, on_violation,"),
        ("[tool.gradsafe]\nfail_on = 'note'", "fail_on must be one of error, warning, never, not 'note'"),
        (
            "[tool.gradsafe]\non_violation = 'stop'",
            "on_violation must be one of patch, anomaly, raise, warn, not 'stop'",
        ),
        ("[tool.gradsafe]\nstrict = 'yes'", "strict must be true or false"),
        ("[tool.gradsafe]\nbaseline = 3", "baseline must be the path of a file"),
        ("[tool.gradsafe]\nignore = ['leak']", "unknown rule 'leak' in ignore; the rules are"),
        ("[tool.gradsafe.ignore]\nstale-graph = 'a.py'", "ignore must be a list"),
        ("[tool.gradsafe-plugins]\nfail_on = 'error'", "the table is misnamed [tool.gradsafe-plugins]"),
        ("[GradSafe]\nfail_on = 'error'", "the table is misnamed [GradSafe]"),
        (b"[project]\r[tool.gradsafe]\rstrict = true\r", "not valid TOML"),
        ("[tool]\ngradsafe = true", "must be a table"),
        ("[project\n[tool.gradsafe]\nstrict = true", "not valid TOML"),
        ("[tool.gradsafe]\nstrict = true".encode("utf-16"), "not valid TOML in UTF-8"),
    ],
)
def test_a_wrong_table_is_refused_with_the_choices(text, cause, write, capsys):
    path = write("pyproject.toml", text)
    assert main(["report", "r.json"]) == 2
    error = capsys.readouterr().err
    assert f"[tool.gradsafe] in {path}: " in error and cause in error


@pytest.mark.parametrize("text", [b"[project\nneeds = ['gradsafe-plugins']", b"# [tool.gradsafe]\n\xff", b"\xff["])
def test_a_broken_file_without_the_table_is_passed_over(text, write):
    write("pyproject.toml", text)
    assert project_settings() == {}


HEALTHY = "import torch\ntorch.ones(2, requires_grad=True).exp().sum().backward()\n"


def test_a_killed_process_fails_the_gate_of_a_command_that_ends_well(write, gradsafe):
    write("train.py", HEALTHY + "import os\nos.kill(os.getpid(), 9)")
    result = gradsafe("exec", "--fail-on", "error", "sh", "-c", f"{sys.executable} train.py; true")
    assert result.returncode == 1 and "because a process was killed" in result.stderr


@pytest.mark.preloaded
def test_the_report_of_a_crash_fails_the_gate_also_beside_a_warning(write, gradsafe):
    write("train.py", explanation_of("missing-zero-grad").wrong + "open('missing.pt')")
    assert gradsafe("run", "--report", "r.json", "train.py").stderr.endswith("with FileNotFoundError\n")
    assert main(["report", "r.json", "--fail-on", "error"]) == 1


@pytest.mark.parametrize(("gate", "status"), [([], 0), (["--fail-on", "error"], 1)])
@pytest.mark.preloaded
def test_under_warn_only_a_gate_changes_the_status(gate, status, write, gradsafe):
    write("train.py", HEALTHY + "y = torch.ones(2, requires_grad=True).exp()\ny.data.mul_(2)\ny.sum().backward()")
    result = gradsafe("run", "--on-violation", "warn", "--strict", *gate, "train.py")
    assert result.returncode == status and "; 1 error\n" in result.stderr


@pytest.mark.parametrize(
    ("words", "is_hinted"),
    [
        ("run plain.py --fail-on error", True),
        ("run plain.py --epochs 3 --report=r.json", True),
        ("exec PYTHON plain.py --ignore gradient-leak", True),
        ("run --fail-on never plain.py --fail-on error", False),
        ("run plain.py --report wandb --baseline mean --ignore docs -h", False),
        ("run own.py --strict", False),
        ("exec PYTHON -m gradsafe_plugins run --strict plain.py", False),
    ],
)
def test_an_option_of_ours_after_the_program_gets_a_hint(words, is_hinted, write, gradsafe):
    write("plain.py", "")
    write("own.py", "import sys; '--strict' in sys.argv")
    result = gradsafe(*(sys.executable if word == "PYTHON" else word for word in words.split()))
    assert result.returncode == 0 and ("comes after the program" in result.stderr) == is_hinted
