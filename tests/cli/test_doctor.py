"""`gradsafe doctor` and `gradsafe --version`."""

import pytest
import torch

import gradsafe_plugins
from gradsafe_plugins._torch import Unsupported, self_test
from gradsafe_plugins.cli import main


def test_doctor_passes_every_seam_and_repair(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr()
    heading, _, *rows = output.out.splitlines()
    assert heading.startswith(f"gradsafe {gradsafe_plugins.__version__}, torch {torch.__version__}, Python ")
    assert heading.endswith(", cpu")
    assert {row.split()[-1] for row in rows} == {"ok"}
    subjects = {row[: -len("ok")].strip() for row in rows}
    assert subjects >= {"repair of an early step", *(result.part for result in self_test.results())}
    assert output.err == ""


def test_doctor_says_what_a_broken_seam_switches_off(capsys, monkeypatch):
    broken = self_test.Result("saved-tensor hooks", ("repair",), "expected a pushed pair to be used")
    monkeypatch.setattr(self_test, "results", lambda: [broken])
    assert main(["doctor"]) == 1
    rows = {row.split("  ")[0]: row for row in capsys.readouterr().out.splitlines()}
    assert f"FAILED  {broken.failure}; switched off: finding and repairing" in rows[broken.part]
    assert "FAILED" in rows["repair of a write"]


@pytest.mark.parametrize("name", ["abacus", "cuda:99", "cpu:x", "meta", ""])
def test_doctor_refuses_a_device_that_cannot_be_used(name, capsys):
    assert main(["doctor", "--device", name]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert line.startswith(f"gradsafe doctor: error: cannot use the device {name!r}: ")
    assert output.out == ""


def test_version(gradsafe):
    result = gradsafe("--version")
    assert (result.returncode, result.stdout) == (0, f"gradsafe {gradsafe_plugins.__version__}\n")


@pytest.mark.parametrize("error", [AssertionError(), KeyError("func"), Unsupported("expected a stack\nof hooks")])
def test_every_failure_has_a_reason_in_words(error):
    def probe():
        raise error

    reasons = "its test raised AssertionError", "its test raised KeyError: 'func'", "expected a stack"
    assert self_test._try("a seam", probe, ("repair",)).failure in reasons


def test_the_self_test_passes_in_silence_with_warnings_as_errors(python):
    program = (
        "import warnings, torch; warnings.simplefilter('error')\n"
        "from gradsafe_plugins import Checker\n"
        "with Checker() as checker: torch.ones(1, requires_grad=True).exp().backward()\n"
        "warnings.simplefilter('ignore')  # torch 2.5 leaves a temporary folder until exit"
    )
    assert (
        python("-c", program).stderr == "gradsafe: checked saved tensors in 1 iteration (by comparing values); clean\n"
    )
