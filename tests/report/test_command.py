"""`gradsafe report`."""

import copy
import os
from dataclasses import fields
from pathlib import Path

import pytest

from gradsafe_plugins.cli import main
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.model import Checked, Finding, Report, Site, TimelineEntry
from gradsafe_plugins.report.storage import read_report, write_report
from gradsafe_plugins.report.text import render_report


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ranks(report):
    """Rank 0 has both findings, rank 2 has the first and was stopped by it, and rank 10 checked nothing."""
    report.rank = 0
    stopped = Report([copy.deepcopy(report.findings[0])], [], Checked(5, 10, 10, 300), rank=2)
    finding = stopped.findings[0]
    finding.outcome, finding.iteration, finding.count, finding.victims[0].line = "stopped", 4, 1, 99
    return {"r.rank10.json": Report(rank=10), "r.rank2.json": stopped, "r.rank0.json": report}


def test_one_report_is_shown_once_however_often_it_is_named(report, capsys):
    write_report(report, "r.json")
    assert main(["report", "r.json", "./r.json"]) == 0
    assert capsys.readouterr().out == render_report(report) + "\n"


def test_ranks_are_merged(ranks):
    untouched = copy.deepcopy(ranks)
    merged = merge(ranks)
    shared, _ = merged.report.findings
    assert merged.sources == ["rank 0", "rank 2", "rank 10"]
    assert merged.seen_in == [["rank 0", "rank 2"], ["rank 0"]]
    assert (shared.outcome, shared.iteration, shared.count) == ("stopped", 2, 3)
    assert [victim.line for victim in shared.victims] == [103, 99]
    assert merged.report.blind_spots == ["rank 0: a compiled region", "rank 10: nothing was checked"]
    assert merged.report.checked == Checked(20, 50, 50, 1500)
    assert ranks == untouched


def test_reports_of_separate_runs_go_by_their_file_names(report):
    assert merge({"a.json": report, "b.json": report}).seen_in == [["a.json", "b.json"]] * 2


def test_the_name_given_to_a_distributed_run_finds_its_ranks(ranks, capsys):
    for name, report in ranks.items():
        write_report(report, name)
    assert main(["report", "r.json"]) == 0
    text = capsys.readouterr().out
    assert text.count("error[saved-tensor-mutated]") == 1
    assert "reported by: rank 0, rank 2\n" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.json"], "'absent.json': No such file"),
        (["."], "Is a directory"),
        (["r.json", "cut.json", "--html", "page.html"], "'cut.json': it is damaged"),
        (["r.json", "--html", "absent/page.html"], "does not exist"),
        (["--html", "cut.json", "r.json"], "would overwrite a report"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, message, report, tmp_path, capsys):
    write_report(report, "r.json")
    (tmp_path / "cut.json").write_text("{")
    assert main(["report", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["cut.json", "r.json"]
    assert (tmp_path / "cut.json").read_text() == "{"


def test_a_schema_1_report_still_opens(schema_1_file, tmp_path, capsys):
    report = read_report(schema_1_file)
    mutation, early_step, non_finite = report.findings
    assert (report.rank, report.checked.backwards, len(report.blind_spots)) == (0, 3, 1)
    assert (mutation.culprit.line, mutation.victims[0].tensor, mutation.copied_bytes) == (9, "float32[8, 1]", 32)
    assert [entry.role for entry in early_step.timeline if entry.role] == ["saved", "overwritten", "needed"]
    assert (early_step.optimizers, early_step.corrected[5].note) == ({"stepped": "critic_opt"}, "moved here")
    assert "sqrt()" in non_finite.forward_traceback

    assert main(["report", str(schema_1_file)]) == main(["report", str(schema_1_file), "--html", "page.html"]) == 0
    assert "score *= 2" in capsys.readouterr().out
    assert "score *= 2" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_every_key_of_the_format_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    keys = {field.name for record in (Report, Checked, Finding, Site, TimelineEntry) for field in fields(record)}
    assert {key for key in keys if f"`{key}`" not in page} == set()
