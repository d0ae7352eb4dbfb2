"""A recomputation that would use overwritten values stops the run, and any other is left alone."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loops import (
    Gan,
    OwnCheckpoint,
    assert_exact_or_stopped,
    checked,
    close,
    direct,
    identical,
    mlp,
    non_reentrant,
    outcomes,
    reentrant,
    rules,
    stop_of,
    train,
)
from support import TORCH, line_of, needs_torch2
from torch import nn

from gradsafe_plugins import Checker, GradSafeError

CHECKPOINTS = pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])


def partly(call):
    """A critic whose first layer is read only by a recomputation, while the rest is saved."""
    return lambda critic, fake: critic[1:](call(critic[0], fake))


class MasterWeights(torch.optim.Optimizer):
    """Lists copies of the weights, as mixed-precision optimizers do, and writes the model at the end of a step."""

    def __init__(self, parameters, lr):
        self.model = list(parameters)
        super().__init__([parameter.detach().clone() for parameter in self.model], {"lr": lr})

    def zero_grad(self):
        for parameter in self.model:
            parameter.grad = None

    def step(self):
        for parameter, master in zip(self.model, self.param_groups[0]["params"]):
            master.sub_(self.defaults["lr"] * parameter.grad)
            parameter.data.copy_(master)


@CHECKPOINTS
def test_weights_that_a_step_writes_without_listing_them_are_noticed(call, device):
    with pytest.raises(GradSafeError, match="cannot be repaired: a checkpoint") as raised:
        checked(Gan(MasterWeights, device, partly(call)).run, ("early_step", 1), ignore=["step-without-gradient"])
    assert [finding.culprit.line for finding in raised.value.report.findings] == [line_of(MasterWeights, "copy_")]


@CHECKPOINTS
def test_an_update_by_hand_inside_another_backward_is_not_passed_off_as_repaired(call, device):
    critic, x = mlp(4, 4, 1).to(device), torch.randn(4, 4, device=device, requires_grad=True)

    def update(_):
        for parameter in critic.parameters():
            parameter.data.mul_(0.5)

    with pytest.raises(GradSafeError, match=f"recomputes .*:{line_of(update, 'mul_')} overwrote"), Checker():
        waiting = partly(call)(critic, x).sum()
        other = x * 2
        other.register_hook(update)
        other.sum().backward()
        waiting.backward()


def test_a_recomputation_that_hands_its_work_to_another_thread_is_stopped(device):
    x, factor = torch.ones(2, device=device, requires_grad=True), torch.full((2,), 2.0, device=device)

    def block(h):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(OwnCheckpoint.apply, lambda inner: inner * factor, h).result()

    with pytest.raises(GradSafeError, match="cannot be repaired"), Checker():
        loss = (reentrant(block, x) * factor).sum()
        factor.add_(5)
        loss.backward()


class Adapted(nn.Linear):
    """As a LoRA layer: merging moves a term into the weight, and a flag says so."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("delta", torch.randn(4, 4))
        self.merged = {}

    def forward(self, x):
        return (super().forward(x) + (0 if self.merged else x @ self.delta.t())).tanh()

    def merge(self):
        self.weight.data += self.delta
        self.merged["default"] = 1


def test_an_adapter_that_is_merged_before_its_recomputation_is_stopped(device):
    layer, x = Adapted().to(device), torch.randn(4, 4, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="cannot be given its old values"), Checker():
        loss = reentrant(layer, x).sum()
        layer.merge()
        loss.backward()


@pytest.mark.parametrize("change", ["eval", "replace"])
def test_no_repair_is_made_beside_a_checkpoint_whose_module_has_changed(change, device):
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device)
    with pytest.raises(
        GradSafeError, match="cannot be repaired: in the same backward, a checkpoint recomputes"
    ), Checker():
        loss = reentrant(block, torch.randn(4, 4, device=device, requires_grad=True)).tanh().mul_(2).sum()
        if change == "eval":
            block.eval()
        else:
            block[0].weight = nn.Parameter(block[0].weight.detach() * 2)
        loss.backward()


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return (x + self.shift).sin()


@CHECKPOINTS
@pytest.mark.parametrize("is_sliced", [False, True], ids=["a module", "a slice that only the checkpoint holds"])
def test_no_repair_is_made_once_a_buffer_of_a_checkpointed_module_is_overwritten(is_sliced, call, device):
    layers = nn.Sequential(Shifted(), nn.Tanh()).to(device)

    def body(net, h):
        y = call(layers[:1] if is_sliced else layers, h)
        layers[0].shift.mul_(3)
        return y.tanh().mul_(2)

    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(train, body, device, 1)


@needs_torch2
@CHECKPOINTS
def test_an_overwritten_buffer_that_a_recomputation_only_adds_is_named_at_once(call, device):
    layer = Shifted().to(device)

    def body(net, h):
        y = call(layer, h)
        layer.shift.data.mul_(3)  # culprit
        return y

    assert stop_of(body, device).culprit.line == line_of(body, "# culprit")


@needs_torch2
def test_a_weight_that_the_last_operation_of_a_recomputation_casts_is_named():
    x, weight = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    with pytest.raises(GradSafeError, match="recomputes part of the graph from it"), Checker():
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = non_reentrant(lambda rows: rows @ weight, x.exp()).sum()
        weight.data.mul_(2)
        loss.backward()


def test_a_stepped_weight_is_named_where_a_recomputation_uses_it_on_a_new_thread():
    x, weight = torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=1)

    def on_a_thread(h):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.mul, h, weight).result()

    with pytest.raises(GradSafeError, match="step-before-backward"), Checker():
        loss = reentrant(lambda h: reentrant(on_a_thread, h), x.exp()).sum()
        weight.sum().backward()
        optimizer.step()
        loss.backward()


@needs_torch2
def test_a_stepped_weight_ahead_of_a_checkpoint_is_not_taken_for_its_own(device):
    shift, weight = (nn.Parameter(torch.ones(2, device=device)) for _ in range(2))
    optimizer = torch.optim.SGD([shift], lr=1)
    for _ in range(5000):  # puts this thread's sequence numbers ahead of those of the device's thread
        shift.neg()
    with Checker() as checker:
        loss = non_reentrant(lambda h: h.sin() * weight, shift + 1).sum()
        shift.sum().backward()
        optimizer.step()
        (gradient,) = torch.autograd.grad(loss, weight)
    assert torch.equal(gradient, torch.full_like(gradient, 2).sin()) and rules(checker.report) == []


def with_a_growing_cache(call, net, h):
    cache, outputs = torch.zeros_like(h), []
    for row in range(2):
        cache.data[row] = h[row].detach()
        outputs.append(call(lambda x, row=row: (x @ cache[: row + 1].t()).tanh().sum(1, keepdim=True), h))
    return h + sum(outputs)


def with_a_loss_beside_its_mask(call, net, h):
    state = {"mask": torch.ones_like(h), "losses": torch.zeros_like(h)}
    y = call(lambda x: net.inner(x * state["mask"]), h)
    state["losses"] += y.square()
    return y + state["losses"]


def with_a_step_counter(call, net, h):
    steps = torch.zeros((), dtype=torch.long)
    y = call(lambda x: net.inner(x) if steps >= 0 else x, h)
    steps += 1
    return y


def with_noise_drawn_row_by_row(call, net, h):
    noise = torch.zeros(2, *h.shape, device=h.device)
    for row in range(2):
        noise[row].add_(row + 1)
        h = call(lambda x, row=row: (x + noise[row]).sin(), h)
    return h


def with_the_type_of_a_running_sum(call, net, h):
    total = h * 1
    total += call(lambda x: x.sin().type_as(total), h)
    return total


@CHECKPOINTS
@pytest.mark.parametrize(
    "body",
    [
        with_a_growing_cache,
        with_a_loss_beside_its_mask,
        with_a_step_counter,
        with_noise_drawn_row_by_row,
        with_the_type_of_a_running_sum,
    ],
)
def test_a_checkpoint_may_hold_values_that_change_if_it_does_not_compute_from_them(body, call, device):
    got, report = checked(train, functools.partial(body, call), device)
    assert close(got, train(functools.partial(body, direct), device)) and rules(report) == []


class Stashing(nn.Linear):
    def forward(self, x):
        y = super().forward(x).tanh()
        self.last = y.detach()
        return y


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


@CHECKPOINTS
@pytest.mark.parametrize("kind", [Stashing, Counting])
def test_a_checkpointed_module_that_only_keeps_notes_stops_no_repair(kind, call, device):
    def gradients(double):
        torch.manual_seed(0)
        layer = kind(4, 4).to(device)
        return train(lambda net, h: double(call(layer, h).tanh()), device)

    got, report = checked(gradients, lambda y: y.mul_(2))
    assert close(got, gradients(lambda y: y * 2)) and outcomes(report) == [("saved-tensor-mutated", "repaired")]


class ScaledLate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x + 0

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


def by_hook(x, scale):
    y = x + 0
    y.register_hook(lambda grad: grad * scale)
    return y


@pytest.mark.parametrize("read", [by_hook, ScaledLate.apply])
def test_a_graph_that_gets_no_backward_does_not_make_a_late_value_a_fault(read, device):
    logged = []

    def body(net, h):
        scale = torch.ones_like(h)
        y = read(h, scale).tanh()
        logged.append(h * scale)
        scale.fill_(3)
        return y

    got, report = checked(train, body, device)
    assert identical(got, train(body, device)) and rules(report) == []


def test_only_a_branch_that_is_run_makes_a_late_value_a_fault(device):
    def gradients(count):
        inputs = [torch.ones(2, device=device, requires_grad=True) for _ in range(2)]
        scale = torch.ones(2, device=device)
        loss = (by_hook(inputs[0], scale) + inputs[1] * scale).sum()
        scale.fill_(3)
        return torch.autograd.grad(loss, inputs[:count])

    (got,), report = checked(gradients, 1)
    assert got.tolist() == [3, 3] and rules(report) == []
    with pytest.raises(GradSafeError, match="a gradient hook"):
        checked(gradients, 2)


def test_a_counter_that_a_recomputation_updates_is_left_alone(device):
    def run(factor):
        x, state = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)

        def block(h):
            if torch.is_grad_enabled():
                state.add_(1)
            return h.sin()

        loss = reentrant(block, x).sum()
        state.mul_(factor)
        loss.backward()
        return [state]

    got, report = checked(run, 2)
    assert identical(got, run(2)) and rules(report) == []


def test_a_function_that_reuses_its_saved_tensor_in_backward_does_not_block_a_repair(device):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            scratch = x.clone().exp_()
            ctx.save_for_backward(scratch)
            return scratch.clone()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(grad)

    got, _ = checked(train, lambda net, h: Exp.apply(h).tanh().mul_(2), device)
    assert close(got, train(lambda net, h: h.exp().tanh() * 2, device))


STATEFUL = {
    "same values": lambda layer: layer.weight.data.clamp_(-9, 9),
    "rebinding": lambda layer: setattr(layer.weight, "data", layer.weight.data.clamp(-9, 9)),
}


def touching(touch, call, double):
    def block(net, x):
        touch(net.inner[0])
        return net.inner(x)

    return lambda net, h: double(call(lambda x: block(net, x), h).tanh())


@CHECKPOINTS
@pytest.mark.parametrize("name", STATEFUL)
def test_a_checkpoint_that_rewrites_its_weights_is_left_alone_and_never_repaired_wrongly(name, call, device):
    got, report = checked(train, touching(STATEFUL[name], call, lambda y: y * 2), device)
    assert identical(got, train(touching(STATEFUL[name], call, lambda y: y * 2), device)) and rules(report) == []
    assert_exact_or_stopped(lambda: train(touching(STATEFUL[name], call, lambda y: y.mul_(2)), device), got)


@CHECKPOINTS
def test_a_checkpoint_that_hands_its_weights_to_numpy_is_left_alone_but_allows_no_repair(call):
    def read(layer):
        return layer.weight.detach().numpy()

    got, report = checked(train, touching(read, call, lambda y: y * 2))
    assert identical(got, train(touching(read, call, lambda y: y * 2))) and rules(report) == []
    stop_of(touching(read, call, lambda y: y.mul_(2)), "cpu", "cannot be repaired: a checkpoint")


@CHECKPOINTS
@pytest.mark.parametrize("twice", [False, True])
def test_a_checkpoint_that_rebinds_its_weight_before_using_it_is_left_alone(twice, call, device):
    def body(net, h):
        def block(x):
            net.table.data = net.table.data * (net.scale > 1)
            return (x @ net.table).tanh()

        return call(block, h) + (call(block, h * 2) if twice else 0)

    got, report = checked(train, body, device)
    assert identical(got, train(body, device)) and rules(report) == []


@pytest.mark.skipif(TORCH < (2, 3), reason="no torch.export")
def test_exporting_a_model_that_writes_in_place_is_left_alone():
    class Twice(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            y = h * h
            h.mul_(2).add_(1)
            return y + h

    model, x = Twice(4, 4), torch.randn(2, 4)
    with Checker() as checker:
        copy.deepcopy(model).weight.pow(2).sum().backward()
        exported = torch.export.export(model, (x,), strict=False)
    assert exported.graph is not None and rules(checker.report) == []


def test_a_loop_that_updates_weights_by_hand_is_a_fault_for_the_unsaved_ones_too(device):
    def program():
        critic, x = mlp(4, 4, 1).to(device), torch.randn(4, 4, device=device, requires_grad=True)
        loss = partly(OwnCheckpoint.apply)(critic, x).sum()
        with torch.no_grad():
            for parameter in critic.parameters():
                parameter.add_(1)  # culprit
        loss.backward()

    with pytest.raises(GradSafeError, match="cannot be given its old values") as raised:
        checked(program)
    assert [finding.culprit.line for finding in raised.value.report.findings] == [line_of(program, "# culprit")]


@needs_torch2
def test_a_recomputation_from_autocasts_cached_casts_of_stepped_weights_is_stopped():
    with pytest.raises(GradSafeError, match="cannot be given its old values"), Checker():
        gan = Gan(judge=reentrant)
        with torch.autocast("cpu"):
            g_loss, d_loss = gan.losses()
        d_loss.backward()
        gan.d_opt.step()
        with torch.autocast("cpu"):
            gan.critic[0](torch.ones(4))  # leaves casts of the new weights in the block's cache
            g_loss.backward()


def with_a_teacher(call, restores):
    def body(net, h):
        y, weights = call(net.inner, h), list(net.inner.parameters())
        backup = [weight.data for weight in weights]
        for weight in weights:
            weight.data = weight.data / 2  # swapped in
        with torch.no_grad():
            target = net.inner(h)
        for weight, values in zip(weights, backup):
            weight.data = values if restores else values * 2
        return y - target

    return body


@CHECKPOINTS
def test_weights_may_be_swapped_for_their_average_and_back(call, device):
    got, report = checked(train, with_a_teacher(call, restores=True), device)
    assert identical(got, train(with_a_teacher(call, restores=True), device))
    assert rules(report) == []


@CHECKPOINTS
def test_weights_that_are_not_swapped_back_stop_the_run(call, device):
    finding = stop_of(with_a_teacher(call, restores=False), device)
    assert finding.culprit.line == line_of(with_a_teacher, "# swapped in")


@CHECKPOINTS
def test_a_line_that_first_wrote_only_to_other_tensors_is_still_followed(call, device):
    calls = []

    def body(net, h):
        calls.append(None)
        time = torch.ones((), device=device)
        y = call(lambda x: net.inner(x * time), h)
        later = time if len(calls) > 8 else time.clone()
        later += 0.1  # the writer
        return y

    with pytest.raises(GradSafeError) as stop:
        checked(train, body, device, 10, check_iters=2)
    assert [finding.culprit.line for finding in stop.value.report.findings] == [line_of(body, "# the writer")]


def with_adapted_statistics(call, device, is_training, double=lambda y: y * 2):
    norm = nn.BatchNorm1d(4).to(device)

    def body(net, h):
        y = call(norm.train(is_training), h).tanh()
        with torch.no_grad():
            norm.train()(h * 5)  # the writer
        norm.train(is_training)
        return double(y)

    return body


@CHECKPOINTS
@pytest.mark.parametrize("check_iters", [1, 20])
def test_statistics_that_change_before_an_eval_norm_is_recomputed_are_named(call, check_iters, device):
    with pytest.raises(GradSafeError) as stop:
        checked(train, with_adapted_statistics(call, device, False), device, check_iters=check_iters)
    (finding,) = stop.value.report.findings
    assert finding.culprit.line == line_of(with_adapted_statistics, "# the writer")


@CHECKPOINTS
def test_statistics_that_change_before_an_eval_norm_is_recomputed_forbid_a_repair(call, device):
    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(train, with_adapted_statistics(call, device, False, lambda y: y.mul_(2)), device, 1)


@CHECKPOINTS
def test_statistics_that_change_before_a_training_norm_is_recomputed_allow_a_repair(call, device):
    got, report = checked(train, with_adapted_statistics(call, device, True, lambda y: y.mul_(2)), device)
    assert close(got, train(with_adapted_statistics(direct, device, True), device))
    assert (outcomes(report), report.blind_spots) == ([("saved-tensor-mutated", "repaired")], [])


def nested_write_through_a_list(double):
    def inner(x, others):
        y = x * x
        others[0].data.sub_(0.5)
        return y * x

    def outer(h):
        x = h.tanh()
        return non_reentrant(functools.partial(inner, others=[x]), x)

    return lambda net, h: double(non_reentrant(outer, h).sigmoid())


@needs_torch2
def test_a_nested_checkpoints_write_through_a_second_reference_forbids_a_repair(device):
    with pytest.raises(GradSafeError, match="cannot be repaired"):
        checked(train, nested_write_through_a_list(lambda y: y.mul_(2)), device, 1)


@CHECKPOINTS
def test_a_checkpoint_that_folds_its_own_statistics_is_left_alone(call, device):
    def folded():
        norm, largest = nn.BatchNorm1d(4).to(device), torch.zeros((), device=device)

        def block(x):
            largest.copy_(x.detach().max())  # as a quantizer's observer does
            return norm(x * (norm.weight / norm.running_var.sqrt())).tanh()

        return lambda net, h: call(block, h)

    got, report = checked(train, folded(), device)
    assert identical(got, train(folded(), device)) and rules(report) == []
