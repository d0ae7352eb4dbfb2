"""Plain torch loops over DDP. Each returns its trained model; a faulty one marks its line `# guilty`."""

import contextlib
import copy
import importlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

WINDOW = 4
BYPASS, NO_SYNC, LATER, INSIDE = "bypasses", "under `no_sync`", "a later one", "inside DDP's forward"
PROGRAMS = {}  # by name: the function, the cause that its finding gives or None, and whether it needs torch 2


def program(cause=None, torch2=False, **variants):
    """Each of `variants` is a program of its own, which is given that value."""

    def register(function):
        for name, value in variants.items():
            PROGRAMS[f"{function.__name__}-{name}"] = (lambda value=value: function(value)), cause, torch2
        if not variants:
            PROGRAMS[function.__name__] = function, cause, torch2
        return function

    return register


class Net(nn.Module):
    def __init__(self, outputs=2):
        super().__init__()
        self.body, self.head = nn.Linear(4, 16), nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.body(x).tanh())

    def loss(self, x):
        return self.head(self.body(x).tanh()).square().mean()


def batches(count=8):
    return torch.randn(count, 5, 4, generator=torch.Generator().manual_seed(dist.get_rank()))


def set_up(net=None, **options):
    model = DistributedDataParallel(Net() if net is None else net, **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(output):
    return output.square().mean()


def train(model, opt, before_step=lambda: None, after_step=lambda at: None, count=8):
    for at, x in enumerate(batches(count)):
        opt.zero_grad()
        loss_of(model(x)).backward()
        before_step()
        opt.step()  # guilty: step
        after_step(at)
    return model


def own_group():
    return [dist.new_group([rank]) for rank in (0, 1)][dist.get_rank()]


def functional():
    return importlib.import_module("torch.distributed._functional_collectives")


@program(BYPASS, plain={}, unused={"find_unused_parameters": True}, view={"gradient_as_bucket_view": True})
def bypass(options):
    model, opt = set_up(**options)
    teacher = Net()
    for x in batches():
        opt.zero_grad()
        target = teacher(x).detach()
        output = model.module(x)  # guilty
        loss_of(output - target).backward()
        opt.step()
    return model


@program(BYPASS)
def bypass_by_a_method_in_a_closure():
    model, opt = set_up()
    for x in batches():

        def closure(x=x):
            opt.zero_grad()
            loss = model.module.loss(x)  # guilty
            loss.backward()
            return loss

        opt.step(closure)
    return model


class Functional(Net):
    def scores(self, x):
        return x @ self.body.weight.T

    def penalty(self):
        return self.body.weight.square().sum()


@program(BYPASS)
def bypass_by_a_method_that_calls_no_module():
    model, opt = set_up(Functional())
    for x in batches():
        opt.zero_grad()
        scores = model.module.scores(x)  # guilty
        loss_of(scores).backward()
        opt.step()
    return model


@program(BYPASS, torch2=True)
def bypass_by_compiling_the_bare_model():
    model, opt = set_up()
    compiled = torch.compile(model.module, backend="aot_eager")
    for x in batches():
        opt.zero_grad()
        output = compiled(x)  # guilty
        loss_of(output).backward()
        opt.step()
    return model


def log_loss(loss):
    all_reduce(loss)


def log_metrics(loss):
    all_reduce(torch.stack([loss] * 6))
    all_reduce(torch.ones(10, dtype=torch.long))
    dist.barrier()


def log_objects(loss):
    dist.all_gather_object([None, None], loss.item())


@program(BYPASS, loss=log_loss, metrics=log_metrics)
def bypass_with_logging(log):
    model, opt = set_up()
    for x in batches():
        opt.zero_grad()
        loss = loss_of(model.module(x))  # guilty
        loss.backward()
        log(loss.detach().clone())
        clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        log(loss.detach().clone())
        log_objects(loss)
    return model


@program(BYPASS, torch2=True)
def bypass_with_functional_logging():
    return bypass_with_logging(lambda loss: functional().all_reduce(loss, "sum", dist.group.WORLD) + 0)


@program(BYPASS, torch2=True)
def bypass_of_a_compiled_model():
    model, opt = set_up(torch.compile(Net(), backend="aot_eager"))
    for x in batches():
        opt.zero_grad()
        output = model.module(x)  # guilty
        loss_of(output).backward()
        opt.step()
    return model


@program(BYPASS)
def bypass_of_a_copied_wrapper_beside_a_sound_one():
    sound, sound_opt = set_up()
    model = copy.deepcopy(sound)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches():
        opt.zero_grad()
        sound_opt.zero_grad()
        first = sound(x)
        second = model.module(x)  # guilty
        (loss_of(first) + loss_of(second)).backward()
        opt.step()
        sound_opt.step()
    return model


@program(NO_SYNC, all_of_them=(), off_by_one=(0,))
def no_sync_over_the_last(synced):
    model, opt = set_up()
    for at, x in enumerate(batches()):
        with contextlib.nullcontext() if at % 2 in synced else model.no_sync():
            output = model(x)  # guilty
        loss_of(output).backward()
        if at % 2:
            opt.step()
            opt.zero_grad()
    return model


@program(NO_SYNC, torch2=True)
def no_sync_of_a_compiled_wrapper():
    model, opt = set_up()
    compiled = torch.compile(model, backend="aot_eager")
    for x in batches():
        opt.zero_grad()
        with model.no_sync():
            output = compiled(x)  # guilty
        loss_of(output).backward()
        opt.step()
    return model


@program(NO_SYNC)
def no_sync_beside_a_preview():
    model, opt = set_up()
    for x in batches():
        opt.zero_grad()
        with model.no_sync():
            output = model(x)  # guilty
        preview = model.module(x)
        loss_of(output).backward()
        opt.step()
        del preview
    return model


@program(LATER)
def two_forwards_then_two_backwards():
    model, opt = set_up()
    for x in batches():
        opt.zero_grad()
        real, fake = model(x), model(-x)
        loss_of(real).backward()
        loss_of(fake).backward()  # guilty
        opt.step()
    return model


@program(LATER)
def two_backwards_of_one_graph():
    model, opt = set_up()
    for x in batches():
        opt.zero_grad()
        output = model(x)
        loss_of(output).backward(retain_graph=True)
        output.sum().backward()  # guilty
        opt.step()
    return model
