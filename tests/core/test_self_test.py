"""A torch that has renamed a private thing loses a capability, keeps its own check, and the report says so."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradsafe_plugins._torch import self_test

SEAMS = {
    "DisableTorchFunction": "tensor memory",
    "push hook": "saved-tensor hooks",
    "_ImperativeEngine": "engine",
    "hooks-disable": "saved-tensor hooks",
    "as_strided": "checksums",
    "step cell": "optimizer steps",
    "checkpoint module": "checkpoints",
}


@pytest.fixture(scope="module")
def results():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    script = Path(__file__).with_name("renamed_torch.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(params=SEAMS)
def rename(request):
    if request.param == "hooks-disable" and not hasattr(torch._C._autograd, "_saved_tensors_hooks_disable"):
        pytest.skip("this torch cannot disable hooks")
    return request.param


@pytest.fixture
def renamed(results, rename):
    assert "crash" not in results[rename], results[rename]["crash"]
    assert results[rename]["bare"] == results["stock"]["healthy"], "the rename broke torch itself"
    return results[rename]


def test_this_torch_passes():
    assert [result for result in self_test.results() if result.failure] == []
    assert self_test.capabilities() == self_test.Capabilities()


def test_a_correct_program_is_untouched(renamed, results):
    assert renamed["healthy"]["result"] == results["stock"]["healthy"]
    assert renamed["healthy"]["rules"] == []


def test_a_fault_gets_pytorchs_error_or_exact_gradients(renamed, results):
    stock = results["stock"]
    # Stock PyTorch misses a write inside a non-reentrant checkpoint in some releases.
    refused = [name for name, result in stock["faults"].items() if isinstance(result, str)]
    assert "overwritten output" in refused
    for name in refused:
        result = renamed["faults"][name]["result"]
        assert result == stock["corrected"][name] or "modified by an inplace operation" in result, name


def test_a_wrong_gradient_is_never_called_repaired(renamed, results):
    for name, run in renamed["faults"].items():
        is_wrong = not isinstance(run["result"], str) and run["result"] != results["stock"]["corrected"][name]
        assert not (is_wrong and "repaired" in run["last_line"]), name


def test_the_report_names_the_self_test(renamed, rename):
    runs = {"healthy": renamed["healthy"], **renamed["faults"]}
    if rename == "checkpoint module":
        assert runs.pop("overwritten output")["blind_spots"] == []  # it has no checkpoint
    for run in runs.values():
        assert any(f"failed the self-test of {SEAMS[rename]}," in spot for spot in run["blind_spots"])
        assert "blind spot" in run["last_line"]
        assert "clean" not in run["last_line"]
