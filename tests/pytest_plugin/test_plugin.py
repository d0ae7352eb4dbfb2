"""`pytest --gradsafe`, in new processes. The name of each test in suite.py says what must become of it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import forks
import pytest

from gradsafe_plugins.report.gate import failure_of
from gradsafe_plugins.report.storage import read_report

SUITE = Path(__file__).with_name("suite.py")
# By name, so that these tests do not depend on how the package was installed.
PYTEST = "-m pytest -q -p gradsafe_plugins.integrations.pytest -p xdist.plugin --junitxml=out.xml --strict-markers"
TWINS = """
    import torch

    def twice(first, second):
        h = torch.ones(2, requires_grad=True).exp()
        if first:
            h *= 2
        # second
        h.sum().backward()

    def test_first():
        twice(True, False)

    def test_second():
        twice(False, True)
"""
# As the plugins for flaky tests do it.
RERUN = """
    from _pytest.runner import runtestprotocol

    def pytest_runtest_protocol(item, nextitem):
        if item.name == "test_rare":
            runtestprotocol(item, nextitem=nextitem, log=False)
"""
RARE_FAULT = """
    '''
    >>> h = torch.ones(2, requires_grad=True).exp()
    >>> h.mul_(2).sum().backward()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    RuntimeError: one of the variables needed for gradient computation ...
    '''
    import torch

    attempts = []

    def test_rare():
        attempts.append(1)
        h = torch.ones(2, requires_grad=True).exp()
        if len(attempts) == 1:
            h *= 2
        h.sum().backward()
"""


class Run:
    def __init__(self, folder, flags, under="", preloaded=False):
        words = [*(["-m", "gradsafe_plugins", *under.split()] if under else []), *PYTEST.split(), *flags.split()]
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if preloaded:
            result = forks.run(*words, cwd=folder, env=env)
        else:
            result = subprocess.run([sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True)
        self.folder, self.status, self.out, self.err = folder, result.returncode, result.stdout, result.stderr
        self.summary = "".join(re.findall(r"=+ gradsafe =+\n(.*?)(?:^=|\Z)", self.out, re.DOTALL | re.MULTILINE))

    @property
    def cases(self):
        cases = ElementTree.parse(self.folder / "out.xml").iter("testcase")
        return {f"{case.get('classname')}.{case.get('name')}".partition(".")[2]: case for case in cases}

    def text(self, name):
        return self.cases[name][0].text


def outcome(case):
    kinds = {"failure": "fails", "error": "errs", "skipped": "skips"}
    return "passes" if not len(case) else "xfails" if case[0].get("type") == "pytest.xfail" else kinds[case[-1].tag]


@pytest.fixture(scope="module", params=["", "-n 1"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    shutil.copy(SUITE, folder / "test_suite.py")
    return Run(folder, f"--gradsafe --gradsafe-report=report.json {request.param}")


def test_each_test_ends_as_its_name_says(run):
    outcomes = {name: outcome(case) for name, case in run.cases.items()}
    assert outcomes == {name: re.search(r"test_([a-z]+)", name)[1] for name in outcomes}, run.out
    assert len(outcomes) > 50 and run.status == 1


def test_a_failure_is_the_finding(run):
    for name in ("test_fails_silent", "test_fails_in_fixture", "test_errs_in_teardown", "TestUnit.test_fails"):
        assert run.text(name).startswith("error[saved-tensor-mutated]") and "h.data.mul_(2)" in run.text(name)
    assert run.text("test_fails_at_exit").startswith("warning[optimizer-never-steps]")
    assert "unknown key 'strcit'; the keys are" in run.text("test_errs_in_marker")


def test_a_tests_own_error_stays_and_gets_the_finding(run):
    assert re.search(r"its own.*error\[saved-tensor-mutated\]", run.text("test_fails_by_itself_too"), re.DOTALL)
    assert re.search(r"leaf Variable.*error\[inplace-refused\]", run.text("test_fails_refused"), re.DOTALL)
    assert "h.data.mul_(2)" in run.text("test_fails_stopped") and "policy.py" not in run.text("test_fails_stopped")


def test_the_summary_shows_a_warning_once_with_its_tests(run):
    (warning,) = re.findall(
        r"^warning\[missing-zero-grad\]: .*?found by: [^\n]*", run.summary, re.DOTALL | re.MULTILINE
    )
    assert "help:" in warning
    assert warning.endswith("test_suite.py::test_fails_on_warning, test_suite.py::test_passes_unheard")
    assert "some tests opted out of being checked\n  in: test_suite.py::TestOptedOut::test_passes\n" in run.summary


def test_one_report_holds_the_whole_run_but_for_expected_errors(run):
    assert [path.name for path in run.folder.glob("*.json")] == ["report.json"]
    report = read_report(run.folder / "report.json")
    assert sorted(finding.culprit.source.strip() for finding in report.findings if finding.severity == "error") == [
        "h *= 2",
        "h.data.mul_(2)",
        "torch.ones(2, requires_grad=True).add_(1)",
    ]
    assert report.ended and report.checked.backwards > 70


def test_a_baseline_from_one_run_serves_the_next_and_excuses_no_copy(write, tmp_path):
    write("pyproject.toml", "[tool.gradsafe]\nbaseline = 'known.json'\non_violation = 'raise'")
    path = write("tests/test_net.py", TWINS)
    assert Run(tmp_path, "--gradsafe --gradsafe-no-baseline --gradsafe-report=known.json", preloaded=True).status == 1
    path.write_text("\n" + path.read_text().replace("# second", "if second:\n        h *= 2"))
    # Each worker takes the listed finding for its own line, so only the whole run can tell.
    run = Run(tmp_path / "tests", "--gradsafe -n 2")
    assert [outcome(case) for case in run.cases.values()] == ["passes", "passes"]
    assert run.status == 1
    assert "test_net.py:7, known\n" in run.summary
    assert "because of 1 finding:\n  error[saved-tensor-mutated] at test_net.py:9\n" in run.summary


@pytest.mark.parametrize(("under", "flags"), [("run", ""), ("exec", "-n 1")])
def test_in_a_job_each_test_still_has_its_own_checker(under, flags, tmp_path):
    shutil.copy(SUITE, tmp_path / "test_suite.py")
    (tmp_path / "conftest.py").write_text("import torch" * (under == "run"))
    chosen = [f"test_suite.py::test_{name}" for name in ("fails_silent", "passes_after_it", "fails_loud")]
    command = f"{under} --report job.json {sys.executable * (under == 'exec')}"
    run = Run(tmp_path, f"--gradsafe {flags} {' '.join(chosen)}", under=command)
    assert [outcome(case) for case in run.cases.values()] == ["fails", "passes", "fails"], run.out
    assert run.err == "gradsafe: checked saved tensors in 2 iterations (by comparing values); 2 errors (2 repaired)\n"
    assert len(read_report(tmp_path / "job.json").findings) == 2


def test_without_the_flag_it_does_nothing(write, tmp_path):
    write("pyproject.toml", "[tool.gradsafe]\nstrcit = true")
    text = """
        import sys, pytest

        @pytest.mark.gradsafe(strict=True)
        def test_passes():
            loaded = {name for name in sys.modules if name.startswith(("torch", "gradsafe"))}
            assert loaded == {"gradsafe_plugins" + name for name in ("", ".integrations", ".integrations.pytest")}

        def test_skips(gradsafe_report):
            pass
    """
    write("test_a.py", text)
    run = Run(tmp_path, "--gradsafe --no-gradsafe")
    assert [outcome(case) for case in run.cases.values()] == ["passes", "skips"], run.out
    assert (run.status, run.summary) == (0, "")
    run = Run(tmp_path, "--gradsafe")
    assert run.status == pytest.ExitCode.USAGE_ERROR and "unknown key 'strcit'" in run.err


def test_it_leaves_importing_torch_to_the_tests_and_a_gate_that_checked_nothing_fails(write, tmp_path):
    write("test_a.py", "import sys\ndef test_a():\n    assert 'torch' not in sys.modules")
    assert Run(tmp_path, "--gradsafe test_a.py").status == 0
    for flags in ("", "--gradsafe-fail-on=error test_a.py"):
        run = Run(tmp_path, f"--gradsafe {flags}")
        assert run.status == 1 and "because nothing was checked" in run.summary


@pytest.mark.parametrize("ending", ["pytest.exit('enough', returncode=0)", "os.kill(os.getpid(), 9)"])
def test_a_run_that_is_cut_short_fails_and_so_does_its_report(ending, write, tmp_path):
    write("r.json", '{"schema": 1, "findings": [], "ended": true, "checked": {"backwards": 1}}')
    write("test_a.py", f"import os, pytest\ndef test_a():\n    {ending}")
    assert Run(tmp_path, "--gradsafe --gradsafe-report=r.json test_a.py").status != 0
    assert re.search("did not finish|not ended", failure_of(read_report(tmp_path / "r.json"), "error"))


def test_a_caught_bug_of_gradsafes_fails_the_run(write, tmp_path):
    text = """
        import contextlib, torch
        from gradsafe_plugins.rules.graph_freed import GraphFreed

        def test_a(monkeypatch):
            monkeypatch.setattr(GraphFreed, "after_backward", lambda *args: {}["planted"])
            with contextlib.suppress(RuntimeError):
                torch.ones(2, requires_grad=True).sum().backward()
    """
    write("test_a.py", text)
    run = Run(tmp_path, "--gradsafe test_a.py", preloaded=True)
    assert run.status == 1 and "because gradsafe hit a bug of its own" in run.summary


def test_a_projects_gate_needs_a_backward_only_of_a_whole_run(write, tmp_path):
    write("pyproject.toml", "[tool.gradsafe]\nfail_on = 'error'")
    write("tests/test_a.py", "def test_a():\n    pass")
    statuses = [Run(tmp_path, f"--gradsafe {picked}").status for picked in ("tests", "tests/test_a.py", "-k test_a")]
    assert statuses == [1, 0, 0]
    assert Run(tmp_path, "--gradsafe --setup-plan --gradsafe-report=r.json").status == 0
    assert not (tmp_path / "r.json").exists()


def test_a_stand_in_for_torch_is_a_blind_spot(write, tmp_path):
    write("conftest.py", "import sys, unittest.mock\nsys.modules['torch'] = unittest.mock.MagicMock()")
    write("test_a.py", "def test_a():\n    pass")
    run = Run(tmp_path, "--gradsafe test_a.py", preloaded=True)
    assert run.status == 0 and "stood in for torch" in run.summary, run.out


def test_a_rerun_clears_no_finding_and_a_doctest_gets_pytorchs_own_error(write, tmp_path):
    write("conftest.py", RERUN)
    write("test_a.py", RARE_FAULT)
    run = Run(tmp_path, "--gradsafe --doctest-modules --gradsafe-report=r.json")
    assert [outcome(case) for case in run.cases.values()] == ["passes", "fails"], run.out
    assert [finding.culprit.source.strip() for finding in read_report(tmp_path / "r.json").findings] == ["h *= 2"]


def test_an_option_without_the_flag_is_refused_unless_it_is_in_addopts(write, tmp_path):
    write("pytest.ini", "[pytest]\naddopts = --gradsafe-fail-on=warning")
    write("test_a.py", "def test_a():\n    pass")
    assert Run(tmp_path, "").status == 0
    run = Run(tmp_path, "--gradsafe-fail-on=error")
    assert run.status == pytest.ExitCode.USAGE_ERROR and "checks nothing without --gradsafe" in run.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gradsafe-baseline=cut.json", "the baseline cannot be used"),
        ("--gradsafe-baseline=b.json --gradsafe-report=b.json", "with --gradsafe-no-baseline"),
        ("--gradsafe-report test_a.py", "would overwrite a program"),
        ("--gradsafe-fail-on=note", "one of error, warning, never"),
    ],
)
def test_a_wrong_option_is_refused_before_any_test(flags, cause, write, tmp_path):
    write("cut.json", "{")
    write("b.json", '{"schema": 1, "findings": []}')
    run = Run(tmp_path, f"--gradsafe {flags}")
    assert run.status == pytest.ExitCode.USAGE_ERROR and cause in run.err
