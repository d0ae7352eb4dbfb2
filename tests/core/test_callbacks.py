"""Python code in a backward cannot be given old values, so no repair is made where it may read new ones."""

import sys

import pytest
import torch
from late_loops import START, run
from loops import checked, close, identical, non_reentrant, outcomes, reentrant, rules, stop_of, train
from support import TORCH, line_of, needs_script, needs_torch2
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker, GradSafeError

REENTRANT = {"use_reentrant": True} if TORCH >= (1, 11) else {}
REGISTRY = {}


class Scaled(torch.autograd.Function):
    """Multiplies by a factor that it gets again, in backward, from `look_up`."""

    @staticmethod
    def forward(ctx, x, look_up):
        ctx.look_up = look_up
        return x * look_up()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.look_up(), None


def by_function(h, factor):
    return Scaled.apply(h, lambda: factor)


def by_hook(h, factor):
    y = h + 0
    y.register_hook(lambda grad: grad * factor)
    return y + 0


def by_address(h, factor):
    """Nothing that can be followed leads from this Function to the factor."""
    REGISTRY["factor"] = factor
    return Scaled.apply(h, lambda: sys._getframe().f_globals["REGISTRY"]["factor"])


def by_checkpoint(h, factor):
    return checkpoint(lambda x: (x + factor).sin(), h, **REENTRANT)


@pytest.mark.parametrize("read", [by_function, by_hook, by_address, by_checkpoint])
def test_a_write_to_what_a_callback_reads_is_named_and_stopped(read, device):
    def body(net, h):
        factor = net.scale * 1
        y = read(h, factor) * factor
        factor.mul_(3)  # culprit
        return y

    assert stop_of(body, device).culprit.line == line_of(body, "# culprit")


@pytest.mark.parametrize("read", [by_function, by_hook, by_checkpoint])
def test_such_a_write_is_stopped_after_the_window_too(read, device):
    def body(net, h, late):
        factor = net.scale * 1
        y = read(h, factor) * factor
        if late:
            factor.mul_(3)  # culprit
        return y

    with pytest.raises(GradSafeError, match="cannot be repaired") as raised:
        checked(run, body, device, check_iters=2)
    (finding,) = raised.value.report.findings
    assert (finding.culprit.line, finding.iteration) == (line_of(body, "# culprit"), START)


@pytest.mark.parametrize("read", [by_function, by_hook, by_checkpoint])
def test_no_repair_is_made_once_what_a_callback_reads_has_been_set_to_another_storage(read, device):
    def body(net, h):
        factor = net.scale * 1
        y = read(h, factor)
        factor.set_(factor * 3)
        return y.tanh().mul_(2)

    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(train, body, device, 1)


def test_a_stop_leaves_the_overwritten_tensor_as_the_program_wrote_it(device):
    x, factor = torch.ones(2, device=device, requires_grad=True), torch.full((2,), 2.0, device=device)
    with pytest.raises(GradSafeError), Checker():
        loss = (by_function(x, factor) * factor).sum()
        version = factor.add_(5)._version
        loss.backward()
    assert (factor.tolist(), factor._version) == ([7.0, 7.0], version)


def filled_late(fault):
    def body(net, h):
        scale = torch.zeros_like(h)
        y = by_hook(h, scale).tanh()
        scale.fill_(2)
        return y.mul_(2) if fault else y * 2

    return body


def test_a_hook_may_be_meant_to_see_a_late_value(device):
    got, report = checked(train, filled_late(fault=False), device)
    assert identical(got, train(filled_late(fault=False), device)) and rules(report) == []


def test_a_repair_beside_such_a_hook_is_refused(device):
    with pytest.raises(GradSafeError, match=r"a gradient hook .* may read a tensor that"):
        checked(train, filled_late(fault=True), device)


def test_a_running_total_in_a_hook_stops_no_repair(device):
    def body(copy):
        total = torch.zeros((), device=device)

        def run(net, h):
            h.register_hook(lambda grad: grad + 0 * total.add_(grad.sum()))
            total.zero_()
            return copy(h.tanh()).mul_(2)

        return run

    assert close(checked(train, body(lambda y: y), device)[0], train(body(torch.clone), device))


def test_an_unseen_write_to_what_a_function_holds_stops_a_repair(device):
    def body(net, h):
        factor = net.scale * 1
        y = by_function(h, factor).tanh()
        torch.Tensor.__base__.mul_(factor, 3)
        return y.mul_(2)

    with pytest.raises(GradSafeError, match="may read a tensor"):
        checked(train, body, device)


def test_a_recomputation_that_repeats_a_write_to_its_input_is_stopped(device):
    def block(x):
        y = x.sin()
        x.data.mul_(0.5)
        return y

    with pytest.raises(GradSafeError, match=f"recomputes .*:{line_of(block, 'x.data.mul_')} overwrote"):
        checked(train, lambda net, h: checkpoint(block, h, **REENTRANT).tanh().mul_(2), device)


def test_a_recomputation_through_a_tensor_that_moved_in_the_graph_is_stopped(device):
    def body(net, h):
        side = net.table.tanh()
        y = checkpoint(lambda x: x * side, h, **REENTRANT)
        side *= 2
        return y

    assert stop_of(body, device).culprit.line == line_of(body, "side *= 2")


@needs_torch2
def test_a_checkpoint_that_updates_a_buffer_only_in_its_forward_is_stopped(device):
    def body(net, h):
        def block(x):
            y = (x @ net.scale).tanh()
            if torch._C._current_graph_task_id() == -1:  # not in the recomputation
                net.scale.mul_(0.5)
            return y

        return checkpoint(block, h, use_reentrant=False)

    assert stop_of(body, device).culprit.line == line_of(body, "net.scale.mul_")


def test_a_function_that_is_handed_a_copy_of_a_weight_finds_its_attributes(device):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            weight.main_grad.add_(grad * x)
            return grad * weight, None

    x, weight = (torch.nn.Parameter(torch.full((2,), value, device=device)) for value in (3.0, 2.0))
    weight.main_grad = torch.zeros(2, device=device)
    with Checker() as checker:
        loss = Fused.apply(x, weight).sum()
        weight.detach().add_(5)
        loss.backward()
    assert (x.grad.tolist(), weight.main_grad.tolist()) == ([2.0, 2.0], [3.0, 3.0])
    assert outcomes(checker.report) == [("saved-tensor-mutated", "repaired")]


def test_a_function_is_not_left_to_accumulate_into_a_copy_of_its_weight(device):
    class Accumulating(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            weight.grad = grad * x
            return grad * weight, None

    x, weight = (torch.full((2,), value, device=device, requires_grad=True) for value in (3.0, 2.0))
    with pytest.raises(GradSafeError, match="handed a copy of a weight"), Checker():
        loss = Accumulating.apply(x, weight).sum()
        weight.detach().add_(5)
        loss.backward()


def test_a_hook_on_a_leaf_that_holds_the_overwritten_tensor_stops_the_repair(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="a gradient hook on a leaf may read"), Checker():
        weight.register_hook(lambda grad: grad + weight.detach())
        loss = (weight * weight).sum()
        weight.detach().mul_(2)
        loss.backward()


def test_a_function_that_holds_a_rebound_activation_stops_the_repair_of_a_later_backward(device):
    first, second = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([second], lr=0.5)
    with pytest.raises(GradSafeError, match="cannot be given its old values"), Checker():
        factor = (first + 1).detach() + second
        held = [factor]
        late = (Scaled.apply(first, lambda: held[0]) * second).sum()
        factor.data = factor.data * 3
        (second * second).sum().backward()
        optimizer.step()
        late.backward(inputs=[first])


@needs_torch2
def test_a_repair_under_forward_mode_is_refused():
    dual = torch.autograd.forward_ad
    weight = torch.ones(2, requires_grad=True)
    with pytest.raises(GradSafeError, match="tangents"), Checker(), dual.dual_level():
        dual.make_dual(weight, torch.ones(2)).tanh().mul_(3).sum().backward()


def test_a_sparse_tensor_is_copied_when_its_values_are_overwritten():
    x, values = torch.ones(2, 1, requires_grad=True), torch.tensor([2.0, 3.0])
    with Checker():
        diagonal = torch.sparse_coo_tensor([[0, 1], [0, 1]], values, (2, 2))
        loss = torch.sparse.mm(diagonal, x * values[:, None]).sum()
        values.mul_(10)
        loss.backward()
    assert x.grad.tolist() == [[4.0], [9.0]]


def test_a_graph_that_outlives_the_checker_gets_pytorchs_error(device):
    with Checker():
        loss = torch.ones(2, device=device, requires_grad=True).exp().mul_(2).sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_late_write_through_data_does_not_spoil_a_patch(device):
    def body(copy):
        iterations = iter(range(6))

        def run(net, h):
            y = copy(h.tanh())
            if next(iterations) >= 4:
                y.data.clamp_(max=0.1)
            return y.mul_(2)

        return run

    assert close(checked(train, body(lambda y: y), device, check_iters=2)[0], train(body(torch.clone), device))


@pytest.mark.skipif(TORCH < (2, 1), reason="no such hooks")
def test_a_hook_that_is_handed_an_overwritten_weight_stops_the_repair(device):
    def decay(leaf):
        leaf.grad += leaf.detach()

    weight = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="a gradient hook on a leaf may read"), Checker():
        weight.register_post_accumulate_grad_hook(decay)
        loss = (weight * weight).sum()
        weight.detach().mul_(2)
        loss.backward()


def halve(tensor: torch.Tensor) -> None:
    tensor.mul_(0.5)


@needs_script
def test_a_scripted_write_to_what_a_checkpoint_reads_is_stopped(device):
    scripted = torch.jit.script(halve)

    def body(net, h):
        y = by_checkpoint(h, net.scale) * net.scale
        scripted(net.scale)  # culprit
        return y

    assert stop_of(body, device).culprit.line == line_of(body, "# culprit")


def test_a_function_that_works_in_place_does_not_block_a_repair(device):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            return x

        @staticmethod
        def backward(ctx, grad):
            assert not vars(ctx)
            return 2 * grad

    got = checked(train, lambda net, h: Double.apply(h).tanh().mul_(2), device)[0]
    assert close(got, train(lambda net, h: (2 * h).tanh() * 2, device))


def test_a_hook_holds_only_the_attributes_that_it_reads(device):
    def body(copy):
        def run(net, h):
            h.register_hook(lambda grad: grad * net.scale)
            net.norm.running_mean.add_(1)
            return copy(h.tanh()).mul_(2)

        return run

    assert close(checked(train, body(lambda y: y), device)[0], train(body(torch.clone), device))


def test_a_function_may_read_the_present_value_of_a_stepped_weight(device):
    def run():
        x, feedback = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
        optimizer = torch.optim.SGD([feedback], lr=0.5)
        loss = Scaled.apply(x, lambda: feedback.detach()).sum()
        feedback.sum().backward()
        optimizer.step()
        loss.backward()
        return [x.grad]

    got, report = checked(run)
    assert identical(got, run()) and rules(report) == []


@needs_torch2
def test_a_checkpoint_that_overwrites_one_of_two_aliases_is_stopped(device):
    def block(first, second):
        y = first.sin()
        first.detach().mul_(0.5)
        return y + second.cos()

    with pytest.raises(GradSafeError, match="writes to it again"):
        checked(train, lambda net, h: checkpoint(block, h, h, use_reentrant=False), device)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_reason_to_stop_counts_against_a_repair_in_another_backward_of_the_iteration(order, device):
    x, scale = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    with pytest.raises(GradSafeError, match="a gradient hook"), Checker():
        losses = by_hook(x, scale).sum(), x.exp().mul_(2).sum()
        scale.mul_(3)
        losses[order[0]].backward()
        losses[order[1]].backward()


def test_a_line_that_was_let_through_as_a_late_value_is_not_repaired_when_it_proves_a_fault(device):
    iterations = iter(range(6))

    def body(net, h):
        factor = net.scale * 1
        y = by_function(h, factor)
        y = y * factor if next(iterations) >= 2 else y
        factor.mul_(3)
        return y

    with pytest.raises(GradSafeError, match=r"an autograd.Function .* may read a tensor"):
        checked(train, body, device)


def test_a_hook_inside_a_recomputation_that_holds_an_overwritten_tensor_stops_the_repair(device):
    def block(x):
        factor = x.detach() + 1
        y = by_hook(x, factor) if torch.is_grad_enabled() else x + 0
        factor += 1
        return y

    with pytest.raises(GradSafeError, match=r"a gradient hook .* may read a tensor"):
        checked(train, lambda net, h: checkpoint(block, h, **REENTRANT).tanh().mul_(2), device)


@pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_a_checkpoint_that_reads_a_buffer_and_then_updates_it_stops_the_repair(call, device):
    def body(net, h):
        def block(x):
            y = (x + net.scale).sin()
            net.scale.add_(1)
            return y

        return call(block, h).tanh().mul_(2)

    with pytest.raises(GradSafeError, match="cannot be repaired: a checkpoint"):
        checked(train, body, device)


@pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_batch_norm_inside_a_checkpoint_does_not_block_a_repair(call, device):
    def body(double):
        return lambda net, h: double(call(lambda x: net.inner(net.norm(x).relu_()), h).tanh())

    got, _ = checked(train, body(lambda y: y.mul_(2)), device)
    assert close(got, train(body(lambda y: y * 2), device))


def test_no_repair_is_made_in_a_graph_that_began_while_the_hooks_were_off(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="could not see what part of the graph saved"), Checker(
        check_iters=2, always_on=False
    ):
        for iteration in range(6):
            scale = torch.ones(2, device=device)
            y = weight * scale
            if iteration == 5:
                weight.sum().backward()  # a new call, which opens the window
                scale.data.mul_(3)
                y = y.tanh().mul_(2)
            y.sum().backward()
