"""Trains a conformance program on Lightning's Trainer."""

from torch.utils.data import DataLoader

from gradsafe_plugins.integrations.adapter import find_framework

NAMESPACES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_framework(name)]


def module_class(pl):
    class Driven(pl.LightningModule):
        def __init__(self, program):
            super().__init__()
            self.program = program
            self.automatic_optimization = not program.steps_itself

        def training_step(self, batch, batch_idx):
            if self.automatic_optimization:
                return self.program(batch)
            optimizers = self.optimizers()
            named = dict(zip(self.optimizer_names, optimizers if isinstance(optimizers, list) else [optimizers]))
            return self.program.update(batch, named, self.manual_backward)

        def validation_step(self, batch, batch_idx):
            self.program(batch)

        def predict_step(self, batch, batch_idx):
            return self.program(batch)

        def configure_optimizers(self):
            optimizers = self.program.make_optimizers()
            self.optimizer_names = list(optimizers)
            return list(optimizers.values())

    return Driven


def loader(program):
    return DataLoader(program.batches, batch_size=None)


def trainer(pl, callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    defaults = {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0, **quiet}
    callbacks = list(callbacks) if isinstance(callbacks, list) else callbacks  # Lightning 1.9 appends to it
    return pl.Trainer(callbacks=callbacks, **{**defaults, **options})


def fit(pl, program, callbacks, module=None, **options):
    fitting = trainer(pl, callbacks, **options)
    fitting.fit((module or module_class(pl))(program), loader(program), loader(program))
    return fitting
