"""Correct programs that notice how they are watched: each must behave exactly as it does without a checker."""

import functools
import inspect
import io
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import forks
import pytest
import torch
import torch.nn.functional as F
from loops import Net, checked, close, doubled, doubled_in_place, identical, mlp, non_reentrant, outcomes, train
from support import TORCH, hooks_are_on, needs_torch2
from torch import nn

from gradsafe_plugins import Checker, GradSafeError
from gradsafe_plugins.checker import active_checker

TANH, LEAKY_RELU_, NORMAL_ = torch.tanh, F.leaky_relu_, torch.Tensor.normal_


def assert_untouched(program, *args):
    def seeded():
        torch.manual_seed(0)
        return [tensor.detach() for tensor in program(*args)]

    expected = seeded()
    got, report = checked(seeded)
    assert outcomes(report) == []
    assert identical(got, expected)
    assert report.checked.backwards > 0


def descend(model, optimizer, iterations=4, after_step=lambda: None):
    for _ in range(iterations):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 12).view(4, 3)).pow(2).mean().backward()
        optimizer.step()
        after_step()
    return list(model.parameters())


def sgd(*modules):
    return torch.optim.SGD([p for module in modules for p in module.parameters()], lr=0.1)


@pytest.fixture
def watching():
    with Checker() as checker:
        train(doubled, iterations=1)
        assert checker.phase == "watching"
        yield checker


def test_functions_keep_their_identity(watching):
    assert torch.tanh is TANH
    assert F.leaky_relu_ is LEAKY_RELU_
    assert torch.Tensor.normal_ is NORMAL_
    assert {TANH: "tanh"}[torch.tanh] == "tanh"
    assert [getattr(torch, name) for name in ["tanh"]] == [TANH]


@needs_torch2
@pytest.mark.parametrize("is_listed_early", [True, False], ids=["listed before the checker", "listed under it"])
def test_a_function_mode_recognizes_the_methods_that_it_has_listed(is_listed_early, watching):
    skipped = {NORMAL_ if is_listed_early else torch.Tensor.normal_}

    class SkipInitialization(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return args[0] if func in skipped else func(*args, **(kwargs or {}))

    weight = torch.zeros(3)
    with SkipInitialization():
        weight.normal_().add_(1)
    assert weight.tolist() == [1, 1, 1]


def test_a_table_of_functions_can_be_indexed_and_called_at_once(watching):
    gain = {F.leaky_relu_: abs}[LEAKY_RELU_](-2)
    assert gain == 2


def test_a_model_that_holds_functions_can_be_pickled(watching):
    model, file = nn.Linear(2, 2), io.BytesIO()
    model.activation = F.leaky_relu_
    pickle.dump(model, file)
    assert pickle.loads(file.getvalue()).activation is LEAKY_RELU_


def test_a_function_pickles_as_it_does_without_a_checker():
    def pickled():
        train(doubled, iterations=1)
        return pickle.dumps([F.leaky_relu_, F.relu, *([torch.tanh] if torch.tanh.__module__ else [])])

    assert checked(pickled)[0] == pickled()


def through_out(target):
    torch.tanh(target, out=target)


def through_options(target):
    options = {"out": target}
    torch.tanh(target, **options)


def through_getattr(target, name="tanh_"):
    getattr(torch, name)(target)


def through_getattr_with_out(target, name="tanh"):
    getattr(torch, name)(target, out=target)


def through_variable(target):
    function = torch.tanh_
    function(target)


@pytest.mark.parametrize(
    "write", [through_out, through_options, through_getattr, through_getattr_with_out, through_variable]
)
def test_writes_by_functions_are_still_repaired(write, device):
    def faulty(net, h):
        product = h * net.scale
        write(net.scale)
        return product

    def correct(net, h):
        product = h * net.scale
        net.scale = net.scale.tanh()
        return product

    got, report = checked(train, faulty, device)
    assert close(got, train(correct, device))
    assert outcomes(report) == [("saved-tensor-mutated", "repaired")]
    assert report.findings[0].culprit.function == write.__name__


class Anchored(torch.optim.Optimizer):
    """Its step takes a model, which is callable."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.anchors = []

    @torch.no_grad()
    def step(self, anchor):
        self.anchors.append(anchor)
        for p, fixed in zip(self.param_groups[0]["params"], anchor.parameters()):
            p.lerp_(fixed, 0.1).sub_(p.grad, alpha=0.1)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_callable_argument_of_step_is_no_closure(by_keyword):
    def program():
        model, anchor = mlp(3, 4, 1), mlp(3, 4, 1)
        optimizer = Anchored(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 3)).sum().backward()
            optimizer.step(anchor=anchor) if by_keyword else optimizer.step(anchor)
        assert optimizer.anchors == [anchor] * 3
        return model.parameters()

    assert_untouched(program)


class Objective:
    """A closure with state, which its optimizer reads and writes."""

    def __init__(self, model):
        self.model, self.rate = model, 0.1

    def __call__(self):
        self.model.zero_grad()
        (self.model(torch.randn(4, 3)).pow(2).mean() * self.rate).backward()


class Scheduling(torch.optim.Optimizer):
    def __init__(self, parameters, decays):
        super().__init__(parameters, {})
        self.decays = decays

    def step(self, closure):
        closure()
        with torch.no_grad():
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad, alpha=closure.rate)
        if self.decays:
            closure.rate /= 2


@pytest.mark.parametrize("decays", [False, True], ids=["read", "assigned"])
def test_a_closure_object_keeps_its_attributes(decays):
    def program():
        objective = Objective(mlp(3, 4, 1))
        optimizer = Scheduling(objective.model.parameters(), decays)
        for _ in range(3):
            optimizer.step(objective)
        return objective.model.parameters()

    assert_untouched(program)


class SelfDriven(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model = model

    def step(self):
        for _ in range(2):
            self.zero_grad()
            self.model(torch.randn(4, 3)).pow(2).mean().backward()
            with torch.no_grad():
                for p in self.model.parameters():
                    p.sub_(p.grad, alpha=0.1)


def test_an_optimizer_may_run_its_own_backward():
    def program():
        optimizer = SelfDriven(mlp(3, 4, 1))
        for _ in range(4):
            optimizer.step()
        return optimizer.model.parameters()

    assert_untouched(program)


class Shrinking(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.mul_(0.9)


def test_an_optimizer_may_need_no_gradient():
    def program():
        model, other = mlp(3, 4, 1), mlp(3, 1)
        return [*descend(model, sgd(model), after_step=Shrinking(other.parameters(), {}).step), *other.parameters()]

    assert_untouched(program)


@pytest.mark.parametrize("call", [nn.Module.__call__, pytest.param(non_reentrant, marks=needs_torch2)])
def test_a_lazy_module_may_be_first_used_late(call):
    def program():
        early, late = nn.LazyLinear(4), nn.LazyLinear(1)
        early(torch.ones(1, 3))
        optimizer = sgd(early, late)
        for iteration in range(4):
            optimizer.zero_grad()
            hidden = call(early, torch.randn(4, 3))
            (late(hidden) if iteration > 1 else hidden).pow(2).mean().backward()
            optimizer.step()
        return [*early.parameters(), *late.parameters()]

    assert_untouched(program)


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="this torch has no swap_tensors")
def test_parameters_may_be_swapped_between_steps():
    def program():
        model = mlp(3, 4, 1)

        def swap_for_halves():
            for p in model.parameters():
                torch.utils.swap_tensors(p, nn.Parameter(p.detach() / 2))

        return descend(model, sgd(model), after_step=swap_for_halves)

    assert_untouched(program)


class TimesTagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor * factor.gain

    @staticmethod
    def backward(ctx, grad):
        (factor,) = ctx.saved_tensors
        return grad * factor * factor.gain, None


keeps_attributes = pytest.mark.skipif(TORCH < (2, 5), reason="this torch's checkpoint drops them itself")


@pytest.mark.parametrize("call", [lambda function, x: function(x), pytest.param(non_reentrant, marks=keeps_attributes)])
def test_a_saved_tensor_keeps_its_attributes(call):
    def body(net, h):
        net.scale.gain = 3.0
        return call(lambda x: TimesTagged.apply(x.tanh(), net.scale), h)

    assert_untouched(train, body)


def test_a_node_hands_back_the_tensor_that_it_saved(watching):
    weight, factor = nn.Parameter(torch.ones(3)), torch.ones(3)
    factor.gain = 1
    square, product = weight.pow(2), TimesTagged.apply(weight, factor)
    assert square.grad_fn._saved_self is weight
    assert product.grad_fn.saved_tensors[0] is factor


@pytest.mark.parametrize("at_forward", [False, True], ids=["thawed", "frozen"])
def test_requires_grad_may_change_before_a_double_backward(at_forward):
    def program():
        model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Softplus(), nn.Linear(4, 1))
        optimizer = sgd(model)
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.randn(4, 3, requires_grad=True)
            model[1].weight.requires_grad = at_forward
            total = model(x).sum()
            model[1].weight.requires_grad = not at_forward
            (total + torch.autograd.grad(total, x, create_graph=True)[0].norm()).backward()
            optimizer.step()
        return model.parameters()

    assert_untouched(program)


def test_one_saved_tensor_may_take_hooks_of_its_own():
    def rounded_for_backward(net, h):
        output = h.sigmoid()
        output.grad_fn._raw_saved_result.register_hooks(lambda t: (t.detach() * 8).round(), lambda t: t / 8)
        return output

    assert_untouched(train, rounded_for_backward)


@needs_torch2
def test_mutation_that_pytorch_was_told_to_allow_is_no_finding():
    def program():
        layer = nn.Linear(3, 3)
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            layer(torch.randn(4, 3)).exp().add_(1).pow(2).sum().backward()
        return [p.grad for p in layer.parameters()]

    assert_untouched(program)


def test_a_saved_input_that_was_detached_keeps_pytorchs_error():
    def error_of_backward():
        hidden = torch.ones(2, requires_grad=True) + 1
        loss = hidden.cos().sum()
        hidden.detach_()
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        return str(caught.value).splitlines()[0]

    got, _ = checked(error_of_backward)
    assert "detached in-place" in got
    if TORCH >= (2, 0):  # torch 1.10 fails an internal assertion instead
        assert got == error_of_backward()


def test_a_saved_output_may_be_detached():
    def body(net, h):
        output = h.tanh()
        result = output + 1
        output.detach_()
        return result

    assert_untouched(train, body)


@pytest.mark.own_process  # torch frees a chain that Python has walked by recursion, which can overflow the stack
def test_a_graph_may_be_a_chain_of_16000_steps():
    def program():
        cell = nn.RNNCell(1, 2)
        optimizer, hidden = sgd(cell), torch.zeros(1, 2)
        for sample in torch.randn(16_000, 1, 1):
            hidden = cell(sample, hidden)
        hidden.sum().backward()
        optimizer.step()
        return cell.parameters()

    assert_untouched(program)


@needs_torch2
def test_expanded_weights_give_each_samples_gradient():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    def program():
        model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 1))
        optimizer = sgd(model)
        for _ in range(4):
            call_for_per_sample_grads(model, batch_size=5)(torch.randn(5, 3)).pow(2).sum().backward()
            for p in model.parameters():
                p.grad, p.grad_sample = p.grad_sample.sign().mean(0), None
            optimizer.step()
        return model.parameters()

    assert_untouched(program)


def with_compiled_autograd(body):
    torch.manual_seed(0)
    model = Net(body)
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 4)).pow(2).mean()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.own_process  # the compiler keeps state
@pytest.mark.skipif(TORCH < (2, 8), reason="needs a recent compiled autograd")
def test_the_hooks_step_aside_for_compiled_autograd_and_no_repair_is_made_under_it():
    got, report = checked(with_compiled_autograd, doubled)
    assert identical(got, with_compiled_autograd(doubled)) and outcomes(report) == []
    assert ["compiled autograd" in spot for spot in report.blind_spots] == [True]
    with pytest.raises(GradSafeError, match="modified by an inplace operation") as raised:
        checked(with_compiled_autograd, doubled_in_place)
    assert outcomes(raised.value.report) == [("saved-tensor-mutated", "stopped")]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_clients_may_train_in_a_thread_pool(set_to_none):
    def train(model):
        optimizer = sgd(model)
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=set_to_none)
        return descend(model, optimizer)

    def program():
        models = [mlp(3, 4, 1) for _ in range(12)]
        with ThreadPoolExecutor(4) as pool:
            return [p for trained in pool.map(train, models) for p in trained]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):  # the threads take turns differently each time
            assert_untouched(program)
    finally:
        sys.setswitchinterval(interval)


WITH_BROKEN_STDERR = """
import os, sys, torch
from gradsafe_plugins import Checker

def train():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with Checker(check_iters=2):
        for _ in range(4):
            optimizer.zero_grad()
            weight.pow(2).sum().backward()
            optimizer.step()
    print("trained")

read_end, write_end = os.pipe()
os.close(read_end)
os.dup2(write_end, 2)
train()
broken, sys.stderr = sys.stderr, open(os.devnull, "w")
sys.stderr.close()
train()
sys.stderr = None
train()
sys.stderr = broken
"""


def test_a_closed_stderr_does_not_fail_the_run():
    process = forks.run("-c", WITH_BROKEN_STDERR)
    assert (process.returncode, process.stdout.split()) == (0, ["trained"] * 3)


def assert_pytorchs_check_is_back():
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
        train(doubled_in_place)
    assert type(caught.value) is RuntimeError
    assert not hooks_are_on()
    assert active_checker() is None


@pytest.fixture
def stopped_from_another_thread():
    checker = Checker()
    checker.start()
    train(doubled, iterations=1)
    thread = threading.Thread(target=checker.stop)
    thread.start()
    thread.join()
    assert checker.phase == "off"


def test_another_thread_may_stop_the_checker(stopped_from_another_thread):
    assert_pytorchs_check_is_back()


@needs_torch2
def test_torch_func_works_after_a_stop_from_another_thread(stopped_from_another_thread):
    assert torch.func.grad(torch.exp)(torch.tensor(0.0)) == 1


def test_a_notebook_cell_that_is_run_again_leaves_no_checker_behind():
    cells = {"Checker": Checker, "train": functools.partial(train, doubled_in_place)}
    for run in range(3):
        exec(compile("checker = Checker()\nchecker.start()\ntrain()", f"<cell {run}>", "exec"), cells)
        assert outcomes(cells["checker"].report) == [("saved-tensor-mutated", "repaired")]
    cells["checker"].stop()
    assert_pytorchs_check_is_back()


@needs_torch2
def test_an_ensemble_with_batch_norm_may_train_under_vmap():
    def program():
        models = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)]
        weights, buffers = torch.func.stack_module_state(models)
        ensemble = torch.vmap(lambda state, x: torch.func.functional_call(models[0], state, x), (0, None))
        optimizer = torch.optim.SGD(weights.values(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            ensemble((weights, buffers), torch.randn(4, 3)).pow(3).mean().backward()
            optimizer.step()
        return [*weights.values(), *buffers.values()]

    assert_untouched(program)


@needs_torch2
def test_the_first_graph_may_be_built_inside_a_transform():
    def program():
        model = mlp(2, 4, 1)
        torch.vmap(torch.func.hessian(model))(torch.randn(3, 2)).pow(2).mean().backward()
        return [model[0].weight.grad]

    assert_untouched(program)


@needs_torch2
def test_a_dry_run_on_the_meta_device_is_no_fault():
    with Checker() as checker, torch.device("meta"):
        nn.BatchNorm1d(3)(torch.ones(4, 3, requires_grad=True)).sum().backward()
    assert outcomes(checker.report) == []


@needs_torch2
def test_hooks_that_are_entered_during_a_backward_end_with_it():
    packed = []

    def unpack(tensor):
        hooks.__enter__()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(None) or tensor.detach(), unpack)
    x = torch.ones(2, requires_grad=True)
    with Checker():
        with hooks:
            x.sin().sum().backward()
        x.sin().sum().backward()
    assert len(packed) == 1


@needs_torch2
def test_hooks_that_are_entered_during_a_backward_free_nothing_twice():
    program = f"""
import torch
from gradsafe_plugins import Checker
{inspect.getsource(test_hooks_that_are_entered_during_a_backward_end_with_it).partition("@needs_torch2")[2]}
for _ in range(3):
    test_hooks_that_are_entered_during_a_backward_end_with_it()
"""
    result = subprocess.run([sys.executable, "-c", program], env={**os.environ, "PYTHONMALLOC": "debug"}, check=False)
    assert result.returncode == 0
