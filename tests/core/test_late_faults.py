"""After the window, a fault is named and repaired when it first occurs, or the run is stopped."""

import functools
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from late_loops import LONG, START, overwriting_a_copy, overwriting_an_output, run
from loops import (
    Gan,
    checked,
    close,
    identical,
    mlp,
    non_reentrant,
    outcomes,
    reentrant,
)
from support import TORCH, line_of, needs_script
from torch import nn

from gradsafe_plugins import Checker, GradSafeError

HAS_FUSED = TORCH >= (2, 4)
CHECKPOINTS = [reentrant, *[non_reentrant] * (TORCH >= (2, 1))]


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


def test_a_late_fault_that_occurs_once_has_its_victim_named(device):
    def body(net, h, late):
        y = h.sigmoid()  # the victim
        if late:
            y *= 2  # the culprit
        return y

    (finding,) = checked(run, body, device, [START], check_iters=2)[1].findings
    assert finding.culprit.line == line_of(body, "# the culprit")
    assert [victim.line for victim in finding.victims] == [line_of(body, "# the victim")]


def test_the_window_reopens_to_find_a_victim_that_a_layer_of_torchs_saved(device):
    phases = []

    def body(net, h, late):
        phases.append(checker.phase)
        y = net.inner[1](h)  # the victim
        return y.mul_(2) if late else y

    with Checker(check_iters=2) as checker:
        run(body, device, iterations=START + 6)
    assert (phases[START], phases[START + 1], phases[-1]) == ("idle", "watching", "patched")
    (finding,) = checker.report.findings
    assert [victim.line for victim in finding.victims] == [line_of(body, "# the victim")]


def test_a_rare_fault_is_repaired_each_time_and_does_not_keep_the_window_open(device):
    late, write = range(START, 99, 6), WRITES["method"]
    got, report = checked(run, overwriting_an_output(write), device, late, 60, check_iters=2)
    assert close(got, run(overwriting_a_copy(write), device, late, 60))
    assert report.findings[0].count == 9 and report.checked.iterations <= 6


def assert_repaired(body, device="cpu", start=START):
    """`body` starts with a function that it applies to what is saved. The correct program clones there."""
    faulty, correct = (functools.partial(body, protect) for protect in (lambda x: x, torch.clone))
    got, report = checked(run, faulty, device, [start], start + 2, check_iters=2)
    assert close(got, run(correct, device, [start], start + 2))
    assert {(f.rule, f.outcome, f.iteration) for f in report.findings} == {("saved-tensor-mutated", "repaired", start)}
    return report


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


def test_data_that_is_written_and_then_assigned_is_repaired(device):
    def body(protect, net, h, late):
        y = h * protect(net.table)
        if late:
            net.table.data.mul_(2)
            net.table.data = net.table.data + 1
        return y

    assert_repaired(body, device)


@needs_script
def test_a_silent_write_to_what_a_traced_function_saved_is_repaired():
    traced = torch.jit.trace(lambda x, scale: (x * scale + x).sin() * x, (torch.ones(4, 4), torch.ones(4, 4)))

    def body(protect, net, h, late):
        y = traced(h, protect(net.scale))
        if late:
            net.scale.data.mul_(2)
        return y

    assert_repaired(body)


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

    assert_repaired(body, device)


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

    assert_repaired(body, device)


@pytest.mark.parametrize("silent", [False, True])
def test_a_loop_that_fills_the_rows_of_a_saved_buffer_is_repaired(silent, device):
    def body(protect, net, h, late):
        states = h.new_zeros(41, 4)
        total = 0
        for t in range(40 if late else 0):
            total = total + (protect(states[: t + 1][-2:]) * h[0]).sum(0)
            (states.data if silent else states)[t] = h[1].detach() * t / 40
        return h + total / 40

    (finding,) = assert_repaired(body, device).findings
    assert 0 < finding.copied_bytes <= 2 * 41 * 4 * 4  # each row at most twice, not the buffer for each write


def updating_a_buffer(silent):
    def body(protect, net, h, late):
        metric = (h * protect(net.scale)).sum()
        (net.scale.data if silent else net.scale).mul_(0.99)
        return h + metric if late else h

    return body


def clamping(protect, net, h, late):
    y = protect(h.tanh())
    y.data.clamp_(max=0.1 if late else 2.0)
    return y


def averaging(protect, net, h, late):
    if not hasattr(net, "average"):
        net.average = [net.scale.clone() for _ in range(3)]
    y = h * protect(net.average[1]) if late else h
    torch._foreach_add_([kept.data for kept in net.average], [net.table.data] * 3, alpha=0.01)
    return y


def writing_a_kept_alias(protect, net, h, late):
    if not hasattr(net, "alias"):
        net.alias = net.scale.data
    y = h * protect(net.scale) if late else h
    net.alias.mul_(0.99)
    return y


TURNING = {
    "a metric joins the loss": updating_a_buffer(silent=False),
    "a metric joins the loss, and the write is silent": updating_a_buffer(silent=True),
    "a clamp bites": clamping,
    "a moving average joins the loss": averaging,
    "a buffer is saved before its kept alias is written": writing_a_kept_alias,
    "dropout is switched on": lambda protect, net, h, late: F.dropout(protect(h.relu()), training=late, inplace=True),
    "a weight is saved before its alias is written": lambda protect, net, h, late: (
        h * protect(net.table) if late else h + net.table,
        net.table.detach().mul_(0.99),
    )[0],
}


@pytest.mark.parametrize("name", TURNING)
def test_a_line_that_was_harmless_for_long_is_repaired_when_it_turns_guilty(name, device):
    assert len(assert_repaired(TURNING[name], device, LONG).findings) == 1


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
            losses = [(weight * protect(scale)).sum() for _ in range(24)]
            if batch:
                scale.data.mul_(0.5)
            for loss in losses:
                loss.backward()
        return [weight.grad]

    assert close(checked(program, lambda x: x, check_iters=2)[0], program(torch.clone))


SPARSE_WRITES = {
    "the matrix": lambda matrix, values: matrix.mul_(2),
    "what it was made from": lambda matrix, values: values.mul_(2),
    "its values, silently": lambda matrix, values: matrix._values().data.mul_(3),
}


@pytest.mark.parametrize("name", SPARSE_WRITES)
def test_a_late_write_to_a_sparse_tensor_is_repaired(name):
    def body(protect, net, h, late):
        values = torch.ones(4)
        matrix = torch.sparse_coo_tensor([range(4), range(4)], values)
        y = torch.sparse.mm(protect(matrix), h)
        if late:
            SPARSE_WRITES[name](matrix, values)
        return y

    (finding,) = assert_repaired(body).findings
    assert finding.culprit.line == SPARSE_WRITES[name].__code__.co_firstlineno


def test_a_late_write_through_numpy_is_repaired():
    def body(protect, net, h, late):
        array = np.ones((4, 4), dtype=np.float32)
        y = h * protect(torch.from_numpy(array))
        if late:
            array *= 3
        return y

    assert_repaired(body)


def test_a_write_as_another_type_is_repaired():
    def body(protect, net, h, late):
        turn = torch.complex(net.scale, net.scale)
        y = (h * protect(turn)).abs() + (h * protect(turn)).imag
        if late:
            turn.data.imag.mul_(2)
        return y

    assert_repaired(body)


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


def one_call_site(gan, early):
    """Both orders pass the same lines, so the change does not reopen the window."""
    for iteration in range(START + 4):
        g_loss, d_loss = gan.losses()
        actions = [d_loss.backward, gan.d_opt.step, g_loss.backward, gan.d_opt.zero_grad, gan.g_opt.step]
        for position in (0, 1, 2, 3, 4) if iteration in early else (2, 3, 0, 1, 4):
            actions[position]()
    return gan.run()


@pytest.mark.parametrize("options", OPTIMIZERS)
@pytest.mark.parametrize("early", [range(START, 99), [START]], ids=["from then on", "once"])
def test_an_old_step_that_comes_too_early_is_repaired(options, early, device):
    got, report = checked(one_call_site, Gan(device=device, **options), early, check_iters=2)
    assert close(got, one_call_site(Gan(device=device, **options), []))
    assert outcomes(report) == [("step-before-backward", "repaired")]


@pytest.mark.parametrize("call", CHECKPOINTS)
def test_an_old_step_that_comes_before_a_recomputation_is_stopped(call, device):
    gan = Gan(device=device, judge=call)
    with pytest.raises(GradSafeError, match="cannot be given its old values") as raised:
        checked(one_call_site, gan, [START], check_iters=2)
    assert outcomes(raised.value.report) == [("step-before-backward", "stopped")]
    assert close(list(gan.generator.parameters()), Gan(device=device).run(("correct", START))[:4])


@pytest.mark.parametrize("layer", [nn.Linear, functools.partial(nn.Conv1d, kernel_size=1)], ids=["Linear", "Conv1d"])
def test_an_early_step_of_a_critic_that_was_frozen_for_the_forward_is_repaired(layer):
    def program(early):
        torch.manual_seed(0)
        generator, critic = layer(4, 4), layer(4, 4)
        g_opt, d_opt = (torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic))
        for iteration in range(START + 2):
            g_opt.zero_grad(), d_opt.zero_grad()
            fake = generator(torch.randn(2, 4, 4))
            critic(fake.detach()).pow(2).mean().backward()
            loss = critic.requires_grad_(False)(fake).pow(2).mean()
            critic.requires_grad_(True)
            for action in [d_opt.step, loss.backward][:: 1 if iteration in early else -1]:
                action()
            g_opt.step()
        return [*generator.parameters(), *critic.parameters()]

    got, report = checked(program, [START], check_iters=2)
    assert close(got, program([]))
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
def test_a_late_write_around_a_checkpoint_is_repaired_only_if_the_recomputation_is_compared(call, place, device):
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

    faulty, correct = (functools.partial(body, protect) for protect in (lambda x: x, torch.clone))
    with pytest.raises(GradSafeError, match="was not compared"):
        checked(run, faulty, device, [START], START + 2, check_iters=2)
    got, report = checked(run, faulty, device, [0, START], START + 2, check_iters=2)
    assert close(got, run(correct, device, [0, START], START + 2))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@pytest.mark.parametrize("operation", [torch.tanh, torch.sin], ids=["its output", "its input"])
def test_a_late_write_before_a_double_backward_is_repaired(operation, device):
    def body(protect, net, h, late):
        x = h + 1
        y = protect(operation(protect(x)))
        if late:
            (y if operation is torch.tanh else x).mul_(2)
        return torch.autograd.grad((y + x).sum(), h, create_graph=True)[0] * h

    assert_repaired(body, device)


def by_a_function(y, write):
    class Writing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            write()
            return grad

    return Writing.apply(y)


def by_a_hook(y, write):
    y.register_hook(lambda grad: write())
    return y


def by_a_thread(y, write):
    thread = threading.Thread(target=write)
    thread.start()
    thread.join()
    return y


@pytest.mark.parametrize("writer", [by_a_function, by_a_hook, by_a_thread])
def test_a_late_silent_write_from_elsewhere_is_repaired(writer, device):
    def body(protect, net, h, late):
        def write():
            scale.data.mul_(3)

        scale = net.scale.clone()
        y = h * protect(scale) + 1
        return writer(y, write) if late else y

    assert_repaired(body, device)


def test_a_reason_to_stop_reaches_the_repair_of_an_iteration_that_a_new_call_site_has_split(device):
    def program():
        weights = [torch.ones(2, device=device, requires_grad=True) for _ in range(2)]
        first, second = (torch.optim.SGD([weight], lr=0.1) for weight in weights)
        for iteration in range(START + 1):
            y, scale = weights[0].tanh(), torch.ones(2, device=device)
            losses = y.sum(), weights[1].sum()
            losses[1].register_hook(lambda grad, scale=scale: grad * scale.mean())
            if iteration == START:
                y.detach().mul_(2), scale.mul_(2)
                losses[0].backward()
                first.step()
                losses[1].backward()
            else:
                sum(losses).backward()
                first.step()
            second.step()
            weights[0].grad = weights[1].grad = None

    with pytest.raises(GradSafeError, match="may read a tensor"):
        checked(program, check_iters=2)


def test_a_hook_that_has_always_clipped_through_data_stops_no_repair(device):
    def body(protect, net, h, late):
        y = h * net.scale
        y.register_hook(lambda grad: (grad.data.clamp_(-0.01, 0.01), None)[1])
        gate = protect(y.sigmoid())
        return gate.mul_(2) if late else gate

    assert_repaired(body, device)


def with_an_unseen_write(order, protect, net, h, late):
    y = protect(h.tanh())
    writes = [lambda: y[0].mul_(2), lambda: torch.Tensor.__base__.mul_(y[1], 2)]
    for position in order if late else ():
        writes[position]()
    return y


def test_a_copy_also_protects_against_a_later_write_that_gradsafe_cannot_intercept(device):
    assert_repaired(functools.partial(with_an_unseen_write, (0, 1)), device)


def test_a_copy_comes_too_late_after_a_write_that_gradsafe_cannot_intercept(device):
    with pytest.raises(GradSafeError, match="cannot intercept"):
        checked(run, functools.partial(with_an_unseen_write, (1, 0), lambda x: x), device, [START], check_iters=2)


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


def test_without_always_on_a_known_fault_keeps_the_hooks_on_for_a_late_one(device):
    def body(protect, net, h, late):
        y = protect(h.tanh())
        y += 1
        gate = protect(y.sigmoid())
        if late:
            gate.data.mul_(2)
        return gate

    got, report = checked(run, functools.partial(body, lambda x: x), device, check_iters=2, always_on=False)
    assert close(got, run(functools.partial(body, torch.clone), device))
    assert [(f.outcome, f.iteration) for f in report.findings] == [("repaired", 0), ("repaired", START)]
