"""Lightning ships twice, as `lightning.pytorch` and as `pytorch_lightning`, each with a Callback class of its own.

This module also reads what 1.5 keeps under other names.
"""

from __future__ import annotations

import logging
from typing import Any

from gradsafe_plugins.adapter import FrameworkError, find_framework, version_of

NAMESPACES = ("lightning.pytorch", "pytorch_lightning")
OLDEST = (1, 5)


def callback_classes() -> tuple[type, ...]:
    """The Callback class of every usable namespace, newest first. An old or broken one is passed over."""
    usable = []
    found = "it is not installed"
    package = "lightning"
    import_error = None
    for name in NAMESPACES:
        try:
            namespace = find_framework(name)
        except Exception as error:
            import_error = error
            continue
        if namespace is None:
            continue
        if version_of(namespace) >= OLDEST:
            usable.append(namespace)
        else:
            found = f"{name} {getattr(namespace, '__version__', 'of an unknown version')} is installed"
            package = name.partition(".")[0].replace("_", "-")
    if usable:
        return tuple(dict.fromkeys(each.Callback for each in sorted(usable, key=version_of, reverse=True)))
    if import_error:
        raise import_error
    oldest = ".".join(map(str, OLDEST))
    needs = f"Lightning {oldest} or later"
    raise FrameworkError("gradsafe_plugins.lightning", needs, found, f'pip install "{package}>={oldest}"')


def logger_of(trainer: object) -> logging.Logger:
    """A child of the logger that this Trainer's namespace writes to."""
    legacy = any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__)
    return logging.getLogger("pytorch_lightning.gradsafe" if legacy else "lightning.pytorch.gradsafe")


def metric_loggers_of(trainer: Any) -> list[Any]:
    """Lightning 1.5 has at most one, which stands for all that the Trainer was given."""
    if hasattr(trainer, "loggers"):
        return list(trainer.loggers)
    return [] if trainer.logger is None else [trainer.logger]
