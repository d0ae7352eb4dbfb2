"""This public module holds the callback for Lightning, as in `Trainer(callbacks=[GradSafeCallback()])`."""

from gradsafe_plugins.integrations.lightning.callback import GradSafeCallback

__all__ = ["GradSafeCallback"]
GradSafeCallback.__module__ = __name__  # LightningCLI writes this path into the user's config.yaml
