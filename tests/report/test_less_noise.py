"""Equal lines are shown once, and the frames of the tool that started the program not at all."""

import unittest
from dataclasses import replace

import pytest
import torch

from gradsafe_plugins import Checker
from gradsafe_plugins.report.html import render_html
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.model import MAX_VICTIMS, Frame
from gradsafe_plugins.report.text import render_finding


def page_of(report):
    return render_html(merge({"report": report}))


def report_on_layers(count):
    layers, scale = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(count)), torch.ones(1, 2)
    with Checker() as checker:
        checker.name_module(layers, "net")
        loss = sum(layer(scale).sum() for layer in layers)
        scale.mul_(2)
        loss.backward()
    return checker.report


def lines_with(word, finding):
    return [line for line in render_finding(finding).splitlines()[1:] if word in line]


def test_a_line_that_saved_for_many_layers_is_shown_once():
    report = report_on_layers(5)
    (line,) = lines_with("  saved  ", report.findings[0])
    assert "(5 times) in net." in line and line.endswith(" and 4 other modules (AddmmBackward0, float32[1, 2])")
    assert page_of(report).count('<li class="saved">') == 1 and "(5 times)" in page_of(report)
    assert len(report.to_dict()["findings"][0]["victims"]) == 5


def test_the_count_admits_that_not_all_victims_are_recorded():
    (line,) = lines_with("  saved  ", report_on_layers(MAX_VICTIMS + 3).findings[0])
    assert f"(at least {MAX_VICTIMS} times)" in line


def test_other_lines_stay_apart_and_other_shapes_are_counted(mutation):
    (first,) = mutation.victims
    mutation.victims += [replace(first, line=104), replace(first, file="neck.py")]
    mutation.victims += [replace(first, module="head.levels.1", tensor=f"float32[{size}]") for size in (1, 2)]
    assert lines_with("  saved  ", mutation) == [
        "  saved        models/head.py:103 (3 times) in head.levels.0 and head.levels.1"
        " (ReluBackward0, float32[2, 128] and 2 other shapes)",
        "  saved        models/head.py:104 in head.levels.0 (ReluBackward0, float32[2, 128])",
        "  saved        neck.py:103 in head.levels.0 (ReluBackward0, float32[2, 128])",
    ]


def overwrite(reports):
    with Checker() as checker:
        x = torch.ones(2, requires_grad=True).exp()
        x.mul_(2)
        x.sum().backward()
    reports.append(checker.report)


def test_pytest_and_unittest_are_left_out():
    reports = []
    unittest.FunctionTestCase(lambda: overwrite(reports)).debug()
    (report,) = reports
    (line,) = lines_with("called from", report.findings[0])
    assert [place.rpartition("/")[2].partition(":")[0] for place in line.split(", ")] == ["test_less_noise.py"] * 2
    assert not any("pluggy" in frame.file for frame in report.findings[0].culprit.stack)
    assert "pluggy" not in page_of(report) and "/_pytest/" not in page_of(report)


@pytest.mark.preloaded
def test_hydra_is_left_out_but_not_a_folder_of_that_name(write, python):
    pytest.importorskip("hydra")
    write("models/hydra/__init__.py", "def call(function):\n    function()\n")
    write(
        "train.py",
        """
        import hydra, torch
        from gradsafe_plugins import Checker
        from models.hydra import call
        def step():
            x = torch.ones(2, requires_grad=True).exp()
            x.mul_(2).sum().backward()
        @hydra.main(version_base=None)
        def main(config):
            with Checker():
                call(step)
        main()
        """,
    )
    assert "= called from models/hydra/__init__.py:2, train.py:10, train.py:11\n" in python("train.py").stdout


@pytest.mark.parametrize(
    ("file", "is_shown"),
    [
        ("/env/lib/python3.11/site-packages/IPython/core/interactiveshell.py", False),
        ("/env/lib/python3.11/site-packages/ipykernel_launcher.py", False),
        ("/usr/lib/python3/dist-packages/tornado/ioloop.py", False),
        (r"C:\env\Lib\site-packages\_pytest\python.py", False),
        ("/env/bin/pytest", False),
        ("/project/hydra.py", True),
        ("/project/pytest/run.py", True),
        ("/project/bin/pytest.py", True),
        ("/env/lib/python3.11/site-packages/hydranet/model.py", True),
        ("/env/lib/python3.11/site-packages/mine/hydra/model.py", True),
        ("<string>", True),
    ],
)
def test_only_the_installed_tools_are_left_out(mutation, file, is_shown):
    mutation.culprit.stack.insert(1, Frame(file, 7))
    assert lines_with("called from", mutation) == [f"          = called from {f'{file}:7, ' * is_shown}train.py:40"]


def test_whatever_runs_a_cell_is_left_out(mutation):
    mutation.culprit.stack[:0] = [Frame("/opt/own_kernel.py", 1), Frame("<Cell In[3]>", 9, "<module>")]
    assert lines_with("called from", mutation) == ["          = called from train.py:40; Cell In[3], line 9"]


def test_code_that_a_tool_generated_goes_with_it(mutation):
    mutation.culprit.stack[:0] = [Frame("<string>", 1), Frame("/env/site-packages/execnet/gateway_base.py", 9)]
    assert lines_with("called from", mutation) == ["          = called from train.py:40"]


def test_saves_beyond_three_are_folded(mutation, report):
    mutation.victims += [replace(mutation.victims[0], line=line) for line in range(104, 110)]
    assert len(lines_with("  saved  ", mutation)) == 3
    assert lines_with("more lines", mutation) == [
        "          = and 4 more lines: models/head.py:106, models/head.py:107, models/head.py:108, ..."
    ]
    shown, _, folded = page_of(report).partition("<details><summary>and 4 more lines</summary>")
    assert shown.count('<li class="saved">') == 3 and "models/head.py:109" in folded
