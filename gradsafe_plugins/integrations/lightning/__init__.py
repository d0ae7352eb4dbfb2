"""This package connects gradsafe to Lightning's Trainer and to Fabric. The adapter is in callback.py."""

_STRATEGY = ("on_train_start", "on_train_batch_start", "on_train_end", "teardown")
_FABRIC = ("setup", "setup_module", "setup_optimizers", "no_backward_sync")

METHODS = {
    "lightning.pytorch.strategies.strategy.Strategy": _STRATEGY,
    "pytorch_lightning.strategies.strategy.Strategy": _STRATEGY,
    # This is the strategy of Lightning 1.5, which calls no `teardown` after an exception.
    "pytorch_lightning.plugins.training_type.training_type_plugin.TrainingTypePlugin": (*_STRATEGY, "start_training"),
    "lightning.fabric.fabric.Fabric": _FABRIC,
    "lightning_fabric.fabric.Fabric": _FABRIC,
}
