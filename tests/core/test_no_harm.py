"""A correct loop gets no copy and no wait for the device, and nothing of it lives longer than it would bare."""

import functools
import gc
from collections import Counter, deque

import pytest
import torch
import torch.nn.functional as F
from late_loops import START, overwriting_an_output, run
from loops import Net, checked, close, identical, non_reentrant, reentrant, rules, train
from support import TORCH, needs_torch2
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from gradsafe_plugins import Checker


def clamped_before_use(net, h):
    kept.append(net.table[0].detach())
    net.table.data.clamp_(-0.5, 0.5).mul_(1.1)
    return h @ net.table


def written_beside(net, h):
    rows = torch.ones(8, 4, device=h.device)
    y = h * rows[:4]
    rows.data[4:] = 2
    return y


def changed_and_restored(net, h):
    y = h * net.scale
    net.scale.data.neg_()
    net.scale.data.neg_()
    return y


def metric_in_a_graph(net, h):
    kept.append((h * net.scale).sum())
    net.scale.mul_(0.9)
    return h


class FillsItsOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        view = y[:2]
        y.data.copy_(x * 2)
        ctx.save_for_backward(y)
        del view
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


kept = []
HEALTHY = {
    "clamped before use": clamped_before_use,
    "written beside": written_beside,
    "changed and restored": changed_and_restored,
    "metric in a graph": metric_in_a_graph,
    "two batches through BatchNorm": lambda net, h: net.norm(h) + net.norm(h * 2),
    "a Function fills what it saves": lambda net, h: FillsItsOutput.apply(h),
    "dropout in place": lambda net, h: F.dropout(h + 1, inplace=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_correct_idiom_that_starts_late_is_left_alone(name, device):
    def body(net, h, late):
        del kept[:-1]
        return HEALTHY[name](net, h) if late else h

    got, report = checked(run, body, device, range(START, 99), START + 12, check_iters=2)
    assert identical(got, run(body, device, range(START, 99), START + 12))
    assert (report.findings, report.blind_spots) == ([], [])
    kept.clear()


def test_a_function_that_fills_what_it_saves_stops_no_repair(device):
    def body(protect, net, h, late):
        y = protect(FillsItsOutput.apply(h).tanh())
        return y.mul_(2) if late else y

    got, _ = checked(run, functools.partial(body, lambda x: x), device, check_iters=2)
    assert close(got, run(functools.partial(body, torch.clone), device))


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="torch is too old")
def test_a_weight_whose_data_was_assigned_can_still_be_swapped():
    def body(net, h, late):
        if late:
            view = net.scale[0]
            net.scale.data = net.scale.data * 2
            del view
            torch.utils.swap_tensors(net.scale, torch.ones(4, 4))
        return h * net.scale

    got, report = checked(run, body, "cpu", check_iters=2)
    assert close(got, run(body, "cpu")) and report.findings == []


def clipping_and_averaging(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Linear(4, 1)).to(device)
    average = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(model.parameters())

    def iteration():
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.randn(4, 4, device=device)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for mean, parameter in zip(average, model.parameters()):
            mean.data.mul_(0.9).add_(parameter.data, alpha=0.1)
            parameter.data.clamp_(-1, 1)

    return iteration


class SignDescent(torch.optim.Optimizer):
    """Writes to the gradient as well as to the weights."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight.data.sub_(weight.grad.sign_(), alpha=self.defaults["lr"])


def looping(body, optimizer_class=torch.optim.SGD):
    def build(device):
        model = Net(body).to(device)
        optimizer = optimizer_class(model.parameters(), lr=0.01)

        def iteration():
            optimizer.zero_grad()
            model(torch.randn(4, 4, device=device)).pow(2).mean().backward()
            optimizer.step()

        return iteration

    return build


def queue_beside_a_function(net, h):
    y = FillsItsOutput.apply(h)
    net.scale[torch.arange(2, device=h.device)] = y[:2].detach()
    return y


def statistics_beside_a_hook(net, h):
    h.register_hook(lambda grad: grad.clamp(-1, 1))
    net.scale.mul_(0.9).add_(h.detach())
    return h


def checkpointed_twice(call):
    def body(net, h):
        def block(x):
            return net.inner(net.norm(x).relu_()) + net.scale

        h = call(block, h)
        h += 1
        return call(block, h)

    return body


def refilled_beside_a_checkpoint(net, h):
    net.scale.fill_(2)
    y = reentrant(lambda x: x * net.scale, h)
    net.scale.fill_(2)  # compared the first few times
    return y


def offloaded(net, h):
    with torch.autograd.graph.save_on_cpu():
        return net.inner(h)


def penalized(net, h):
    y = net.inner(h)
    return y + torch.autograd.grad(y.sum(), h, create_graph=True)[0].pow(2)


def simulating(net, h):
    state = torch.zeros(2, 4, device=h.device)
    position, speed = state
    for _ in range(5):
        speed += (net.table[0] * 0.1).detach()
        position += speed
    return h * position


LOOPS = [
    pytest.param(clipping_and_averaging, id="accumulation, a clip and an average"),
    pytest.param(looping(lambda net, h: net.inner(h), SignDescent), id="an optimizer that writes its gradient"),
    pytest.param(looping(HEALTHY["two batches through BatchNorm"]), id="two batches through BatchNorm"),
    pytest.param(looping(checkpointed_twice(reentrant)), id="reentrant"),
    pytest.param(looping(checkpointed_twice(non_reentrant)), id="non-reentrant", marks=needs_torch2),
    *(
        pytest.param(looping(body), id=body.__name__)
        for body in (queue_beside_a_function, statistics_beside_a_hook, offloaded, penalized, simulating)
    ),
]


# A record holds an alias, or an empty tensor on the meta device.
BOOKKEEPING = {"aten::detach", "aten::alias", "aten::empty"}
if TORCH < (2, 0):  # there a thread of the engine's finds its hooks by saving one number on the CPU
    BOOKKEEPING |= {"aten::ones", "aten::fill_", "aten::mul"}


def operators_after_the_window(build, device):
    torch.manual_seed(0)
    iteration = build(device)
    for _ in range(2):  # one call site, since a new one would reopen the window
        with torch.autograd.profiler.profile() as profile:
            for _ in range(5):
                iteration()
    # `function_events` would merge neighbours by their times, so its counts vary.
    return Counter(event.name() for event in profile.kineto_results.events() if event.name().startswith("aten::"))


@pytest.mark.parametrize("build", LOOPS)
def test_after_the_window_no_operator_is_added_that_copies_or_reads_values(build, device):
    bare = operators_after_the_window(build, device)
    got, report = checked(operators_after_the_window, build, device, check_iters=2)
    assert set(got - bare) <= BOOKKEEPING and bare["aten::addmm"] > 0
    assert (rules(report), report.blind_spots) == ([], []) and report.checked.iterations < 4


def test_a_harmless_write_beside_a_checkpoint_is_soon_no_longer_compared_and_the_report_says_so(device):
    build = looping(refilled_beside_a_checkpoint)
    bare = operators_after_the_window(build, device)
    got, report = checked(operators_after_the_window, build, device, check_iters=2)
    assert set(got - bare) <= BOOKKEEPING and rules(report) == []
    assert ["not compared" in spot for spot in report.blind_spots] == [True]


def weak_storage(tensor):
    return StorageWeakRef(tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage())


def count_alive(storages):
    return sum(not storage.expired() for storage in storages)


def assert_as_few_are_alive(body, device, at_most):
    """`body` is also given a list, to which it adds how many of its tensors are alive."""
    bare, got = [], []
    expected = train(functools.partial(body, bare), device)
    gc.disable()  # a cycle of ours must not be what keeps them
    try:
        gradients, report = checked(train, functools.partial(body, got), device, check_iters=3)
    finally:
        gc.enable()
    assert got == bare and 0 < max(bare) <= at_most
    assert identical(gradients, expected) and rules(report) == []


@pytest.mark.parametrize("delay", [0, 2], ids=["at once", "once their copies are done"])
def test_offloaded_activations_are_freed(delay, device):
    def body(counts, net, h):
        being_copied, storages = deque(maxlen=delay), []

        def pack(tensor):
            being_copied.append(tensor.detach())
            return tensor.detach().to("cpu", copy=True)

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda copy: copy.to(device)):
            for _ in range(10):
                h = h.tanh()
                storages.append(weak_storage(h))
        counts.append(count_alive(storages))
        return h

    assert_as_few_are_alive(body, device, at_most=2)


@pytest.mark.parametrize("call", [reentrant, pytest.param(non_reentrant, marks=needs_torch2)])
def test_weights_that_are_fetched_for_each_call_are_freed(call, device):
    on_host = torch.randn(6, 4, 4)

    def body(counts, net, h):
        storages = []

        def layer(values, x):
            weight = nn.Parameter(values.to(device, copy=True), requires_grad=False)
            storages.append(weak_storage(weight))
            counts.append(count_alive(storages))
            return F.linear(x, weight).tanh()

        for values in on_host:
            h = call(functools.partial(layer, values), h)
        return h

    assert_as_few_are_alive(body, device, at_most=1)


def test_a_backward_frees_each_activation_as_it_passes(device):
    def body(counts, net, h):
        storages = []
        h.register_hook(lambda grad: counts.append(count_alive(storages)))
        for _ in range(5):
            h = FillsItsOutput.apply(h).tanh()
            storages.append(weak_storage(h))
        counts.append(count_alive(storages))
        return h * 1

    assert_as_few_are_alive(body, device, at_most=5)


def test_the_input_of_a_norm_is_freed_without_the_garbage_collector():
    norm, storages = nn.BatchNorm1d(4), []
    gc.disable()
    try:
        with Checker(check_iters=2):
            for _ in range(6):
                hidden = torch.randn(4, 4) + norm.weight
                storages.append(weak_storage(hidden))
                norm(hidden).sum().backward()
            del hidden
            assert count_alive(storages) == 0
    finally:
        gc.enable()


def test_nothing_is_kept_after_the_checker(device):
    def count():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    checked(run, overwriting_an_output(lambda y: y.neg_()), device, check_iters=2)
    before = count()
    report = checked(run, overwriting_an_output(lambda y: y.neg_()), device, [START + 4], check_iters=2)[1]
    assert rules(report) == ["saved-tensor-mutated"] and count() <= before
