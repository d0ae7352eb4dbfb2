"""`gradsafe report` with `--fail-on`, `--baseline` and `--sarif`."""

import copy
import json
import os
from pathlib import Path

import jsonschema
import pytest

from gradsafe_plugins.cli import main
from gradsafe_plugins.report.model import Checked, Finding, Frame, Report, Site
from gradsafe_plugins.report.storage import write_report

SARIF_SCHEMA = "GRADSAFE_SARIF_SCHEMA"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, *findings, **more):
    write_report(Report(list(findings), checked=Checked(1, 1), ended=True, **more), name)
    return name


def status(*words):
    return main(["report", *words])


def moved(finding, lines):
    finding = copy.deepcopy(finding)
    finding.culprit.line += lines
    return finding


@pytest.mark.parametrize(("severity", "statuses"), [("error", [1, 1, 0]), ("warning", [0, 1, 0]), ("note", [0, 0, 0])])
def test_each_level_fails_on_its_severity_and_worse(severity, statuses, mutation):
    mutation.severity = severity
    files = saved("r.rank0.json", rank=0), saved("r.rank1.json", mutation, rank=1)
    assert [status("--fail-on", level, *files) for level in ("error", "warning", "never")] == statuses
    assert status(*files) == 0


def test_a_report_that_checked_nothing_fails(capsys):
    write_report(Report(ended=True), "r.json")
    assert status("--fail-on", "error", "r.json") == 1
    assert capsys.readouterr().out.endswith("because nothing was checked\n")


def test_two_processes_do_not_share_one_listed_finding(mutation, capsys):
    gate = "--fail-on", "error", "--baseline", saved("b.json", mutation)
    far, near = saved("far.json", moved(mutation, 50)), saved("near.json", moved(mutation, 2))
    assert (status(*gate, far), status(*gate, near), status(*gate, far, near)) == (0, 0, 1)
    assert capsys.readouterr().out.endswith("1 finding:\n  error[saved-tensor-mutated] at models/head.py:166\n")


def test_the_runs_own_baseline_stands_unless_another_is_named(mutation):
    mutation.known = True
    gate = "--fail-on", "error", saved("r.json", mutation)
    assert (status(*gate), status("--no-baseline", *gate), status("--baseline", saved("b.json"), *gate)) == (0, 1, 1)


def test_a_finding_without_a_culprit_goes_by_the_line_that_saved(mutation):
    gate = "--fail-on", "error", "--baseline", saved("b.json", mutation)
    mutation.culprit = None
    assert status(*gate, saved("r.json", mutation)) == 0
    mutation.victims[0].source = "other = self.levels[0](inputs[0])"
    assert status(*gate, saved("r.json", mutation)) == 1


def test_a_finding_without_any_line_goes_by_its_optimizer_and_not_by_its_wording(mutation):
    mutation.culprit, mutation.victims, mutation.optimizers = None, [], {"stepped": "opt"}
    gate = "--fail-on", "error", "--baseline", saved("b.json", mutation)
    mutation.message = "a later release says this in other words"
    assert status(*gate, saved("r.json", mutation)) == 0
    mutation.optimizers = {"stepped": "other_opt"}
    assert status(*gate, saved("r.json", mutation)) == 1


def sarif_of(*words):
    assert status("--sarif", "out.sarif", *words) == 0
    return json.loads(Path("out.sarif").read_text())


def place(location):
    physical = location["physicalLocation"]
    return location["message"]["text"].split()[0], physical["artifactLocation"]["uri"], physical["region"]["startLine"]


def test_sarif_gives_the_places_from_the_repositorys_top(mutation, write, tmp_path, monkeypatch):
    write(".git/HEAD", "")
    monkeypatch.chdir(write("ml/my models/head.py", "").parents[1])
    mutation.culprit.file = "/container/my models/head.py"
    mutation.victims[0].file = "/container/env/site-packages/layers.py"
    mutation.victims[0].stack = [Frame("/container/net.py", 7), Frame(mutation.victims[0].file, 103)]
    mutation.backward.file = "/elsewhere/train.py"
    (run,) = sarif_of(saved("r.json", mutation, root="/container", blind_spots=["a thread"]))["runs"]
    (result,) = run["results"]
    assert list(map(place, result["locations"])) == [("overwritten", "ml/my%20models/head.py", 116)]
    assert list(map(place, result["relatedLocations"])) == [("saved", "net.py", 7)]
    assert (result["level"], "baselineState" in result) == ("error", False)
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == result["ruleId"] == mutation.rule
    assert run["invocations"][0]["toolExecutionNotifications"][0]["message"]["text"] == "a thread"


def test_sarif_names_a_place_that_has_no_file_in_its_message(mutation):
    mutation.culprit.file = "<Cell In[3]>"
    (result,) = sarif_of(saved("r.json", mutation))["runs"][0]["results"]
    assert result["message"]["text"].startswith(r"At Cell In\[3\], line 116: ")
    assert list(map(place, result["locations"])) == [("overwritten", "models/head.py", 116)]  # its caller


def test_a_finding_with_no_file_at_all_is_placed_in_the_report():
    finding = Finding("stale-graph", "error", "stopped", "old", "", culprit=Site("<stdin>", 4))
    (result,) = sarif_of(saved("r.json", finding))["runs"][0]["results"]
    assert list(map(place, result["locations"])) == [("reported", "r.json", 1)]


def test_sarif_tells_known_from_new(mutation):
    log = sarif_of("--baseline", saved("b.json", mutation), saved("r.json", moved(mutation, 50), mutation))
    assert [result["baselineState"] for result in log["runs"][0]["results"]] == ["new", "unchanged"]


@pytest.mark.parametrize("target", ["r.json", "r.rank1.json", "train.py", "b.sarif.json"])
def test_sarif_replaces_no_report_or_program(target, capsys):
    assert status("--sarif", target, "--baseline", saved("b.sarif.json"), saved("r.json")) == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.skipif(SARIF_SCHEMA not in os.environ, reason=f"needs the path of OASIS's schema in {SARIF_SCHEMA}")
def test_sarif_validates(report, schema_1_file):
    schema = json.loads(Path(os.environ[SARIF_SCHEMA]).read_text(encoding="utf-8"))
    odd = [
        Finding("later-rule", "note", "flagged", "{0} [a](1)", "", count=0),
        Finding(
            "stale-graph", "error", "stopped", "", "", culprit=Site("é #1\udcff.py", -1), backward=Site("<stdin>", 1)
        ),
    ]
    files = [str(schema_1_file), saved("odd.json", *report.findings, *odd), saved("none.json")]
    for words in (*zip(files), ("--baseline", *files)):
        jsonschema.validate(sarif_of(*words), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("end", "cause"), [({"ended": False}, "had not ended"), ({"ended": True, "cut_short": "it crashed"}, "it crashed")]
)
def test_one_rank_that_was_killed_or_crashed_fails_the_gate(end, cause, capsys):
    write_report(Report(checked=Checked(1, 1), rank=1, **end), "r.rank1.json")
    files = saved("r.rank0.json", rank=0), "r.rank1.json"
    assert (status(*files), status("--fail-on", "error", *files)) == (0, 1)
    *_, summary, failure = capsys.readouterr().out.splitlines()
    assert cause in summary and cause in failure and "clean" not in summary
