"""After the window, a fault is named and repaired when it first occurs, or the run is stopped."""

import functools

import pytest
import torch
import torch.nn.functional as F
from late_loops import LONG, START, overwriting_a_copy, overwriting_an_output, run
from loops import (
    Gan,
    assert_exact_or_stopped,
    checked,
    close,
    identical,
    mlp,
    non_reentrant,
    outcomes,
    reentrant,
)
from support import TORCH, hooks_are_on, line_of, needs_script
from torch import nn

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.saved.copies import Copies
from gradsafe_plugins.ledger.suspects import LIFE

HAS_FUSED = TORCH >= (2, 4)
CHECKPOINTS = [reentrant, *[non_reentrant] * (TORCH >= (2, 0))]


def set_row(y):
    y[1] = 0.5


def set_by_mask(y):
    y[y > 0] = 0.5


WRITES = {
    "operator": lambda y: y.__imul__(2),
    "method": lambda y: y.add_(1),
    "function": lambda y: torch.relu_(y),
    "layer": lambda y: nn.LeakyReLU(inplace=True)(y),
    "row": set_row,
    "mask": set_by_mask,
    "positions": lambda y: y.__setitem__((torch.tensor([2, 0], device=y.device), slice(1, None)), 0.5),
    "positions along a dimension": lambda y: y.index_fill_(-1, torch.tensor([3, 1], device=y.device), 0.5),
    "view": lambda y: y[:, 1:3].mul_(3),
    "detached": lambda y: y.detach().zero_(),
    "data": lambda y: y.data.sign_(),
    "view of data": lambda y: y.data.t()[2].add_(1),
    "out": lambda y: torch.neg(y.detach(), out=y.detach()),
    "foreach": lambda y: torch._foreach_mul_([y.detach()], 2.0),
    "silent, then loud": lambda y: (y.data[0].add_(1), y[1].mul_(2)),
    "loud, then silent": lambda y: (y[1].mul_(2), y.data[0].add_(1)),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("late", [range(START, 99), [START]], ids=["from then on", "once"])
def test_a_late_write_is_repaired_when_it_first_occurs(name, late, device):
    got, report = checked(run, overwriting_an_output(WRITES[name]), device, late, check_iters=2)
    assert close(got, run(overwriting_a_copy(WRITES[name]), device, late))
    (finding,) = report.findings
    assert (finding.outcome, finding.iteration, finding.count) == ("repaired", START, min(len(late), 5))
    assert finding.culprit.file == __file__ and report.blind_spots == []


def test_the_window_reopens_to_find_the_victim_and_lay_a_patch(device):
    states = []

    def body(net, h, late):
        states.append((checker.phase, hooks_are_on()))
        y = h.sigmoid()  # the victim
        if late:
            y *= 2  # the culprit
        return y

    with Checker(check_iters=2) as checker:
        run(body, device, iterations=START + 6)
    assert states[2 : START + 1] == [("idle", False)] * (START - 1)
    assert (states[START + 1], states[-1]) == (("watching", True), ("patched", True))
    (finding,) = checker.report.findings
    assert finding.culprit.line == line_of(body, "# the culprit")
    assert [victim.line for victim in finding.victims] == [line_of(body, "# the victim")]


def test_a_rare_fault_is_left_to_the_tripwire(device):
    late, write = range(START, 99, 6), WRITES["method"]
    with Checker(check_iters=2) as checker:
        got = run(overwriting_an_output(write), device, late, iterations=60)
        assert checker.phase == "idle" and not hooks_are_on()
    assert close(got, run(overwriting_a_copy(write), device, late, iterations=60))
    assert checker.report.findings[0].count == 9 and checker.report.checked.iterations <= 6


@pytest.mark.parametrize("name", ["method", "data"])
def test_what_an_in_place_operation_on_a_view_saved_is_repaired(name, device):
    def body(in_place, net, h, late):
        rows = net.inner(h[None])[0]
        y = rows.tanh_() if in_place else rows.tanh().clone()
        if late:
            WRITES[name](y)
        return h + y

    got, report = checked(run, functools.partial(body, True), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, False), device, [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_assigned_data_is_not_repaired_after_a_write_to_the_old(device):
    def body(net, h, late):
        y = h * net.table
        if late:
            net.table.data.mul_(2)
            net.table.data = net.table.data + 1
        return y

    with pytest.raises(GradSafeError, match="no longer stands for"):
        checked(run, body, device, [START], check_iters=2)


@needs_script
def test_no_repair_is_made_beside_a_silent_write_that_a_hidden_slot_may_hold():
    scripted = torch.jit.trace(lambda x, scale: (x * scale + x).sin() * x, (torch.ones(4, 4), torch.ones(4, 4)))
    kinds = []

    def body(net, h, late):
        y = scripted(h, net.scale)
        kinds.append(type(y.grad_fn).__name__)
        y = y.tanh()
        if late:
            y *= 2
            net.scale.data.mul_(2)
        return y

    try:
        checked(run, body, "cpu", [START], check_iters=2)
    except GradSafeError as error:
        assert "whose saved tensors cannot be seen" in str(error)
    else:
        assert kinds[START] != "CppFunction"
        pytest.skip("this torch does not fuse the traced function into one node")


INPUT_WRITES = {
    "recorded": lambda x: x.mul_(2),
    "with itself": lambda x: x.mul_(x.clone()),
    "assigned data": lambda x: setattr(x, "data", x.data * 3),
    "transposed": lambda x: x.t_(),
}


@pytest.mark.parametrize("name", INPUT_WRITES)
def test_a_saved_input_is_repaired(name, device):
    def body(protect, net, h, late):
        x = h + 1
        y = protect(x).sin()
        if late:
            INPUT_WRITES[name](x)
        return x + y

    got, report = checked(run, functools.partial(body, lambda x: x), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_a_tensor_that_multiplies_itself_is_repaired(device):
    def faulty(net, h, late):
        x = h + 1
        return x.mul_(x) if late else x

    got, report = checked(run, faulty, device, [START], check_iters=2)
    assert close(got, run(lambda net, h, late: (h + 1).square() if late else h + 1, device, [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_a_constant_that_joins_the_graph_is_repaired(device):
    def body(protect, net, h, late):
        memory = torch.ones_like(h)
        y = h * protect(memory)
        if late:
            memory[0] = h[0]
        return y + memory

    got, _ = checked(run, functools.partial(body, lambda x: x), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [START]))


@pytest.mark.parametrize("silent", [False, True])
def test_a_loop_of_writes_is_undone_row_by_row(silent, device, monkeypatch):
    def body(protect, net, h, late):
        states = h.new_zeros(41, 4)
        total = 0
        for t in range(40 if late else 0):
            total = total + (protect(states[: t + 1][-2:]) * h[0]).sum(0)
            (states.data if silent else states)[t] = h[1].detach() * t / 40
        return h + total / 40

    sizes, take = [], Copies.take
    monkeypatch.setattr(
        Copies, "take", lambda self, tensor, **how: sizes.append(tensor.numel()) or take(self, tensor, **how)
    )
    got, report = checked(run, functools.partial(body, lambda x: x), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    assert 0 < sum(sizes) <= 4 * 41 * 4


@pytest.mark.parametrize("through_data", [False, True])
def test_an_old_line_that_turns_guilty_is_repaired(through_data, device):
    def body(protect, net, h, late):
        y = h * protect(net.scale) if late else h
        (net.scale.data if through_data else net.scale).mul_(0.9)
        return y

    net_views = []

    def with_a_view(protect, net, h, late):
        net_views[:] = net_views or [net.scale[0]]  # so that the write is never alone
        return body(protect, net, h, late)

    got, report = checked(run, functools.partial(with_a_view, lambda x: x), device, [LONG], LONG + 2, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [LONG], LONG + 2))
    assert [(f.outcome, f.iteration) for f in report.findings] == [("repaired", LONG)]


TURNING = {
    "dropout is switched on": lambda protect, net, h, late: F.dropout(protect(h.relu()), training=late, inplace=True),
    "a weight is saved before its alias is written": lambda protect, net, h, late: (
        h * protect(net.table) if late else h + net.table,
        net.table.detach().mul_(0.99),
    )[0],
}


@pytest.mark.parametrize("name", TURNING)
def test_a_line_is_not_trusted_for_what_it_did_in_other_circumstances(name, device):
    got, report = checked(run, functools.partial(TURNING[name], lambda x: x), device, [LONG], LONG + 1, check_iters=2)
    assert close(got, run(functools.partial(TURNING[name], torch.clone), device, [LONG], LONG + 1))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("name", ["method", "data"])
def test_a_graph_that_waits_through_an_inner_loop_is_repaired(name, device):
    def program(protect):
        outer, inner = (torch.ones(3, device=device, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.SGD([inner], lr=0.1)
        for iteration in range(4):
            y = protect(outer.tanh())
            if iteration == 3:
                WRITES[name](y)
            for _ in range(6):
                optimizer.zero_grad()
                inner.square().sum().backward()
                optimizer.step()
            y.sum().backward()
        return [outer.grad]

    assert close(checked(program, lambda x: x, check_iters=2)[0], program(torch.clone))


def test_a_copy_lasts_while_older_graphs_keep_coming_for_it(device):
    def program(protect):
        weight, scale = torch.ones(3, device=device, requires_grad=True), torch.ones(3, device=device)
        for batch in range(2):
            losses = [(weight * protect(scale)).sum() for _ in range(2 * LIFE)]
            if batch:
                scale.data.mul_(0.5)
            for loss in losses:
                loss.backward()
        return [weight.grad]

    assert close(checked(program, lambda x: x, check_iters=2)[0], program(torch.clone))


def test_a_clamp_that_seldom_bites_is_never_trusted(device):
    def body(protect, net, h, late):
        y = protect(h.tanh())
        y.data.clamp_(max=0.1 if late else 2.0)
        return y

    got, report = checked(run, functools.partial(body, lambda x: x), device, [LONG], LONG + 1, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [LONG], LONG + 1))
    assert [finding.iteration for finding in report.findings] == [LONG]


def test_no_repair_is_made_beside_a_write_to_the_values_of_a_sparse_tensor():
    def body(net, h, late):
        values = torch.ones(4)
        y = torch.sparse.mm(torch.sparse_coo_tensor([range(4), range(4)], values), h).tanh()
        if late:
            y *= 2
            values.mul_(2)
        return y

    with pytest.raises(GradSafeError, match="sparse or wrapped tensor"):
        checked(run, body, "cpu", check_iters=2)


def test_a_late_write_to_a_sparse_tensor_is_named():
    def body(net, h, late):
        matrix = torch.eye(4).to_sparse()
        y = torch.sparse.mm(matrix, h)
        if late:
            matrix.mul_(2)  # the sparse write
        return y

    with pytest.raises(GradSafeError) as raised:
        checked(run, body, "cpu", check_iters=2)
    assert raised.value.report.findings[0].culprit.line == line_of(body, "# the sparse write")


def test_a_write_as_another_type_is_exact_or_stopped():
    def body(protect, net, h, late):
        turn = torch.complex(net.scale, net.scale)
        y = (h * protect(turn)).abs() + (h * protect(turn)).imag
        if late:
            turn.data.imag.mul_(2)
        return y

    program = functools.partial(run, functools.partial(body, lambda x: x), "cpu")
    assert_exact_or_stopped(program, run(functools.partial(body, torch.clone), "cpu"), check_iters=2)


def test_a_second_fault_is_repaired_while_another_is_patched(device):
    def body(protect, net, h, late):
        y = protect(net.inner[:2](h))
        y += 1
        gate = protect(y.sigmoid())
        return gate.mul_(2) if late else gate

    got, report = checked(run, functools.partial(body, lambda x: x), device, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device))
    assert [(f.outcome, f.iteration) for f in report.findings] == [("repaired", 0), ("repaired", START)]


class DataSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-self.defaults["lr"])


OPTIMIZERS = [{}, {"optimizer": DataSGD}, *[{"fused": True}, {"foreach": True}] * HAS_FUSED]
JUDGES = [{"judge": lambda critic, fake, call=call: call(critic, fake)} for call in CHECKPOINTS]


def one_call_site(gan, early):
    """Both orders pass the same lines, so nothing but the tripwire notices the change."""
    for iteration in range(START + 4):
        g_loss, d_loss = gan.losses()
        actions = [d_loss.backward, gan.d_opt.step, g_loss.backward, gan.d_opt.zero_grad, gan.g_opt.step]
        for position in (0, 1, 2, 3, 4) if iteration in early else (2, 3, 0, 1, 4):
            actions[position]()
    return gan.run()


@pytest.mark.parametrize("options", OPTIMIZERS + JUDGES)
@pytest.mark.parametrize("early", [range(START, 99), [START]], ids=["from then on", "once"])
def test_an_old_step_that_comes_too_early_is_repaired(options, early, device):
    got, report = checked(one_call_site, Gan(device=device, **options), early, check_iters=2)
    assert close(got, one_call_site(Gan(device=device, **options), []))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@pytest.mark.parametrize("options", OPTIMIZERS)
def test_a_stale_graph_that_starts_late_is_stopped_before_its_step(options, device):
    torch.manual_seed(0)
    cell = mlp(4, 4, 4).to(device)
    options = dict(options)
    optimizer = options.pop("optimizer", torch.optim.SGD)(cell.parameters(), lr=0.1, **options)
    state, steps = torch.ones(2, 4, device=device), 0
    with pytest.raises(GradSafeError) as raised, Checker(check_iters=2):
        for iteration in range(START + 3):
            optimizer.zero_grad()
            state = cell(state if iteration >= START else state.detach())
            state.sum().backward(retain_graph=True)
            optimizer.step()
            steps += 1
    assert (outcomes(raised.value.report), steps) == ([("stale-graph", "stopped")], START)


@pytest.mark.parametrize("call", CHECKPOINTS)
@pytest.mark.parametrize("place", ["inside", "its input"])
def test_a_late_write_around_a_checkpoint_is_repaired(call, place, device):
    def body(protect, net, h, late):
        def block(x):
            y = protect((x * 2).tanh())
            if late and place == "inside":
                y.data.mul_(2)
            return y.sin()

        x = h + 1
        y = call(block, protect(x))
        if late and place == "its input":
            x.data.mul_(3)
        return y

    got, report = checked(run, functools.partial(body, lambda x: x), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device, [START]))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


def test_a_double_backward_is_exact_through_an_output_and_stops_at_a_rewritten_input(device):
    def body(operation, protect, net, h, late):
        x = h + 1
        y = protect(operation(protect(x)))
        if late:
            (y if operation is torch.tanh else x).mul_(2)
        return torch.autograd.grad((y + x).sum(), h, create_graph=True)[0] * h

    got, _ = checked(run, functools.partial(body, torch.tanh, lambda x: x), device, [START], check_iters=2)
    assert close(got, run(functools.partial(body, torch.tanh, torch.clone), device, [START]))
    with pytest.raises(GradSafeError, match="new place in the graph"):
        checked(run, functools.partial(body, torch.sin, lambda x: x), device, [START], check_iters=2)


def with_a_metric(silent, net, h, late):
    metric = (h * net.scale).sum()
    (net.scale.data if silent else net.scale).mul_(0.99)  # trusted
    y = h.tanh()
    if late and silent:
        y *= 2
    return y + metric if late else y


def test_a_trusted_write_whose_holder_joins_the_loss_is_named_and_stopped(device):
    with pytest.raises(GradSafeError, match="had been harmless until now") as raised:
        checked(run, functools.partial(with_a_metric, False), device, [LONG], LONG + 1, check_iters=2)
    assert raised.value.report.findings[0].culprit.line == line_of(with_a_metric, "# trusted")


def test_no_repair_is_made_beside_a_trusted_silent_write(device):
    with pytest.raises(GradSafeError, match=f":{line_of(with_a_metric, '# trusted')} wrote to a tensor"):
        checked(run, functools.partial(with_a_metric, True), device, [LONG], LONG + 1, check_iters=2)


def test_no_repair_is_made_beside_a_write_during_the_backward(device):
    class Scribbler(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            found[0]().data.mul_(2)
            return grad

    found = []

    def body(net, h, late):
        y = (h * net.scale).tanh()
        found[:] = [iter([net.scale]).__next__]
        return Scribbler.apply(y.mul_(2)) if late else y

    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(run, body, device, [START], check_iters=2)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_write_that_passes_no_tap_spoils_the_copy_of_a_part(order, device):
    def body(net, h, late):
        y = h.tanh()
        writes = [lambda: y[0].mul_(2), lambda: torch.Tensor.__base__.mul_(y[1], 2)]
        for position in order if late else ():
            writes[position]()
        return y

    with pytest.raises(GradSafeError, match="passed none of the tripwire's taps"):
        checked(run, body, device, [START], check_iters=2)


@pytest.mark.parametrize("name", ["method", "data"])
def test_a_late_write_without_room_for_a_copy_is_named_and_stopped(name, device):
    with pytest.raises(GradSafeError, match="no room") as raised:
        checked(run, overwriting_an_output(WRITES[name]), device, check_iters=2, max_copy_mb=0)
    assert raised.value.report.findings[0].culprit.file == __file__


def test_the_policy_and_ignore_hold_for_a_late_fault(device):
    with pytest.raises(GradSafeError) as raised:
        checked(run, overwriting_an_output(WRITES["data"]), device, check_iters=2, on_violation="raise")
    assert [(f.outcome, f.iteration) for f in raised.value.report.findings] == [("stopped", START)]
    body = overwriting_an_output(WRITES["data"])
    got, report = checked(run, body, device, check_iters=2, ignore=["saved-tensor-mutated"])
    assert identical(got, run(body, device)) and report.findings == []


def test_without_the_tripwire_no_extension_is_blamed_for_the_closed_window(device):
    def body(net, h, late):
        y = h.tanh()
        y += 1
        gate = y.sigmoid()
        return gate.mul_(2) if late else gate

    with pytest.raises(GradSafeError, match=f"check_iters={START + 2}") as raised:
        checked(run, body, device, check_iters=2, always_on=False)
    assert "C++" not in str(raised.value)
