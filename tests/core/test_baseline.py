"""`baseline=`: known findings are repaired and stop nothing; any other is new."""

import json
import linecache
import runpy

import pytest
from loops import Gan, checked, close, doubled, doubled_in_place, rules, train

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.report.gate import failing
from gradsafe_plugins.report.storage import write_report

BLOCK = """
class {}(torch.nn.Module):
    def forward(self, x):
        h = x.tanh()
        h *= 2
        return h
"""
FIRST = "import torch\n" + BLOCK.format("First")
RUN = "\nnet = {}()\nnet(torch.ones(2, requires_grad=True)).sum().backward()\n"
PROGRAM = FIRST + RUN.format("First")


@pytest.fixture
def baseline(tmp_path):
    return tmp_path / "baseline.json"


@pytest.fixture
def run_in(tmp_path, monkeypatch, write):
    """Write a program into a checkout of that name, and check it from there."""

    def run_in(checkout, file, text, folder=".", **settings):
        path = write(f"{checkout}/{file}", text)
        write(f"{checkout}/pyproject.toml", "")
        monkeypatch.chdir(tmp_path / checkout / folder)
        linecache.checkcache()
        return checked(runpy.run_path, str(path), **settings)[1]

    return run_in


def known(report):
    return [finding.known for finding in report.findings]


@pytest.mark.parametrize("policy", ["patch", "raise", "anomaly"])
def test_a_known_fault_is_repaired_under_every_policy(policy, baseline, device):
    checked(train, doubled_in_place, device, report_path=baseline)
    got, report = checked(train, doubled_in_place, device, check_iters=2, on_violation=policy, baseline=baseline)
    assert close(got, train(doubled, device))
    assert [(finding.outcome, finding.known, finding.count) for finding in report.findings] == [("repaired", True, 6)]
    assert failing(report.findings, "warning") == []


@pytest.mark.parametrize("phase", ["leaking", "early_step"])
def test_known_faults_of_order_pass_the_strictest_settings(phase, baseline):
    expected, first = checked(Gan().run, (phase, 4), report_path=baseline)
    got, report = checked(Gan().run, (phase, 4), strict=True, on_violation="raise", baseline=baseline)
    assert close(got, expected)
    assert rules(report) == rules(first) != [] and all(known(report))


def test_a_known_fault_that_cannot_be_repaired_still_stops(baseline):
    checked(train, doubled_in_place, report_path=baseline)
    with pytest.raises(GradSafeError, match="cannot be repaired") as stopped:
        checked(train, doubled_in_place, baseline=baseline, max_copy_mb=0)
    assert known(stopped.value.report) == [True]
    assert len(failing(stopped.value.report.findings, "error")) == 1


@pytest.mark.parametrize("has_root", [True, False])
def test_it_holds_in_another_checkout_but_not_for_another_file_of_that_name(has_root, baseline, run_in):
    report = run_in("laptop", "a/net.py", PROGRAM).to_dict()
    baseline.write_text(json.dumps(report if has_root else {**report, "root": None}))
    moved = "\n" * 9 + "# moved\n" * 9 + PROGRAM.replace("h *= 2", "h*=2  # known")
    assert known(run_in("ci", "a/net.py", moved, folder="a", baseline=baseline)) == [True]
    for other in ("b/net.py", "net.py", "b/a/net.py"):
        assert known(run_in("ci", other, PROGRAM, baseline=baseline)) == [False]
    assert known(run_in("ci", "a/net.py", PROGRAM.replace("*= 2", "*= 3"), baseline=baseline)) == [False]


def test_a_comment_may_hold_quotes_and_a_string_a_hash(baseline, run_in):
    program = PROGRAM.replace("h *= 2", "h *= len('#1')")
    run_in("project", "net.py", program, report_path=baseline)
    commented = program.replace("('#1')", "('#1')  # don't \"fix\" this")
    assert known(run_in("project", "net.py", commented, baseline=baseline)) == [True]
    assert known(run_in("project", "net.py", program.replace("#1", "#12"), baseline=baseline)) == [False]


def test_it_holds_where_the_package_is_installed(baseline, run_in):
    run_in("laptop", "src/a/net.py", PROGRAM, report_path=baseline)
    assert known(run_in("ci", "../env/site-packages/a/net.py", PROGRAM, baseline=baseline)) == [True]
    assert known(run_in("ci", "../env/site-packages/b/net.py", PROGRAM, baseline=baseline)) == [False]


def test_a_second_identical_line_is_new(baseline, run_in):
    run_in("project", "net.py", PROGRAM, report_path=baseline)
    twice = PROGRAM.replace("        return h", "        h = h.tanh()\n        h *= 2\n        return h")
    assert sorted(known(run_in("project", "net.py", twice, baseline=baseline))) == [False, True]
    # Also in a run that never reaches the old one.
    copied = FIRST + BLOCK.format("Second") + RUN.format("Second")
    assert known(run_in("project", "net.py", copied, baseline=baseline)) == [False]
    assert known(run_in("project", "net.py", copied + RUN.format("First"), baseline=baseline)) == [False, True]
    assert known(run_in("project", "net.py", PROGRAM.replace("First", "Renamed"), baseline=baseline)) == [True]


def test_a_baseline_of_several_ranks(baseline, run_in):
    for rank, file in enumerate(["a.py", "b.py"]):
        report = run_in("project", file, PROGRAM)
        report.rank, report.world_size, report.job = rank, 2, "1-one"
        write_report(report, baseline.with_name(f"baseline.rank{rank}.json"))
    found = [known(run_in("project", file, PROGRAM, baseline=baseline)) for file in ("a.py", "b.py", "c.py")]
    assert found == [[True], [True], [False]]


def test_a_full_list_of_known_findings_hides_no_new_one(baseline, run_in, monkeypatch):
    monkeypatch.setattr("gradsafe_plugins.session.reporter.MAX_FINDINGS", 3)
    faults = [f"h = x.tanh()\nh *= {number + 2}\nloss = loss + h.sum()\n" for number in range(4)]
    start, end = "import torch\nx, loss = torch.ones(2, requires_grad=True), 0\n", "loss.backward()\n"
    run_in("project", "net.py", start + "".join(faults[1:]) + end, report_path=baseline)
    report = run_in("project", "net.py", start + "".join(faults) + end, baseline=baseline)
    assert [finding.culprit.source for finding in failing(report.findings, "error")] == ["h *= 2"]


def test_a_damaged_baseline_or_one_that_would_be_replaced_is_refused_at_the_start(baseline):
    baseline.write_text('{"schema": 1, "findings": [')
    checker = Checker(baseline=baseline)
    with pytest.raises(ValueError, match=r"baseline cannot be used.*damaged"):
        checker.start()
    assert not checker.active
    checked(train, doubled_in_place, report_path=baseline)
    before = baseline.read_bytes()
    with pytest.raises(ValueError, match="would replace the baseline"):
        Checker(baseline=baseline, report_path=baseline).start()
    with Checker(baseline=baseline), pytest.raises(ValueError, match="would replace the baseline"):
        Checker(report_path=baseline).start()
    assert baseline.read_bytes() == before


def test_an_ignored_fault_keeps_a_run_from_being_clean():
    def silent(net, h):
        h = h.tanh()
        h.data.mul_(2)
        return h

    ignore = ["saved-tensor-mutated", "gradient-leak"]
    assert "saved-tensor-mutated is ignored" in checked(train, silent, ignore=ignore)[1].blind_spots[0]
    assert checked(Gan().run, ("leaking", 2), ignore=ignore)[1].blind_spots == [
        "gradient-leak occurred, and was ignored"
    ]
    assert checked(train, doubled, check_iters=2, ignore=ignore)[1].blind_spots == []


SEQUENCE = """import torch
from torch.nn import *
net = Sequential({layers})
for step in range(6):
    net[-1].inplace |= step >= {late}
    net(torch.ones(2, requires_grad=True)).sum().backward()
"""
LISTED = "Sigmoid(), ReLU(True), Tanh(), ReLU()"


@pytest.mark.parametrize(
    ("layers", "late", "is_known"),
    [
        (LISTED, 9, True),
        (f"{LISTED}, Tanh(), ReLU()", 9, True),
        ("Sigmoid(), ReLU(True), Tanh(), ReLU(True)", 9, False),
        (LISTED, 3, False),
        ("Sigmoid(), ReLU(), Sigmoid(), ReLU(True)", 9, False),
        ("Sigmoid(), Hardtanh(inplace=True), Tanh(), ReLU()", 9, False),
        ("Tanh(), ReLU(True), Tanh(), ReLU()", 9, False),
    ],
)
def test_one_line_that_runs_many_layers_is_known_only_for_the_same_ones(layers, late, is_known, baseline, run_in):
    run_in("project", "net.py", SEQUENCE.format(layers=LISTED, late=9), report_path=baseline)
    program = SEQUENCE.format(layers=layers, late=late)
    assert known(run_in("project", "net.py", program, baseline=baseline)) == [is_known]


def test_a_second_layer_that_turns_guilty_after_the_window_is_new(baseline, run_in):
    run_in("project", "net.py", SEQUENCE.format(layers=LISTED, late=9), report_path=baseline, check_iters=2)
    for late, is_known in ((9, True), (3, False)):
        program = SEQUENCE.format(layers=LISTED, late=late)
        assert known(run_in("project", "net.py", program, baseline=baseline, check_iters=2)) == [is_known]


def test_a_wrapper_or_a_full_list_of_victims_raises_no_false_alarm(baseline, run_in):
    blocks = "Sigmoid(), ReLU(True), " * 20
    run_in("project", "net.py", SEQUENCE.format(layers=blocks, late=9), report_path=baseline)
    assert known(run_in("project", "net.py", SEQUENCE.format(layers=blocks * 2, late=9), baseline=baseline)) == [True]
    program = SEQUENCE.format(layers=LISTED, late=9)
    run_in("project", "net.py", program, report_path=baseline)
    wrapped = program.replace("for step", "whole = DataParallel(net)\nfor step")
    assert known(run_in("project", "net.py", wrapped, baseline=baseline)) == [True]


def test_it_holds_in_a_project_that_is_reached_through_a_link(baseline, run_in, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    run_in("link", "net.py", PROGRAM, report_path=baseline)
    assert known(run_in("link", "net.py", PROGRAM, baseline=baseline)) == [True]


def test_fixing_one_of_two_layers_on_a_line_leaves_the_other_known(baseline, run_in):
    both = "Sigmoid(), ReLU(True), Tanh(), ReLU(True)"
    run_in("project", "net.py", SEQUENCE.format(layers=both, late=9), report_path=baseline)
    program = SEQUENCE.format(layers=LISTED, late=9)
    assert known(run_in("project", "net.py", program, baseline=baseline)) == [True]


@pytest.mark.parametrize(("made_in", "used_in"), [("repository/ml", "app"), ("app", "repository/ml")])
def test_it_holds_between_a_repository_and_a_copy_of_its_subfolder(made_in, used_in, baseline, run_in, write):
    write("repository/.git/HEAD", "")
    run_in(made_in, "net.py", PROGRAM, report_path=baseline)
    assert known(run_in(used_in, "net.py", PROGRAM, baseline=baseline)) == [True]


def test_a_file_outside_the_project_goes_by_its_name_and_line(baseline, run_in):
    run_in("project", "../tools/net.py", PROGRAM, report_path=baseline)
    assert "h *= 2" not in baseline.read_text()
    assert known(run_in("project", "../tools/net.py", PROGRAM, baseline=baseline)) == [True]
    assert known(run_in("project", "../tools/net.py", "#\n" + PROGRAM, baseline=baseline)) == [False]
