"""gradsafe for Lightning: `Trainer(callbacks=[GradSafeCallback()])`."""

from gradsafe_plugins.lightning.callback import GradSafeCallback

__all__ = ["GradSafeCallback"]
