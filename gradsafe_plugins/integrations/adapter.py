"""The adapters share this code: finding their framework, starting their checker, and learning how the loop ends."""

from __future__ import annotations

import importlib
import logging
import re
from functools import partial
from types import ModuleType
from typing import Any, Callable

from gradsafe_plugins._python.replacements import Replacements
from gradsafe_plugins.checker import Checker, active_checker
from gradsafe_plugins.integrations.driver import CANNOT_FOLLOW
from gradsafe_plugins.report.model import Report
from gradsafe_plugins.settings import Settings

FINDINGS_METRIC = "gradsafe/findings"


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


def find_frameworks(*names: str) -> tuple[dict[str, ModuleType], dict[str, Exception]]:
    """Return the frameworks that import, and the others' errors. A broken framework must not block a working one."""
    found, errors = {}, {}
    for name in names:
        try:
            if module := find_framework(name):
                found[name] = module
        except Exception as error:
            errors[name] = error
    return found, errors


def version_of(framework: ModuleType) -> tuple[int, ...]:
    """Return the release numbers, such as (2, 1, 0) for "2.1.0rc1"."""
    release = re.match(r"\d+(\.\d+)*", str(getattr(framework, "__version__", "")))
    return tuple(map(int, release.group().split("."))) if release else ()


def require_framework(name: str, minimum: tuple[int, ...], adapter: str) -> None:
    """Import a framework of at least that version, or raise a FrameworkError that says how to install it."""
    framework, oldest = find_framework(name), ".".join(map(str, minimum))
    if framework is None or version_of(framework) < minimum:
        version = getattr(framework, "__version__", "an unknown version")
        found = f"{version} is installed" if framework else "it is not installed"
        raise FrameworkError(adapter, f"{name} {oldest} or later", found, f'pip install "{name}>={oldest}"')


def checker_from(arguments: dict[str, Any]) -> Checker:
    """Remove gradsafe's settings from the keyword arguments, and return a Checker that has them."""
    return Checker(**{name: arguments.pop(name) for name in Settings.names() if name in arguments})


class Adapter:
    """This is a mixin for a callback, hook or accelerator that sets `self.checker`."""

    checker: Checker

    @property
    def report(self) -> Report:
        """Return the findings of the current or the latest run."""
        return self.checker.report

    def _start_checker(self, logger: logging.Logger, unsupported_engine: str | None, resume: bool = False) -> bool:
        """Start the checker and return whether it runs. Under an unsupported engine, note a blind spot and stop it."""
        self.checker.start(resume=resume)
        self.checker.log_to(logger)
        if unsupported_engine:
            reason = CANNOT_FOLLOW.format(unsupported_engine)
            if active_checker() is self.checker:  # an enclosing checker, as under `gradsafe run`, would go on
                reason += ", so only PyTorch's own check was in force"
            self.checker.note_blind_spot(reason)
            self.checker.stop()
        return self.checker.active


class CallGuard(Replacements):
    """A CallGuard tells an adapter how its framework's loop ends, where the framework has no callback for that.

    It wraps methods on single objects, and reports when the outermost wrapped call raises or returns.
    An inner call's exception may yet be caught, as by a loop that skips a batch when out of memory.
    """

    def __init__(self, on_error: Callable[[BaseException], None], on_return: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.running: list[str] = []  # the wrapped methods in progress, outermost first
        self._on_error = on_error
        self._on_return = on_return

    def guard(self, owner: object, *names: str) -> None:
        """Wrap the named methods of `owner`, and skip any that this version of the framework lacks."""
        for name in names:
            if callable(getattr(owner, name, None)):
                self.replace(vars(owner), name, getattr(owner, name))  # bypasses a forwarding `__setattr__`
                self.wrap(vars(owner), name, partial(self._call, name))

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self.running
        self.running.append(name)
        try:
            result = method(*args, **kwargs)
        except BaseException as error:
            if is_outermost and self.live:
                self._on_error(error)
            raise
        finally:
            self.running.pop()
        if is_outermost and self.live:
            self._on_return()
        return result
