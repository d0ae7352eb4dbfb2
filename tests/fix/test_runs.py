"""What the runs compare, how far they go, and why they may end without an edit."""

import compileall
import os
import textwrap

import pytest

from gradsafe_plugins.fix.runner import Runner

SETUP = "import torch\nfrom torch import nn\nnet = nn.Linear(4, 4)\nopt = torch.optim.SGD(net.parameters(), lr=0.1)\n"
FAULT = "y = net(torch.randn(8, 4)).sigmoid()\ny += 1\n"
UPDATE = "opt.zero_grad()\ny.pow(2).mean().backward()\nopt.step()\n"


def loop(body=FAULT + UPDATE, before="", header="while True:"):
    return f"{SETUP}{textwrap.dedent(before)}\n{header}\n{textwrap.indent(body, '    ')}"


def test_an_endless_unseeded_program_is_stopped_without_running_its_cleanup(project):
    body = textwrap.indent(FAULT + UPDATE, "    ")
    project.write("train.py", loop(f"while True:\n{body}", header="try:") + "finally:\n    open('model.pt', 'w')\n")
    assert "y = y + 1" in project.edited()["train.py"]
    assert os.listdir(project.folder) == ["train.py"]


def test_faults_in_several_files_of_a_module_with_cached_bytecode(project):
    project.write("pkg/__init__.py", "")
    project.write("pkg/head.py", "def head(t):\n    t = t.tanh()\n    t *= 2\n    return t\n")
    project.write("pkg/train.py", loop(FAULT + "y = head(y)\n" + UPDATE, "from .head import head"))
    compileall.compile_dir(project.folder, quiet=1)
    edited = project.edited("pkg.train", is_module=True)
    assert "t = t * 2" in edited[os.path.join("pkg", "head.py")]
    assert "y = y + 1" in edited[os.path.join("pkg", "train.py")]


def test_trials_also_run_where_there_is_no_fork(project):
    project.write("train.py", loop("y = net(torch.randn(8, 4))\n" + UPDATE))
    with Runner(fork=False) as project.runner:
        result = project.search()
    assert (result.stop, result.reference.findings, result.reference.first.iterations) == (None, [], 4)


def test_an_alternative_that_loses_an_update_of_a_buffer_is_dropped(project):
    body = "average = net.average\ny = net(torch.randn(8, 4))\ny = y + 0 * (y * average)\naverage += 1\n"
    project.write("train.py", loop(body + UPDATE, "net.register_buffer('average', torch.ones(4))"))
    result = project.search()
    assert "\n    average += 1" in project.texts(result.safe)["train.py"]
    assert "    no: average of Linear #1 differs in iteration 4" in project.progress
    assert all("\n    average += 1" in project.texts(fix)["train.py"] for fix in result.alternatives)


def test_an_alternative_that_loses_an_update_of_a_table_is_dropped(project):
    body = "row = table[next(rows)]\ny = net(row)\nrow += 1\n"
    project.write("train.py", loop(body + UPDATE, "table, rows = torch.ones(99, 8, 4), iter(range(99))"))
    result = project.search()
    assert "    no: `table` differs in iteration 4" in project.progress
    assert not any("row = row" in project.texts(fix)["train.py"] for fix in result.alternatives)


def test_an_alternative_that_changes_a_metric_is_dropped(project):
    body = "y = net(torch.randn(8, 4))\np = y.sigmoid()\ny = y + p\nbinarize(p)\nprint(p.mean().item())\n"
    project.write("train.py", loop(body + UPDATE, "def binarize(t):\n    t.round_()"))
    assert "p = y.sigmoid().clone()" in project.edited()["train.py"]
    assert any("no: a number that <module> in train.py reads differs" in line for line in project.progress)


@pytest.mark.parametrize(("new_place", "difference"), [("queue[0] += 1\n", ""), ("", "`queue` differs")])
def test_check_tells_a_write_that_comes_after_the_step_from_a_lost_one(project, new_place, difference):
    forward, definitions = "y = net(torch.randn(8, 4)) + 0 * (net.bias * queue)\n", "queue = torch.ones(8, 4)"
    path = project.write("train.py", loop(forward + "queue[0] += 1\n" + UPDATE, definitions))
    files = {str(path): (path.read_bytes(), loop(forward + UPDATE + new_place, definitions).encode())}
    assert project.search(check=files).difference == difference


def test_a_clock_reading_does_not_spoil_the_comparison(project):
    project.write("train.py", loop("torch.tensor(time.time_ns() % 99991).item()\n" + FAULT + UPDATE, "import time"))
    assert "y = y + 1" in project.edited()["train.py"]


def test_the_last_run_has_no_checker_even_if_the_program_starts_one(project, monkeypatch):
    before = """\
        from gradsafe_plugins import Checker
        from gradsafe_plugins.checker import active_checker
        Checker().start()
        print("checked:", active_checker() is not None)
        """
    outcomes, run = [], project.runner.run
    monkeypatch.setattr(project.runner, "run", lambda trial: outcomes.append(run(trial)) or outcomes[-1])
    project.write("train.py", loop(before=before))
    assert "y = y + 1" in project.edited()["train.py"]
    checked = [outcome.output.split("checked:")[1].split()[0] for outcome in outcomes]
    assert checked == ["True", "True", "True", "False"]


@pytest.mark.parametrize("policy", ["raise", "anomaly"])
def test_the_programs_own_policy_does_not_stop_the_repaired_run(project, policy):
    project.write("train.py", loop(before=f"from gradsafe_plugins import Checker\nChecker(4, {policy!r}).start()"))
    assert "y = y + 1" in project.edited()["train.py"]


def test_accumulation_is_followed_until_updates_are_compared(project):
    body = FAULT + "y.mean().backward()\nif it % 10 == 9:\n    opt.step()\n    opt.zero_grad()\n"
    project.write("train.py", loop(body, header="for it in range(10**6):"))
    result = project.search()
    assert result.safe
    assert 20 <= result.reference.first.iterations < 30


@pytest.mark.parametrize(
    ("program", "limits", "reason"),
    [
        (loop(before="torch.seed()"), {}, "two runs of the unedited program already differ"),
        (loop(FAULT + "y = y * float('nan')\n" + UPDATE), {}, "every loss is NaN"),
        (loop(), {"runs": 2}, "--max-runs allows only 2 runs"),
        (loop("y = net(y)\nopt.zero_grad()\ny.sum().backward()\nopt.step()\n", "y = torch.ones(4)"), {}, "stale-graph"),
        (loop(before="raise OSError('no data set')"), {}, "it raised OSError: no data set"),
        (loop(before="import os; os.kill(os.getpid(), 9)"), {}, "it died of signal 9"),
        (loop(before="import time; time.sleep(600)"), {"seconds": 1}, "still running after 1 s"),
        (SETUP, {}, "no backward ran"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "\n" not in value else "",
)
def test_why_the_runs_end(project, program, limits, reason):
    project.write("train.py", program)
    result = project.search(**limits)
    assert reason in str(result.stop)
    assert (result.safe, result.alternatives) == (None, [])


def test_each_kind_of_edit_that_is_not_tried_has_its_reason(project):
    project.write(
        "train.py", loop("y = net(torch.randn(8, 4))\ny = net(y.sum(0) * y)\nnet.weight.data.copy_(y[:4])\n" + UPDATE)
    )
    project.search()
    reasons = [line for line in project.progress if line.startswith("not tried: ")]
    assert (
        reasons[0] == "not tried: a safe out-of-place form, since the line that overwrites the tensor has no such form"
    )
    assert reasons[1].startswith("not tried: a safe clone, since the source does not show")


def test_code_without_a_file_gets_a_block_around_its_call(project):
    project.write("train.py", loop("exec(code)\n" + UPDATE, f"code = {FAULT!r}"))
    assert "lambda t: t):\n        exec(code)" in project.edited()["train.py"]


def test_an_edit_is_found_although_another_finding_has_none(project):
    project.write("train.py", loop(FAULT + "y.mean().backward()\nopt.step()\n"))
    fix = project.search().safe
    assert "y = y + 1" in project.texts(fix)["train.py"]
    assert [finding.rule for finding in fix.remaining] == ["missing-zero-grad"]


def test_an_ignored_finding_does_not_remain(project):
    project.write("train.py", loop(FAULT + "y.mean().backward()\nopt.step()\n"))
    assert "y = y + 1" in project.edited(ignore=["missing-zero-grad"])["train.py"]
