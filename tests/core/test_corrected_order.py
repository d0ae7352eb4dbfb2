"""Runs the corrected order that a finding shows, in stock PyTorch, and compares the weights."""

import random
import re
import textwrap

import pytest
import torch
from loops import Gan, checked, close, mlp, rules

from gradsafe_plugins import Checker, GradSafeError

ITERATIONS = 3


class Program:
    """A loop whose body is given as text, with networks `a`, `b` and so on, and their optimizers `a_opt`, `b_opt`."""

    def __init__(self, folder, body, nets="abc", setup=""):
        self.body, self.nets, self.setup = textwrap.dedent(body).strip(), nets, setup
        self.path = folder / f"loop{abs(hash(body))}.py"
        self.path.write_text(self.body)

    def run(self, source=None, iterations=ITERATIONS):
        torch.manual_seed(0)
        names = {net: mlp(2, 3, 2) for net in self.nets}
        weights = [weight for net in names.values() for weight in net.parameters()]
        names.update({f"{net}_opt": torch.optim.SGD(names[net].parameters(), lr=0.3) for net in self.nets})
        names.update(torch=torch, cost=lambda y, k=1: (y - k).pow(2).mean())
        names["names"] = names  # findings call the optimizers `names['a_opt']` and so on
        exec(self.setup, names)
        code = compile(source or self.body, str(self.path), "exec")
        for _ in range(iterations):
            names["x"] = torch.randn(4, 2)
            exec(code, names)
        return [weight.detach() for weight in weights]

    def in_order_of(self, finding):
        """The lines before and after what the finding shows stay as they are."""
        shown, lines = [entry.site.line for entry in finding.timeline], self.body.splitlines()
        return "\n".join([*lines[: min(shown) - 1], *map(statement, finding.corrected), *lines[max(shown) :]])


def statement(entry):
    if entry.kind in ("clear", "step"):
        return "; ".join(f"{name}.{'step' if entry.kind == 'step' else 'zero_grad'}()" for name in entry.optimizers)
    source, arguments = entry.site.source.strip(), []
    if "inputs=" in entry.note:
        names = re.search(r"<parameters of (.*?)>", entry.note)[1]
        arguments.append(f"inputs=[p for opt in [{names}] for p in opt.param_groups[0]['params']]")
    if "retain_graph=True" in entry.note:
        arguments.append("retain_graph=True")
    return source.replace(".backward(", ".backward(" + "".join(f"{it}, " for it in arguments))


TWIN_CRITICS = """
    first, second, own = cost(b(x)), cost(c(x)), cost(b(a(x)) + c(a(x)))
    b_opt.zero_grad()
    first.backward()
    b_opt.step()
    b_opt.zero_grad()
    second.backward()
    b_opt.step()
    a_opt.zero_grad()
    own.backward()
    a_opt.step()
"""
TEAM = """
    moves, losses, goals = a(x) + b(x) + c(x), [], iter(range(3))
    for opt in a_opt, b_opt, c_opt:
        opt.zero_grad()
        losses.append((moves - next(goals)).pow(2).mean())
        losses.pop().backward(retain_graph=True)
        opt.step()
"""
CLEARS_LAST = """
    judged, own = cost(b(a(x).detach())), cost(b(a(x)), -1)
    judged.backward()
    b_opt.step()
    own.backward()
    a_opt.step()
    a_opt.zero_grad()
    b_opt.zero_grad()
"""
GENERATOR_FIRST = """
    score = b(a(x)); own, judged = cost(score), cost(score, -1)
    a_opt.zero_grad()
    own.backward(retain_graph=True)
    a_opt.step()
    b_opt.zero_grad()
    judged.backward()
    b_opt.step()
"""
ONE_FOR_BOTH = """
b_opt = torch.optim.SGD([*b.parameters(), *c.parameters()], lr=0.3); del c_opt
clear = b_opt.zero_grad; b_opt.zero_grad = lambda: clear(set_to_none=True)
"""


@pytest.mark.parametrize(
    ("body", "setup", "count"),
    [(TWIN_CRITICS, ONE_FOR_BOTH, 2), (TEAM, "", 1), (CLEARS_LAST, "", 1), (GENERATOR_FIRST, "", 1)],
    ids=["twin critics", "team", "clears last", "generator first"],
)
def test_the_one_order_trains_as_the_repaired_run_does(body, setup, count, tmp_path):
    program = Program(tmp_path, body, setup=setup)
    repaired, report = checked(program.run)
    assert rules(report) == ["step-before-backward"] * count
    first = report.findings[0]
    assert first.corrected and all(finding.corrected == first.corrected for finding in report.findings)
    assert close(program.run(program.in_order_of(first)), repaired)


def test_an_early_step_and_a_leak_share_an_order_that_cures_both(tmp_path):
    body = """
        first, second, own = cost(b(x)), cost(c(x)), cost(b(a(x)) + c(a(x)))
        a_opt.zero_grad()
        b_opt.zero_grad()
        c_opt.zero_grad()
        first.backward()
        second.backward()
        b_opt.step()
        own.backward()
        c_opt.step()
        a_opt.step()
    """
    program = Program(tmp_path, body)
    early, leak = checked(program.run)[1].findings
    assert (early.rule, leak.rule, early.corrected) == ("step-before-backward", "gradient-leak", leak.corrected)
    without_leak = program.body.replace("own.backward()", "own.backward(inputs=list(a.parameters()))")
    assert close(program.run(program.in_order_of(leak)), checked(program.run, without_leak)[0])


@pytest.mark.parametrize(
    ("old", "new", "setup"),
    [
        ("own.backward()", "(own + cost(b(a(x)))).backward()", ""),
        ("own.backward()", "later = cost(b(x))\n    own.backward()", ""),
        ("", "", "a_opt.add_param_group({'params': b[0].parameters()})"),
    ],
    ids=["the loss also uses the new weights", "another forward does", "shared parameters"],
)
def test_no_order_is_shown_where_moving_the_step_changes_the_result(old, new, setup, tmp_path):
    body = CLEARS_LAST.replace("b_opt.step()", "b_opt.step()\n    a_opt.zero_grad()").replace(old, new)
    finding = checked(Program(tmp_path, body, setup=setup).run)[1].findings[0]
    assert finding.rule == "step-before-backward" and finding.timeline and not finding.corrected


def test_no_new_forward_is_shown_where_it_would_leave_a_leak(tmp_path):
    body = CLEARS_LAST.replace("\n    b_opt.zero_grad()", "").replace("b_opt.step()", "b_opt.step(); b_opt.zero_grad()")
    with pytest.raises(GradSafeError) as raised:
        checked(Program(tmp_path, body).run)
    assert "stale-graph" in rules(raised.value.report)
    assert all(finding.timeline and not finding.corrected for finding in raised.value.report.findings)


@pytest.mark.parametrize("start", ["", "b_opt.zero_grad()"])
def test_a_late_clear_is_moved_and_no_backward_is_lost(start, tmp_path):
    body = f"""
        a_opt.zero_grad()
        cost(a(x)).backward()
        a_opt.step()
        {start}
        cost(b(x)).backward()
        cost(b(-x), 2).backward()
        b_opt.zero_grad()
        b_opt.step()
    """
    program = Program(tmp_path, body)
    (finding,) = checked(program.run)[1].findings
    finding.corrected = [entry for entry in finding.corrected if entry.kind != "forward"]
    meant = "b_opt.zero_grad()\n" + program.body.replace("b_opt.zero_grad()", "")
    assert close(program.run(program.in_order_of(finding)), program.run(meant))


def test_no_order_is_shown_for_a_backward_that_misses_the_weights(tmp_path):
    body = "a_opt.zero_grad()\ncost(copy(x)).backward()\na_opt.step()"
    (finding,) = checked(Program(tmp_path, body, "a", "copy = torch.nn.Linear(2, 2)").run, None, 6)[1].findings
    assert finding.rule == "step-without-gradient" and finding.timeline and not finding.corrected


def random_body(seed):
    """Each optimizer clears, gets one loss and steps, and the three are interleaved."""
    draw = random.Random(seed)
    outputs = [f"{outer}({inner})" for outer in "abc" for inner in ("x", "a(x)", "b(x)", "c(x)", "shared")]
    first, turns = ["shared = a(x)"], []
    for k, net in enumerate("abc"):
        terms = [draw.choice([it for it in outputs if f"{net}(" in it]), *draw.sample(outputs, draw.randrange(2))]
        loss, is_late = f"loss{k} = cost({' + '.join(terms)}, {k})", draw.random() < 0.25
        first += [loss] * (not is_late)
        backward = f"loss{k}.backward(retain_graph=True)"
        turns.append([f"{net}_opt.zero_grad()", *[loss] * is_late, backward, f"{net}_opt.step()"])
    lines, turn = ["; ".join(first)], draw.choice(turns)
    while any(turns):
        turn = turn if turn and draw.random() < 0.8 else draw.choice([it for it in turns if it])
        lines.append(turn.pop(0))
    return "\n".join(lines)


def is_shown_and_right(seed, folder):
    program = Program(folder, random_body(seed))
    try:
        repaired, report = checked(program.run)
    except GradSafeError:
        return False
    if set(rules(report)) != {"step-before-backward"} or not report.findings[0].corrected:
        return False
    assert close(program.run(program.in_order_of(report.findings[0])), repaired), program.body
    return True


def test_random_loops(tmp_path):
    assert sum(is_shown_and_right(seed, tmp_path) for seed in range(20)) >= 5


def test_the_timeline_shows_the_optimizers_that_are_involved(tmp_path):
    body = """
        judged, own = cost(j(x)), cost(j(i(x)) + sum(net(x) for net in (a, b, c, d, e, f, g, h)))
        j_opt.zero_grad()
        judged.backward()
        j_opt.step()
        i_opt.zero_grad()
        own.backward()
        i_opt.step()
    """
    finding = checked(Program(tmp_path, body, "abcdefghij").run)[1].findings[0]
    (needed,) = [entry for entry in finding.timeline if entry.role == "needed"]
    assert needed.optimizers == [f"names['{net}_opt']" for net in "abcdij"]


@pytest.mark.parametrize("runs_backward", [False, True])
def test_a_step_is_moved_unless_its_closure_runs_a_backward(runs_backward):
    gan = Gan()
    with Checker() as checker:
        for _ in range(2):
            g_loss, d_loss = gan.losses()
            if not runs_backward:
                d_loss.backward()
            gan.d_opt.step(d_loss.backward if runs_backward else lambda: None)  # the second is what Lightning passes
            g_loss.backward()
            gan.g_opt.step()
    (finding,) = checker.report.findings
    assert bool(finding.corrected) is not runs_backward
