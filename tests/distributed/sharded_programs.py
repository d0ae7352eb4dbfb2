"""The programs that the tests of sharded training run: each fault, and a correct twin that is written by itself."""

import functools
import gc

import torch
from distributed.sharded_engines import (
    batches,
    deepspeed_config,
    engine_for,
    import_deepspeed,
    local_weights,
    mesh,
    shard,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

ITERATIONS = 6
WINDOW = 2
LATE = 4  # an iteration after the window
NEVER = 1000

CHECKPOINTS = {
    None: lambda function, *inputs: function(*inputs),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "nonreentrant": functools.partial(checkpoint, use_reentrant=False),
    "deepspeed": lambda function, *inputs: import_deepspeed().checkpointing.checkpoint(function, *inputs),
}


class Net(nn.Module):
    """Overwrites a saved activation from its forward number `faulty_from` on."""

    def __init__(self, faulty_from=NEVER, recompute=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True))
        self.gate = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Sigmoid())
        self.head = nn.Linear(8, 4)
        self.faulty_from, self.recompute, self.forwards = faulty_from, recompute, 0

    def block(self, skip, is_faulty):
        gated = self.gate(skip)
        if not is_faulty:
            return (gated + skip).tanh()
        gated += skip  # overwrites
        return gated.tanh()

    def forward(self, batch):
        block = functools.partial(self.block, is_faulty=self.forwards >= self.faulty_from)
        self.forwards += 1
        return self.head(CHECKPOINTS[self.recompute](block, self.stem(batch)))


def loss_of(output, target=0):
    return (output.float() - target).pow(2).mean()


def supervised(name, faulty_from=NEVER, recompute=None, accumulation=1):
    engine = engine_for(name, Net(faulty_from, recompute), accumulation)
    for batch in batches(name, ITERATIONS):
        with engine.micro_batch():
            engine.backward(loss_of(engine.model(batch)))
        engine.step()
    return local_weights(engine.model)


def early_step(name, early_from=0, recompute=None, accumulation=1):
    """The second of two forwards gets its backward after a step."""
    engine = engine_for(name, Net(recompute=recompute), accumulation)
    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        first = loss_of(engine.model(batch))
        second = loss_of(engine.model(batch.flip(1))) if iteration >= early_from else None
        for loss in filter(torch.is_tensor, (first, second)):
            engine.backward(loss)
            engine.step()


def gan(name, early_from=NEVER, recompute=None, faulty_from=NEVER):
    """The generator's graph waits across the critic's step, which is correct unless it passes through the critic."""
    generator = engine_for(name, Net(faulty_from, recompute))
    critic = engine_for(name, Net(recompute=recompute, seed=1))
    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        fake = generator.model(batch.flip(0))
        verdict = critic.through(fake) if iteration >= early_from else None
        critic.clear()
        critic.backward(loss_of(critic.model(torch.cat([batch, fake.detach()])), 1))
        critic.step()
        generator.backward(loss_of(critic.through(fake) if verdict is None else verdict))
        generator.step()
    return local_weights(generator.model, critic.model)


def gan_with_gradients_first(name):
    """What `gan(early_from=0)` means: both gradients at the old weights."""
    generator, critic = engine_for(name, Net()), engine_for(name, Net(seed=1))
    for batch in batches(name, ITERATIONS):
        fake = generator.model(batch.flip(0))
        generator.backward(loss_of(critic.through(fake)))
        critic.clear()
        critic.backward(loss_of(critic.model(torch.cat([batch, fake.detach()])), 1))
        critic.step()
        generator.step()
    return local_weights(generator.model, critic.model)


def busy(name, faulty_from=NEVER):
    """A graph outlives each step and gets no backward. Between steps the model is evaluated and gathered."""
    engine, log = engine_for(name, Net(faulty_from)), []
    for batch in batches(name, ITERATIONS):
        output = engine.model(batch)
        log.append(output.tanh().mean())
        engine.backward(loss_of(output))
        engine.step()
        with torch.no_grad():
            engine.model(batch)
            with engine.gathered():
                log.append(sum(parameter.numel() for parameter in engine.model.parameters()))
    return local_weights(engine.model)


def language_model(name, faulty_from=NEVER):
    """Llama with its own checkpoints, and a harmless write after them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    module = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, tie_word_embeddings=True, use_cache=False, **sizes))
    module.gradient_checkpointing_enable()
    engine = engine_for(name, module)
    for iteration in range(LATE):
        scores = (engine.model(torch.randint(32, (2, 5))).logits * 2).relu_().sigmoid()
        if iteration >= faulty_from:
            scores += 1
        else:
            scores = scores + 1
        engine.backward(loss_of(scores))
        engine.step()
    return local_weights(engine.model)


def clipped(name, faulty_from=NEVER, is_early=True):
    """After the window it clips its part of the weights, before the backward or else after it."""
    engine = engine_for(name, Net(faulty_from))

    def clip():
        for parameter in engine.model.parameters():
            getattr(parameter, "ds_tensor", parameter).data.clamp_(-0.2, 0.2)  # clips

    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        loss = loss_of(engine.model(batch))
        if iteration >= LATE and is_early:
            clip()
        engine.backward(loss)
        if iteration >= LATE and not is_early:
            clip()
        engine.step()
    return local_weights(engine.model)


def clipped_while_gathered(name):
    """Before any step."""
    engine = engine_for(name, Net(faulty_from=0))
    loss = loss_of(engine.model(batches(name, 1)[0]))
    with engine.gathered():  # gathers to clip
        for parameter in engine.model.parameters():
            parameter.data.clamp_(-0.2, 0.2)
    engine.backward(loss)


def clipped_before_recomputation(name):
    """The gate's first forward builds no graph."""
    engine = engine_for(name, Net(faulty_from=0, recompute="reentrant"))
    loss = loss_of(engine.model(batches(name, 1)[0]))
    for parameter in engine.model.gate.parameters():
        parameter.data.clamp_(-0.2, 0.2)  # limits the gate
    engine.backward(loss)


def frozen_critic(name, faulty_from=NEVER, early_from=NEVER):
    """The critic has no optimizer. Its weights decay after the backward, or too early."""
    engine, critic = engine_for(name, Net(faulty_from)), Net(seed=1).requires_grad_(False)
    if name.startswith("zero"):
        import_deepspeed().initialize(model=critic, config=deepspeed_config(name))
    else:
        critic = shard(name, critic)

    def decay():
        for parameter in critic.parameters():
            getattr(parameter, "ds_tensor", parameter).data.mul_(0.9)  # decays

    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        loss = loss_of(critic(engine.model(batch)))
        if iteration >= early_from:
            decay()
        engine.backward(loss)
        if iteration < early_from:
            decay()
        engine.step()
    return local_weights(engine.model, critic)


def steps_in_backward(name, faulty_from=NEVER, early_from=NEVER):
    model = shard(name, Net(faulty_from))
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()  # steps in the backward
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        for loss in [loss_of(model(batch)) for _ in range(2 if iteration >= early_from else 1)]:
            loss.backward()
    return local_weights(model)


def tensor_parallel(name, faulty_from=NEVER):
    """The block saves its input as a DTensor, whose version the residual's write does not move."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    stem, block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    parallelize_module(block, mesh(2), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD([*stem.parameters(), *block.parameters()], lr=0.1)
    for iteration in range(ITERATIONS):
        hidden = stem(torch.randn(6, 4))
        if iteration >= faulty_from:
            hidden += block(hidden)  # adds the residual
        else:
            hidden = hidden + block(hidden)
        loss_of(hidden).backward()
        optimizer.step()
        optimizer.zero_grad()
    return local_weights(stem, block)


class KeepsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, batch, weight):
        ctx.batch, ctx.weight = batch.detach(), weight
        return batch @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, gradient.t() @ ctx.batch


class Hidden(nn.Linear):
    """Its weight is no saved tensor."""

    def __init__(self, way):
        super().__init__(4, 4)
        self.way = way

    def forward(self, batch):
        if self.way == "ctx":
            return KeepsWeight.apply(batch, self.weight) + self.bias
        with torch.autocast("cpu", enabled=self.way == "autocast", cache_enabled=False):
            return CHECKPOINTS.get(self.way, CHECKPOINTS["nonreentrant"])(super().forward, batch)


def early_step_of_hidden_weights(name, way):
    engine = engine_for(name, Hidden(way))
    for iteration, batch in enumerate(batches(name, ITERATIONS)):
        forwards = 2 if iteration >= LATE else 1
        for loss in [loss_of(engine.model(batch.clone().requires_grad_())) for _ in range(forwards)]:
            engine.backward(loss)
            engine.step()


class TwoTowers(nn.Module):
    """In one flat parameter, rank 0 holds nothing of the second."""

    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList([Net(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))])

    def forward(self, batch, tower):
        return loss_of(self.towers[tower](batch))


def one_optimizer(name):
    """It steps one model while the graph of the other, which has no gradient yet, waits."""
    models = [shard(name, Net(seed=seed)) for seed in (0, 1)]
    optimizer = torch.optim.SGD([item for model in models for item in model.parameters()], lr=0.1)
    for batch in batches(name, ITERATIONS):
        for loss in [loss_of(model(batch)) for model in models]:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return local_weights(*models)


def one_flat_parameter(name, waiting=1):
    """The first tower steps while a graph of the tower `waiting` waits."""
    module = TwoTowers()
    model = shard(name, module)
    optimizers = [torch.optim.SGD(tower.parameters(), lr=0.1) for tower in module.towers]
    for batch in batches(name, ITERATIONS):
        model(batch, 0).backward()
        loss = model(batch, waiting)
        optimizers[0].step()
        loss.backward()
        optimizers[waiting].step()
        model.zero_grad()
    return local_weights(model)


def frozen_tower(name):
    """A graph of the frozen tower waits across a step of the other, in the same flat parameter."""
    module = TwoTowers()
    module.towers[1].requires_grad_(False)
    model = shard(name, module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches(name, ITERATIONS):
        model(batch, 0).backward()
        loss = model(batch.clone().requires_grad_(), 1)
        optimizer.step()
        loss.backward()
        optimizer.zero_grad()
    return local_weights(model)


def out_of_sight(name):
    """Objects that the garbage collector has frozen cannot be searched for."""
    engine = engine_for(name, Net())
    gc.freeze()
    for batch in batches(name, ITERATIONS):
        engine.backward(loss_of(engine.model(batch)))
        engine.step()


def forgets_to_clear(name):
    engine = engine_for(name, Net())
    for batch in batches(name, ITERATIONS):
        engine.backward(loss_of(engine.model(batch)))
        engine.optimizer.step()
