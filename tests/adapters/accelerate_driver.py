"""Trains a conformance program with Accelerate, and with transformers.Trainer."""

from torch.utils.data import DataLoader


def reset_accelerate():
    """Its state is global, and outlives an Accelerator."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepare(accelerator, program):
    optimizers = program.make_optimizers()
    loader = DataLoader(program.batches, batch_size=None)
    model, *prepared = accelerator.prepare(program, *optimizers.values())
    return model, dict(zip(optimizers, prepared)), loader


def run_epoch(accelerator, model, optimizers, loader):
    for batch in loader:
        with accelerator.accumulate(model):
            if getattr(model, "steps_itself", False):
                model.update(batch, optimizers, accelerator.backward)
            else:
                accelerator.backward(model(batch))
                optimizers["main"].step()
                optimizers["main"].zero_grad()


def finish(accelerator):
    # Without init_trackers(), the stock end_training() of Accelerate 0.20 raises AttributeError.
    if hasattr(accelerator, "checker") or hasattr(accelerator, "trackers"):
        accelerator.end_training()


def train(accelerator, program):
    run_epoch(accelerator, *prepare(accelerator, program))
    finish(accelerator)


def make_trainer(program, callbacks, **arguments):
    """A Trainer with its default optimizer, which takes each of the program's batches as one sample."""
    from transformers import Trainer, TrainingArguments

    class Driver(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
            return model(inputs["batch"])

    defaults = {"num_train_epochs": 1, "learning_rate": 0.05, "save_strategy": "no", "output_dir": "out"}
    fixed = {"use_cpu": True, "per_device_train_batch_size": 1, "remove_unused_columns": False}
    quiet = {"report_to": [], "disable_tqdm": True}
    return Driver(
        model=program,
        args=TrainingArguments(**{**defaults, **fixed, **quiet, **arguments}),
        train_dataset=[{"batch": batch} for batch in program.batches],
        callbacks=callbacks,
    )
