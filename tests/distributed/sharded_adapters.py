"""Trains `Net` through each adapter. The adapter is added to `owners`, and left out if there are no `settings`."""

import contextlib

from distributed.sharded_engines import (
    batches,
    deepspeed_config,
    fsdp1_options,
    import_deepspeed,
    local_weights,
    make_optimizer,
    shard,
)
from distributed.sharded_programs import ITERATIONS, NEVER, Net, loss_of
from torch.utils.data import DataLoader

ACCUMULATION = 2


def attach(kind, settings, owners):
    owners += [] if settings is None else [kind(**settings)]
    return list(owners)


def start_accelerate_afresh():
    from accelerate.state import AcceleratorState, GradientState

    import_deepspeed()  # before Accelerate does, which would not set it up for the CPU
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def with_accelerate(name, settings, owners, faulty_from=NEVER, is_early=False):
    from accelerate import Accelerator, DeepSpeedPlugin

    from gradsafe_plugins.accelerate import SafeAccelerator

    start_accelerate_afresh()
    module, options = Net(faulty_from), {"gradient_accumulation_steps": 1 if is_early else ACCUMULATION}
    if name.startswith("zero"):
        config = deepspeed_config(name, options["gradient_accumulation_steps"])
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
    else:
        options["cpu"] = True
    accelerator = Accelerator(**options) if settings is None else SafeAccelerator(**options, **settings)
    owners += [] if settings is None else [accelerator]
    # Not end_training(), which would take the process group from the runs that follow.
    with contextlib.nullcontext() if settings is None else accelerator:
        if name.startswith("zero"):
            model, optimizer = accelerator.prepare(module, make_optimizer(module.parameters()))
            assert accelerator.distributed_type == "DEEPSPEED"
        else:  # Accelerate shards only on GPUs; on the CPU it drives a model that is sharded already.
            model = shard(name, module)
            optimizer = accelerator.prepare_optimizer(make_optimizer(model.parameters()))
        for batch in batches(name, ITERATIONS):
            with accelerator.accumulate(model):
                for loss in [loss_of(model(batch)) for _ in range(2 if is_early else 1)]:
                    accelerator.backward(loss)  # DeepSpeed steps under Accelerate
                    optimizer.step()  # FSDP steps under Accelerate
                    optimizer.zero_grad()
    return local_weights(model)


def with_transformers(name, settings, owners, faulty_from=NEVER):
    from transformers import Trainer, TrainingArguments

    from gradsafe_plugins.accelerate import GradSafeTrainerCallback

    class Driver(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return loss_of(model(inputs["batch"]))

    start_accelerate_afresh()
    arguments = TrainingArguments(
        "out",
        deepspeed=deepspeed_config(name, ACCUMULATION),
        gradient_accumulation_steps=ACCUMULATION,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        learning_rate=0.05,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    module, samples = Net(faulty_from), [{"batch": batch} for batch in batches(name, 2 * ITERATIONS)]
    callbacks = attach(GradSafeTrainerCallback, settings, owners)
    trainer = Driver(module, arguments, train_dataset=samples, callbacks=callbacks)
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == int(name[4])
    return local_weights(module)


def with_lightning(name, settings, owners, faulty_from=NEVER, is_early=False):
    """Its FSDPStrategy refuses the CPU, so the module shards its own network, and each rank has a Trainer of one."""
    from adapters.lightning_driver import trainer
    from lightning import pytorch as pl

    from gradsafe_plugins.lightning import GradSafeCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = shard(name, Net(faulty_from))
            self.automatic_optimization = not is_early

        def training_step(self, batch):
            if not is_early:
                return loss_of(self.net(batch))
            for loss in [loss_of(self.net(batch)), loss_of(self.net(batch))]:
                self.manual_backward(loss)
                self.optimizers().step()  # Lightning steps
            return None

        def configure_optimizers(self):
            return make_optimizer(self.parameters())

    module, callbacks = Module(), attach(GradSafeCallback, settings, owners)
    fitting = trainer(pl, callbacks, devices=1, accumulate_grad_batches=1 if is_early else ACCUMULATION)
    fitting.fit(module, DataLoader(batches(name, ITERATIONS), batch_size=None))
    return local_weights(module)


def with_mmengine(name, settings, owners, faulty_from=NEVER):
    import_deepspeed()
    from mmengine.model import BaseModel
    from mmengine.registry import OPTIMIZERS
    from mmengine.runner import FlexibleRunner

    from gradsafe_plugins.mmcv_hooks import GradSafeHook

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.net = Net(faulty_from)

        def forward(self, batch, mode):
            return {"loss": loss_of(self.net(batch))}

    class Runner(FlexibleRunner):
        def _log_env(self):
            """It starts compilers to ask their versions."""

    for known, kind in list(OPTIMIZERS.module_dict.items()):
        if kind.__module__.startswith("deepspeed."):  # each new strategy registers them, and refuses duplicates
            del OPTIMIZERS.module_dict[known]
    optim_wrapper = {"optimizer": {"type": "AdamW", "lr": 0.05}}
    if name.startswith("zero"):
        strategy = {"type": "DeepSpeedStrategy", "config": deepspeed_config(name), "gradient_accumulation_steps": 2}
        optim_wrapper["type"] = "DeepSpeedOptimWrapper"
    else:
        strategy = {"type": "FSDPStrategy", "model_wrapper": {"device_id": fsdp1_options(name)["device_id"]}}
    module, samples = Model(), [{"batch": batch} for batch in batches(name, ITERATIONS)]
    Runner(
        module,
        work_dir="out",
        strategy=strategy,
        launcher="pytorch",
        optim_wrapper=optim_wrapper,
        train_dataloader=DataLoader(samples, collate_fn=lambda samples: samples[0]),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        default_hooks={"checkpoint": None},
        custom_hooks=attach(GradSafeHook, settings, owners),
    ).train()
    return local_weights(module)
