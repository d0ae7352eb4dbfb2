"""Random faulty programs are fixed on a few iterations, then compared with an oracle over many.

    PYTHONPATH=tests python -m fuzz.fixes --programs 200
    PYTHONPATH=tests python -m fuzz.fixes --show SEED

Each overwrites a saved tensor whose memory may be shared. The sharing begins, changes or is first read only after the
iterations that `fix` runs. The oracle is the unedited program under hooks that clone every saved tensor.
"""

import argparse
import contextlib
import os
import random
import runpy
import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

import torch

from gradsafe_plugins.fix.containment import NOTHING, Containment
from gradsafe_plugins.fix.runner import CannotGoOn, Runner, Runs
from gradsafe_plugins.fix.search import search
from gradsafe_plugins.fix.trial import Trial
from gradsafe_plugins.job.launch import Program

CHECKED_ITERATIONS, ITERATIONS = 4, 120

PRELUDE = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net, head = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.02)
table, array = torch.rand(16, 6, 4) - 0.5, np.linspace(-1, 1, 384, dtype="float32").reshape(16, 6, 4)
head.register_buffer("state", torch.rand(6, 4) - 0.5)
act, kept, by_name = nn.Hardtanh(-0.3, 0.3, inplace=True), [], {}
layers = nn.ModuleDict({"relu": nn.ReLU(), "drop": nn.Dropout(0.1), "pool": nn.Softsign()})


def change_ways():
    layers["pool"], layers["relu"].inplace = nn.Identity(), True
    layers["drop"].eval()
    for layer in layers.values():
        layer.register_forward_hook(lambda _, inputs, output: kept.append(output))


def load():
    return table[it % 16] if it > 35 else table[[it % 16]][0]


def cached(t):
    return by_name.setdefault("cache", t.detach()) if it > 35 else t


def scale():
    return x.cos() if it < 35 else 0.5


def remember(t):
    if it > 30:
        kept.append(t)
    return t


def remember_first(items):
    if it > 30:
        kept.append(items[0])


def look(t):
    return (head(t.detach().clone()) * x).mean()

"""
# Each makes `y`, and has it saved.
ACTIVATIONS = ["y = net(x).sigmoid()", "y = torch.tanh(net(x))", "y = F.relu(net(x))", "y = net(x).softmax(1)"]
CONSTANTS = ["y = table[it % 16]", "y = torch.from_numpy(array[it % 16])", "y = head.state", "y = x.sin()"]
# These make a new tensor at first, and later return memory that something else holds.
LATER_SHARED = [
    "y = load()",
    "y = cached(x.sin())",
    "source = x.cos()\ny = layers.pool(source)",
    "source = x.cos()\ny = layers.relu(source)",
    "source = x.cos()\ny = layers.drop(source)",
    "source = x.cos()\ny = F.dropout(source, 0.1, it < 35)",
    "source = x.cos()\ny = F.relu(source, it > 35)",
    "source = x.cos()\ny = F.elu(source, inplace=it > 35)",
    "source = x.cos() if it > 35 else x.cos().double()\ny = source.float()",
    "source = x.cos() if it > 35 else x.cos().t().contiguous().t()\ny = source.contiguous()",
    "source = x.cos()\ny = source * 2\nif it > 35:\n    y = source",
]
SAVES = ["loss += (net(x) * y).mean()", "loss += head(y).pow(2).mean()", "loss += torch.mul(net(x), y).tanh().mean()"]
SAVES += ["loss += (y * net(x) * scale()).mean()", "loss += F.mse_loss(net(x), y)", "loss += (y @ net.weight).mean()"]
WRITES = [
    "{} *= 0.9",
    "{} -= x / 9",
    "{} += x.double() / 9 if it > 35 else x / 9",
    "{}.mul_(0.8)",
    "{}.add_(x, alpha=0.1).tanh_()",
    "{}[:, 0] = x[:, 1]",
    "{}[1:3] *= 0.5",
    "{}.data.mul_(0.7)",
    "{0} = act({0})",
    "F.hardtanh({}, -0.2, 0.2, inplace=True)",
    "{}.clamp_(max=99 if it < 20 else 0.1)",
    "{0} /= {0}.pow(2).sum() + 1",
]
CONSTANT_WRITES = ["torch.sin(x, out={})", "{}.copy_(x)"]
# How something else gets hold of `y`, and how that is read.
ALIASES = [
    ("other = y", "other"),
    ("other = y[:]", "other"),
    ("other = y.detach()", "other"),
    ("other = [x, y]", "other[1]"),
    ("other = {'y': (y,)}", "other['y'][0]"),
    ("other = lambda held=y: held", "other()"),
    ("other = iter([y])", "next(other)"),
    ("other = y.detach().numpy()", "torch.tensor(other)"),
    ("kept.append(y)", "kept[len(kept) // 2]"),
    ("by_name[it % 3] = y.data", "by_name[0]"),
    ("net.last = y", "net.last"),
    ("if it == 25:\n    kept.append(y)", "kept[0]"),
    ("if it == 25: by_name['late'] = y.detach()", "by_name['late']"),
    ("remember(y)", "kept[-1]"),
    ("remember_first([y, x])", "kept[-1]"),
    ("y = remember(y) if it > 30 else y", "kept[-1]"),
    ("if it % 30 == 29:\n    y = table[0]", "table[0]"),
]


def indented(text):
    return textwrap.indent(text, "    ")


def generate(seed):
    draw = random.Random(seed)
    is_constant = draw.random() < 0.5
    lines = [draw.choice(CONSTANTS + LATER_SHARED if is_constant else ACTIVATIONS)]
    lines += draw.sample(SAVES, draw.randint(is_constant, 2))
    aliases = draw.sample(ALIASES, draw.choice([0, 0, 1, 1, 1, 2]))
    aliases = [tuple(text.replace("other", f"other{n}") for text in alias) for n, alias in enumerate(aliases)]
    lines += [making for making, _ in aliases]

    write, definitions = draw.choice(WRITES + CONSTANT_WRITES * is_constant), ""
    place = draw.choice(["here", "here", "function", "nested", "module"])
    if place == "here":
        lines.append(write.format("y"))
    else:
        body = indented(f"{write.format('t')}\nreturn t")
        definitions = f"def change(t):\n{body}\n"
        if place == "nested":
            definitions += "\n\ndef outer(u):\n    return change(u) * (u if it > 50 else 1)\n"
        if place == "module":
            method = indented(f"def forward(self, t):\n{body}")
            definitions = f"class Change(nn.Module):\n{method}\n\n\nchange = nn.Sequential(nn.Identity(), Change())\n"
        result = draw.choice(["y", "z"])
        lines.append(f"{result} = {'outer' if place == 'nested' else 'change'}(y)")
        lines += ["loss += z.mean()"] if result == "z" else []
        lines += ["if it > 30:\n    change(table[(it + 8) % 16])"] if draw.random() < 0.3 else []
    readings = [reading for _, reading in aliases] + ["source"] * ("source" in lines[0])
    if draw.random() < 0.6 or place == "here":
        lines.append("loss += head(y).tanh().mean() + y.mean()")
    elif draw.random() < 0.5:
        readings.append("y")
    lines += [f"if it > 40:\n    loss += look({reading})" for reading in readings]

    body = "\n".join(["loss = net(x).mean() + head(x).mean()", *lines])
    if draw.random() < 0.5:
        definitions += f"\n\ndef forward(x):\n{indented(body)}\n    return loss\n"
        body = "loss = forward(x)"
    update = "opt.zero_grad()\nloss.backward()\nopt.step()\n"
    loop = f"if it == 35:\n    change_ways()\nx = torch.randn(6, 4)\n{body}\n{update}"
    return f"{PRELUDE}\n{definitions}\n\nfor it in range({ITERATIONS}):\n{indented(loop)}"


def final_values(path):
    variables = runpy.run_path(str(path))
    tensors = [*variables["net"].parameters(), *variables["head"].state_dict().values(), variables["table"]]
    tensors += variables["kept"]
    return torch.cat([tensor.detach().flatten() for tensor in [*tensors, torch.tensor(variables["array"])]])


def safe_edit(runner, folder):
    """Return the result of a search that stops before it tries alternatives."""

    def tell(line):
        if line == "looking for shorter edits":
            raise CannotGoOn(line)

    containment = Containment(NOTHING, (str(folder),)).strongest()
    trial = Trial(Program("train.py", (), False), str(folder), 300, containment, iterations=CHECKED_ITERATIONS)
    return search(Runs(runner, 60, tell), trial)


def verdict(seed, runner, folder):
    """One of "fixed", "no diff", "no finding" and "WRONG". The current folder must be `folder`."""
    path = folder / "train.py"
    path.write_text(generate(seed))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        wanted = final_values(path)
    result = safe_edit(runner, folder)
    if not result.safe:
        return "no diff" if result.reference.findings or result.stop else "no finding"
    path.write_bytes(result.safe.files[str(path)][1])
    with contextlib.suppress(Exception):
        if torch.allclose(final_values(path), wanted, rtol=1e-4, atol=1e-5):
            return "fixed"
    return "WRONG"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.show is not None:
        print(generate(options.show))
        return 0
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder, Runner() as runner:
        os.chdir(folder)
        for seed in range(options.first, options.first + options.programs):
            outcome = verdict(seed, runner, Path(folder).resolve())
            counts[outcome] += 1
            if outcome in ("WRONG", "no diff"):
                print(f"seed {seed}: {outcome}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int("WRONG" in counts)


if __name__ == "__main__":
    sys.exit(main())
