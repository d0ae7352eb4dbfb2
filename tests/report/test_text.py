import io
import re
import subprocess
import sys

import pytest

from gradsafe_plugins.report.console import show
from gradsafe_plugins.report.model import Checked, Finding, Report, Site
from gradsafe_plugins.report.text import render_finding, render_report, summary_line


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def colour_allowed(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")


def test_a_mutation_shows_its_three_places(mutation):
    assert render_finding(mutation).splitlines() == [
        "error[saved-tensor-mutated]: a ReLU output was overwritten before backward read it",
        "  overwritten  models/head.py:116 in head (__iadd__)",
        "      116 |  total += self.levels[i](inputs[i])  # fuse",
        "          |  ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^",
        "          = called from train.py:40",
        "  saved        models/head.py:103 in head.levels.0 (ReluBackward0, float32[2, 128])",
        "      103 |  total = self.levels[0](inputs[0])",
        "  needed       train.py:41  loss.backward()",
        "  first seen: iteration 2 (3 times in all)",
        "  PyTorch alone: would have raised an error",
        "  repaired: backward now reads a copy of the saved values (768.0 kB for each backward); gradients are exact",
        "  help: try `total = total + ...`",
    ]


def test_the_corrected_order_stands_beside_the_timeline(early_step):
    assert render_finding(early_step).splitlines()[4:8] == [
        "    this iteration                                |  corrected order",
        "    line 9   forward  <- saved                    |  line 9   forward",
        "    line 10  step opt_d  <- overwritten           |  line 11  backward -> opt_g  <- pass inputs=",
        "    line 11  backward -> opt_d, opt_g  <- needed  |  line 10  step opt_d  <- moved",
    ]


def test_a_timeline_over_several_files_names_them(early_step):
    early_step.timeline[0].site.file = "models/critic.py"
    text = render_finding(early_step)
    assert " critic.py:9  forward" in text
    assert " gan.py:10    step opt_d" in text


def test_a_finding_needs_no_culprit_and_no_source():
    finding = Finding("stale-graph", "error", "stopped", "stale", "", backward=Site("<stdin>", 3))
    finding.forward_traceback = '  File "model.py", line 7\n    x.sqrt()\n'
    text = render_finding(finding)
    assert "<stdin>:3\n" in text
    assert 'anomaly mode:\n      File "model.py", line 7\n        x.sqrt()\n' in text
    assert not re.search(r"None|\||exact|help", text)


def test_only_paths_inside_the_current_folder_are_shortened(mutation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mutation.culprit.file, mutation.backward.file = str(tmp_path / "in.py"), f"{tmp_path}2/out.py"
    text = render_finding(mutation)
    assert " in.py:116" in text
    assert f" {tmp_path}2/out.py:41" in text


def test_control_characters_are_escaped_in_every_field(report_full_of):
    text = render_report(report_full_of("é\x1b[2J\r\x07\x9b\u202e\udcff"))
    assert r"é\x1b[2J\r\x07\x9b\u202e\udcff" in text
    assert all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize(
    ("blind_spots", "ending"),
    [([], "clean"), (["compiled"], "no findings; 1 blind spot (compiled)")],
)
def test_the_summary_says_what_was_checked(blind_spots, ending):
    line = summary_line(Report([], blind_spots, Checked(20, 20, 1, 1200, 500, 480, 0, 2)))
    extent = "in 500 iterations (22 by comparing values, 478 only for writes through PyTorch)"
    assert line == f"gradsafe: checked saved tensors and step order {extent}; {ending}"


def test_the_summary_counts_findings(report):
    report.findings.append(Finding("gradient-leak", "warning", "flagged", "", ""))
    assert "; 2 errors (2 repaired), 1 warning; 1 blind spot" in summary_line(report)


def test_a_run_without_backward_is_never_called_clean():
    line = summary_line(Report(checked=Checked(iterations=5, steps=5)))
    assert "nothing was checked" in line
    assert "clean" not in line


def test_a_terminal_gets_the_same_text_in_colour(report):
    report.findings[0].culprit.source = "x[bold] = y[/bold] + ':smile:'" + " + z" * 30
    text, terminal, file = render_report(report), Terminal(), io.StringIO()
    show(text, terminal)
    show(text, file)
    assert "\x1b[1;31merror[saved-tensor-mutated]" in terminal.getvalue()
    assert re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue()) == file.getvalue() == text + "\n"


def test_no_color_is_honoured(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    terminal = Terminal()
    show("error[stale-graph]: x", terminal)
    assert terminal.getvalue() == "error[stale-graph]: x\n"


def test_a_narrow_encoding_does_not_stop_training():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show("模", stream)
    assert stream.buffer.getvalue() == b"\\u6a21\n"


def test_loading_the_colour_library_leaves_the_random_state_alone():
    code = """
import io, random, sys
from gradsafe_plugins.report.console import show
class Terminal(io.StringIO):
    def isatty(self): return True
before = random.getstate()
assert "rich" not in sys.modules
show("error[stale-graph]: x", Terminal())
assert "rich" in sys.modules and random.getstate() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("text", "cells"), [("a", 1), ("long" * 40, 1), ("模" * 60, 2)])
def test_a_timeline_of_many_long_names_fits_100_columns_and_loses_none(early_step, crowd, text, cells):
    names = crowd(text)
    timelines = render_finding(early_step).partition("  this iteration\n")[2].partition("  optimizer: ")[0]
    assert max(len(row) + row.count(text[0]) * (cells - 1) for row in timelines.splitlines()) <= 100
    assert "\n  corrected order\n" in timelines and all(name in re.sub(r"\s", "", timelines) for name in names)
