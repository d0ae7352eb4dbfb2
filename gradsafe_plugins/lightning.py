"""gradsafe for Lightning: `Trainer(callbacks=[GradSafeCallback()])`."""

from gradsafe_plugins.integrations.lightning.callback import GradSafeCallback

__all__ = ["GradSafeCallback"]
