"""The carets, from a real write to the text of a report that has been read back."""

import json
import re
import runpy
import sys
import unicodedata

import pytest
import torch

from gradsafe_plugins import Checker
from gradsafe_plugins.report.html import render_html
from gradsafe_plugins.report.merge import merge
from gradsafe_plugins.report.parse import report_from_json
from gradsafe_plugins.report.text import render_finding

HAS_POSITIONS = sys.version_info >= (3, 11)
PROGRAM = """\
import torch
head, act, drop = torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True), torch.nn.Dropout()
def same(*values): return values[0]
def run(leaf):
    x = leaf.exp()
    loss, b = x.sum(), torch.ones(2)
    {}
    loss.backward()
"""


def finding_of(tmp_path, statement, save=str.encode):
    (tmp_path / "program.py").write_bytes(save(PROGRAM.format(statement)))
    run = runpy.run_path(str(tmp_path / "program.py"))["run"]
    checker = Checker()
    try:
        with checker:
            run(torch.ones(2, requires_grad=True))
    except RuntimeError as error:
        assert "a leaf Variable" in str(error)
    (finding,) = report_from_json(json.dumps(checker.report.to_dict()).encode()).findings
    return finding


def quoted(finding):
    """The culprit's line as shown, and what stands above the carets on a terminal."""
    source, gap, carets = re.search(r"\|  (.*)\n +\|  ( *)(\^+)$", render_finding(finding), re.MULTILINE).groups()
    cells = []
    for character in source:
        if unicodedata.category(character) == "Mn":
            cells[-1] += character
        else:
            cells += [character, ""] if unicodedata.east_asian_width(character) == "W" else [character]
    assert len(gap + carets) <= len(cells)
    return source, "".join(cells[len(gap) : len(gap + carets)])


@pytest.mark.parametrize(
    ("statement", "marked"),
    [
        ("y = head(x.mul_(2)) + b", "x.mul_(2)"),
        ("b = same(b); x += b  # why", "x += b"),
        ("x += same(b)", "x += same(b)"),
        ("y = drop(act(x))", "act(x)"),
        ("y = act(same(x))", "act(same(x))"),
        ("y = b.mul_(2) + x.mul_(2) + b.mul_(2) * 3", "x.mul_(2)"),
        ("y = x.view(2).add_(1).sum()", "x.view(2).add_(1)"),
        ("if b.any(): x[0] = same(1)", "x[0] = same(1)"),
        ("b[0], x[0] = 1, 2", "x[0]" if HAS_POSITIONS else "b[0], x[0] = 1, 2"),
        ("b = b + 1; x[:1] *= 2", "x[:1] *= 2"),
        ("loss = (leaf * b).sum(); b.data = same(b * 3)", "b.data = same(b * 3)"),
        ("y = [same(t.mul_(2)) for t in [x]]", "t.mul_(2)"),
        ("y = same(leaf.add_(1), b)", "leaf.add_(1)"),
        ("y = same(\n        b, x.mul_(2), b\n    )", "x.mul_(2)"),
        ("y = same(b, x.mul_(  # twice\n        2))", "x.mul_("),
        ("y = (x\n        .mul_(2).sum())", ".mul_(2)" if HAS_POSITIONS else "y = (x"),
        ("b += 1; x += b", "x += b" if HAS_POSITIONS else "b += 1; x += b"),
        ("y\t= same(b,\tx.mul_(2),\tb)", "x.mul_(2)"),
        ("y = same('模型 é e\u0301 \u0e17\u0e35', x.mul_(len('重み')), b)", "x.mul_(len('重み'))"),
        ("y = same('\u202e', x.mul_(2), b)", "x.mul_(2)"),
        (f"y = same('{'-' * 200}', x.mul_(2), '{'-' * 200}')", "x.mul_(2)"),
        (f"y = same('{'-' * 500}', x.mul_(2))", "..."),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_the_carets_stand_under_the_write(tmp_path, statement, marked):
    source, above_carets = quoted(finding_of(tmp_path, statement))
    assert above_carets == marked
    assert len(source) <= 163


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
        lambda text: text.replace("    ", "\t").encode(),
    ],
    ids=["windows", "latin-1", "tabs"],
)
def test_however_the_file_was_saved(tmp_path, save):
    assert quoted(finding_of(tmp_path, "y = same('éé', x.mul_(2), b)", save))[1] == "x.mul_(2)"


def test_two_writes_on_one_line_are_still_one_finding(tmp_path):
    finding = finding_of(tmp_path, "z = leaf.exp(); loss = loss + z.sum(); x.mul_(2); z.add_(2)")
    assert quoted(finding)[1] == {"mul_": "x.mul_(2)", "add_": "z.add_(2)"}[finding.culprit.operation]


def test_a_file_that_was_edited_meanwhile_gets_the_whole_line(tmp_path):
    edit = "import pathlib; file = pathlib.Path(__file__); file.write_text(file.read_text().replace('y =', 'yy ='))"
    finding = finding_of(tmp_path, f"{edit}\n    y = same(x.mul_(2), b)")
    assert quoted(finding)[1] == "yy = same(x.mul_(2), b)"


def test_a_write_that_is_found_by_tracing_gets_the_whole_line(tmp_path):
    statement = "array = b.numpy(); loss = (leaf * b).sum()\n    array[0] = same(5)"
    (tmp_path / "program.py").write_text(PROGRAM.format(statement))
    run = runpy.run_path(str(tmp_path / "program.py"))["run"]
    with Checker() as checker:
        for _ in range(3):
            run(torch.ones(2, requires_grad=True))
    assert quoted(checker.report.findings[0])[1] == "array[0] = same(5)"


@pytest.mark.parametrize("columns", [(None, None), (9, 3), (90, 95), (None, 4)])
def test_columns_that_make_no_sense_mark_the_whole_line(mutation, columns):
    mutation.culprit.column, mutation.culprit.end_column = columns
    assert quoted(mutation)[1] == "total += self.levels[i](inputs[i])"


def test_the_page_marks_the_same_expression(report):
    culprit = report.findings[0].culprit
    culprit.source, culprit.column, culprit.end_column = "  y = f(x.mul_(a<b)) + c", 8, 19
    assert "<code>y = f(<mark>x.mul_(a&lt;b)</mark>) + c</code>" in render_html(merge({"report": report}))
