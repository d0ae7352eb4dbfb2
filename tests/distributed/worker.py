"""One rank: `worker.py DRIVER WRAPPER SCENARIO...`. Each scenario writes SCENARIO.rankN.json.

Starting ranks is slow, so one launch trains several programs. Those named "stock-..." run without gradsafe;
the others write report-SCENARIO.rankN.json too. The driver "unchecked" never mentions gradsafe.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from adapters.conformance import WINDOW, Gan, Program, Pyramid
from torch import nn

from gradsafe_plugins import Checker


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


class RankedPyramid(Pyramid):
    """Has its own data on each rank, and the `+=` on the given ones."""

    def __init__(self, faulty_ranks=()):
        super().__init__()
        self.faulty_ranks = faulty_ranks
        self.collectives = []

    def forward(self, batch):
        self.collectives.append(collectives_so_far())
        return super().forward(batch + dist.get_rank())

    def merge(self, total, level):
        if dist.get_rank() not in self.faulty_ranks:
            return total + level
        total += level
        return total


class TwoViews(Program):
    """BatchNorm, two forwards and one backward: on torch 1.10, DDP's second buffer broadcast breaks the first graph."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, batch):
        return self.layers(batch + dist.get_rank())


PROGRAMS = {
    "healthy": RankedPyramid,
    "all-ranks": lambda: RankedPyramid(faulty_ranks=(0, 1)),
    "rank-1": lambda: RankedPyramid(faulty_ranks=(1,)),
    "raise-on-rank-1": lambda: RankedPyramid(faulty_ranks=(1,)),
    "two-views": TwoViews,
    "gan": Gan,
}


def shard(program):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for child in program.children():
        fully_shard(child, mesh=mesh, reshard_after_forward=True)
    if not program.steps_itself:
        fully_shard(program, mesh=mesh)
    return program


def with_torch(program, wrapper, settings):
    if wrapper == "fsdp2":
        model = shard(program)
    else:
        # Without the broadcast this is the correct twin: in training, BatchNorm's buffers reach no gradient.
        twin = isinstance(program, TwoViews) and not settings
        model = nn.parallel.DistributedDataParallel(program, **({"broadcast_buffers": False} if twin else {}))
    optimizers = program.make_optimizers()
    with Checker(**settings) if settings else contextlib.nullcontext():
        for batch in program.batches:
            if program.steps_itself:
                program.update(batch, optimizers, torch.Tensor.backward)
                continue
            optimizers["main"].zero_grad()
            if isinstance(program, TwoViews):
                first = model(batch)
                second = model(batch.flip(1))  # broadcasts
                (first - second).pow(2).mean().backward()
            else:
                model(batch).backward()
            optimizers["main"].step()


def with_accelerate(program, wrapper, settings):
    from accelerate import Accelerator
    from adapters.accelerate_driver import prepare, run_epoch

    from gradsafe_plugins.accelerate import SafeAccelerator

    accelerator = (SafeAccelerator if settings else Accelerator)(cpu=True, gradient_accumulation_steps=2, **settings)
    assert accelerator.num_processes == 2
    # Not end_training(), which would take the process group from the scenarios that follow.
    with accelerator if settings else contextlib.nullcontext():
        if wrapper == "fsdp2":
            # Accelerate shards only on GPUs; on CPU it drives a model that is sharded already.
            optimizer = accelerator.prepare_optimizer(shard(program).make_optimizers()["main"])
            run_epoch(accelerator, program, {"main": optimizer}, program.batches)
        else:
            run_epoch(accelerator, *prepare(accelerator, program))


def with_transformers(program, wrapper, settings):
    from adapters.accelerate_driver import make_trainer

    from gradsafe_plugins.accelerate import GradSafeTrainerCallback

    program.batches *= 2  # Trainer deals them out among the ranks
    make_trainer(program, [GradSafeTrainerCallback(**settings)] if settings else [], ddp_backend="gloo").train()


def with_lightning(program, wrapper, settings):
    from adapters.lightning_driver import NAMESPACES, fit, module_class

    from gradsafe_plugins.lightning import GradSafeCallback

    pl = sys.modules[NAMESPACES[-1]]

    class Sharded(module_class(pl)):
        def configure_model(self):
            shard(self.program)

    strategy = "ddp"
    if wrapper == "fsdp2":
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    program.batches *= 2  # the Trainer deals them out among the ranks
    callbacks = [GradSafeCallback(**settings)] if settings else []
    fit(pl, program, callbacks, Sharded if wrapper == "fsdp2" else None, devices=2, strategy=strategy)


DRIVERS = {
    "checker": with_torch,
    "unchecked": lambda program, wrapper, settings: with_torch(program, wrapper, {}),
    "accelerate": with_accelerate,
    "transformers": with_transformers,
    "lightning": with_lightning,
}


def main(driver, wrapper, *scenarios):
    dist.init_process_group("gloo")
    for scenario in scenarios:
        program = PROGRAMS[scenario.replace("stock-", "")]()
        settings = {"check_iters": WINDOW, "report_path": f"report-{scenario}.json"}
        if scenario.startswith("raise"):
            settings["on_violation"] = "raise"
        DRIVERS[driver](program, wrapper, {} if scenario.startswith("stock-") else settings)
        weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in program.parameters()]
        counts = getattr(program, "collectives", [])
        result = {
            "weights": [weight.tolist() for weight in weights],
            "collectives": [after - before for before, after in zip(counts, counts[1:])],
        }
        Path(f"{scenario}.rank{os.environ['RANK']}.json").write_text(json.dumps(result), encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()
    # A gloo thread that frees its last tensor while Python exits aborts the process (pytorch/pytorch#190489).
    time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
