"""Finds the closure among the arguments of an optimizer's step, and wraps it."""

from __future__ import annotations

import functools
import inspect
import types
from dataclasses import dataclass
from typing import Any, Callable

_PLAIN_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


@dataclass
class Closure:
    """The arguments of a step, one of which computes the loss."""

    args: tuple[Any, ...]  # the optimizer first
    kwargs: dict[str, Any]
    position: int | None  # None: by keyword

    @classmethod
    def among(cls, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Closure | None:
        """Another callable argument, such as a model, is none."""
        if callable(kwargs.get("closure")):
            return cls(args, kwargs, None)
        if len(args) < 2 or not any(map(callable, args[1:])):
            return None
        names = _positional_names(step)
        for position, argument in enumerate(args[1:], 1):
            is_named = position < len(names)
            if names[position] == "closure" if is_named else (position == 1 and isinstance(argument, _PLAIN_CALLABLES)):
                return cls(args, kwargs, position) if callable(argument) else None
        return None

    def run_through(self, around: Callable[[Callable[[], Any]], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The step's arguments, with each call of the closure handed to `around` to be made."""
        at = self.position
        if at is None:
            return self.args, {**self.kwargs, "closure": _Wrapped(self.kwargs["closure"], around)}
        return (*self.args[:at], _Wrapped(self.args[at], around), *self.args[at + 1 :]), self.kwargs


class _Wrapped:
    """A closure that still shows its attributes."""

    def __init__(self, closure: Callable[..., Any], around: Callable[[Callable[[], Any]], Any]) -> None:
        vars(self).update(__wrapped__=closure, _around=around)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self.__wrapped__, *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)


def _positional_names(step: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(step), "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount]
