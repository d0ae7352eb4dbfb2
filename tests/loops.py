"""Small training loops for the core's tests."""

import pytest
import torch
import torch.nn.functional as F
from support import TORCH, line_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker, GradSafeError


def mlp(*sizes):
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Net(nn.Module):
    """Runs `body(self, h)` on its first layer's output."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.first, self.inner, self.last = nn.Linear(4, 4), mlp(4, 4, 4), nn.Linear(4, 1)
        self.norm = nn.BatchNorm1d(4)
        self.table = nn.Parameter(torch.randn(4, 4))
        self.register_buffer("scale", torch.rand(4, 4) + 0.5)

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


class OwnCheckpoint(torch.autograd.Function):
    """A checkpoint written by hand, which keeps its input on `ctx`."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.x.requires_grad_()
            return None, torch.autograd.grad(ctx.layer(x), x, grad)[0]


class KeepsOnCtx(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


def direct(function, x):
    return function(x)


def reentrant(function, x):
    return checkpoint(function, x, **({"use_reentrant": True} if TORCH >= (2, 0) else {}))


def non_reentrant(function, x):
    return checkpoint(function, x, use_reentrant=False)


def doubled_in_place(net, h):
    """A body that overwrites what tanh saved. `doubled` is the correct one."""
    return h.tanh().mul_(2)


def doubled(net, h):
    return h.tanh() * 2


def train(body, device="cpu", iterations=6):
    """Return every gradient of every step."""
    torch.manual_seed(0)
    model = Net(body).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    gradients = []
    for _ in range(iterations):
        optimizer.zero_grad()
        model(torch.randn(4, 4, device=device)).pow(2).mean().backward()
        gradients += [p.grad.clone() for p in model.parameters() if p.grad is not None]
        optimizer.step()
    return gradients


class Gan:
    def __init__(self, optimizer=torch.optim.SGD, device="cpu", judge=None, **options):
        torch.manual_seed(0)
        self.device = device
        self.judge = judge or (lambda critic, fake: critic(fake))
        self.generator, self.critic = mlp(3, 6, 4).to(device), mlp(4, 6, 1).to(device)
        self.g_opt = optimizer(self.generator.parameters(), lr=0.2, **options)
        self.d_opt = optimizer(self.critic.parameters(), lr=0.2, **options)

    def with_critic(self, critic):
        self.critic = critic.to(self.device)
        self.d_opt = type(self.d_opt)(self.critic.parameters(), lr=0.2)
        return self

    def losses(self):
        self.g_opt.zero_grad()
        self.d_opt.zero_grad()
        fake = self.generator(torch.randn(8, 3, device=self.device))
        real = torch.randn(8, 4, device=self.device) + 1
        d_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        return F.softplus(-self.judge(self.critic, fake)).mean(), d_loss  # scored

    def early_step(self):
        g_loss, d_loss = self.losses()
        d_loss.backward()
        self.d_opt.step()  # too early
        g_loss.backward()  # needs the critic
        self.g_opt.step()

    def leaking(self):
        g_loss, d_loss = self.losses()
        d_loss.backward()
        g_loss.backward()  # leaks
        self.d_opt.step()
        self.g_opt.step()

    def correct(self):
        g_loss, d_loss = self.losses()
        g_loss.backward()
        self.d_opt.zero_grad()
        d_loss.backward()
        self.d_opt.step()
        self.g_opt.step()

    def generator_alone(self):
        self.g_opt.zero_grad()
        self.generator(torch.randn(8, 3, device=self.device)).pow(2).mean().backward()
        self.g_opt.step()

    def run(self, *phases):
        """Each phase is a method's name and a count. Return the final weights."""
        for name, count in phases:
            for _ in range(count):
                getattr(self, name)()
        return [p.detach().clone() for p in [*self.generator.parameters(), *self.critic.parameters()]]


def checked(program, *args, **settings):
    with Checker(**settings) as checker:
        result = program(*args)
    return result, checker.report


def rules(report):
    return [finding.rule for finding in report.findings]


def outcomes(report):
    return [(finding.rule, finding.outcome) for finding in report.findings]


def assert_exact_or_stopped(program, expected, **settings):
    """For a fault that need not be repaired, but must never train on a wrong gradient."""
    try:
        got, report = checked(program, **settings)
    except GradSafeError as error:
        assert "stopped" in [finding.outcome for finding in error.report.findings], error
    else:
        assert close(got, expected)
        assert {finding.outcome for finding in report.findings} == {"repaired"}


def stop_of(body, device, reason="cannot be repaired", **settings):
    """Train with a body whose first iteration cannot be repaired. Return the finding, once no weight has moved."""
    first = []

    def remembering(net, h):
        first.append((net, net.first.weight.detach().clone()))
        return body(net, h)

    with pytest.raises(GradSafeError, match=reason) as raised:
        checked(train, remembering, device, **settings)
    ((net, weight),) = first
    assert identical([net.first.weight], [weight])
    (finding,) = raised.value.report.findings
    assert finding.outcome == "stopped"
    return finding


def assert_stops_before_a_wrong_step(gan, **settings):
    """Run the early step of a GAN that cannot be repaired. The generator's gradient would be the wrong one."""
    before = [weight.detach().clone() for weight in gan.generator.parameters()]
    with pytest.raises(GradSafeError, match=r"cannot be repaired: .*(recomputes|its old values)") as raised:
        checked(gan.run, ("early_step", 2), **settings)
    assert outcomes(raised.value.report) == [("step-before-backward", "stopped")]
    assert raised.value.report.findings[0].culprit.line == line_of(Gan, "# too early")
    assert identical(list(gan.generator.parameters()), before)


def identical(got, expected):
    return len(got) == len(expected) > 0 and all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(got, expected))


def close(got, expected):
    pairs = zip(got, expected)
    return len(got) == len(expected) > 0 and all(torch.allclose(a.cpu(), b.cpu(), atol=1e-6) for a, b in pairs)
