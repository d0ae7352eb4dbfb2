"""Correct loops over DDP that resemble the faulty ones. Importing this adds them to PROGRAMS."""

import contextlib
import copy

import torch
import torch.distributed as dist
from distributed.not_synced_programs import (
    Functional,
    Net,
    batches,
    functional,
    loss_of,
    own_group,
    program,
    set_up,
    train,
)
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint


@program(plain={}, unused={"find_unused_parameters": True}, view={"gradient_as_bucket_view": True})
def accumulation(options):
    net = Net()
    if "find_unused_parameters" in options:
        net.spare = nn.Linear(2, 2)
    model, opt = set_up(net, **options)
    for at, x in enumerate(batches(12)):
        with contextlib.nullcontext() if at % 3 == 2 else model.no_sync():
            loss_of(model(x)).backward()
        if at % 3 == 2:
            opt.step()
            opt.zero_grad()
    return model


@program()
def only_the_backward_under_no_sync():
    model, opt = set_up()
    for x in batches():
        opt.zero_grad()
        loss = loss_of(model(x))
        with model.no_sync():
            loss.backward()
        opt.step()
    return model


def each(tensors):
    for tensor in tensors:
        all_reduce(tensor)
        tensor /= 2


def flattened(tensors):
    flat = parameters_to_vector(tensors)
    dist.all_reduce(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
        tensor.data.copy_(part.view_as(tensor) / 2)


def asynchronous(tensors):
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()


def in_small_pieces(tensors):
    for tensor in tensors:
        for piece in tensor.view(-1).split(8):
            all_reduce(piece)


def gathered(tensors):
    for tensor in tensors:
        parts = [torch.empty_like(tensor) for _ in range(2)]
        dist.all_gather(parts, tensor)
        tensor.data.copy_(sum(parts) / 2)


def functionally(tensors):
    for tensor in tensors:
        tensor.data.copy_(functional().all_reduce(tensor, "sum", dist.group.WORLD) / 2)


def by_the_operator(tensors):
    operators = torch.ops._c10d_functional
    for tensor in tensors:
        tensor.data.copy_(operators.wait_tensor(operators.all_reduce(tensor, "sum", dist.group.WORLD.group_name)))


def in_compiled_code(tensors):
    torch.compile(each, backend="aot_eager", fullgraph=True)(tensors)


@program(torch2=True, functional=functionally, operator=by_the_operator, compiled=in_compiled_code)
@program(each=each, flat=flattened, coalesced=dist.all_reduce_coalesced, asynchronous=asynchronous)
@program(pieces=in_small_pieces, gathered=gathered)
def gradient_by_hand(reduce):
    model, opt = set_up()
    with model.no_sync():
        return train(model, opt, lambda: reduce([parameter.grad for parameter in model.parameters()]))


@program()
def gradient_in_the_step():
    class Exchanging(torch.optim.SGD):
        def step(self):
            in_small_pieces([parameter.grad for parameter in model.parameters()])
            super().step()

    model, _ = set_up()
    return train(model.module, Exchanging(model.parameters(), lr=0.1))


@program(torch2=True, functional=functionally)
@program(each=each, pieces=in_small_pieces)
def gradient_in_a_hook(reduce):
    def hook(gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        reduce([gradient])
        return gradient

    model, opt = set_up()
    for parameter in model.parameters():
        parameter.register_hook(hook)
    return train(model.module, opt)


@program(torch2=True, functional=functionally)
@program(each=each, flat=flattened, gathered=gathered)
def local_sgd_past_the_window(average):
    model, opt = set_up()
    weights = [parameter.data for parameter in model.parameters()]
    with model.no_sync():
        return train(model, opt, after_step=lambda at: at % 12 == 11 and average(weights), count=24)


@program()
def local_sgd_by_new_vectors():
    def average(at):
        if at % 2:
            flat = parameters_to_vector(model.parameters()).detach()
            all_reduce(flat)
            vector_to_parameters(flat / 2, model.parameters())

    model, opt = set_up()
    return train(model.module, opt, after_step=average)


@program(hook=True, no_sync=False)
def post_local_sgd(with_hook):
    model, opt = set_up()
    averager = PeriodicModelAverager(period=11, warmup_steps=2 * with_hook)
    if with_hook:
        state = post_localSGD_hook.PostLocalSGDState(None, own_group(), start_localSGD_iter=2)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    count = 12 + 2 * with_hook
    with contextlib.nullcontext() if with_hook else model.no_sync():
        if hasattr(torch, "compile"):
            return train(model, PostLocalSGDOptimizer(opt, averager), count=count)
        # That optimizer of torch 1.10's averages temporary views, and leaves the weights as they were.
        return train(model, opt, after_step=lambda at: averager.average_parameters(model.parameters()), count=count)


@program()
def group_of_one():
    model, opt = set_up(process_group=own_group())
    train(model.module, opt)


@program()
def comm_hook():
    model, opt = set_up()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return train(model, opt)


@program()
def static_graph():
    model, opt = set_up()
    model._set_static_graph()
    return train(model, opt)


@program()
def ignored_parameters():
    net = Net()
    net.local = nn.Linear(4, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["local.weight", "local.bias"])
    model, _ = set_up(net)
    train(net.local, torch.optim.SGD(net.local.parameters(), lr=0.1))
    return model.module.body


@program()
def join():
    model, opt = set_up()
    with Join([model]):
        return train(model, opt, count=2 + 3 * dist.get_rank())


@program()
def zero_redundancy():
    model = DistributedDataParallel(Net())
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


@program(torch2=True, outside=True, inside=False)
def compiled(outside):
    model, opt = set_up(Net() if outside else torch.compile(Net(), backend="aot_eager"))
    return train(torch.compile(model, backend="aot_eager") if outside else model, opt)


@program(bare=True, no_sync=False)
def gan(bare):
    (generator, generator_opt), (critic, critic_opt) = set_up(Net(4)), set_up()
    for x in batches():
        critic_opt.zero_grad()
        fake = generator(x)
        loss_of(critic(x) - 1).backward()
        loss_of(critic(fake.detach())).backward()
        critic_opt.step()
        generator_opt.zero_grad()
        with contextlib.nullcontext() if bare else critic.no_sync():
            loss_of((critic.module if bare else critic)(fake) - 1).backward()
        generator_opt.step()
    return nn.ModuleList([generator, critic])


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    output = model(x)
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (loss_of(output) + loss_of(slope)).backward()


def bare_and_wrapped(model, x):
    (loss_of(model.module(-x)) + loss_of(model(x))).backward()


def penalty_on_the_weights(model, x):
    loss_of(model(x)).backward()
    sum(map(loss_of, model.parameters())).backward()


def evaluation(model, x):
    loss_of(model(x)).backward()
    with torch.no_grad():
        model.module(x)
    x = x.clone().requires_grad_()
    torch.autograd.grad(model.module(x).sum(), x)


def checkpointed(model, x):
    options = {"use_reentrant": True} if hasattr(torch, "compile") else {}
    loss_of(checkpoint(model, x.clone().requires_grad_(), **options)).backward()


def sharpness_aware(model, x):
    with model.no_sync():
        loss_of(model(x)).backward()
    model.zero_grad()
    loss_of(model(x)).backward()


@program(gradient_penalty=gradient_penalty, bare_and_wrapped=bare_and_wrapped, on_the_weights=penalty_on_the_weights)
@program(evaluation=evaluation, checkpointed=checkpointed, sharpness_aware=sharpness_aware)
def several_passes(passes):
    model, opt = set_up()
    average = copy.deepcopy(model.module)
    for x in batches():
        opt.zero_grad()
        passes(model, x)
        opt.step()
        for mean, parameter in zip(average.parameters(), model.module.parameters()):
            mean.data.lerp_(parameter.data, 0.1)
    return model


@program()
def penalty_by_a_method():
    model, opt = set_up(Functional())
    return train(model, opt, before_step=lambda: model.module.penalty().backward())


@program()
def wrapped_twice():
    first, opt = set_up()
    return train(DistributedDataParallel(first.module), opt)


@program(torch2=True)
def scaler_skips():
    model, opt = set_up()
    scaler = torch.amp.GradScaler("cpu")
    for at, x in enumerate(batches()):
        opt.zero_grad()
        scaler.scale(loss_of(model(x)) * (float("inf") if at in (1, 3) else 1)).backward()
        scaler.step(opt)
        scaler.update()
    return model


@program()
def closures():
    model = DistributedDataParallel(Net())
    opt = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
    for x in batches(4):

        def closure(x=x):
            opt.zero_grad()
            loss = loss_of(model(x))
            loss.backward()
            return loss

        opt.step(closure)
    return model


@program()
def data_parallel():
    model = nn.DataParallel(Net())
    train(model, torch.optim.SGD(model.parameters(), lr=0.1))


@program(torch2=True)
def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    train(model, torch.optim.SGD(model.parameters(), lr=0.1))
