"""Edits to compiled code, which must also hold with the compiler off."""

from support import needs_torch2

from gradsafe_plugins.cli.fix_result import present
from gradsafe_plugins.fix.comparison import compiled_difference
from gradsafe_plugins.fix.trial import LOSSES, Digest

PROGRAM = """\
import torch
from torch import nn
net, queue = nn.Linear(4, 4), torch.randn(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)

@torch.compile(backend="aot_eager")
def forward(x):
    z = nn.functional.dropout(net(x), 0.1).tanh()
{}

while True:
    opt.zero_grad()
    loss = forward(torch.randn(4, 4)).pow(2).mean()
    loss.backward()
    opt.step()
"""


@needs_torch2
def test_an_edit_inside_a_region_is_compared_with_an_eager_run(project):
    project.write("train.py", PROGRAM.format("    z += x\n    return z"))
    result = project.search()
    assert ".tanh().clone()" in project.texts(result.safe)["train.py"]
    assert "z = z + x" in project.texts(result.alternatives[0])["train.py"]
    assert sum("the same with torch.compile off" in line for line in project.progress) == 2


@needs_torch2
def test_what_compiled_code_saves_is_copied_outside_it(project):
    program = PROGRAM.format("    return z @ queue").replace("    loss.back", "    queue[0] += 1\n    loss.back")
    project.write("train.py", program)
    assert "lambda t: t):\n        loss = forward(" in project.edited()["train.py"]
    assert not any("train.py:9: clone" in line for line in project.progress)


def test_a_run_that_was_cut_short_is_not_called_clean(project, capsys):
    project.write("endless.py", PROGRAM.replace('@torch.compile(backend="aot_eager")', "").format("    return z"))
    project.write("short.py", (project.folder / "endless.py").read_text().replace("while True", "for _ in range(2)"))
    for name, is_cut_short in ("endless.py", True), ("short.py", False):
        assert present(project.search(name), write=False) == 0
        assert ("the run was stopped there" in capsys.readouterr().err) == is_cut_short


def test_compiled_and_eager_runs_may_differ_only_by_rounding():
    def losses(value):
        return {LOSSES: [[Digest((), value, (value,))]]}

    assert compiled_difference(losses(1.0001), losses(1.0)) == ""
    assert compiled_difference(losses(1.01), losses(1.0)) == "a loss differs"
