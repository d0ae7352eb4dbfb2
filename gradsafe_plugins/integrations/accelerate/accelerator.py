"""This is the adapter for Accelerate, which users import from `gradsafe_plugins.accelerate`.

Accelerate owns no training loop, so there is no one place where training ends. Checking begins when a model or
an optimizer is prepared. It ends at `end_training()`, at the end of a `with` block, when an exception leaves
`accumulate()`, when another SafeAccelerator begins, or when the process exits.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import logging
import sys
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping

from gradsafe_plugins.checker import Checker
from gradsafe_plugins.errors import GradSafeError, is_refusal
from gradsafe_plugins.integrations.accelerate import driver
from gradsafe_plugins.integrations.adapter import FINDINGS_METRIC, Adapter, checker_from, require_framework

require_framework("accelerate", (0, 20), adapter="gradsafe_plugins.accelerate")

from accelerate import Accelerator  # noqa: E402

_running: list[Checker] = []


class SafeAccelerator(Adapter, Accelerator):  # type: ignore[misc]
    """This drop-in for `Accelerator` checks the training of the models and optimizers that it prepares.

    Args:
        *args: The arguments of `Accelerator`.
        **kwargs: The keywords of `Accelerator`, and those of `Checker`, such as `check_iters` and `on_violation`.

    Example:
        >>> accelerator = SafeAccelerator(gradient_accumulation_steps=4, check_iters=50)
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        >>> train(accelerator, model, optimizer, loader)
        >>> accelerator.end_training()
        >>> print(accelerator.report)
    """

    _has_begun = False
    _batches = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.checker = checker_from(kwargs)
        super().__init__(*args, **kwargs)

    def __enter__(self) -> SafeAccelerator:
        self._start_checking()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop_checking(error)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle it by its original class, since one that `wrap` derived has no importable name.
        original = vars(type(self)).get("_original_class", type(self))
        return _blank, (original,), vars(self)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_preparing(super().prepare, args, kwargs)

    def prepare_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_preparing(super().prepare_model, args, kwargs)

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_preparing(super().prepare_optimizer, args, kwargs)

    @contextmanager
    def accumulate(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        self._start_checking()
        self.checker.mark_iteration(self._batches, driver.is_accumulating(self))
        self._batches += 1
        try:
            with super().accumulate(*args, **kwargs):
                yield
        except BaseException as error:
            if not is_refusal(error):  # autograd's refusal of a write is a finding only if it goes uncaught
                self._stop_checking(error)
            raise

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        self._start_checking()
        try:
            return super().backward(*args, **kwargs)
        except GradSafeError as error:
            # Stop for no other error: a loop that survives running out of memory still needs its repairs.
            self._stop_checking(error)
            raise

    def log(self, *args: Any, **kwargs: Any) -> Any:
        """Add the count of findings to what the trackers get, at the caller's own step."""
        if args:
            args = (self._with_count(args[0]), *args[1:])
        elif "values" in kwargs:
            kwargs["values"] = self._with_count(kwargs["values"])
        return super().log(*args, **kwargs)

    def end_training(self, *args: Any, **kwargs: Any) -> Any:
        # Accelerate 0.20 needs this attribute to end, but sets it only in init_trackers().
        self.trackers: list[Any] = getattr(self, "trackers", [])
        try:
            self._stop_checking(sys.exc_info()[1])  # the exception in flight, when called from `finally`
        finally:
            result = super().end_training(*args, **kwargs)
        return result

    def _clip_grad_norm_dtensor_aware(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._clip_grad_norm_dtensor_aware(*args, **kwargs)
        driver.show_skipped_clip(*args, **kwargs)
        return norm

    def _with_count(self, values: object) -> object:
        if self.checker.active and isinstance(values, Mapping):  # a subclass's `log` may take something else
            return {**values, FINDINGS_METRIC: len(self.report.findings)}
        return values

    def _after_preparing(self, prepare: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        prepared = prepare(*args, **kwargs)
        if driver.has_model_or_optimizer(args, kwargs):
            self._check_prepared()
        return prepared

    def _check_prepared(self) -> None:
        if self.checker.active:
            driver.name_prepared(self.checker, self)
        elif self._models or self._optimizers:
            self._start_checking()

    def _start_checking(self) -> None:
        if self.checker.active:
            return
        engine = driver.unsupported_engine(self)
        if not self._has_begun:
            # Many scripts never call end_training(). The next run of a sweep or a notebook gets its own report.
            _stop_all()
        elif engine:
            return  # the unsupported engine was reported at the first start
        self._start_checker(logging.getLogger("accelerate.gradsafe"), engine, resume=self._has_begun)
        self._has_begun = True
        if self.checker.active:
            _running.append(self.checker)
            driver.name_prepared(self.checker, self)

    def _stop_checking(self, error: BaseException | None) -> None:
        if self.checker in _running:
            _running.remove(self.checker)
        self.checker.stop(error)


def _show_signatures(safe: type, original: type) -> None:
    """Give class `safe` the signature that `original` has for each public method of SafeAccelerator, and `__init__`.

    Signatures differ between releases of Accelerate and in users' subclasses, and some callers drop every keyword that
    `inspect.signature` does not list.
    """
    for name, method in list(vars(SafeAccelerator).items()):
        is_shown = name == "__init__" or not name.startswith("_")
        if not (is_shown and inspect.isfunction(method) and inspect.isfunction(getattr(original, name, None))):
            continue
        if safe is not SafeAccelerator:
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


_show_signatures(SafeAccelerator, Accelerator)


def wrap(accelerator: Accelerator, **settings: Any) -> SafeAccelerator:
    """Turn an existing Accelerator into a SafeAccelerator, and return the same object.

    Args:
        accelerator: An `Accelerator` or an instance of a subclass. It may have prepared its models already.
        **settings: The keywords of `Checker`.

    Example:
        >>> accelerator = wrap(Accelerator(), on_violation="raise")
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"wrap() takes an accelerate.Accelerator, not {accelerator!r}")
    if isinstance(accelerator, SafeAccelerator):
        if settings:
            raise ValueError("this accelerator is already checked by gradsafe; give the settings where it was made")
        return accelerator
    accelerator.checker = Checker(**settings)
    original: type = type(accelerator)
    accelerator.__class__ = _safe_class(original)
    safe: SafeAccelerator = accelerator
    safe._check_prepared()
    return safe


@functools.lru_cache(maxsize=None)
def _safe_class(original: type) -> type:
    if issubclass(original, SafeAccelerator):
        return original
    if original is Accelerator:
        return SafeAccelerator
    safe = type(f"Safe{original.__name__}", (SafeAccelerator, original), {"_original_class": original})
    _show_signatures(safe, original)
    return safe


def _blank(original: type) -> object:
    return object.__new__(_safe_class(original))


@atexit.register
def _stop_all() -> None:
    while _running:
        _running.pop().stop(getattr(sys, "last_value", None))  # set if an exception ended the script
