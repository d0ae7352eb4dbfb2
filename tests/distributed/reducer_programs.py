"""Loops on which DDP raises, or which change the model after wrapping. `# guilty` marks the line to be named."""

import sys
import types

import torch
import torch.distributed as dist
from distributed import not_synced_lookalikes as lookalikes
from distributed.not_synced_programs import WINDOW, Net, batches, loss_of, program, set_up, train
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

UNFINISHED, TWICE, NOT_SYNCED = "reduction-unfinished", "gradient-ready-twice", "gradient-not-synced"
REENTRANT = {"use_reentrant": True} if hasattr(torch, "compile") else {}
SEARCH = {"find_unused_parameters": True}
LATE = 3 * WINDOW
FREEZE, FIND_UNUSED, NOT_REENTRANT = "freeze it with", "pass `find_unused_parameters=True`", "`use_reentrant=False`"
FAULTS = {}  # by name: the function, its rule, its mark or None for no line, and words of its message and advice


def fault(rule, mark, *words, **variants):
    def register(function):
        for name, value in variants.items():
            FAULTS[f"{function.__name__}-{name}"] = (lambda value=value: function(value)), rule, mark, words
        if not variants:
            FAULTS[function.__name__] = function, rule, mark, words
        return function

    return register


class Tower(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))

    def forward(self, x):
        return self.layers(x).tanh()


class Unused(Net):
    def __init__(self, depth=2):
        super().__init__()
        self.tower = Tower(depth)

    def forward(self, x):
        self.kept = self.tower(x)  # guilty: unused
        return super().forward(x)

    def loss(self, x):
        return loss_of(self(x))


@fault(UNFINISHED, "unused", ".tower`: this line computes", FREEZE, small=2, past_a_hundred_indices=60)
def result_is_unused(depth):
    train(*set_up(Unused(depth)))


@fault(UNFINISHED, "unused", ".tower`: this line computes", FREEZE)
def result_is_unused_in_a_group_of_one():
    train(*set_up(Unused(), process_group=lookalikes.own_group()))


@fault(UNFINISHED, "unused", ".tower`: this line computes", FREEZE)
def error_becomes_an_exit_as_under_spawn():
    try:
        train(*set_up(Unused()))
    except RuntimeError:
        sys.exit(1)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(16, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        extra = self.extra(hidden)  # guilty: extra
        return self.head(hidden), extra


@fault(UNFINISHED, "extra", ".extra`: this line computes", FREEZE, always=0)
@fault(
    UNFINISHED, "extra", ".extra`: it got a gradient in earlier", FIND_UNUSED, in_the_window=2, after_the_window=LATE
)
def output_is_ignored(since):
    model, opt = set_up(TwoHeads())
    for at, x in enumerate(batches(since + 2)):
        opt.zero_grad()
        output, extra = model(x)
        loss_of(output if at >= since else output + extra).backward()
        opt.step()


@fault(UNFINISHED, None, ".spare`: it was not seen to build a graph", FREEZE)
def module_never_runs():
    net = Net()
    net.frozen, net.spare = nn.Linear(2, 2).requires_grad_(False), Tower()
    train(*set_up(net))


class Spare(Net):
    def __init__(self):
        super().__init__()
        self.norm = None
        self.norm = nn.LayerNorm(4)  # guilty: built

    def forward(self, x):
        output = super().forward(x)
        return output / output.norm()  # the tensor's method, not the layer


@fault(UNFINISHED, "built", ".norm`: this line puts it in the model", FREEZE)
def module_is_only_built():
    train(*set_up(Spare()))


@fault(UNFINISHED, "extra", ".extra`: it has an optimizer of its own", "a DDP of its own")
def parts_train_in_turn():
    net = TwoHeads()
    model = DistributedDataParallel(net)
    optimizers = {part: torch.optim.SGD(part.parameters(), lr=0.1) for part in net.children()}
    for x, resting in zip(batches(), (net.extra, net.head)):
        resting.requires_grad_(False)  # as a discriminator is, while the generator trains
        loss_of(sum(model(x))).backward()
        resting.requires_grad_()
        optimizers[net.body].step()


@fault(UNFINISHED, "frozen", ".body`: it was frozen after")
def frozen_after_wrapping():
    model, opt = set_up()
    model.module.body.requires_grad_(False)  # guilty: frozen
    train(model, opt)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        self.kept = x * self.scale  # guilty: scale
        return super().forward(x)


@fault(UNFINISHED, "scale", ".scale`: this line computes", FREEZE)
def parameter_is_unused():
    train(*set_up(Scaled()))


class Branching(Unused):
    def forward(self, x, is_long=False):
        if is_long:
            x = self.tower(x)  # guilty: branch
        return Net.forward(self, x)


@fault(UNFINISHED, "branch", ".tower`: this line uses it only under a condition", FIND_UNUSED, later=[False, True])
@fault(UNFINISHED, "branch", ".tower`: it got a gradient in earlier", FIND_UNUSED, earlier=[True, False, True])
def branch_of_some_batches(choices):
    model, _ = set_up(Branching())
    for x, is_long in zip(batches(), choices):
        loss_of(model(x, is_long)).backward()


@fault(UNFINISHED, "branch", ".tower`: this line uses it only under a condition", FIND_UNUSED)
def branch_of_one_rank():
    model, _ = set_up(Branching())
    loss_of(model(batches()[0], dist.get_rank() == 1)).backward()
    if dist.get_rank() == 0:
        try:
            model(batches()[1])
        finally:
            dist.all_reduce(torch.zeros(sum(map(torch.numel, model.parameters()))))  # lets the other rank go on


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([Net(), Net()])

    def forward(self, x):
        return self.experts[int(x.sum() > 100)](x)  # guilty: choice


class Inline(Unused):
    def forward(self, x):
        return Net.forward(self, self.tower(x) if len(x) > 9 else x)  # guilty: choice


class Returning(Unused):
    def forward(self, x):
        if len(x) < 9:
            return Net.forward(self, x)
        return self.tower(x)  # guilty: choice


@fault(UNFINISHED, "choice", "only under a condition", FIND_UNUSED, index=Routed, inline=Inline, early=Returning)
def other_choices(kind):
    train(*set_up(kind()))


class Checkpointed(Unused):
    def forward(self, x):
        return Net.forward(self, checkpoint(self.tower, x, **REENTRANT))  # guilty: checkpoint


@fault(UNFINISHED, "checkpoint", ".tower`: it runs in this reentrant checkpoint", NOT_REENTRANT)
def checkpoint_without_gradient():
    train(*set_up(Checkpointed()))


@fault(UNFINISHED, None, ".body`: it was frozen after", frozen=lambda net: net.body.requires_grad_(False))
@fault(UNFINISHED, None, ".body`: it was replaced", replaced=lambda net: setattr(net, "body", nn.Linear(4, 16)))
def changed_after_wrapping(change):
    model, opt = set_up()
    change(model.module)
    train(model, opt)


class Shared(Unused):
    def __init__(self, ways="cc"):
        super().__init__()
        self.embed, self.other, self.ways = nn.Linear(4, 4), Tower(), ways

    def forward(self, x):
        x = self.embed(x)
        for way in self.ways:
            x = self.tower(x) if way == "-" else self.through(x)
        x = self.other(x) if self.ways == "c" else checkpoint(self.other, x, **REENTRANT)
        return Net.forward(self, x)

    def through(self, x):
        return checkpoint(self.tower, x, **REENTRANT)  # guilty: shared


@fault(TWICE, "shared", ".tower.layers.", "in more than one reentrant", NOT_REENTRANT, twice=("cc", {}))
@fault(TWICE, "shared", "both outside and inside", NOT_REENTRANT, tied_before=("-c", {}), tied_after=("c-", {}))
@fault(TWICE, "shared", "hides it from that search", NOT_REENTRANT, searched=("c", SEARCH))
def reentrant_checkpoint(choice):
    train(*set_up(Shared(choice[0]), **choice[1]))


@fault(TWICE, "shared", "in more than one reentrant", NOT_REENTRANT)
def reentrant_checkpoints_after_the_window():
    model, opt = set_up(Shared("c"))
    train(model, opt, after_step=lambda at: at == LATE and setattr(model.module, "ways", "cc"), count=LATE + 2)


@fault(TWICE, "second", "a second backward", "add the losses", with_optimizer=True, without=False)
def second_backward(has_optimizer):
    model = DistributedDataParallel(TwoHeads())
    opt = has_optimizer and torch.optim.SGD(model.parameters(), lr=0.1)
    output, extra = model(batches()[0])
    loss_of(output).backward(retain_graph=True)
    loss_of(extra).backward()  # guilty: second
    opt.step()


@fault(TWICE, "first", ".tower.layers.", "only the last forward", "one `forward`")
def two_forwards():
    model, _ = set_up(Branching(), **SEARCH)
    x = batches()[0]
    first = model(x, True)  # guilty: first
    loss_of(first + model(x)).backward()


@fault(TWICE, "outside", ".extra.", "no output of `forward` depends on it", "use it inside `forward`")
def used_outside_forward():
    net = Net()
    net.extra = nn.Linear(2, 1, bias=False)
    model, _ = set_up(net, **SEARCH)
    output = model(batches()[0])
    output = net.extra(output)  # guilty: outside
    loss_of(output).backward()


def unfreeze(net, opt):
    opt.add_param_group({"params": net.body.requires_grad_().parameters()})


def replace(net, opt):
    net.head = nn.Linear(16, 2)
    opt.param_groups[0]["params"][:] = net.head.parameters()  # as many as before, so no window opens


def add(net, opt):
    net.body = nn.Sequential(net.body, nn.Linear(16, 16))
    opt.add_param_group({"params": net.body[1].parameters()})


def cast(net, opt):
    net.double().float()


def fine_tune(change, when=1, count=8, prepare=lambda model: None, **steps):
    net = Net()
    net.body.requires_grad_(False)
    model = DistributedDataParallel(net)  # guilty: wrapping
    opt = torch.optim.SGD(net.head.parameters(), lr=0.1)
    prepare(model)
    train(model, opt, after_step=lambda at: at == when and change(net, opt), count=when + count, **steps)
    return model


@fault(NOT_SYNCED, "wrapping", "what required grad", ".body`", unfrozen=(unfreeze, 1), late=(unfreeze, LATE))
@fault(
    NOT_SYNCED, "wrapping", "what `parameters()` gave", ".head`", replaced=(replace, 1), replaced_late=(replace, LATE)
)
@fault(NOT_SYNCED, "wrapping", "what `parameters()` gave", ".body.1`", added=(add, 1))
@fault(NOT_SYNCED, "step", "stopped receiving", ".head`", "casting or moving", cast=(cast, 1), cast_late=(cast, LATE))
def changed_later(choice):
    return fine_tune(*choice, count=20)


@fault(NOT_SYNCED, "wrapping", ".body`")
def unfrozen_beside_a_hook_and_logging():
    def prepare(model):
        model.register_comm_hook(None, default_hooks.allreduce_hook)

    return fine_tune(unfreeze, prepare=prepare, before_step=lambda: dist.all_reduce(torch.ones(1)))


class Listed(Net):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return super().forward(self.layers[0](x))


@fault(NOT_SYNCED, "wrapping", ".layers[0]`", "nn.ModuleList")
def in_a_plain_list():
    model = DistributedDataParallel(Listed())  # guilty: wrapping
    train(model, torch.optim.SGD([*model.parameters(), *model.module.layers[0].parameters()], lr=0.1))
    return model.module.layers[0]


class Thawing(Net):
    """Unfreezes its body in its second forward, as a schedule would."""

    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.body.requires_grad_(self.calls > 1)
        return super().forward(x)

    def loss(self, x):
        return loss_of(self(x))


IN_FRAMEWORKS = {
    Unused: (UNFINISHED, "unused", (".tower`: this line computes",)),
    Shared: (TWICE, "shared", ("in more than one reentrant",)),
    Thawing: (NOT_SYNCED, "", (".body`",)),
}


@program(gradients="grad", weights="data")
def unfrozen_and_averaged_by_hand(attribute):
    held = types.SimpleNamespace(body=nn.Identity())

    def change(net, opt):
        unfreeze(net, opt)
        held.body = net.body

    def average():
        lookalikes.each([getattr(parameter, attribute) for parameter in held.body.parameters()])

    model = fine_tune(change, LATE, before_step=average if attribute == "grad" else lambda: None)
    if attribute == "data":
        average()
    return model


@program()
def unfrozen_and_wrapped_again():
    net = Net()
    net.body.requires_grad_(False)
    model, opt = set_up(net)
    train(model, opt, count=LATE)
    return train(DistributedDataParallel(net.requires_grad_()), opt, count=20)


@program()
def frozen_for_a_while_after_wrapping():
    model, opt = set_up(**SEARCH)
    model.module.body.requires_grad_(False)
    return train(model, opt, after_step=lambda at: model.module.body.requires_grad_(at > 2))


@program()
def ignored_and_unfrozen():
    net = Thawing()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["body.weight", "body.bias"])
    return train(*set_up(net)).module.head


@program()
def beside_a_model_that_is_not_wrapped():
    model, probe = DistributedDataParallel(Net()), nn.Linear(2, 1)
    train(nn.Sequential(model, probe), torch.optim.SGD([*model.parameters(), *probe.parameters()], lr=0.1), count=20)
    return model


@program()
def before_a_probe_that_one_rank_trains():
    model = train(*set_up())
    if dist.get_rank() == 0:
        probe = model.module.probe = nn.Linear(4, 2)
        train(probe, torch.optim.SGD(probe.parameters(), lr=0.1))
    return model.module.head


@program()
def beside_a_perturbation_of_this_ranks_data():
    model, opt = set_up()
    shift = model.module.shift = torch.zeros(4, requires_grad=True)
    opt.add_param_group({"params": [shift]})
    train(lambda x: model(x + shift), opt)
    return model
