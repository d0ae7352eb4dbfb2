"""A recomputation that does not reproduce its forward, and the correct programs that resemble one."""

import functools
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from loops import checked, close, direct, identical, non_reentrant, outcomes, reentrant, rules, stop_of, train
from support import line_of, needs_torch2
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from gradsafe_plugins import GradSafeError

DIFFERS = "recomputation-differs"


class HandWritten(torch.autograd.Function):
    """It does not restore the random state."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.function(x)
        torch.autograd.backward(y, grad)
        return None, x.grad


def hand_written(function, x):
    return HandWritten.apply(function, x)


KINDS = pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2), hand_written])
FORGETTING = pytest.mark.parametrize(
    "call",
    [
        lambda function, x: CheckpointFunction.apply(function, False, x),
        pytest.param(
            lambda function, x: checkpoint(function, x, use_reentrant=False, preserve_rng_state=False),
            marks=needs_torch2,
        ),
        hand_written,
    ],
    ids=["reentrant", "non-reentrant", "hand-written"],
)


@FORGETTING
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_redrawn_dropout_is_named(call, dtype, device):
    dropout = nn.Dropout(0.1)

    def block(x):
        wide = x.repeat(1, 64).to(dtype).sin()
        dropped = dropout(wide)  # drawn
        return x + 0.01 * (dropped * dropped).float().view(4, 64, 4).mean(1)

    finding = stop_of(lambda net, h: call(block, h), device, "other values than its forward")
    assert (finding.rule, finding.stock_pytorch) == (DIFFERS, "silent")
    assert [site.line for site in finding.victims] == [line_of(block, "# drawn")]
    assert finding.culprit.function in ("<lambda>", "hand_written")


@FORGETTING
def test_dropout_at_the_very_end_is_seen(call, device):
    assert stop_of(lambda net, h: call(lambda x: F.dropout(net.inner(x)), h), device, "other values").rule == DIFFERS


@KINDS
def test_a_switched_adapter_is_seen(call, device):
    def body(net, h):
        layers = [net.inner[0]]
        y = call(lambda x: layers[0](x).tanh(), h)
        layers[0] = net.inner[2]
        return y

    assert stop_of(body, device, "other values|another module").rule == DIFFERS


@KINDS
def test_a_counter_in_python_that_moves_twice_is_seen(call, device):
    counter = itertools.count(100)
    finding = stop_of(lambda net, h: call(lambda x: net.inner(x * (next(counter) / 100)), h), device, "other values")
    assert finding.rule == DIFFERS


@needs_torch2
def test_a_buffer_that_moves_twice_is_the_culprit(device):
    def block(net, x):
        net.scale.mul_(0.5)  # moves twice
        return net.inner(x + net.scale)

    finding = stop_of(lambda net, h: non_reentrant(functools.partial(block, net), h), device, "other values")
    assert (finding.rule, finding.culprit.line) == (DIFFERS, line_of(block, "# moves twice"))


@needs_torch2
@pytest.mark.parametrize("start", [0, 4])
def test_pytorchs_checkpoint_error_gets_lines(start, device):
    calls = []

    def body(net, h):
        cache = []
        calls.append(None)

        def attend(x):
            cache.append(x)
            keys = torch.cat(cache) if len(calls) > start else x
            return (x @ keys.T).softmax(-1) @ keys  # grows

        return checkpoint(attend, h, use_reentrant=False)  # the checkpoint

    with pytest.raises(GradSafeError, match="different metadata") as raised:
        checked(train, body, device, check_iters=2)
    (finding,) = raised.value.report.findings
    assert (finding.rule, finding.stock_pytorch) == (DIFFERS, "raises")
    assert finding.culprit.line == line_of(body, "# the checkpoint")
    assert [site.line for site in finding.victims] == [line_of(body, "# grows")]
    assert start or "float32[4, 8] where its forward gave float32[4, 4]" in finding.message


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("routes", [False, True])
def test_a_kernel_that_perturbs_its_last_bits_is_no_fault(call, dtype, routes):
    torch.manual_seed(0)
    noise = torch.Generator().manual_seed(0)
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4)).to(dtype)
    norm = nn.LayerNorm(32)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)

    def block(x):
        for layer in layers:
            y = layer(x)
            bits = torch.randint(-2, 3, y.shape, generator=noise) * torch.finfo(dtype).eps
            y = (y.float() * (1 + bits)).to(dtype).tanh()
            if routes:
                y = y * torch.zeros_like(y).scatter(1, y.float().topk(8).indices, 1.0)
            x = norm((x + y).float()).to(dtype)
        return x

    def run():
        for _ in range(10):
            optimizer.zero_grad()
            call(block, torch.randn(256, 32).to(dtype).requires_grad_()).float().sin().mean().backward()
            optimizer.step()

    norm.requires_grad_(False)
    assert rules(checked(run)[1]) == []


@KINDS
def test_last_bits_that_a_norm_magnifies_are_no_fault(call):
    noise = torch.Generator().manual_seed(0)

    def block(x):
        pooled = x + 6
        bits = torch.randint(-1, 2, x.shape, generator=noise) / 64
        return F.layer_norm((pooled * (1 + bits)).bfloat16().float(), [32]).bfloat16().sin()

    def run():
        for _ in range(3):
            call(block, torch.randn(64, 32, requires_grad=True)).float().sum().backward()

    assert rules(checked(run)[1]) == []


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="needs a grouped product")
@KINDS
@pytest.mark.parametrize("fault", [None, "before", "after"])
def test_the_padding_of_a_grouped_product_is_no_fault_but_a_difference_beside_it_is(call, fault):
    weight = torch.randn(2, 32, 32).bfloat16().requires_grad_()
    ends, counter = torch.tensor([16, 32], dtype=torch.int32), itertools.count()

    def experts(x):
        count = next(counter)
        y = torch._grouped_mm((x + count * (fault == "before")).sin(), weight, offs=ends)
        y.data[32:] = count  # as an allocator may leave it
        kept = torch.rand(32, 32, generator=noise) > (fault == "after") / 2
        return F.silu(y)[:32] * kept

    def run():
        call(experts, torch.randn(64, 32).bfloat16().requires_grad_()).float().square().mean().backward()

    noise = torch.Generator()
    if fault:
        with pytest.raises(GradSafeError, match=DIFFERS):
            checked(run)
    else:
        assert rules(checked(run)[1]) == []


@pytest.mark.parametrize("call", [lambda function, x: CheckpointFunction.apply(function, False, x), hand_written])
def test_a_mask_that_is_redrawn_behind_a_small_scale_is_not_clean_and_allows_no_repair(call, device):
    def body_with(finish):
        def block(net, x):
            return x + 1e-5 * net.inner(x) * torch.rand(4, 4).to(device).round()

        return lambda net, h: finish(call(functools.partial(block, net), h).tanh())

    _, report = checked(train, body_with(torch.clone), device)
    assert "differ from its forward's" in report.blind_spots[0]
    stop_of(body_with(lambda y: y.mul_(2)), device, "differ from its forward's")


@pytest.mark.parametrize("call", [reentrant, hand_written])
def test_tokens_that_trade_experts_after_noise_are_no_fault(call):
    gate, expert, counter = nn.Linear(8, 2), nn.Linear(8, 8), itertools.count()

    def block(x):
        is_second = next(counter) % 2
        scores = gate(x * (1 + is_second * 1e-6))
        return x + scores.mean() + expert(x[[is_second, 2]]).mean()

    def run():
        call(block, torch.randn(4, 8, requires_grad=True)).sum().backward()

    torch.manual_seed(0)
    _, report = checked(run)
    assert rules(report) == [] and "perhaps only by rounding" in report.blind_spots[0]


@needs_torch2
def test_a_hand_written_checkpoint_is_compared_inside_a_non_reentrant_one(device):
    counter = itertools.count()

    def shifted(x):
        return x + next(counter)

    def block(x):
        return hand_written(lambda x: shifted(x).sin(), x)

    assert stop_of(lambda net, h: non_reentrant(block, h), device, "other values").rule == DIFFERS


def test_a_hook_that_a_recomputation_gives_an_overwritten_tensor_is_not_clean(device):
    def body(net, h):
        gate = torch.ones_like(h)

        def block(x):
            y = x.sin()
            if y.requires_grad:
                y.register_hook(lambda grad: grad * gate)
            return y

        output = reentrant(block, h)
        gate.mul_(2)
        return output

    _, report = checked(train, body, device)
    assert "may be meant to read the new values" in report.blind_spots[0]


@needs_torch2
def test_new_data_for_a_tensor_that_a_recomputation_has_saved_is_no_fault(device):
    def block(x):
        weights = x.softmax(0)
        weights.data = weights.data.round(decimals=1)
        return weights * x

    def body(net, h):
        return non_reentrant(block, h)

    got, report = checked(train, body, device)
    assert identical(got, train(body, device)) and rules(report) == []


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, hard, soft):
        ctx.soft = soft
        ctx.save_for_backward(x)
        return hard(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(ctx.soft(x), x, grad)[0], None, None


class Padded(torch.autograd.Function):
    """It leaves the last rows of its output unfilled."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.cat([x, torch.full_like(x, next(Padded.garbage))])

    @staticmethod
    def backward(ctx, grad):
        return grad[: len(ctx.saved_tensors[0])]

    garbage = itertools.count()


def test_a_surrogate_gradient_is_no_checkpoint(device):
    def body(net, h):
        return Surrogate.apply(h, lambda x: x.sign(), lambda x: x.tanh())

    got, report = checked(train, body, device)
    assert identical(got, train(body, device)) and rules(report) == [] and report.blind_spots == []


@KINDS
def test_unfilled_memory_that_reaches_nothing_is_no_fault(call, device):
    def body(net, h):
        return call(lambda x: net.inner[0](Padded.apply(x)).tanh()[:4].sin(), h)

    got, report = checked(train, body, device)
    assert close(got, train(body, device)) and rules(report) == []


@KINDS
def test_norms_and_restored_randomness_match(call, device):
    def body(net, h):
        return call(
            lambda x: (
                net.norm(net.inner(x)) if call is hand_written else F.rrelu(net.norm(F.dropout(x)), training=True).sin()
            ),
            h,
        )

    got, report = checked(train, body, "cpu")
    assert identical(got, train(body, "cpu")) and rules(report) == [] and report.blind_spots == []
    assert sys.getprofile() is None


@KINDS
def test_a_counter_that_nothing_reads_allows_a_repair(call, device):
    def body_with(call, double):
        def block(net, x):
            net.scale.add_(1)
            return net.inner(x)

        return lambda net, h: double(call(functools.partial(block, net), h).tanh(), 2)

    got, report = checked(train, body_with(call, lambda y, factor: y.mul_(factor)), device, check_iters=2)
    assert close(got, train(body_with(direct, torch.mul), device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]


@KINDS
def test_a_repaired_run_compares_its_recomputations_in_every_iteration(call, device):
    calls = []

    def body(net, h):
        calls.append(None)
        layers = [net.inner[0]]
        y = call(lambda x: layers[0](x).tanh(), h)
        layers[0] = net.inner[2 if len(calls) == 9 else 0]
        return y.tanh().mul_(2)

    with pytest.raises(GradSafeError) as raised:
        checked(functools.partial(train, iterations=12), body, device, check_iters=2)
    assert len(calls) == 9 and DIFFERS in rules(raised.value.report)


@KINDS
def test_a_first_repair_beside_a_recomputation_that_was_not_compared_stops(call, device):
    calls = []

    def body(net, h):
        calls.append(None)
        y = call(net.inner, h).tanh()
        return y.mul_(2) if len(calls) > 4 else y

    with pytest.raises(GradSafeError, match="was not compared"):
        checked(train, body, device, check_iters=2)


@FORGETTING
def test_a_profiler_keeps_its_place(call):
    def profiler(frame, event, argument):
        pass

    sys.setprofile(profiler)
    try:
        checked(train, lambda net, h: call(net.inner, h))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


@KINDS
def test_a_cache_that_grows_is_seen_although_the_output_is_the_same(call, device):
    def body(net, h):
        cache = []

        def extend(keys):
            cache.append(keys)
            return torch.cat(cache)

        def attend(x):
            keys = extend(net.inner(x))
            return (x @ keys.T).softmax(-1) @ keys

        return call(attend, h)

    assert stop_of(body, device, "where its forward gave").rule == DIFFERS


@FORGETTING
def test_functional_dropout_in_a_small_branch_is_named_in_bfloat16(call):
    def block(x):
        wide = x.repeat(1, 16).bfloat16()
        return wide + 0.05 * F.dropout(wide.sin(), 0.2)  # drawn

    finding = stop_of(lambda net, h: call(block, h).float().view(4, 16, 4).mean(1), "cpu", "other values")
    assert finding.victims[0].line == line_of(block, "# drawn")


@KINDS
def test_an_adapter_that_adds_zero_is_seen_when_it_is_switched(call):
    adapters = [nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4, bias=False)) for _ in range(2)]
    for adapter in adapters:
        nn.init.zeros_(adapter[1].weight)

    def body(net, h):
        active = adapters[:1]
        y = call(lambda x: x + active[0](x), h)
        active[0] = adapters[1]
        return y

    assert stop_of(body, "cpu", "other values|another module").rule == DIFFERS


@needs_torch2
def test_a_function_in_another_branch_does_not_excuse_redrawn_dropout():
    def block(x):
        return F.dropout(x.tanh()) + Padded.apply(x)[:4].sin()

    stop_of(lambda net, h: checkpoint(block, h, use_reentrant=False, preserve_rng_state=False), "cpu", "other values")


class Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return torch.cat([layer(tile) for tile in x.chunk(2)])

    @staticmethod
    def backward(ctx, grad):
        tiles = [tile.detach().requires_grad_() for tile in ctx.saved_tensors[0].chunk(2)]
        for tile, part in zip(tiles, grad.chunk(2)):
            with torch.enable_grad():
                ctx.layer(tile).backward(part)
        return None, torch.cat([tile.grad for tile in tiles])


def test_a_function_that_recomputes_in_tiles_is_compared_call_by_call(device):
    def body_with(tiled, double):
        return lambda net, h: double(tiled(net.inner, h).tanh(), 2)

    got, report = checked(train, body_with(Tiled.apply, lambda y, factor: y.mul_(factor)), device, check_iters=2)
    assert close(got, train(body_with(direct, torch.mul), device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    dropout = nn.Dropout()
    assert stop_of(lambda net, h: Tiled.apply(dropout, h.repeat(8, 1))[:4], device, "other values").rule == DIFFERS


@KINDS
def test_a_difference_that_passes_for_noise_is_not_clean_and_allows_no_repair(call):
    def body_with(finish):
        counter = itertools.count()
        return lambda net, h: finish(
            call(lambda x: (x.bfloat16() * (1 + next(counter) % 2 / 32)).sin().float(), h).tanh()
        )

    _, report = checked(train, body_with(torch.clone))
    assert rules(report) == [] and "perhaps only by rounding" in report.blind_spots[0]
    stop_of(body_with(lambda y: y.mul_(2)), "cpu", "perhaps only by rounding")


class FixedPoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        z = torch.zeros_like(x)
        for _ in range(5):
            z = step(z + x)
        ctx.step = step
        ctx.save_for_backward(x, z)
        return z

    @staticmethod
    def backward(ctx, grad):
        x, z = (tensor.detach() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            return torch.autograd.grad(ctx.step(z + x.requires_grad_()), x, grad)[0], None


def spike(x, hard):
    return x.sign() if hard else x.tanh()


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return spike(x, hard=True)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(spike(x, hard=False), x, grad)


def compressed(net, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()):
        return reentrant(net.inner, h)


def without_autocast(net, h):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return hand_written(net.inner, h).float()


def frozen_encoder(net, h):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    padding = torch.tensor([[False, False], [False, True]])
    encoder.requires_grad_(False)
    return reentrant(lambda x: encoder(x.view(2, 2, 4) + 0, src_key_padding_mask=padding)[:, 0], h).repeat(2, 1)


def noisy_routing(net, h):
    def route(x):
        scores = x.repeat(64, 16).bfloat16()
        last_bit = torch.randint(2, scores.shape, generator=NOISE).bfloat16() / 128
        return (scores + scores.detach() * last_bit).topk(4).values.sin().float().view(64, 4, 4).mean(0).tanh()

    return non_reentrant(route, h)


NOISE = torch.Generator()
LOOKALIKES = {
    "two outputs that are added": lambda net, h: sum(reentrant(lambda x: (net.inner(x), x.sin()), h)),
    "an implicit layer": lambda net, h: FixedPoint.apply(h, net.inner.requires_grad_(False)),
    "a surrogate behind a flag": lambda net, h: Spike.apply(h),
    "inputs that hooks compress": compressed,
    "a recomputation in higher precision": without_autocast,
    "a frozen encoder that drops its padding": frozen_encoder,
    "noise just before a topk": noisy_routing,
}


@needs_torch2
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_correct_program_that_resembles_one_is_left_alone(name):
    NOISE.manual_seed(0)
    got, report = checked(train, LOOKALIKES[name])
    NOISE.manual_seed(0)
    assert identical(got, train(LOOKALIKES[name])) and rules(report) == []
