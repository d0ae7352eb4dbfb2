"""The safe edit must stay right long after its runs. Each program here changes its ways only once they are over."""

import copy
import runpy
import textwrap

import pytest
import torch
from fuzz import fixes

PRELUDE = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
kept = []
"""
RECALL = "\nif it > 10:\n    loss = loss + (net(x) * kept[0].detach()).sum()"
HALVE = "def halve(t):\n    t /= 2\n    return t\n"
# name: definitions, then a loop body in which SAFE(...) marks what the correct program clones
SHARED = {
    "the caller": (HALVE, "y = SAFE(net(x).sigmoid())\nloss = halve(y).sum()\nif it > 10:\n    loss += y.pow(2).sum()"),
    "the caller's waiting operand": (
        "def limit(t):\n    t.clamp_(max=2 if it <= 10 else 0.5)\n    return t",
        "y = SAFE(net(x).sigmoid())\ny = y + limit(y)\nloss = y.pow(2).sum()",
    ),
    "the same statement": (
        "",
        "y = SAFE(net(x).sigmoid())\ny = y + y.clamp_(max=2 if it <= 10 else 0.5)\nloss = y.pow(2).sum()",
    ),
    "a list": ("", "y = SAFE(net(x).sigmoid())\nkept.append(y)\ny *= 2\nloss = y.sum()" + RECALL),
    "a list that starts late": (
        "",
        "y = SAFE(net(x).sigmoid())\nif it == 9:\n    kept.append(y)\ny *= 2\nloss = y.sum()" + RECALL,
    ),
    "a list that starts late, on one line": (
        "",
        "y = SAFE(net(x).sigmoid())\nif it == 9: kept.append(y)\ny *= 2\nloss = y.sum()" + RECALL,
    ),
    "a list that a helper starts late": (
        "def remember(t):\n    if it == 9:\n        kept.append(t.detach())",
        "y = SAFE(net(x).sigmoid())\nremember(y)\ny *= 2\nloss = y.sum()" + RECALL,
    ),
    "a detached alias": ("", "y = SAFE(net(x).sigmoid())\nkept.append(y.detach())\ny.mul_(2)\nloss = y.sum()" + RECALL),
    "an attribute": (
        "",
        "y = net.last = SAFE(net(x).sigmoid())\ny[0] = 0\nloss = y.sum()\nif it > 10:\n    loss += net.last.sum()",
    ),
    "a list that lives for one call": (
        "def score(x):\n    y = SAFE(net(x).sigmoid())\n    parts = [y]\n    y += 1\n"
        "    return parts[0].pow(2).sum() if it > 10 else y.sum()",
        "loss = score(x)",
    ),
    "a closure": (
        "",
        "y = SAFE(net(x).sigmoid())\nf = lambda t=y: t.pow(2).sum()\ny += 1\nloss = f() if it > 10 else y.sum()",
    ),
    "a layer's input": (
        "act = nn.ELU(inplace=True)",
        "y = SAFE(net(x).tanh())\nloss = act(y).sum()\nif it > 10:\n    loss += y.pow(2).sum()",
    ),
    "a table that is read an epoch later": (
        "table = torch.ones(8, 8, 4)\ndef penalty(y, table, row):\n    loss = (y * SAFE(table[row])).sum()\n"
        "    table[row] = y.detach()\n    return loss",
        "loss = penalty(net(x), table, it % 8) / 20",
    ),
    "a NumPy table": (
        "table = np.ones((8, 8, 4), 'float32')",
        "row = torch.from_numpy(table[it % 8])\nloss = (net(x) * SAFE(row)).sum() / 20\nrow += 1",
    ),
    "a buffer that out= fills": (
        "table = torch.ones(8, 8, 4)",
        "row = table[it % 8]\nloss = (net(x) * SAFE(row)).sum() / 20\ntorch.mul(x, 2, out=row)",
    ),
    "a later caller": (
        HALVE + "table = torch.ones(4)",
        "loss = (halve(SAFE(net(x).sigmoid())) * table.clone()).sum()\nif it == 9:\n    halve(table)",
    ),
    "a later use of the layer": (
        "act = nn.ELU(inplace=True)\ndef extra(z):\n    act(z)\n    return z.pow(2).sum()",
        "loss = act(SAFE(net(x).tanh())).sum()\nif it > 10:\n    loss = loss + extra(net(x))",
    ),
    "a later use of a layer from the same line": (
        "act, other = (nn.ELU(inplace=True) for _ in range(2))",
        "loss = act(SAFE(net(x).tanh())).sum()\nif it > 10:\n    z = net(x)\n    loss = loss + (other(z) * z).sum()",
    ),
    "an attribute that is read late": (
        "def keep():\n    kept.append(net.y)",
        "net.y = SAFE(net(x).sigmoid())\nif it == 9:\n    keep()\nnet.y *= 2\nloss = net.y.sum()" + RECALL,
    ),
    "a global that is read late": (
        "def keep():\n    kept.append(y)",
        "y = SAFE(net(x).sigmoid())\nif it == 9:\n    keep()\ny *= 2\nloss = y.sum()" + RECALL,
    ),
    "a helper that is handed a dict": (
        "def remember(d):\n    if it == 9:\n        kept.append(d['y'])",
        "y = SAFE(net(x).sigmoid())\nremember({'y': y})\ny *= 2\nloss = y.sum()" + RECALL,
    ),
    "a cache that is returned late": (
        "kept = [torch.ones(8, 4)]\ndef get():\n    if it == 9:\n        return kept[0]\n"
        "    return SAFE(net(x).sigmoid())",
        "y = get()\ny *= 2\nloss = (y + net(x)).sum()" + RECALL,
    ),
    "a table that is chosen late": (
        "kept = [torch.ones(8, 4)]",
        "y = kept[0] if it == 9 else SAFE(net(x).sigmoid())\ny *= 2\nloss = (y + net(x)).sum()" + RECALL,
    ),
    "a graph that counts after a warm-up": (
        "",
        "y = SAFE(net(x).sigmoid())\nwith torch.no_grad():\n    y.mul_(2)\nloss = net(x).sum() + (it > 10) * y.sum()",
    ),
    "a dtype that counts after a warm-up": (
        "",
        "y = SAFE(net(x).bfloat16().sigmoid())\ny += x * (it > 10)\nloss = y.float().pow(2).sum()",
    ),
    "the input of a dropout that is switched off late": (
        "drop = nn.Dropout(0.1)",
        "h = net(x)\ny = drop.train(it <= 10)(h)\nloss = SAFE(y).pow(2).sum()\n"
        "y += 1\nloss = (loss + (y * h).sum()) / 99",
    ),
    "the input of a reshape that copies all but a short batch": (
        "",
        "h = net(x[:1] if it > 10 else x)\ny = h.t().reshape(-1)\nloss = SAFE(y).pow(2).sum()\n"
        "y += 1\nloss = (loss + y.sum() + h.pow(2).sum()) / 99",
    ),
    "a call that writes its argument late": (
        "table = torch.ones(8, 8, 4)\ndef bump(t):\n    t += 1",
        "row = table[it % 8]\nloss = net(SAFE(row)).pow(2).sum() / 20\nbump(row)",
    ),
}


def program(definitions, body):
    loop = f"x = torch.randn(8, 4)\n{body}\nopt.zero_grad()\n(loss / 20).backward()\nopt.step()\n"
    return f"{PRELUDE}{definitions}\nfor it in range(24):\n{textwrap.indent(loop, '    ')}"


def weights(project, text):
    return runpy.run_path(str(project.write("final.py", text)), {"SAFE": torch.clone})["net"].weight


def safely_edited(project):
    fix = fixes.safe_edit(project.runner, project.folder).safe
    assert fix and not fix.remaining
    return project.texts(fix)["train.py"]


def unmarked(text):
    while "SAFE(" in text:
        before, _, rest = text.partition("SAFE(")
        end = next(at for at in range(len(rest)) if rest[: at + 1].count(")") > rest[: at + 1].count("("))
        text = before + rest[:end] + rest[end + 1 :]
    return text


@pytest.mark.parametrize("name", SHARED)
def test_the_write_is_kept_for(project, name):
    correct = program(*SHARED[name])
    project.write("train.py", unmarked(correct))
    edited = safely_edited(project)
    assert torch.allclose(weights(project, edited), weights(project, correct), rtol=1e-5, atol=1e-6), edited


CLIP = "def clip():\n    with torch.no_grad():\n        net.weight.clamp_(max=9 if it <= 10 else 0.1)"


def test_a_write_that_changes_nothing_yet_is_not_moved_past_its_use(project):
    body = "loss = net(net(x)).sum()\nclip()\nloss = loss + net(x.exp().requires_grad_()).sum()"
    project.write("train.py", program(CLIP, body))
    result = project.search()
    assert result.safe and not result.alternatives
    assert "not tried: moving the in-place operation, since its result is used before the backward" in project.progress


GAN = """\
critic, late = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
opt_c = torch.optim.SGD(critic.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(opt_c, 10)
def tick():
    schedule.step()
class Shrink:
    def __init__(self, model):
        self.model = model
    def __call__(self):
        if it > 10:
            self.model.weight.data *= 0.9
shrink = Shrink(critic)
"""
EARLY_STEP = (
    "loss = SAFE(critic)(net(late(x))).tanh().sum()\nopt_c.zero_grad()\ncritic(x).sum().backward()\nopt_c.step()\n"
)
THAW = "if it == 9:\n    late.requires_grad_(True)\n    "


@pytest.mark.parametrize(
    "between",
    [
        "tick()",
        "shrink()",
        "if it == 9:\n    opt_c.param_groups[0]['lr'] = 0.01",
        THAW + "opt.add_param_group({'params': late.parameters()})",
        "if it > 10:\n    loss = loss + critic(net(x)).sum()",
    ],
)
def test_the_edit_for_an_early_step_stays_right_when_this_takes_effect(project, between):
    correct = program(GAN, EARLY_STEP + between)
    project.write("train.py", unmarked(correct))
    edited = safely_edited(project)
    wanted = runpy.run_path(str(project.write("wanted.py", correct)), {"SAFE": copy.deepcopy})["net"].weight
    assert torch.allclose(weights(project, edited), wanted, rtol=1e-5, atol=1e-6), edited


def test_a_loss_that_reaches_both_networks_keeps_pytorchs_error_unless_the_user_picks(project):
    body = "loss = critic(net(x)).sum()\nopt_c.zero_grad()\nopt.zero_grad()\n(-loss).backward(retain_graph=True)\n"
    project.write(
        "train.py", program(GAN, body + "opt_c.step()").replace("    opt.zero_grad()\n    (loss /", "    (loss /")
    )
    result = project.search()
    assert result.safe is None and result.alternatives, project.story(result)
    for fix in result.alternatives:
        assert any(text.startswith("opt is meant to learn from the backward at train.py:") for text in fix.assumptions)


def test_an_early_step_of_a_network_with_checkpoints_gets_only_alternatives(project):
    project.write("train.py", program(GAN + "from torch.utils.checkpoint import checkpoint", unmarked(EARLY_STEP)))
    result = project.search()
    assert result.safe is None and result.alternatives
    assert any("uses checkpoints, whose recomputation" in line for line in project.progress)


def test_a_write_to_a_buffer_in_a_program_with_checkpoints_gets_only_alternatives(project):
    definitions = "from torch.utils.checkpoint import checkpoint\nbank = torch.ones(4, 4)"
    project.write("train.py", program(definitions, "loss = (net(x) @ bank).sum()\nbank.copy_(x[:4])"))
    result = project.search()
    assert result.safe is None and result.alternatives
    assert any("uses checkpoints, whose recomputation" in line for line in project.progress)


def test_a_graph_that_outlives_an_update_by_hand_keeps_pytorchs_error(project):
    update = "with torch.no_grad():\n        net.weight -= net.weight.grad / 9"
    text = program("h = torch.zeros(8, 4)", "h = net(h + x).tanh()\nloss = h.sum()").replace("opt.step()", update)
    project.write("train.py", text.replace("backward()", "backward(retain_graph=True)"))
    assert project.search().safe is None
    assert any("the weights are updated by hand" in line for line in project.progress)


def test_no_edit_is_offered_where_a_leak_may_go_either_way(project):
    body = "score = critic(net(x)).tanh().sum()\nloss = -score\nopt_c.zero_grad()\nopt.zero_grad()\n"
    body += "critic(x).sum().backward()\nscore.backward(retain_graph=True)\nopt_c.step()"
    project.write("train.py", program(GAN, body).replace("    opt.zero_grad()\n    (loss /", "    (loss /"))
    result = project.search()
    assert "gradient-leak" in [finding.rule for finding in result.reference.findings]
    assert (result.safe, result.alternatives) == (None, [])


def test_no_edit_takes_away_the_error_of_a_fault_that_it_does_not_cure(project):
    cell = "cell, h = nn.Sequential(net, nn.Tanh()), torch.zeros(8, 4)"
    text = program(cell, "h = cell(h + x)\nh *= 0.9\nloss = h.sum()")
    project.write("train.py", text.replace("backward()", "backward(retain_graph=True)"))
    result = project.search()
    assert any("would take away PyTorch's error for the stale-graph finding" in line for line in project.progress)
    assert result.safe is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        weights(project, project.texts(result.alternatives[0])["train.py"])


def test_random_programs_stay_right_long_after_their_runs(project):
    verdicts = [fixes.verdict(seed, project.runner, project.folder) for seed in range(8)]
    assert "WRONG" not in verdicts and verdicts.count("fixed") >= 6
