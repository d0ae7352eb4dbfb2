"""The drivers share this code: the checker for unedited scripts, and the naming of models and optimizers."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

from torch.nn import Module
from torch.optim import Optimizer

from gradsafe_plugins._torch.modules import parameters_in, uncompiled
from gradsafe_plugins._torch.sharding import inner_optimizer, own_path, parameters_of
from gradsafe_plugins.checker import Checker
from gradsafe_plugins.session import checkers
from gradsafe_plugins.session.session import Session

CANNOT_FOLLOW = "{} manages parameters and gradients in ways that gradsafe cannot follow"
_PARALLEL_CLASSES = ("DataParallel", "DeepSpeedEngine")  # a wrapper class of a model has one of these in its name


class _JobChecker(Checker):
    """This forwards to the checker of `gradsafe run`, `exec` or pytest, unless the program has started another."""

    _is_in_batch = False

    @property
    def _session(self) -> Session | None:
        return checkers.lone_session()

    @property
    def steps(self) -> int:
        """Return how many steps all optimizers have taken."""
        session = self._session
        return session.steps if session else 0

    def begin_run(self, unsupported_engine: str | None = None) -> None:
        """Give a new training run its own `check_iters` iterations of full checking."""
        self.end_batch()
        if session := self._session:
            session.restart()
        if unsupported_engine:
            self.note_blind_spot(CANNOT_FOLLOW.format(unsupported_engine))

    def mark_iteration(self, index: int | None = None, accumulating: bool = False) -> None:
        self._is_in_batch = True
        super().mark_iteration(index, accumulating)

    def end_batch(self) -> None:
        """Infer iterations from backwards and steps again, since the program may go on to a loop of its own."""
        self._is_in_batch = False
        if session := self._session:
            session.unmark()

    @contextmanager
    def batch(self, block: ContextManager[Any], is_accumulating: Callable[[], bool]) -> Iterator[Any]:
        """Run the block as one batch, unless it lies within the batch of an outer loop."""
        is_outermost = not self._is_in_batch
        if is_outermost:
            self.mark_iteration(accumulating=is_accumulating())
        try:
            # Used as a decorator, this runs once per call, but a `@contextmanager` object can be entered only once.
            with getattr(block, "_recreate_cm", lambda: block)() as value:
                yield value
        finally:
            if is_outermost:
                self.end_batch()

    def name_optimizer(self, optimizer: Optimizer, name: str) -> None:
        """Give the optimizer a fallback name, which is used only if no variable of the program holds it."""
        if session := self._session:
            session.name_optimizer(optimizer, name, is_fallback=True)


JOB_CHECKER = _JobChecker()


def after_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a handler that calls the framework's method, and then `function` with its result and its arguments.

    What `function` returns, unless None, replaces the result. The program did not ask for an adapter, so a release of
    its framework that `function` cannot read is a blind spot and not an error.
    """

    def handler(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        try:
            replacement = function(result, *args, **kwargs)
        except (AttributeError, ImportError, LookupError, TypeError) as error:
            JOB_CHECKER.end_batch()
            JOB_CHECKER.note_blind_spot(f"the framework's loop could not be read, so iterations are inferred ({error})")
            return result
        return result if replacement is None else replacement

    return handler


def end_batch_afterwards(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a framework's method, such as `train`, and then end the current batch, even if the method raises."""
    try:
        return method(*args, **kwargs)
    finally:
        JOB_CHECKER.end_batch()


def engine_among(parts: Iterable[object], engines: Mapping[str, str]) -> str | None:
    """Return the engine that `engines` lists for the class name of any of `parts`. Using names avoids importing it."""
    classes = (base.__name__ for part in parts for base in type(part).__mro__)
    return next((engines[name] for name in classes if name in engines), None)


def bare_model(model: Any) -> Any:
    """Return the model inside any DataParallel, DistributedDataParallel, FSDP or DeepSpeed wrappers."""
    while any(name in base.__name__ for base in type(model).__mro__ for name in _PARALLEL_CLASSES):
        if not hasattr(model, "module"):
            break
        model = model.module
    return model


def original_model(model: Any) -> Any:
    """Return `bare_model(model)`, also without a `torch.compile` wrapper inside or outside the parallel wrappers."""
    return uncompiled(bare_model(uncompiled(model)))


def name_parts(checker: Checker, models: Sequence[Module], optimizers: Iterable[Optimizer]) -> None:
    """Name each model after its class, and each optimizer after the smallest module that holds its parameters."""
    for model in models:
        checker.name_module(model, type(model).__name__)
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
