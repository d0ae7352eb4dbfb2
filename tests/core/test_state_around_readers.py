"""Writes from unusual places, and Python state that a rewind cannot put back."""

import copy
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loops import Gan, OwnCheckpoint, checked, close, identical, mlp, non_reentrant, outcomes, reentrant, rules, train
from support import TORCH, needs_torch2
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
def test_weights_that_a_step_writes_without_listing_them_are_rewound(call, device):
    gan = Gan(MasterWeights, device, partly(call))
    got, report = checked(gan.run, ("early_step", 4), ignore=["step-without-gradient"])
    assert close(got, Gan(device=device).run(("correct", 4)))
    assert {outcome for _, outcome in outcomes(report)} == {"repaired"}


@CHECKPOINTS
def test_an_update_by_hand_inside_another_backward_is_not_passed_off_as_repaired(call, device):
    critic, x = mlp(4, 4, 1).to(device), torch.randn(4, 4, device=device, requires_grad=True)

    def update(_):
        for parameter in critic.parameters():
            parameter.data.mul_(0.5)

    with pytest.raises(GradSafeError, match="cannot be given its old values"), Checker():
        waiting = partly(call)(critic, x).sum()
        other = x * 2
        other.register_hook(update)
        other.sum().backward()
        waiting.backward()


def test_a_reader_that_a_recomputation_makes_on_another_thread_sees_the_same_past(device):
    x, factor = torch.ones(2, device=device, requires_grad=True), torch.full((2,), 2.0, device=device)

    def block(h):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(OwnCheckpoint.apply, lambda inner: inner * factor, h).result()

    with Checker():
        loss = (reentrant(block, x) * factor).sum()
        factor.add_(5)
        loss.backward()
    assert x.grad.tolist() == [4, 4]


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


def test_weights_are_not_rewound_under_a_flag_that_changed_with_them(device):
    layer, x = Adapted().to(device), torch.randn(4, 4, device=device, requires_grad=True)
    with pytest.raises(GradSafeError, match="own method made the write"), Checker():
        loss = reentrant(layer, x).sum()
        layer.merge()
        loss.backward()


@pytest.mark.parametrize("change", ["eval", "replace"])
def test_no_repair_is_made_beside_a_checkpoint_whose_module_has_changed(change, device):
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(device)
    with pytest.raises(GradSafeError, match="has changed its mode"), Checker():
        loss = reentrant(block, torch.randn(4, 4, device=device, requires_grad=True)).tanh().mul_(2).sum()
        if change == "eval":
            block.eval()
        else:
            block[0].weight = nn.Parameter(block[0].weight.detach() * 2)
        loss.backward()


class Cached(nn.Linear):
    """Keeps a product of its weight for as long as the weight's version stays the same."""

    version = cache = None

    def forward(self, x):
        if self.version != self.weight._version:
            self.version, self.cache = self.weight._version, self.weight.detach().sum()
        return (super().forward(x) * self.cache).tanh()


class CachedUntilCleared(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.helper = types.SimpleNamespace(by_dtype={})

    def forward(self, x):
        return (super().forward(x) * self.helper.by_dtype.setdefault(x.dtype, self.weight.sum().item())).tanh()


@CHECKPOINTS
@pytest.mark.parametrize("kind", [Cached, CachedUntilCleared])
def test_old_weights_are_not_left_behind_in_a_cache(kind, call, device):
    def judge(critic, fake):
        score = partly(call)(critic, fake)
        if kind is CachedUntilCleared:
            critic[0].helper.by_dtype.clear()
        return score

    gan = Gan(device=device, judge=judge).with_critic(nn.Sequential(kind(4, 4), nn.Linear(4, 1)))
    with pytest.raises(GradSafeError, match="may keep"):
        checked(gan.run, ("early_step", 2))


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
def test_a_module_that_only_keeps_notes_is_recomputed_exactly(kind, call, device):
    def gan(judge):
        return Gan(device=device, judge=judge).with_critic(nn.Sequential(kind(4, 4), nn.Linear(4, 1)))

    got, report = checked(gan(partly(call)).run, ("early_step", 4))
    assert close(got, gan(None).run(("correct", 4))) and rules(report) == ["step-before-backward"]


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


@pytest.mark.parametrize("both", [False, True])
def test_only_a_branch_that_is_run_makes_a_late_value_a_fault(both, device):
    first, second = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    scale = torch.ones(2, device=device)
    with Checker() as checker:
        loss = (by_hook(first, scale) + second * scale).sum()
        scale.fill_(3)
        gradients = torch.autograd.grad(loss, [first, second] if both else [first])
    assert gradients[0].tolist() == ([1, 1] if both else [3, 3]) and len(checker.report.findings) == both


def test_an_untapped_write_to_a_rewound_tensor_is_not_lost(device):
    def run(factor):
        x, state = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)

        def block(h):
            if torch.is_grad_enabled():
                torch.Tensor.__base__.add_(state.data, 1)
            return h.sin()

        loss = reentrant(block, x).sum()
        state.mul_(factor)
        loss.backward()
        return [state]

    got, report = checked(run, 1)
    assert identical(got, run(1)) and rules(report) == []
    with pytest.raises(GradSafeError, match="writes to it again"):
        checked(run, 2)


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
    "numpy": lambda layer: layer.weight.detach().cpu().numpy(),
    "same values": lambda layer: layer.weight.data.clamp_(-9, 9),
    "rebinding": lambda layer: setattr(layer.weight, "data", layer.weight.data.clamp(-9, 9)),
}


@CHECKPOINTS
@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("touch", STATEFUL)
def test_a_checkpoint_that_leaves_its_weights_as_they_were_does_not_block_a_repair(touch, faulty, call, device):
    def body(double):
        def block(net, x):
            STATEFUL[touch](net.inner[0])
            return net.inner(x)

        return lambda net, h: double(call(lambda x: block(net, x), h).tanh())

    got, report = checked(train, body(lambda y: y.mul_(2) if faulty else y * 2), device)
    assert close(got, train(body(lambda y: y * 2), device)) and len(report.findings) == faulty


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
    def gradient(updates_early):
        torch.manual_seed(0)
        critic, x = mlp(4, 4, 1).to(device), torch.randn(4, 4, device=device, requires_grad=True)
        loss = partly(OwnCheckpoint.apply if updates_early else lambda layer, h: layer(h))(critic, x).sum()
        with torch.no_grad():
            for parameter in critic.parameters() if updates_early else ():
                parameter.add_(1)
        return torch.autograd.grad(loss, x)

    got, report = checked(gradient, True)

    assert close(got, gradient(False))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@needs_torch2
def test_a_recomputation_is_not_given_autocasts_casts_of_the_new_weights():
    with pytest.raises(GradSafeError, match="autocast block"), Checker():
        gan = Gan(judge=reentrant)
        with torch.autocast("cpu"):
            g_loss, d_loss = gan.losses()
        d_loss.backward()
        gan.d_opt.step()
        with torch.autocast("cpu"):
            gan.critic[0](torch.ones(4))  # leaves casts of the new weights in the block's cache
            g_loss.backward()
