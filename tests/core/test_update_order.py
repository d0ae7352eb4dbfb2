"""Clips, scalers, autocast and undeclared accumulation, with the correct loops that resemble their faults."""

import functools
import gc
import inspect
import itertools
import types
import warnings

import pytest
import torch
from loops import Gan, checked, identical, mlp, rules
from support import TORCH, line_of, needs_torch2
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.report.text import render_finding

needs_scaler = pytest.mark.skipif(TORCH < (2, 3), reason="needs a GradScaler for the CPU")


class Loop:
    """Runs an iteration that is spelled as the names of these methods."""

    def __init__(self, device="cpu", limit=0.01, scale=None, kind=torch.optim.SGD, **options):
        torch.manual_seed(0)
        self.device, self.limit = device, limit
        self.model = mlp(4, 4, 1).to(device)
        self.opt = kind(self.model.parameters(), lr=0.1, **options)
        self.once = self.model.parameters()
        self.scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)

    def run(self, order, iterations=4):
        for _ in range(iterations):
            for name in order.split():
                getattr(self, name)()
        return list(self.model.parameters())

    def loss(self):
        return self.model(torch.randn(8, 4).to(self.device)).float().square().mean()

    def clear(self):
        self.opt.zero_grad()

    def backward(self):
        loss = self.loss()
        (self.scaler.scale(loss) / 2 if self.scaler else loss).backward()

    def clip(self):
        clip_grad_norm_(self.model.parameters(), self.limit)  # clips

    def clip_values(self):
        clip_grad_value_(parameters=self.model.parameters(), clip_value=self.limit)

    def clip_used_up(self):
        clip_grad_norm_(self.once, self.limit)

    def clip_gradients(self):
        clip_grad_norm_([parameter.grad for parameter in self.model.parameters()], self.limit)

    def clip_a_copy(self):
        clip_grad_norm_(mlp(4, 4, 1).parameters(), self.limit)

    def clip_nothing(self):
        clip_grad_norm_(nn.Identity().parameters(), self.limit)

    def clip_scaled(self):
        clip_grad_norm_(self.model.parameters(), self.limit * self.scaler.get_scale())

    def measure(self):
        clip_grad_norm_(self.model.parameters(), float("inf"))

    def unscale(self):
        self.scaler.unscale_(self.opt)

    def unscale_by_hand(self):
        for parameter in self.model.parameters():
            parameter.grad /= 65536

    def step(self):
        self.opt.step()  # steps

    def scaler_step(self):
        self.scaler.step(self.opt)
        self.scaler.update()


def findings_of(order, iterations=4, **options):
    """Also checks that no number changes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got, report = checked(Loop(**options).run, order, iterations)
        assert identical(got, Loop(**options).run(order, iterations))
    return report.findings


def kinds(entries):
    return " ".join("scaler_step" if entry.scaled else entry.kind for entry in entries if entry.kind != "forward")


@pytest.mark.parametrize(
    "order",
    [
        "clear backward step clip",
        "clear clip backward step",
        "backward step clear clip",
        "clear backward step clip_values",
        "clear backward measure step clip",
        "clear backward clip_used_up step",
        "clear backward clip_gradients step",
        "clear backward clip_a_copy step",
    ],
)
def test_a_clip_without_effect(order, device):
    (finding,) = findings_of(order, device=device)
    assert (finding.rule, finding.severity, finding.outcome) == ("clip-without-effect", "warning", "flagged")
    assert finding.culprit.function == next(name for name in order.split() if name.startswith("clip"))
    assert kinds(finding.corrected).endswith("clip step")
    assert ("used up" in finding.message) == ("used_up" in order)


@pytest.mark.parametrize(
    ("order", "limit"),
    [
        ("clear backward clip step", 0.01),
        ("clear backward clip step clip_values", 0.01),
        ("clear backward clip backward step", 0.01),
        ("clear backward step measure", 0.01),
        ("clear backward step clip", 1e6),
        ("clear backward step clip", torch.tensor(1.0)),
        ("clear backward clip_nothing step", 0.01),
    ],
)
def test_a_clip_that_acts_or_only_measures(order, limit, device):
    assert findings_of(order, device=device, limit=limit) == []


def test_a_clip_after_the_step_no_longer_hides_a_missing_clear():
    assert [finding.rule for finding in findings_of("backward clip step clip_values")] == ["missing-zero-grad"]


@pytest.mark.parametrize("copied", [True, False])
def test_each_network_of_a_gan_has_its_clip(copied):
    def run(gan):
        for _ in range(3):
            gan.d_opt.zero_grad()
            gan.critic(torch.randn(8, 4)).mean().backward()
            clip_grad_norm_(gan.critic.parameters(), 1)
            gan.d_opt.step()
            gan.g_opt.zero_grad()
            gan.generator(torch.randn(8, 3)).mean().backward()
            clip_grad_norm_((gan.critic if copied else gan.generator).parameters(), 1)  # second
            gan.g_opt.step()

    found = [(item.culprit.line, item.optimizers["stepped"]) for item in checked(run, Gan())[1].findings]
    assert found == [(line_of(run, "# second"), "gan.g_opt")] * copied


@pytest.mark.parametrize("widths", [(4, 1), (4, 4, 1)], ids=["other shapes", "shapes of a stepped layer"])
def test_a_clip_of_a_part_that_joins_the_optimizer_later(widths):
    def run():
        encoder, head = nn.Linear(4, 4), mlp(*widths)
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        for iteration in range(6):
            if iteration == 3:
                optimizer.add_param_group({"params": encoder.parameters()})
            with torch.set_grad_enabled(iteration >= 3):
                features = encoder(torch.randn(8, 4))
            optimizer.zero_grad()
            head(features).mean().backward()
            clip_grad_norm_(encoder.parameters(), 1)
            optimizer.step()

    assert rules(checked(run)[1]) == []


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("is_clipped", [True, False])
def test_a_clip_beside_a_lazy_layer_that_has_not_run(is_clipped):
    def run():
        loop, lazy = Loop(), nn.LazyLinear(1)
        loop.opt.add_param_group({"params": lazy.parameters()})
        loop.clip_idle = lambda: clip_grad_norm_((lazy if is_clipped else nn.Linear(3, 3)).parameters(), 1)
        return loop.run("clear backward clip_idle step")

    weights, report = checked(run)
    assert rules(report) == [] and identical(weights, run())


def test_another_iterator_in_the_line_of_an_empty_clip_is_not_taken_for_its_parameters():
    loop, adapters, counter = Loop(), [], itertools.count()
    loop.clip_adapters = lambda: (next(counter), clip_grad_norm_(adapters, 1))
    assert rules(checked(loop.run, "clear backward clip_adapters step")[1]) == []


def test_one_clip_over_two_optimizers_and_one_inside_a_step():
    class Clipping(torch.optim.SGD):
        def step(self):
            clip_grad_norm_(self.param_groups[0]["params"], 1)
            super().step()

    def run():
        model = mlp(4, 4, 1)
        optimizers = Clipping(model[0].parameters(), lr=0.1), torch.optim.SGD(model[2].parameters(), lr=0.1)
        for _ in range(3):
            for optimizer, layer in zip(optimizers, model[::2]):
                model.zero_grad()
                layer(torch.randn(4)).sum().backward()
                clip_grad_norm_(model.parameters(), 1)
                optimizer.step()

    assert rules(checked(run)[1]) == []


def test_a_clip_is_torchs_own_in_result_warning_error_and_signature():
    def run():
        weight = torch.ones(4, requires_grad=True)
        weight.sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            norms = [float(clip_grad_norm_(given, 1)) for given in (weight, iter([weight]), (item for item in ()))]
        with pytest.raises(AttributeError) as error:
            clip_grad_norm_(["weight"], 1)
        return (
            norms,
            [(str(item.message), item.lineno) for item in caught],
            str(error.value),
            inspect.getfullargspec(clip_grad_norm_).args,
        )

    assert checked(run)[0] == run()


def test_strict_stops_before_the_unclipped_step():
    with pytest.raises(GradSafeError, match=r"error\[clip-without-effect\]"):
        checked((loop := Loop()).run, "clear clip backward step", strict=True)
    assert identical(list(loop.model.parameters()), list(Loop().model.parameters()))


@needs_scaler
@pytest.mark.parametrize("options", [{}, {"kind": torch.optim.Adam, "fused": TORCH >= (2, 4)}], ids=["plain", "fused"])
@pytest.mark.parametrize(
    ("order", "marker", "corrected"),
    [
        ("clear backward clip scaler_step", "# clips", "clear backward unscale clip scaler_step"),
        ("clear backward clip unscale scaler_step", "# clips", "clear backward unscale clip scaler_step"),
        ("clear backward step", "# steps", "clear backward scaler_step"),
    ],
)
def test_scaled_gradient_is_used(order, marker, corrected, options):
    (finding,) = findings_of(order, 2, scale=256.0, **options)
    assert (finding.rule, finding.culprit.line) == ("scaled-gradient-used", line_of(Loop, marker))
    assert (kinds(finding.timeline), kinds(finding.corrected)) == (order, corrected)
    assert "scaler step" in render_finding(finding)


@needs_scaler
@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("clear backward unscale clip scaler_step", {}),
        ("clear backward backward unscale clip scaler_step", {}),
        ("clear backward unscale clip scaler_step", {"scale": 2.0**127}),
        ("clear backward measure scaler_step", {}),
        ("clear backward clip_scaled scaler_step", {}),
        ("clear backward clip scaler_step", {"limit": 65536 * 0.5}),
        ("clear backward clip scaler_step", {"scale": 1.0}),
        ("clear backward unscale_by_hand clip step", {}),
    ],
)
def test_the_scale_is_allowed_for(order, options):
    assert findings_of(order, **{"scale": 65536.0, **options}) == []


@needs_scaler
def test_a_scaler_with_its_own_unscale_and_a_disabled_one():
    stock = torch.amp.GradScaler.unscale_
    own = type("Own", (torch.amp.GradScaler,), {"unscale_": stock})("cpu")
    for scaler, order in (own, "unscale clip"), (torch.amp.GradScaler("cpu", enabled=False), "clip"):
        loop = Loop()
        loop.scaler = scaler
        assert rules(checked(loop.run, f"clear backward {order} scaler_step")[1]) == []


@needs_scaler
def test_an_optimizer_beside_the_scaler_whose_loss_is_not_scaled():
    def run(scaled, plain):
        for _ in range(3):
            loss = scaled.scaler.scale(scaled.loss())
            plain.run("clear backward clip step", 1)
            scaled.clear()
            loss.backward()
            scaled.scaler_step()

    assert rules(checked(run, Loop(scale=256.0), Loop())[1]) == []


@needs_scaler
def test_no_rule_waits_for_the_device():
    def reads():
        with torch.autograd.profiler.profile() as profile:
            Loop(scale=256.0).run("clear backward unscale clip scaler_step", 20)
        return sum(event.name in ("aten::item", "aten::equal", "aten::is_nonzero") for event in profile.function_events)

    checked(reads)  # the self-test
    assert checked(reads)[0] - 20 == reads() > 0  # each backward compares its checksums


def autocast(**options):
    return torch.autocast("cpu", dtype=torch.bfloat16, **options)


@needs_torch2
@pytest.mark.parametrize("cached", [True, False])
def test_autocast_around_the_whole_loop(cached):
    def run():
        with autocast(cache_enabled=cached):
            return Loop().run("clear backward step")

    got, report = checked(run)
    assert identical(got, run())
    found = [(item.rule, item.outcome, item.culprit.line, item.victims[0].function) for item in report.findings]
    assert found == [("stale-autocast-cache", "flagged", line_of(Loop, "# steps"), "loss")] * cached
    notes = [(entry.kind, entry.note) for item in report.findings for entry in item.corrected if entry.note]
    assert notes == [("step", "outside autocast"), ("forward", "in a new autocast block")] * cached


@needs_torch2
@pytest.mark.parametrize("cure", [None, torch.clear_autocast_cache])
def test_a_generator_that_learns_from_the_critics_old_casts(cure):
    def run(gan):
        for _ in range(2):
            with autocast():
                gan.d_opt.zero_grad()
                gan.critic(torch.randn(8, 4)).mean().backward()
                gan.d_opt.step()
                if cure:
                    cure()
                gan.g_opt.zero_grad()
                gan.critic(gan.generator(torch.randn(8, 3))).mean().backward()
                gan.g_opt.step()

    assert [item.optimizers["stepped"] for item in checked(run, Gan())[1].findings] == ["gan.d_opt"] * (not cure)


@needs_torch2
def test_a_block_that_ends_with_each_iteration_and_weights_that_need_no_cast():
    def run(loop):
        for _ in range(3):
            with autocast():
                loop.run("clear backward step", 1)
        loop.model.bfloat16()
        with autocast():
            loop.run("clear backward step")

    assert rules(checked(run, Loop())[1]) == []


def accumulate(loop, batch, steps_at=lambda index: index % 3 == 2):
    for index in range(12):
        loop.clear()
        batch(loop)
        if steps_at(index):
            loop.step()


@pytest.mark.parametrize("batch", ["backward", "backward clip"])
def test_a_clear_in_each_micro_batch_needs_no_declared_window(batch, device):
    (finding,) = checked(accumulate, Loop(device), lambda loop: loop.run(batch, 1))[1].findings
    assert (finding.rule, finding.culprit.function) == ("gradient-discarded", "clear")
    assert kinds(finding.corrected) == f"{batch} {batch} {batch} step clear"


def attack(loop):
    x = torch.randn(4, requires_grad=True)
    loop.model(x).sum().backward()
    return x.grad.sign()


def logged(loop):
    loop.loss().backward()
    loop.norms = norms_of(loop.model)


def norms_of(model):
    return [parameter.grad.norm() for parameter in model.parameters()]


def perturbed(loop):
    loop.loss().backward()
    with torch.no_grad():
        loop.model[0].weight += 0.01


class Attacker:
    def step(self, x):
        return x.grad.sign()


def attack_by_an_object(loop):
    x = torch.randn(4, requires_grad=True)
    loop.model(x).sum().backward()
    Attacker().step(x)


def perturbed_through_data(loop):
    loop.loss().backward()
    loop.model[0].weight.data.add_(0.01)


def measured(loop):
    loop.loss().backward()
    loop.norm = clip_grad_norm_(loop.model.parameters(), 1)


def applied_by_another(loop):
    loop.other = getattr(loop, "other", None) or Loop()
    loop.other.clear()
    (loop.loss() + loop.other.loss()).backward()
    loop.other.step()


@pytest.mark.parametrize(
    "batch", [attack, attack_by_an_object, logged, perturbed, perturbed_through_data, measured, applied_by_another]
)
def test_gradient_that_had_another_use_may_be_cleared(batch):
    assert rules(checked(accumulate, Loop(), batch)[1]) == []


HELPERS = """
def peak(model):
    return max(parameter.grad.max() for parameter in model.parameters())
class Watcher:
    def look(self, model):
        return peak(model)
class Callable:
    def __call__(self, model):
        return peak(model)
class Restorer:
    def step(self, model):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sign()
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("", "loop.watcher.look(loop.model)", []),
        ("", "loop.callable(loop.model)", []),
        ("", "loop.bound(loop.model)", []),
        ("", "loop.partial()", []),
        ("", "loop.callable(loop.model); return '{loop}'.format(**locals())", []),
        ("config = locals()", "loop.callable(loop.model)", []),
        ("", "project.helpers.peak(loop.model)", []),
        ("def peak(): return loop.model[0].weight.grad.max()", "peak()", []),
        ("loop.restorer.step(loop.model)", "", []),
        ("", "", ["gradient-discarded"]),
    ],
)
def test_a_reader_of_the_gradient_is_found_however_the_loop_reaches_it(before, after, expected):
    gc.collect()  # the functions of the other cases have the same names
    project, helpers, loop = types.ModuleType("project"), types.ModuleType("project.helpers"), Loop()
    exec(compile(HELPERS, "helpers.py", "exec"), vars(helpers))
    project.helpers, scope = helpers, {"__name__": "training", "project": project}
    loop.watcher, loop.callable, loop.restorer = helpers.Watcher(), helpers.Callable(), helpers.Restorer()
    loop.bound, loop.partial = loop.watcher.look, functools.partial(helpers.peak, loop.model)
    batch = f"def batch(loop):\n {before}\n loop.loss().backward()\n {after}"
    exec(compile(batch, "training.py", "exec"), scope)
    assert rules(checked(accumulate, loop, scope["batch"])[1]) == expected


class Monitor:
    @staticmethod
    @torch.no_grad()
    def largest(model):
        return max(parameter.grad.max() for parameter in model.parameters())


def monitored(loop):
    loop.loss().backward()
    Monitor.largest(loop.model)


@pytest.mark.parametrize(
    ("batch", "expected"), [(logged, []), (monitored, []), (Loop.backward, ["gradient-discarded"])]
)
def test_gc_freeze_hides_no_reader_of_the_gradient(batch, expected):
    gc.freeze()
    assert rules(checked(accumulate, Loop(), batch)[1]) == expected


@pytest.mark.parametrize("skipped", [{1, 3, 7}, {0, 1, 2, 3, 4}], ids=["now and then", "warm-up"])
def test_batches_that_are_skipped_are_not_taken_for_lost_ones(skipped):
    assert rules(checked(accumulate, Loop(), Loop.backward, lambda index: index not in skipped)[1]) == []


@pytest.mark.skipif(TORCH < (2, 11), reason="this torch cannot compile a clip whole")
def test_a_compiled_clip_is_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    loop = Loop()
    with Checker(check_iters=2):
        loop.clip = torch.compile(lambda: clip_grad_norm_(loop.model.parameters(), 1), backend=backend, fullgraph=True)
        loop.run("clear backward clip step", 5)
    assert len(graphs) == 1
