"""What the framework adapters share: finding their framework, owning a checker, and wrapping a loop's methods."""

from __future__ import annotations

import functools
import importlib
import logging
import re
from collections import Counter
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable, Iterable, Mapping, Sequence

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.settings import Settings

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

    from gradsafe_plugins.checker import Checker
    from gradsafe_plugins.report.model import Report

FINDINGS_METRIC = "gradsafe/findings"
_WRAPPERS = ("DataParallel", "DeepSpeedEngine")  # parts of class names


class FrameworkError(ImportError):
    """An adapter's framework is missing, or is of a version that the adapter does not support."""

    def __init__(self, adapter: str, needs: str, found: str, install: str) -> None:
        super().__init__(f"{adapter} needs {needs}, but {found}. Install it with: {install}")


def find_framework(name: str) -> ModuleType | None:
    """Import a framework, or return None if it is not installed. A broken installation raises its own error."""
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise
    # Any folder of that name on sys.path, such as this project's kit, imports as an empty namespace package.
    return module if getattr(module, "__file__", None) else None


def version_of(framework: ModuleType) -> tuple[int, ...]:
    """The release numbers, such as (2, 1, 0) for "2.1.0rc1"."""
    release = re.match(r"\d+(\.\d+)*", str(getattr(framework, "__version__", "")))
    return tuple(map(int, release.group().split("."))) if release else ()


def require_framework(name: str, *, minimum: tuple[int, ...], adapter: str, install: str) -> ModuleType:
    """Import a framework of at least that version, or raise FrameworkError with the `install` command."""
    needs = f"{name} {'.'.join(map(str, minimum))} or later"
    framework = find_framework(name)
    if framework is None:
        raise FrameworkError(adapter, needs, "it is not installed", install)
    if version_of(framework) < minimum:
        found = getattr(framework, "__version__", "an unknown version")
        raise FrameworkError(adapter, needs, f"{found} is installed", install)
    return framework


def take_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove gradsafe's settings from keyword arguments and return them; the rest are the framework's."""
    return {name: arguments.pop(name) for name in Settings.names() if name in arguments}


class Adapter:
    """Mixin for a callback, hook or accelerator that sets `self.checker`."""

    checker: Checker

    @property
    def report(self) -> Report:
        """The findings of the current or the latest run."""
        return self.checker.report


def engine_among(parts: Iterable[object], engines: Mapping[str, str]) -> str | None:
    """`engines` maps class names to engine names. Going by name spares importing engines that may not be installed."""
    classes = (base.__name__ for part in parts for base in type(part).__mro__)
    return next((engines[name] for name in classes if name in engines), None)


def start_checking(
    checker: Checker, logger: logging.Logger, unsupported_engine: str | None, resume: bool = False
) -> None:
    """Start the checker. Under an engine that it cannot follow, report that and leave PyTorch untouched."""
    from gradsafe_plugins.checker import active_checker  # loads torch

    checker.start(resume=resume)
    checker.log_to(logger)
    if unsupported_engine:
        reason = cannot_follow(unsupported_engine)
        alone = active_checker() is checker  # an enclosing one, such as that of `gradsafe run`, goes on
        checker.note_blind_spot(f"{reason}, so only PyTorch's own check was in force" if alone else reason)
        checker.stop()


def cannot_follow(engine: str) -> str:
    return f"{engine} manages parameters and gradients in ways that gradsafe cannot follow"


def bare_model(model: Any) -> Any:
    """The model inside any of the wrappers that spread it over devices or ranks."""
    while any(name in base.__name__ for base in type(model).__mro__ for name in _WRAPPERS) and hasattr(model, "module"):
        model = model.module
    return model


def original_model(model: Any) -> Any:
    """As `bare_model`, and past `torch.compile` inside or outside those wrappers."""
    from gradsafe_plugins._torch.modules import uncompiled  # loads torch

    return uncompiled(bare_model(uncompiled(model)))


def name_optimizers(checker: Checker, optimizers: Iterable[Optimizer], models: Sequence[Module]) -> None:
    """Where the framework has no names, call each optimizer after the smallest module that holds its parameters."""
    from gradsafe_plugins._torch.modules import parameters_in  # loads torch
    from gradsafe_plugins._torch.sharding import inner_optimizer, own_path, parameters_of

    owners = [
        (own_path(path) or type(bare_model(model)).__name__, set(map(id, parameters_in(module))))
        for model in models
        for path, module in model.named_modules()
        if own_path(path).count(".") < 2
    ]
    taken: Counter[str] = Counter()
    for wrapper in optimizers:
        optimizer, optimized = inner_optimizer(wrapper), set(map(id, parameters_of(wrapper)))
        containing = [(path, held) for path, held in owners if optimized <= held]
        name = type(optimizer).__name__
        if containing:
            name += f"({min(containing, key=lambda pair: len(pair[1]))[0]})"
        taken[name] += 1
        checker.name_optimizer(optimizer, name if taken[name] == 1 else f"{name} #{taken[name]}")


class CallGuard:
    """Tells an adapter how its framework's loop ends, where the framework has no callback for that.

    It wraps methods on single objects, and reports when the outermost wrapped call raises or returns.
    An inner call's exception may yet be caught, as by a loop that skips a batch when out of memory.
    """

    def __init__(self, on_error: Callable[[BaseException], None], on_return: Callable[[], None] | None = None) -> None:
        self.running: list[str] = []  # the wrapped methods in progress, outermost first
        self.replacements = Replacements()
        self._on_error = on_error
        self._on_return = on_return

    def wrap(self, owner: object, name: str) -> None:
        """Does nothing if this version of the framework has no such method."""
        method = getattr(owner, name, None)
        if not callable(method):
            return

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            reports = not self.running
            self.running.append(name)
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                if reports and self.replacements.live:
                    self._on_error(error)
                raise
            finally:
                self.running.pop()
            if reports and self.replacements.live and self._on_return:
                self._on_return()
            return result

        self.replacements.replace(vars(owner), name, guarded)
