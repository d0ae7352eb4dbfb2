"""The window closes, repairs last, a change of shape reopens it, and anomaly mode comes and goes."""

import copy
import itertools
import pickle

import pytest
import torch
from loops import Gan, Net, OwnCheckpoint, checked, close, mlp, rules, train
from support import TORCH, hooks_are_on, line_of, torch_state

from gradsafe_plugins import Checker, GradSafeError

FUSED = pytest.param({"fused": True}, marks=pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step"))


NO_WRITES = {
    f"Tensor.{name}"
    for name in ("register_hook", "register_post_accumulate_grad_hook", "data", "detach_", "numpy", "__dlpack__")
}


def faulty(net, h):
    y = h.tanh()  # saved
    y *= 2
    return y


def correct(net, h):
    return h.tanh() * 2


def write_wrappers():
    return [name for name in torch_state()["wrappers"] if name.startswith("Tensor.") and name not in NO_WRITES]


def test_a_healthy_run_goes_idle_after_exactly_the_window(device):
    phases = []
    with Checker(check_iters=3, always_on=False) as checker:
        train(lambda net, h: phases.append(checker.phase) or h, device)
        assert not hooks_are_on() and write_wrappers() == []
    assert phases == ["watching"] * 3 + ["idle"] * 3
    assert checker.report.checked.iterations == 3


@pytest.mark.parametrize(("body", "always_on", "phase"), [(correct, True, "idle"), (faulty, False, "patched")])
def test_the_hooks_stay_on_after_the_window_with_always_on_or_a_known_fault(body, always_on, phase, device):
    with Checker(check_iters=2, always_on=always_on) as checker:
        train(body, device)
        assert checker.phase == phase
        assert hooks_are_on() and "Tensor.add_" in write_wrappers()


def test_a_patch_holds_through_changes_of_shape_mode_and_model(device):
    torch.manual_seed(0)
    model = Net(faulty).to(device)
    reference = copy.deepcopy(model)
    reference.body = correct
    with Checker(check_iters=2) as checker:
        for iteration in range(8):
            if iteration == 4:
                model = pickle.loads(pickle.dumps(copy.deepcopy(model))).eval()
                with pytest.raises(RuntimeError, match=r"shapes|size"):
                    model(torch.ones(1, 9, device=device))
            batches = [torch.randn(1 + iteration, 4, device=device) for _ in range(1 + iteration % 3)]
            got, expected = (
                torch.autograd.grad(sum(net(x).sum() for x in batches), net.first.weight) for net in (model, reference)
            )
            assert close(got, expected)
        assert checker.phase == "patched"


class Block(torch.nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, h):
        return self.body(None, h)


class Incomparable(Block):
    __hash__ = Block.__hash__

    def __eq__(self, other):
        raise AssertionError("as a dataclass with a tensor among its fields would")


def test_a_patch_counts_each_repeat_and_still_hears_of_a_new_fault(device):
    def looped(first, second):
        blocks, calls = [Incomparable(first), Incomparable(first)], itertools.count()

        def body(net, h):
            iteration = next(calls)
            block = blocks[iteration % 2 if iteration < 4 else 0]
            block.body = first if iteration < 8 else second
            return block(h)

        return train(body, device, iterations=12)

    def tripled_in_place(net, h):
        y = h.sigmoid()
        y *= 3
        return y

    with Checker(check_iters=2) as checker:
        got = looped(faulty, tripled_in_place)
    assert close(got, looped(correct, lambda net, h: h.sigmoid() * 3))
    assert [(finding.iteration, finding.count) for finding in checker.report.findings] == [(0, 8), (8, 4)]


def with_penalty(block, h):
    y = block(h)
    (slope,) = torch.autograd.grad(y.sum(), h, create_graph=True)
    return y + slope.pow(2)


@pytest.mark.parametrize(
    "use",
    [OwnCheckpoint.apply, lambda block, h: OwnCheckpoint.apply(block.forward, h), with_penalty],
    ids=["recomputed module", "recomputed function", "double backward"],
)
def test_a_patch_holds_for_what_a_backward_saves(use, device):
    def run(body):
        block = Block(body)
        return train(lambda net, h: use(block, h), device, iterations=8)

    got, report = checked(run, faulty, check_iters=2)
    assert close(got, run(correct))
    assert [(f.culprit.line, f.outcome) for f in report.findings] == [(line_of(faulty, "y *= 2"), "repaired")]
    assert report.checked.iterations < 8


def test_accumulation_keeps_the_window_open_for_two_updates(device):
    model = mlp(3, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Checker(check_iters=2) as checker:
        for batch in range(20):
            checker.mark_iteration(batch + 1000, accumulating=batch % 5 > 0)
            model(torch.randn(2, 3, device=device)).sum().backward()
            if batch % 5 == 4:
                optimizer.step()
                optimizer.zero_grad()
    assert (checker.report.checked.steps, checker.report.checked.backwards) == (2, 10)


@pytest.mark.parametrize("options", [{}, FUSED])
def test_a_step_that_joins_late_is_repaired_at_once(options, device):
    expected = Gan(device=device, **options).run(("generator_alone", 10), ("correct", 8))
    phases = ("generator_alone", 10), ("early_step", 8)
    got, report = checked(Gan(device=device, **options).run, *phases, check_iters=2)
    assert close(got, expected)
    assert [(f.rule, f.count) for f in report.findings] == [("step-before-backward", 8)]


def late_backward(gan):
    for iteration in range(22):
        g_loss, d_loss = gan.losses()
        d_loss.backward()
        gan.d_opt.step()
        if iteration == 20:
            g_loss.backward()


def test_a_backward_that_joins_late_is_stopped_without_always_on(device):
    with pytest.raises(GradSafeError, match="hooks were off") as raised:
        checked(late_backward, Gan(device=device), check_iters=2, always_on=False)
    (finding,) = raised.value.report.findings
    assert (finding.rule, finding.culprit) == ("saved-tensor-mutated", None)


@pytest.mark.skipif(TORCH < (2, 4), reason="no fused CPU step")
def test_after_a_fused_step_such_a_backward_is_a_blind_spot(device):
    _, report = checked(late_backward, Gan(device=device, fused=True), check_iters=2, always_on=False)
    assert any("always_on=False" in spot for spot in report.blind_spots)


def test_pytorchs_own_error_is_explained_and_its_hint_works(device):
    def late():
        calls = iter(range(100))
        return train(lambda net, h: (faulty if next(calls) >= 5 else correct)(net, h), device)

    with pytest.raises(
        GradSafeError, match=r"(?s)modified by an inplace operation.*leave `always_on` at True"
    ) as raised:
        checked(late, check_iters=2, always_on=False)
    assert rules(raised.value.report) == ["saved-tensor-mutated"]
    assert close(checked(late, check_iters=2)[0], train(correct, device))


def test_a_loop_of_ever_changing_shape_does_not_stay_watched(device):
    model = mlp(3, 1).to(device)
    watched = 0
    with Checker(check_iters=2) as checker:
        for _ in range(90):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            watched += checker.phase == "watching"
            optimizer.zero_grad()
            model(torch.randn(2, 3, device=device)).sum().backward()
            optimizer.step()
    assert watched < 30
    assert any("loop changed more than" in spot for spot in checker.report.blind_spots)


def test_anomaly_mode_shows_the_forward_when_the_fault_returns(device):
    with pytest.raises(GradSafeError, match=r"y = h\.tanh") as raised:
        checked(train, faulty, device, on_violation="anomaly")
    (finding,) = raised.value.report.findings
    assert (finding.iteration, finding.count, finding.outcome) == (0, 2, "stopped")
    assert f"line {line_of(faulty, '# saved')}" in finding.forward_traceback


def test_anomaly_mode_goes_off_if_the_fault_does_not_return(device):
    modes = []

    def once(net, h):
        modes.append(torch.is_anomaly_enabled())
        return (faulty if len(modes) in (1, 9) else correct)(net, h)

    got, report = checked(train, once, device, 10, on_violation="anomaly", check_iters=3)
    assert modes[:4] == [False, True, True, True] and not any(modes[5:])
    assert close(got, train(correct, device, 10))
    assert [(f.outcome, f.count) for f in report.findings] == [("repaired", 2)]


def test_the_users_anomaly_mode_is_restored(device):
    with torch.autograd.set_detect_anomaly(True):
        with pytest.raises(GradSafeError):
            checked(train, faulty, device, on_violation="anomaly")
        assert torch.is_anomaly_enabled()


@pytest.mark.parametrize("broken", [lambda h: (h * 0).sqrt(), lambda h: (-h.abs()).sqrt()])
def test_a_non_finite_gradient_is_traced_to_its_forward_and_never_applied(broken, device):
    nets = []
    with pytest.raises(GradSafeError, match="SqrtBackward") as raised:
        checked(train, lambda net, h: nets.append(net) or h + broken(h).nan_to_num(), device, on_violation="anomaly")
    assert rules(raised.value.report) == ["non-finite-gradient"]
    assert "sqrt()" in raised.value.report.findings[0].forward_traceback
    assert all(p.cpu().isfinite().all() for p in nets[0].parameters())
    assert rules(checked(train, lambda net, h: h + broken(h), device)[1]) == ["non-finite-gradient"]


def test_an_inner_loop_does_not_use_up_the_window(device):
    def run(body):
        gan = Gan(device=device)
        for _ in range(3):
            for _ in range(5):
                gan.d_opt.zero_grad()
                gan.critic(torch.randn(8, 4, device=device)).mean().backward()
                gan.d_opt.step()
            gan.g_opt.zero_grad()
            gan.critic(body(None, gan.generator(torch.randn(8, 3, device=device)))).mean().backward()
            gan.g_opt.step()
        return gan.run()

    assert close(checked(run, faulty, check_iters=2)[0], run(correct))
