"""A correct program is left alone: identical gradients, no finding, no new exception."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.fx
import torch.nn.functional as F
from loops import Gan, Net, checked, identical, mlp, rules, train
from support import TORCH, needs_script, needs_torch2
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradsafe_plugins import Checker


def residual(net, h):
    out = net.norm(net.inner(h))
    out += h
    return F.relu(out, inplace=True)


def batch_norm_twice_and_rrelu(net, h):
    return F.rrelu(net.norm(h), training=True) + F.rrelu(net.norm(2 * h), training=True, inplace=True)


def unread_branch(net, h):
    net.metric = h.sigmoid().round_()
    return h


def straight_through_by_rebinding(net, h):
    y = h.sigmoid()
    y.data = y.data.round()
    return y * 1


def written_and_restored(net, h):
    y = h.tanh()
    y.data.neg_()
    y.data.neg_()
    return y


def numpy_input(net, h):
    return h * torch.from_numpy(np.full((4, 4), 2.0, dtype=np.float32)).to(h.device)


def python_scalars_in_half_precision(net, h):
    return (h.bfloat16() * 0.123456789 / 3.3).float()


def lossy_user_hooks(net, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float()):
        y = net.inner(h).tanh()
    return y.mul_(2)  # harmless: the hook made a copy


def sparse(net, h):
    return torch.sparse.mm(torch.eye(4, device=h.device).to_sparse(), h)


def inference(net, h):
    with torch.inference_mode():
        net.inner(h.detach()).relu_()[0] = 1
    return h


def storage_freed_and_refilled(net, h):
    scale = torch.full_like(h, 2.0)
    y = h * scale
    storage = scale.untyped_storage() if TORCH >= (2, 0) else scale.storage()
    size = storage.size()
    storage.resize_(0)
    storage.resize_(size)
    scale.data.fill_(2.0)
    return y


def traced_by_fx(net, h):
    return torch.fx.symbolic_trace(nn.Sequential(net.inner, nn.ReLU(inplace=True)))(h)


def copied_and_pickled(net, h):
    y = net.inner(h)
    return y + pickle.loads(pickle.dumps(copy.deepcopy(net.inner)))(h)


def lazy_module(net, h):
    return nn.LazyLinear(4, device=h.device)(net.inner(h))


def checkpoints(net, h):
    def block(x):
        return F.dropout(net.norm(net.inner(x)).relu_(), 0.3)

    h = checkpoint(block, h, use_reentrant=True)
    h = checkpoint(lambda x: checkpoint(block, x, use_reentrant=False).tanh(), h, use_reentrant=False)
    return h.add_(1)  # the recomputation makes this output anew


def functional_transforms(net, h):
    slopes = torch.func.vmap(torch.func.grad(lambda row: row.clone().mul_(2).sin().sum()))(h.detach())
    return h * slopes


def nested(net, h):
    rows = torch.nested.as_nested_tensor([h[:1], h[1:]], layout=torch.jagged)
    return rows.sin().values()


def device_context(net, h):
    with torch.device("meta"):
        assert torch.randn(2).add_(1).is_meta
    return h * torch.randn(4, 4, out=torch.empty(4, 4)).to(h.device)


PROGRAMS = [
    *(residual, batch_norm_twice_and_rrelu, unread_branch, straight_through_by_rebinding, written_and_restored),
    *(numpy_input, python_scalars_in_half_precision, lossy_user_hooks, sparse, inference, storage_freed_and_refilled),
    *(traced_by_fx, copied_and_pickled, lazy_module),
    *(pytest.param(body, marks=needs_torch2) for body in (checkpoints, functional_transforms, device_context)),
    pytest.param(nested, marks=pytest.mark.skipif(TORCH < (2, 5), reason="needs jagged tensors")),
]


@pytest.mark.parametrize("body", PROGRAMS)
def test_correct_program_is_untouched(body, device):
    if body in (sparse, nested) and device.type not in ("cpu", "cuda"):
        pytest.skip("the second device has only strided tensors")
    got, report = checked(train, body, device, check_iters=3)
    assert identical(got, train(body, device))
    assert rules(report) == []
    assert report.checked.saved_tensors > 0


@needs_script
def test_torchscript_compiles_and_traces_while_torch_is_wrapped():
    def flatten_and_drop(x):
        return torch.relu_(F.dropout(x, 0.0, inplace=True)).add_(1)

    with Checker():
        x = torch.randn(3, requires_grad=True).sin()
        layers = torch.jit.script(nn.Sequential(nn.ELU(inplace=True), nn.Hardtanh(inplace=True)))
        results = [layers(x.clone()), torch.jit.trace(flatten_and_drop, x.detach().clone())(x.detach().clone())]
        results.append(torch.jit.script(flatten_and_drop)(x.clone()))
    assert identical(results, [F.hardtanh(F.elu(x)), x.relu() + 1, x.relu() + 1])


def test_a_subclass_is_given_torchs_own_functions(device):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func is torch.Tensor.mul_ or func is torch.relu_)
            return super().__torch_function__(func, types, args, kwargs or {})

    def body(net, h):
        return torch.relu_(h.as_subclass(Logged).clone().mul_(2)).sin().as_subclass(torch.Tensor)

    expected = train(body, device)
    hits = sum(seen)
    got, report = checked(train, body, device)
    assert identical(got, expected) and rules(report) == []
    assert sum(seen) == 2 * hits > 0


def test_a_custom_function_gets_its_own_tensors_back(device):
    class Tagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, None, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, _, saved_weight = ctx.saved_tensors
            seen.extend([x.tag, saved_weight is weight])
            return grad, grad

    seen = []
    weight = nn.Parameter(torch.ones(2, device=device))
    with Checker():
        x = weight * 2
        x.tag = "kept"
        Tagged.apply(x, weight).sum().backward()
    assert seen == ["kept", True]


def test_hooks_that_predate_the_checker_keep_working(device):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float()):
        expected = train(lambda net, h: net.inner(h), device)
        got, report = checked(train, lambda net, h: net.inner(h), device)
    assert identical(got, expected) and rules(report) == []
    assert not identical(got, train(lambda net, h: net.inner(h), device))


@pytest.mark.parametrize(("place", "cap"), [pytest.param("meta", 100, marks=needs_torch2), ("cpu", 0)])
def test_watching_reads_no_value_and_copies_nothing(place, cap):
    """Any read of a meta tensor raises, and a cap of zero turns any copy into a blind spot."""
    with Checker(max_copy_mb=cap) as checker:
        train(residual, place)
        Gan(device=place).run(("correct", 4))
    assert (rules(checker.report), checker.report.blind_spots) == ([], [])
    assert checker.report.checked.backwards == 14


@pytest.mark.parametrize("check_iters", [2, 20])
def test_a_watched_backward_waits_for_the_device_once_and_a_later_one_never(check_iters, device):
    with torch.autograd.profiler.profile() as profile, Checker(check_iters=check_iters) as checker:
        train(residual, device)
    waiting = {"aten::equal", "aten::any", "aten::all", "aten::is_nonzero"}
    waits = sum(event.name in waiting for event in profile.function_events)
    assert waits == checker.report.checked.backwards == min(check_iters, 6)


def test_backward_on_another_thread_is_repaired(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with Checker() as checker:
        y = weight.exp()
        y *= 2
        thread = threading.Thread(target=y.sum().backward)
        thread.start()
        thread.join()
    assert torch.allclose(weight.grad, 2 * weight.exp())
    assert rules(checker.report) == ["saved-tensor-mutated"]


@pytest.mark.parametrize("rest", [torch.sum, lambda y: y.exp().sum()])
def test_a_forward_from_before_the_checker_is_a_blind_spot(device, rest):
    y = torch.ones(3, device=device, requires_grad=True).sigmoid()
    with Checker() as checker:
        rest(y).backward()
    assert ["before gradsafe started, or" in spot for spot in checker.report.blind_spots] == [True]


@pytest.mark.parametrize("is_forward_on_thread", [False, True])
def test_an_older_thread_is_a_blind_spot_only_if_it_made_the_graph(device, is_forward_on_thread):
    view = torch.ones(3, device=device, requires_grad=True).view(3)  # older than the checker, and saves nothing
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with Checker() as checker:
            theirs = pool.submit(torch.exp, view).result()
            (theirs if is_forward_on_thread else view).sum().backward()
    assert ["thread" in spot for spot in checker.report.blind_spots] == [True] * is_forward_on_thread


@pytest.fixture
def eager_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_data_parallel_threads_are_watched(eager_thread_switches):
    def body(net, h):
        return h.tanh().mul_(2)

    replicas, inputs = [Net(body) for _ in range(8)], [torch.randn(4, 4) for _ in range(8)]
    if not torch.cuda.is_available():
        # parallel_apply enters a CUDA device in each thread; this is its way of starting them, without that.
        def parallel_apply(modules, arguments):
            results = {}

            def worker(index):
                results[index] = modules[index](arguments[index])

            worker.__module__ = "torch.nn.parallel.parallel_apply"
            threads = [threading.Thread(target=worker, args=(index,)) for index in range(len(modules))]
            for action in ("start", "join"):
                for thread in threads:
                    getattr(thread, action)()
            return list(results.values())
    else:
        parallel_apply = nn.parallel.parallel_apply
        replicas, inputs = [replica.cuda() for replica in replicas], [x.cuda() for x in inputs]
    with Checker() as checker:
        sum(parallel_apply(replicas, inputs)).sum().backward()
    assert rules(checker.report) == ["saved-tensor-mutated"]


def test_a_graph_is_freed_without_the_garbage_collector(device):
    model = mlp(4, 4, 4).to(device)
    gc.disable()
    try:
        with Checker():
            x = torch.randn(2, 4, device=device)
            alive = weakref.ref(x)
            model(x).tanh()
            del x
            assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("check_iters", [1, "all"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_is_called_again_between_a_gradient_and_its_backward(training, check_iters, device):
    """Only in eval mode does the second backward read the running statistics."""

    def run(second_call_first=False):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device)
        for x in torch.randn(4, 8, 4).to(device):
            net.train(training)
            slopes = torch.autograd.grad(net(x).square().sum(), list(net.parameters()), create_graph=True)
            penalty = sum(slope.square().sum() for slope in slopes)
            if second_call_first:
                net.train()(x)
            penalty.backward()
            if not second_call_first:
                net.train()(x)
        return [parameter.grad for parameter in net.parameters()]

    got, report = checked(run, True, check_iters=check_iters)
    assert identical(got, run())
    assert rules(report) == ([] if training else ["saved-tensor-mutated"])


def test_a_variable_whose_attributes_cannot_be_read():
    class Proxy:
        __dict__ = property(lambda self: 1 / 0)

    def run(proxy):
        return train(residual)

    assert rules(checked(run, Proxy())[1]) == []


@pytest.mark.own_process
def test_a_forward_that_saves_a_csr_tensor():
    weight = nn.Parameter(torch.ones(3, 2))
    with Checker():
        assert torch.equal(torch.eye(3).to_sparse_csr() @ weight, weight)
