"""The judge by which CI fails on a skipped test."""

import shutil

import skips


def test_only_a_run_elsewhere_or_a_listed_reason_excuses_a_skip():
    outcomes = [
        (".venv-legacy", "a.py::runs_elsewhere", "needs torch 2"),
        (".venv-legacy", "a.py", "could not import 'x'"),
        (".venv", "a.py::runs_elsewhere", None),
        (".venv", "a.py::never_runs", "needs torch 3"),
        (".venv", "b.py", "needs a moon"),
        (".venv", "c.py::gpu", "torch 2 sees no CUDA device"),
        (".venv", "d.py::lost_its_framework", "could not import 'lightning'"),
        (".venv-legacy", "d.py::lost_its_framework", None),
    ]
    assert [line.partition(": ")[0] for line in skips.unexcused(outcomes)] == [
        "a.py::never_runs",
        "b.py",
        "d.py::lost_its_framework",
    ]


def test_a_skipped_test_or_file_reaches_the_judge(write, python, tmp_path, monkeypatch):
    shutil.copy(skips.__file__, tmp_path)
    write("conftest.py", "from skips import pytest_collectreport, pytest_runtest_logreport")
    write("test_some.py", "import pytest\ndef test_runs(): pass\n@pytest.mark.skip('why not')\ndef test_skips(): pass")
    write("test_file.py", "import pytest\npytest.importorskip('no_such_module')")
    with monkeypatch.context() as patch:  # undone before this test's own outcome is logged
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)
        patch.setenv(skips.LOG, "log")
        assert python("-m", "pytest", "-pno:gradsafe", "-n1").returncode == 0
        judged = python("skips.py")
    assert judged.returncode == 1 and "test_runs" not in judged.stderr
    assert "test_some.py::test_skips: Skipped: why not" in judged.stderr and "test_file.py: " in judged.stderr
