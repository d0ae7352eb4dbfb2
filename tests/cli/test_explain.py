import contextlib
import runpy
from pathlib import Path

import pytest
import torch
from distributed.ranks import rules_per_rank, two_ranks
from support import TORCH

import gradsafe_plugins
from gradsafe_plugins.cli import COMMANDS, main
from gradsafe_plugins.explanations import SEVERITIES, explanation_of

ON_TWO_RANKS = ["gradient-not-synced", "reduction-unfinished", "gradient-ready-twice"]
ON_ONE = [rule for rule in SEVERITIES if rule not in ON_TWO_RANKS]
# Each example makes and destroys its process group. A store of its own keeps the second from reading the first's keys.
RANK = """
import contextlib, functools, gc, os, pathlib, runpy, sys, torch.distributed as dist, gradsafe_plugins

init, rank = dist.init_process_group, int(os.environ["RANK"])
os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
for name in sys.argv[1:]:
    store = pathlib.Path(name + ".store").absolute().as_uri()
    dist.init_process_group = functools.partial(init, init_method=store, rank=rank, world_size=2)
    with contextlib.suppress(RuntimeError), gradsafe_plugins.Checker(report_path=name + ".json") as checker:
        runpy.run_path(name + ".py", run_name="__main__")
    assert checker.report.checked.backwards
    assert checker.report.findings or not checker.report.blind_spots
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    gc.collect()
"""


def findings_of(source, rule, write):
    checker = gradsafe_plugins.Checker()
    if rule in ("scaled-gradient-used", "scaler-needs-float32") and TORCH < (2, 3):
        pytest.skip("needs a GradScaler for the CPU")
    with contextlib.suppress(RuntimeError, ValueError), checker:
        runpy.run_path(str(write("example.py", source)), run_name="__main__")
    assert checker.report.findings or (checker.report.checked.steps and not checker.report.blind_spots)
    return checker.report.findings


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected in)")
@pytest.mark.parametrize("rule", ON_ONE)
def test_the_wrong_example_gets_exactly_its_rule(rule, write):
    assert [finding.rule for finding in findings_of(explanation_of(rule).wrong, rule, write)] == [rule]


@pytest.mark.parametrize("rule", ON_ONE)
def test_the_right_example_gets_no_finding(rule, write):
    assert findings_of(explanation_of(rule).right, rule, write) == []


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_on_two_ranks_only_the_wrong_example_gets_its_rule(write, tmp_path):
    expected = {}
    for rule in ON_TWO_RANKS:
        write(f"wrong-{rule}.py", explanation_of(rule).wrong)
        write(f"right-{rule}.py", explanation_of(rule).right)
        expected.update({f"wrong-{rule}": [[rule], [rule]], f"right-{rule}": [[], []]})
    status, output = two_ranks([write("rank.py", RANK), *expected], tmp_path)
    assert status == 0, output
    assert {name: rules_per_rank(tmp_path, name) for name in expected} == expected


@pytest.mark.parametrize("rule", SEVERITIES)
def test_the_command_prints_every_part(rule, capsys):
    assert main(["explain", rule]) == 0
    text = capsys.readouterr().out
    assert text.startswith(f"{SEVERITIES[rule]}[{rule}]: ")
    assert text.index("Wrong:") < text.index("# wrong") < text.index("Right:") < text.index("# right")
    assert text.partition("When to ignore it:")[2].strip()
    assert "```" not in text


def test_the_manual_page_is_up_to_date(capsys):
    main(["explain", "--markdown"])
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert capsys.readouterr().out == page.read_text(), "run: gradsafe explain --markdown > docs/rules.md"


def test_without_a_rule_it_lists_them(capsys):
    assert main(["explain"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SEVERITIES)


def test_an_unknown_rule_names_the_choices(capsys):
    assert main(["explain", "stale_graph"]) == 2
    message = capsys.readouterr().err
    assert "did you mean stale-graph?" in message
    assert all(rule in message for rule in SEVERITIES)


def test_help_lists_every_command(gradsafe):
    result = gradsafe("--help")
    assert result.returncode == 0, result.stderr
    assert all(f"\n    {command} " in result.stdout for command in COMMANDS)


@pytest.mark.parametrize(("then", "loaded"), [("pass", "False"), ("import torch", "True")])
def test_explaining_does_not_wait_for_torch(then, loaded, python):
    code = f"import sys, gradsafe_plugins.cli as cli; cli.main(['explain']); {then}; print('torch' in sys.modules)"
    assert python("-c", code).stdout.splitlines()[-1] == loaded


@pytest.mark.parametrize(("rule", "status"), [("inplace-refused", 1), ("parameter-not-optimized", 0)])
@pytest.mark.preloaded
def test_a_script_keeps_its_own_ending_and_its_report_opens(rule, status, gradsafe, write, tmp_path, capsys):
    script, report = write("wrong.py", explanation_of(rule).wrong), tmp_path / "report.json"
    result = gradsafe("run", "--strict", "--report", report, script)
    assert (result.returncode, "GradSafeError" in result.stderr) == (status, False)
    assert result.stderr.count(f"{SEVERITIES[rule]}[{rule}]") == 1
    assert main(["report", str(report)]) == 0
    assert "comes from" in capsys.readouterr().out
    assert main(["report", str(report), "--html", str(tmp_path / "report.html")]) == 0
    assert "comes from" in (tmp_path / "report.html").read_text(encoding="utf-8")
