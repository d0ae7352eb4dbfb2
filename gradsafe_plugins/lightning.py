"""This public module holds the callback for Lightning, as in `Trainer(callbacks=[GradSafeCallback()])`."""

from gradsafe_plugins.integrations.lightning.callback import GradSafeCallback

__all__ = ["GradSafeCallback"]
