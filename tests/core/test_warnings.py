"""The warning rules, and the correct loops that resemble their faults."""

import logging

import pytest
import torch
from loops import Gan, checked, identical, mlp, rules
from support import TORCH, line_of, needs_torch2
from torch import nn

from gradsafe_plugins import Checker, GradSafeError


def test_both_backwards_first_is_a_leak_and_numerics_stay(device):
    got, report = checked(Gan(device=device).run, ("leaking", 4))
    assert identical(got, Gan(device=device).run(("leaking", 4)))
    (finding,) = report.findings
    assert (finding.rule, finding.severity, finding.outcome) == ("gradient-leak", "warning", "flagged")
    assert finding.culprit.line == line_of(Gan, "# leaks")
    assert finding.optimizers == {"leaked_into": "d_opt", "meant_for": "g_opt"}
    assert [entry.note for entry in finding.corrected if entry.note] == ["inputs=<parameters of g_opt>"]


def test_a_leak_across_the_iteration_boundary(device):
    def run(gan):
        for _ in range(3):
            gan.critic(torch.randn(8, 4, device=device)).mean().backward()
            gan.d_opt.step()
            gan.d_opt.zero_grad()
            gan.critic(gan.generator(torch.randn(8, 3, device=device))).mean().backward()  # leaks
            gan.g_opt.step()
            gan.g_opt.zero_grad()

    findings = checked(run, Gan(device=device))[1].findings
    assert [(f.rule, f.culprit.line) for f in findings] == [("gradient-leak", line_of(run, "# leaks"))]


def test_strict_stops_at_a_warning_and_ignore_silences_it(device):
    with pytest.raises(GradSafeError, match=r"error\[gradient-leak\]"):
        checked(Gan(device=device).run, ("leaking", 2), strict=True)
    assert (
        rules(checked(Gan(device=device).run, ("leaking", 2), strict=True, ignore="gradient-leak:tests/loops.py")[1])
        == []
    )


def test_an_encoder_may_collect_from_several_tasks(device):
    def run():
        parts = encoder, first, second = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(part.to(device).parameters(), lr=0.1) for part in parts]
        for _ in range(3):
            shared = encoder(torch.randn(4, 3, device=device))
            first(shared).sum().backward(retain_graph=True)
            second(shared).sum().backward()
            encoder.weight.pow(2).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert rules(checked(run)[1]) == []


def assign(make):
    def clear(model):
        for p in model.parameters():
            p.grad = make(p)

    return clear


def each_grad(action):
    return lambda model: [action(p.grad) for p in model.parameters()]


CLEARS = {
    "module": lambda model: model.zero_grad(set_to_none=True),
    "module in place": lambda model: model.zero_grad(set_to_none=False),
    "none": assign(lambda p: None),
    "zeros": assign(torch.zeros_like),
    "data": each_grad(lambda grad: grad.data.zero_()),
    "fill": each_grad(lambda grad: grad.data.fill_(0)),
    "times zero": each_grad(lambda grad: grad.mul_(0)),
    "index": each_grad(lambda grad: grad.__setitem__(..., 0)),
    "copy": each_grad(lambda grad: grad.copy_(torch.zeros_like(grad))),
    "rebind": each_grad(lambda grad: setattr(grad, "data", torch.zeros_like(grad))),
    "foreach": lambda model: torch._foreach_zero_([p.grad for p in model.parameters()]),
}


def plain_loop(device, before_step=None, after_step=None):
    model = mlp(3, 4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.randn(4, 3, device=device)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if before_step:
            before_step(model)
        optimizer.step()  # steps
        if after_step:
            after_step(model)


@pytest.mark.parametrize("way", CLEARS)
def test_clearing_counts_however_it_is_done(way, device):
    assert rules(checked(plain_loop, device, None, CLEARS[way])[1]) == []
    assert rules(checked(plain_loop, device, CLEARS[way])[1]) == ["step-without-gradient"]


def test_a_missing_clear_blames_the_step(device):
    (finding,) = checked(plain_loop, device)[1].findings
    assert (finding.rule, finding.culprit.line) == ("missing-zero-grad", line_of(plain_loop, "# steps"))
    assert (finding.iteration, finding.count) == (1, 3)
    assert "add this" in [entry.note for entry in finding.corrected]


def test_a_clipped_copy_hides_no_missing_clear(device):
    def run():
        first, second = (nn.Parameter(torch.randn(3, device=device)) for _ in range(2))
        optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in (first, second)]
        for _ in range(3):
            optimizers[0].zero_grad()
            (first * second).sum().backward()
            second.grad = second.grad.clamp(-5, 5)
            for optimizer in optimizers:
                optimizer.step()

    assert rules(checked(run)[1]) == ["missing-zero-grad"]


def test_a_server_may_overwrite_what_its_clients_left(device):
    def run():
        shared, local = (nn.Parameter(torch.randn(3, device=device)) for _ in range(2))
        server, client = torch.optim.SGD([shared], lr=0.1), torch.optim.SGD([local], lr=0.1)
        for _ in range(3):
            client.zero_grad()
            (local - shared).square().sum().backward()
            client.step()
            server.zero_grad()
            shared.grad = (shared - local).detach()
            server.step()

    assert rules(checked(run)[1]) == []


def test_a_group_added_later_is_checked(device):
    def run():
        model = mlp(3, 4, 1).to(device)
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
        for iteration in range(12):
            if iteration == 8:
                optimizer.add_param_group({"params": model[2].parameters()})
            model[0].zero_grad()
            model(torch.randn(4, 3, device=device)).sum().backward()
            optimizer.step()

    assert rules(checked(run, check_iters=3)[1]) == ["missing-zero-grad"]


@pytest.mark.parametrize("clears", [True, False])
def test_a_closure_step_is_judged_after_its_closure(clears, device):
    model, x = mlp(3, 4, 1).to(device), torch.randn(8, 3, device=device)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        if clears:
            optimizer.zero_grad()
        loss = (model(x) - 1).pow(2).mean()
        loss.backward()
        return loss

    report = checked(lambda: [optimizer.step(closure) for _ in range(3)])[1]
    assert rules(report) == ([] if clears else ["missing-zero-grad"])
    assert report.checked.steps == 3


class EverySecond(torch.optim.Optimizer):
    """Accumulates, and steps its inner optimizer at every second call."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.calls = inner, 0

    def step(self):
        self.calls += 1
        if self.calls % 2 == 0:
            self.inner.step()
            self.inner.zero_grad()


def test_a_wrapper_optimizer_counts_once_and_may_accumulate(device):
    def run():
        model = mlp(3, 4, 1).to(device)
        optimizer = EverySecond(torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(6):
            model(torch.randn(4, 3, device=device)).sum().backward()
            optimizer.step()

    report = checked(run)[1]
    assert (rules(report), report.checked.steps) == ([], 6)


def test_two_optimizers_may_apply_one_gradient(device):
    def run():
        model = mlp(3, 4, 1).to(device)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2)]
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(4, 3, device=device)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    assert rules(checked(run)[1]) == []


@needs_torch2
@pytest.mark.parametrize("set_to_none", [True, False, None])
def test_steps_inside_backward(set_to_none, device):
    def run():
        model = mlp(3, 4, 1).to(device)
        optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}

        def step(p):
            optimizers[p].step()
            if set_to_none is not None:
                optimizers[p].zero_grad(set_to_none)

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(step)
        for _ in range(4):
            model(torch.randn(4, 3, device=device)).sum().backward()

    assert rules(checked(run)[1]) == (["missing-zero-grad"] if set_to_none is None else [])


@pytest.mark.skipif(TORCH < (2, 4), reason="no GradScaler on the CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_is_no_fault(fused, device):
    def run():
        model = mlp(3, 4, 1).to(device)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**127)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(1e6 * model(torch.randn(4, 3, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    scale, report = checked(run, on_violation="anomaly")
    assert (scale, rules(report)) == (2.0**123, [])


def test_never_stepping_is_hinted_at_and_decided_at_exit(caplog, device):
    def run(gan, steps_at_last):
        for _ in range(6):
            gan.losses()[0].backward()
            gan.g_opt.step()
        if steps_at_last:
            gan.correct()

    with caplog.at_level(logging.INFO, "gradsafe"):
        assert rules(checked(run, Gan(device=device), True, check_iters=3)[1]) == []
    assert "d_opt gets gradient but has not stepped yet" in caplog.text
    assert rules(checked(run, Gan(device=device), False, check_iters=3)[1]) == ["optimizer-never-steps"]


@pytest.mark.parametrize("clears_first", [True, False])
def test_a_clear_inside_a_declared_accumulation(clears_first, device):
    model = mlp(3, 4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Checker() as checker:
        for batch in range(6):
            checker.mark_iteration(batch, accumulating=batch % 3 > 0)
            if clears_first or batch % 3 == 0:
                optimizer.zero_grad()
            model(torch.randn(4, 3, device=device)).sum().backward()
            if batch % 3 == 2:
                optimizer.step()
    found = [(f.rule, f.culprit.source.strip()) for f in checker.report.findings]
    assert found == ([("gradient-discarded", "optimizer.zero_grad()")] if clears_first else [])


def halve_through_data(model):
    for p in model.parameters():
        p.grad.data /= 2


@pytest.mark.parametrize("edit", [halve_through_data, assign(lambda p: p.grad.clamp(-1, 1))])
def test_editing_the_gradient_does_not_hide_a_missing_clear(edit, device):
    assert rules(checked(plain_loop, device, edit)[1]) == ["missing-zero-grad"]
    assert rules(checked(plain_loop, device, edit, CLEARS["module"])[1]) == []


def test_a_clear_through_data_is_seen_right_after_the_window_reopens(device):
    model = mlp(3, 4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Checker(check_iters=2) as checker:
        for iteration in range(9):
            model[0].bias.requires_grad_(iteration != 5)
            model(torch.randn(4, 3, device=device)).sum().backward()
            optimizer.step()
            CLEARS["data"](model)
    assert rules(checker.report) == [] and checker.report.checked.steps > 2
