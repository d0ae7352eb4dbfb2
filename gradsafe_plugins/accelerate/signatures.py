"""Makes overriding methods show the parameters of the methods that they pass their arguments to.

Those differ between releases of Accelerate and in users' subclasses, and some callers drop every keyword that
`inspect.signature` does not list.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

from gradsafe_plugins.checker import Checker


def show_signatures(safe: type, overrides: type, original: type) -> None:
    """Give class `safe` the signature that `original` has for each public method of `overrides`, and `__init__`."""
    for name, method in list(vars(overrides).items()):
        is_shown = name == "__init__" or not name.startswith("_")
        if not (is_shown and inspect.isfunction(method) and inspect.isfunction(getattr(original, name, None))):
            continue
        if safe is not overrides:
            method = _copy_of(method)  # other classes inherit the same function
            setattr(safe, name, method)
        signature = inspect.signature(getattr(original, name))
        vars(method)["__signature__"] = _with_settings(signature) if name == "__init__" else signature


def _copy_of(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def copy(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return copy


def _with_settings(signature: inspect.Signature) -> inspect.Signature:
    settings = [
        setting.replace(kind=setting.KEYWORD_ONLY)
        for name, setting in inspect.signature(Checker).parameters.items()
        if name not in signature.parameters
    ]
    # Sorting by kind keeps `**kwargs` last.
    return signature.replace(parameters=sorted([*signature.parameters.values(), *settings], key=lambda each: each.kind))
