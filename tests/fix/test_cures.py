"""Each edited program must end with the weights of a correct program that was written separately."""

import runpy
import textwrap

import pytest
import torch

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
a, b = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
opt_a, opt_b = torch.optim.SGD(a.parameters(), lr=0.3), torch.optim.SGD(b.parameters(), lr=0.3, momentum=0.5)
"""

# name: the faulty loop body, the correct one, what the safe edit or an alternative must contain, and any definitions
ONE_LOSS = {
    "operator": ("y = a(x).relu()\ny += x\nloss = b(y).sum()", "loss = b(a(x).relu() + x).sum()", "y = y + x", ""),
    "method": (
        "y = a(x).sigmoid()\ny.mul_(x)\nloss = b(y).sum()",
        "loss = b(a(x).sigmoid() * x).sum()",
        "y = y.mul(x)",
        "",
    ),
    "indexed write": (
        "y = a(x).tanh()\ny[:, 0] = 0\nloss = b(y).sum()",
        "loss = b(a(x).tanh() * torch.tensor([0, 1, 1, 1])).sum()",
        "y = y.clone()",
        "",
    ),
    "the right constructor": (
        "loss = b(harmless(a(x)) + guilty(a(x).tanh())).sum()",
        "loss = b(F.relu(a(x)) + F.relu(a(x).tanh())).sum()",
        "harmless = nn.ReLU(True)\nguilty = nn.ReLU(False)",
        "harmless = nn.ReLU(True)\nguilty = nn.ReLU(True)",
    ),
    "several layers of one Sequential": (
        "loss = b(net(a(x))).sum()",
        "loss = b(a(x).tanh().relu().sigmoid().relu()).sum()",
        "nn.Tanh(), nn.ReLU(inplace=False), nn.Sigmoid(), nn.ReLU(False))",
        "net = nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True), nn.Sigmoid(), nn.ReLU(True))",
    ),
    "the caller relies on the write": (
        "y = a(x).sigmoid()\nloss = halve(y).sum() + b(y).sum()",
        "y = a(x).sigmoid() / 2\nloss = y.sum() + b(y).sum()",
        "y = a(x).sigmoid().clone()",
        "def halve(t):\n    t /= 2\n    return t",
    ),
    "columns computed from columns": (
        "p = a(x)\np[:, 0] = p[:, 0] * p[:, 1]\np[:, 2] = p[:, 2] ** 2\nloss = b(p).sum()",
        "c, d, e, f = a(x).unbind(1)\nloss = b(torch.stack([c * d, d, e**2, f], 1)).sum()",
        "p[:, 0] = p[:, 0].clone() * p[:, 1].clone()",
        "",
    ),
    "two faults": (
        "y = a(x).sigmoid()\ny -= 1\nz = b(y).tanh()\nz[0] = 0\nloss = z.sum()",
        "loss = b(a(x).sigmoid() - 1).tanh()[1:].sum()",
        "z = z.clone()",
        "",
    ),
    "running statistics": (
        "loss = b(net.eval()(a(x))).sum()\nloss = loss + b(net.train()(a(x * 3))).sum()",
        "loss = b(copy.deepcopy(net).eval()(a(x))).sum() + b(net.train()(a(x * 3))).sum()",
        "saved_tensors_hooks",
        "import copy\nnet = nn.Sequential(nn.BatchNorm1d(4))",
    ),
    "torchscript": (
        "loss = b(squash(a(x))).sum()",
        "loss = b(a(x).exp() / 3).sum()",
        "saved_tensors_hooks",
        "@torch.jit.script\ndef squash(t):\n    e = t.exp()\n    e /= 3\n    return e",
    ),
    "a late fault": (
        "y = a(x).sigmoid()\nif it >= 6:\n    y *= 2\nloss = b(y).mean()",
        "loss = b(a(x).sigmoid() * (2 if it >= 6 else 1)).mean()",
        "y = y * 2",
        "",
    ),
}
UPDATE = "\nopt_a.zero_grad()\nopt_b.zero_grad()\n(loss / 20).backward()\nopt_a.step()\nopt_b.step()"

LOSSES = "fake = a(x)\nloss_b = (b(fake.detach()) - x).pow(2).mean()\nloss_a = b(fake).pow(2).mean()\n"
CLEAR = "opt_a.zero_grad()\nopt_b.zero_grad()\n"
EACH_ITS_OWN = """\
updates = [(o, n, torch.autograd.grad(l, list(n.parameters()))) for o, n, l in [(opt_b, b, loss_b), (opt_a, a, loss_a)]]
for optimizer, network, grads in updates:
    for p, g in zip(network.parameters(), grads):
        p.grad = g
    optimizer.step()
"""
INPUTS = "loss_a.backward(inputs=list(a.parameters()))"
TWO_LOSSES = {
    "early step": (CLEAR + "loss_b.backward()\nopt_b.step()\nloss_a.backward()\nopt_a.step()", INPUTS, ""),
    "early step and a leak": (
        "loss_b.backward()\nopt_b.step()\nopt_b.zero_grad()\nloss_a.backward()\nopt_a.step()\nopt_a.zero_grad()",
        INPUTS + "\n    opt_b.step()\n    opt_b.zero_grad()",
        "",
    ),
    "leak": (CLEAR + "loss_b.backward()\nloss_a.backward()\nopt_b.step()\nopt_a.step()", INPUTS, ""),
    "several statements a line": (
        "opt_b.zero_grad(); loss_b.backward(); opt_b.step()\nopt_a.zero_grad(); loss_a.backward(); opt_a.step()",
        f"opt_a.zero_grad(); {INPUTS}; opt_a.step()",
        "",
    ),
    "gradient scaler": (
        CLEAR + "s.scale(loss_b).backward()\ns.step(opt_b)\ns.scale(loss_a).backward()\ns.step(opt_a)\ns.update()",
        "s.scale(loss_a).backward(inputs=list(a.parameters()))\n    s.step(opt_b)",
        "s = torch.amp.GradScaler('cpu') if hasattr(torch, 'compile') else torch.cuda.amp.GradScaler(enabled=False)",
    ),
    "step inside a shared helper": (
        "update(opt_b, loss_b)\nupdate(opt_a, loss_a)",
        "update(opt_a, loss_a)\n    update(opt_b, loss_b)",
        "def update(opt, loss):\n    opt.zero_grad()\n    loss.backward()\n    opt.step()",
    ),
}


def program(body, definitions=""):
    loop = textwrap.indent("x = torch.randn(8, 4)\n" + body, "    ")
    return f"{PRELUDE}{definitions}\nfor it in range(9):\n{loop}\n"


def weights(path):
    variables = runpy.run_path(str(path))
    return torch.cat([p.detach().flatten() for name in "ab" for p in variables[name].parameters()])


def check(project, faulty, correct, expected, definitions="", has_safe_edit=True, **options):
    path = project.write("train.py", program(faulty, definitions))
    result = project.search(**options)
    assert path.read_text() == program(faulty, definitions)
    assert bool(result.safe and not result.safe.remaining) == has_safe_edit, project.story(result)
    texts = [project.texts(fix)["train.py"] for fix in [result.safe] * has_safe_edit + result.alternatives]
    assert any(expected in text for text in texts), project.story(result)
    assert all(fix.assumptions and not fix.remaining for fix in result.alternatives)
    wanted = weights(project.write("wanted.py", program(correct, definitions)))
    for text in texts:
        assert torch.allclose(weights(project.write("got.py", text)), wanted, rtol=1e-5, atol=1e-6), text


@pytest.mark.parametrize("name", ONE_LOSS)
def test_mutation(project, name):
    faulty, correct, expected, definitions = ONE_LOSS[name]
    check(project, faulty + UPDATE, correct + UPDATE, expected, definitions, waits_for_finding=True)


@pytest.mark.parametrize("name", TWO_LOSSES)
def test_order_and_leak(project, name):
    faulty, expected, definitions = TWO_LOSSES[name]
    check(project, LOSSES + faulty, LOSSES + EACH_ITS_OWN, expected, definitions, has_safe_edit="leak" not in name)


def test_a_leak_in_a_program_with_a_strict_checker_of_its_own(project):
    loop = program(LOSSES + TWO_LOSSES["leak"][0], "from gradsafe_plugins import Checker\nChecker(strict=True).start()")
    project.write("train.py", loop)
    assert INPUTS in project.texts(project.search().alternatives[0])["train.py"]


def test_optimizers_that_share_parameters(project):
    shared = "both = [*a.parameters(), *b.parameters()]\nopt_b = torch.optim.SGD(both, lr=0.1)"
    losses = "h = a(a(x).tanh())\nloss_a, loss_b = h.pow(2).mean(), b(h).pow(2).mean()\n"
    faulty = "opt_a.zero_grad()\nloss_a.backward(retain_graph=True)\nopt_a.step()\n"
    faulty += "opt_b.zero_grad()\nloss_b.backward()\nopt_b.step()"
    correct = (
        "ga = torch.autograd.grad(loss_a, both[:2], retain_graph=True)\ngb = torch.autograd.grad(loss_b, both)\n"
        "for p, g in [*zip(both, [0.3 * g for g in ga]), *zip(both, [0.1 * g for g in gb])]:\n    p.data -= g"
    )
    check(project, losses + faulty, losses + correct, "saved_tensors_hooks", shared)


def test_a_teacher_averaged_before_the_backward(project):
    teacher = "import copy\nteacher = copy.deepcopy(b).requires_grad_(False)"
    forward = "loss = (teacher(a(x)) - b(x)).pow(2).mean()\n" + CLEAR
    average = (
        "for t, p in zip(teacher.parameters(), b.parameters()):\n    t.data.mul_(0.5)\n    t.data.add_(p.data / 2)\n"
    )
    steps = "opt_a.step()\nopt_b.step()"
    faulty, correct = forward + average + "loss.backward()\n" + steps, forward + "loss.backward()\n" + average + steps
    check(project, faulty, correct, "loss.backward()\n    for t, p in", teacher)


@pytest.mark.skipif(torch.__version__.startswith("1."), reason="needs use_reentrant")
def test_a_leak_through_a_reentrant_checkpoint(project):
    losses = LOSSES.replace("b(fake).pow", "checkpoint(b[2], b[:2](fake), use_reentrant=True).pow")
    definitions = "from torch.utils.checkpoint import checkpoint"
    faulty = losses + TWO_LOSSES["leak"][0]
    check(project, faulty, LOSSES + EACH_ITS_OWN, "b.requires_grad_(False)", definitions, has_safe_edit=False)


def test_no_optimizer(project):
    descend = "\nb.zero_grad()\ny.mean().backward()\nfor p in b.parameters():\n    p.data -= 0.3 * p.grad"
    check(
        project, "y = b(x).tanh()\ny *= x" + descend, "y = b(x).tanh() * x" + descend, "y = y * x", "del opt_a, opt_b"
    )


def test_weights_clipped_before_the_backward(project):
    clip = "@torch.no_grad()\ndef clip():\n    for p in b.parameters():\n        p.clamp_(-0.2, 0.2)"
    body = "loss = b(x).pow(2).mean()\nb.zero_grad()\n{}\nopt_b.step()"
    unstepped = clip + "\ndel opt_a"
    right = "loss.backward()\nclip()"
    check(project, body.format("clip()\nloss.backward()"), body.format(right), "backward()\n    clip()", unstepped)
