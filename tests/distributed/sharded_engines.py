"""The sharded engines behind one interface, on gloo ranks. An engine's name is ENGINE[-OPTION...]."""

import contextlib
import functools
import os

import torch
import torch.distributed as dist
from torch import nn

CPU = torch.device("cpu")


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # An optional speed-up of collectives, which takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def make_optimizer(parameters):
    """Two groups, since DeepSpeed steps each by itself."""
    parameters = list(parameters)
    groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.02}]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0.05)


def deepspeed_config(name, accumulation=1):
    stage, *options = name.split("-")
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 100}
    # Biases stay gathered, and weights do not.
    zero = {"stage": int(stage[-1]), "stage3_param_persistence_threshold": 8, **small}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "bf16": {"enabled": "bf16" in options},
        "zero_allow_untested_optimizer": True,
    }
    if "offload" in options:
        zero["offload_optimizer"], config["zero_force_ds_cpu_optimizer"] = {"device": "cpu"}, False
    if "master" in options:  # selects BF16_Optimizer
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def fsdp1_options(name):
    from torch.distributed.fsdp import MixedPrecision, ShardingStrategy
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    options = name.split("-")
    strategy = "SHARD_GRAD_OP" if "gradop" in options else "NO_SHARD" if "noshard" in options else "FULL_SHARD"
    arguments = {
        "device_id": CPU,
        "sharding_strategy": ShardingStrategy[strategy],
        "use_orig_params": "orig" in options,
        "auto_wrap_policy": None if "whole" in options else ModuleWrapPolicy([nn.Sequential]),
        "mixed_precision": MixedPrecision(param_dtype=torch.bfloat16) if "bf16" in options else None,
    }
    if "hybrid" in options:
        arguments.update(sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh(1, 2))
    return arguments


@functools.lru_cache(maxsize=None)
def mesh(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def shard(name, module):
    from torch.distributed import fsdp

    if name.startswith("fsdp1"):
        return fsdp.FullyShardedDataParallel(module, **fsdp1_options(name))
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16 if "bf16" in name else None)
    for part in [*(child for child in module.children() if isinstance(child, nn.Sequential)), module]:
        fsdp.fully_shard(part, mesh=mesh(2), reshard_after_forward="keep" not in name, mp_policy=policy)
    return module


class Fsdp:
    def __init__(self, name, module, accumulation=1):
        self.model = shard(name, module)
        self.optimizer = make_optimizer(self.model.parameters())
        self.accumulation, self.batches = accumulation, 0

    @contextlib.contextmanager
    def micro_batch(self):
        syncs = (self.batches + 1) % self.accumulation == 0
        if hasattr(self.model, "set_requires_gradient_sync"):
            self.model.set_requires_gradient_sync(syncs)
            yield
        else:
            with contextlib.nullcontext() if syncs else self.model.no_sync():
                yield

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.batches += 1
        if self.batches % self.accumulation == 0:
            if hasattr(self.model, "clip_grad_norm_"):
                self.model.clip_grad_norm_(1.0)
            else:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()  # FSDP steps
            self.optimizer.zero_grad(set_to_none=self.accumulation == 1)

    def clear(self):
        self.optimizer.zero_grad()

    def through(self, batch):
        return self.model(batch)

    def gathered(self):
        summon = getattr(self.model, "summon_full_params", None)
        return summon(self.model) if summon else contextlib.nullcontext()


class DeepSpeed:
    micro_batch = contextlib.nullcontext

    def __init__(self, name, module, accumulation=1):
        arguments = {"optimizer": make_optimizer(module.parameters()), "config": deepspeed_config(name, accumulation)}
        self.model, *_ = import_deepspeed().initialize(model=module, **arguments)

    def backward(self, loss):
        self.model.backward(loss)

    def step(self):
        self.model.step()  # DeepSpeed steps

    def clear(self):
        self.model.zero_grad()

    def through(self, batch):
        """A forward for another engine's backward, which an engine of stage 0 refuses."""
        return (self.model if self.model.zero_optimization() else self.model.module)(batch)

    def gathered(self):
        return import_deepspeed().zero.GatheredParameters(list(self.model.parameters()), modifier_rank=0)


def engine_for(name, module, accumulation=1):
    return (DeepSpeed if name.startswith("zero") else Fsdp)(name, module, accumulation)


def local_weights(*modules):
    """This rank's part of each."""
    parts = [getattr(item, "ds_tensor", item) for module in modules for item in module.parameters()]
    parts = [part.to_local() if hasattr(part, "to_local") else part for part in parts]
    return [part.detach().float().flatten().tolist() for part in parts]


def batches(name, count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randn(count, 6, 4, generator=generator).to(torch.bfloat16 if "bf16" in name else torch.float32))
