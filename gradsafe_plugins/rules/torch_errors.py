"""This module serves the rules that explain an error of PyTorch's. It finds the line and the tensor behind it."""

from __future__ import annotations

import functools
import operator
import re
import traceback
import weakref
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from torch import Tensor, autograd, nn

from gradsafe_plugins._python.heap import is_exactly, locals_of
from gradsafe_plugins._torch.modules import MODULE_CALL
from gradsafe_plugins._torch.tensors import without_overrides
from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.rules.rule import Fault
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.named_values import look_up
from gradsafe_plugins.source.places import Place, is_user_frame, passed_by
from gradsafe_plugins.source.scopes import Scope

T = TypeVar("T")
_MAX_ITEMS = 64  # how many items of a list, a tuple or a dict are searched


@dataclass
class RaisedFault(Fault):
    """PyTorch has already raised for this fault, so the run stops."""

    stops: bool = True
    stock_raises: bool = True


class TorchError:
    """This wraps an error that PyTorch raised. Its lists of frames and modules have the innermost first."""

    def __init__(self, error: BaseException) -> None:
        self.text = str(error)
        self.frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        calls = (frame for frame, _ in self.frames if frame.f_code is MODULE_CALL)
        self.modules: list[nn.Module] = [frame.f_locals["self"] for frame in calls if "self" in frame.f_locals]
        lines, entry = [], error.__traceback__
        while entry is not None:
            if is_user_frame(entry.tb_frame):
                lines.append(passed_by(entry))
            entry = entry.tb_next
        self.place: Place = lines[::-1], weakref.ref(self.modules[0]) if self.modules else None

    def scopes(self) -> list[Scope]:
        return Scope.of_frames(self.frames)

    def variables(self, kind: type[T]) -> list[T]:
        """Return the values of this type that the traceback's frames hold."""
        values = (value for frame, _ in self.frames for value in locals_of(frame).values())
        return [value for value in values if issubclass(type(value), kind)]

    def given_to_autograd(self, name: str) -> list[Tensor]:
        """Return the tensors in one argument of the `torch.autograd.backward` or `grad` that raised the error."""
        variables = next((locals_of(frame) for frame, _ in self.frames if frame.f_globals is vars(autograd)), {})
        # A generator is used up by now. Torch keeps its items in a tuple, whose name differs between releases.
        given = variables.get(f"{name}_tuple", variables.get(f"t_{name}", variables.get(name)))
        return [item for item in (given if isinstance(given, (list, tuple)) else [given]) if isinstance(item, Tensor)]

    def find_tensor(self, fits: Callable[[Tensor], bool], made_by: str) -> tuple[str, Tensor | None, Place | None]:
        """Return the quoted name of the failing line's first tensor that `fits`, the tensor, and the line that made it.

        `made_by` is a pattern for the names in a line that makes such a tensor. An argument is followed to the caller.
        """
        quoted, found, origin = "", None, None
        for frame, line in (item for item in self.frames if is_user_frame(item[0])):
            statement = statements.statement_at(frame.f_code.co_filename, line)
            names = statement.suspects if statement else []
            named = ((name, _tensor_in(look_up(frame, name), fits)) for name in names)
            name, tensor = next((item for item in named if item[1] is not None), ("", None))
            if statement is None or tensor is None:
                break
            quoted, found, fits = quoted or f"`{name}`", tensor, functools.partial(operator.is_, tensor)
            if origin := statements.assignment(frame.f_code, statement, name, made_by):
                break
        return quoted, found, origin


def find_error(error: BaseException | None, pattern: str, kind: type[Exception] = RuntimeError) -> TorchError | None:
    """Return the error whose text matches. It may be the `__cause__` of one that the program raised in its place."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.insert(0, error)
        error = error.__cause__
    candidates = (item for item in chain if isinstance(item, kind) and not isinstance(item, GradSafeError))
    return next((TorchError(item) for item in candidates if re.search(pattern, str(item))), None)


def _tensor_in(value: Any, fits: Callable[[Tensor], bool]) -> Tensor | None:
    items = list(value.values()) if type(value) is dict else value if is_exactly(value, list, tuple) else [value]
    with without_overrides():
        return next((item for item in items[:_MAX_ITEMS] if issubclass(type(item), Tensor) and fits(item)), None)
