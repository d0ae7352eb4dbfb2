"""The extension in a real kernel, which all tests share, as the cells of one notebook do."""

import ast
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from gradsafe_plugins.integrations.adapter import find_framework
from gradsafe_plugins.report.storage import read_report
from gradsafe_plugins.report.text import render_report

jupyter_client = pytest.importorskip("jupyter_client")

SET_UP = f"""
import asyncio, sys, time, torch
sys.path.append({str(Path(__file__).parents[1])!r})
from support import torch_state
from gradsafe_plugins import Checker
from gradsafe_plugins.checker import active_checker
weight = torch.ones(2, requires_grad=True)
untouched = torch_state()
%load_ext gradsafe_plugins
"""
FAULT = "x = weight.exp()\nx.mul_(2).sum().backward()\n"
MAGIC = "%%gradsafe\n"


@dataclass
class Run:
    """What a notebook would show of one cell."""

    number: int = 0
    status: str = ""
    printed: str = ""
    displays: list = field(default_factory=list)
    results: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    @property
    def text(self):
        return "\n".join([*(display.get("text/plain", "") for display in self.displays), self.printed])


class Notebook:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder

    def run(self, code, status="ok", interrupt_at=None, **options):
        run = Run()

        def take(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                run.printed += content["text"]
                if interrupt_at and interrupt_at in content["text"]:
                    self.manager.interrupt_kernel()
            elif kind in ("display_data", "execute_result"):
                (run.displays if kind == "display_data" else run.results).append(content["data"])
            elif kind == "error":
                run.errors.append(content)

        code = textwrap.dedent(code[1:]) if code.startswith("\n ") else code
        reply = self.client.execute_interactive(code, output_hook=take, stop_on_error=False, timeout=300, **options)
        run.number, run.status = reply["content"]["execution_count"], reply["content"]["status"]
        assert run.status == status, run
        return run

    def value(self, expression):
        return ast.literal_eval(self.run(expression).results[0]["text/plain"])


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    manager = jupyter_client.KernelManager(connection_file=str(folder / "kernel.json"))
    manager.start_kernel(cwd=str(folder), env={**os.environ, "IPYTHONDIR": str(folder / "ipython")})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=300)
        notebook = Notebook(manager, client, folder)
        notebook.run(SET_UP)
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(kernel):
    """No test may leave a checker behind."""
    yield kernel
    assert kernel.value("[active_checker() is None, torch_state() == untouched]") == [True, True]


def test_a_cell_is_checked_repaired_and_otherwise_ordinary(notebook):
    run = notebook.run(
        """
        %%gradsafe --check-iters 3
        weight.grad = None
        words = !echo hello
        %env GREETING=hi
        await asyncio.sleep(0)
        x = weight.exp()
        y = 1 + x.sum() + 0 * x.mul_(2).sum()
        y.backward()
        words[0]
        """
    )
    assert run.results == [{"text/plain": "'hello'"}] and "GREETING=hi" in run.printed
    (finding,) = run.displays
    assert f"  overwritten  Cell In[{run.number}], line 7 (mul_)\n        7 |  y = 1 + " in finding["text/plain"]
    assert "<mark>x.mul_(2)</mark>" in finding["text/html"]
    assert "called from" not in run.text and "call stack" not in finding["text/html"]
    assert "error[" not in run.printed and "1 error (1 repaired)" in run.printed
    assert notebook.value("[words, torch.equal(weight.grad, weight.exp())]") == [["hello"], True]


def test_the_report_and_its_findings_show_as_html_with_a_short_repr(notebook):
    number = notebook.run(MAGIC + FAULT).number
    (report,), (finding,) = (notebook.run(f"gradsafe_report{part}").results for part in ("", ".findings[0]"))
    assert report["text/plain"] == "<Report: 1 iteration; 1 error (1 repaired)>"
    assert finding["text/plain"] == f"<Finding: error[saved-tensor-mutated] at Cell In[{number}], line 3, repaired>"
    assert "1 finding, repaired" in report["text/html"] and f"Cell In[{number}], line 3" in finding["text/html"]
    assert f"overwritten  Cell In[{number}], line 3" in notebook.run("print(gradsafe_report)").printed


def test_places_name_the_cell_that_defined_a_function_and_follow_a_rerun(notebook):
    definition = "\n\n!echo a \\\n  b\ndef inner(x):\n    x.mul_(2)\ndef outer(x):\n    inner(x)\n"
    training = "%%gradsafe --report cells.json\n\nx = weight.exp()\nouter(x)\nx.sum().backward()"
    for _ in range(2):
        first = notebook.run(definition).number
        run = notebook.run(training)
        assert f"overwritten  Cell In[{first}], line 6 (mul_)\n        6 |  x.mul_(2)" in run.text
        assert f"= called from Cell In[{first}], line 8; Cell In[{run.number}], line 4\n" in run.text
    assert run.displays[0]["text/plain"] in render_report(read_report(notebook.folder / "cells.json"))


def test_a_timeline_names_cells_and_a_shown_value_keeps_its_name(notebook):
    first = notebook.run(
        """
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        def update():
            opt.step()
        net
        """
    ).number
    notebook.run("opt")
    run = notebook.run(MAGIC + "loss = net(weight).sum()\nloss.backward(retain_graph=True)\nupdate()\nloss.backward()")
    assert re.search(rf"Cell In\[{first}\], line 4 +step opt ", run.text)
    assert re.search(rf"Cell In\[{run.number}\], line 5 +backward", run.text)
    assert " in net.1 " in run.text and "ipykernel" not in run.text


def test_a_forward_traceback_names_cells(notebook):
    loop = "for _ in range(3):\n    x = weight.exp()\n    x.mul_(2).sum().backward()"
    run = notebook.run(f"%%gradsafe --on-violation anomaly\n{loop}", "error")
    assert f"anomaly mode:\n      Cell In[{run.number}], line 3, in <module>\n" in run.errors[0]["evalue"]


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (MAGIC + "1 / 0", "ZeroDivisionError"),
        (MAGIC + "await asyncio.sleep(0)\n1 / 0", "ZeroDivisionError"),
        (MAGIC + "def (", "SyntaxError"),
        (MAGIC + "inner_checker = Checker()\ninner_checker.start()\n1 / 0", "ZeroDivisionError"),
        ("%%gradsafe --on-violation raise\n" + FAULT, "GradSafeError"),
        ("%%gradsafe --fail-on error\n" + FAULT, "GradSafeError"),
    ],
)
def test_an_exception_is_shown_once_and_fails_the_cell(notebook, cell, name):
    assert [error["ename"] for error in notebook.run(cell, "error").errors] == [name]


def test_a_verdict_at_the_end_fails_the_cell(notebook):
    run = notebook.run(
        """
        %%gradsafe --strict
        used, forgotten = (torch.optim.SGD([torch.ones(2, requires_grad=True)], lr=0.1) for _ in range(2))
        for _ in range(10):
            used.zero_grad()
            forgotten.zero_grad()
            (used.param_groups[0]["params"][0] * forgotten.param_groups[0]["params"][0]).sum().backward()
            used.step()
        print("went through")
        """,
        "error",
    )
    (error,) = run.errors
    assert "went through" in run.printed and "optimizer-never-steps" in "".join(error["traceback"])


def test_a_refusal_of_torch_is_explained(notebook):
    run = notebook.run(MAGIC + "print(weight.add_(1))", "error")
    assert "error[inplace-refused]" in run.text and f"Cell In[{run.number}], line 2" in run.text


@pytest.mark.parametrize("wait", ["time.sleep(0.01)", "await asyncio.sleep(0.01)"])
def test_an_interrupt_stops_the_checker(notebook, wait):
    run = notebook.run(f"{MAGIC}{FAULT}print('waiting', flush=True)\nwhile True: {wait}", "error", "waiting")
    assert len(run.errors) == 1
    assert notebook.value("[gradsafe_report.ended, len(gradsafe_report.findings)]") == [True, 1]


def test_a_message_does_not_follow_a_bar_on_its_line(notebook):
    loop = "from tqdm import tqdm\nfor _ in tqdm(range(5)): weight.exp().sum().backward()"
    assert re.search(
        r"\ngradsafe: .*lighter checks go on\n.*5/5", notebook.run(f"%%gradsafe --check-iters 2\n{loop}").printed
    )


def test_a_silent_cell_ends_its_checker_too(notebook):
    notebook.run(MAGIC + FAULT, silent=True)
    assert notebook.value("[gradsafe_report.ended, len(gradsafe_report.findings)]") == [True, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--check-iters 0", "positive whole number"),
        ("--stricter", "unrecognized arguments: --stricter"),
        ("--on-violation fix", "anomaly"),
        ("--ignore 'x", "no closing quotation"),
        ("--report missing/r.json", "does not exist"),
        ("--report Untitled.ipynb", "would overwrite a program"),
        ("--baseline missing.json", "missing.json"),
        ("--baseline ~/missing.json", os.path.expanduser("~/missing.json")),
        ("--baseline b.json --report b.json", "with --no-baseline"),
    ],
)
def test_a_bad_option_is_one_line_and_runs_nothing(notebook, options, cause):
    run = notebook.run(f"%%gradsafe {options}\nprint('ran')", "error")
    (line,) = run.printed.splitlines()
    assert line.startswith("UsageError: %%gradsafe: ") and cause in line and not run.errors


def test_options_take_variables_and_help_lists_them(notebook):
    notebook.run("window = 2")
    run = notebook.run("%%gradsafe --check-iters {window}\nfor _ in range(5): weight.exp().sum().backward()")
    assert "in 5 iterations (2 by comparing values" in run.printed
    assert "--check-iters N|all" in notebook.value("get_ipython().object_inspect('%%gradsafe')['docstring']")


def test_a_cell_does_not_fail_for_what_a_longer_checker_found_before_it(notebook):
    notebook.run("longer = Checker()\nlonger.start()\n" + FAULT)
    notebook.run("%%gradsafe --fail-on error\nweight.exp().sum().backward()")
    run = notebook.run("%%gradsafe --fail-on error\n" + FAULT, "error")
    notebook.run("longer.stop()")
    assert "because of 1 finding" in run.errors[0]["evalue"]


def test_a_baseline_holds_when_the_cell_has_another_number(notebook):
    notebook.run("%%gradsafe --report known.json\n" + FAULT)
    assert "1 known" in notebook.run("%%gradsafe --baseline known.json --fail-on error\n" + FAULT).printed


@pytest.mark.parametrize(
    "cell",
    [
        MAGIC + "%%time\n" + FAULT,
        "%%time\n" + MAGIC + FAULT,
        "%%capture\n" + MAGIC + FAULT,
        MAGIC + "get_ipython().run_cell('pass')\n" + FAULT,
        "\n" + MAGIC + textwrap.indent(FAULT, "  "),
        (MAGIC + FAULT).replace("\n", "\r\n"),
        "weight.exp().sum().backward()\n%gradsafe\n" + FAULT,
        f"get_ipython().run_cell_magic('gradsafe', '--strict', {FAULT!r})",
    ],
)
def test_other_ways_to_write_the_cell(notebook, cell):
    notebook.run("gradsafe_report = None")
    notebook.run(cell)
    assert notebook.value("repr(gradsafe_report)") == "<Report: 1 iteration; 1 error (1 repaired)>"


def test_a_captured_cell_has_its_own_number_and_lines(notebook):
    run = notebook.run("%%capture\n" + MAGIC + FAULT)
    assert f"at Cell In[{run.number}], line 4," in notebook.value("repr(gradsafe_report.findings)")


def test_reloading_and_unloading(notebook):
    for command in ("%reload_ext", "%load_ext", "%reload_ext"):
        notebook.run(f"{command} gradsafe_plugins")
    run = notebook.run(MAGIC + FAULT)
    assert len(run.displays) == run.printed.count("gradsafe:") == 1
    notebook.run(MAGIC + "%unload_ext gradsafe_plugins")
    try:
        assert "`%%gradsafe` not found" in notebook.run(MAGIC + FAULT, "error").printed
        run = notebook.run("with Checker():\n" + textwrap.indent(FAULT, "    "))
        assert f"overwritten  Cell In[{run.number}], line 3" in run.printed
    finally:
        notebook.run("%load_ext gradsafe_plugins")


@pytest.mark.parametrize("first", ["", "global mine"])
def test_a_rerun_stops_the_checker_that_an_exception_left(notebook, first):
    body = f"    {first}\n    mine = Checker()\n    mine.start()\n    1 / divisor\n    mine.stop()"
    cell = f"def train():\n{body}\ntrain()"
    for divisor, status in [(0, "error"), (0, "error"), (1, "ok")]:
        notebook.run(f"divisor = {divisor}")
        notebook.run(cell, status)


@pytest.mark.skipif(not find_framework("lightning"), reason="needs Lightning")
def test_an_adapter_names_cells_too(notebook):
    run = notebook.run(
        """
        import lightning.pytorch as pl
        from gradsafe_plugins.lightning import GradSafeCallback
        class Net(pl.LightningModule):
            def training_step(self, batch, index):
                return weight.exp().mul_(2).sum()
            def configure_optimizers(self):
                return torch.optim.SGD([weight], lr=0)
        callback = GradSafeCallback()
        trainer = pl.Trainer(max_epochs=1, callbacks=callback, barebones=True, accelerator="cpu")
        trainer.fit(Net(), torch.utils.data.DataLoader(range(3)))
        """
    )
    assert f"overwritten  Cell In[{run.number}], line 5" in run.printed
    assert f"= called from Cell In[{run.number}], line 10\n" in run.printed
