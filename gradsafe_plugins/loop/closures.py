"""This module finds the closure among a step's arguments, so that session/ and fix/ see when it has run."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any, Callable, NamedTuple

_PLAIN_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Closure(NamedTuple):
    """This holds the arguments of an optimizer's `step`, and says which of them is the closure."""

    args: tuple[Any, ...]  # the optimizer comes first
    kwargs: dict[str, Any]
    position: int | None  # the closure's index in `args`, or None if it was passed by keyword

    @classmethod
    def among(cls, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Closure | None:
        """Find the closure, if there is one. Another callable argument, such as a model, does not count."""
        if callable(kwargs.get("closure")):
            return cls(args, kwargs, None)
        if not any(map(callable, args[1:])):
            return None
        code = getattr(inspect.unwrap(step), "__code__", None)
        names = () if code is None else code.co_varnames[: code.co_argcount]
        if "closure" in names[1 : len(args)]:
            position = names.index("closure")
            return cls(args, kwargs, position) if callable(args[position]) else None
        return cls(args, kwargs, 1) if len(names) < 2 and isinstance(args[1], _PLAIN_CALLABLES) else None

    def run_through(self, around: Callable[[Callable[[], Any]], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the step's arguments, with a closure that hands each of its calls to `around`."""
        at = self.position
        if at is None:
            return self.args, {**self.kwargs, "closure": _Wrapped(self.kwargs["closure"], around)}
        return (*self.args[:at], _Wrapped(self.args[at], around), *self.args[at + 1 :]), self.kwargs


class _Wrapped:
    """This wraps a closure, and still lets the optimizer read and set its attributes."""

    def __init__(self, closure: Callable[..., Any], around: Callable[[Callable[[], Any]], Any]) -> None:
        vars(self).update(__wrapped__=closure, _around=around)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)
