"""Finds the line, the tensor and its origin behind an exception, for the rules that explain torch's errors."""

from __future__ import annotations

import re
import traceback
import weakref
from typing import Any, Callable, NamedTuple, TypeVar

from torch import Tensor, autograd, nn

from gradsafe_plugins._python.heap import is_exactly, locals_of
from gradsafe_plugins._torch.modules import MODULE_CALL
from gradsafe_plugins._torch.tensors import without_overrides
from gradsafe_plugins.errors import GradSafeError
from gradsafe_plugins.source import statements
from gradsafe_plugins.source.named_values import look_up
from gradsafe_plugins.source.places import Place, is_user_frame, passed_by

T = TypeVar("T")
_LONGEST_CONTAINER = 64


class Suspect(NamedTuple):
    """The tensor that torch refused, as far as the source shows it."""

    name: str = ""
    tensor: Tensor | None = None
    origin: Place | None = None

    def called(self, otherwise: str) -> str:
        return f"`{self.name}`" if self.name else otherwise


class Refusal:
    """An error of torch's, with the frames that it passed."""

    def __init__(self, error: BaseException) -> None:
        self.text = str(error)
        self.passed = passed = list(traceback.walk_tb(error.__traceback__))[::-1]
        calls = (frame for frame, _ in passed if frame.f_code is MODULE_CALL)
        self.modules: list[nn.Module] = [frame.f_locals["self"] for frame in calls if "self" in frame.f_locals]
        self._frames = [(frame, line) for frame, line in passed if is_user_frame(frame)]
        module = weakref.ref(self.modules[0]) if self.modules else None
        frames, entry = [], error.__traceback__
        while entry is not None:
            if is_user_frame(entry.tb_frame):
                frames.append(passed_by(entry))
            entry = entry.tb_next
        self.place: Place = frames[::-1], module

    def variables(self, kind: type[T]) -> list[T]:
        """Return the values of that type in the frames that it passed, the innermost first."""
        values = (value for frame, _ in self.passed for value in locals_of(frame).values())
        return [value for value in values if issubclass(type(value), kind)]

    def given_to_autograd(self, name: str) -> list[Tensor]:
        """Return the tensors in one argument of the `torch.autograd.backward` or `grad` that raised it."""
        frames = (frame for frame, _ in self.passed if frame.f_globals is vars(autograd))
        variables = next(map(locals_of, frames), {})
        # A generator has been used up. Torch keeps its members in a tuple, whose name differs between releases.
        given = variables.get(f"{name}_tuple", variables.get(f"t_{name}", variables.get(name)))
        members = given if isinstance(given, (list, tuple)) else [given]
        return [item for item in members if isinstance(item, Tensor)]

    def suspect(self, fits: Callable[[Tensor], bool], telling: str) -> Suspect:
        """The first tensor of the failing line that fits, followed out through the calls that passed it in."""
        found = Suspect()
        for frame, line in self._frames:
            statement = statements.statement_at(frame.f_code.co_filename, line)
            wanted = fits if found.tensor is None else _same_as(found.tensor)
            names = statement.suspects if statement else []
            named = ((name, _tensor_in(look_up(frame, name), wanted)) for name in names)
            name, tensor = next((item for item in named if item[1] is not None), ("", None))
            if statement is None or tensor is None:
                break
            origin = statements.assignment(frame.f_code, statement, name, telling)
            found = Suspect(found.name or name, tensor, origin)
            if origin is not None:
                break
        return found


def refusal_in(error: BaseException | None, pattern: str, kind: type[Exception] = RuntimeError) -> Refusal | None:
    """Also one that the program has raised again under a name of its own."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.insert(0, error)
        error = error.__cause__
    torchs = (item for item in chain if isinstance(item, kind) and not isinstance(item, GradSafeError))
    return next((Refusal(item) for item in torchs if re.search(pattern, str(item))), None)


def _same_as(tensor: Tensor) -> Callable[[Tensor], bool]:
    return lambda other: other is tensor


def _tensor_in(value: Any, fits: Callable[[Tensor], bool]) -> Tensor | None:
    items = list(value.values()) if type(value) is dict else value if is_exactly(value, list, tuple) else [value]
    with without_overrides():
        return next(
            (item for item in items[:_LONGEST_CONTAINER] if issubclass(type(item), Tensor) and fits(item)), None
        )
