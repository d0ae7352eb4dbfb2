"""What `fix` says beside its diff: the cost, and how wrong earlier results were."""

import copy
import re

import pytest
import torch
from torch import nn

from gradsafe_plugins import Checker
from gradsafe_plugins.cli.fix_result import present
from gradsafe_plugins.fix.comparison import Deviation, deviations
from gradsafe_plugins.fix.measurements import digest, sketch
from gradsafe_plugins.fix.trial import Outcome, Update

TRUNK = """\
import torch
from torch import nn

def normalise(x):
    x /= x.pow(2).sum(1, keepdim=True).sqrt() + 1e-6
    return x * 20

layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(40))
opt = torch.optim.SGD(layers.parameters(), 0.01)
for _ in range(3):
    x = torch.randn(32, 8)
    for index, layer in enumerate(layers):
        x = torch.relu(layer(x))
        if index == 2:
            side = normalise(x)
    opt.zero_grad()
    (x.sum() + side.sum()).backward()
    opt.step()
"""


def told(project, capsys, **options):
    present(project.search(**options), write=False)
    return capsys.readouterr()


def test_the_cost_of_each_edit_is_told(project, capsys):
    project.write("train.py", TRUNK)
    diff, words = told(project, capsys)
    assert "+        x = torch.relu(layer(x)).clone()" in diff
    added, saved = map(
        float, re.search(r"memory: up to (\S+) kB more for each backward, beside (\S+) kB", words).groups()
    )
    assert added == 41 and 41 <= saved < 44  # 1 kB for each layer, and for the operand
    assert f"Memory: saved activations stay at {saved} kB." in words
    assert "help:" not in words and "plain PyTorch's gradient" not in words and "prove" not in words


def test_a_data_set_that_the_batch_is_a_slice_of_is_no_saved_activation(project):
    project.write("train.py", TRUNK.replace("torch.randn(32, 8)", "torch.randn(200_000, 8)[:32]"))
    assert 0 < project.search(runs=2).reference.first.saved_bytes < 50_000


def test_the_users_own_file_is_edited_rather_than_a_package(project):
    project.write("site-packages/theirs.py", "def squash(t):\n    return t.sigmoid()\n")
    opening = "import sys\nsys.path.append('site-packages')\nfrom theirs import squash\n"
    loop = SILENT.format("y = squash(y)\n    z = y[:]\n    z *= 2", "b(y)")
    project.write("train.py", opening + loop)
    assert list(project.edited()) == ["train.py"]


@pytest.mark.parametrize(
    "write", ["y /= 2", "y.div_(2)", "y[0] = 0", "y.data.mul_(2)", "torch.zeros(4, out=y.data)", "act(y)"]
)
def test_the_help_leads_with_an_edit_that_keeps_the_write(write):
    with Checker() as checker:
        y = torch.ones(4, requires_grad=True).sigmoid()
        exec(write, {"y": y, "torch": torch, "act": nn.Threshold(1, 0, inplace=True)})
        y.sum().backward()
    assert checker.report.findings[0].advice.startswith("clone the tensor where it is saved")


SILENT = """\
import torch
from torch import nn

torch.manual_seed(1)
a, b, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(8, 4)
opt_a, opt_b = torch.optim.SGD(a.parameters(), 0.1), torch.optim.SGD(b.parameters(), 0.1)
for _ in range(4):
    opt_a.zero_grad()
    opt_b.zero_grad()
    y = a(x).sigmoid()
    {}
    {}.pow(2).sum().backward()
    opt_a.step()
    opt_b.step()
"""


def test_the_distance_of_stock_gradients_is_told_for_each_optimizer(project, capsys):
    project.write("train.py", SILENT.format("y.data.mul_(1.5)", "b(y)"))
    torch.manual_seed(1)
    a, b, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(8, 4)
    gradients = []
    for keep in (torch.clone, lambda y: y):
        net = copy.deepcopy(a)
        y = keep(net(x).sigmoid())
        y.data.mul_(1.5)
        b(y).pow(2).sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in net.parameters()]))
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    words = told(project, capsys).err
    assert f"gradient for opt_a was {error:.0%} off the correct one in iteration 0, and up to" in words
    assert "gradient for opt_b was correct until another optimizer's different update had changed the weights" in words


def test_an_optimizer_that_steps_later_is_not_said_to_inherit_its_error(project, capsys):
    text = SILENT.format("z = b(y)\n    y.data.mul_(1.5)", "z").replace("opt_b.step()", "if _ % 2: opt_b.step()")
    project.write("train.py", text)
    assert re.search(r"opt_b was \d+% off the correct one in iteration 1", told(project, capsys).err)


def test_updates_are_paired_across_a_skipped_step():
    def run(*iterations):
        gradients = {it: [torch.full((2,), it + 1.0)] for it in iterations}
        return Outcome(updates={0: [Update(it, [digest(*g)], sketch(g, [2])) for it, g in gradients.items()]})

    assert deviations(run(0, 1, 2), run(1, 2)) == [Deviation("", 2, [], False)]


def test_a_silent_fault_that_made_no_difference(project, capsys):
    project.write("train.py", SILENT.format("y.data[:, 0] = 0", "b(y)[:0].sum().add(b(x) + y[:, 1:2])"))
    words = told(project, capsys).err
    assert "gradient for opt_a was correct in 4 updates: the fault made no difference" in words


def test_sketches_keep_the_distance_between_large_gradients():
    torch.manual_seed(0)
    exact = [torch.randn(300, 400), torch.ones(50_000)]
    wrong = [exact[0] + 0.1, None]
    sizes = [tensor.numel() for tensor in exact]
    distance = torch.dist(*(torch.tensor(sketch(tensors, sizes)) for tensors in (exact, wrong)))
    assert distance == pytest.approx((0.01 * 120_000 + 50_000) ** 0.5, rel=0.03)
