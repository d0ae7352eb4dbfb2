"""`on_violation="warn"` reports, and stops nothing."""

import contextlib

import pytest
import torch
from loops import Gan, checked, identical, outcomes, train
from support import TORCH

from gradsafe_plugins import Checker
from gradsafe_plugins.explanations import explanation_of
from gradsafe_plugins.report.storage import read_report


@pytest.mark.parametrize("rule", ["graph-freed", "inplace-refused", "inference-tensor-saved"])
def test_pytorchs_own_error_passes_and_the_finding_is_printed_and_saved(rule, tmp_path, caplog):
    program = compile(explanation_of(rule).wrong, "train.py", "exec")
    with pytest.raises(RuntimeError) as bare:
        exec(program, {})
    with pytest.raises(RuntimeError) as warned, Checker(on_violation="warn", report_path=tmp_path / "r.json"):
        exec(program, {})
    assert (warned.type, str(warned.value)) == (bare.type, str(bare.value))
    assert outcomes(read_report(tmp_path / "r.json")) == [(rule, "flagged")]
    assert caplog.text.count(f"error[{rule}]") == 1 and "training went on" not in caplog.text


def test_strict_stops_nothing():
    got, report = checked(Gan().run, ("leaking", 4), on_violation="warn", strict=True)
    assert identical(got, Gan().run(("leaking", 4)))
    assert outcomes(report) == [("gradient-leak", "flagged")]


@pytest.mark.parametrize("max_copy_mb", [0, 1])
def test_an_overwrite_is_flagged_with_no_word_of_a_repair(max_copy_mb):
    with contextlib.suppress(RuntimeError), Checker(on_violation="warn", max_copy_mb=max_copy_mb) as checker:
        train(lambda net, h: h.tanh().mul_(2))
    assert outcomes(checker.report) == [("saved-tensor-mutated", "flagged")]
    assert "repaired" not in checker.report.findings[0].message and "exact" not in str(checker.report)


def test_a_non_finite_step_is_taken_without_anomaly_mode():
    modes = []

    def body(net, h):
        modes.append(torch.is_anomaly_enabled())
        return h + (h * 0).sqrt()

    gradients, report = checked(train, body, on_violation="warn")
    assert outcomes(report) == [("non-finite-gradient", "flagged")]
    assert gradients[-1].isnan().all() and not any(modes)


@pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step")
def test_a_silent_stale_graph_is_told_once_and_training_goes_on(caplog):
    def run():
        cell, state = torch.nn.Linear(2, 2), torch.ones(2)
        optimizer = torch.optim.Adam(cell.parameters(), fused=True)
        for _ in range(8):
            state = cell(state).tanh()
            optimizer.zero_grad()
            state.sum().backward(retain_graph=True)
            optimizer.step()

    _, report = checked(run, on_violation="warn")
    assert outcomes(report) == [("stale-graph", "flagged")]
    assert report.checked.steps == 8 and caplog.text.count("error[") == 1
