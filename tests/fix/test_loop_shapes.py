"""The alternatives for SAC, SAM, target networks and teams of agents, against programs that were written separately."""

import contextlib
import re
import runpy
import textwrap

import pytest
import torch

from gradsafe_plugins.cli.fix_result import present
from gradsafe_plugins.fix import detach_edits, loop_edits
from gradsafe_plugins.fix.syntax import NotTried, Workspace
from gradsafe_plugins.fix.trial import Facts

PRELUDE = """\
import copy
import torch
from torch import nn

torch.manual_seed(0)
nets = a, b, c = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3)]
opts = opt_a, opt_b, opt_c = [torch.optim.SGD(net.parameters(), lr=0.3) for net in nets]
slow = copy.deepcopy(b)
unused = torch.optim.SGD(slow.parameters(), lr=0.3)
applied = []

def update(opt, loss, **options):
    opt.zero_grad()
    loss.backward(**options)
    applied.append(torch.cat([p.grad.flatten() for p in opt.param_groups[0]["params"] if p.grad is not None]))
    opt.step()

for it in range(3):
    x = torch.randn(8, 4)
"""


def write(project, name, body):
    return project.write(name, PRELUDE + textwrap.indent(textwrap.dedent(body), "    "))


def assert_trains_as(project, fix, body):
    """Return the variables of the correct program."""
    got = runpy.run_path(str(project.write("got.py", project.texts(fix)["train.py"])))
    wanted = runpy.run_path(str(write(project, "wanted.py", body)))
    for ours, theirs in zip(got["nets"], wanted["nets"]):
        assert all(torch.allclose(p, q, atol=1e-6) for p, q in zip(ours.parameters(), theirs.parameters()))
    return wanted


def titled(fixes, words):
    return next(fix for fix in fixes if words in fix.titles[0])


CRITICS = "update(opt_b, (b(x) - x).pow(2).mean())\nupdate(opt_c, (c(x) + x).pow(2).mean())\n"
POLICY = "move = a(x)\nfirst = b(move)\nsecond = c(move)\nloss = -torch.min(first, second).mean()\n"


def test_a_policy_loss_is_computed_after_both_critics_have_stepped(project, capsys):
    steps = "opt_b.zero_grad()\n(b(x) - x).pow(2).mean().backward()\nopt_b.step()\n"
    steps += "opt_c.zero_grad()\n(c(x) + x).pow(2).mean().backward()\nopt_c.step()\n"
    write(project, "train.py", POLICY + steps + "opt_a.zero_grad()\nloss.backward()\nopt_a.step()")
    result = project.search()
    (differing,) = result.differing
    after = assert_trains_as(project, differing, CRITICS + POLICY + "update(opt_a, loss)")["applied"][2]
    for fix in (result.safe, titled(result.alternatives, "move the backward before the steps")):
        before = assert_trains_as(project, fix, POLICY + "update(opt_a, loss)\n" + CRITICS)["applied"][0]

    present(result)
    diff, words = capsys.readouterr()
    number, distance = len(result.alternatives) + 1, (after - before).norm() / before.norm()
    assert "saved_tensors_hooks" in diff and distance > 0.1
    assert re.search(rf"train differently.*\n  {number}\. train.py:\d+: run the forward after the step\n", words)
    assert f"Difference: the gradient for opt_a was {distance:.0%} off the repaired run's in iteration 0" in words
    assert present(result, pick=number) == 0
    diff, words = capsys.readouterr()
    assert "+    first = b(move)" in diff and "trains differently" in words and "matched" not in words


def test_an_ascent_gets_its_second_forward_and_no_edit_that_makes_it_plain_sgd(project):
    body = """\
        opt_a.zero_grad()
        loss = (a(x) - x).pow(2).mean()
        loss.backward(retain_graph=True)
        ascent = [(p, p.grad.clone()) for p in a.parameters()]
        for p, move in ascent:
            p.data += move
        opt_a.zero_grad()
        loss.backward()
        for p, move in ascent:
            p.data -= move
        opt_a.step()
        """
    write(project, "train.py", body)
    result = project.search()
    assert not result.safe and not result.alternatives and "plain SGD" in project.story(result)
    assert_trains_as(
        project, result.differing[0], body.replace("loss.backward()", "(a(x) - x).pow(2).mean().backward()")
    )


SYNC = "\nslow.load_state_dict(b.state_dict())\nupdate(opt_b, loss)"


def test_a_target_is_computed_under_no_grad(project):
    write(project, "train.py", "goal = 1 + slow(x)\nloss = (b(x) - goal).pow(2).mean()" + SYNC)
    result = project.search()
    assert "no_grad" not in project.texts(result.safe)["train.py"] and not result.differing
    assert "with torch.no_grad():\n        goal = 1 + slow(x)\n" in project.texts(result.alternatives[0])["train.py"]
    assert_trains_as(project, result.alternatives[0], "loss = (b(x) - 1 - slow(x).detach()).pow(2).mean()" + SYNC)


def test_only_the_target_is_cut_where_its_statement_also_runs_a_trained_network(project):
    body = "h = b(x)\nextra = (b(h) - slow(h){}).pow(2).mean()\nloss = h.pow(2).mean() + extra" + SYNC
    write(project, "train.py", body.format(""))
    (differing,) = project.search().differing
    assert_trains_as(project, differing, body.format(".detach()"))


def test_a_network_that_learns_only_through_the_target_is_not_cut_off(project):
    write(project, "train.py", "value = slow(b[0](x))\nloss = value.mean() + b[2](x).pow(2).mean()" + SYNC)
    result = project.search()
    assert not result.differing and "a parameter gets no gradient any more" in project.story(result)


TEAM = """\
moves = torch.cat([net(x) for net in nets], 1)
{}
for k, opt in enumerate(opts):
    {}
    (moves.sum(1) - k).pow(2).mean().div(9).backward(retain_graph=True)
    opt.step()
"""
EACH_AGENT_ALONE = """\
total = sum(net(x) for net in nets).sum(1)
losses = [(total - k).pow(2).mean() / 9 for k in range(3)]
grads = [torch.autograd.grad(loss, list(net.parameters()), retain_graph=True) for loss, net in zip(losses, nets)]
for net, own in zip(nets, grads):
    for p, grad in zip(net.parameters(), own):
        p.data -= 0.3 * grad
"""


@pytest.mark.parametrize("clears_first", [False, True])
def test_the_other_agents_outputs_are_detached(project, clears_first):
    clears = ("for opt in opts: opt.zero_grad()", "") if clears_first else ("", "opt.zero_grad()")
    write(project, "train.py", TEAM.format(*clears))
    result = project.search()
    fix = titled(result.differing if clears_first else result.alternatives, "detach the other agents")
    assert_trains_as(project, fix, EACH_AGENT_ALONE)
    assert any(distance.errors for distance in fix.distances) == clears_first


def test_an_output_that_two_written_out_losses_share_is_detached_in_the_later(project):
    body = "move = a(x)\nloss_a = (move - x).pow(2).mean()\nloss_b = (b(x) - move{}).pow(2).mean()\n"
    body += "update(opt_a, loss_a, retain_graph=True)\nupdate(opt_b, loss_b)"
    write(project, "train.py", body.format(""))
    assert_trains_as(project, titled(project.search().alternatives, "detach move"), body.format(".detach()"))


def first_edit(tmp_path, text, generate):
    """`generate` gets a function that gives the stack of the first line with some words."""
    path = tmp_path.resolve() / "a.py"
    path.write_text(text)
    with contextlib.suppress(NotTried):
        edit = next(generate(lambda words: ((str(path), text[: text.index(words)].count("\n") + 1),)))
        return edit.render()[str(path)].decode()
    return None


def run_again(at):
    return loop_edits.forward_again(Workspace(), Facts(), at("opt.step"), at("loss.backward"), [at("net(")])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("m, loss = f(x), net(x)\n", "m = f(x)\nopt.step()\nloss = net(x)\n"),
        ("m = 1; loss = net(x)\n", "m = 1\nopt.step()\nloss = net(x)\n"),
        ("# why\nm, loss = net(x)\nlog(m)\n", "# why\nm, loss = net(x)\nlog(m)\nopt.step()\nm, loss = net(x)\n"),
        (
            "with amp():\n    m = f(x)\n    loss = net(m)\n",
            "with amp():\n    m = f(x)\nopt.step()\nwith amp():\n    loss = net(m)\n",
        ),
        (
            "loss = 0\nfor x in xs:\n    h = net(x)\n    loss += h\nlog(loss)\n",
            "{0}opt.step()\nloss = 0\nfor x in xs:\n    h = net(x)\n    loss += h\n",
        ),
        (
            "hs = []\nhs.append(net(x))\nloss = sum(hs)\n",
            "hs = []\nopt.step()\nhs.append(net(x))\nloss = sum(hs)\n",
        ),
        (
            "d = {}\nd['g'] = net(x)\nd['m'] = f(x)\nlog(d['m'])\nloss = d['g']\n",
            "d = {{}}\nd['m'] = f(x)\nlog(d['m'])\nopt.step()\nd['g'] = net(x)\nloss = d['g']\n",
        ),
        (
            "d['g'] = net(x)\nlog(d)\nloss = d['g']\n",
            "d['g'] = net(x)\nlog(d)\nopt.step()\nd['g'] = net(x)\nloss = d['g']\n",
        ),
        ("loss = net(x)\nx = next(data)\n", None),
        ("x = next(data)\nx = net(x)\nloss = x.sum()\nlog(loss)\n", None),
        ("h = net(x)\nloss = h.sum()\nh = f(x)\n", None),
    ],
)
def test_the_forward_is_run_again_only_from_the_same_inputs(tmp_path, before, after):
    edited = first_edit(tmp_path, before + "opt.step()\nloss.backward()\n", run_again)
    assert edited == (after and after.format(before) + "loss.backward()\n")


@pytest.mark.parametrize(
    ("clear", "after"), [("opt", "opt.zero_grad()\nloss = net(x)\n"), ("own", "loss = net(x)\nown.zero_grad()\n")]
)
def test_the_forward_goes_between_the_two_updates(tmp_path, clear, after):
    edited = first_edit(tmp_path, f"loss = net(x)\nopt.step()\n{clear}.zero_grad()\nloss.backward()\n", run_again)
    assert edited == f"opt.step()\n{after}loss.backward()\n"


OWN = "[out if i == {} else out.detach() for i, out in enumerate(outs)]"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("for k in range(n):\n    f(cat(outs))", f"for k in range(n):\n    f(cat({OWN.format('k')}))"),
        (
            "f\n# why\nmu = cat([o for o in outs], 1)\nfor m, o in team:\n    f(mu)",
            f"f\nfor index, (m, o) in enumerate(team):\n    # why\n    mu = cat({OWN.format('index')}, 1)\n    f(mu)",
        ),
        (
            "mu = stack(outs)\nlog(mu)\nfor k in range(n):\n    f(mu)",
            f"mu = stack(outs)\nlog(mu)\nfor k in range(n):\n    mu = stack({OWN.format('k')})\n    f(mu)",
        ),
    ],
)
def test_where_the_agents_outputs_are_joined(tmp_path, before, after):
    edited = first_edit(
        tmp_path, before + ".backward()\n", lambda at: detach_edits.detach_other_agents(Workspace(), at("f("))
    )
    assert edited == after + ".backward()\n"
